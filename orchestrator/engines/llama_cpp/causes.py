"""The ways in which llama-server is known to fail, by the line that it prints."""

from orchestrator.engines.logs import Cause, Sign

_NEWER_ENGINE = "Pin an engine that has it: a newer commit, or the fork that the model's card names."
_LESS_MEMORY = "Run `orchestrator fit` for a context that fits; lower ubatch_size; stop other servers."
_FREE_THE_PORT = "Stop what holds the port, or give the model another; check that host is an address of this machine."
_SPARE_VULKAN = "Set mmap = false and a smaller ubatch_size or context; look for amdgpu ring timeouts in dmesg."
_RESTART_CUDA = "Look for Xid lines in dmesg, and restart the server; reboot if nvidia-smi no longer answers."
_DOWNLOAD_AGAIN = "Download the file again; if it is whole, it was made for another build or fork."
_CHECK_THE_DRIVER = "Check the driver with `orchestrator doctor`, and that the engine is a GPU build."
_FLASH_ATTENTION = 'Set flash_attn = "on", or cache_type_v = "f16".'
_EVERY_SHARD = "Run `orchestrator pull`, or put every shard in the same folder."

_ARCHITECTURE = Cause("unknown_architecture", "it does not know the architecture {architecture}", _NEWER_ENGINE)
_TENSOR_TYPE = Cause("unknown_ggml_type", "it does not know the tensor type {ggml_type}", _NEWER_ENGINE)
_MEMORY = Cause("out_of_memory", "it ran out of memory", _LESS_MEMORY)
_PORT = Cause("bind_failed", "it could not listen on port {port}", _FREE_THE_PORT)
_ARGUMENT = Cause("bad_argument", "it does not accept {argument}", "Correct it in the registry.")
_V_CACHE = Cause("v_cache_needs_flash_attn", "a quantised V cache needs flash attention", _FLASH_ATTENTION)
_SHARD = Cause("missing_shard", "the shard {file} is missing", _EVERY_SHARD)
_NO_GPU = Cause("cpu_fallback", "it found no GPU and runs on the CPU", _CHECK_THE_DRIVER, fatal=False)

SIGNS = (
    Sign(_ARCHITECTURE, "unknown model architecture", r"unknown model architecture: '(?P<architecture>[^']*)'"),
    Sign(_TENSOR_TYPE, "invalid ggml type", r"invalid ggml type (?P<ggml_type>\d+)"),
    Sign(_MEMORY, "failed to allocate", r"failed to allocate (?:(?P<device>\w+) )?buffer of size (?P<bytes>\d+)"),
    Sign(_MEMORY, "failed to allocate", r"failed to allocate (?:buffer for|compute)"),
    Sign(_MEMORY, "out of memory", r"(?:allocating (?P<mib>[\d.]+) MiB on .*Malloc failed|error): out of memory"),
    Sign(_MEMORY, "ErrorOutOfDeviceMemory"),
    Sign(_MEMORY, "std::bad_alloc"),
    Sign(_PORT, "couldn't bind", r"couldn't bind.*port: (?P<port>\d+)"),
    Sign(_ARGUMENT, "while handling argument", r'while handling argument "(?P<argument>[^"]+)"'),
    Sign(_ARGUMENT, "error: invalid argument", r"^error: invalid argument: (?P<argument>\S+)"),
    Sign(_V_CACHE, "V cache quantization requires flash_attn"),
    Sign(_V_CACHE, "quantized V cache was requested"),
    Sign(_SHARD, "failed to open GGUF", r"failed to open GGUF file '(?P<file>[^']*-of-\d+\.gguf)'"),
    Sign(Cause("vulkan_device_lost", "the GPU was lost", _SPARE_VULKAN), "DeviceLost"),
    Sign(Cause("device_lost", "the GPU failed", _RESTART_CUDA), "CUDA error: "),
    Sign(Cause("bad_model", "it cannot load this file", _DOWNLOAD_AGAIN), "error loading model: "),
    Sign(_NO_GPU, "no usable GPU found"),
    Sign(_NO_GPU, "failed to initialize CUDA"),
)
