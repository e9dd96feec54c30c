"""Size registry entries, or bare figures, without downloading anything."""

from typing import Literal

from msgspec import Struct

from orchestrator.engines import engine_for
from orchestrator.engines.values import Installation, Sizing
from orchestrator.errors import BadInput
from orchestrator.host.box import Box
from orchestrator.registry.values import Model
from orchestrator.units import MIB
from orchestrator.weights.values import Bundle

Method = Literal["engine", "formula"]
_WHAT_IF_PROMPT_CACHE_MIB = 8192  # llama-server's default


class Sized(Struct, frozen=True):
    """`installation` is the engine that was asked, if one was."""

    model: Model
    bundle: Bundle
    installation: Installation | None
    sizing: Sizing


def size_model(model: Model, box: Box, method: Method | None = None) -> Sized:
    """Another box has another build and backend, so the engine here is asked about it only on request."""
    engine = engine_for(model)
    asks_engine = method == "engine" or (method is None and not box.planned)
    installation = engine.installed() if asks_engine else None
    if installation:
        engine.check_flags(installation)
    bundle = engine.locate()
    sizing = engine.size(bundle, installation)
    if method == "engine" and sizing.method != "engine":
        message = f'Engine "{model.engine_spec.name}" is not installed, or has no dry run for these weights.'
        raise BadInput("no_engine", message, f"Run `orchestrator pull --engine-only {model.name}`, or drop --method.")
    return Sized(model, bundle, installation, sizing)


def what_if(weights_bytes: int, kv_bytes: int | None, compute_bytes: int | None) -> Sizing:
    missing = {"the KV cache (--kv-size)": kv_bytes, "the compute buffers (--compute-size)": compute_bytes}
    return Sizing(
        method="formula",
        weights_mib=weights_bytes / MIB,
        kv_mib=None if kv_bytes is None else kv_bytes / MIB,
        state_mib=0,
        compute_mib=None if compute_bytes is None else compute_bytes / MIB,
        unknowns=tuple(name for name, size in missing.items() if size is None),
        prompt_cache_mib=_WHAT_IF_PROMPT_CACHE_MIB,
    )
