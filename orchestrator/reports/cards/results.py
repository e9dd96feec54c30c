"""The results of a card: one speed to quote, the speed at depth, a table of scores, and what the gate saw."""

import re

from msgspec import Struct

from orchestrator.reports import markdown
from orchestrator.reports.cards import status, tables
from orchestrator.reports.cards.material import NOTHING, CardEntry, Contribution, Depth, History, ResultRow
from orchestrator.reports.cards.verdict_log import verdict_in_words
from orchestrator.runs.folders import RUN_ID
from orchestrator.units import format_list, format_seconds

_HEADINGS = (
    *("Entry", "Task", "Set-up", "Result", "95% CI"),
    *("Truncated", "Decode", "Cold prefill", "Wall clock", "Source"),
)
_DEPTH_HEADINGS = ("Prompt, tokens", "Wait for the first token", "Prefill (reading)", "Decode (writing)")
_LEGEND = (
    "A gate tests the server, and any other task scores the model; the brackets name its documents. Cold prefill is "
    "the speed of reading a document for the first time. The source is the id of a run, which starts with its date."
)
_MOST_MISSES_NAMED = 8
_NOTABLE_DRIFT = 0.05


class _Series(Struct):
    """A Series is the runs of one task with one set-up and one verdict. It has one row, with the newest figures."""

    entry: CardEntry
    step: Contribution
    row: ResultRow
    runs: int
    scores: set[int]


def draw(history: History, old_text: str) -> str:
    """Return the text of the results section."""
    earlier = tables.earlier_tables(old_text)
    if not history.entries and _has_lost_its_log(old_text):
        return tables.without_heading(old_text)
    all_series = _series_in(history)
    new_series = [series for series in all_series if series.entry.run_id not in earlier]
    paragraphs = [*_speed(history), _table(new_series, history), *_notes(all_series), _findings(history)]
    return tables.with_earlier(paragraphs, earlier)


def _has_lost_its_log(old_text: str) -> bool:
    """Return True if a text has results that only a log could have given. It is then kept as it is."""
    return re.search(rf"^(?:\| Entry +\| Task |\*\*Speed: .*{RUN_ID})", old_text, re.MULTILINE) is not None


def _speed(history: History) -> list[str]:
    quoted = history.speed_to_quote()
    if quoted is None:
        return []
    entry, speed = quoted
    machine = f" on {entry.serving.machine}" if entry.serving else ""
    sentences = [f"That is {speed.method}, for {entry.name}{machine} (run {entry.run})."]
    if speed.drift is not None:
        sentences.append(_drift_in_words(speed.drift))
    if not history.has_passed(entry.name):
        sentences.append("This entry has not passed its gate, so its answers may be wrong.")
    text = markdown.escape(" ".join([*sentences, *speed.remarks]))
    if speed.report in history.reports:
        text += f" [The full report]({history.reports[speed.report]}) has every figure."
    paragraphs = [f"**Speed: {speed.decode_tps:,.1f} tokens a second (t/s).** {text}"]
    if len(speed.depths) > 1:  # one row would only be a second figure for the same thing
        paragraphs.append(markdown.table(_DEPTH_HEADINGS, map(_depth_row, speed.depths)))
    return paragraphs


def _drift_in_words(drift: float) -> str:
    direction = "faster" if drift > 0 else "slower"
    sentence = f"Measured again at the end, it was {abs(drift):.0%} {direction}"
    if abs(drift) >= _NOTABLE_DRIFT:
        return f"{sentence}, so this drift makes it a rough figure."
    return f"{sentence}, which is little drift."


def _depth_row(depth: Depth) -> str:
    wait = NOTHING
    if depth.first_token_ms is not None:
        wait = format_seconds(depth.first_token_ms / 1000)
        if depth.first_token_ms < 1000:
            wait = f"{depth.first_token_ms:.0f} ms"
    prefill = f"{depth.prefill_tps:,.0f} t/s" if depth.prefill_tps else NOTHING
    decode = f"{depth.decode_tps:,.1f} t/s" if depth.decode_tps else NOTHING
    return markdown.table_row((f"{depth.prompt_tokens:,}", wait, prefill, decode))


def _series_in(history: History) -> list[_Series]:
    """Return each series, with the one that was last added to at the end."""
    # Only a resumed run's last ending counts, since it may no longer have the failure that it had.
    last_endings = {(entry.name, entry.run_id): entry for entry in history.entries}
    by_key: dict[tuple[object, ...], _Series] = {}
    for entry in last_endings.values():
        steps = list(entry.contributions)
        if entry.failure:
            words = verdict_in_words(None, entry.failure)
            steps.append(Contribution(row=ResultRow("load", words), event=words))
        for step in steps:
            if step.row is None:
                continue
            key = (entry.name, entry.setup_key, step.kind, step.gate and step.gate.in_words)
            series = _Series(entry, step, step.row, 1, set())
            if before := by_key.pop(key, None):
                series = _Series(entry, step, step.row, before.runs + 1, before.scores)
            if step.row.correct is not None:
                series.scores.add(step.row.correct)
            by_key[key] = series
    return list(by_key.values())


def _table(all_series: list[_Series], history: History) -> str:
    """Return the table of results, without the columns in which no row has anything."""
    rows = []
    for series in all_series:
        row = series.row
        source = series.entry.run_id
        if series.runs > 1:
            source += f", last of {series.runs}"
        about = (series.entry.name, row.task, _setup_of(series.entry, all_series), _result_of(series, history))
        rows.append((*about, row.interval, row.truncated, row.decode, row.cold_prefill, row.wall_clock, source))
    if not rows:
        return ""
    columns = [column for column in range(len(_HEADINGS)) if any(row[column] != NOTHING for row in rows)]
    lines = [markdown.table_row(row[column] for column in columns) for row in rows]
    table = markdown.table([_HEADINGS[column] for column in columns], lines)
    return f"{table}\n\n{_LEGEND}"


def _result_of(series: _Series, history: History) -> str:
    result = series.row.result
    gate = series.step.gate
    standing = history.standing_of(series.entry.name)
    said_in_the_opening = standing.verdict.waived if standing else []
    if gate and gate.passed and gate.waived and gate.waived != said_in_the_opening:
        result += f", with {format_list(gate.waived)} waived"
    if len(series.scores) > 1:
        result += f" ({min(series.scores)} to {max(series.scores)} over its runs)"
    return result


def _setup_of(entry: CardEntry, all_series: list[_Series]) -> str:
    """Return a row's engine, and whatever else tells its set-up from those of the other rows."""
    own = entry.serving
    if own is None:
        return NOTHING
    everyones = [series.entry.serving for series in all_series if series.entry.serving]
    others = [series.entry.serving for series in all_series if series.entry.serving and series.entry.name == entry.name]
    parts = [own.engine]
    if any(other.machine != own.machine for other in everyones):
        parts.insert(0, own.machine)
    if own.setup.weights and any(other.setup.weights != own.setup.weights for other in others):
        parts.append(own.setup.weights)
    for flag, words in (own.setup.flags or {}).items():
        if any((other.setup.flags or {}).get(flag) != words for other in others):
            parts.append(words)
    return ", ".join(parts)


def _notes(all_series: list[_Series]) -> list[str]:
    """Return a paragraph on each entry's newest score in each suite, or on its gate if it has no other score."""
    newest = {(series.entry.name, series.row.task): series for series in all_series}
    scored = {series.entry.name for series in newest.values() if series.row.interval != NOTHING}
    paragraphs = []
    for (name, task), series in newest.items():
        row = series.row
        if series.step.gate and name in scored:
            continue
        sentences = list(row.notes)
        if row.misses:
            named = row.misses[:_MOST_MISSES_NAMED]
            if unnamed := len(row.misses) - len(named):
                named.append(f"{unnamed} more")
            sentences.insert(0, f"Misses: {format_list(named)}.")
        if sentences:
            paragraphs.append(f"**{markdown.escape(f'{name}, {task}')}.** {markdown.escape(' '.join(sentences))}")
    return paragraphs


def _findings(history: History) -> str:
    """Return those findings of the newest gates that the opening leaves out."""
    by_label: dict[str, dict[str, str]] = {}
    for standing in history.standings:
        for label, text in standing.verdict.findings.items():
            if label not in (status.PLACE, status.WAIVED, *status.UNDER_THE_VERDICT):
                by_label.setdefault(label, {})[standing.verdict.entry] = status.without_hashes(text)
    lines = []
    for label, by_name in by_label.items():
        if len(by_name) == len(history.standings) and len(set(by_name.values())) == 1:
            lines.append(f"{label}: {tables.for_twins(by_name)}")
        else:
            lines += [f"{label}, {name}: {text}" for name, text in by_name.items()]
    if not lines:
        return ""
    return "What the newest gate saw:\n\n" + "\n".join(f"- {markdown.escape(line)}" for line in lines)
