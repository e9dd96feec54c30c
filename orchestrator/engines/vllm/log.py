"""vLLM's log, as figures and causes. Healthy logs hold words such as ERROR and OSError, so those alone mean nothing."""

import re
from collections.abc import Iterable
from pathlib import Path

from orchestrator.causes import Cause
from orchestrator.engines.logs import UNNAMED, Diagnosis, LogFacts, Phase, Sign, last_line, lines_with
from orchestrator.units import MIB_PER_GIB

_SMALLER = "Lower ctx_size or n_parallel, or stop what else holds memory; `orchestrator fit` shows the plan."


def _sign(name: Cause, keyword: str, summary: str, fix: str, pattern: str = "") -> Sign:
    return Sign(Diagnosis(name, summary, fix), keyword, pattern)


SIGNS = (
    _sign(
        Cause.NOT_ENOUGH_KV_MEMORY,
        "KV cache is needed",
        "one request needs {needed_gib} GiB of KV cache and it has {available_gib}",
        "Lower ctx_size, or raise --kv-cache-memory-bytes in extra_args.",
        r"max seq len \((?P<n_ctx>\d+)\), \((?P<needed_gib>[\d.]+) GiB.*?memory \((?P<available_gib>[\d.]+) GiB",
    ),
    _sign(
        Cause.NOT_ENOUGH_KV_MEMORY, "No available memory for the cache", "nothing is left for the KV cache", _SMALLER
    ),
    _sign(Cause.NOT_ENOUGH_KV_MEMORY, "exceeds available Mamba cache", "its state cache is too small", _SMALLER),
    _sign(
        Cause.FREE_MEMORY_BELOW_UTILIZATION,
        "on startup is less",
        "only {free_gib} of {total_gib} GiB was free at start-up",
        "Look for a VLLM::EngineCore process left by an earlier server, and set drop_page_cache = true.",
        r"\((?P<free_gib>[\d.]+)/(?P<total_gib>[\d.]+) GiB\) on startup is less",
    ),
    _sign(
        Cause.CONTEXT_ABOVE_MODEL_LIMIT,
        "is greater than the derived max_model_len",
        "the context is longer than the model allows",
        "Lower ctx_size.",
    ),
    _sign(Cause.OUT_OF_MEMORY, "not enough GPU memory", "it ran out of memory", _SMALLER),
    _sign(Cause.OUT_OF_MEMORY, "CUDA out of memory", "it ran out of memory", _SMALLER),
    _sign(Cause.OUT_OF_MEMORY, "Error in memory profiling", "free memory changed while it measured", "Start it again."),
    _sign(Cause.BIND_FAILED, "Address already in use", "its port is taken", "Stop what holds it, or use another port."),
    _sign(
        Cause.NO_DEVICE, "Failed to infer device type", "it found no GPU", "Check the driver: `orchestrator doctor`."
    ),
    _sign(Cause.NO_DEVICE, "is larger than the number of available GPUs", "it has too few GPUs", "Set nodes."),
    _sign(Cause.BAD_PARALLELISM, "must be divisible by tensor parallel", "the heads do not divide", "Use -pp instead."),
    _sign(Cause.BAD_PARALLELISM, "Pipeline parallelism is not supported", "this model has no -pp", "Use -tp instead."),
    _sign(Cause.NODE_UNREACHABLE, "Cannot provide a placement group", "Ray has too few nodes", "Use nodes, not Ray."),
    _sign(Cause.NODE_UNREACHABLE, "Timed out waiting for engine core", "a rank never joined", "Read each rank's log."),
    _sign(Cause.UNKNOWN_ARCHITECTURE, "are not supported for now", "it does not know this model", "Pin a newer vLLM."),
    _sign(
        Cause.BAD_ARGUMENT,
        ": error: ",
        "it does not accept {argument}",
        "Correct it in extra_args.",
        r"^\S+(?: serve)?: error: (?:unrecognized arguments:|argument) (?P<argument>[^\s:]+)",
    ),
    _sign(Cause.ENGINE_DIED, "EngineDeadError", "its engine core died", "The log's first traceback has the reason."),
    _sign(Cause.ENGINE_DIED, "died unexpectedly", "one of its processes died", "Look for an OOM kill in dmesg."),
    _sign(
        Cause.ENGINE_DIED, "Engine core initialization failed", "its engine core did not start", "Read the traceback."
    ),
)

_NUMBER = r"(\d[\d,]{0,15}(?:\.\d+)?)"
_FIGURES = (
    ("weights_mib", "Model loading took", rf"Model loading took {_NUMBER} GiB", MIB_PER_GIB),
    ("kv_mib", "KV cache", rf"Available KV cache memory: {_NUMBER} GiB", MIB_PER_GIB),
    ("kv_mib", "KV Cache", rf"reserved {_NUMBER} GiB memory for KV Cache", MIB_PER_GIB),
    ("kv_mib", "KV cache", rf"set \({_NUMBER}/[\d.]+\) GiB for KV cache", MIB_PER_GIB),
    ("compute_mib", "Graph capturing finished", rf"Graph capturing finished.* took {_NUMBER} GiB", MIB_PER_GIB),
    ("max_concurrency", "Maximum concurrency", rf"tokens per request: {_NUMBER}x", 1),
)
_COUNTS = (
    ("kv_tokens", "KV cache", rf"KV cache size: {_NUMBER} tokens"),
    ("ctx_size", "Maximum concurrency", rf"Maximum concurrency for {_NUMBER} tokens"),
    ("block_tokens", "attention block size", rf"Setting attention block size to {_NUMBER} tokens"),
)
_PHASES = {"Starting to load model": Phase.LOADING_WEIGHTS, "Loading weights took": Phase.COMPILING}
_EXCEPTION = re.compile(r"(?:^|[)\]:] )[\w.]*(?:Error|Exception): ")
_READY = "Application startup complete"


def recognises(start: bytes) -> bool:
    its_own = rb"\[\w+\.py:\d+\]|\((?:APIServer|EngineCore)\b|^\w+Error: |^usage: vllm"
    return re.search(its_own, start, re.MULTILINE) is not None


def read(path: Path) -> LogFacts:
    keywords = [*(entry[1] for entry in _FIGURES + _COUNTS), *(sign.keyword for sign in SIGNS), *_PHASES, _READY]
    facts = parse(lines_with(path, [*keywords, "Error: ", "Exception: "]))
    ending = last_line(path) or ""
    if facts.outcome == "fragment" and _EXCEPTION.search(ending):
        facts.set_cause(UNNAMED, ending)
    return facts


def parse(lines: Iterable[str]) -> LogFacts:
    facts = LogFacts(engine="vllm", rounding_mib=0.01 * MIB_PER_GIB)
    last_exception = None
    for line in lines:
        was_fatal = facts.outcome == "fatal"
        facts.note_cause(line, SIGNS)
        if facts.cause == UNNAMED.name and not was_fatal:  # this line only reports that another process failed
            facts.said = last_exception or facts.said
        elif _EXCEPTION.search(line):
            last_exception = line[:500]
        facts.phase = next((phase for text, phase in _PHASES.items() if text in line), facts.phase)
        if _READY in line:
            facts.note_ready()
            last_exception = None
        for name, keyword, pattern, scale in _FIGURES:
            if keyword in line and (match := re.search(pattern, line)):
                setattr(facts, name, round(float(match[1].replace(",", "")) * scale, 2))
        for name, keyword, pattern in _COUNTS:
            if keyword in line and (match := re.search(pattern, line)):
                setattr(facts, name, round(float(match[1].replace(",", ""))))
    facts.ctx_per_slot = facts.ctx_size
    return facts
