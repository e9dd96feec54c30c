"""Boxes to plan for: the ones that we know, the registry's own, and any that flags describe."""

from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from orchestrator.causes import Cause
from orchestrator.errors import BadInput, did_you_mean
from orchestrator.host.box import KNOWN_GPUS, Box
from orchestrator.host.memory import HOST, Pool
from orchestrator.registry.schema import BoxSettings
from orchestrator.units import MIB, MIB_PER_GIB, parse_size


def _pool(name: str, size_bytes: int) -> Pool:
    return Pool(name, size_bytes / MIB, size_bytes / MIB)


_KNOWN_POOLS: dict[str, tuple[Pool | None, tuple[Pool, ...]]] = {
    "gb10": (Pool(HOST, 121.7 * MIB_PER_GIB, 113 * MIB_PER_GIB), ()),
    "halo": (_pool(HOST, 96 * 10**9), ()),
    "rtx5090": (None, (Pool("CUDA0", 32607, 32000),)),
}
_KNOWN_BOXES = {
    name: Box(name, *_KNOWN_POOLS[name], gpu, bandwidth, planned=True) for gpu, (name, bandwidth) in KNOWN_GPUS.items()
}


def named_box(name: str, own: Mapping[str, BoxSettings]) -> Box:
    """The registry's box of this name, or else a known one."""
    if settings := own.get(name):
        host_bytes = parse_size(settings.host_memory) if settings.host_memory else None
        box = Box(name, None, bandwidth_gb_s=settings.bandwidth_gb_s, planned=True)
        return with_sizes(box, [parse_size(size) for size in settings.gpus], host_bytes)
    if name.lower() not in _KNOWN_BOXES:
        raise BadInput(Cause.UNKNOWN_BOX, f"There is no box called {name}.", did_you_mean(name, [*own, *_KNOWN_BOXES]))
    return _KNOWN_BOXES[name.lower()]


def with_sizes(box: Box, gpu_bytes: Sequence[int], host_bytes: int | None) -> Box:
    """The box with these cards in place of its own, and this much host memory available."""
    if gpu_bytes:
        box = replace(box, cards=tuple(_pool(f"GPU{index}", size) for index, size in enumerate(gpu_bytes)))
    return box if host_bytes is None else replace(box, host=_pool(HOST, host_bytes))


def with_main_pool(box: Box, size_bytes: int) -> Box:
    """The box with this much available where the weights go: on a planned box's card, or else in its one pool."""
    if box.planned and box.cards:
        return replace(box, cards=(_pool(box.cards[0].name, size_bytes),))
    return replace(box, name=box.name if box.planned else "planned box", host=_pool(HOST, size_bytes), cards=())
