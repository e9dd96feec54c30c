"""A file of any format that can be imported. Its contents say which, not its name."""

from pathlib import Path

from orchestrator.causes import Cause
from orchestrator.configs import llama_swap, preset, recipes
from orchestrator.configs.original import Config, not_a_config
from orchestrator.configs.yaml_text import read_yaml
from orchestrator.errors import BadInput
from orchestrator.textfile import read_text_file

_MOST_BYTES = 2**20


def read_config(path: Path) -> Config:
    text = read_text_file(path, "configuration", _MOST_BYTES).unix_text
    try:
        return parse_config(text, path.stem)
    except BadInput as error:
        raise BadInput(Cause.BAD_CONFIG, f"{path}: {error.message}", error.hint or "Correct the file.") from None


def parse_config(text: str, name: str) -> Config:
    """`name` is for a recipe, which holds one model."""
    if preset.looks_like_one(text):
        return preset.read(text)
    document = read_yaml(text)
    if isinstance(document, dict) and "models" in document:
        return llama_swap.read(document)
    if isinstance(document, dict) and recipes.is_one(document):
        return recipes.read(document, name)
    hint = "Give llama-swap's YAML, a llama.cpp preset, or a sparkrun or eugr recipe. For a command, use `add NAME --`."
    raise not_a_config("It names no models", hint)
