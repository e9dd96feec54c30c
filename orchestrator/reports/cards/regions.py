"""A comment at the end of a region, with a hash of each line that we wrote. Any other line there is a person's.

What an author has quoted. A marker or a heading in there is an example, and not the thing itself.

The marked parts of a Markdown file that belong to us. Everything outside them is the author's.

Add entries to a card's changelog: under its own heading, in its own style, and without touching another byte.
"""

import hashlib
import html
import re
from collections import Counter
from collections.abc import Callable, Mapping

from markdown_it import MarkdownIt

from orchestrator.causes import Cause
from orchestrator.errors import BadInput
from orchestrator.reports.markdown import lines_of
from orchestrator.runs.folders import RUN_ID
from orchestrator.secrets import without_secrets

PLACEHOLDER = "No run yet."
_SEAL = re.compile(r"<!-- generated((?: [0-9a-f]{6})*) -->")
# The first release left no seal, so its lines are known by their shape.
_UNSEALED = re.compile(
    r"\| (?:Run \| Entry|Box \| Entry|Entry \| Dimension|Model \| Entry|From the model's own files) \|.*"
    r"|\| (?:Checkpoint|Size|Quantisation|Architecture|Parameters|Layers|Experts|Native context) \|[^|]*\|"
    r"|\|(?: --- \|)+|\| \[.*\| no run yet \|.*"
    rf"|\| {RUN_ID} \|.*\||\|.*\| {RUN_ID}(?:\+\d+)? \||- .*\(run {RUN_ID}(?:\+\d+)?\)"
)
_INDEX_ROW = "| ["  # it only repeats a card, which is where a person would edit


def _hash(line: str) -> str:
    """The same after a formatter has lined up a table, or an encoding has spelled out a character."""
    plain = re.sub(r"-+", "-", "".join(html.unescape(line).split()))
    return hashlib.sha256(plain.encode(errors="replace")).hexdigest()[:6]


def _words(text: str) -> set[str]:
    return set(re.findall(r"\w+", text.lower()))


def _unsealed_but_ours(lines: list[str], new: str) -> list[str]:
    """A line about a run that is written again is ours only if it says nothing that the new text does not."""
    new_words, new_runs = _words(new), set(re.findall(RUN_ID, new))
    shaped = [line for line in lines if _UNSEALED.fullmatch(line)]
    if not any(re.search(RUN_ID, line) or "no run yet" in line for line in shaped):
        return []
    written_again = [line for line in shaped if new_runs & set(re.findall(RUN_ID, line)) and line[:3] != _INDEX_ROW]
    edited = {line for line in written_again if not _words(line) <= new_words}
    return [line for line in shaped if line not in edited]


def resealed(old: str, new: str) -> tuple[str, str]:
    """The new text under its seal, and the lines of the old that a person wrote and that would be lost."""
    lines = [line for line in old.split("\n") if not _SEAL.fullmatch(line) and line != PLACEHOLDER]
    seals = [found[1] for line in old.split("\n") if (found := _SEAL.fullmatch(line))]
    ours = Counter("".join(seals).split() if seals else map(_hash, _unsealed_but_ours(lines, new)))
    to_seal = Counter(_hash(line) for line in new.split("\n") if line.strip())
    adopted = to_seal - ours  # lines that are new, or that a person wrote and that stay in place
    lost = []
    for line in lines:
        digest = _hash(line)
        if not line.strip():
            lost.append("")
        elif ours[digest]:
            ours[digest] -= 1
        elif adopted[digest]:
            adopted[digest] -= 1
            to_seal[digest] -= 1
        else:
            lost.append(line)
    comment = " ".join(["<!-- generated", *to_seal.elements(), "-->"])
    return f"{new}\n\n{comment}" if new else PLACEHOLDER, "\n".join(lost).strip("\n")


_BLOCKS = MarkdownIt("commonmark").disable("inline")
_QUOTING = ("fence", "code_block", "blockquote_open")
_WITHIN_A_PARAGRAPH = r"(?:(?!(?:\r\n|\r(?!\n)|\n)[ \t]*[\r\n]).)+?"
_SPAN = re.compile(rf"(?<![`\\])(`+)(?!`){_WITHIN_A_PARAGRAPH}(?<!`)\1(?!`)|<(pre|code)\b.*?</\2>", re.DOTALL)


def quoted_lines(text: str) -> set[int]:
    """The numbers, from 0, of the lines in code blocks and block quotes."""
    blocks = [token.map for token in _BLOCKS.parse(text) if token.map and token.type in _QUOTING]
    return {number for first, end in blocks for number in range(first, end)}


def ends_in_open_fence(text: str) -> bool:
    continued = f"{text}\n\nend"
    return len(lines_of(continued)) - 1 in quoted_lines(continued)


def without_quotes(text: str) -> str:
    """The text with blanks in place of all that is quoted, so that every position stays."""
    quoted = quoted_lines(text)
    lines = (_blank(line) if number in quoted else line for number, line in enumerate(lines_of(text)))
    return _SPAN.sub(lambda span: _blank(span[0]), "".join(lines))


def _blank(text: str) -> str:
    return re.sub(r"[^\r\n]", " ", text)


_MARKER = re.compile(r"<!-- (/?)orchestrator:(\w+) -->")
_SHORT_PIN = re.compile(
    r"((?:\barchive|\bgit|\+) )(?:[^\s/]+@(?=\S*/))?([^\s?]*)(?:\?\S*)?(?= (?:sha256:)?[0-9a-f]{7})"
)
_MOVED = "*Written by hand in an earlier version of the section above:*"


def marked(name: str, body: str) -> str:
    return f"<!-- orchestrator:{name} -->\n\n{body}\n\n<!-- /orchestrator:{name} -->"


def _pairs(text: str) -> dict[str, tuple[re.Match[str], re.Match[str]]]:
    """Each region's opening and closing marker."""
    if ends_in_open_fence(text):
        raise BadInput(Cause.BAD_CARD, "A code fence is never closed.", "Close it.")
    markers, pairs = _MARKER.finditer(without_quotes(text)), {}
    for opening in markers:
        name, closing = opening[2], next(markers, None)
        # Writing between markers that do not pair would overwrite the author's text.
        if opening[1] or closing is None or closing.groups() != ("/", name) or name in pairs:
            hint = f"It needs one <!-- orchestrator:{name} --> and then one <!-- /orchestrator:{name} -->."
            raise BadInput(Cause.BAD_CARD, f"The markers of the {name} region do not pair.", hint)
        pairs[name] = opening, closing
    return pairs


def card_text_without_secrets(text: str) -> str:
    """Return generated text without secrets. Its rows may come from an older card, whose pins kept their logins."""
    return without_secrets(_SHORT_PIN.sub(r"\1\2", text))


def bodies(text: str) -> dict[str, str]:
    between = {name: text[opening.end() : closing.start()] for name, (opening, closing) in _pairs(text).items()}
    return {name: re.sub(r"\r\n?", "\n", body).strip("\n") for name, body in between.items()}


def outside(text: str) -> str:
    for opening, closing in reversed(_pairs(text).values()):
        text = text[: opening.end()] + text[closing.start() :]
    return text


def rewritten(text: str, renderers: Mapping[str, Callable[[str], str]], newline: str) -> str:
    """Each renderer makes a region's new text from its old. A line that a person put there moves to just below it."""
    old_bodies = bodies(text)
    for name, (opening, closing) in reversed(_pairs(text).items()):
        if name not in renderers:
            continue
        old = old_bodies[name]
        body, theirs = resealed(old, card_text_without_secrets(renderers[name](old)))
        if body != old:
            new = f"\n\n{body}\n\n{closing[0]}" + (f"\n\n{_MOVED}\n\n{theirs}\n" if theirs else "")
            text = text[: opening.end()] + new.replace("\n", newline) + text[closing.end() :]
    return text


_HEADING = re.compile(r"\s*(?:#{1,6}\s*|\*\*)?(?:\d+\.\s*)?change ?log:?(?:\*\*)?:?[\s#]*$", re.IGNORECASE)
_BULLET = re.compile(r"(?P<lead>[ \t]{0,3}(?:[-*+•–]|\d+[.)])[ \t]+)(?P<open>\*\*|`)?")
_ENDS_THE_SECTION = re.compile(r"#|.*<!-- /?orchestrator:")
_OURS = re.compile(rf"(?:Run |\| ){RUN_ID}(?:\+\d+)?(?:\.| \|)")  # an entry, or a row that was moved out of its table
_DATED = re.compile(r"(?P<date>\d{4}-\d\d-\d\d)(?P<after>:?(?:\*\*|`)?[ \t]*[-–—:]*[ \t]+)")


def cited_runs(text: str) -> set[str]:
    """The run ids that stand anywhere outside our regions, so that an author may reword or move an entry."""
    return set(re.findall(rf"{RUN_ID}(?:\+\d+)?", outside(text)))


def without_our_secrets(text: str) -> str:
    """Return a card's text without the secrets in lines that we wrote outside the regions, which cite a run."""
    lines = lines_of(text)
    quoted = quoted_lines(text)
    for number, line in enumerate(lines):
        if number not in quoted and _OURS.search(line):
            lines[number] = card_text_without_secrets(line)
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
