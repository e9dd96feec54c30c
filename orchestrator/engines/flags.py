"""A command line as flags with values, so that a later flag can replace an earlier one however each is spelled.

A server's command line that someone else wrote, on its way to becoming a registry entry.
"""

import json
import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path, PurePath
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from orchestrator.causes import Cause
from orchestrator.errors import BadInput
from orchestrator.registry.schema import INNER_TABLES, NOTHINK, Entry, EntrySettings, Switch
from orchestrator.registry.source import fields_of
from orchestrator.secrets import words_without_secrets
from orchestrator.weights.files import Weights
from orchestrator.weights.locate import Wanted, wanted_from

HUB_TOKEN = "--hf-token"
_THINKING_KEYS = ("enable_thinking", "thinking")


class Flag(Struct, frozen=True):
    name: str  # the same for every spelling
    words: tuple[str, ...]

    @property
    def value(self) -> str:
        spelling, *values = self.words
        return values[0] if values else spelling.partition("=")[2]


class Flags:
    def __init__(self, words: Iterable[object], canonical: Callable[[str], str], where: str) -> None:
        self._canonical, self._where = canonical, where
        self.items: list[Flag] = []
        for word in map(str, words):
            if re.match(r"--?[A-Za-z]", word) or not self.items:
                self.items.append(Flag(canonical(word.partition("=")[0]), (word,)))
            else:
                self.items[-1] = Flag(self.items[-1].name, (*self.items[-1].words, word))

    def _like(self, words: Iterable[object]) -> "Flags":
        return Flags(words, self._canonical, self._where)

    @property
    def words(self) -> list[str]:
        return [word for flag in self.items for word in flag.words]

    def __contains__(self, name: str) -> bool:
        return self.find(name) is not None

    def find(self, name: str) -> Flag | None:
        return next((flag for flag in reversed(self.items) if flag.name == name), None)

    def get(self, name: str) -> str | None:
        flag = self.find(name)
        return flag.value if flag else None

    def number(self, name: str, parse: Callable[[str], int] = int) -> int | None:
        value = self.get(name)
        try:
            return None if value is None else parse(value)
        except ValueError:
            raise self.error(f"{name} needs a whole number, not {value!r}.") from None

    def json(self, name: str) -> dict[str, Any]:
        try:
            found = json.loads(self.get(name) or "{}")
        except ValueError:
            found = None
        if not isinstance(found, dict):
            raise self.error(f"{name} needs a JSON object, not {self.get(name)!r}.")
        return found

    def without(self, *names: str) -> "Flags":
        return self._like(word for flag in self.items if flag.name not in names for word in flag.words)

    def then(self, *words: object) -> "Flags":
        """These flags followed by others, which replace any of the same name."""
        later = self._like(words)
        return self._like([*self.without(*(flag.name for flag in later.items)).words, *later.words])

    def after(self, *words: object) -> "Flags":
        """These flags with others before them, which count only where these are silent or where flags add up."""
        return self._like([*words, *self.words])

    def with_values(self, value_of: Callable[[str, str], str]) -> "Flags":
        """With the first value of each flag replaced by `value_of(name, value)`."""
        words = []
        for flag in self.items:
            spelling, *values = flag.words
            words += [spelling, *(value_of(flag.name, value) for value in values[:1]), *values[1:]]
        return self._like(words)

    def with_json(self, name: str, value: dict[str, Any]) -> "Flags":
        return self.then(name, json.dumps(value)) if value else self.without(name)

    def folded(self) -> "Flags":
        """With each dotted flag, such as --config.key=1, laid over the JSON of the flag before its first dot."""
        flags = self.without(*(flag.name for flag in self.items if _is_dotted(flag)))
        for flag in filter(_is_dotted, self.items):
            name, *keys = flag.name.removesuffix("+").split(".")
            whole = inner = flags.json(name)
            for key in keys[:-1]:
                inner = inner.setdefault(key, {})
                if not isinstance(inner, dict):
                    raise self.error(f"{flag.name} is inside {key}, which is no JSON object.")
            if flag.name.endswith("+"):
                inner[keys[-1]] = [*inner.get(keys[-1], ()), *flag.value.split(",")]
            else:
                inner[keys[-1]] = _json_or_text(flag.value)
            flags = flags.with_json(name, whole)
        return flags

    def tuning(self, *apart_from: str) -> dict[str, str]:
        """The flags that shape a run, by name, with no secret and no path of this machine."""
        kept = self.without("--host", "--port", *apart_from).items
        return {flag.name: " ".join(map(_without_folder, words_without_secrets(flag.words))) for flag in kept}

    def error(self, message: str, hint: str = "Correct it in extra_args.") -> BadInput:
        return BadInput(Cause.BAD_ARGUMENT, f"{self._where}: {message}", hint)


def _is_dotted(flag: Flag) -> bool:
    return re.fullmatch(r"--[\w-]+(?:\.[\w-]+)+\+?", flag.name) is not None


def _json_or_text(text: str) -> Any:
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    return text


def _without_folder(word: str) -> str:
    return PurePath(word).name if PurePath(word).is_absolute() else word


def pairs(values: Mapping[str, object]) -> list[object]:
    """The words for those flags that have a value."""
    return [word for flag, value in values.items() if value is not None for word in (flag, value)]


def user_flags(model: Entry, canonical: Callable[[str], str]) -> Flags:
    flags = Flags(model.extra_args, canonical, model.label)
    if "--api-key" in flags or "--api-key-file" in flags:
        hint = 'Put the key in an environment variable and name it: api_key_env = "MY_KEY"'
        raise flags.error(
            "extra_args cannot give the key, which the gate needs too and no process list may show.", hint
        )
    return flags


def hub_token_variable(model: Entry, canonical: Callable[[str], str]) -> dict[str, str]:
    """Return the entry's --hf-token as the variable that means the same, which no process list or log shows."""
    token = user_flags(model, canonical).get(HUB_TOKEN)
    return {"HF_TOKEN": token} if token else {}


def thinking_in(template_kwargs: dict[str, Any]) -> Switch | None:
    found = next((template_kwargs[key] for key in _THINKING_KEYS if key in template_kwargs), None)
    if found is None:
        return None
    return "on" if found else "off"


def without_thinking(template_kwargs: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in template_kwargs.items() if key not in _THINKING_KEYS}


def require_nothink_is_off(model: Entry, reasoning: Switch) -> None:
    if model.name.endswith(NOTHINK) and reasoning != "off":
        message = f"{model.label} is named as a thinking-off twin, but its reasoning is {reasoning}."
        hint = 'Set reasoning = "off", and take any thinking switch out of its extra_args.'
        raise BadInput(Cause.NOTHINK_THINKS, message, hint)


def require_speculation_method(model: Entry, supported: list[str]) -> None:
    method = model.speculative.method
    if method not in ("off", *supported):
        message = f'{model.name} cannot start: engine "{model.engine_spec.name}" has no {method} speculation.'
        raise BadInput(Cause.UNSUPPORTED_SPECULATION, message, f"Use one of {', '.join(supported)}, or a newer pin.")


def wanted_weights(model: Entry) -> Wanted:
    return Wanted(model.folder, model.repo, model.file, model.quant, model.revision)


def wanted_draft(model: Entry) -> Wanted | None:
    method, draft = model.speculative.method, model.speculative.draft
    lacks_a_draft = draft is None and method in ("draft", "dspark", "eagle3")
    if lacks_a_draft or (draft and method == "ngram"):
        message = f"{model.label}: speculation by {method} takes {'no' if draft else 'a'} draft model."
        raise BadInput(Cause.BAD_SPECULATION, message, "speculative.draft is a file, OWNER/REPO or OWNER/REPO:QUANT.")
    if not draft or method == "off":
        return None
    return replace(wanted_from(draft, model.folder), drafts_by=method)


def paths_of(*parts: Weights) -> list[Path]:
    """What a container must see of these weights: no more of a folder than it must, since that may be a home."""
    paths: set[Path] = set()
    for part in parts:
        if part.format == "gguf":
            paths |= set(part.paths)
        else:  # a hub cache's files are links into a folder beside them
            targets = {path.resolve().parent for path in part.paths if path.is_symlink()}
            paths |= {part.folder, *targets}
    return sorted(paths)


def unusable(reason: str, hint: str | None = None) -> BadInput:
    return BadInput(Cause.NOT_IMPORTABLE, f"{reason[0].upper()}{reason[1:]}.", hint)


class CommandLine:
    """Flags move into `keys`. Those that are left at the end are the entry's `extra_args`."""

    def __init__(self, name: str, flags: Flags, env: dict[str, str], place_of: Callable[[str], str | None]) -> None:
        """`place_of` gives a path as this machine knows it, or None for one that only a container has."""
        self.name, self.flags, self.env, self.place_of = name, flags, env, place_of
        self.keys: dict[str, Any] = {}
        self.notes: list[str] = []

    def pop(self, flag: str) -> str | None:
        value = self.flags.get(flag)
        self.flags = self.flags.without(flag)
        return value

    def drop_if(self, flag: str, *words: str) -> bool:
        """Drop a flag whose last word is one of these."""
        found = self.flags.find(flag)
        return found is not None and found.words[-1] in words and self.pop(flag) is not None

    def take(self, key: str, flag: str, parse: Callable[[str], object] = str) -> None:
        """A value that the key cannot hold stays with its flag."""
        found = self.flags.find(flag)
        if found is None or len(found.words) > 2:
            return
        table, _, inner = key.rpartition(".")
        annotation, _ = fields_of(INNER_TABLES.get(table, EntrySettings))[inner]
        for strict in (True, False):
            with suppress(ValueError, OverflowError):
                self.set(key, msgspec.convert(parse(found.value), annotation, strict=strict))
                self.pop(flag)
                return

    def set(self, key: str, value: object) -> None:
        table, _, inner = key.rpartition(".")
        (self.keys.setdefault(table, {}) if table else self.keys)[inner] = value

    def path(self, text: str) -> str:
        """Of weights, which must be on this machine to be sized."""
        place = self.place_of(text)
        if place is None:
            raise unusable(f"{text} is inside the container, and on no folder that the command mounts")
        return place
