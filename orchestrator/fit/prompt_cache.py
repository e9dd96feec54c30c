"""Cap a prompt cache that its entry leaves to the engine, where the engine's default would not fit."""

from collections.abc import Sequence

from msgspec.structs import replace

from orchestrator.engines.limits import with_cache_within
from orchestrator.engines.sizing import Sizing
from orchestrator.fit.sized import Sized
from orchestrator.fit.verdict import judge
from orchestrator.host.box import Box
from orchestrator.host.memory import HOST


def with_cache_that_fits(sized: Sized, box: Box, others: Sequence[Sizing] = ()) -> Sized:
    """Return a target with the sizing that it would be launched with on this box, whose notes name any cap.

    The `others` are taken to be loaded already.
    """
    target = sized.target
    installation = None if box.planned else target.installation
    for pool in judge([sized.sizing, *others], box).pools:
        if pool.name == HOST and pool.verdict != "fits" and target.engine.has_default_cache(installation):
            room_mib = pool.headroom_mib - pool.reserve_mib - sized.sizing.checkpoints_mib
            return replace(sized, sizing=with_cache_within(sized.sizing, room_mib, "the memory that is left"))
    return sized
