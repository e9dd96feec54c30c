"""Command lines as named flags, and the rules about an entry's flags and weights that all engines share.

Every spelling of a flag has one name here, so a later flag can replace an earlier one however each is spelled.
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
from orchestrator.registry.schema import INNER_TABLES, NOTHINK, Entry, EntrySettings, Switch, is_alias
from orchestrator.registry.source import fields_of
from orchestrator.secrets import words_without_secrets
from orchestrator.weights.files import Weights
from orchestrator.weights.locate import Wanted, wanted_from

HUB_TOKEN = "--hf-token"

_FLAG_START = re.compile(r"--?[A-Za-z]")  # so that a negative number is a value
_DOTTED_FLAG = re.compile(r"--[\w-]+(?:\.[\w-]+)+\+?")
_THINKING_KEYS = ("enable_thinking", "thinking")
_METHODS_WITH_A_DRAFT = ("draft", "dflash", "dspark", "eagle3")
_DRAFT_HINT = "speculative.draft is a file, OWNER/REPO or OWNER/REPO:QUANT."


class Flag(Struct, frozen=True):
    """A Flag is one option of a command line, with the words that follow it."""

    name: str  # the same for every spelling
    words: tuple[str, ...]  # as they were written, the flag's own spelling first

    @property
    def value(self) -> str:
        """Return the next word, or else the text after an equals sign. A switch has the value ""."""
        if len(self.words) > 1:
            return self.words[1]
        return self.words[0].partition("=")[2]


class Flags:
    """This holds a command line as a list of flags. A method that changes the flags returns a new object.

    `canonical` gives the one name for any spelling of a flag. `where` tells, in errors, whose flags these are.
    """

    def __init__(self, words: Iterable[object], canonical: Callable[[str], str], where: str) -> None:
        self._canonical = canonical
        self._where = where
        self.items: list[Flag] = []
        for word in map(str, words):
            if _FLAG_START.match(word) or not self.items:
                spelling = word.partition("=")[0]
                self.items.append(Flag(canonical(spelling), (word,)))
            else:
                last = self.items[-1]
                self.items[-1] = Flag(last.name, (*last.words, word))

    @property
    def words(self) -> list[str]:
        words: list[str] = []
        for flag in self.items:
            words += flag.words
        return words

    def __contains__(self, name: str) -> bool:
        return self.find(name) is not None

    def find(self, name: str) -> Flag | None:
        """Return the last flag of this name, since the last is the one in force."""
        for flag in reversed(self.items):
            if flag.name == name:
                return flag
        return None

    def get(self, name: str) -> str | None:
        """Return a flag's value, or None if the flag is not given."""
        flag = self.find(name)
        if flag is None:
            return None
        return flag.value

    def number(self, name: str, parse: Callable[[str], int] = int) -> int | None:
        """Return a flag's value as a whole number, or None if the flag is not given."""
        value = self.get(name)
        if value is None:
            return None
        try:
            return parse(value)
        except ValueError:
            raise self.error(f"{name} needs a whole number, not {value!r}.") from None

    def json(self, name: str) -> dict[str, Any]:
        """Return a flag's value as a JSON object, which is empty if the flag is not given."""
        text = self.get(name)
        with suppress(ValueError, RecursionError):
            fields = json.loads(text or "{}")
            if isinstance(fields, dict):
                return fields
        raise self.error(f"{name} needs a JSON object, not {text!r}.")

    def without(self, *names: str) -> "Flags":
        words: list[str] = []
        for flag in self.items:
            if flag.name not in names:
                words += flag.words
        return self._from_words(words)

    def then(self, *words: object) -> "Flags":
        """Return these flags followed by others, which replace any of the same name."""
        later = self._from_words(words)
        kept = self.without(*(flag.name for flag in later.items))
        return self._from_words([*kept.words, *later.words])

    def after(self, *words: object) -> "Flags":
        """Return these flags with others before them.

        The earlier flags count only where none of these has the same name, or where the engine adds flags up.
        """
        return self._from_words([*words, *self.words])

    def with_values(self, value_of: Callable[[str, str], str]) -> "Flags":
        """Return these flags with the first value of each replaced by `value_of(name, value)`."""
        words = []
        for flag in self.items:
            spelling, *values = flag.words
            if values:
                values[0] = value_of(flag.name, values[0])
            words += [spelling, *values]
        return self._from_words(words)

    def with_json(self, name: str, value: dict[str, Any]) -> "Flags":
        """Return these flags with one of them set to a JSON object. An empty object removes that flag."""
        if not value:
            return self.without(name)
        return self.then(name, json.dumps(value))

    def folded(self) -> "Flags":
        """Return these flags with each dotted flag, such as --config.key=1, merged into the JSON of --config."""
        dotted_flags = [flag for flag in self.items if _DOTTED_FLAG.fullmatch(flag.name)]
        flags = self.without(*(flag.name for flag in dotted_flags))
        for flag in dotted_flags:
            flags = flags._with_field(flag)
        return flags

    def tuning(self, *apart_from: str) -> dict[str, str]:
        """Return the flags that shape a run, by name, with no secret and no path of this machine."""
        tuning = {}
        for flag in self.without("--host", "--port", *apart_from).items:
            public_words = words_without_secrets(flag.words)
            tuning[flag.name] = " ".join(map(_without_folder, public_words))
        return tuning

    def error(self, message: str, hint: str = "Correct it in extra_args.") -> BadInput:
        """Return an error about these flags that says whose they are."""
        return BadInput(Cause.BAD_ARGUMENT, f"{self._where}: {message}", hint)

    def _from_words(self, words: Iterable[object]) -> "Flags":
        return Flags(words, self._canonical, self._where)

    def _with_field(self, dotted: Flag) -> "Flags":
        """Return these flags with the JSON field that a dotted flag sets. A final + adds to a list."""
        name, *outer_keys, field = dotted.name.removesuffix("+").split(".")
        whole = self.json(name)
        inner = whole
        for key in outer_keys:
            inner = inner.setdefault(key, {})
            if not isinstance(inner, dict):
                raise self.error(f"{dotted.name} is inside {key}, which is no JSON object.")
        if dotted.name.endswith("+"):
            inner[field] = [*inner.get(field, ()), *dotted.value.split(",")]
        else:
            inner[field] = _json_or_text(dotted.value)
        return self.with_json(name, whole)


class CommandLine:
    """A CommandLine is a server's command that someone else wrote, on its way to becoming an entry.

    An engine moves flags into `keys`, and the flags that are left become the entry's `extra_args`. `place_of` gives
    a path as this machine knows it, or None for a path that only a container has.
    """

    def __init__(self, name: str, flags: Flags, env: dict[str, str], place_of: Callable[[str], str | None]) -> None:
        self.name = name
        self.flags = flags
        self.env = env
        self.place_of = place_of
        self.keys: dict[str, Any] = {}
        self.notes: list[str] = []

    def pop(self, flag: str) -> str | None:
        """Remove a flag and return its value, or None if it is not given."""
        value = self.flags.get(flag)
        self.flags = self.flags.without(flag)
        return value

    def drop_if(self, flag: str, *words: str) -> bool:
        """Remove a flag if its last word is one of these, and return True if it was removed."""
        given = self.flags.find(flag)
        if given is None or given.words[-1] not in words:
            return False
        self.pop(flag)
        return True

    def take(self, key: str, flag: str, parse: Callable[[str], object] = str) -> None:
        """Move a flag's value into a key. A value that the key cannot hold stays with its flag."""
        given = self.flags.find(flag)
        if given is None or len(given.words) > 2:
            return
        table, _, field = key.rpartition(".")
        annotation, _ = fields_of(INNER_TABLES.get(table, EntrySettings))[field]
        for strict in (True, False):  # the second try lets text become a number
            with suppress(ValueError, OverflowError):
                self.set(key, msgspec.convert(parse(given.value), annotation, strict=strict))
                self.pop(flag)
                return

    def set(self, key: str, value: object) -> None:
        """Set a key of the entry. A dotted key, such as sampling.temp, goes into its inner table."""
        table, _, field = key.rpartition(".")
        if table:
            self.keys.setdefault(table, {})[field] = value
        else:
            self.keys[field] = value

    def keep_names(self, names: Iterable[str]) -> None:
        """Add to the entry's `aliases` the names under which clients asked for the original."""
        for name in names:
            aliases = self.keys.get("aliases", [])
            if name in ("", self.name, *aliases):
                continue
            if is_alias(name):
                self.set("aliases", [*aliases, name])
            else:
                self.notes.append(f"{name!r} cannot be an alias, so its clients must ask for {self.name}")

    def path(self, text: str) -> str:
        """Return where some weights are on this machine. Raise if only a container has them, since we size them."""
        place = self.place_of(text)
        if place is None:
            raise not_importable(f"{text} is inside the container, and on no folder that the command mounts")
        return place


def not_importable(reason: str, hint: str | None = None) -> BadInput:
    """Return the error for a model that cannot be imported or exported. `reason` is a clause with no full stop."""
    return BadInput(Cause.NOT_IMPORTABLE, f"{reason[0].upper()}{reason[1:]}.", hint)


def words_of_flags(values: Mapping[str, object]) -> list[object]:
    """Return each flag followed by its value, leaving out the flags whose value is None."""
    words: list[object] = []
    for flag, value in values.items():
        if value is not None:
            words += [flag, value]
    return words


def user_flags(entry: Entry, canonical: Callable[[str], str]) -> Flags:
    """Return the entry's `extra_args` as flags. Raise if they give an API key."""
    flags = Flags(entry.extra_args, canonical, entry.label)
    if "--api-key" in flags or "--api-key-file" in flags:
        message = "extra_args cannot give the key, which the gate needs too and no process list may show."
        raise flags.error(message, 'Put the key in an environment variable and name it: api_key_env = "MY_KEY"')
    return flags


def hub_token_variable(entry: Entry, canonical: Callable[[str], str]) -> dict[str, str]:
    """Return the entry's --hf-token as the variable that means the same, which no process list or log shows."""
    token = user_flags(entry, canonical).get(HUB_TOKEN)
    if not token:
        return {}
    return {"HF_TOKEN": token}


def thinking_switch_in(template_kwargs: dict[str, Any]) -> Switch | None:
    """Return whether a chat template's arguments turn thinking on or off, or None if they do neither."""
    for key in _THINKING_KEYS:
        if key not in template_kwargs:
            continue
        if template_kwargs[key] is None:
            return None
        return "on" if template_kwargs[key] else "off"
    return None


def without_thinking(template_kwargs: dict[str, Any]) -> dict[str, Any]:
    """Return a chat template's arguments without those that switch thinking."""
    return {key: value for key, value in template_kwargs.items() if key not in _THINKING_KEYS}


def require_nothink_is_off(entry: Entry, reasoning: Switch) -> None:
    """Raise if an entry is named as a thinking-off twin and its reasoning is not off."""
    if entry.name.endswith(NOTHINK) and reasoning != "off":
        message = f"{entry.label} is named as a thinking-off twin, but its reasoning is {reasoning}."
        hint = 'Set reasoning = "off", and take any thinking switch out of its extra_args.'
        raise BadInput(Cause.NOTHINK_THINKS, message, hint)


def require_speculation_method(entry: Entry, supported: list[str]) -> None:
    """Raise if the entry speculates by a method that its engine lacks."""
    method = entry.speculative.method
    if method != "off" and method not in supported:
        message = f'{entry.name} cannot start: engine "{entry.engine_spec.name}" has no {method} speculation.'
        raise BadInput(Cause.UNSUPPORTED_SPECULATION, message, f"Use one of {', '.join(supported)}, or a newer pin.")


def wanted_weights(entry: Entry) -> Wanted:
    """Return the main weights that the entry asks for."""
    return Wanted(entry.folder, entry.repo, entry.file, entry.quant, entry.revision)


def wanted_draft(entry: Entry) -> Wanted | None:
    """Return the draft model that the entry asks for, if any. Raise if it does not suit the method of speculation."""
    method = entry.speculative.method
    draft = entry.speculative.draft
    if draft is None and method in _METHODS_WITH_A_DRAFT:
        message = f"{entry.label}: speculation by {method} takes a draft model."
        raise BadInput(Cause.BAD_SPECULATION, message, _DRAFT_HINT)
    if not draft or method == "off":
        return None
    if method == "ngram":
        message = f"{entry.label}: speculation by {method} takes no draft model."
        raise BadInput(Cause.BAD_SPECULATION, message, _DRAFT_HINT)
    return replace(wanted_from(draft, entry.folder), drafts_by=method)


def paths_to_mount(*parts: Weights) -> list[Path]:
    """Return the paths that a container must see to load these weights.

    A GGUF is given file by file, since its folder may be the user's home.
    """
    paths: set[Path] = set()
    for weights in parts:
        if weights.format == "gguf":
            paths.update(weights.paths)
            continue
        paths.add(weights.folder)
        for path in weights.paths:
            if path.is_symlink():  # a hub cache's files are links into a folder beside them
                paths.add((path.parent / path.readlink()).parent.resolve())
                paths.add(path.resolve().parent)  # where that one may link on, into a store that repositories share
    return sorted(paths)


def _json_or_text(text: str) -> Any:
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    return text


def _without_folder(word: str) -> str:
    path = PurePath(word)
    return path.name if path.is_absolute() else word
