"""Read llama.cpp's log into figures, and tell from its lines why a load failed.

The wordings span builds from 2024 to 2026.
"""

import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from orchestrator.causes import Cause
from orchestrator.engines.logs import ON_THE_CPU, UNKNOWN_ERROR, Diagnosis, LogFacts, Phase, Sign, lines_in, lines_with

# The ways in which llama-server is known to fail.
_NEWER_ENGINE = "Pin an engine that has it: a newer commit, or the fork that the model's card names."
_ARCHITECTURE = Diagnosis(Cause.UNKNOWN_ARCHITECTURE, "it does not know the architecture {architecture}", _NEWER_ENGINE)
_TENSOR_TYPE = Diagnosis(Cause.UNKNOWN_GGML_TYPE, "it does not know the tensor type {ggml_type}", _NEWER_ENGINE)
_MEMORY = Diagnosis(
    Cause.OUT_OF_MEMORY,
    "it ran out of memory",
    "Run `orchestrator fit` for a context that fits; lower ubatch_size; stop other servers.",
)
_PORT = Diagnosis(
    Cause.BIND_FAILED,
    "it could not listen on port {port}",
    "Stop what holds the port, or give the model another; check that host is an address of this machine.",
)
_ARGUMENT = Diagnosis(Cause.BAD_ARGUMENT, "it does not accept {argument}", "Correct it in the registry.")
_PATTERN = Diagnosis(Cause.BAD_ARGUMENT, "a pattern in -ot is not a regular expression", "Write .* where a glob has *.")
_V_CACHE = Diagnosis(
    Cause.V_CACHE_NEEDS_FLASH_ATTN,
    "a quantised V cache needs flash attention",
    'Set flash_attn = "on", or cache_type_v = "f16".',
)
_SHARD = Diagnosis(
    Cause.MISSING_SHARD,
    "the shard {file} is missing",
    "Run `orchestrator pull`, or put every shard in the same folder.",
)
_BAD_MODEL = Diagnosis(
    Cause.BAD_MODEL,
    "it cannot load this file",
    "Download the file again; if it is whole, it was made for another build or fork.",
)
_PROJECTOR = Diagnosis(
    Cause.BAD_PROJECTOR,
    "it cannot load the projector",
    "Use the mmproj that was published with these weights, and a build that knows its type.",
)
_TEMPLATE = Diagnosis(
    Cause.BAD_TEMPLATE,
    "it cannot use the chat template",
    "Correct chat_template_file, or pin a newer build.",
)
_ADAPTER = Diagnosis(
    Cause.BAD_ADAPTER,
    "it cannot apply an adapter",
    "Use a GGUF adapter that was made for these weights.",
)
_NO_DEVICE = Diagnosis(
    Cause.NO_DEVICE,
    "it has no device {device}",
    "llama-server --list-devices names those that it sees.",
)
_KERNELS = Diagnosis(
    Cause.NO_KERNELS,
    "this build has no kernels for the GPU",
    "Rebuild it for this GPU's architecture (CMAKE_CUDA_ARCHITECTURES or GPU_TARGETS), or hide that GPU.",
)
_GPU_FAILED = Diagnosis(
    Cause.DEVICE_LOST,
    "the GPU failed",
    "Look for Xid or amdgpu lines in dmesg, and restart the server; reboot if the GPU no longer answers.",
)
_VULKAN_LOST = Diagnosis(
    Cause.VULKAN_DEVICE_LOST,
    "the GPU was lost",
    "Set mmap = false and a smaller ubatch_size or context; look for amdgpu ring timeouts in dmesg.",
)

# The lines that show those failures. The first sign that a line matches wins.
_SIGNS = (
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
    Sign(_PROJECTOR, "clip_init: failed to load model"),
    Sign(_PROJECTOR, "mtmd_init_from_file: error"),
    Sign(_PROJECTOR, "failed to load multimodal model"),
    Sign(_TEMPLATE, "chat template is not supported"),
    Sign(_TEMPLATE, "common_chat_templates_init: error"),
    Sign(_TEMPLATE, "chat template parsing error"),
    Sign(_ADAPTER, "failed to apply lora adapter"),
    Sign(_PATTERN, "in regular expression"),
    Sign(_PATTERN, "regex_error"),
    Sign(_SHARD, "failed to open GGUF", r"failed to open GGUF file '(?P<file>[^']*-of-\d+\.gguf)'"),
    Sign(_VULKAN_LOST, "DeviceLost"),
    Sign(_GPU_FAILED, "CUDA error: "),
    Sign(_GPU_FAILED, "ROCm error: "),
    Sign(_BAD_MODEL, "error loading model: "),
    Sign(ON_THE_CPU, "no usable GPU found"),
    Sign(ON_THE_CPU, "failed to initialize CUDA"),
    Sign(ON_THE_CPU, "failed to initialize ROCm"),
)
# After these the engine goes on by a slower way, so the error before them was not fatal.
_RECOVERIES = ("retrying without", "pinned memory")
# These lines end the process and say why.
_ABORTS = (
    "GGML_ASSERT",
    ": fatal error",
    "what():",
    "error while loading shared libraries",
    "corrupted ",
    "double free",
)
# These lines end the process too, but the reason is on an earlier line.
_EXITS = ("exiting due to", "terminate called without", "Segmentation fault", "Illegal instruction", "(core dumped)")
# Each caller adds one of these error lines on the way out, and none of them gives the reason.
_ECHOES = (
    "failed to load model",
    "failed to create context",
    "failed to create llama_context",
    "failed to load draft model",
)
# ggml aborts with the place in its source, and then the reason.
_SOURCE_PLACES = (".c:", ".cpp:", ".cu:")
_ABORT_AT_A_PLACE = re.compile(r"\S+\.(?:c|cpp|cu):\d+: ")
_ANY_ERROR = re.compile(r"^[\d.]+ E |\berror\b|\bfailed\b")

# The lines that give figures.
_MIB = r"\s*(\d{1,12}(?:\.\d+)?) MiB"
_BUFFER_SIZE = re.compile(rf"(\S+) +(model|KV|RS|DSV4 \w+ state|compute) buffer size ={_MIB}")
_BUFFER_KINDS = {"model": "weights", "KV": "kv", "compute": "compute"}  # every other buffer holds state
_KV_SIZE = re.compile(rf"(?:llama_kv_cache\w*: size|KV self size) *={_MIB}")
_STATE_SIZE = re.compile(rf"(?:llama_memory_recurrent:|llama_dsv4_comp_state: .*,) size ={_MIB}")
_PROJECTOR_SIZE = re.compile(rf"load_hparams: model size:{_MIB}")
_FREE_MEMORY = re.compile(r"(?:using device|- ) *((?!CPU|BLAS)\w+) .*?(\d{1,12}) MiB free")
_OFFLOADED_LAYERS = re.compile(r"offloaded (\d{1,6})/(\d{1,6}) layers")
_COUNTS = {
    "ctx_size": re.compile(r": n_ctx += (\d{1,12})$"),
    "ctx_per_slot": re.compile(r"(?:new slot, n_ctx|n_ctx_slot) = (\d{1,12})"),
    "slots": re.compile(r"n_slots = (\d{1,12})"),
    "ctx_per_sequence": re.compile(r"n_ctx_seq (?: *= |\()(\d{1,12})"),
}
_PHASES = {
    "loading model tensors": Phase.LOADING_WEIGHTS,
    "constructing llama_context": Phase.ALLOCATING_KV,
    "warming up": Phase.WARMING_UP,
}

# Only a line that holds one of these is read at all, which keeps a log of gigabytes quick.
_KEYWORDS = (
    *("buffer size", "size =", "size  =", "model size:", "MiB free", "offloaded", "n_ctx ", "n_ctx_s", "n_slots"),
    *("creating ", "fitting params", "loading model", "listening on"),
    *("error", "failed", " E "),
    *(sign.keyword for sign in _SIGNS),
    *_PHASES,
    *_RECOVERIES,
    *_ABORTS,
    *_EXITS,
    *_SOURCE_PLACES,
)


def read(path: Path) -> LogFacts:
    """Return the facts of the last load in a log file."""
    return parse(lines_with(path, _KEYWORDS))


def read_dry_run(text: str) -> LogFacts:
    """Return the facts of the first load in a dry run's log, which has the settings that we asked about.

    Without -fitp, the tool goes on to try smaller settings.
    """
    first_load = text.partition("memory breakdown")[0]
    lines = lines_in([f"{first_load}\n".encode()], _KEYWORDS)
    return parse(line for line in lines if "fitting params" not in line)


def parse(lines: Iterable[str]) -> LogFacts:
    """Return the facts of the last load in these lines."""
    reader = _LoadReader()
    for line in lines:
        if "load_model: loading model" in line and reader.has_begun:
            reader = _LoadReader()  # the server was started again into the same file
        reader.take(line)
    return reader.finish()


class _LoadReader:
    """A _LoadReader gathers the facts of one load, line by line."""

    def __init__(self) -> None:
        self._facts = LogFacts(engine="llama.cpp")
        self._buffers: dict[str, dict[str, float]] = defaultdict(dict)  # MiB by kind, then by device
        self._counts: dict[str, int] = {}
        self._devices_with_compute: set[str] = set()  # in the context that is being constructed
        self._last_error: str | None = None
        self._is_fitting = False  # --fit logs a whole load of its own before the real one
        self._awaits_kv_size = False  # a cache was announced, and its size has not followed
        self._awaits_dsv4_state = False  # DeepSeek V4 has several caches, and its states follow the last of them

    @property
    def has_begun(self) -> bool:
        return self._facts.phase is not Phase.STARTING or self._facts.outcome == "fatal"

    def take(self, line: str) -> None:
        """Read the next line of the log."""
        self._take_error(line)
        if "listening on http" in line:
            self._facts.note_ready()
            self._last_error = None
        if "fitting params to" in line:  # one such line opens the load of --fit, and one with "took" closes it
            self._is_fitting = "took" not in line
            return
        if self._facts.phase is Phase.READY:
            return
        if "n_slots" in line:  # below log level 4, the line that closes the load of --fit is not printed
            self._is_fitting = False
        if not self._is_fitting:
            self._take_counts(line)
            self._take_phase(line)
            self._take_sizes(line)

    def finish(self) -> LogFacts:
        """Return the facts, with the totals of all that was read."""
        facts = self._facts
        facts.by_device = dict(self._buffers)
        facts.weights_mib = self._total_mib("weights")
        facts.compute_mib = self._total_mib("compute")
        has_every_cache = not (self._awaits_kv_size or self._awaits_dsv4_state)
        if facts.kv_parts_mib and has_every_cache:
            facts.kv_mib = round(sum(facts.kv_parts_mib), 2)
        facts.ctx_size = self._counts.get("ctx_size")
        facts.kv_tokens = facts.ctx_size
        facts.ctx_per_slot = self._counts.get("ctx_per_slot", self._counts.get("ctx_per_sequence"))
        facts.slots = self._counts.get("slots")
        return facts

    def _take_error(self, line: str) -> None:
        facts = self._facts
        if facts.cause == UNKNOWN_ERROR.name and _names_a_fatal_cause(line):
            facts.forget_cause()  # an abort's first line can come before the line that names its cause
        facts.note_cause(line, _SIGNS)
        if facts.outcome == "fatal":
            if facts.cause == Cause.OUT_OF_MEMORY and _has_any(line, _RECOVERIES):
                facts.forget_cause()
        elif _has_any(line, _ABORTS) or _ABORT_AT_A_PLACE.match(line):
            facts.set_cause(UNKNOWN_ERROR, self._reason_behind(line))
        elif _has_any(line, _EXITS):
            facts.set_cause(UNKNOWN_ERROR, self._last_error or line)
        elif facts.phase is not Phase.READY and _ANY_ERROR.search(line):  # later errors belong to single requests
            self._last_error = self._reason_behind(line)

    def _reason_behind(self, line: str) -> str:
        """Return an error line, or the earlier error if this line only echoes it."""
        if self._last_error and _has_any(line, _ECHOES):
            return self._last_error
        return line

    def _take_counts(self, line: str) -> None:
        for name, pattern in _COUNTS.items():
            if match := pattern.search(line):
                self._counts.setdefault(name, int(match[1]))  # the first is the model's, and a second its drafter's

    def _take_phase(self, line: str) -> None:
        for text, phase in _PHASES.items():
            if text in line:
                self._facts.phase = phase
                return

    def _take_sizes(self, line: str) -> None:
        facts = self._facts
        if "constructing llama_context" in line:
            self._devices_with_compute.clear()
        elif "creating " in line and "KV cache" in line:
            self._awaits_kv_size = True
            if "DSV4 raw" in line:
                self._awaits_dsv4_state = True
        elif match := _BUFFER_SIZE.search(line):
            kind = _BUFFER_KINDS.get(match[2], "state")
            self._take_buffer(line, match[1], kind, float(match[3]))
        elif match := _KV_SIZE.search(line):
            facts.kv_parts_mib.append(float(match[1]))
            self._awaits_kv_size = False
        elif match := _STATE_SIZE.search(line):
            facts.state_mib = round((facts.state_mib or 0) + float(match[1]), 2)
            self._awaits_dsv4_state = False
        elif match := _PROJECTOR_SIZE.search(line):
            facts.projector_mib = float(match[1])
        elif match := _FREE_MEMORY.search(line):
            self._buffers["free"].setdefault(match[1], float(match[2]))
        elif (match := _OFFLOADED_LAYERS.search(line)) and facts.layers_total is None:
            facts.layers_offloaded = int(match[1])
            facts.layers_total = int(match[2])

    def _take_buffer(self, line: str, device: str, kind: str, mib: float) -> None:
        if "alloc_compute_meta" in line:
            kind = "projector_compute"
        elif kind == "compute":
            if device in self._devices_with_compute:  # it is printed again each time that a context reserves it
                return
            self._devices_with_compute.add(device)
        mib_by_device = self._buffers[kind]
        mib_by_device[device] = round(mib_by_device.get(device, 0) + mib, 2)

    def _total_mib(self, kind: str) -> float | None:
        if kind not in self._buffers:
            return None
        return round(sum(self._buffers[kind].values()), 2)


def _names_a_fatal_cause(line: str) -> bool:
    return any(sign.cause.fatal and sign.shows_in(line) for sign in _SIGNS)


def _has_any(line: str, phrases: Iterable[str]) -> bool:
    return any(phrase in line for phrase in phrases)
