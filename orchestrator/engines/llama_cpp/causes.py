"""The ways in which llama-server is known to fail, by the line that it prints."""

from orchestrator.causes import Cause
from orchestrator.engines.logs import ON_THE_CPU, Diagnosis, Sign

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
_PROJECTOR = Diagnosis(Cause.BAD_PROJECTOR, "it cannot load the projector", _OWN_PROJECTOR)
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
