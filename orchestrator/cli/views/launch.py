"""Command lines, plans and logs."""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING

from orchestrator.app.overview import Preview
from orchestrator.cli.output import Styled, respond, say, table, verdict
from orchestrator.engines.logs import LogFacts
from orchestrator.engines.target import KINDS
from orchestrator.units import figure, format_bytes, format_mib

if TYPE_CHECKING:
    from orchestrator.app.measuring import DryRun
    from orchestrator.app.run.runner import Detached

_SIZE_LABELS = {"weights": "weights", "kv": "KV cache", "state": "recurrent state", "compute": "compute"}


def preview_json(found: Preview) -> dict[str, object]:
    target, command = found.target, found.command
    return {
        "name": target.name,
        "argv": command.argv,
        "env": command.engine_env,
        "reasoning": target.knobs.reasoning,
        "port": target.knobs.port,
        "engine": target.entry.engine_spec.name,
        "pin": target.installation and target.installation.pin,
        "request_fields": command.invocation.request_fields,
        "remote_ranks": command.remote_ranks,
        "download_bytes": found.download_bytes,
        "notes": found.notes,
        "set": target.overrides,
    }


def show_command(found: Preview) -> None:
    """Print the command to stdout and its notes to stderr, so that it can be piped to a shell."""
    variables = [f"{name}={shlex.quote(value)}" for name, value in found.command.env.items()]
    say(" ".join([*variables, shlex.join(found.command.argv)]))
    ranks = [f"Another rank starts on {rank.node} over ssh." for rank in found.command.remote_ranks]
    for note in found.notes + ranks:
        say((note, "dim"), stderr=True)


def respond_with_dry_run(plan: "DryRun", as_json: bool) -> int:
    def draw() -> None:
        say(f"For each model in turn: {', '.join(plan.steps)}.")
        for found in plan.previews:
            size, engine = found.download_bytes, found.target.entry.engine_spec.name
            download = "download size unknown"
            if size is not None:
                download = f"{format_bytes(size)} to download" if size else "downloaded"
            say("\n", (found.target.name, "bold"), f" (engine {engine}, {download})")
            show_command(found)

    data = {"dry_run": True, "steps": plan.steps, "models": list(map(preview_json, plan.previews))}
    return respond(as_json, data, draw)


def show_log(facts: LogFacts, path: Path) -> None:
    say(verdict(facts.outcome), f"  {facts.engine}  {path}")
    if facts.cause:
        say(f"{facts.cause}: {facts.summary}")
        if facts.said:
            say(f"  It said: {facts.said}")
        say(f"  Fix: {facts.fix}")
    rows: list[list[Styled]] = []
    for kind, label in _SIZE_LABELS.items():
        mib, devices = getattr(facts, f"{kind}_mib"), facts.by_device.get(kind, {})
        if mib is not None or (kind != "state" and not facts.cause):
            shares = ", ".join(f"{name} {format_mib(size)}" for name, size in devices.items())
            rows.append([label, format_mib(mib), shares])
    counts = {
        "KV tokens": facts.kv_tokens,
        "context per slot": facts.ctx_per_slot,
        "slots": facts.slots,
        "block size": facts.block_tokens,
    }
    rows += [[label, figure(count, ","), ""] for label, count in counts.items() if count]
    if facts.layers_total:
        rows.append(["layers on GPU", f"{facts.layers_offloaded}/{facts.layers_total}", ""])
    rows += [["free before load", format_mib(mib), name] for name, mib in facts.by_device.get("free", {}).items()]
    table(None, rows)
    if facts.outcome == "ready" and facts.weights_mib is None and KINDS[facts.engine].no_sizes_hint:
        say(KINDS[facts.engine].no_sizes_hint)


def respond_with_detached(detached: "Detached", as_json: bool) -> int:
    text = f"Running in the background: orchestrator status\nLog: {detached.log}"
    return respond(as_json, detached, lambda: say(text))
