"""The requests that are timed, the same for every load."""

from orchestrator.app.plan import Workload
from orchestrator.engines.target import Target
from orchestrator.measure.bench.grid import Grid
from orchestrator.measure.tuning.goals import Goal
from orchestrator.registry.schema import GateSettings

_DEEPEST, _SHALLOWEST = 8192, 256
_FEWEST_STREAMS, _MOST_STREAMS = 4, 16


def grid_for(workload: Workload, targets: list[Target], settings: GateSettings) -> Grid:
    """Two depths that every target holds, and that are no longer than the documents of the entry's gate."""
    halves = [target.knobs.ctx_per_slot // 2 for target in targets if target.knobs.ctx_per_slot]
    deep = max(min([_DEEPEST, settings.prompt_tokens or _DEEPEST, *halves]), _SHALLOWEST)
    lengths, streams = {max(deep // 8, _SHALLOWEST), deep}, 1
    if workload.goal is Goal.THROUGHPUT:  # one load of requests for all, so that more slots show as a gain
        lengths = {min(lengths)}
        streams = min(max([_FEWEST_STREAMS, *(target.knobs.slots or 0 for target in targets)]), _MOST_STREAMS)
    return Grid(
        lengths=tuple(sorted(set(workload.lengths or lengths))),
        contents=("prose",),
        streams=(workload.streams or streams,),
        repeats=workload.repeats,
        output_tokens=workload.output_tokens,
    )
