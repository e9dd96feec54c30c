"""Edit a card's text without touching a byte that its author wrote.

We write in two places: in the regions between our markers, and in our own lines of the changelog. The card's log has a
hash of each line that we wrote in a region. Any other line there is a person's, and is never lost.
A marker or a heading that stands in code or in a quote is an example, and does not count.
"""

import hashlib
import html
import re
from collections.abc import Callable, Mapping
from functools import lru_cache
from pathlib import Path

from msgspec import Struct

from orchestrator.causes import Cause
from orchestrator.errors import BadInput
from orchestrator.files import TextFile, read_text_file
from orchestrator.reports.markdown import lines_of
from orchestrator.runs.folders import RUN_ID
from orchestrator.secrets import without_secrets
from orchestrator.units import MIB

_PLACEHOLDER = "No run yet."  # only under a heading that is outside its region, and so cannot go with it
_MAX_CARD_BYTES = 16 * MIB
_MARKER = re.compile(r"<!-- (/?)orchestrator:(\w+) -->")
_MOVED = "*Kept from an earlier version of the section above:*"
# Some stored cards end each region in a seal, which has the start of each of our lines' hashes.
_SEAL_HASH_LENGTH = 6
_SEAL = re.compile(r"<!-- generated((?: [0-9a-f]{6})*) -->")
_CONFLICT_MARK = re.compile(r"={7}|[<>|]{7} .*")  # git wrote it, and both sides of a conflict are merged anyway
_RULE = re.compile(r"\|(?: *-+ *\|)+")
# The oldest stored cards have neither a seal nor a log, so our lines there are known by their shape.
_SIGN_OF_A_LOG = re.compile(r"^(?:\*\*Status: |## (?:Identity|Results)$|\| Model \| Entry \| Machine )", re.MULTILINE)
_UNSEALED_LINE = re.compile(
    r"\| (?:Run \| Entry|Box \| Entry|Entry \| Dimension|Model \| Entry|From the model's own files) \|.*"
    r"|\| Size \| [\d.,]+ GB \||\| Parameters \| [\d.,]+ billion \|"
    r"|\|(?: --- \|)+|\| \[.*\| no run yet \|.*"
    rf"|\| {RUN_ID} \|.*\||\|.*\| {RUN_ID}(?:\+\d+)? \||- .*\(run {RUN_ID}(?:\+\d+)?\)"
)
_INDEX_ROW = "| ["  # it only repeats a card, which is where a person would edit
_CITES_A_RUN = re.compile(rf"(?:Run |\| ){RUN_ID}(?:\+\d+)?(?:\.| \|)")  # a changelog line, or a row that was moved
_PIN_WITH_LOGIN = re.compile(
    r"((?:\barchive|\bgit|\+) )(?:[^\s/]+@(?=\S*/))?([^\s?]*)(?:\?\S*)?(?= (?:sha256:)?[0-9a-f]{7})"
)

_QUOTING_BLOCKS = ("fence", "code_block", "blockquote_open")
_WITHIN_A_PARAGRAPH = r"(?:(?!(?:\r\n|\r(?!\n)|\n)[ \t]*[\r\n]).)+?"
_CODE_SPAN = re.compile(rf"(?<![`\\])(`+)(?!`){_WITHIN_A_PARAGRAPH}(?<!`)\1(?!`)|<(pre|code)\b.*?</\2>", re.DOTALL)

_CHANGELOG_HEADING = re.compile(r"\s*(?:#{1,6}\s*|\*\*)?(?:\d+\.\s*)?change ?log:?(?:\*\*)?:?[\s#]*$", re.IGNORECASE)
_UNDERLINE = re.compile(r"[-=]{3,}\s*")
_ENDS_THE_CHANGELOG = re.compile(r"#|.*<!-- /?orchestrator:")
_BULLET = re.compile(r"(?P<lead>[ \t]{0,3}(?:[-*+•–]|\d+[.)])[ \t]+)(?P<open>\*\*|`)?")
_DATE = re.compile(r"(?P<date>\d{4}-\d\d-\d\d)(?P<after>:?(?:\*\*|`)?[ \t]*[-–—:]*[ \t]+)")
_END_OF_OUR_LINE = re.compile(
    rf"Run (?P<run>{RUN_ID}(?:\+\d+)?)\.(?: Repeats: (?P<count>\d{{1,9}}), latest (?P<date>[\d-]{{10}})\.)?"
)
_CONTINUED_BULLET = re.compile(r"[ \t]+\S")


class Region(Struct, frozen=True):
    """A Region is a generated part of a card. `draw` is given its old text, and returns its new text."""

    draw: Callable[[str], str]
    heading: str | None = None  # it stands inside the region, so that an empty region shows nothing


def read_card(path: Path) -> TextFile:
    """Return a card, which is empty if its file does not exist yet."""
    if path.exists():
        return read_text_file(path, "card", _MAX_CARD_BYTES)
    return TextFile(path, "")


def marked(name: str, body: str) -> str:
    return f"<!-- orchestrator:{name} -->{_padded(body)}<!-- /orchestrator:{name} -->"


def bodies(text: str) -> dict[str, str]:
    """Return the text of each region by its name, with Unix line ends."""
    found = {}
    for name, (opening, closing) in _marker_pairs(text).items():
        body = text[opening.end() : closing.start()]
        found[name] = re.sub(r"\r\n?", "\n", body).strip("\n")
    return found


def regions_of(path: Path, text: str) -> dict[str, str]:
    """Return the same as `bodies`, but name the card in an error."""
    try:
        return bodies(text)
    except BadInput as error:
        raise BadInput(error.cause, f"{path}: {error.message}", error.hint) from None


def outside(text: str) -> str:
    """Return the text with its regions emptied."""
    for opening, closing in reversed(_marker_pairs(text).values()):
        text = text[: opening.end()] + text[closing.start() :]
    return text


def rewritten(text: str, regions: Mapping[str, Region], newline: str, written: set[str]) -> tuple[str, set[str]]:
    """Return the text with each region drawn afresh, and the hashes of the lines in it that are ours.

    `written` has the hashes of the lines that we wrote before. Any other line in a region that would be lost moves to
    just below it.
    """
    old_bodies = bodies(text)
    goes_by_shape = not written and not _SIGN_OF_A_LOG.search("\n".join(old_bodies.values()))
    hashes = set()
    for name, (opening, closing) in reversed(_marker_pairs(text).items()):
        if name not in regions:
            continue
        region = regions[name]
        old_body = old_bodies[name]
        above = text[: opening.start()].rpartition("<!-- /orchestrator:")[2]
        body = _drawn(region, old_body, above)
        our_lines = _our_lines(old_body, body, written, goes_by_shape)
        their_lines = [line for line in _lines_in(old_body) if line not in our_lines]
        # A line that was only carried over from a person's stays theirs.
        hashes |= _hashes_in(body) - {hash_of(line) for line in their_lines}
        hashes |= _hashes_in(body) & _hashes_in(_drawn(region, "", above))
        if body == old_body:
            continue
        replacement = _padded(body) + closing[0]
        if displaced := _displaced(old_body, our_lines, body):
            replacement += f"\n\n{_MOVED}\n\n{displaced}\n"
        text = text[: opening.end()] + replacement.replace("\n", newline) + text[closing.end() :]
    return text, hashes


def hash_of(text: str) -> str:
    """Return a hash that stays when a formatter lines up a table, or an encoding spells out a character."""
    plain = re.sub(r"-+", "-", "".join(html.unescape(text).split()))
    return hashlib.sha256(plain.encode(errors="replace")).hexdigest()[:12]


def card_text_without_secrets(text: str) -> str:
    """Return generated text without secrets. Its rows may come from a stored card whose pins kept their logins."""
    return without_secrets(_PIN_WITH_LOGIN.sub(r"\1\2", text))


def without_our_secrets(text: str) -> str:
    """Return a card's text without the secrets in lines that we wrote outside the regions, which cite a run."""
    lines = lines_of(text)
    quoted = _quoted_lines(text)
    for number, line in enumerate(lines):
        if number not in quoted and _CITES_A_RUN.search(line):
            lines[number] = card_text_without_secrets(line)
    return "".join(lines)


def cited_runs(text: str) -> set[str]:
    """Return the run ids that stand anywhere outside our regions, so that an author may reword or move a line."""
    return set(re.findall(rf"{RUN_ID}(?:\+\d+)?", outside(text)))


def add_to_changelog(text: str, dated_sentences: list[tuple[str, str]], newline: str) -> str:
    """Return the text with a changelog line for each date and sentence, which are given oldest first.

    The lines go under the author's own heading, and follow the author's bullets and order.
    """
    if not dated_sentences:
        return text
    text = _with_a_changelog(text, newline)
    lines = lines_of(text)
    section = _changelog_section(text)
    quoted = _quoted_lines(text)
    bullets = {}
    for number in section:
        if number not in quoted and (bullet := _BULLET.match(lines[number])):
            bullets[number] = bullet
    dates = [_DATE.match(bullet.string, bullet.end()) for bullet in bullets.values()]
    dated = [date for date in dates if date]

    before_date, after_date = _style_of(list(bullets.values()), dated)
    new_lines = [f"{before_date}{date}{after_date}{sentence}{newline}" for date, sentence in dated_sentences]
    is_oldest_first = bool(dated) and dated[0]["date"] < dated[-1]["date"]
    if is_oldest_first:
        position = max(bullets) + 1
        while position in section and _CONTINUED_BULLET.match(lines[position]):
            position += 1
    elif bullets:
        position = min(bullets)
        new_lines.reverse()
    else:
        position = section.start
        new_lines = [newline, *reversed(new_lines)]
        if position < len(lines) and lines[position].strip():
            new_lines.append(newline)
    return _ended("".join(lines[:position]), newline) + "".join(new_lines + lines[position:])


def with_repeats(text: str, repeats: Mapping[str, tuple[int, str]]) -> str:
    """Return the text with a count and a date at the end of the changelog's line about each of these runs.

    A count never goes down, since a card may have lost its log.
    """
    lines = lines_of(text)
    quoted = _quoted_lines(text)
    for number in _changelog_section(text):
        ending = _END_OF_OUR_LINE.search(lines[number])
        if number in quoted or not ending or ending["run"] not in repeats:
            continue
        count, date = max(repeats[ending["run"]], (int(ending["count"] or 0), ending["date"] or ""))
        new_ending = f"Run {ending['run']}. Repeats: {count}, latest {date}."
        lines[number] = lines[number][: ending.start()] + new_ending + lines[number][ending.end() :]
    return "".join(lines)


def ends_in_open_fence(text: str) -> bool:
    continued = f"{text}\n\nend"
    return len(lines_of(continued)) - 1 in _quoted_lines(continued)


def _marker_pairs(text: str) -> dict[str, tuple[re.Match[str], re.Match[str]]]:
    """Return each region's opening and closing marker.

    Markers that do not pair are refused, since writing between them would overwrite the author's text.
    """
    if ends_in_open_fence(text):
        raise BadInput(Cause.BAD_CARD, "A code fence is never closed.", "Close it.")
    markers = _MARKER.finditer(_with_quotes_blanked(text))
    pairs = {}
    for opening in markers:
        slash, name = opening.groups()
        closing = next(markers, None)
        if slash or closing is None or closing.groups() != ("/", name) or name in pairs:
            hint = f"It needs one <!-- orchestrator:{name} --> and then one <!-- /orchestrator:{name} -->."
            raise BadInput(Cause.BAD_CARD, f"The markers of the {name} region do not pair.", hint)
        pairs[name] = (opening, closing)
    return pairs


@lru_cache(maxsize=4)  # one card's text is asked about several times in a row
def _quoted_lines(text: str) -> frozenset[int]:
    """Return the numbers, from 0, of the lines in code blocks and block quotes."""
    from markdown_it import MarkdownIt

    numbers: set[int] = set()
    for token in MarkdownIt("commonmark").disable("inline").parse(text):
        if token.map and token.type in _QUOTING_BLOCKS:
            numbers.update(range(*token.map))
    return frozenset(numbers)


def _with_quotes_blanked(text: str) -> str:
    """Return the text with blanks in place of all that is quoted, so that every position stays."""
    lines = lines_of(text)
    for number in _quoted_lines(text):
        if number < len(lines):
            lines[number] = _blank(lines[number])
    return _CODE_SPAN.sub(lambda span: _blank(span[0]), "".join(lines))


def _blank(text: str) -> str:
    return re.sub(r"[^\r\n]", " ", text)


def _padded(body: str) -> str:
    return f"\n\n{body}\n\n" if body else "\n"


def _drawn(region: Region, old_body: str, above: str) -> str:
    """Return a region's new text. It has its own heading, unless the text above it has one for it."""
    body = card_text_without_secrets(region.draw(old_body))
    if region.heading is None:
        return body
    same_heading = rf"^#+ +{region.heading.split()[0]}"
    heading_just_above = r"^##+ .*\s*\Z"
    if re.search(f"{same_heading}|{heading_just_above}", above, re.MULTILINE | re.IGNORECASE):
        return body or _PLACEHOLDER
    return f"## {region.heading}\n\n{body}" if body else ""


def _lines_in(body: str) -> list[str]:
    """Return a region's lines, without those that say nothing: a seal, a placeholder or a conflict's mark."""
    lines = []
    for line in body.split("\n"):
        if line != _PLACEHOLDER and not _SEAL.fullmatch(line) and not _CONFLICT_MARK.fullmatch(line):
            lines.append(line)
    return lines


def _hashes_in(body: str) -> set[str]:
    return {hash_of(line) for line in _lines_in(body) if line.strip()}


def _our_lines(old_body: str, new_body: str, written: set[str], goes_by_shape: bool) -> set[str]:
    """Return the lines of a region's old text that we wrote."""
    lines = _lines_in(old_body)
    sealed = set("".join(_SEAL.findall(old_body)).split())
    if goes_by_shape and not sealed:  # a shape is too weak a sign to claim a line that stays
        return set(_our_unsealed_lines(lines, new_body)) - set(new_body.split("\n"))
    return {line for line in lines if hash_of(line) in written or hash_of(line)[:_SEAL_HASH_LENGTH] in sealed}


def _displaced(old_body: str, our_lines: set[str], new_body: str) -> str:
    """Return the lines of a region's old text that a person wrote, and that its new text lacks."""
    kept = _hashes_in(new_body)
    displaced = []
    is_displaced = False
    for line in _lines_in(old_body):
        if not (is_displaced and _RULE.fullmatch(line)):  # a table's rule goes with its headings
            is_displaced = line not in our_lines and hash_of(card_text_without_secrets(line)) not in kept
        if is_displaced:
            displaced.append(line)
    return re.sub(r"\n{3,}", "\n\n", "\n".join(displaced)).strip("\n")


def _our_unsealed_lines(lines: list[str], new_text: str) -> list[str]:
    """Return the lines of a region with no seal that we wrote.

    A line about a run that is written again is ours only if it has no word that the new text lacks.
    """
    shaped = [line for line in lines if _UNSEALED_LINE.fullmatch(line)]
    if not any(re.search(RUN_ID, line) or "no run yet" in line for line in shaped):
        return []
    new_words = _words_in(new_text)
    new_runs = set(re.findall(RUN_ID, new_text))
    our_lines = []
    for line in shaped:
        is_written_again = not new_runs.isdisjoint(re.findall(RUN_ID, line)) and not line.startswith(_INDEX_ROW)
        if not is_written_again or _words_in(line) <= new_words:
            our_lines.append(line)
    return our_lines


def _words_in(text: str) -> set[str]:
    return set(re.findall(r"\w+", text.lower()))


def _changelog_heading(text: str) -> int | None:
    """Return the number of the last line that heads a changelog."""
    quoted = _quoted_lines(text)
    heading = None
    for number, line in enumerate(lines_of(text)):
        if number not in quoted and _CHANGELOG_HEADING.match(line):
            heading = number
    return heading


def _with_a_changelog(text: str, newline: str) -> str:
    if _changelog_heading(text) is not None:
        return text
    if text:
        text = _ended(text, newline) + newline
    return f"{text}## Changelog{newline}"


def _changelog_section(text: str) -> range:
    """Return the numbers of the lines under the changelog's heading."""
    lines = lines_of(text)
    heading = _changelog_heading(text)
    start = len(lines) if heading is None else heading + 1
    if start < len(lines) and _UNDERLINE.fullmatch(lines[start]):
        start += 1
    quoted = _quoted_lines(text)
    for number in range(start, len(lines)):
        if number not in quoted and _ENDS_THE_CHANGELOG.match(lines[number]):
            return range(start, number)
    return range(start, len(lines))


def _style_of(bullets: list[re.Match[str]], dates: list[re.Match[str]]) -> tuple[str, str]:
    """Return what the author puts before a date, and what after it."""
    if dates:
        first = dates[0]
        return first.string[: first.start()], first["after"]
    if bullets:
        return bullets[0]["lead"], " — "
    return "- ", " — "


def _ended(text: str, newline: str) -> str:
    return text if text.endswith(("\n", "\r")) else text + newline
