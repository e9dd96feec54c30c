"""What one request asks of the pool on each card, under an entry's flags."""

from bisect import bisect_right
from collections import Counter

from msgspec import Struct
from msgspec.structs import replace

from orchestrator.engines.flags import Flags
from orchestrator.engines.vllm.argv import human_number
from orchestrator.engines.vllm.layers import Config, Layer, Precision, Shape
from orchestrator.engines.vllm.pool import Paging, Share
from orchestrator.host.box import Box
from orchestrator.units import MIB_PER_GIB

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
