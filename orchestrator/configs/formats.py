"""Telling from a file's contents which tool it is for, and giving it to that format's reader."""

from pathlib import Path

from orchestrator.causes import Cause
from orchestrator.configs import compose, llama_swap, preset, recipes, unit
from orchestrator.configs.original import Config, not_a_config, read_config_text, read_yaml
from orchestrator.errors import BadInput


def read_config(path: Path, router_flags: str | None = None) -> Config:
    """Read a file of any format that can be imported. `router_flags` are those of the router that serves a preset."""
    text = read_config_text(path)
    try:
        config = parse_config(text, path, router_flags)
    except BadInput as error:
        raise BadInput(Cause.BAD_CONFIG, f"{path}: {error.message}", error.hint or "Correct the file.") from None
    if router_flags is not None and config.format != "preset":
        raise BadInput(Cause.USAGE, f"{path} is not a preset.", "Leave out --router-flags.")
    return config


def parse_config(text: str, path: Path, router_flags: str | None = None) -> Config:
    """Parse the text of the file at `path`. Some formats take a name from that path, or read the files beside it."""
    if preset.looks_like_preset(text):
        if unit.is_unit(text):
            return unit.read(text, path)
        return preset.read(text, router_flags)

    document = read_yaml(text)
    if isinstance(document, dict):
        if compose.is_compose(document):  # this comes first, since a compose file may have `models` too
            override = compose.override_file_of(path)
            return compose.read(document, path, read_yaml(read_config_text(override)) if override else None)
        if "models" in document:
            return llama_swap.read(document)
        if recipes.is_recipe(document):
            return recipes.read(document, path.stem, path.absolute().parent)
    formats = "a compose file, a systemd unit, llama-swap's YAML, a llama.cpp preset, or a sparkrun or eugr recipe"
    raise not_a_config("It names no models", f"Give {formats}. For a command, use `add NAME --`.")
