"""The flags that move vLLM's memory to the host or add to it. Each is either sized here or named as an unknown."""

from orchestrator.engines.flags import Flags
from orchestrator.engines.sizing import Places, summed
from orchestrator.engines.vllm.argv import gib_as_mib, parallel_ranks, speculation_of
from orchestrator.engines.vllm.layers import Config, width_of
from orchestrator.engines.vllm.overhead import Range
from orchestrator.host.box import Box
from orchestrator.host.memory import HOST
from orchestrator.registry.schema import Entry
from orchestrator.units import MIB

CARD = "each card"

_PINNED = Range(1, 2)  # torch rounds each pinned allocation up to a power of two
_DEFAULT_MEDIA_CACHE_MIB = 4096
_DEFAULT_LORA_RANK = 16
_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts")
_LAYERS_WITH_TABLES = ("engram_layer_ids", "ple_layer_ids")

# Flags that take memory which the formula cannot size, and what to call that memory.
_UNSIZED_FLAGS = {
    "--config": "the flags in the file of --config",
    "--hf-config-path": "the model that --hf-config-path describes",
    "--num-gpu-blocks-override": "the pool that --num-gpu-blocks-override makes",
    "--kv-transfer-config": "the buffers of --kv-transfer-config",
    "--ec-transfer-config": "the buffers of --ec-transfer-config",
    "--aux-output-config": "the cache of --aux-output-config",
    "--eplb-config": "the copies of experts that --eplb-config makes",
    "--mm-ipc-gpu-memory-gb": "what --mm-ipc-gpu-memory-gb takes from the pool",
    "--mm-processor-device": "the processor that --mm-processor-device moves",
    "--speculative-model": "the drafter of --speculative-model (give it as speculative.draft)",
}


def places(config: Config, flags: Flags, box: Box, weights_mib: float) -> Places:
    """Return what the flags add to each card, under the name CARD, and what they add to the host for each card.

    `weights_mib` is one card's share of the weights. What leaves the card for the host is among the host's weights.
    """
    offloaded_mib = _offloaded_mib(config, flags, weights_mib)
    pieces: list[Places] = [{HOST: (_PINNED * offloaded_mib).as_part("weights")}]
    if "--cpu-offload-params" in flags or "--offload-group-size" in flags:
        pieces.append({CARD: {"margin": offloaded_mib}})  # only the weights that match are moved

    cache_mib = (gib_as_mib(flags, "--kv-offloading-size") or 0) / parallel_ranks(flags, "tensor", "pipeline")
    pieces.append({HOST: (_PINNED * cache_mib).as_part("kv")})
    pieces.append({HOST: {"margin": gib_as_mib(flags, "--swap-space") or 0}})  # only older releases allocate it
    if "--enable-sleep-mode" in flags and not box.is_unified:
        pieces.append({HOST: {"margin": weights_mib}})  # they wait there while the server sleeps

    if "--enable-lora" in flags:
        adapter_mib = _adapter_mib(config, flags)
        on_the_card = flags.number("--max-loras") or 1
        on_the_host = flags.number("--max-cpu-loras") or on_the_card
        pieces.append({CARD: {"adapters": on_the_card * adapter_mib}})
        pieces.append({HOST: (_PINNED * (on_the_host * adapter_mib)).as_part("adapters")})
    return summed(*pieces)


def media_cache_mib(flags: Flags) -> float:
    """Return how far the caches of processed images and audio may grow on the host. Each engine has one."""
    cap_mib = gib_as_mib(flags, "--mm-processor-cache-gb")
    if cap_mib is None:
        cap_mib = _DEFAULT_MEDIA_CACHE_MIB
    return cap_mib * parallel_ranks(flags, "data")


def unknowns(entry: Entry, config: Config, flags: Flags, box: Box) -> list[str]:
    """Return the memory that the flags or the model ask for and that we cannot size."""
    unsized = [what for flag, what in _UNSIZED_FLAGS.items() if flag in flags]
    if "--enable-lora" in flags and not _adapter_mib(config, flags):
        unsized.append("the adapters of --enable-lora")
    if flags.get("--kv-offloading-backend") not in (None, "native"):
        unsized.append("the cache of --kv-offloading-backend")
    if "--device-ids" in flags and len(box.cards) > 1:
        unsized.append("the cards that --device-ids chooses (set CUDA_VISIBLE_DEVICES in env instead)")
    if speculation_of(flags).get("method") == "custom_class":
        unsized.append("the proposer that --speculative-config names")
    if "VLLM_CPU_KVCACHE_SPACE" in entry.env:
        unsized.append("the pool that VLLM_CPU_KVCACHE_SPACE makes")
    if "speculators_config" in config:
        unsized.append("the model that this drafter names (serve that one, with this as speculative.draft)")
    if not box.is_unified and any(config.get(key) for key in _LAYERS_WITH_TABLES):
        unsized.append("the tables of embeddings that vLLM keeps on the host")
    return unsized


def _offloaded_mib(config: Config, flags: Flags, weights_mib: float) -> float:
    """Return how much of one card's weights the flags move to the host. Only layers move, not the embeddings."""
    tables = 1 if config.get("tie_word_embeddings") else 2
    embeddings_mib = tables * width_of(config, "vocab_size") * width_of(config, "hidden_size") * 2 / MIB
    layers_mib = max(weights_mib - embeddings_mib / parallel_ranks(flags, "tensor"), 0)
    if group_size := flags.number("--offload-group-size"):
        asked_mib = layers_mib * (flags.number("--offload-num-in-group") or 1) / group_size
    else:
        asked_mib = gib_as_mib(flags, "--cpu-offload-gb") or 0
    return min(asked_mib, layers_mib)


def _adapter_mib(config: Config, flags: Flags) -> float:
    """Return the size of an adapter of the highest rank on every matrix, or 0 if the model's widths are not given."""
    hidden = width_of(config, "hidden_size")
    heads = max(width_of(config, "num_attention_heads") * width_of(config, "head_dim"), hidden)
    dense = width_of(config, "intermediate_size")
    experts = max(width_of(config, key) for key in _EXPERT_COUNTS)
    expert = width_of(config, "moe_intermediate_size") or dense
    if not hidden or not expert:
        return 0
    # An adapter has a row for each input and each output of a matrix. Attention has four matrices, and an MLP three.
    rows = 4 * (hidden + heads) + 3 * (hidden + dense) + 3 * experts * (hidden + expert)
    rank = flags.number("--max-lora-rank") or _DEFAULT_LORA_RANK
    return width_of(config, "num_hidden_layers") * rows * rank * 2 / MIB  # two bytes each
