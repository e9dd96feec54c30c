"""The dimensions that need only the server as it stands."""

from collections.abc import Callable

from orchestrator.bench.handover import Handover
from orchestrator.endpoint.client import Client
from orchestrator.probe import structured
from orchestrator.probe.samplers import samplers
from orchestrator.probe.tool_calls import tool_calls
from orchestrator.probe.values import Dimension
from orchestrator.progress import Progress
from orchestrator.registry.values import GateSettings


def probe_decoding(
    client: Client, handover: Handover, settings: GateSettings, selected: list[str], progress: Progress
) -> list[Dimension]:
    room = min(settings.max_tokens, (handover.ctx_per_slot or 2**31) // 2)
    probes: dict[str, Callable[[], Dimension]] = {
        "structured_overhead": lambda: structured.overhead(client, handover),
        "structured_first_use": lambda: structured.first_use(client, handover),
        "structured_quality": lambda: structured.quality(client, handover, settings, progress),
        "tool_calls": lambda: tool_calls(client, room),
        "samplers": lambda: samplers(client, handover.hosted, progress),
    }
    found = []
    for name in filter(probes.__contains__, selected):
        progress.working(f"{handover.model}: probe, {name}")
        found.append(probes[name]())
    return found
