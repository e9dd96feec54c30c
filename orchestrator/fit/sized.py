"""Size a target, or bare figures, without downloading anything.

Entries that each see their own devices, brought onto one box.

Boxes to plan for: the ones that we know, the registry's own, and any that flags describe.
"""

from collections.abc import Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from orchestrator.causes import Cause
from orchestrator.engines.sizing import DEFAULT_PROMPT_CACHE_MIB, Sizing, SizingMethod
from orchestrator.engines.target import Target
from orchestrator.errors import BadInput, did_you_mean
from orchestrator.host.box import KNOWN_GPUS, Box
from orchestrator.host.memory import HOST, Pool
from orchestrator.registry.schema import BoxSettings
from orchestrator.units import MIB, MIB_PER_GIB, parse_size


class Sized(Struct, frozen=True):
    target: Target
    sizing: Sizing


def size_target(target: Target, box: Box, method: SizingMethod | None = None) -> Sized:
    """Size a target for a box. A planned box has another build, so it gets the formula unless `method` insists."""
    asks_engine = method == "engine" or (method is None and not box.planned)
    installation = target.installation if asks_engine else None
    if installation:
        target.engine.check_flags(installation)
    sizing = target.engine.size(target.weights, installation, box)
    if method == "engine" and sizing.method != "engine":
        message = f'Engine "{target.entry.engine_spec.name}" is not installed, or has no dry run for these weights.'
        raise BadInput(
            Cause.NO_ENGINE, message, f"Run `orchestrator pull --engine-only {target.name}`, or drop --method."
        )
    if installation:
        sizing = replace(sizing, notes=(*sizing.notes, *target.engine_warnings))
    return Sized(target, sizing)


def what_if(weights_bytes: int, kv_bytes: int | None, compute_bytes: int | None) -> Sizing:
    missing = {"the KV cache (--kv-size)": kv_bytes, "the compute buffers (--compute-size)": compute_bytes}
    return Sizing(
        method="formula",
        weights_mib=weights_bytes / MIB,
        kv_mib=kv_bytes and kv_bytes / MIB,
        state_mib=0,
        compute_mib=compute_bytes and compute_bytes / MIB,
        unknowns=tuple(name for name, size in missing.items() if size is None),
        prompt_cache_mib=DEFAULT_PROMPT_CACHE_MIB,
    )


def on_one_box(views: Sequence[tuple[Sized, Box]]) -> tuple[list[Sized], Box]:
    """A box with every card once, under the name that the first entry to see it gives it."""
    cards = list(views[0][1].cards)
    renamed = []
    for sized, view in views:
        names = {}
        for card in view.cards:
            known = next((other for other in cards if other.is_same_as(card)), None)
            if known is None:
                is_taken = any(other.name == card.name for other in cards)
                known = replace(card, name=f"{card.name} of {sized.target.name}") if is_taken else card
                cards.append(known)
            names[card.name] = known.name
        places = [{names.get(name, name): parts} for name, parts in sized.sizing.places_on(view).items()]
        renamed.append(replace(sized, sizing=sized.sizing.placed(*places)))
    return renamed, replace(views[0][1], cards=tuple(cards))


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
