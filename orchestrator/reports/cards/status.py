"""The status section of a card: each entry's newest verdict, and what it rests on.

The section is drawn from typed verdicts. It is read back only to import a verdict that no log holds, as on a card
that is older than the logs, or that was copied without its log.
"""

import html
import re
from contextlib import suppress

from msgspec import Struct

from orchestrator.causes import Cause
from orchestrator.reports import markdown
from orchestrator.reports.cards.regions import card_text_without_secrets
from orchestrator.reports.cards.verdict_log import GateVerdict, Standing, Verdict
from orchestrator.runs.folders import RUN_ID, started_at

OUTDATED = "not gated since its set-up changed"

_OUTDATED_MARK = "outdated"
_UNKNOWN = "unknown"
# - NAME: gate passed, 2026-12-01 (run ID); **REMARK** <!-- TIME CONFIGURATION outdated -->, and its findings.
_BLOCK = re.compile(
    rf"""
    ^-\ (?P<entry>\S+):\ (?P<words>.*),\ (?P<date>[\d-]{{10}})\ \(run\ (?P<run>{RUN_ID}(?:\+\d+)?)\)
    (?P<remark>.*?)
    (?:\ <!--\ (?P<time>\S+)\ (?P<configuration>\S*)(?P<mark>\ {_OUTDATED_MARK})?\ -->)?$
    (?P<findings>(?:\n\ \ -\ .*)*)
    """,
    re.MULTILINE | re.VERBOSE,
)
_FINDING = re.compile(r"^  - ([^:\n]+): (.*)", re.MULTILINE)


class StatusLine(Struct, frozen=True):
    """A StatusLine is one entry's verdict as it was read from a card. Its verdict has no sequence yet."""

    verdict: Verdict
    is_marked_outdated: bool


def draw(standings: list[Standing]) -> str:
    """Return the text of the status section."""
    lines = []
    for standing in standings:
        lines.append(_headline(standing))
        for label, text in standing.verdict.findings.items():
            lines.append(f"  - {markdown.escape(label)}: {markdown.escape(text)}")
    return "\n".join(lines)


def _headline(standing: Standing) -> str:
    verdict = standing.verdict
    line = f"- {markdown.escape(verdict.entry)}: {markdown.escape(verdict.in_words)}"
    line += f", {verdict.date} (run {verdict.run})"
    hidden = [verdict.time, verdict.configuration or _UNKNOWN]
    if standing.is_outdated:
        line += f"; **{OUTDATED}**"
        hidden.append(_OUTDATED_MARK)  # for a box that lacks the run, and so cannot see that a file has changed
    return f"{line} <!-- {' '.join(hidden)} -->"


def lines_in(text: str) -> list[StatusLine]:
    """Return the verdicts that stand in a text with Unix line ends."""
    lines = []
    for block in _BLOCK.finditer(text):
        words = _unescape(block["words"])
        verdict = Verdict(
            entry=_unescape(block["entry"]),
            run=block["run"],
            time=block["time"] or max(started_at(block["run"]), block["date"]),
            configuration=None if block["configuration"] in ("", _UNKNOWN) else block["configuration"],
            gate=_gate_in(words),
            failure=_failure_in(words),
            findings=_findings_in(block["findings"]),
        )
        lines.append(StatusLine(verdict, is_marked_outdated=bool(block["mark"]) or OUTDATED in block["remark"]))
    return lines


def _gate_in(words: str) -> GateVerdict | None:
    """Read a gate's verdict in the words that stored cards have. These patterns stay when the wording changes."""
    if failed := re.match(r"gate FAILED \(([^)]*)\)", words):
        return GateVerdict(passed=False, blockers=failed[1].split(", "))
    if waiver := re.match(r"gate passed with (.*) waived", words):
        return GateVerdict(passed=True, waived=re.split(", | and ", waiver[1]))
    if words.startswith("gate passed"):
        return GateVerdict(passed=True)
    return None


def _failure_in(words: str) -> Cause | None:
    """Return the cause of a server's failure. One that is not known is taken for a death, and stays a failure."""
    if not re.search(r"(?<!gate )FAILED", words):
        return None
    if named := re.search(r"(?<!gate )FAILED \((\w+)\)", words):
        with suppress(ValueError):
            return Cause(named[1])
    return Cause.ENGINE_DIED


def _findings_in(text: str) -> dict[str, str]:
    findings = _FINDING.findall(card_text_without_secrets(text))
    return {_unescape(label): _unescape(finding) for label, finding in findings}


def _unescape(text: str) -> str:
    return html.unescape(re.sub(r"\\(.)", r"\1", text))
