"""The verb `clients`: say whether coding agents will work with a model."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from msgspec.structs import replace

from orchestrator.causes import Cause
from orchestrator.cli.options import (
    Assignments,
    CommonOptions,
    ServerOptions,
    name_argument,
    only,
    option,
    overrides_from,
    split_commas,
)
from orchestrator.cli.output import Styled, coloured, exit_code_for, print_json, say, show_progress, show_table
from orchestrator.errors import BadInput
from orchestrator.units import format_list

if TYPE_CHECKING:
    from orchestrator.app.clients import ClientsAnswer
    from orchestrator.app.mend import Mending
    from orchestrator.measure.clients.result import Examination

_NOT_TESTED = "whether the model's tool calls are parsed, whether the cache is really used, and the time of a cold read"


def clients(
    *,
    name: Annotated[
        str | None, name_argument("[NAME]", "An entry, OWNER/REPO[:QUANT], a Hugging Face URL or a GGUF file.")
    ] = None,
    client: Annotated[
        list[str] | None, option("--client", "Only these: claude-code, codex, opencode or pi.", "A,B")
    ] = None,
    tools: Annotated[
        Path | None, option("--tools", "Also send your own tool schemas, from a JSON file.", "FILE")
    ] = None,
    apply: Annotated[
        bool, option("--apply", "Mend the entry's chat template, if a proven wrapper makes it take a client.")
    ] = False,
    server: Annotated[ServerOptions, only("url", "model", "api_key_env", "spend", "self_hosted")],
    assignments: Assignments = None,
    common: CommonOptions,
) -> int:
    """Check whether coding agents will work with a model.

    The entry's own engine is started on a stand-in that has only the model's template and vocabulary. The exit code
    is 1 if a client is broken.

    \b
      orchestrator clients gpt-oss-120b
      orchestrator clients gpt-oss-120b --apply
      orchestrator clients unsloth/Qwen3-8B-GGUF --client claude-code,pi
      orchestrator clients --url http://127.0.0.1:8080/v1 --tools mcp.json
    """
    from orchestrator.app.clients import examine_target, examine_url, profiles_for
    from orchestrator.app.fit import target_for
    from orchestrator.app.mend import mend

    remote = replace(server, name=name).remote()
    if remote and assignments:
        raise BadInput(Cause.USAGE, "--set changes an entry, and --url has none.", "Give a NAME, or drop --set.")
    if remote and apply:
        raise BadInput(Cause.USAGE, "--apply changes an entry, and --url has none.", "Give a NAME, or drop --apply.")
    mending = None
    profiles = profiles_for(split_commas(",".join(client or [])), tools)
    with show_progress() as progress:
        if remote:
            answer = examine_url(remote.endpoint, profiles, progress)
        else:
            project = common.open_project()
            target = target_for(project, name or "", overrides_from(assignments))
            if apply:
                mending = mend(project, target, profiles, progress)
                answer = mending.answer
            else:
                answer = examine_target(target, profiles, progress)

    if common.as_json:
        print_json(_as_json(answer) | _mending_json(mending))
    else:
        _show(answer)
        if mending:
            _show_mending(mending)
    return exit_code_for(answer.passed)


def _as_json(answer: "ClientsAnswer") -> dict[str, object]:
    return {
        "name": answer.name,
        "stand_in": answer.on_stand_in,
        "slot_tokens": answer.slot_tokens,
        "clients": answer.clients,
    }


def _mending_json(mending: "Mending | None") -> dict[str, object]:
    if mending is None:
        return {}
    return {"template": mending.template, "applied_to": mending.entries, "not_applied": mending.not_applied}


def _show_mending(mending: "Mending") -> None:
    say()
    if mending.not_applied:
        say(f"Nothing was written: {mending.not_applied}.")
        return
    say(("Wrote ", "green"), f"{mending.template}, which {format_list(mending.entries)} will load from now on. In it:")
    for change in mending.changes:
        say(f"  {change}")
    say("The verdicts above are with that template. Restart a server that is running.")


def _show(answer: "ClientsAnswer") -> None:
    heading = answer.name
    if answer.on_stand_in:
        heading += ", on a stand-in with its template and vocabulary"
    if answer.slot_tokens:
        heading += f": one slot has {answer.slot_tokens:,} tokens"
    say((heading, "bold"))
    show_table(["client", "version", "verdict", "opening tokens"], map(_row, answer.clients))

    # Several clients often have the same problem, and several problems the same fix.
    names_by_problem: dict[tuple[str, str], list[str]] = {}
    for examination in answer.clients:
        for problem in examination.problems:
            names_by_problem.setdefault((problem.detail, problem.fix), []).append(examination.name)
    for (detail, fix), names in names_by_problem.items():
        say()
        say((f"{', '.join(names)}: ", "bold"), detail)
        say(f"  Fix: {fix}")
    if any(examination.opening_tokens for examination in answer.clients):
        say()
        say((f"Not tested: {_NOT_TESTED}. `orchestrator gate --client` tests those on the real server.", "dim"))


def _row(examination: "Examination") -> list[Styled]:
    opening = f"{examination.opening_tokens:,}" if examination.opening_tokens else "-"
    return [examination.name, examination.version or "", coloured(examination.verdict), opening]
