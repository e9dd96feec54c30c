"""Command lines, servers and logs."""

import shlex
from pathlib import Path
from typing import Any

from orchestrator.cli.output import Cell, say, table, verdict
from orchestrator.engines.logs import LogFacts
from orchestrator.serving.server import Server
from orchestrator.smoke.preview import Preview
from orchestrator.units import figure, format_bytes, format_mib


def preview_json(found: Preview) -> dict[str, Any]:
    return {
        "name": found.name,
        "argv": found.command.argv,
        "env": found.command.recorded_environment(),
        "reasoning": found.knobs.reasoning,
        "port": found.knobs.port,
        "engine": found.engine,
        "pin": found.pin,
        "request_fields": found.command.request_fields,
        "remote_ranks": found.command.remote_ranks,
        "download_bytes": found.download_bytes,
        "notes": found.notes,
    }


def show_command(found: Preview) -> None:
    """Only the command goes to stdout, so it can be piped to a shell."""
    recorded = found.command.recorded_environment()
    say(
        " ".join(
            [*(f"{name}={shlex.quote(recorded[name])}" for name in found.command.env), shlex.join(found.command.argv)]
        )
    )
    for note in [
        *found.notes,
        *(f"Another rank starts on {rank.node} over ssh." for rank in found.command.remote_ranks),
    ]:
        say((note, "dim"), stderr=True)


def show_plan(previews: list[Preview], steps: list[str]) -> None:
    say(f"For each model in turn: {', '.join(steps)}.")
    for found in previews:
        size = found.download_bytes
        download = (
            "download size unknown" if size is None else f"{format_bytes(size)} to download" if size else "downloaded"
        )
        say("\n", (found.name, "bold"), f" (engine {found.engine}, {download})")
        show_command(found)


def server_json(server: Server) -> dict[str, Any]:
    launch, engine = server.launch, server.process.engine
    return {
        "name": server.name,
        "state": server.state,
        "base_url": launch.endpoint.base_url,
        "model": launch.endpoint.model,
        "port": server.port,
        "pid": engine.pid if engine else None,
        "supervisor_pid": server.supervisor.pid,
        "log": server.folder.server_log,
        "kv_mib": launch.observed.kv_mib if launch.observed else None,
        "headroom_mib": launch.headroom_mib,
        "verdict": launch.fit.verdict,
        "audits": launch.audits,
    }


def show_served(server: Server) -> None:
    say((server.name, "bold"), " is serving at ", (server.launch.endpoint.base_url, "green"))
    say(f"Log: {server.folder.server_log}\nStop it with: orchestrator stop {server.name}")


def show_log(facts: LogFacts, path: Path) -> None:
    say(verdict(facts.outcome), f"  {facts.engine}  {path}")
    if facts.cause:
        say(
            f"{facts.cause}: {facts.summary}",
            f"\n  It said: {facts.said}" if facts.said else "",
            f"\n  Fix: {facts.fix}",
        )
    rows: list[list[Cell]] = []
    for kind, label in (
        ("weights", "weights"),
        ("kv", "KV cache"),
        ("state", "recurrent state"),
        ("compute", "compute"),
    ):
        mib, devices = getattr(facts, f"{kind}_mib"), facts.by_device.get(kind, {})
        if mib is not None or (kind != "state" and not facts.cause):
            rows.append(
                [label, format_mib(mib), ", ".join(f"{name} {format_mib(size)}" for name, size in devices.items())]
            )
    counts = {
        "KV tokens": facts.kv_tokens,
        "context per slot": facts.ctx_per_slot,
        "slots": facts.slots,
        "block size": facts.block_tokens,
    }
    rows += [[label, figure(count, ","), ""] for label, count in counts.items() if count]
    rows += [["layers on GPU", f"{facts.layers_offloaded}/{facts.layers_total}", ""]] if facts.layers_total else []
    rows += [["free before load", format_mib(mib), name] for name, mib in facts.by_device.get("free", {}).items()]
    table(None, rows)
    if facts.outcome == "ready" and facts.engine == "llama.cpp" and facts.weights_mib is None:
        say("Builds since May 2026 print sizes only with -lv 4.")
