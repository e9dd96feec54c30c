"""What is worth trying on llama-server, with what most often pays first."""

import psutil

from orchestrator.engines.flags import Flags
from orchestrator.engines.llama_cpp import argv
from orchestrator.engines.sizing import Sizing
from orchestrator.engines.tuning import SPEED, Tunable, cache_of, speculation
from orchestrator.registry.overrides import Overrides

_DEFAULT_UBATCH, _DEFAULT_BATCH = 512, 2048
_LARGEST_UBATCH, _SMALLEST_UBATCH = 4096, 128


def tunables(flags: Flags, sizing: Sizing, *, on_gpu: bool, methods: list[str], has_mtp: bool) -> list[Tunable]:
    has_attention = argv.switch(flags.get("-fa")) != "off"
    is_quantised = any("q" in kind for kind in argv.kv_types_of(flags))
    attention: Overrides = {"flash_attn": "off" if has_attention else "on"}
    if has_attention and is_quantised:  # a quantised V cache needs flash attention
        attention |= cache_of("f16")
    smaller_cache = [cache_of("q8_0")] if has_attention and not is_quantised else []
    ubatch = flags.number("-ub") or _DEFAULT_UBATCH
    on_cpu = _experts_on_the_cpu(flags, sizing) if on_gpu else 0
    return [
        Tunable("experts on the CPU", SPEED, [{"n_cpu_moe": count} for count in _fewer(on_cpu)]),
        Tunable("cache types", SPEED, [cache_of("f16")] if is_quantised else smaller_cache),
        Tunable("a smaller cache", ("memory",), smaller_cache),
        Tunable("flash attention", SPEED if has_attention else (*SPEED, "memory"), [attention]),
        speculation(argv.speculation_of(flags), methods, has_mtp),
        Tunable("ubatch", ("prefill",), _ubatches(flags, ubatch, [ubatch * 4, ubatch // 2])),
        Tunable("a smaller ubatch", ("memory",), _ubatches(flags, ubatch, [ubatch // 4])),
        Tunable("threads", SPEED, _threads(flags) if not on_gpu or on_cpu or sizing.active_host_bytes else []),
    ]


def _experts_on_the_cpu(flags: Flags, sizing: Sizing) -> int:
    if not sizing.has_experts or "-cmoe" in flags:  # that flag overrules any count
        return 0
    return min(flags.number("-ncmoe") or 0, sizing.layers or 0)


def _fewer(layers: int) -> list[int]:
    """The fewest first, since one that does not fit costs no load."""
    return sorted({layers * eighths // 8 for eighths in range(8)} - {layers})


def _ubatches(flags: Flags, now: int, wanted: list[int]) -> list[Overrides]:
    batch = flags.number("-b") or _DEFAULT_BATCH
    sizes = dict.fromkeys(min(max(size, _SMALLEST_UBATCH), _LARGEST_UBATCH) for size in wanted)
    # The batch caps the ubatch.
    return [{"ubatch_size": size} | ({"batch_size": size} if size > batch else {}) for size in sizes if size != now]


def _threads(flags: Flags) -> list[Overrides]:
    """Half of the cores can win, where some are slow or memory is the limit."""
    cores = psutil.cpu_count(logical=False) or 1
    now = max(flags.number("--threads") or 0, 0) or cores
    counts = dict.fromkeys([cores, cores // 2, psutil.cpu_count() or cores])
    return [{"threads": count} for count in counts if count not in (0, now)]
