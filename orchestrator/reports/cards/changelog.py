"""Add entries to a card's changelog: under its own heading, in its own style, and without touching another byte."""

import re

from orchestrator.reports.cards import regions
from orchestrator.reports.cards.quoting import quoted_lines
from orchestrator.reports.markdown import lines_of
from orchestrator.runs.folders import RUN_ID

_HEADING = re.compile(r"\s*(?:#{1,6}\s*|\*\*)?(?:\d+\.\s*)?change ?log:?(?:\*\*)?:?[\s#]*$", re.IGNORECASE)
_BULLET = re.compile(r"(?P<lead>[ \t]{0,3}(?:[-*+•–]|\d+[.)])[ \t]+)(?P<open>\*\*|`)?")
_ENDS_THE_SECTION = re.compile(r"#|.*<!-- /?orchestrator:")
_OURS = re.compile(rf"(?:Run |\| ){RUN_ID}(?:\+\d+)?(?:\.| \|)")  # an entry, or a row that was moved out of its table
_DATED = re.compile(r"(?P<date>\d{4}-\d\d-\d\d)(?P<after>:?(?:\*\*|`)?[ \t]*[-–—:]*[ \t]+)")


def cited_runs(text: str) -> set[str]:
    """The run ids that stand anywhere outside our regions, so that an author may reword or move an entry."""
    return set(re.findall(rf"{RUN_ID}(?:\+\d+)?", regions.outside(text)))


def without_our_secrets(text: str) -> str:
    """Return a card's text without the secrets in lines that we wrote outside the regions, which cite a run."""
    lines = lines_of(text)
    quoted = quoted_lines(text)
    for number, line in enumerate(lines):
        if number not in quoted and _OURS.search(line):
            lines[number] = regions.card_text_without_secrets(line)
    return "".join(lines)


def add_entries(text: str, entries: list[tuple[str, str]], newline: str) -> str:
    """The card's text with these entries added. Each is a date and a sentence, oldest first."""
    if not entries:
        return text
    lines, quoted = lines_of(text), quoted_lines(text)
    own = [n for n in range(len(lines)) if n not in quoted]
    heading = next((n for n in reversed(own) if _HEADING.match(lines[n])), None)
    if heading is None:
        if lines:
            lines[-1:] = [_ended(lines[-1], newline), newline]
        heading = len(lines)
        lines.append(f"## Changelog{newline}")

    start = heading + 1
    if lines[start:] and re.fullmatch(r"[-=]{3,}\s*", lines[start]):  # the heading's underline
        start += 1
    end = next((n for n in own if n >= start and _ENDS_THE_SECTION.match(lines[n])), len(lines))
    bullets = [(n, match) for n in own if start <= n < end and (match := _BULLET.match(lines[n]))]
    dates = [found for n, match in bullets if (found := _DATED.match(lines[n], match.end()))]
    before, after = "- ", " — "  # what stands on each side of a date
    if dates:
        before, after = dates[0].string[: dates[0].start()], dates[0]["after"]
    elif bullets:
        before = bullets[0][1]["lead"]
    new = [f"{before}{date}{after}{sentence}{newline}" for date, sentence in entries]

    if dates and dates[0]["date"] < dates[-1]["date"]:  # this author writes oldest first
        at = next((n for n in range(bullets[-1][0] + 1, end) if not re.match(r"[ \t]+\S", lines[n])), end)
    elif bullets:
        at, new = bullets[0][0], new[::-1]
    else:
        at, new = start, [newline, *new[::-1]]
        if lines[start:] and lines[start].strip():
            new.append(newline)
    return _ended("".join(lines[:at]), newline) + "".join(new + lines[at:])


def _ended(text: str, newline: str) -> str:
    return text if text.endswith(("\n", "\r")) else text + newline
