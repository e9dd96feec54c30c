"""The environment for a command that something else starts, such as systemd or llama-swap.

It goes into a file that anyone may read. So variables are carried by their exact names, and never with a secret.
"""

import os

from orchestrator import settings
from orchestrator.app.project import Project
from orchestrator.secrets import is_secret
from orchestrator.units import listed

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
_CARRIED = {
    name for names in (_OURS, _SYSTEM, _PROXIES, _HUB, _DEVICES, _ENGINES, _CONTAINERS) for name in names.split()
}
_BEAR_ON_A_SERVER = ("GGML_", "VLLM_", "NCCL_", "HIP_", "HSA_", "RADV_", "OMP_", "PYTORCH_", "TRITON_", "FLASHINFER_")


def carried_variables() -> dict[str, str]:
    """Return those of this shell's variables that may be written to a file."""
    named = {name: value for name, value in sorted(os.environ.items()) if name in _CARRIED}
    return {name: value for name, value in named.items() if not is_secret(name, value)}


def environment_for(project: Project) -> dict[str, str]:
    return carried_variables() | {
        "LOCAL_LLM_MODELS_TOML": str(project.path),
        "LOCAL_LLM_STATE_DIR": str(project.state.path),
        "LOCAL_LLM_CACHE_DIR": str(settings.cache_dir()),
        "LOCAL_LLM_MODELS_DIR": str(settings.models_dir()),
    }


def left_behind_warnings() -> list[str]:
    """Name the variables that a server would get from this shell, and that are not carried."""
    wanted = [name for name in sorted(os.environ) if name in _CARRIED or name.startswith(_BEAR_ON_A_SERVER)]
    carried = carried_variables()
    left = [name for name in wanted if name not in carried and not is_secret(name)]
    if not left:
        return []
    return [f"this shell's {listed(left)} will not be carried over: set what the server needs in the entry's env"]
