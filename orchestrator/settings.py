"""The environment's settings. A flag beats these, and these beat the registry."""

import math
import os
from pathlib import Path

import platformdirs

from orchestrator.causes import Cause
from orchestrator.errors import BadInput

_APP = "llm-orchestrator"
DATA_DIR = Path(__file__).parent / "data"


def _path(variable: str) -> Path | None:
    value = os.environ.get(variable)
    return Path(value).expanduser().absolute() if value else None


def models_toml() -> Path | None:
    return _path("LOCAL_LLM_MODELS_TOML")


def state_dir(beside: Path | None) -> Path:
    default = beside / "state" if beside else platformdirs.user_state_path(_APP, appauthor=False)
    return _path("LOCAL_LLM_STATE_DIR") or default


def has_state_dir() -> bool:
    return _path("LOCAL_LLM_STATE_DIR") is not None


def cache_dir() -> Path:
    return _path("LOCAL_LLM_CACHE_DIR") or platformdirs.user_cache_path(_APP, appauthor=False)


def models_dir() -> Path:
    return _path("LOCAL_LLM_MODELS_DIR") or cache_dir() / "models"


def models_records_dir() -> Path:
    """Return the folder of what we know about the weights, which every cache that shares them must see."""
    return models_dir() / ".records"


def llama_bin_dir() -> Path | None:
    return _path("LOCAL_LLM_LLAMA_BIN_DIR")


def edgar_user_agent() -> str | None:
    return os.environ.get("LOCAL_LLM_EDGAR_USER_AGENT")


def health_timeout_s() -> float | None:
    text = os.environ.get("LOCAL_LLM_HEALTH_TIMEOUT_S")
    if not text:
        return None
    try:
        seconds = float(text)
    except ValueError:
        seconds = 0
    if not 0 < seconds < math.inf:
        raise BadInput(Cause.BAD_SETTING, f"LOCAL_LLM_HEALTH_TIMEOUT_S is {text!r}.", "Give it seconds, such as 1500.")
    return seconds


def is_usable_key(key: str) -> bool:
    """llama.cpp reads its key as a list, so one of only commas or quotes would leave it with none."""
    return key.isascii() and key.isprintable() and bool(key.strip(' ,"'))


def api_key(variable: str | None) -> str | None:
    """The key held in the named variable. Only the name is ever stored."""
    if variable is None:
        return None
    key = os.environ.get(variable, "").strip()
    if not is_usable_key(key):
        raise BadInput(
            Cause.API_KEY_MISSING, f"{variable} holds no usable API key.", f"Run: export {variable}=YOUR_KEY"
        )
    return key
