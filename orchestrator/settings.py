"""The settings that come from environment variables. A flag beats these, and these beat the registry."""

import math
import os
from pathlib import Path

import platformdirs

from orchestrator.causes import Cause
from orchestrator.errors import BadInput

DATA_DIR = Path(__file__).parent / "data"

_APP_NAME = "llm-orchestrator"


def models_toml() -> Path | None:
    """Return the registry that the environment names, if it names one."""
    return _path_from("LOCAL_LLM_MODELS_TOML")


def state_dir(beside: Path | None) -> Path:
    """Return the state folder: the one that the environment names, or `state` in `beside`, or else the user's own."""
    if named_folder := _path_from("LOCAL_LLM_STATE_DIR"):
        return named_folder
    if beside:
        return beside / "state"
    return platformdirs.user_state_path(_APP_NAME, appauthor=False)


def has_state_dir() -> bool:
    """Return True if the environment names a state folder."""
    return _path_from("LOCAL_LLM_STATE_DIR") is not None


def cache_dir() -> Path:
    """Return the folder of engines, listings, headers and other things that all of this user's projects share."""
    return _path_from("LOCAL_LLM_CACHE_DIR") or platformdirs.user_cache_path(_APP_NAME, appauthor=False)


def models_dir() -> Path:
    """Return the folder that weights are downloaded to."""
    return _path_from("LOCAL_LLM_MODELS_DIR") or cache_dir() / "models"


def models_records_dir() -> Path:
    """Return the folder of what we know about the weights, which every cache that shares them must see."""
    return models_dir() / ".records"


def llama_bin_dir() -> Path | None:
    """Return the folder of the user's own build of llama.cpp, if the environment names one."""
    return _path_from("LOCAL_LLM_LLAMA_BIN_DIR")


def edgar_user_agent() -> str | None:
    """Return the name and address that the user gives to the SEC when filings are fetched."""
    return os.environ.get("LOCAL_LLM_EDGAR_USER_AGENT")


def health_timeout_s() -> float | None:
    """Return how long a load may take to become healthy, if the environment says."""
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


def api_key(variable: str | None) -> str | None:
    """Return the API key that the named variable holds. Only the variable's name is ever stored."""
    if variable is None:
        return None
    key = os.environ.get(variable, "").strip()
    if not is_usable_key(key):
        hint = f"Run: export {variable}=YOUR_KEY"
        raise BadInput(Cause.API_KEY_MISSING, f"{variable} holds no usable API key.", hint)
    return key


def is_usable_key(key: str) -> bool:
    """Return True if this API key can be sent in a header and would close a server.

    llama.cpp reads its key as a list, so a key of only commas or quotes would leave the server with no key at all.
    """
    return key.isascii() and key.isprintable() and bool(key.strip(' ,"'))


def _path_from(variable: str) -> Path | None:
    """Return the absolute path that a variable holds, or None if it is unset or empty."""
    value = os.environ.get(variable)
    if not value:
        return None
    return Path(value).expanduser().absolute()
