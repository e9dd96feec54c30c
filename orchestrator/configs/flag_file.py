"""Reading the YAML file in which a command keeps more of its flags, as `vllm serve --config` does."""

import os
from pathlib import Path
from typing import Any

import yaml
from msgspec.structs import replace

from orchestrator.configs.commands import ServerCommand
from orchestrator.configs.original import read_config_text, read_yaml
from orchestrator.engines.flags import Flags, not_importable
from orchestrator.engines.target import KINDS
from orchestrator.errors import BadInput


def with_flag_file_read(command: ServerCommand) -> ServerCommand:
    """Return a command with the flags of its file in place of the flag that names the file."""
    engine = KINDS[command.kind]
    flags = Flags(command.arguments, engine.canonical, engine.title)
    config = flags.find(engine.flag_file) if engine.flag_file else None
    if config is None:
        return command
    if len(config.words) != 2:  # vLLM accepts --config=FILE, and never opens the file
        raise not_importable(f"its file is read only if given as {config.name} FILE", "Write that, or take it out.")
    place = command.place_of(config.value)
    if place is None or not os.path.isfile(place):  # noqa: PTH113 - Path's raises on a long name
        hint = "Copy or mount that file, or write its settings as flags."
        raise not_importable(f"its flags are in {place or config.value}, which is not a file here", hint)

    arguments = engine.with_settings(flags.without(config.name), _settings_in(Path(place)))
    note = f"the settings in {place} are copied, and the entry does not read that file"
    return replace(command, arguments=arguments, notes=[*command.notes, note])


def _settings_in(path: Path) -> dict[Any, Any]:
    text = read_config_text(path)
    try:
        read_yaml(text)  # which bounds its size, but leaves true and 1 as text
        settings = yaml.safe_load(text)
    except BadInput as error:
        raise BadInput(error.cause, f"{path}: {error.message}", error.hint) from None
    except (yaml.YAMLError, ValueError, LookupError, AttributeError):  # a tag that is unknown, or that its value defies
        settings = None
    if not isinstance(settings, dict):
        raise not_importable(f"its {path} is not a mapping of flags to plain values", "Correct that file.")
    return settings
