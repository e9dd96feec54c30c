"""The memory that vLLM needs on each node, from config.json and the sizes of the safetensors files.

vLLM has no dry run. The KV figure is nonetheless what it allocates, because we pass that figure to it. Where the user
gives it a share of the device instead, it fills that share, and the KV pool is what the other parts leave of it.
"""

from msgspec.structs import replace

from orchestrator.causes import Cause
from orchestrator.engines.flags import Flags
from orchestrator.engines.sizing import Sizing, batch_or_window_tokens, summed
from orchestrator.engines.vllm import extras, overhead
from orchestrator.engines.vllm.argv import (
    KV_BYTES,
    UTILISATION,
    UTILISATION_GIB,
    batch_asked_for,
    context_asked_for,
    drafter_named_in,
    fits_its_own_context,
    gib_as_mib,
    human_number,
    parallel_ranks,
    utilisation_of,
    value_bytes_of,
    whole_requests_of,
)
from orchestrator.engines.vllm.layers import Config, has_an_encoder, text_config, weights_bytes
from orchestrator.engines.vllm.overhead import Range
from orchestrator.engines.vllm.pool import LEAST_CTX, Demand, demand_of, most_batch_tokens, slots_of, with_pool
from orchestrator.errors import BadInput
from orchestrator.host.box import Box
from orchestrator.host.memory import HOST
from orchestrator.registry.schema import Entry
from orchestrator.units import MIB, format_mib
from orchestrator.weights.files import Bundle

_ASSUMED_BATCH_TOKENS = 8192  # for the gate, where the flags give no batch
_LEFT_FREE_SHARE = 1 / 16  # of a device that `--max-model-len auto` fills, beyond the entry's floor
_SEEN_BY_CUDA = Range(0.98, 1)  # of a card's rated memory, since the driver keeps a little for itself


def size(entry: Entry, bundle: Bundle, flags: Flags, box: Box) -> Sizing:
    """Return the sizing for one node. It is worked out for one card, and repeated on each card that the node uses."""
    config = text_config(bundle.main, flags.json("--hf-overrides"))
    draft_config = text_config(bundle.draft, {}) if bundle.draft else None
    nodes = max(len(entry.nodes), 1)
    cards_per_node = max(parallel_ranks(flags, "tensor", "pipeline", "data", "prefill-context") // nodes, 1)

    card, host_per_card = _with_extras(_card_without_pool(entry, bundle, config, flags, box), config, flags, box)
    processes = overhead.on_the_host(flags, cards_per_node).as_part("compute")
    on_the_host = summed({HOST: processes}, *[{HOST: host_per_card}] * cards_per_node)
    beside_the_share = overhead.beside_the_share(flags, box)
    room_mib = _available_mib(box) - beside_the_share.high
    if box.is_unified:
        room_mib -= sum(on_the_host[HOST].values()) + card.growth_mib

    demand = None
    if card.ctx_size:
        demand = demand_of(config, draft_config, flags, box)
    card = _with_its_pool(card, demand, entry, flags, box, room_mib)
    shortfall = _split_shortfall(config, flags, cards_per_node, box) or card.shortfall or _start_shortfall(flags, box)
    card = replace(card, shortfall=shortfall, unknowns=(*card.unknowns, *extras.unknowns(entry, config, flags, box)))
    each_card = [card.parts, beside_the_share.as_part("compute")]
    names = _card_names(box, cards_per_node)
    return card.placed(*(dict.fromkeys(names, parts) for parts in each_card), on_the_host)


def _card_names(box: Box, count: int) -> list[str]:
    """Return the names of a box's first cards, with made-up names for those that it lacks."""
    names = [card.name for card in box.cards[:count]]
    return names + [f"GPU{index}" for index in range(len(names), count)]


# Everything but the KV pool


def _card_without_pool(entry: Entry, bundle: Bundle, config: Config, flags: Flags, box: Box) -> Sizing:
    """Return the sizing of what lies within vLLM's share of one card, apart from its KV pool."""
    native_ctx = config.get("max_position_embeddings")
    main_bytes = weights_bytes(bundle.main, value_bytes_of(flags))
    draft_bytes = 0.0
    if bundle.draft:
        draft_bytes = weights_bytes(bundle.draft, value_bytes_of(flags))
    unknowns = []
    if not main_bytes:
        unknowns.append("its weights, which are not in safetensors files")
    if not draft_bytes and (drafter := drafter_named_in(flags)):
        unknowns.append(f"the drafter {drafter}, of which we find no safetensors files")

    slots = slots_of(flags, box)
    with_encoder = has_an_encoder(config) and "--language-model-only" not in flags
    runtime = overhead.within_the_share(
        config, flags, box, slots=slots, batch_tokens=most_batch_tokens(flags, box), with_encoder=with_encoder
    )
    encoder_mib = 0.0
    media_cache_mib = 0.0
    if with_encoder:
        encoder_mib = overhead.ENCODER.low
        media_cache_mib = extras.media_cache_mib(flags)
    batch_tokens = batch_asked_for(flags) or _ASSUMED_BATCH_TOKENS
    has_experts = any("expert" in key and value for key, value in config.items())
    return Sizing(
        method="formula",
        weights_mib=main_bytes / parallel_ranks(flags, "tensor", "pipeline") / MIB,
        state_mib=0,
        compute_mib=runtime.low - encoder_mib,
        projector_mib=encoder_mib,
        draft_mib=draft_bytes / MIB,
        margin_mib=runtime.high - runtime.low,
        unknowns=tuple(unknowns),
        media_cache_mib=media_cache_mib,
        floor_mib=entry.memory_floor_mib,
        ctx_size=_context(entry, config, flags),
        native_ctx=native_ctx,
        request_ctx=None if fits_its_own_context(flags) else _context(entry, config, flags),
        slots=slots,
        active_bytes=None if has_experts else round(main_bytes),
        span_tokens=batch_or_window_tokens(batch_tokens, config.get("sliding_window"), native_ctx),
        has_one_pool=True,
    )


def _with_extras(card: Sizing, config: Config, flags: Flags, box: Box) -> tuple[Sizing, dict[str, float]]:
    """Return a card's sizing with what the flags move or add, and the parts that they put on the host for it."""
    places = extras.places(config, flags, box, card.weights_mib)
    on_the_card = places.get(extras.CARD, {})
    on_the_host = places.get(HOST, {})
    offloaded_mib = on_the_host.get("weights", 0)
    card = replace(
        card,
        weights_mib=card.weights_mib - offloaded_mib,
        adapters_mib=on_the_card.get("adapters", 0),
        margin_mib=card.margin_mib + on_the_card.get("margin", 0),
        active_host_bytes=round(offloaded_mib * MIB),
    )
    return card, on_the_host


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


def _with_its_pool(
    card: Sizing, demand: Demand | None, entry: Entry, flags: Flags, box: Box, room_mib: float
) -> Sizing:
    """Return a card's sizing with the pool that the user's flags make, or else with the pool that we plan.

    `room_mib` is what the box has available for vLLM's share.
    """
    if given_bytes := flags.number(KV_BYTES, human_number):
        return with_pool(card, Range(given_bytes / MIB, given_bytes / MIB), demand, flags)
    if share_mib := gib_as_mib(flags, UTILISATION_GIB):
        return _filling_its_share(card, Range(share_mib, share_mib), demand, flags)
    if utilisation := utilisation_of(flags):
        return _filling_its_share(card, _share(utilisation, box), demand, flags)
    if demand is None or not card.ctx_size:
        unknown = f"the KV cache (give {KV_BYTES} or {UTILISATION} in extra_args)"
        return replace(card, unknowns=(*card.unknowns, unknown))
    pool_mib = demand.planned_bytes(card.ctx_size, whole_requests_of(entry, flags)) / MIB
    if fits_its_own_context(flags):
        # vLLM will shorten the context to suit the pool, so the pool shrinks to suit the box.
        room_mib -= card.need_mib + card.floor_mib + _LEFT_FREE_SHARE * box.smallest_device_mib
        pool_mib = min(pool_mib, max(room_mib, demand.planned_bytes(LEAST_CTX, 1) / MIB))
    return with_pool(card, Range(pool_mib, pool_mib), demand, flags)


def _filling_its_share(card: Sizing, share: Range, demand: Demand | None, flags: Flags) -> Sizing:
    """Return a card's sizing with the pool that is left of its share.

    Whatever the runtime does not take goes to the pool, so the sum is known better than either. The runtime may
    still overrun the share, since vLLM measures it by running it.
    """
    most_mib = max(share.high, card.need_mib)
    pool = Range(max(share.low - card.need_mib, 0), max(share.high - (card.need_mib - card.margin_mib), 0))
    card = with_pool(replace(card, margin_mib=0), pool, demand, flags)
    card = replace(card, compute_mib=(card.compute_mib or 0) + max(share.low - card.need_mib, 0))
    return replace(card, margin_mib=max(most_mib - card.need_mib, 0))


def _share(utilisation: float, box: Box) -> Range:
    """Return the memory that a utilisation gives to vLLM on each device."""
    share_mib = utilisation * box.smallest_device_mib
    if box.is_unified:
        return Range(share_mib, share_mib)
    return _SEEN_BY_CUDA * share_mib


def _available_mib(box: Box) -> float:
    """Return the memory that is available on the fullest device."""
    return min(pool.available_mib for pool in box.cards or [box.main_pool])


# What vLLM refuses even where the sizes fit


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
    wanted_mib = _share(utilisation_of(flags) or 0, box).low
    if KV_BYTES in flags and wanted_mib > _available_mib(box):
        return f"starts only with {format_mib(wanted_mib)} free, at {UTILISATION} {flags.get(UTILISATION)}"
    return None
