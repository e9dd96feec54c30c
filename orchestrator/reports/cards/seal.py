"""A comment at the end of a region, with a hash of each line that we wrote. Any other line there is a person's."""

import hashlib
import html
import re
from collections import Counter

from orchestrator.runs.folders import RUN_ID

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
