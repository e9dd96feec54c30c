"""The set-up of a load, and how two set-ups differ.

Every question of the form "is this still the same?" is answered here: whether a running server may be borrowed,
whether a run may be resumed, whether a gate or a verdict still holds, and what a card lists as changed.
"""

import hashlib
from functools import lru_cache
from pathlib import Path
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from orchestrator.engines.target import Target
from orchestrator.registry.schema import entry_fingerprint
from orchestrator.runs.records import fingerprint
from orchestrator.secrets import is_secret
from orchestrator.serving.launch import Launch
from orchestrator.units import MIB, format_list
from orchestrator.weights.files import Bundle

_LARGEST_HASHED_BYTES = 1 * MIB
_MISSING = "missing"
_MOST_FILES_NAMED = 3


class Change(Struct, frozen=True):
    """A Change is one difference between two set-ups. `name` says which flag or file, where there are several."""

    part: Literal["box", "pin", "weights", "file", "flag", "settings"]
    before: str | None = None
    after: str | None = None
    name: str = ""


class Setup(Struct, frozen=True, kw_only=True):
    """A Setup is what a load runs on and with. A part that is None is not known, and never counts as a change."""

    box: str | None = None
    pin: str | None = None
    weights: str | None = None  # their name, for a reader
    contents: str | None = None  # the fingerprint of the weights' names, sizes and checksums
    files: list[tuple[str, str]] | None = None  # the name and the stamp of each file that the engine reads
    flags: dict[str, str] | None = None  # each flag with its value, by the flag
    settings: str | None = None  # the fingerprint of the entry

    @classmethod
    def of_launch(cls, launch: Launch) -> "Setup":
        """Return the set-up that a load had."""
        return cls(
            box=launch.box.name,
            pin=launch.pin,
            weights=_label_of(launch.weights),
            contents=_contents_of(launch.weights),
            files=_by_name(launch.files),
            flags=launch.tuning,
            settings=launch.configuration,
        )

    @classmethod
    def on_disk(cls, target: Target) -> "Setup":
        """Return the parts that can change while the registry does not: the pin, the weights and the files.

        Nothing is asked of the network, so an engine or weights that are not on this machine stay unknown.
        """
        setup = cls()
        if target.installation:
            setup = replace(setup, pin=target.installation.pin)
        if weights := target.known_weights():
            files = _by_name(stamps_of(target, weights))
            setup = replace(setup, weights=_label_of(weights), contents=_contents_of(weights), files=files)
        return setup

    @classmethod
    def of_target(cls, target: Target) -> "Setup":
        """Return the set-up that a load of this target would have now."""
        setup = replace(cls.on_disk(target), settings=entry_fingerprint(target.entry))
        if weights := target.known_weights():
            return replace(setup, flags=target.engine.invocation(weights, target.installation, None).tuning)
        return setup

    def diff(self, later: "Setup") -> list[Change]:
        """Return what has changed in the later set-up.

        Another pin or other weights come with other files, and any change may alter the entry's fingerprint. So files
        and settings are listed only where nothing else explains them.
        """
        changes = []
        if _differ(self.pin, later.pin):
            changes.append(Change("pin", self.pin, later.pin))
        if self._has_other_weights_than(later):
            changes.append(Change("weights", self.weights, later.weights))
        if not changes:
            changes += self._changed_files(later)
        if _differ(self.box, later.box):
            changes.insert(0, Change("box", self.box, later.box))
        changes += self._changed_flags(later)
        if not changes and _differ(self.settings, later.settings):
            changes.append(Change("settings"))
        return changes

    def _has_other_weights_than(self, later: "Setup") -> bool:
        if self.contents and later.contents:
            return self.contents != later.contents
        return _differ(self.weights, later.weights)

    def _changed_files(self, later: "Setup") -> list[Change]:
        if not self.files or not later.files:
            return []
        new_files = set(later.files) - set(self.files)
        # A file that was deleted lives on in the server that has it open.
        return [Change("file", name=name) for name, stamp in sorted(new_files) if stamp != _MISSING]

    def _changed_flags(self, later: "Setup") -> list[Change]:
        if self.flags is None or later.flags is None:
            return []
        changes = []
        for flag in self.flags | later.flags:
            before = self.flags.get(flag)
            after = later.flags.get(flag)
            if before != after:
                changes.append(Change("flag", before, after, flag))
        return changes


def changes_on_disk(launch: Launch, target: Target) -> list[str]:
    """Return a clause for each pin, weights or file that has changed since this load, as by a pull or a rebuild."""
    changes = Setup.of_launch(launch).diff(Setup.on_disk(target))
    return _clauses(changes, launch, target)


def differences(launch: Launch, target: Target) -> list[str]:
    """Return a clause for each way in which a load of the target would now differ from this load."""
    now = Setup.of_target(target)
    changes = Setup.of_launch(launch).diff(now)
    clauses = _clauses(changes, launch, target)
    if now.weights is None and not clauses:
        clauses.append("its weights are not on this machine")
    if target.engine.api_key_env and not launch.endpoint.api_key_env:
        clauses.append(f"it has no API key, and would now get the one in {target.engine.api_key_env}")
    return clauses


def stamps_of(target: Target, weights: Bundle) -> dict[str, str]:
    """Return a stamp for each file that a load of the target reads, by the file's path."""
    paths = [*weights.paths, *target.engine.named_files()]
    if target.installation and not target.installation.sealed:  # the user's own build can be rebuilt in place
        paths += target.installation.files()
    return _stamps(weights, paths)


def changed_files(launch: Launch) -> list[Path]:
    """Return the files that this load read and that have since been changed or deleted."""
    now = _stamps(launch.weights, [Path(path) for path in launch.files])
    return [Path(path) for path, stamp in launch.files.items() if now[path] != stamp]


def _clauses(changes: list[Change], launch: Launch, target: Target) -> list[str]:
    """Return the changes in the user's words."""
    unnamed_files = [change for change in changes if change.part == "file"][_MOST_FILES_NAMED:]
    return [_clause(change, launch, target) for change in changes if change not in unnamed_files]


def _clause(change: Change, launch: Launch, target: Target) -> str:
    match change.part:
        case "box" | "pin":
            return f"the {change.part} is now {change.after}, not {change.before}"
        case "weights":
            return f"the weights are now {change.after}, not {change.before}"
        case "file":
            return f"{change.name} has changed since it was loaded"
        case "flag":
            before = change.before or f"no {change.name}"
            return f"it runs with {before}, and the entry has {change.after or 'none'}"
        case "settings":
            return f"it was started with {_other_settings(launch, target)}"


def _other_settings(launch: Launch, target: Target) -> str:
    """Name the changed keys that are no flag, as far as the launch has recorded them."""
    entry = target.entry
    before_and_after: dict[str, tuple[object, object]] = {
        "system_prompt": (launch.endpoint.system_prompt, entry.system_prompt),
        "api_key_env": (launch.endpoint.api_key_env, entry.api_key_env),
        "host": (launch.knobs.host, target.knobs.host),
        "port": (launch.knobs.port, target.knobs.port),
    }
    for name, value in entry.env.items():
        if not is_secret(name, value):
            before_and_after[f"env.{name}"] = (launch.env.get(name), value)
    keys = [key for key, (before, after) in before_and_after.items() if before != after]
    if keys:
        return f"another {format_list(keys)}"
    return "other settings"


def _differ(before: str | None, after: str | None) -> bool:
    return before is not None and after is not None and before != after


def _label_of(weights: Bundle) -> str:
    return " and ".join(part.label for part in weights.parts)


def _contents_of(weights: Bundle) -> str:
    contents = []
    for part in weights.parts:
        contents += [(file.name, file.size_bytes, file.sha256) for file in part.files]
    return fingerprint(contents)


def _by_name(stamps: dict[str, str]) -> list[tuple[str, str]]:
    """Drop the folders, so that a project that was moved has the same files."""
    return [(Path(path).name, stamp) for path, stamp in stamps.items()]


def _stamps(weights: Bundle, paths: list[Path]) -> dict[str, str]:
    hub_paths: set[Path] = set()
    for part in weights.parts:
        if part.repo:
            hub_paths.update(part.paths)
    return {str(path): _stamp(path, is_from_hub=path in hub_paths) for path in paths}


def _stamp(path: Path, *, is_from_hub: bool) -> str:
    """Return a text that tells a file from any other that takes its name, without reading 97 GB.

    A small file is hashed. A large one is known by its inode, size and times, so a copy of it counts as a change,
    and so does a chmod of one that is not from the hub.
    """
    try:
        stat = path.stat()
        if stat.st_size <= _LARGEST_HASHED_BYTES:
            return _sha256(path, (stat.st_ino, stat.st_size, stat.st_ctime_ns))
    except OSError:
        return _MISSING
    stamp = f"{stat.st_ino}:{stat.st_size}:{stat.st_mtime_ns}"
    # The time of change cannot be set back, but it also moves when a new commit on the hub links to the same file.
    if is_from_hub:
        return stamp
    return f"{stamp}:{stat.st_ctime_ns}"


@lru_cache(maxsize=1024)
def _sha256(path: Path, version: tuple[int, ...]) -> str:
    """Hash a file once for all the entries that share it, and again for each new `version` of it."""
    return hashlib.sha256(path.read_bytes()).hexdigest()
