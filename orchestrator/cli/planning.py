"""Flags, turned into a plan and carried out. Shared by the verbs that make a run."""

from pathlib import Path
from typing import Any

from msgspec.structs import replace

from orchestrator import settings
from orchestrator.bench.grid import CONTENTS, PRESETS, Grid
from orchestrator.bench.handover import is_hosted
from orchestrator.cards.history import Entry
from orchestrator.cli.options import positive_count, words
from orchestrator.cli.progress import reporting
from orchestrator.endpoint.values import endpoint_at
from orchestrator.errors import BadInput, OrchestratorError, did_you_mean
from orchestrator.gate.junit import junit_xml
from orchestrator.gate.values import Claims
from orchestrator.registry.load import state_folder
from orchestrator.registry.values import Registry
from orchestrator.runs.folders import RunFolder
from orchestrator.smoke import pipeline, runs
from orchestrator.smoke.plan import Plan, Remote
from orchestrator.textfile import write_atomically

_MOST_STREAMS = 256


def aim(
    plan: Plan,
    name: str | None,
    url: str | None,
    model_id: str | None,
    api_key_env: str | None,
    claims: Claims | None = None,
) -> Plan:
    """Point a plan at a registry entry or at a URL."""
    if url and model_id and not name:
        settings.api_key(api_key_env)
        return replace(plan, remote=Remote(endpoint=endpoint_at(url, model_id, api_key_env), claims=claims or Claims()))
    if not name or url or model_id:
        raise BadInput(
            "usage", "Give either NAME, or both --url and --model.", f"See `orchestrator {plan.verb} --help`."
        )
    if api_key_env or claims not in (None, Claims()):
        raise BadInput("usage", "That option describes a server at --url.", f"For {name}, set it in the registry.")
    return replace(plan, names=[name])


def for_measuring(plan: Plan, spend: bool, self_hosted: bool, speculative: str | None = None) -> Plan:
    if plan.remote is None:
        return plan
    hosted = is_hosted(plan.remote.endpoint, spend=spend, self_hosted=self_hosted)
    return replace(plan, remote=replace(plan.remote, hosted=hosted, speculative=speculative))


def gate_overrides(prompt_tokens: str | None = None, advisory: str | None = None, **others: Any) -> dict[str, Any]:
    others["prompt_tokens"] = prompt_tokens and positive_count("--prompt-tokens", prompt_tokens)
    return {key: value for key, value in (others | {"advisory": words(advisory)}).items() if value}


def grid_from(
    preset: str | None,
    lengths: str | None,
    contents: str | None,
    streams: str | None,
    repeats: int | None,
    output_tokens: int | None,
    seed: int | None = None,
) -> Grid:
    for content in words(contents):
        if content not in CONTENTS:
            raise BadInput("usage", f"There is no content {content}.", did_you_mean(content, CONTENTS))
    given = {
        "lengths": tuple(positive_count("--lengths", word) for word in words(lengths)),
        "contents": tuple(words(contents)),
        "streams": tuple(positive_count("--streams", word, _MOST_STREAMS) for word in words(streams)),
        "repeats": repeats,
        "output_tokens": output_tokens,
        "seed": seed,
    }
    return replace(
        PRESETS[preset or "quick"], **{key: value for key, value in given.items() if value not in (None, ())}
    )


def open_run(registry: Registry, plan: Plan, resume: bool) -> RunFolder:
    pipeline.validate(registry, plan)
    if not resume:
        return runs.create(registry, plan)
    folder = runs.latest(state_folder(registry), plan)
    runs.claim(registry, folder, plan)
    return folder


def run_one(
    registry: Registry, plan: Plan, *, resume: bool = False, junit: Path | None = None, use: pipeline.Use | None = None
) -> tuple[pipeline.Report, Entry]:
    """A plan with a single target, whose error is the command's error."""
    folder = open_run(registry, plan, resume)
    with reporting(live=use is None) as progress:  # a live line would fight with the other tool's output
        report = pipeline.execute(registry, folder, progress, use)
    write_junit(junit, report)
    if error := error_of(report.entries[0]):
        raise error
    return report, report.entries[0]


def error_of(entry: Entry) -> OrchestratorError | None:
    stored = entry.outcome.error
    if stored is None:
        return None
    log = Path(stored["log"]) if stored["log"] else None
    error = OrchestratorError(
        str(stored["cause"]), str(stored["message"]), stored["hint"], said=stored["said"], log=log
    )
    error.exit_code = entry.outcome.exit_code
    return error


def write_junit(path: Path | None, report: pipeline.Report) -> None:
    if path:
        write_atomically(path, junit_xml({entry.name: entry.gate or str(error_of(entry)) for entry in report.entries}))
