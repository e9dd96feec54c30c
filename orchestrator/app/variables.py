"""Choose the variables that a systemd unit or a llama-swap file carries.

Such a file starts our command from outside any shell, so it needs some of this shell's variables. Anyone may read it,
so they are chosen by their exact names and never hold a secret.
"""

import os

from orchestrator import settings
from orchestrator.app.project import Project
from orchestrator.secrets import is_secret
from orchestrator.units import format_list

# The variables that are carried, by who reads them.
_OURS = "LOCAL_LLM_LLAMA_BIN_DIR LOCAL_LLM_HEALTH_TIMEOUT_S"
_SYSTEM = "PATH LD_LIBRARY_PATH XDG_CACHE_HOME XDG_CONFIG_HOME XDG_DATA_HOME SSL_CERT_FILE SSL_CERT_DIR"
_PROXIES = "HTTP_PROXY HTTPS_PROXY NO_PROXY http_proxy https_proxy no_proxy"
_HUB = "HF_HOME HF_HUB_CACHE HUGGINGFACE_HUB_CACHE HF_HUB_OFFLINE HF_ENDPOINT HF_TOKEN_PATH LLAMA_CACHE"
_DEVICES = """
    CUDA_VISIBLE_DEVICES CUDA_DEVICE_ORDER CUDA_HOME CUDA_PATH NVIDIA_VISIBLE_DEVICES HIP_VISIBLE_DEVICES
    ROCR_VISIBLE_DEVICES ROCM_PATH HSA_OVERRIDE_GFX_VERSION HSA_ENABLE_SDMA AMD_VULKAN_ICD RADV_PERFTEST
    VK_ICD_FILENAMES VK_DRIVER_FILES
"""
_ENGINES = """
    GGML_VK_VISIBLE_DEVICES GGML_CUDA_ENABLE_UNIFIED_MEMORY GGML_CUDA_NO_PINNED VLLM_CACHE_ROOT VLLM_HOST_IP
    NCCL_SOCKET_IFNAME NCCL_IB_HCA NCCL_IB_DISABLE GLOO_SOCKET_IFNAME OMP_NUM_THREADS MKL_NUM_THREADS MAX_JOBS
    PYTORCH_CUDA_ALLOC_CONF TORCH_CUDA_ARCH_LIST TRITON_CACHE_DIR TRITON_PTXAS_PATH
"""
_CONTAINERS = """
    DOCKER_HOST DOCKER_CONTEXT DOCKER_CONFIG DOCKER_CERT_PATH DOCKER_TLS_VERIFY CONTAINER_HOST CONTAINER_CONNECTION
    CONTAINERS_CONF CONTAINERS_STORAGE_CONF CONTAINERS_REGISTRIES_CONF
"""
_CARRIED = set(f"{_OURS} {_SYSTEM} {_PROXIES} {_HUB} {_DEVICES} {_ENGINES} {_CONTAINERS}".split())
# Other variables that begin like this bear on a server too, so leaving one behind gets a warning.
_SERVER_PREFIXES = ("GGML_", "VLLM_", "NCCL_", "HIP_", "HSA_", "RADV_", "OMP_", "PYTORCH_", "TRITON_", "FLASHINFER_")


def environment_for(project: Project) -> dict[str, str]:
    """Return the variables with which a command that something else starts finds this project and its folders."""
    return carried_variables() | {
        "LOCAL_LLM_MODELS_TOML": str(project.path),
        "LOCAL_LLM_STATE_DIR": str(project.state.path),
        "LOCAL_LLM_CACHE_DIR": str(settings.cache_dir()),
        "LOCAL_LLM_MODELS_DIR": str(settings.models_dir()),
    }


def carried_variables() -> dict[str, str]:
    """Return those of this shell's variables that may be written to a file."""
    carried = {}
    for name, value in sorted(os.environ.items()):
        if name in _CARRIED and not is_secret(name, value):
            carried[name] = value
    return carried


def left_behind_warnings() -> list[str]:
    """Return a warning that names the variables that a server would get from this shell, and that are not carried."""
    carried = carried_variables()
    left_behind = []
    for name in sorted(os.environ):
        matters = name in _CARRIED or name.startswith(_SERVER_PREFIXES)
        if matters and name not in carried and not is_secret(name):
            left_behind.append(name)
    if not left_behind:
        return []
    names = format_list(left_behind)
    return [f"this shell's {names} will not be carried over: set what the server needs in the entry's env"]
