"""The opening of a card: what the model is, whether it works, and each entry's newest verdict.

The section is drawn from typed verdicts. It is read back only to import a verdict that no log holds, as on a card
that is older than the logs, or that was copied without its log.
"""

import html
import re
from contextlib import suppress

from msgspec import Struct
from msgspec.structs import replace

from orchestrator.causes import Cause
from orchestrator.registry.schema import NOTHINK
from orchestrator.reports import markdown
from orchestrator.reports.cards import tables
from orchestrator.reports.cards.material import History
from orchestrator.reports.cards.regions import card_text_without_secrets
from orchestrator.reports.cards.verdict_log import GateVerdict, Standing, Verdict, verdict_in_words
from orchestrator.runs.folders import RUN_ID, started_at

OUTDATED = "not gated since its set-up changed"
# The labels of a verdict's findings. The others are shown with the results.
PLACE = "Box and pin"
WAIVED = "Waived"
UNDER_THE_VERDICT = ("Failed", "Proven", "Not tested")

_OUTDATED_MARK = "outdated"
_UNKNOWN = "unknown"
# - NAME: gate passed, 2026-12-01 (run ID); **REMARK**, and its findings.
# Some stored cards end the line in <!-- TIME CONFIGURATION outdated -->.
_BLOCK = re.compile(
    rf"""
    ^-\ (?P<entry>\S+):\ (?P<words>.*),\ (?P<date>[\d-]{{10}})\ \(run\ (?P<run>{RUN_ID}(?:\+\d+)?)\)
    (?P<remark>.*?)
    (?:\ <!--\ (?P<time>\S+)\ (?P<configuration>\S*)(?P<mark>\ {_OUTDATED_MARK})?\ -->)?$
    (?P<findings>(?:\n\ \ -\ .*)*)
    """,
    re.MULTILINE | re.VERBOSE,
)
_WAIVER = re.compile(r"^Checks waived(?: for (?P<entry>\S+))?: (?P<checks>.*)\.$", re.MULTILINE)
_CHECK = re.compile(r"(?:^|; )(\w+)(?: \((.*?)\))?(?=; \w+(?: \(|; |$)|$)")  # NAME (DETAIL); NAME (DETAIL)
_HASH = re.compile(r",? sha256 [0-9a-f]+| \([0-9a-f]{8}\)")
_ASIDE = re.compile(r" \([^()]*\)")
_FINDING = re.compile(r"^  - ([^:\n]+): (.*)", re.MULTILINE)


class StatusLine(Struct, frozen=True):
    """A StatusLine is one entry's verdict as it was read from a card. Its verdict has no sequence yet."""

    verdict: Verdict
    is_marked_outdated: bool


def draw(name: str, history: History, old_text: str) -> str:
    """Return the text of the status section."""
    what_it_is = _what_it_is(name, history)
    if not history.standings:
        return "\n".join(filter(None, [what_it_is, _without_a_verdict(history)]))

    verdict_lines = []
    for standing in history.standings:
        verdict_lines += _lines_of(standing)
    if history.standing_of(name) is None:  # only its twin has one
        verdict_lines.append(f"- {markdown.escape(name)}, which may think before it answers, has no verdict yet")
    verdicts = "\n".join(verdict_lines)
    if not history.entries and "**Status: " in old_text and old_text.endswith(verdicts):
        return old_text  # it has lost its log, and says more than can be said again
    sentences = [what_it_is, _whether_it_works(history), *_waivers(history.standings)]
    return "\n".join(filter(None, sentences)) + f"\n\n{verdicts}"


def without_hashes(finding: str) -> str:
    """Return a finding without the hash of a template or a baseline. The log keeps those."""
    return _HASH.sub("", finding)


def _what_it_is(name: str, history: History) -> str:
    model = history.identity
    if model is None:
        return ""
    kind = "a mixture-of-experts model" if model.experts else "a model"
    if parameters := tables.parameters_of(model):
        kind += f" of {parameters} parameters"
    weights = " ".join(filter(None, [model.quant, "weights"]))
    return markdown.escape(f"{name} is {kind}, in {tables.size_of(model)} of {weights}.")


def _without_a_verdict(history: History) -> str:
    if not history.plans:
        return "**Status: not tested.** No gate, the test that it is served correctly, has ended yet."
    opening = "**Status: planned.** It has not been run"
    unsized = [plan for plan in history.plans if plan.prediction is None]
    if unsized:
        return f"{opening}, and is not sized yet: `orchestrator fit {unsized[0].name}` predicts its memory."
    prediction = tables.for_twins({plan.name: plan.prediction or "" for plan in history.plans})
    return f"{opening}; the prediction is that it {markdown.escape(prediction)}."


def _whether_it_works(history: History) -> str:
    """Return the sentence that says whether the model works, where, and how fast."""
    names_by_outcome: dict[str, list[str]] = {}
    for standing in history.standings:
        outcome = _outcome_of(standing, history)
        names_by_outcome.setdefault(outcome, []).append(standing.verdict.entry)
    clauses = []
    for outcome, names in names_by_outcome.items():
        is_the_whole_model = len(names_by_outcome) == 1 and (len(names) > 1 or not names[0].endswith(NOTHINK))
        clauses.append(f"{'It' if is_the_whole_model else names[0]} {outcome}")
    sentence = "; ".join(clauses)

    quoted = history.speed_to_quote()
    if quoted and history.has_passed(quoted[0].name):
        entry, speed = quoted
        subject = "it" if len(clauses) == 1 else entry.name
        sentence += f", and {subject} writes {speed.decode_tps:,.1f} tokens a second"
        its_standing = history.standing_of(entry.name)
        gated = history.entry_behind(its_standing) if its_standing else None
        if entry.serving and gated and gated.setup_key != entry.setup_key:
            sentence += f" with another set-up, on {entry.serving.machine}"
    return f"**Status: {_label_of(history.standings)}.** {markdown.escape(sentence)}."


def _label_of(standings: list[Standing]) -> str:
    passes = [standing.verdict.passed for standing in standings]
    if any(standing.is_outdated for standing in standings):
        return "to be tested again"
    if all(passes) and any(standing.verdict.waived for standing in standings):
        return "works, with exceptions"
    if all(passes):
        return "works"
    if any(passes):
        return "works in part"
    if any(standing.verdict.gate or standing.verdict.failure for standing in standings):
        return "fails"
    return "unknown"


def _outcome_of(standing: Standing, history: History) -> str:
    verdict = standing.verdict
    place = ""
    entry = history.entry_behind(standing)
    if entry and entry.serving:
        place = f" on {entry.serving.machine} with {entry.serving.engine}"
    elif PLACE in verdict.findings:
        place = f" on {verdict.findings[PLACE].replace(', ', ' with ', 1)}"

    if verdict.failure:
        return f"failed to load or to stay up{place}"
    if verdict.gate is None:
        return "has a last run whose records are damaged"
    return f"{'passed' if verdict.passed else 'failed'} the gate, a test of correct serving,{place}".rstrip(",")


def _waivers(standings: list[Standing]) -> list[str]:
    """Return a sentence that names each waived check and what it found. Twins that waive the same checks share it."""
    verdicts = [standing.verdict for standing in standings if standing.verdict.passed]
    if len(verdicts) == len(standings) and len({tuple(verdict.waived) for verdict in verdicts}) == 1:
        groups = {"": verdicts}
    else:
        groups = {f" for {verdict.entry}": [verdict] for verdict in verdicts}

    sentences = []
    for whose, group in groups.items():
        details = [dict(_CHECK.findall(verdict.findings.get(WAIVED, ""))) for verdict in group]
        checks = []
        for check in group[-1].waived:
            detail = details[-1].get(check)
            if detail and detail != details[0].get(check):
                detail = f"for example with thinking off, {detail}"
            checks.append(f"{check} ({_ASIDE.sub('', detail)})" if detail else check)
        if checks:
            sentences.append(markdown.escape(f"Checks waived{whose}: {'; '.join(checks)}."))
    return sentences


def _lines_of(standing: Standing) -> list[str]:
    """Return an entry's verdict and what it rests on. The opening has already said what was waived."""
    verdict = standing.verdict
    words = verdict.in_words
    if verdict.gate and verdict.passed:
        words = verdict_in_words(replace(verdict.gate, waived=[]), None)
    line = f"- {markdown.escape(verdict.entry)}: {markdown.escape(words)}, {verdict.date} (run {verdict.run})"
    if standing.is_outdated:
        line += f"; **{OUTDATED}**"
    lines = [line]
    for label in UNDER_THE_VERDICT:
        if label in verdict.findings:
            lines.append(f"  - {label}: {markdown.escape(without_hashes(verdict.findings[label]))}")
    return lines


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
        if not block["time"] and not verdict.passed:  # so that a pass in the same second does not outrank it
            verdict = replace(verdict, time=max(f"{started_at(verdict.run)}.999", block["date"]))
        verdict = _with_its_waivers(verdict, text)
        lines.append(StatusLine(verdict, is_marked_outdated=bool(block["mark"]) or OUTDATED in block["remark"]))
    return lines


def _with_its_waivers(verdict: Verdict, text: str) -> Verdict:
    for waiver in _WAIVER.finditer(text):
        if verdict.gate and verdict.passed and _unescape(waiver["entry"] or verdict.entry) == verdict.entry:
            checks = _unescape(card_text_without_secrets(waiver["checks"]))
            gate = replace(verdict.gate, waived=[name for name, _ in _CHECK.findall(checks)])
            return replace(verdict, gate=gate, findings=verdict.findings | {WAIVED: checks})
    return verdict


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
