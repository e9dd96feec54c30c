"""The environment for a command of ours that something else starts, such as systemd or llama-swap."""

import os
import re

from orchestrator import settings
from orchestrator.app.project import Project

# The variables that we, an engine, a GPU driver, the hub's client or a container runtime would read.
_CARRIED_OVER = re.compile(
    r"(?:LOCAL_LLM|HF|HUGGINGFACE|CUDA|NVIDIA|HIP|ROCR|ROCM|HSA|AMD|RADV|VK|GGML|VLLM|NCCL|GLOO|OMP|MKL|PYTORCH|TORCH"
    r"|TRITON|FLASHINFER|DOCKER|CONTAINERS)_\w+|XDG_(?:CACHE|CONFIG|DATA)_HOME|PATH|LD_LIBRARY_PATH|LLAMA_CACHE"
    r"|CONTAINER_(?:HOST|CONNECTION)|MAX_JOBS|SSL_CERT_(?:FILE|DIR)|(?i:(?:https?|no)_proxy)"
)


def environment_for(project: Project) -> dict[str, str]:
    """It goes into a file that anyone may read, so it holds no secret."""
    carried = {name: value for name, value in sorted(os.environ.items()) if _CARRIED_OVER.fullmatch(name)}
    return {name: value for name, value in carried.items() if not settings.is_secret(name, value)} | {
        "LOCAL_LLM_MODELS_TOML": str(project.path),
        "LOCAL_LLM_STATE_DIR": str(project.state.path),
        "LOCAL_LLM_CACHE_DIR": str(settings.cache_dir()),
        "LOCAL_LLM_MODELS_DIR": str(settings.models_dir()),
    }
