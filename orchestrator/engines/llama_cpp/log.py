"""llama.cpp's log, as figures. The wordings span builds from 2024 to 2026."""

import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from orchestrator.causes import Cause
from orchestrator.engines.llama_cpp.causes import ABORTS, ECHOES, EXITS, RECOVERIES, SIGNS, SOURCE_PLACES
from orchestrator.engines.logs import UNNAMED, LogFacts, Phase, lines_in, lines_with

_MIB = r"\s*(\d{1,12}(?:\.\d+)?) MiB"
_BUFFER = re.compile(rf"(\S+) +(model|KV|RS|DSV4 \w+ state|compute) buffer size ={_MIB}")
_KV = re.compile(rf"(?:llama_kv_cache\w*: size|KV self size) *={_MIB}")
_STATE = re.compile(rf"(?:llama_memory_recurrent:|llama_dsv4_comp_state: .*,) size ={_MIB}")
_PROJECTOR = re.compile(rf"load_hparams: model size:{_MIB}")
_FREE = re.compile(r"(?:using device|- ) *((?!CPU|BLAS)\w+) .*?(\d{1,12}) MiB free")
_LAYERS = re.compile(r"offloaded (\d{1,6})/(\d{1,6}) layers")
_COUNTS = {
    "ctx_size": re.compile(r": n_ctx += (\d{1,12})$"),
    "ctx_per_slot": re.compile(r"(?:new slot, n_ctx|n_ctx_slot) = (\d{1,12})"),
    "slots": re.compile(r"n_slots = (\d{1,12})"),
    "ctx_per_sequence": re.compile(r"n_ctx_seq (?: *= |\()(\d{1,12})"),
}
_ERROR = re.compile(r"^[\d.]+ E |\berror\b|\bfailed\b")
_ABORT_AT = re.compile(r"\S+\.(?:c|cpp|cu):\d+: ")
_BUFFER_KINDS = {"model": "weights", "KV": "kv", "compute": "compute"}
_PHASES = {
    "loading model tensors": Phase.LOADING_WEIGHTS,
    "constructing llama_context": Phase.ALLOCATING_KV,
    "warming up": Phase.WARMING_UP,
}
_KEYWORDS = (
    *("buffer size", "size =", "size  =", "model size:", "MiB free", "offloaded", "n_ctx ", "n_ctx_s", "n_slots"),
    *("creating ", "fitting params", "loading model", "listening on", *_PHASES, *(sign.keyword for sign in SIGNS)),
    *("error", "failed", " E ", *RECOVERIES, *ABORTS, *EXITS, *SOURCE_PLACES),
)


def read(path: Path) -> LogFacts:
    return parse(lines_with(path, _KEYWORDS))


def read_dry_run(text: str) -> LogFacts:
    """The load with the settings that we asked about. Without -fitp the tool goes on to try smaller ones."""
    first_load = text.partition("memory breakdown")[0]
    lines = lines_in([f"{first_load}\n".encode()], _KEYWORDS)
    return parse(line for line in lines if "fitting params" not in line)


def parse(lines: Iterable[str]) -> LogFacts:
    reader = _Reader()
    for line in lines:
        has_run = reader.facts.phase is not Phase.STARTING or reader.facts.outcome == "fatal"
        if "load_model: loading model" in line and has_run:
            reader = _Reader()  # the server was started again into the same file
        reader.take(line)
    return reader.finish()


def _has_any(line: str, phrases: Iterable[str]) -> bool:
    return any(phrase in line for phrase in phrases)


class _Reader:
    def __init__(self) -> None:
        self.facts = LogFacts(engine="llama.cpp")
        self._buffers: dict[str, dict[str, float]] = defaultdict(dict)
        self._counts: dict[str, int] = {}
        self._reserved: set[str] = set()
        self._last_error: str | None = None
        self._in_trial = False
        self._kv_unfinished = False  # a cache was announced, and its size has not followed
        self._dsv4_unfinished = False

    def take(self, line: str) -> None:
        self._take_error(line)
        if "listening on http" in line:
            self.facts.note_ready()
            self._last_error = None
        if "fitting params to" in line:  # --fit logs a whole trial load between these lines
            self._in_trial = "took" not in line
        elif self.facts.phase is not Phase.READY:
            self._take_counts(line)
            if not self._in_trial:
                self._take_sizes(line)

    def _take_error(self, line: str) -> None:
        facts = self.facts
        if facts.cause == UNNAMED.name and any(sign.cause.fatal and sign.shows_in(line) for sign in SIGNS):
            facts.forget_cause()  # an abort's first line can come before the one that names it
        facts.note_cause(line, SIGNS)
        if facts.outcome == "fatal":
            if facts.cause == Cause.OUT_OF_MEMORY and _has_any(line, RECOVERIES):
                facts.forget_cause()
        elif _has_any(line, ABORTS) or _ABORT_AT.match(line):
            is_echo = _has_any(line, ECHOES)
            facts.set_cause(UNNAMED, (is_echo and self._last_error) or line)
        elif _has_any(line, EXITS):
            facts.set_cause(UNNAMED, self._last_error or line)
        elif facts.phase is not Phase.READY and _ERROR.search(line):  # later errors belong to single requests
            is_echo = _has_any(line, ECHOES)
            if not (is_echo and self._last_error):
                self._last_error = line

    def _take_counts(self, line: str) -> None:
        if "n_slots" in line:  # below level 4 the line that ends the trial is not printed
            self._in_trial = False
        for name, pattern in _COUNTS.items():
            if not self._in_trial and (match := pattern.search(line)):
                self._counts.setdefault(name, int(match[1]))  # the first is the model's, a second its drafter's

    def _take_sizes(self, line: str) -> None:
        facts = self.facts
        facts.phase = next((phase for text, phase in _PHASES.items() if text in line), facts.phase)
        if "constructing llama_context" in line:
            self._reserved.clear()
        elif "creating " in line and "KV cache" in line:
            self._kv_unfinished = True
            self._dsv4_unfinished |= "DSV4 raw" in line
        elif match := _BUFFER.search(line):
            self._take_buffer(line, match[1], _BUFFER_KINDS.get(match[2], "state"), float(match[3]))
        elif match := _KV.search(line):
            facts.kv_parts_mib.append(float(match[1]))
            self._kv_unfinished = False
        elif match := _STATE.search(line):
            facts.state_mib = round((facts.state_mib or 0) + float(match[1]), 2)
            self._dsv4_unfinished = False  # its compressor states follow its last cache
        elif match := _PROJECTOR.search(line):
            facts.projector_mib = float(match[1])
        elif match := _FREE.search(line):
            self._buffers["free"].setdefault(match[1], float(match[2]))
        elif (match := _LAYERS.search(line)) and facts.layers_total is None:
            facts.layers_offloaded, facts.layers_total = int(match[1]), int(match[2])

    def _take_buffer(self, line: str, device: str, kind: str, mib: float) -> None:
        if "alloc_compute_meta" in line:
            kind = "projector_compute"
        elif kind == "compute":
            if device in self._reserved:  # printed again each time that a context reserves it
                return
            self._reserved.add(device)
        self._buffers[kind][device] = round(self._buffers[kind].get(device, 0) + mib, 2)

    def finish(self) -> LogFacts:
        facts, counts = self.facts, self._counts
        facts.by_device = dict(self._buffers)
        if "weights" in self._buffers:
            facts.weights_mib = round(sum(self._buffers["weights"].values()), 2)
        if "compute" in self._buffers:
            facts.compute_mib = round(sum(self._buffers["compute"].values()), 2)
        if facts.kv_parts_mib and not (self._kv_unfinished or self._dsv4_unfinished):
            facts.kv_mib = round(sum(facts.kv_parts_mib), 2)
        facts.ctx_size = facts.kv_tokens = counts.get("ctx_size")
        facts.ctx_per_slot = counts.get("ctx_per_slot", counts.get("ctx_per_sequence"))
        facts.slots = counts.get("slots")
        return facts
