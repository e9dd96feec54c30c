"""The memory that vLLM needs on each node, from config.json and the sizes of the safetensors files.

vLLM has no dry run. The KV figure is nonetheless what it allocates, because we pass that figure to it. Where the user
gives it a share of the device instead, that share is the need, and the KV pool is what the other parts leave of it.
"""

from bisect import bisect_right
from collections import Counter

from msgspec import Struct
from msgspec.structs import replace

from orchestrator.causes import Cause
from orchestrator.engines.flags import Flags
from orchestrator.engines.sizing import Sizing, batch_or_window_tokens
from orchestrator.engines.vllm.argv import (
    DEFAULT_SLOTS,
    KV_BYTES,
    SPECULATION,
    UTILISATION,
    batch_asked_for,
    context_asked_for,
    fits_its_own_context,
    human_number,
    parallel_ranks,
    utilisation_of,
)
from orchestrator.engines.vllm.layers import (
    Config,
    Paging,
    Precision,
    Shape,
    Share,
    has_an_encoder,
    text_config,
    weights_bytes,
)
from orchestrator.errors import BadInput
from orchestrator.host.box import Box
from orchestrator.registry.schema import Entry
from orchestrator.units import MIB, MIB_PER_GIB, format_mib
from orchestrator.weights.files import Bundle

# These three are allowances, not measurements.
_RUNTIME_MIB = 3072  # Python, torch and the device's context
_GRAPHS_MIB = 2048  # CUDA graphs, which take 0.7 to 1.7 GiB in public logs
_ENCODER_MIB = 2048  # the pass of an image or audio encoder

_BLOCK_TOKENS = 128  # the largest block that a back end takes by default
_SMALL_BATCH_TOKENS = 2048
_ASSUMED_BATCH_TOKENS = 8192  # for the activations, where the flags give no batch
_STATES_OF_A_REQUEST = 2  # the live one and a cached one

_LEFT_FREE_SHARE = 1 / 16  # of a device that `--max-model-len auto` fills, beyond the entry's floor
_LEAST_CTX = 1024
_MOST_EXCESS = 1.1  # the formula errs high, so a pool that the user gives in bytes may be this much too small

# Flags that take memory which the formula cannot size, and what to call that memory.
_UNSIZED_FLAGS = {
    "--config": "the flags in the file of --config",
    "--num-gpu-blocks-override": "the pool that --num-gpu-blocks-override makes",
    "--kv-offloading-size": "the host's cache of --kv-offloading-size",
}


class _Demand(Struct, frozen=True, kw_only=True):
    """This works out what requests ask of the KV pool on each card, under an entry's flags."""

    paging: Paging
    stages: int  # of the pipeline, which divide the layers between them
    batch_tokens: int
    most_batch_tokens: int  # the largest batch that any version of vLLM would choose

    def of_a_request(self, ctx_size: int) -> Share:
        share = self.paging.request(ctx_size, self.batch_tokens)
        return Share(share.kv_bytes / self.stages, share.state_bytes / self.stages)

    def to_start_bytes(self, ctx_size: int) -> float:
        """Return the smallest pool with which vLLM will start.

        One request must fit while a batch is in flight for each stage, and one batch more.
        """
        in_flight_tokens = (self.stages + 1) * self.batch_tokens
        return self.paging.request(ctx_size, in_flight_tokens).total_bytes / self.stages

    def planned_bytes(self, ctx_size: int, slots: int) -> float:
        """Return the pool that we ask for: enough for every slot's whole context, and for any version to start."""
        for_slots = slots * self.of_a_request(ctx_size).total_bytes
        to_start = replace(self, batch_tokens=self.most_batch_tokens).to_start_bytes(ctx_size)
        return max(for_slots, to_start) + self.paging.spare_bytes / self.stages

    def longest_context(self, pool_bytes: float, limit: int) -> int:
        """Return the longest context, up to `limit`, with which vLLM will start on a pool of this size."""
        return bisect_right(range(1, limit + 1), pool_bytes, key=self.to_start_bytes)


def size(entry: Entry, bundle: Bundle, flags: Flags, box: Box) -> Sizing:
    """Return the sizing for one node. It is worked out for one card, and repeated on each card that the node uses."""
    config = text_config(bundle.main, flags.json("--hf-overrides"))
    draft_config = text_config(bundle.draft, {}) if bundle.draft else None
    nodes = max(len(entry.nodes), 1)
    cards_per_node = max(parallel_ranks(flags, "tensor", "pipeline", "data") // nodes, 1)

    card = _card_without_pool(entry, bundle, config, flags)
    demand = None
    if card.ctx_size:
        demand = _demand_of(config, draft_config, flags, box)
    pool_mib = _pool_mib(card, demand, flags, box)
    if pool_mib is None:
        card = replace(card, unknowns=(f"the KV cache (give {KV_BYTES} or {UTILISATION} in extra_args)",))
    else:
        card = _with_pool(card, pool_mib, demand, flags)

    shortfall = _split_shortfall(config, flags, cards_per_node, box) or card.shortfall or _start_shortfall(flags, box)
    card = replace(
        card,
        shortfall=shortfall,
        unknowns=(*card.unknowns, *_unknowns(entry, flags)),
        notes=(*card.notes, *_notes(flags)),
    )
    return card.placed(dict.fromkeys(_card_names(box, cards_per_node), card.parts))


def _card_names(box: Box, count: int) -> list[str]:
    """Return the names of a box's first cards, with made-up names for those that it lacks."""
    names = [card.name for card in box.cards[:count]]
    return names + [f"GPU{index}" for index in range(len(names), count)]


# Everything but the KV pool


def _card_without_pool(entry: Entry, bundle: Bundle, config: Config, flags: Flags) -> Sizing:
    """Return the sizing of one card, apart from its KV pool."""
    native_ctx = config.get("max_position_embeddings")
    batch_tokens = batch_asked_for(flags) or _ASSUMED_BATCH_TOKENS
    main_bytes = weights_bytes(bundle.main, _value_bytes(flags))
    draft_bytes = 0.0
    if bundle.draft:
        draft_bytes = weights_bytes(bundle.draft, _value_bytes(flags))
    encoder_mib = 0
    if has_an_encoder(config) and "--language-model-only" not in flags:
        encoder_mib = _ENCODER_MIB
    has_experts = any("expert" in key and value for key, value in config.items())
    return Sizing(
        method="formula",
        weights_mib=main_bytes / parallel_ranks(flags, "tensor", "pipeline") / MIB,
        state_mib=0,
        compute_mib=_compute_mib(config, flags, batch_tokens),
        projector_mib=encoder_mib,
        draft_mib=draft_bytes / MIB,
        floor_mib=entry.memory_floor_mib,
        ctx_size=_context(entry, config, flags),
        native_ctx=native_ctx,
        active_bytes=None if has_experts else round(main_bytes),
        span_tokens=batch_or_window_tokens(batch_tokens, config.get("sliding_window"), native_ctx),
        has_one_pool=True,
    )


def _compute_mib(config: Config, flags: Flags, batch_tokens: int) -> float:
    """Return the allowance for the runtime, the activations of one batch and the compiled graphs."""
    activations_per_token = 4 * _width(config, "intermediate_size") + 16 * _width(config, "hidden_size")
    compute_mib = _RUNTIME_MIB + activations_per_token * batch_tokens * 2 / MIB  # two bytes each
    if "--enforce-eager" not in flags:
        compute_mib += _GRAPHS_MIB
    return compute_mib


def _width(config: Config, key: str) -> int:
    """Return a width from the configuration. Of a model that gives one for each layer, return the largest."""
    width = config.get(key) or 0
    if isinstance(width, list):
        width = max(width)
    return int(width)


def _value_bytes(flags: Flags) -> int:
    """Return the bytes of one number in the type that the model computes in."""
    return 4 if flags.get("--dtype") in ("float32", "float") else 2


def _context(entry: Entry, config: Config, flags: Flags) -> int | None:
    """Return the context that the flags ask for, or else the model's own. Raise if vLLM would refuse its length."""
    native_ctx = config.get("max_position_embeddings")
    asked = context_asked_for(flags)
    if asked is None:
        return native_ctx
    is_scaled = config.get("rope_scaling") or (config.get("rope_parameters") or {}).get("factor")
    may_exceed = is_scaled or "--hf-overrides" in flags or "VLLM_ALLOW_LONG_MAX_MODEL_LEN" in entry.env
    if native_ctx and asked > native_ctx and not may_exceed:
        message = f"{entry.label} asks for a context of {asked:,}, and the model has {native_ctx:,}."
        raise BadInput(Cause.CONTEXT_ABOVE_MODEL_LIMIT, message, f"Set ctx_size to {native_ctx} or less.")
    return asked


# The KV pool


def _demand_of(config: Config, draft_config: Config | None, flags: Flags, box: Box) -> _Demand | None:
    """Return a calculator of the KV memory that requests need, or None if the layout of layers is unknown."""
    speculation = flags.json(SPECULATION)
    draft_tokens = int(speculation.get("num_speculative_tokens") or 0)
    shape = Shape(ranks=parallel_ranks(flags, "tensor"), precision=_precision(config, flags), draft_tokens=draft_tokens)
    uses_own_mtp = draft_config is None and "mtp" in str(speculation.get("method"))
    layers = shape.layers_of(config, with_mtp=uses_own_mtp)
    if layers is None:
        return None
    if draft_config:  # a drafter's layers live in the same pool
        layers += shape.layers_of(draft_config) or Counter()
    if "--disable-hybrid-kv-cache-manager" in flags:  # every layer then keeps the whole context
        layers = Counter(replace(layer, window=None) for layer in layers.elements())
    paging = Paging(
        layers=layers,
        least_block_tokens=flags.number("--block-size") or _BLOCK_TOKENS,
        states=_STATES_OF_A_REQUEST + draft_tokens,
        context_ranks=parallel_ranks(flags, "decode-context"),
    )
    asked_batch_tokens = batch_asked_for(flags)
    return _Demand(
        paging=paging,
        stages=parallel_ranks(flags, "pipeline"),
        batch_tokens=asked_batch_tokens or _usual_batch_tokens(box),
        most_batch_tokens=asked_batch_tokens or _batch_tokens_by_size(box),
    )


def _batch_tokens_by_size(box: Box) -> int:
    """Return the default batch that vLLM chooses by the size of the device."""
    device_gib = box.smallest_device_mib / MIB_PER_GIB
    if device_gib >= 160:
        return 16384
    if device_gib >= 70:
        return 8192
    return _SMALL_BATCH_TOKENS


def _usual_batch_tokens(box: Box) -> int:
    """Return vLLM's usual default batch on this box. Two kinds of GPU get the small one in spite of their size."""
    gpu = box.gpu or ""
    if "GB10" in gpu or "A100" in gpu:
        return _SMALL_BATCH_TOKENS
    return _batch_tokens_by_size(box)


def _precision(config: Config, flags: Flags) -> Precision:
    """Return the bytes that each kind of number takes. A type that we do not know counts as the larger size."""
    model_bytes = _value_bytes(flags)
    cache_type = flags.get("--kv-cache-dtype") or "auto"
    is_one_byte = cache_type.startswith(("fp8", "int8", "nvfp4")) and "--kv-cache-dtype-skip-layers" not in flags
    state_type = flags.get("--mamba-ssm-cache-dtype") or config.get("mamba_ssm_dtype")
    return Precision(
        model=model_bytes,
        cache=1 if is_one_byte else model_bytes,
        state=2 if state_type in ("float16", "bfloat16") else 4,
        scale_per_head=4 if cache_type.endswith("per_token_head") else 0,
    )


def _pool_mib(card: Sizing, demand: _Demand | None, flags: Flags, box: Box) -> float | None:
    """Return the size of one card's KV pool: what the user's flags make it, or else what we plan. None is unknown."""
    if given_bytes := flags.number(KV_BYTES, human_number):
        return given_bytes / MIB
    if utilisation := utilisation_of(flags):
        return max(utilisation * box.smallest_device_mib - card.need_mib, 0)
    if demand is None or not card.ctx_size:
        return None
    slots = flags.number("--max-num-seqs") or DEFAULT_SLOTS
    planned_mib = demand.planned_bytes(card.ctx_size, slots) / MIB
    if not fits_its_own_context(flags):
        return planned_mib
    # vLLM will shorten the context to suit the pool, so the pool shrinks to suit the box.
    room_mib = _available_mib(box) - card.need_mib - card.floor_mib - _LEFT_FREE_SHARE * box.smallest_device_mib
    least_mib = demand.planned_bytes(_LEAST_CTX, 1) / MIB
    return min(planned_mib, max(room_mib, least_mib))


def _with_pool(card: Sizing, pool_mib: float, demand: _Demand | None, flags: Flags) -> Sizing:
    """Return a card's sizing with a KV pool of this size, and with a shortfall if one request would not fit in it."""
    deciding_flag = _flag_that_sizes_the_pool(flags)
    condition = "on this box"
    if deciding_flag:
        condition = f"at {deciding_flag} {flags.get(deciding_flag)}"
    card = replace(card, kv_mib=pool_mib)
    if not pool_mib:
        return replace(card, shortfall=f"has no room for a KV pool {condition}")
    if demand is None or not card.ctx_size:
        return replace(card, notes=("how many requests its KV pool holds is not known for this kind of model",))

    ctx_size = card.ctx_size
    if fits_its_own_context(flags):
        ctx_size = max(demand.longest_context(pool_mib * MIB, ctx_size), min(_LEAST_CTX, ctx_size))
    request = demand.of_a_request(ctx_size)
    requests = round(pool_mib * MIB / request.total_bytes, 2)
    state_mib = pool_mib * request.state_bytes / request.total_bytes
    card = replace(card, kv_mib=pool_mib - state_mib, state_mib=state_mib, ctx_size=ctx_size, pool_requests=requests)

    pool = f"a KV pool of {format_mib(pool_mib)}"
    needed_mib = demand.to_start_bytes(ctx_size) / MIB
    tolerated_mib = pool_mib
    if deciding_flag == KV_BYTES:
        tolerated_mib *= _MOST_EXCESS
    if needed_mib > tolerated_mib:
        shortfall = f"has {pool} {condition}, and a request of {ctx_size:,} tokens needs {format_mib(needed_mib)}"
        return replace(card, shortfall=shortfall)
    if deciding_flag or fits_its_own_context(flags):
        note = f"{condition} {pool} holds about {requests:.1f} requests of {ctx_size:,} tokens"
        return replace(card, notes=(note,))
    return card


def _flag_that_sizes_the_pool(flags: Flags) -> str | None:
    for flag in (KV_BYTES, UTILISATION):
        if flag in flags:
            return flag
    return None


def _available_mib(box: Box) -> float:
    """Return the memory that is available on the fullest device."""
    return min(pool.available_mib for pool in box.cards or [box.main_pool])


# What the formula does not size, and what vLLM refuses even where the sizes fit


def _unknowns(entry: Entry, flags: Flags) -> list[str]:
    unknowns = [what for flag, what in _UNSIZED_FLAGS.items() if flag in flags]
    if "--enable-lora" in flags and UTILISATION not in flags:  # a share of the device would hold the adapters too
        unknowns.append("the adapters of --enable-lora")
    if "model" in flags.json(SPECULATION) and not entry.speculative.draft:
        unknowns.append("the drafter that --speculative-config names (give it as speculative.draft)")
    if "VLLM_CPU_KVCACHE_SPACE" in entry.env:
        unknowns.append("the pool that VLLM_CPU_KVCACHE_SPACE makes")
    return unknowns


def _notes(flags: Flags) -> list[str]:
    if "--cpu-offload-gb" in flags:
        return ["the weights that --cpu-offload-gb moves to the host are still counted on the GPU"]
    return []


def _split_shortfall(config: Config, flags: Flags, cards_per_node: int, box: Box) -> str | None:
    """Return why the model cannot be split between GPUs as the flags ask, or None if it can."""
    heads = config.get("num_attention_heads")
    ranks = parallel_ranks(flags, "tensor")
    if isinstance(heads, int) and heads % ranks:
        return f"has {heads} attention heads, which do not divide between {ranks} ranks"
    gpus = len(box.cards)
    if not gpus and box.gpu is not None:  # a GPU that has only the host's memory is not among the cards
        gpus = 1
    if 0 < gpus < cards_per_node:
        return f"is split over {cards_per_node} GPUs, and this box has {gpus}: name the other boxes in nodes"
    return None


def _start_shortfall(flags: Flags, box: Box) -> str | None:
    """Return why vLLM's check of free memory would fail, or None if it would pass.

    vLLM holds free memory to the utilisation even when it is told the size of its pool.
    """
    wanted_mib = (utilisation_of(flags) or 0) * box.smallest_device_mib
    if KV_BYTES in flags and wanted_mib > _available_mib(box):
        return f"starts only with {format_mib(wanted_mib)} free, at {UTILISATION} {flags.get(UTILISATION)}"
    return None
