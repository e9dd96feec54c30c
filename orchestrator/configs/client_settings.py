"""Write a coding agent's own settings, from the `settings` section of its profile and the facts of one server."""

import json
import re
import shlex
from typing import Any, Literal

import tomlkit
from msgspec import Struct
from msgspec.structs import asdict

_PLACEHOLDER = re.compile(r"\$\{(\w+)\}")
_COMMENTS = {"shell": "# {}", "toml": "# {}", "json": "// {}"}


class Connection(Struct, frozen=True, kw_only=True):
    """A Connection is what a client must be told of a server. A profile writes each field as ${FIELD}."""

    label: str  # for the client's provider and file; it has only letters, digits, hyphens and underscores
    base_url: str
    root_url: str  # the same without /v1
    model: str
    key_variable: str | None
    thinks: bool
    inputs: list[str]
    context_tokens: int
    output_tokens: int
    input_tokens: int
    timeout_ms: int


class _KeyReference(str):
    """This is the text by which a client finds its key. It is the one value that a shell is meant to expand."""


class SmallContext(Struct, frozen=True, forbid_unknown_fields=True):
    """This holds the further settings that a client needs if its context is `below` so many tokens."""

    below: int = 0
    values: dict[str, Any] = {}
    warning: str = ""


class SettingsForm(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A SettingsForm is the `settings` section of a profile, with its placeholders still to be filled."""

    format: Literal["shell", "toml", "json"]
    path: str  # where the settings go
    start: str  # the command that starts the client with them
    key: str  # what ${key} stands for, in terms of ${key_variable}
    no_key: str | None = None  # what it stands for if the server has no key; with None, its setting is left out
    values: dict[str, Any]
    additions: dict[str, dict[str, Any]] = {}  # by path, what the user must add to files that the client also writes
    small_context: SmallContext = SmallContext()

    @property
    def comment(self) -> str:
        """Return the form of a comment, as `with_seal` takes it."""
        return _COMMENTS[self.format]

    def text_for(self, connection: Connection) -> str:
        """Return the settings in the client's own format."""
        values = self.filled(self.values, connection)
        if connection.context_tokens < self.small_context.below:
            values |= self.filled(self.small_context.values, connection)
        if self.format == "shell":
            return "".join(f"export {name}={_shell_word(value)}\n" for name, value in values.items())
        if self.format == "toml":
            return tomlkit.dumps(values)

        text = json.dumps(values, indent=2)
        # OpenCode expands {env:NAME} and {file:PATH} before it parses the text.
        for given in (connection.model, connection.base_url):
            in_json = json.dumps(given)[1:-1]
            if re.search(r"\{\w+:", in_json):
                text = text.replace(in_json, in_json.replace("{", r"\u007b"))
        return f"{text}\n"

    def start_for(self, connection: Connection) -> str:
        """Return the command that starts the client, for a shell."""
        facts = asdict(connection)
        return _PLACEHOLDER.sub(lambda placeholder: _shell_word(facts[placeholder[1]]), self.start)

    def filled(self, shape: Any, connection: Connection) -> Any:
        """Return a part of this form with its placeholders filled."""
        facts = asdict(connection)
        facts["key"] = self.no_key
        if connection.key_variable:
            facts["key"] = _KeyReference(_fill(self.key, facts))
        return _fill(shape, facts)


def _fill(shape: Any, facts: dict[str, Any]) -> Any:
    """Fill every placeholder once. One that stands alone keeps its type, and a setting that is None is left out."""
    if isinstance(shape, dict):
        table = {_fill(name, facts): _fill(value, facts) for name, value in shape.items()}
        return {name: value for name, value in table.items() if value is not None}
    if isinstance(shape, list):
        return [_fill(item, facts) for item in shape]
    if not isinstance(shape, str):
        return shape
    if alone := _PLACEHOLDER.fullmatch(shape):
        return facts[alone[1]]
    return _PLACEHOLDER.sub(lambda placeholder: str(facts[placeholder[1]]), shape)


def _shell_word(value: object) -> str:
    if isinstance(value, _KeyReference):
        return value
    return shlex.quote(str(value))
