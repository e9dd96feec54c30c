"""Count the conversations that vLLM keeps warm. Their blocks stay in its KV pool until another request needs them."""

import math
from collections import Counter

from msgspec.structs import replace

from orchestrator.engines.flags import Flags
from orchestrator.engines.sizing import Sizing
from orchestrator.engines.vllm.argv import KV_BYTES
from orchestrator.engines.vllm.layers import text_config
from orchestrator.engines.vllm.pool import demand_of
from orchestrator.engines.warmth import Change, Warmth
from orchestrator.host.box import Box
from orchestrator.units import MIB, format_mib
from orchestrator.weights.files import Bundle


def warmth_of(bundle: Bundle, flags: Flags, box: Box, sizing: Sizing, depth: int) -> Warmth:
    """Return how many conversations of this depth the pool holds. Where it is a range, its low end counts."""
    prefix_caching = flags.find("--enable-prefix-caching")
    if prefix_caching and prefix_caching.words[0].startswith("--no"):
        return Warmth(0, "its prefix caching is off", changes=(Change(words=("--enable-prefix-caching",)),))
    config = text_config(bundle.main, flags.json("--hf-overrides"))
    draft_config = text_config(bundle.draft, {}) if bundle.draft else None
    demand = demand_of(config, draft_config, flags, box)
    pool_mib = sizing.first_card.get("kv")
    if demand is None or not pool_mib:
        return Warmth(None, "we do not know how many tokens its KV pool holds")
    paging = demand.paging
    if any(layer.state_bytes for layer in paging.layers):
        return Warmth(None, "whether and where vLLM caches a recurrent state depends on its version and on the model")

    # Blocks that a window has passed stay cached, and push out those of other conversations as if they were in use.
    layers = Counter(replace(layer, window=layer.window and depth) for layer in paging.layers.elements())
    demand = replace(demand, paging=replace(paging, layers=layers))
    conversation_bytes = demand.of_a_request(depth).total_bytes
    spare_bytes = paging.block_bytes / demand.stages  # vLLM keeps one block for itself
    count = max(int((pool_mib * MIB - spare_bytes) // conversation_bytes), 1)  # it starts only if one request fits
    larger_pool = Change(words=(KV_BYTES, str(math.ceil((count + 1) * conversation_bytes + spare_bytes))))
    conversation_mib = round(conversation_bytes / MIB, 2)
    reason = f"each takes up to {format_mib(conversation_mib)} of a KV pool of {format_mib(pool_mib)}"
    return Warmth(count, reason, conversation_mib, (larger_pool,))
