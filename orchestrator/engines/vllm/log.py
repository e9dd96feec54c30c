"""Read figures and causes of failure from vLLM's log.

Healthy logs hold words such as ERROR and OSError, so those words alone mean nothing.
"""

import re
from collections.abc import Iterable
from pathlib import Path

from msgspec import Struct

from orchestrator.causes import Cause
from orchestrator.engines.logs import (
    MAX_QUOTE_CHARACTERS,
    UNKNOWN_ERROR,
    Diagnosis,
    LogFacts,
    Phase,
    Sign,
    last_line,
    lines_with,
)
from orchestrator.units import MIB_PER_GIB

_READY = "Application startup complete"
_PHASES = {"Starting to load model": Phase.LOADING_WEIGHTS, "Loading weights took": Phase.COMPILING}
_EXCEPTION = re.compile(r"(?:^|[)\]:] )[\w.]*(?:Error|Exception): ")
_ONLY_VLLM_PRINTS = re.compile(rb"\[\w+\.py:\d+\]|\((?:APIServer|EngineCore)\b|^\w+Error: |^usage: vllm", re.MULTILINE)
_NUMBER = r"(\d[\d,]{0,15}(?:\.\d+)?)"

_USE_LESS = "Lower ctx_size or n_parallel, or stop what else holds memory; `orchestrator fit` shows the plan."
_OUT_OF_MEMORY = Diagnosis(Cause.OUT_OF_MEMORY, "it ran out of memory", _USE_LESS)

_SIGNS = (
    Sign(
        Diagnosis(
            Cause.NOT_ENOUGH_KV_MEMORY,
            "one request needs {needed_gib} GiB of KV cache and it has {available_gib}",
            "Lower ctx_size, or raise --kv-cache-memory-bytes in extra_args.",
        ),
        "KV cache is needed",
        r"max seq len \(\d+\), \((?P<needed_gib>[\d.]+) GiB.*?memory \((?P<available_gib>[\d.]+) GiB",
    ),
    Sign(
        Diagnosis(Cause.NOT_ENOUGH_KV_MEMORY, "nothing is left for the KV cache", _USE_LESS),
        "No available memory for the cache",
    ),
    Sign(
        Diagnosis(Cause.NOT_ENOUGH_KV_MEMORY, "its state cache is too small", _USE_LESS),
        "exceeds available Mamba cache",
    ),
    Sign(
        Diagnosis(
            Cause.FREE_MEMORY_BELOW_UTILIZATION,
            "only {free_gib} of {total_gib} GiB was free at start-up",
            "Look for a VLLM::EngineCore process left by an earlier server, and set drop_page_cache = true.",
        ),
        "on startup is less",
        r"\((?P<free_gib>[\d.]+)/(?P<total_gib>[\d.]+) GiB\) on startup is less",
    ),
    Sign(
        Diagnosis(Cause.CONTEXT_ABOVE_MODEL_LIMIT, "the context is longer than the model allows", "Lower ctx_size."),
        "is greater than the derived max_model_len",
    ),
    Sign(_OUT_OF_MEMORY, "not enough GPU memory"),
    Sign(_OUT_OF_MEMORY, "CUDA out of memory"),
    Sign(
        Diagnosis(Cause.OUT_OF_MEMORY, "free memory changed while it measured", "Start it again."),
        "Error in memory profiling",
    ),
    Sign(
        Diagnosis(Cause.BIND_FAILED, "its port is taken", "Stop what holds it, or use another port."),
        "Address already in use",
    ),
    Sign(
        Diagnosis(Cause.NO_DEVICE, "it found no GPU", "Check the driver: `orchestrator doctor`."),
        "Failed to infer device type",
    ),
    Sign(
        Diagnosis(Cause.NO_DEVICE, "it has too few GPUs", "List other boxes in nodes, or split it over fewer GPUs."),
        "is larger than the number of available GPUs",
    ),
    Sign(
        Diagnosis(
            Cause.BAD_PARALLELISM,
            "its attention heads do not divide between the tensor ranks",
            "Split it by layers instead, with -pp in extra_args.",
        ),
        "must be divisible by tensor parallel",
    ),
    Sign(
        Diagnosis(
            Cause.BAD_PARALLELISM,
            "this model cannot be split by layers",
            "Split its tensors instead, with -tp in place of -pp.",
        ),
        "Pipeline parallelism is not supported",
    ),
    Sign(
        Diagnosis(Cause.NODE_UNREACHABLE, "Ray has too few nodes", "List the boxes in nodes, and do not use Ray."),
        "Cannot provide a placement group",
    ),
    Sign(
        Diagnosis(Cause.NODE_UNREACHABLE, "a rank never joined", "Read each rank's log."),
        "Timed out waiting for engine core",
    ),
    Sign(
        Diagnosis(Cause.UNKNOWN_ARCHITECTURE, "it does not know this model", "Pin a newer vLLM."),
        "are not supported for now",
    ),
    Sign(
        Diagnosis(Cause.BAD_ARGUMENT, "it does not accept {argument}", "Correct it in extra_args."),
        ": error: ",
        r"^\S+(?: serve)?: error: (?:unrecognized arguments:|argument) (?P<argument>[^\s:]+)",
    ),
    Sign(
        Diagnosis(Cause.ENGINE_DIED, "its engine core died", "The log's first traceback has the reason."),
        "EngineDeadError",
    ),
    Sign(
        Diagnosis(Cause.ENGINE_DIED, "one of its processes died", "Look for an OOM kill in dmesg."),
        "died unexpectedly",
    ),
    Sign(
        Diagnosis(Cause.ENGINE_DIED, "its engine core did not start", "Read the traceback."),
        "Engine core initialization failed",
    ),
)


class _Figure(Struct, frozen=True):
    """This describes a number in the log: the field of `LogFacts` that it fills, and how its line is found."""

    field: str
    keyword: str  # what the scan looks for
    pattern: str  # its one group is the number
    scale: float = 1

    def value_in(self, line: str) -> float | None:
        if self.keyword in line and (match := re.search(self.pattern, line)):
            return float(match[1].replace(",", "")) * self.scale
        return None


_AMOUNTS = (
    _Figure("weights_mib", "Model loading took", rf"Model loading took {_NUMBER} GiB", MIB_PER_GIB),
    _Figure("kv_mib", "KV cache", rf"Available KV cache memory: {_NUMBER} GiB", MIB_PER_GIB),
    _Figure("kv_mib", "KV Cache", rf"reserved {_NUMBER} GiB memory for KV Cache", MIB_PER_GIB),
    _Figure("kv_mib", "KV cache", rf"set \({_NUMBER}/[\d.]+\) GiB for KV cache", MIB_PER_GIB),
    _Figure("compute_mib", "Graph capturing finished", rf"Graph capturing finished.* took {_NUMBER} GiB", MIB_PER_GIB),
)
_TOKEN_COUNTS = (
    _Figure("kv_tokens", "KV cache", rf"KV cache size: {_NUMBER} tokens"),
    _Figure("ctx_size", "Maximum concurrency", rf"Maximum concurrency for {_NUMBER} tokens"),
    _Figure("block_tokens", "attention block size", rf"Setting attention block size to {_NUMBER} tokens"),
)


def recognises(start: bytes) -> bool:
    """Return True if a log that begins with these bytes is vLLM's."""
    return _ONLY_VLLM_PRINTS.search(start) is not None


def read(path: Path) -> LogFacts:
    """Return the facts in a log. One that ends on an exception has failed, even if we do not know that exception."""
    keywords = [_READY, *_PHASES, "Error: ", "Exception: "]
    keywords += [figure.keyword for figure in _AMOUNTS + _TOKEN_COUNTS]
    keywords += [sign.keyword for sign in _SIGNS]
    facts = parse(lines_with(path, keywords))
    ending = last_line(path) or ""
    if facts.outcome == "fragment" and _EXCEPTION.search(ending):
        facts.set_cause(UNKNOWN_ERROR, ending)
    return facts


def parse(lines: Iterable[str]) -> LogFacts:
    """Return the facts in these lines of a log."""
    facts = LogFacts(engine="vllm", rounding_mib=0.01 * MIB_PER_GIB)
    last_exception = None
    for line in lines:
        was_fatal = facts.outcome == "fatal"
        facts.note_cause(line, _SIGNS)
        if facts.cause == Cause.ENGINE_DIED and not was_fatal:
            # This line only reports that another process failed. That process's own exception says more.
            facts.said = last_exception or facts.said
        elif _EXCEPTION.search(line):
            last_exception = line[:MAX_QUOTE_CHARACTERS]
        _note_phase(facts, line)
        if _READY in line:
            facts.note_ready()
            last_exception = None
        _note_figures(facts, line)
    facts.ctx_per_slot = facts.ctx_size
    return facts


def _note_phase(facts: LogFacts, line: str) -> None:
    for keyword, phase in _PHASES.items():
        if keyword in line:
            facts.phase = phase
            return


def _note_figures(facts: LogFacts, line: str) -> None:
    for figure in _AMOUNTS:
        value = figure.value_in(line)
        if value is not None:
            setattr(facts, figure.field, round(value, 2))
    for figure in _TOKEN_COUNTS:
        value = figure.value_in(line)
        if value is not None:
            setattr(facts, figure.field, round(value))
