"""What one request asks of the pool on each card, under an entry's flags.

What the formula does not size, and what vLLM refuses however much memory is free.

What vLLM needs on each node, from config.json and the sizes of the safetensors files.

vLLM has no dry run. The KV figure is nonetheless what it allocates, because we pass that figure to it. Where the user
gives it a share of the device instead, that share is the need, and the pool is what the rest leaves of it.
"""

import math
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator

from msgspec import Struct
from msgspec.structs import replace

from orchestrator.causes import Cause
from orchestrator.engines.flags import Flags
from orchestrator.engines.sizing import Sizing, span_of
from orchestrator.engines.vllm import layers as checkpoint
from orchestrator.engines.vllm.argv import (
    DEFAULT_SLOTS,
    KV_BYTES,
    UTILISATION,
    fits_its_own_context,
    human_number,
    utilisation_of,
)
from orchestrator.engines.vllm.layers import Config, Layer, Paging, Precision, Shape, Share
from orchestrator.errors import BadInput
from orchestrator.host.box import Box
from orchestrator.registry.schema import Entry
from orchestrator.units import MIB, MIB_PER_GIB, format_mib
from orchestrator.weights.files import Bundle

_BLOCK_TOKENS = 128  # the largest that a back end takes by default
_SMALL_BATCH_TOKENS = 2048
_BATCH_TOKENS_FROM_GIB = {160: 16384, 70: 8192, 0: _SMALL_BATCH_TOKENS}  # vLLM's default, by the size of the device
_LIVE_AND_CACHED = 2


class Demand(Struct, frozen=True, kw_only=True):
    paging: Paging
    stages: int
    batch_tokens: int
    most_batch_tokens: int  # in any version

    def of_a_request(self, ctx_size: int) -> Share:
        share = self.paging.request(ctx_size, self.batch_tokens)
        return Share(share.kv_bytes / self.stages, share.state_bytes / self.stages)

    def to_start_bytes(self, ctx_size: int) -> float:
        """vLLM refuses to start unless one request fits with a batch in flight for each stage, and one more."""
        return self.paging.request(ctx_size, (self.stages + 1) * self.batch_tokens).total_bytes / self.stages

    def planned_bytes(self, ctx_size: int, slots: int) -> float:
        to_start = replace(self, batch_tokens=self.most_batch_tokens).to_start_bytes(ctx_size)
        return max(slots * self.of_a_request(ctx_size).total_bytes, to_start) + self.paging.spare_bytes / self.stages

    def longest_in(self, pool_bytes: float, limit: int) -> int:
        return bisect_right(range(1, limit + 1), pool_bytes, key=self.to_start_bytes)


def value_bytes(flags: Flags) -> int:
    return 4 if flags.get("--dtype") in ("float32", "float") else 2


def demand_of(config: Config, draft: Config | None, flags: Flags, box: Box) -> Demand | None:
    """None for a layout that is not known."""
    speculation = flags.json("--speculative-config")
    draft_tokens = int(speculation.get("num_speculative_tokens") or 0)
    ranks = flags.number("--tensor-parallel-size") or 1
    shape = Shape(ranks=ranks, precision=_precision(config, flags), draft_tokens=draft_tokens)
    layers = shape.layers_of(config, with_mtp=draft is None and "mtp" in str(speculation.get("method")))
    if layers is None:
        return None
    if draft:  # its layers live in the same pool
        layers += shape.layers_of(draft) or Counter()
    if "--disable-hybrid-kv-cache-manager" in flags:
        layers = _with_no_windows(layers)
    paging = Paging(
        layers=layers,
        least_block_tokens=flags.number("--block-size") or _BLOCK_TOKENS,
        states=_LIVE_AND_CACHED + draft_tokens,
        context_ranks=flags.number("--decode-context-parallel-size") or 1,
    )
    given = flags.number("--max-num-batched-tokens", human_number)
    device_gib = box.smallest_device_mib / MIB_PER_GIB
    by_size = next(tokens for gib, tokens in _BATCH_TOKENS_FROM_GIB.items() if device_gib >= gib)
    usual = _SMALL_BATCH_TOKENS if "GB10" in (box.gpu or "") or "A100" in (box.gpu or "") else by_size
    stages = flags.number("--pipeline-parallel-size") or 1
    return Demand(paging=paging, stages=stages, batch_tokens=given or usual, most_batch_tokens=given or by_size)


def _precision(config: Config, flags: Flags) -> Precision:
    """A type that is not known counts as the larger that it could be."""
    model, cache_type = value_bytes(flags), flags.get("--kv-cache-dtype") or "auto"
    is_one_byte = cache_type.startswith(("fp8", "int8", "nvfp4")) and "--kv-cache-dtype-skip-layers" not in flags
    state_type = flags.get("--mamba-ssm-cache-dtype") or config.get("mamba_ssm_dtype")
    return Precision(
        model=model,
        cache=1 if is_one_byte else model,
        state=2 if state_type in ("float16", "bfloat16") else 4,
        scale_a_head=4 if cache_type.endswith("per_token_head") else 0,
    )


def _with_no_windows(layers: Counter[Layer]) -> Counter[Layer]:
    return Counter(replace(layer, window=None) for layer in layers.elements())


_UNSIZED = {
    "--config": "the flags in the file of --config",
    "--num-gpu-blocks-override": "the pool that --num-gpu-blocks-override makes",
    "--kv-offloading-size": "the host's cache of --kv-offloading-size",
}


def sizing_unknowns(model: Entry, flags: Flags) -> Iterator[str]:
    yield from (what for flag, what in _UNSIZED.items() if flag in flags)
    if "--enable-lora" in flags and UTILISATION not in flags:  # a share of the device holds them too
        yield "the adapters of --enable-lora"
    if "model" in flags.json("--speculative-config") and not model.speculative.draft:
        yield "the drafter that --speculative-config names (give it as speculative.draft)"
    if "VLLM_CPU_KVCACHE_SPACE" in model.env:
        yield "the pool that VLLM_CPU_KVCACHE_SPACE makes"


def sizing_notes(flags: Flags) -> Iterator[str]:
    if "--cpu-offload-gb" in flags:
        yield "the weights that --cpu-offload-gb moves to the host are still counted on the GPU"


def impossible_split(config: Config, flags: Flags, cards: int, box: Box) -> str | None:
    """`cards` is how many it wants on each node."""
    heads, ranks = config.get("num_attention_heads"), flags.number("--tensor-parallel-size") or 1
    if isinstance(heads, int) and heads % ranks:
        return f"has {heads} attention heads, which do not divide between {ranks} ranks"
    here = len(box.cards) or int(box.gpu is not None)
    if 0 < here < cards:
        return f"is split over {cards} GPUs, and this box has {here}: name the other boxes in nodes"
    return None


# Allowances, not measurements: Python, torch and the device context; CUDA graphs (0.7 to 1.7 GiB in public logs);
# and an image or audio encoder's own pass.
_RUNTIME_MIB, _GRAPHS_MIB, _ENCODER_MIB = 3072, 2048, 2048
_DEFAULT_BATCH_TOKENS = 8192
_LEFT_FREE_SHARE = 1 / 16  # of a device that `--max-model-len auto` fills, beyond the entry's floor
_LEAST_CTX = 1024
_MOST_EXCESS = 1.1  # the formula errs high, so a pool that the user gives in bytes has its chance


def size(model: Entry, bundle: Bundle, flags: Flags, box: Box) -> Sizing:
    config = checkpoint.text_config(bundle.main, flags.json("--hf-overrides"))
    draft = checkpoint.text_config(bundle.draft, {}) if bundle.draft else None
    cards = max(_ranks(flags, "tensor", "pipeline", "data") // max(len(model.nodes), 1), 1)
    card = _beside_the_pool(model, bundle, config, flags)
    demand = demand_of(config, draft, flags, box) if card.ctx_size else None
    pool_mib = _pool_mib(card, demand, flags, box)
    if pool_mib is None:
        card = replace(card, unknowns=(f"the KV cache (give {KV_BYTES} or {UTILISATION} in extra_args)",))
    else:
        card = _with_pool(card, pool_mib, demand, flags)
    card = replace(
        card,
        shortfall=impossible_split(config, flags, cards, box) or card.shortfall or _refusal_at_start(flags, box),
        unknowns=(*card.unknowns, *sizing_unknowns(model, flags)),
        notes=(*card.notes, *sizing_notes(flags)),
    )
    names = [pool.name for pool in box.cards[:cards]] + [f"GPU{index}" for index in range(len(box.cards), cards)]
    return card.placed(dict.fromkeys(names, card.parts))


def _ranks(flags: Flags, *kinds: str) -> int:
    return math.prod(flags.number(f"--{kind}-parallel-size") or 1 for kind in kinds)


def _beside_the_pool(model: Entry, bundle: Bundle, config: Config, flags: Flags) -> Sizing:
    """For one card."""
    native = config.get("max_position_embeddings")
    batch_tokens = flags.number("--max-num-batched-tokens", human_number) or _DEFAULT_BATCH_TOKENS
    activations = 4 * _width(config, "intermediate_size") + 16 * _width(config, "hidden_size")
    runtime_mib = _RUNTIME_MIB + activations * batch_tokens * 2 / MIB
    if "--enforce-eager" not in flags:
        runtime_mib += _GRAPHS_MIB
    has_an_encoder = checkpoint.has_an_encoder(config) and "--language-model-only" not in flags
    has_experts = any("expert" in key and value for key, value in config.items())
    weights_bytes = checkpoint.weights_bytes(bundle.main, value_bytes(flags))
    return Sizing(
        method="formula",
        weights_mib=weights_bytes / _ranks(flags, "tensor", "pipeline") / MIB,
        state_mib=0,
        compute_mib=runtime_mib,
        projector_mib=_ENCODER_MIB if has_an_encoder else 0,
        draft_mib=checkpoint.weights_bytes(bundle.draft, value_bytes(flags)) / MIB if bundle.draft else 0,
        floor_mib=model.memory_floor_mib,
        ctx_size=_context(model, config, flags),
        native_ctx=native,
        active_bytes=None if has_experts else round(weights_bytes),
        span_tokens=span_of(batch_tokens, config.get("sliding_window"), native),
        has_one_pool=True,
    )


def _width(config: Config, key: str) -> int:
    """Some models give one for each layer."""
    width = config.get(key) or 0
    return int(max(width) if isinstance(width, list) else width)


def _context(model: Entry, config: Config, flags: Flags) -> int | None:
    native, asked = config.get("max_position_embeddings"), flags.number("--max-model-len", human_number) or 0
    is_scaled = config.get("rope_scaling") or (config.get("rope_parameters") or {}).get("factor")
    may_exceed = is_scaled or "--hf-overrides" in flags or "VLLM_ALLOW_LONG_MAX_MODEL_LEN" in model.env
    if native and asked > native and not may_exceed:
        message = f"{model.label} asks for a context of {asked:,}, and the model has {native:,}."
        raise BadInput(Cause.CONTEXT_ABOVE_MODEL_LIMIT, message, f"Set ctx_size to {native} or less.")
    return asked if asked > 0 else native


def _pool_mib(card: Sizing, demand: Demand | None, flags: Flags, box: Box) -> float | None:
    if given := flags.number(KV_BYTES, human_number):
        return given / MIB
    if utilisation := utilisation_of(flags):
        return max(utilisation * box.smallest_device_mib - card.need_mib, 0)
    if not (demand and card.ctx_size):
        return None
    planned_mib = demand.planned_bytes(card.ctx_size, flags.number("--max-num-seqs") or DEFAULT_SLOTS) / MIB
    if not fits_its_own_context(flags):
        return planned_mib
    room_mib = _available_mib(box) - card.need_mib - card.floor_mib - _LEFT_FREE_SHARE * box.smallest_device_mib
    return min(planned_mib, max(room_mib, demand.planned_bytes(_LEAST_CTX, 1) / MIB))


def _with_pool(card: Sizing, pool_mib: float, demand: Demand | None, flags: Flags) -> Sizing:
    given = next((flag for flag in (KV_BYTES, UTILISATION) if flag in flags), None)
    under = f"at {given} {flags.get(given)}" if given else "on this box"
    card = replace(card, kv_mib=pool_mib)
    if not pool_mib:
        return replace(card, shortfall=f"has no room for a KV pool {under}")
    if not (demand and card.ctx_size):
        return replace(card, notes=("how many requests its KV pool holds is not known for this kind of model",))
    ctx_size = card.ctx_size
    if fits_its_own_context(flags):
        ctx_size = max(demand.longest_in(pool_mib * MIB, ctx_size), min(_LEAST_CTX, ctx_size))
    request = demand.of_a_request(ctx_size)
    requests = round(pool_mib * MIB / request.total_bytes, 2)
    state_mib = pool_mib * request.state_bytes / request.total_bytes
    card = replace(card, kv_mib=pool_mib - state_mib, state_mib=state_mib, ctx_size=ctx_size, pool_requests=requests)
    needed_mib = demand.to_start_bytes(ctx_size) / MIB
    pool = f"a KV pool of {format_mib(pool_mib)}"
    if needed_mib > pool_mib * (_MOST_EXCESS if given == KV_BYTES else 1):
        shortfall = f"has {pool} {under}, and a request of {ctx_size:,} tokens needs {format_mib(needed_mib)}"
        return replace(card, shortfall=shortfall)
    if given or fits_its_own_context(flags):
        return replace(card, notes=(f"{under} {pool} holds about {requests:.1f} requests of {ctx_size:,} tokens",))
    return card


def _refusal_at_start(flags: Flags, box: Box) -> str | None:
    """vLLM holds free memory to the utilisation even when it is told the size of its pool."""
    wanted_mib = (utilisation_of(flags) or 0) * box.smallest_device_mib
    if KV_BYTES in flags and wanted_mib > _available_mib(box):
        return f"starts only with {format_mib(wanted_mib)} free, at {UTILISATION} {flags.get(UTILISATION)}"
    return None


def _available_mib(box: Box) -> float:
    return min(pool.available_mib for pool in box.cards or [box.main_pool])
