"""Size a target, or bare figures, without downloading anything."""

from msgspec import Struct
from msgspec.structs import replace

from orchestrator.causes import Cause
from orchestrator.engines.sizing import DEFAULT_PROMPT_CACHE_MIB, Sizing, SizingMethod
from orchestrator.engines.target import Target
from orchestrator.errors import BadInput
from orchestrator.host.box import Box
from orchestrator.units import MIB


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
        message = f'Engine "{target.model.engine_spec.name}" is not installed, or has no dry run for these weights.'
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
