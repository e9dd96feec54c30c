"""vLLM's KV pool on one card: how much the requests of an entry ask of it, and whether a pool of some size will do."""

from bisect import bisect_right
from collections import Counter

from msgspec import Struct
from msgspec.structs import replace

from orchestrator.engines.flags import Flags
from orchestrator.engines.sizing import Sizing
from orchestrator.engines.vllm.argv import (
    DEFAULT_SLOTS,
    POOL_FLAGS,
    SPECULATION,
    batch_asked_for,
    draft_tokens_of,
    fits_its_own_context,
    parallel_ranks,
    speculation_of,
    value_bytes_of,
)
from orchestrator.engines.vllm.layers import Config, Paging, Precision, Shape, Share
from orchestrator.engines.vllm.overhead import Range
from orchestrator.host.box import Box
from orchestrator.units import MIB, MIB_PER_GIB, format_mib, format_range

LEAST_CTX = 1024

_BLOCK_TOKENS = 128  # the largest block that a back end takes by default
_SMALL_BATCH_TOKENS = 2048
_STATES_OF_A_REQUEST = 2  # the live one and a cached one
_MOST_EXCESS = 1.1  # the formula errs high, so a pool may be this much too small and still do


class Demand(Struct, frozen=True, kw_only=True):
    """This works out what requests ask of the KV pool on each card, under an entry's flags."""

    paging: Paging
    stages: int  # of the pipeline, which divide the layers between them
    batch_tokens: int
    most_batch_tokens: int  # the largest batch that any version of vLLM would choose
    least_blocks: int  # to capture graphs of recurrent layers, vLLM needs a block for each slot

    def of_a_request(self, ctx_size: int) -> Share:
        share = self.paging.request(ctx_size, self.batch_tokens)
        return Share(share.kv_bytes / self.stages, share.state_bytes / self.stages)

    def to_start_bytes(self, ctx_size: int) -> float:
        """Return the smallest pool in which one request fits.

        It must fit while a batch is in flight for each stage, and one batch more.
        """
        in_flight_tokens = (self.stages + 1) * self.batch_tokens
        return self.paging.request(ctx_size, in_flight_tokens).total_bytes / self.stages

    @property
    def for_graphs_bytes(self) -> float:
        return self.least_blocks * self.paging.block_bytes / self.stages

    def planned_bytes(self, ctx_size: int, whole_requests: int | None) -> float:
        """Return the pool that we ask for: enough for so many whole contexts, and for any version to start.

        With no number, the slots share one context, and the pool has room for short requests beside a whole one.
        """
        for_slots = (whole_requests or 1) * self.of_a_request(ctx_size).total_bytes
        if whole_requests is None:
            for_slots += (DEFAULT_SLOTS - 1) * self.of_a_request(min(LEAST_CTX, ctx_size)).total_bytes
        to_start = replace(self, batch_tokens=self.most_batch_tokens).to_start_bytes(ctx_size)
        return max(for_slots, to_start, self.for_graphs_bytes) + self.paging.spare_bytes / self.stages

    def longest_context(self, pool_bytes: float, limit: int) -> int:
        """Return the longest context, up to `limit`, with which vLLM will start on a pool of this size."""
        return bisect_right(range(1, limit + 1), pool_bytes, key=self.to_start_bytes)


def demand_of(config: Config, draft_config: Config | None, flags: Flags, box: Box) -> Demand | None:
    """Return a calculator of the KV memory that requests need, or None if the layout of layers is unknown."""
    draft_tokens = draft_tokens_of(flags)
    shape = Shape(ranks=parallel_ranks(flags, "tensor"), precision=_precision(config, flags), draft_tokens=draft_tokens)
    uses_own_mtp = draft_config is None and "mtp" in str(speculation_of(flags).get("method"))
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
    least_blocks = 0
    if any(layer.state_bytes for layer in layers) and "--enforce-eager" not in flags:
        least_blocks = slots_of(flags, box)
    return Demand(
        paging=paging,
        stages=parallel_ranks(flags, "pipeline"),
        batch_tokens=batch_asked_for(flags) or _usual_batch_tokens(box),
        most_batch_tokens=most_batch_tokens(flags, box),
        least_blocks=least_blocks,
    )


def with_pool(card: Sizing, pool: Range, demand: Demand | None, flags: Flags) -> Sizing:
    """Return a card's sizing with a KV pool in this range, and with a shortfall or a doubt if that is too small.

    The pool counts at the least size in the range with which vLLM would start.
    """
    deciding_flag = _flag_that_sizes_the_pool(flags)
    condition = "on this box"
    if deciding_flag:
        condition = f"at {deciding_flag} {flags.get(deciding_flag)}"
    card = replace(card, kv_mib=pool.low)
    if not pool.high:
        return replace(card, shortfall=f"has no room for a KV pool {condition}")
    if demand is None or not card.ctx_size:
        if not pool.low:
            card = replace(card, doubt=f"may have no room for a KV pool {condition}")
        return replace(card, notes=("how many requests its KV pool holds is not known for this kind of model",))

    ctx_size = card.ctx_size
    if fits_its_own_context(flags):
        ctx_size = max(demand.longest_context(pool.low * MIB, ctx_size), min(LEAST_CTX, ctx_size))
    request = demand.of_a_request(ctx_size)
    request_mib = request.total_bytes / MIB
    for_a_request_mib = demand.to_start_bytes(ctx_size) / MIB
    for_graphs_mib = demand.for_graphs_bytes / MIB
    pool_mib = min(max(pool.low, for_a_request_mib, for_graphs_mib), pool.high)
    state_mib = pool_mib * request.state_bytes / request.total_bytes
    requests = round(pool_mib / request_mib, 2)
    card = replace(card, kv_mib=pool_mib - state_mib, state_mib=state_mib, ctx_size=ctx_size, pool_requests=requests)

    a_pool = f"a KV pool of {format_range(pool.low, pool.high)}"
    has_a_pool = f"has {a_pool} {condition}"
    a_request_needs = f"{has_a_pool}, and a request of {ctx_size:,} tokens needs {format_mib(for_a_request_mib)}"
    slots_need = f"{has_a_pool}, and {demand.least_blocks:,} parallel requests need {format_mib(for_graphs_mib)}"
    captures_whole_graphs = SPECULATION not in flags and "--compilation-config" not in flags
    if for_a_request_mib > pool.high * _MOST_EXCESS:
        return replace(card, shortfall=a_request_needs)
    if for_graphs_mib > pool.high * _MOST_EXCESS and captures_whole_graphs:
        return replace(card, shortfall=slots_need)
    if for_a_request_mib > pool.low:
        return replace(card, doubt=a_request_needs)
    if for_graphs_mib > pool.low:
        return replace(card, doubt=slots_need)
    if deciding_flag or fits_its_own_context(flags):
        held = f"about {requests:.1f}"
        if pool.high > pool.low:
            held = f"{requests:.1f} to {pool.high / request_mib:.1f}"
        return replace(card, notes=(f"{condition} {a_pool} holds {held} requests of {ctx_size:,} tokens",))
    return card


def slots_of(flags: Flags, box: Box) -> int:
    """Return how many requests vLLM runs at once. Its own choice goes with its choice of batch."""
    if slots := flags.number("--max-num-seqs"):
        return slots
    if _usual_batch_tokens(box) > _SMALL_BATCH_TOKENS:
        return 1024
    return 256


def most_batch_tokens(flags: Flags, box: Box) -> int:
    """Return the batch that the flags ask for, or else the largest that any version of vLLM would choose."""
    return batch_asked_for(flags) or _batch_tokens_by_size(box)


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
    model_bytes = value_bytes_of(flags)
    cache_type = flags.get("--kv-cache-dtype") or "auto"
    is_one_byte = cache_type.startswith(("fp8", "int8", "nvfp4")) and "--kv-cache-dtype-skip-layers" not in flags
    state_type = flags.get("--mamba-ssm-cache-dtype") or config.get("mamba_ssm_dtype")
    return Precision(
        model=model_bytes,
        cache=1 if is_one_byte else model_bytes,
        state=2 if state_type in ("float16", "bfloat16") else 4,
        scale_per_head=4 if cache_type.endswith("per_token_head") else 0,
    )


def _flag_that_sizes_the_pool(flags: Flags) -> str | None:
    for flag in POOL_FLAGS:
        if flag in flags:
            return flag
    return None
