"""The ways in which llama-server is known to fail, by the line that it prints."""

from orchestrator.engines.logs import Cause

_NEWER_ENGINE = "Pin an engine that has it: a newer commit, or the fork that the model's card names."
_LESS_MEMORY = "Run `orchestrator fit` for a context that fits; lower ubatch_size; stop other servers."


def _out_of_memory(keyword: str, pattern: str) -> Cause:
    return Cause("out_of_memory", keyword, pattern, "it ran out of memory", _LESS_MEMORY)


def _bad_argument(keyword: str, pattern: str) -> Cause:
    return Cause("bad_argument", keyword, pattern, "it does not accept {argument}", "Correct it in the registry.")


def _needs_flash_attention(keyword: str) -> Cause:
    fix = 'Set flash_attn = "on", or cache_type_v = "f16".'
    return Cause("v_cache_needs_flash_attn", keyword, keyword, "a quantised V cache needs flash attention", fix)


def _no_gpu(keyword: str) -> Cause:
    fix = "Check the driver with `orchestrator doctor`, and that the engine is a GPU build."
    return Cause("cpu_fallback", keyword, keyword, "it found no GPU and runs on the CPU", fix, fatal=False)


CAUSES = (
    Cause(
        "unknown_architecture",
        "unknown model architecture",
        r"unknown model architecture: '(?P<architecture>[^']*)'",
        "it does not know the architecture {architecture}",
        _NEWER_ENGINE,
    ),
    Cause(
        "unknown_ggml_type",
        "invalid ggml type",
        r"invalid ggml type (?P<ggml_type>\d+)",
        "it does not know the tensor type {ggml_type}",
        _NEWER_ENGINE,
    ),
    _out_of_memory("failed to allocate", r"failed to allocate (?:(?P<device>\w+) )?buffer of size (?P<bytes>\d+)"),
    _out_of_memory("failed to allocate", r"failed to allocate (?:buffer for|compute)"),
    _out_of_memory("out of memory", r"(?:allocating (?P<mib>[\d.]+) MiB on .*Malloc failed|error): out of memory"),
    _out_of_memory("ErrorOutOfDeviceMemory", "ErrorOutOfDeviceMemory"),
    _out_of_memory("std::bad_alloc", "std::bad_alloc"),
    Cause(
        "bind_failed",
        "couldn't bind",
        r"couldn't bind.*port: (?P<port>\d+)",
        "it could not listen on port {port}",
        "Stop what holds the port, or give the model another; check that host is an address of this machine.",
    ),
    _bad_argument("while handling argument", r'while handling argument "(?P<argument>[^"]+)"'),
    _bad_argument("error: invalid argument", r"^error: invalid argument: (?P<argument>\S+)"),
    _needs_flash_attention("V cache quantization requires flash_attn"),
    _needs_flash_attention("quantized V cache was requested"),
    Cause(
        "missing_shard",
        "failed to open GGUF",
        r"failed to open GGUF file '(?P<file>[^']*-of-\d+\.gguf)'",
        "the shard {file} is missing",
        "Run `orchestrator pull`, or put every shard in the same folder.",
    ),
    Cause(
        "vulkan_device_lost",
        "DeviceLost",
        "DeviceLost",
        "the GPU was lost",
        "Set mmap = false and a smaller ubatch_size or context; look for amdgpu ring timeouts in dmesg.",
    ),
    Cause(
        "device_lost",
        "CUDA error",
        "CUDA error: ",
        "the GPU failed",
        "Look for Xid lines in dmesg, and restart the server; reboot if nvidia-smi no longer answers.",
    ),
    Cause(
        "bad_model",
        "error loading model",
        "error loading model: ",
        "it cannot load this file",
        "Download the file again; if it is whole, it was made for another build or fork.",
    ),
    _no_gpu("no usable GPU found"),
    _no_gpu("failed to initialize CUDA"),
)
