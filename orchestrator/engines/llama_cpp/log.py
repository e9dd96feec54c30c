"""The ways in which llama-server is known to fail, by the line that it prints.

llama.cpp's log, as figures. The wordings span builds from 2024 to 2026.
"""

import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from orchestrator.causes import Cause
from orchestrator.engines.logs import ON_THE_CPU, UNNAMED, Diagnosis, LogFacts, Phase, Sign, lines_in, lines_with

_NEWER_ENGINE = "Pin an engine that has it: a newer commit, or the fork that the model's card names."
_LESS_MEMORY = "Run `orchestrator fit` for a context that fits; lower ubatch_size; stop other servers."
_FREE_THE_PORT = "Stop what holds the port, or give the model another; check that host is an address of this machine."
_SPARE_VULKAN = "Set mmap = false and a smaller ubatch_size or context; look for amdgpu ring timeouts in dmesg."
_RESTART_GPU = "Look for Xid or amdgpu lines in dmesg, and restart the server; reboot if the GPU no longer answers."
_DOWNLOAD_AGAIN = "Download the file again; if it is whole, it was made for another build or fork."
_REBUILD = "Rebuild it for this GPU's architecture (CMAKE_CUDA_ARCHITECTURES or GPU_TARGETS), or hide that GPU."
_OWN_PROJECTOR = "Use the mmproj that was published with these weights, and a build that knows its type."
_FLASH_ATTENTION = 'Set flash_attn = "on", or cache_type_v = "f16".'
_EVERY_SHARD = "Run `orchestrator pull`, or put every shard in the same folder."

_ARCHITECTURE = Diagnosis(Cause.UNKNOWN_ARCHITECTURE, "it does not know the architecture {architecture}", _NEWER_ENGINE)
_TENSOR_TYPE = Diagnosis(Cause.UNKNOWN_GGML_TYPE, "it does not know the tensor type {ggml_type}", _NEWER_ENGINE)
_MEMORY = Diagnosis(Cause.OUT_OF_MEMORY, "it ran out of memory", _LESS_MEMORY)
_PORT = Diagnosis(Cause.BIND_FAILED, "it could not listen on port {port}", _FREE_THE_PORT)
_ARGUMENT = Diagnosis(Cause.BAD_ARGUMENT, "it does not accept {argument}", "Correct it in the registry.")
_V_CACHE = Diagnosis(Cause.V_CACHE_NEEDS_FLASH_ATTN, "a quantised V cache needs flash attention", _FLASH_ATTENTION)
_SHARD = Diagnosis(Cause.MISSING_SHARD, "the shard {file} is missing", _EVERY_SHARD)
_KERNELS = Diagnosis(Cause.NO_KERNELS, "this build has no kernels for the GPU", _REBUILD)
_CAUSES_PROJECTOR = Diagnosis(Cause.BAD_PROJECTOR, "it cannot load the projector", _OWN_PROJECTOR)
_TEMPLATE = Diagnosis(
    Cause.BAD_TEMPLATE, "it cannot use the chat template", "Correct chat_template_file, or pin a newer build."
)
_ADAPTER = Diagnosis(
    Cause.BAD_ADAPTER, "it cannot apply an adapter", "Use a GGUF adapter that was made for these weights."
)
_PATTERN = Diagnosis(Cause.BAD_ARGUMENT, "a pattern in -ot is not a regular expression", "Write .* where a glob has *.")
_NO_DEVICE = Diagnosis(
    Cause.NO_DEVICE, "it has no device {device}", "llama-server --list-devices names those that it sees."
)
_GPU_FAILED = Diagnosis(Cause.DEVICE_LOST, "the GPU failed", _RESTART_GPU)

SIGNS = (
    Sign(_ARCHITECTURE, "unknown model architecture", r"unknown model architecture: '(?P<architecture>[^']*)'"),
    Sign(_TENSOR_TYPE, "invalid ggml type", r"invalid ggml type (?P<ggml_type>\d+)"),
    Sign(_MEMORY, "failed to allocate", r"failed to allocate (?:(?P<device>\w+) )?buffer of size (?P<bytes>\d+)"),
    Sign(_MEMORY, "failed to allocate", r"failed to allocate (?:buffer for|compute)"),
    Sign(_MEMORY, "out of memory", r"(?:allocating (?P<mib>[\d.]+) MiB on .*Malloc failed|error): out of memory"),
    Sign(_MEMORY, "ErrorOutOfDeviceMemory"),
    Sign(_MEMORY, "std::bad_alloc"),
    Sign(_PORT, "couldn't bind", r"couldn't bind.*port: (?P<port>\d+)"),
    Sign(_NO_DEVICE, "invalid device: ", r"invalid device: (?P<device>\w+)"),
    Sign(_ARGUMENT, "while handling argument", r'while handling argument "(?P<argument>[^"]+)"'),
    Sign(_ARGUMENT, "error: invalid argument", r"error: invalid argument: (?P<argument>\S+)"),
    Sign(_V_CACHE, "V cache quantization requires flash_attn"),
    Sign(_V_CACHE, "quantized V cache was requested"),
    Sign(_V_CACHE, "quantized V cache requires"),
    Sign(_KERNELS, "no kernel image is available"),
    Sign(_KERNELS, "invalid device function"),
    Sign(_KERNELS, "has no device code compatible"),
    Sign(_CAUSES_PROJECTOR, "clip_init: failed to load model"),
    Sign(_CAUSES_PROJECTOR, "mtmd_init_from_file: error"),
    Sign(_CAUSES_PROJECTOR, "failed to load multimodal model"),
    Sign(_TEMPLATE, "chat template is not supported"),
    Sign(_TEMPLATE, "common_chat_templates_init: error"),
    Sign(_TEMPLATE, "chat template parsing error"),
    Sign(_ADAPTER, "failed to apply lora adapter"),
    Sign(_PATTERN, "in regular expression"),
    Sign(_PATTERN, "regex_error"),
    Sign(_SHARD, "failed to open GGUF", r"failed to open GGUF file '(?P<file>[^']*-of-\d+\.gguf)'"),
    Sign(Diagnosis(Cause.VULKAN_DEVICE_LOST, "the GPU was lost", _SPARE_VULKAN), "DeviceLost"),
    Sign(_GPU_FAILED, "CUDA error: "),
    Sign(_GPU_FAILED, "ROCm error: "),
    Sign(Diagnosis(Cause.BAD_MODEL, "it cannot load this file", _DOWNLOAD_AGAIN), "error loading model: "),
    Sign(ON_THE_CPU, "no usable GPU found"),
    Sign(ON_THE_CPU, "failed to initialize CUDA"),
    Sign(ON_THE_CPU, "failed to initialize ROCm"),
)
# After these it goes on, by a slower way, so the error before them was not fatal.
RECOVERIES = ("retrying without", "pinned memory")
# After these it is gone. The first kind says why, and the second only follows the line that did.
ABORTS = (
    "GGML_ASSERT",
    ": fatal error",
    "what():",
    "error while loading shared libraries",
    "corrupted ",
    "double free",
)
EXITS = ("exiting due to", "terminate called without", "Segmentation fault", "Illegal instruction", "(core dumped)")
# ggml aborts with the place in its source, and then the reason.
SOURCE_PLACES = (".c:", ".cpp:", ".cu:")
# Error lines that each caller adds on the way out.
ECHOES = (
    "failed to load model",
    "failed to create context",
    "failed to create llama_context",
    "failed to load draft model",
)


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
