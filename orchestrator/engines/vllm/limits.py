"""What the formula does not size, and what vLLM refuses however much memory is free."""

from collections.abc import Iterator

from orchestrator.engines.flags import Flags
from orchestrator.engines.vllm.argv import UTILISATION
from orchestrator.engines.vllm.layers import Config
from orchestrator.host.box import Box
from orchestrator.registry.schema import Model

_UNSIZED = {
    "--config": "the flags in the file of --config",
    "--num-gpu-blocks-override": "the pool that --num-gpu-blocks-override makes",
    "--kv-offloading-size": "the host's cache of --kv-offloading-size",
}


def unknowns(model: Model, flags: Flags) -> Iterator[str]:
    yield from (what for flag, what in _UNSIZED.items() if flag in flags)
    if "--enable-lora" in flags and UTILISATION not in flags:  # a share of the device holds them too
        yield "the adapters of --enable-lora"
    if "model" in flags.json("--speculative-config") and not model.speculative.draft:
        yield "the drafter that --speculative-config names (give it as speculative.draft)"
    if "VLLM_CPU_KVCACHE_SPACE" in model.env:
        yield "the pool that VLLM_CPU_KVCACHE_SPACE makes"


def notes(flags: Flags) -> Iterator[str]:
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
