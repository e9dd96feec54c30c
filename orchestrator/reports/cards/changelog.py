"""Decide which runs are news, and put each into one short line of a card's changelog.

A run is news if its set-up or its verdict differs from the entry's run before on that machine, or if it does something
that has not been done since. Any other run is a repeat, and is counted on the line of the run that it repeats.

    - 2026-12-02 — now -ub 1024; gate passed (22/22 right). Run 20261202T020000Z-smoke. Repeats: 6, latest 2026-12-08.
"""

from msgspec import Struct
from msgspec.structs import replace

from orchestrator.registry.schema import NOTHINK
from orchestrator.reports import markdown
from orchestrator.reports.cards import regions
from orchestrator.reports.cards.material import CardEntry, Contribution, Serving
from orchestrator.serving.setup import Change
from orchestrator.units import format_list

_MOST_WORDS = 21  # which leaves a line of 30 with its bullet, its date, its run and a count of repeats


class _Spell(Struct):
    """A Spell is a stretch of an entry's runs on one machine, with one set-up and one verdict."""

    serving: Serving | None
    verdict: str | None
    first_runs: dict[str, str] = {}  # the run that first did each kind of thing


class _News(Struct, frozen=True):
    """This holds what was new in what one entry did in one run."""

    entry: CardEntry
    steps: list[Contribution]
    changes: list[tuple[str, str]]  # each one's part, and the change in words


def brought_up_to_date(text: str, entries: list[CardEntry], newline: str) -> str:
    """Return a card with a line for each run that is news and that it does not cite, and with its repeats counted."""
    cited = regions.cited_runs(text)
    news, repeats = _sorted_out([entry for entry in entries if entry.is_finished])
    lines = []
    for run, items in news.items():
        if run not in cited:
            lines.append((items[0].entry.date, f"{markdown.escape(_sentence(items))}. Run {run}."))
    text = regions.add_to_changelog(text, lines, newline)

    counts = {}
    for first_run, dates in repeats.items():
        uncited = [date for run, date in dates.items() if run not in cited and run not in news]
        if uncited:
            counts[first_run] = (len(uncited), max(uncited))
    return regions.with_repeats(text, counts)


def _sorted_out(entries: list[CardEntry]) -> tuple[dict[str, list[_News]], dict[str, dict[str, str]]]:
    """Return the news of each run, and for each run that was repeated, the date of each run that repeated it."""
    news: dict[str, list[_News]] = {}
    repeats: dict[str, dict[str, str]] = {}
    spells: dict[tuple[str, str | None], _Spell] = {}
    for entry in entries:
        place = (entry.name, entry.serving.machine if entry.serving else None)
        verdict = _verdict_of(entry)
        spell = spells.get(place)
        changes = []
        if spell is None:
            if entry.serving and any(name == entry.name and machine for name, machine in spells):
                changes = [("machine", f"now on {entry.serving.machine}")]
        elif spell.serving and entry.serving and spell.serving.key != entry.serving.key:
            changes = _changes_between(spell.serving, entry.serving)
        if spell is None or changes or (verdict and spell.verdict and verdict != spell.verdict):
            spell = spells[place] = _Spell(entry.serving, verdict)
        spell.verdict = verdict or spell.verdict

        steps = _steps_of(entry)
        new_steps = [step for step in steps if step.kind not in spell.first_runs]
        if new_steps:
            spell.first_runs |= {step.kind: entry.run for step in new_steps}
            news.setdefault(entry.run, []).append(_News(entry, new_steps, changes))
        elif steps:  # its last step is what it was run for
            repeats.setdefault(spell.first_runs[steps[-1].kind], {})[entry.run] = entry.date
    return news, repeats


def _verdict_of(entry: CardEntry) -> str | None:
    if entry.failure:
        return entry.failure
    for step in entry.contributions:
        if step.gate:
            return step.gate.in_words
    return None


def _steps_of(entry: CardEntry) -> list[Contribution]:
    steps = [step for step in entry.contributions if step.kind]
    if entry.failure:
        steps.append(Contribution(event=f"server FAILED ({entry.failure})"))
    if entry.remark:
        steps.append(Contribution(event=entry.remark))
    return steps


def _changes_between(before: Serving, after: Serving) -> list[tuple[str, str]]:
    changes = []
    for change in before.setup.diff(after.setup):
        if change.part == "pin" and before.engine != after.engine:
            change = replace(change, before=before.engine, after=after.engine)
        changes.append(_change_in_words(change))
    return changes or [_change_in_words(Change("settings"))]


def _change_in_words(change: Change) -> tuple[str, str]:
    match change.part:
        case "box":
            return "machine", f"now on {change.after}"
        case "pin":
            return "engine", f"engine now {change.after}"
        case "weights":
            return "weights", f"weights now {change.after}"
        case "flag" if change.after:
            return "flags", f"now {change.after}"
        case "flag":
            return "flags", f"no more {change.before}"
        case "file":
            return "files", f"{change.name} changed"
        case _:
            return "settings", "settings changed"


def _sentence(items: list[_News]) -> str:
    """Return the fullest wording of a run's news that is short enough. What changed comes first, so it is never cut."""
    changes = dict.fromkeys(change for item in items for change in item.changes)
    in_full = ", ".join(words for _, words in changes)
    in_short = ""
    if changes:
        in_short = f"{format_list(list(dict.fromkeys(part for part, _ in changes)))} changed"

    words = []
    for changed, most_figures in ((in_full, None), (in_full, 1), (in_full, 0), (in_short, 1), (in_short, 0)):
        words = "; ".join(filter(None, [changed, _events_of(items, most_figures)])).split()
        if len(words) <= _MOST_WORDS:
            return " ".join(words)
    return " ".join(words[: _MOST_WORDS - 2]).rstrip(",;") + " and more"


def _events_of(items: list[_News], most_figures: int | None) -> str:
    by_name = {}
    for item in items:
        clauses = []
        for step in item.steps:
            clause = step.event or step.summary or step.kind
            if figures := step.figures[:most_figures]:
                clause += f" ({', '.join(figures)})"
            clauses.append(clause)
        name = "nothink" if item.entry.name.endswith(NOTHINK) else item.entry.name
        by_name[name] = ", ".join(clauses)

    events = set(by_name.values())
    if len(items) > 1 and len(events) == 1:
        return f"both entries: {events.pop()}"
    if len(items) == 1 and "nothink" not in by_name:
        return events.pop()
    return "; ".join(f"{name} {events}" for name, events in by_name.items())
