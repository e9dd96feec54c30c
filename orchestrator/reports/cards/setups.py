"""What each run ran on, in a card's words, and what had changed since the run before it."""

import re
from pathlib import PurePath

from msgspec import Struct

from orchestrator.reports import markdown
from orchestrator.reports.cards.material import NOTHING, History
from orchestrator.runs.folders import started_at
from orchestrator.serving.launch import Launch


def short_pin(pin: str) -> str:
    """An address or a path keeps its last two parts, and a hash its first 12 characters."""
    words = ("/".join(word.split("/")[-2:]) for word in pin.split())
    return re.sub(r"([0-9a-f]{12})[0-9a-f]{20,}", r"\1", " ".join(words))


def pin_of(launch: Launch | None) -> str:
    return short_pin(launch.pin) if launch else NOTHING


def flags_of(launch: Launch) -> str:
    return " ".join(launch.tuning.values())


class _Setup(Struct, frozen=True):
    """Each text is escaped, as it stands in the serving table. Two more are known only while the run is kept."""

    box: str
    pin: str
    weights: str
    flags: str
    files: dict[str, str] | None = None
    configuration: str | None = None

    def changes_since(self, before: "_Setup") -> str:
        pairs = {label: (getattr(before, label), getattr(self, label)) for label in ("box", "pin", "weights")}
        changes = [f"{label} {old} to {new}" for label, (old, new) in pairs.items() if old not in (new, NOTHING)]
        old_flags, new_flags = _by_flag(before.flags), _by_flag(self.flags)
        for flag in old_flags | new_flags:
            old, new = old_flags.get(flag), new_flags.get(flag)
            if old != new:
                changes.append(f"{old or f'no {flag}'} to {new or 'none'}")
        for name, stamp in (self.files or {}).items():
            if (before.files or {}).get(name, stamp) != stamp and before.pin == self.pin:
                changes.append(f"the file {name}")
        if not changes and before.configuration not in (None, self.configuration):
            changes.append("other settings")
        return ", ".join(changes) or "nothing"


def _by_flag(flags: str) -> dict[str, str]:
    return {words.partition(" ")[0]: words for words in re.split(r" (?=--?[a-zA-Z])", flags) if words}


def changes(history: History, serving_table: str) -> dict[tuple[str, str], str]:
    """By run and entry, escaped. The table stands in for runs that were deleted, or made on another box."""
    local = {run.id for run in history.runs}
    timeline = {}
    for row in markdown.rows_of(serving_table):
        box, pin, weights, flags = (row.get(heading, NOTHING) for heading in ("Box", "Engine", "Weights", "Flags"))
        if (run_id := row.get("Run", "").partition("+")[0]) not in local:
            timeline[run_id, row.get("Entry", "")] = _Setup(box, pin, weights, flags)
    for run, entry in history.entries():
        if launch := entry.launch:
            texts = launch.box.name, pin_of(launch), launch.identity.checkpoint, flags_of(launch)
            box, pin, weights, flags = map(markdown.escape, texts)
            files = {markdown.escape(PurePath(path).name): stamp for path, stamp in launch.files.items()}
            setup = _Setup(box, pin, weights, flags, files, launch.configuration)
            timeline[run.id, markdown.escape(entry.name)] = setup
    found, previous = {}, dict[str, _Setup]()
    for (run_id, name), setup in sorted(timeline.items(), key=lambda item: started_at(item[0][0])):
        if name in previous:
            found[run_id, name] = setup.changes_since(previous[name])
        previous[name] = setup
    return found
