"""The dimensions that need only the server as it stands."""

from collections.abc import Callable
from pathlib import Path

from orchestrator.endpoint.client import Client
from orchestrator.measure.handover import Handover
from orchestrator.measure.probe import structured
from orchestrator.measure.probe.dimensions import Dimension
from orchestrator.measure.probe.samplers import samplers
from orchestrator.measure.probe.tool_calls import tool_calls
from orchestrator.measure.suites.asking import short_reply_tokens
from orchestrator.progress import Progress
from orchestrator.registry.schema import GateSettings


def probe_decoding(
    client: Client,
    handover: Handover,
    settings: GateSettings,
    selected: list[str],
    progress: Progress,
    replies_path: Path | None = None,
) -> list[Dimension]:
    probes: dict[str, Callable[[], Dimension]] = {
        "structured_overhead": lambda: structured.overhead(client, handover),
        "structured_first_use": lambda: structured.first_use(client, handover),
        "structured_quality": lambda: structured.quality(client, handover, settings, progress),
        "tool_calls": lambda: tool_calls(client, short_reply_tokens(settings, handover.ctx_per_slot), replies_path),
        "samplers": lambda: samplers(client, handover.hosted, progress),
    }
    found = []
    for name in filter(probes.__contains__, selected):
        progress.working(f"{handover.model}: probe, {name}")
        found.append(probes[name]())
    return found
