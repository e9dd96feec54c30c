"""Add entries to a card's changelog: under its own heading, in its own style, and without touching another byte."""

import re

_HEADING = re.compile(r"\s*(?:#{1,6}\s*|\*\*)?(?:\d+\.\s*)?change ?log:?(?:\*\*)?:?[\s#]*$", re.IGNORECASE)
_BULLET = re.compile(r"(?P<lead>[ \t]{0,3}(?:[-*+•–]|\d+[.)])[ \t]+)(?P<open>\*\*|`)?")
_DATED = re.compile(r"(?P<date>\d{4}-\d\d-\d\d)(?P<after>:?(?:\*\*|`)?[ \t]*[-–—:]*[ \t]+)")


def cited_runs(text: str) -> set[str]:
    """The run ids that stand anywhere outside our regions, so that an author may reword or move an entry."""
    authors = re.sub(r"<!-- orchestrator:(\w+) -->.*?<!-- /orchestrator:\1 -->", "", text, flags=re.DOTALL)
    return set(re.findall(r"\d{8}T\d{6}Z-[a-z]+(?:-\d+)?(?:\+\d+)?", authors))


def add_entries(text: str, entries: list[tuple[str, str]], newline: str) -> str:
    """The card's text with these entries added. Each is a date and a sentence, oldest first."""
    if not entries:
        return text
    lines = re.findall(r"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+", text)
    heading = _find_heading(lines)
    if heading is None:
        if text:
            text = _ended(text, newline) + newline
        return add_entries(f"{text}## Changelog{newline}", entries, newline)

    start = heading + 1
    if lines[start:] and re.fullmatch(r"[-=]{3,}\s*", lines[start]):  # the heading's underline
        start += 1
    end = next((n for n in range(start, len(lines)) if lines[n].startswith(("#", "<!-- orchestrator:"))), len(lines))
    bullets = [(n, match) for n in range(start, end) if (match := _BULLET.match(lines[n]))]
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


def _find_heading(lines: list[str]) -> int | None:
    """The number of the last changelog heading that is not inside a code block."""
    fences = [number for number, line in enumerate(lines) if line.lstrip().startswith("```")]
    in_code = {n for opened, closed in zip(fences[::2], fences[1::2], strict=False) for n in range(opened, closed)}
    return next((n for n in reversed(range(len(lines))) if n not in in_code and _HEADING.match(lines[n])), None)
