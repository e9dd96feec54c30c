"""Compare two sides, A and B: their speeds, their scores, their other figures, and the checks whose status changed.

A ratio of speeds is given only when it is fair, and otherwise the reason is given. Every decision here goes by typed
values, never by text that is meant for display.
"""

from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from orchestrator.causes import Cause
from orchestrator.errors import BadInput
from orchestrator.measure.bench_rows import LIVE, OBSERVED, SPECULATIVE_MODES, VERIFIED, BenchRow
from orchestrator.measure.configuration import Differences, differences
from orchestrator.measure.gate.result import Check, GateResult, Status
from orchestrator.measure.handover import GateSummary, parity_basis, parity_problem, rests_on_fidelity
from orchestrator.measure.scores import SuiteScore, describe_difference, failed_by_score_alone
from orchestrator.measure.statistics import NOISE_BAND, PairedDifference, Ratio, not_comparable, ratio
from orchestrator.measure.suites.suite import EvalResult
from orchestrator.reports.cards.tables import short_pin
from orchestrator.serving.launch import Launch
from orchestrator.units import counted, format_figure, format_mib, format_seconds

_GATE_BAND = 0.2  # a gate's speeds are rough, since its replies are short and it reads each document once
_PROMPT_TOKEN_SLACK = 0.01
_DOCUMENT_SLACK = 0.05
_FIRST_TOKEN_JITTER_MS = 20
_LONGEST_HEADING = 26


class Side(Struct, frozen=True, kw_only=True):
    """A Side is one of the two things that are compared: all that is stored about one load."""

    name: str
    source: str = ""  # the run's id, or the file's name
    configuration: dict[str, str] = {}
    rows: list[BenchRow] = []
    gate: GateResult | None = None
    evaluation: EvalResult | None = None
    scores: dict[str, SuiteScore] = {}  # of the gate's "suite" and of "eval"
    launch: Launch | None = None

    @classmethod
    def of_rows(cls, rows: list[BenchRow], source: str = "") -> "Side":
        """Return a side of which only its bench rows are known."""
        return cls(name=rows[0].model_id, source=source, configuration=rows[0].configuration, rows=rows)

    @property
    def gate_summary(self) -> GateSummary | None:
        """Return the gate that the bench rows cite or, if there are no rows, the stored gate."""
        if self.rows:
            return self.rows[0].gate
        if self.gate:
            return GateSummary.of(self.gate)
        return None

    @property
    def passed_gate(self) -> bool:
        return self.gate_summary is not None and self.gate_summary.passed

    @property
    def failed_gate(self) -> bool:
        return self.gate_summary is not None and not self.gate_summary.passed

    @property
    def failed_only_its_suite(self) -> bool:
        return self.gate is not None and failed_by_score_alone(self.gate)

    @property
    def memory_mib(self) -> float | None:
        if self.launch is None:
            return None
        return self.launch.memory_mib

    @property
    def kl(self) -> float | None:
        gate = self.gate_summary
        if gate is None or gate.fidelity is None:
            return None
        return gate.fidelity.mean_kl


class ChangedCheck(Struct, frozen=True, kw_only=True):
    """A ChangedCheck is a check of the gate that has another status on B than on A."""

    name: str
    a: Status
    b: Status
    detail: str  # what B's check said
    is_regression: bool


class ScorePair(Struct, frozen=True, kw_only=True):
    """This holds both sides' scores from the gate's `suite` check or from `eval`, and B's difference from A."""

    source: str
    a: SuiteScore
    b: SuiteScore
    difference: PairedDifference

    def __str__(self) -> str:
        change = f"from {self.a.correct}/{self.a.items} to {self.b.correct}/{self.b.items}"
        return f"{self.source} went {change}: {describe_difference(self.difference)}"

    @property
    def is_worse(self) -> bool:
        return self.difference.judgement == "worse"

    @property
    def losses(self) -> list[str]:
        """Return a line for each way in which B did worse than A on these cases."""
        losses = []
        if self.is_worse:
            losses.append(f"{self.source}: the score is {self.difference}")
        if self.b.errors > self.a.errors:
            losses.append(f"{self.source}: {self.b.errors - self.a.errors} more failed requests")
        return losses

    @property
    def warnings(self) -> list[str]:
        """Return a line for each kind of case that could not be paired."""
        failed: set[str] = set()
        for score in (self.a, self.b):
            failed.update(case_id for case_id, outcome in score.cases.items() if outcome.met is None)
        unlike = len(self.a.cases | self.b.cases) - self.difference.cases - len(failed)
        warnings = []
        if failed:
            warnings.append(f"{self.source}: left out {counted(len(failed), 'case')} whose request failed")
        if unlike and self.source == "suite":
            warnings.append("suite: the gates did not ask the same suite files in full; `eval` pairs case by case")
        elif unlike:
            warnings.append(f"eval: left out {counted(unlike, 'case')} that the sides do not share")
        return warnings


class SideSpeeds(Struct, frozen=True, kw_only=True):
    """This holds one side's speeds in one cell. `first_token` is in milliseconds, and the rest in tokens a second."""

    decode: float | None
    prefill: float | None
    first_token: float | None
    aggregate: float | None = None


class SpeedPair(Struct, frozen=True, kw_only=True):
    """This holds one cell's speeds on both sides, with either their ratios or the reason why no ratio is fair.

    A ratio above 1 means that B is faster.
    """

    prompt_shape: str
    refusal: str | None = None
    a: SideSpeeds | None = None
    b: SideSpeeds | None = None
    decode: Ratio | None = None
    prefill: Ratio | None = None
    first_token: Ratio | None = None
    aggregate: Ratio | None = None
    speculation: str | None = None
    more_errors: int = 0  # requests that failed on B, beyond those that failed on A

    @property
    def losses(self) -> list[str]:
        """Return a line for each way in which B did worse than A in this cell."""
        ratios = {"decode": self.decode, "prefill": self.prefill}
        if self._first_token_delay_ms >= _FIRST_TOKEN_JITTER_MS:
            ratios["first token"] = self.first_token
        ratios["aggregate"] = self.aggregate

        losses = []
        for name, speed_ratio in ratios.items():
            if speed_ratio and speed_ratio.is_a_loss:
                losses.append(f"{self.prompt_shape}: {name} at {speed_ratio}")
        if self.more_errors:
            losses.append(f"{self.prompt_shape}: {self.more_errors} more failed requests")
        return losses

    @property
    def _first_token_delay_ms(self) -> float:
        if self.a is None or self.b is None:
            return 0
        return (self.b.first_token or 0) - (self.a.first_token or 0)

    def refused(self, reason: str) -> "SpeedPair":
        """Return the pair with the reason why it gets no ratios."""
        return replace(self, refusal=not_comparable(reason))

    def with_ratios(self, band: float) -> "SpeedPair":
        """Return the pair with its ratios, which are level within ±`band`."""
        if self.a is None or self.b is None:
            return self.refused("nothing was timed")
        return replace(
            self,
            decode=ratio(self.b.decode, self.a.decode, band),
            prefill=ratio(self.b.prefill, self.a.prefill, band),
            first_token=ratio(self.a.first_token, self.b.first_token, band),
            aggregate=ratio(self.b.aggregate, self.a.aggregate, band),
        )


class Comparison(Struct, frozen=True, kw_only=True):
    """A Comparison is all that `compare` finds between two sides."""

    comparable: bool
    a: str
    b: str
    headings: tuple[str, str]  # short names that tell the two apart
    band: float
    pairs: list[SpeedPair]
    scores: list[ScorePair]
    figures: Differences
    memory_mib: tuple[float | None, float | None]
    kl: tuple[float | None, float | None]
    turned: list[ChangedCheck]
    regressions: list[str]
    is_a_repair: bool  # A failed its gate, and B passed
    differences: Differences
    warnings: list[str]
    parity: Literal["fidelity", "items"] | None = None  # what parity rests on, if the two have it
    parity_basis: str | None = None  # the same, in words
    others: list["Comparison"] = []  # the comparisons of the runs' other entries

    def exit_code(self, *, check: bool) -> int:
        """Return 1 if any two sides are not comparable or B scores worse beyond chance, and otherwise 0.

        With `check`, a regression also gives 1, and a repair gives 0 although it has no parity.
        """
        if any(other.exit_code(check=check) for other in self.others):
            return 1
        if any(score.is_worse for score in self.scores):
            return 1
        if check and self.regressions:
            return 1
        if self.comparable or (check and self.is_a_repair):
            return 0
        return 1


def compare(a: Side, b: Side, band: float = NOISE_BAND) -> Comparison:
    """Compare two sides by their benchmarks or, if either has none, by the speeds in their gates, and by their scores.

    Ratios are level within ±`band`. The band widens to the benchmarks' drift, or to what a gate's speeds can show.
    """
    differing = differences(a.configuration, b.configuration)
    warnings = []
    if len(differing) > 1:
        warnings.append(f"{len(differing)} things differ, so no ratio can be put down to one of them")
    warnings += _gate_warnings("A", a.gate_summary)
    warnings += _gate_warnings("B", b.gate_summary)

    scores = _score_pairs(a, b)
    for score in scores:
        warnings += score.warnings

    if a.rows and b.rows:
        widest_drift = max(abs(row.drift or 0) for row in a.rows + b.rows)
        band = max(band, widest_drift)
        pairs, cell_warnings = _compare_cells(a.rows, b.rows, band)
        warnings += cell_warnings
    elif _rests_on_scores(a, b, scores):
        pairs = [_suite_pair(a, b)]
    else:
        band = max(band, _GATE_BAND)
        pairs = [_gate_pair(a, b, band)]

    changed_checks = _changed_checks(a.gate, b.gate)
    comparison = Comparison(
        comparable=all(pair.refusal is None for pair in pairs),
        a=a.name,
        b=b.name,
        headings=_headings(a, b, differing),
        band=band,
        pairs=pairs,
        scores=scores,
        figures=_figures_side_by_side(a, b),
        memory_mib=(a.memory_mib, b.memory_mib),
        kl=(a.kl, b.kl),
        turned=changed_checks,
        regressions=_regressions(a, b, changed_checks, [*scores, *pairs]),
        is_a_repair=a.failed_gate and b.passed_gate,
        differences=differing,
        warnings=warnings,
    )
    return _with_parity(comparison, a.gate_summary, b.gate_summary)


def _score_pairs(a: Side, b: Side) -> list[ScorePair]:
    pairs = []
    for source, a_score in a.scores.items():
        if b_score := b.scores.get(source):
            pairs.append(ScorePair(source=source, a=a_score, b=b_score, difference=b_score.against(a_score)))
    return pairs


def _rests_on_scores(a: Side, b: Side, scores: list[ScorePair]) -> bool:
    """Return True if the sides' scores are all that there is to compare, so that their speeds need no parity.

    That is so if a side only had `eval`, or if the user's own cases alone ended both gates.
    """
    if not any(score.difference.cases for score in scores):
        return False
    if a.failed_gate or b.failed_gate:
        return a.failed_only_its_suite and b.failed_only_its_suite
    return a.gate is None or b.gate is None


def _compare_cells(a_rows: list[BenchRow], b_rows: list[BenchRow], band: float) -> tuple[list[SpeedPair], list[str]]:
    """Return a pair for each cell that either side measured, and the warnings about the cells that got ratios."""
    a_by_shape = _rows_by_shape(a_rows)
    b_by_shape = _rows_by_shape(b_rows)
    pairs = []
    warnings = []
    for shape in a_by_shape | b_by_shape:
        pair = _cell_pair(shape, a_by_shape.get(shape), b_by_shape.get(shape), band)
        pairs.append(pair)
        if pair.refusal is None:
            warnings += _cell_warnings(a_by_shape[shape], b_by_shape[shape])
    return pairs, warnings


def _rows_by_shape(rows: list[BenchRow]) -> dict[str, BenchRow]:
    by_shape: dict[str, BenchRow] = {}
    for row in rows:
        shape = row.prompt_shape
        if shape in by_shape and by_shape[shape] != row:
            message = f"One side has two different rows for {shape}."
            raise BadInput(Cause.BAD_RECORD, message, "Give each side the rows of one benchmark.")
        by_shape[shape] = row
    return by_shape


def _cell_pair(shape: str, a: BenchRow | None, b: BenchRow | None, band: float) -> SpeedPair:
    pair = SpeedPair(prompt_shape=shape, a=_row_speeds(a), b=_row_speeds(b))
    if a is None:
        return pair.refused("prompt shape missing from A")
    if b is None:
        return pair.refused("prompt shape missing from B")
    if reason := _reason_not_to_compare_rows(a, b):
        return pair.refused(reason)
    modes = []
    for letter, row in (("A", a), ("B", b)):
        if row.speculative != "off":
            modes.append(f"{letter} {row.speculative}, acceptance {row.accepted_token_ratio}")
    pair = replace(pair, speculation="; ".join(modes) or None, more_errors=max(b.errors - a.errors, 0))
    return pair.with_ratios(band)


def _is_live(row: BenchRow) -> bool:
    return row.measurement == LIVE and row.speed_provenance == OBSERVED


def _row_speeds(row: BenchRow | None) -> SideSpeeds | None:
    if row is None or not _is_live(row):
        return None
    return SideSpeeds(
        decode=row.output_toks_per_s,
        prefill=row.prefill_toks_per_s,
        first_token=row.ttft_ms,
        aggregate=row.aggregate_toks_per_s,
    )


def _reason_not_to_compare_rows(a: BenchRow, b: BenchRow) -> str | None:
    if not (_is_live(a) and _is_live(b)):
        return "not a live measurement"
    if a.speculative not in SPECULATIVE_MODES or b.speculative not in SPECULATIVE_MODES:
        return "missing speculative label"
    # A row's parity label could have been typed in, so the gate results behind it must agree too.
    if problem := parity_problem(a.gate, b.gate):
        return f"quality parity not verified: {problem}"
    if a.quality_parity != VERIFIED or b.quality_parity != VERIFIED:
        return "quality parity not verified: a row is marked so"
    if not (a.ttft_ms and b.ttft_ms):
        return "no request succeeded"
    return None


def _cell_warnings(a: BenchRow, b: BenchRow) -> list[str]:
    shape = a.prompt_shape
    warnings = []
    if _counts_differ(a.prompt_tokens, b.prompt_tokens, _PROMPT_TOKEN_SLACK):
        warnings.append(f"{shape}: prompt token counts differ, {a.prompt_tokens:,} against {b.prompt_tokens:,}")
    if a.errors or b.errors:
        warnings.append(f"{shape}: {a.errors + b.errors} failed requests are left out")
    return warnings


def _counts_differ(a_tokens: int | None, b_tokens: int | None, slack: float) -> bool:
    """Return True if both counts are known, and differ by more than this share."""
    if not a_tokens or not b_tokens:
        return False
    return abs(a_tokens / b_tokens - 1) > slack


def _suite_pair(a: Side, b: Side) -> SpeedPair:
    """Return the pair of the speeds that the two sides showed in their gates, or in `eval` if they have no gate."""
    shape = "gate" if a.gate or b.gate else "eval"
    return SpeedPair(prompt_shape=shape, a=_suite_speeds(a), b=_suite_speeds(b))


def _gate_pair(a: Side, b: Side, band: float) -> SpeedPair:
    """Return the speeds of the two sides' gates, with their ratios if those are fair."""
    pair = _suite_pair(a, b)
    if problem := parity_problem(a.gate_summary, b.gate_summary):
        return pair.refused(f"quality parity not verified: {problem}")
    if a.gate is None or b.gate is None:
        return pair.refused("one side has only a benchmark, and the other none")
    if _counts_differ(_document_tokens(a.gate), _document_tokens(b.gate), _DOCUMENT_SLACK):
        return pair.refused("the gates read documents of different lengths")
    return pair.with_ratios(band)


def _suite_speeds(side: Side) -> SideSpeeds | None:
    speeds = side.gate or side.evaluation
    if speeds is None or speeds.cold_ttft_ms is None:
        return None
    return SideSpeeds(decode=speeds.decode_tps, prefill=speeds.cold_prefill_tps, first_token=speeds.cold_ttft_ms)


def _document_tokens(gate: GateResult) -> int:
    return sum(document.prompt_tokens or 0 for document in gate.documents)


def _changed_checks(a: GateResult | None, b: GateResult | None) -> list[ChangedCheck]:
    """Return the checks that both gates reached, and whose status differs."""
    if a is None or b is None:
        return []
    b_checks = _reached_checks(b)
    changed = []
    for name, before in _reached_checks(a).items():
        after = b_checks.get(name)
        if after is None or after.status == before.status:
            continue
        changed.append(
            ChangedCheck(
                name=name,
                a=before.status,
                b=after.status,
                detail=after.detail.partition("\n")[0],
                is_regression=_has_regressed(before, after),
            )
        )
    return changed


def _reached_checks(gate: GateResult) -> dict[str, Check]:
    """Return a gate's checks by name, without those that it may have skipped only because it never came to them.

    A gate that read a document has come to every check. One that read none cannot judge `all_answered`, and if it
    stopped early, any of its skipped checks may have been next in line.
    """
    checks = {}
    for check in gate.checks:
        may_be_unreached = not gate.documents and (gate.stopped_early is not None or check.name == "all_answered")
        if check.status != "skipped" or not may_be_unreached:
            checks[check.name] = check
    return checks


def _has_regressed(before: Check, after: Check) -> bool:
    """Return True if the check now blocks the gate, or if it proved a use of the server and no longer does."""
    if after.blocks:
        return not before.blocks
    if before.status != "pass":
        return False
    if after.name == "fidelity":
        return after.status == "warn"  # a skip only means that there is no baseline
    return after.name in ("tool_calls", "multi_turn") and not after.advisory


def _regressions(a: Side, b: Side, changed_checks: list[ChangedCheck], pairs: list[ScorePair | SpeedPair]) -> list[str]:
    """Return a line for each way in which B is worse than A."""
    regressions = []
    for check in changed_checks:
        if check.is_regression:
            regressions.append(f"{check.name} went from {check.a} to {check.b}")
    if a.passed_gate and b.failed_gate and not regressions:
        regressions.append("the gate failed")
    for pair in pairs:
        regressions += pair.losses
    return regressions


def _figures_side_by_side(a: Side, b: Side) -> Differences:
    """Return both sides' text for each figure that either side has."""
    b_figures = _figures(b)
    side_by_side = {}
    for label, a_text in _figures(a).items():
        b_text = b_figures[label]
        if a_text or b_text:
            side_by_side[label] = (a_text, b_text)
    return side_by_side


def _figures(side: Side) -> dict[str, str | None]:
    """Return a side's figures other than its speeds, as text by label. A figure that it lacks is None."""
    labels = ("gate", "fidelity", "longest prompt proven", "suite", "eval", "memory", "KV cache", "load time")
    figures: dict[str, str | None] = dict.fromkeys(labels)
    if gate := side.gate_summary:
        outcome = "passed" if gate.passed else "FAILED"
        figures["gate"] = f"{outcome}, {gate.correct}/{gate.items} right"
        if gate.fidelity:
            figures["fidelity"] = f"KL {gate.fidelity.mean_kl:.4f} from {gate.fidelity.baseline_id}"
    if side.gate and side.gate.documents:
        figures["longest prompt proven"] = f"{format_figure(side.gate.longest_prompt_tokens, ',')} tokens"
    if score := side.scores.get("suite"):
        figures["suite"] = f"{score.correct}/{score.items} met"
    if evaluation := side.evaluation:
        figures["eval"] = f"{evaluation.correct}/{evaluation.items} right on {evaluation.corpus}"
    if launch := side.launch:
        figures["memory"] = format_mib(launch.memory_mib)
        figures["KV cache"] = format_mib(launch.kv_mib)
        if launch.load_s:
            figures["load time"] = format_seconds(launch.load_s)
    return figures


def _headings(a: Side, b: Side, differing: Differences) -> tuple[str, str]:
    """Return column headings that tell the sides apart.

    They are the first that are short and differ of: the names, the pins, any other part of the set-up, and the sources.
    """
    candidates = [(a.name, b.name)]
    if "engine" in differing:
        a_pin, b_pin = differing["engine"]
        candidates.append(_first_differing_words(short_pin(a_pin or ""), short_pin(b_pin or "")))
    for part, (a_words, b_words) in differing.items():
        candidates.append((a_words or f"no {part}", b_words or f"no {part}"))
    candidates.append((a.source, b.source))

    for a_heading, b_heading in candidates:
        if a_heading != b_heading and max(len(a_heading), len(b_heading)) <= _LONGEST_HEADING:
            return f"A: {a_heading}", f"B: {b_heading}"
    return "A", "B"


def _first_differing_words(a_pin: str, b_pin: str) -> tuple[str, str]:
    """Return the first words in which two pins differ, such as their versions, or else the whole pins."""
    for a_word, b_word in zip(a_pin.split(), b_pin.split(), strict=False):
        if a_word != b_word:
            return a_word, b_word
    return a_pin, b_pin


def _gate_warnings(letter: str, gate: GateSummary | None) -> list[str]:
    """Return a warning if the side passed its gate only with a waiver, or with doubtful fidelity."""
    if gate is None or not gate.passed:
        return []
    if gate.waived:
        return [f"{letter} passed its gate at {gate}"]
    if gate.fidelity and not gate.fidelity.passed:
        return [f"{letter}'s fidelity check warned, at {gate.fidelity}"]
    return []


def _with_parity(comparison: Comparison, a: GateSummary | None, b: GateSummary | None) -> Comparison:
    """Return the comparison with what the parity of its sides rests on, if they have parity."""
    if a is None or b is None or parity_problem(a, b):
        return comparison
    parity = "fidelity" if rests_on_fidelity(a, b) else "items"
    return replace(comparison, parity=parity, parity_basis=parity_basis(a, b))
