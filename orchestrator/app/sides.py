"""Read the two sides of `compare`, each from a file of bench rows, an entry's folder, or a run."""

from pathlib import Path

from orchestrator.app.run.record import Run
from orchestrator.causes import Cause
from orchestrator.errors import BadInput
from orchestrator.measure.bench_rows import read_bench_rows
from orchestrator.measure.gate.result import GateResult
from orchestrator.measure.handover import Handover
from orchestrator.measure.scores import SuiteScore
from orchestrator.measure.suites.suite import EvalResult, Row
from orchestrator.reports.comparison import Side
from orchestrator.runs.folders import EntryFolder, RunFolder
from orchestrator.runs.records import read_if_sound, read_record, read_rows
from orchestrator.serving.launch import Launch


def pair_sides(a: Path, b: Path) -> list[tuple[Side, Side]]:
    """Return the sides at two paths, in pairs to compare. Runs with several entries are paired by name."""
    a_sides = _sides_in(a)
    b_sides = _sides_in(b)
    if len(a_sides) == len(b_sides) == 1:
        return [(a_sides[0], b_sides[0])]
    a_benchmarked = [side for side in a_sides if side.rows]
    b_benchmarked = [side for side in b_sides if side.rows]
    if len(a_benchmarked) == len(b_benchmarked) == 1:
        return [(a_benchmarked[0], b_benchmarked[0])]

    pairs = []
    for a_side in a_sides:
        for b_side in b_sides:
            if a_side.name == b_side.name:
                pairs.append((a_side, b_side))
    if pairs:
        return pairs
    if len(a_sides) > 1:
        raise _ambiguous_run(a, a_sides)
    raise _ambiguous_run(b, b_sides)


def _sides_in(path: Path) -> list[Side]:
    """Return the side in a file of rows or in one load's folder, or each side in a run's folder."""
    if not path.is_dir():
        return [Side.of_rows(read_bench_rows(path), path.name)]
    if side := _read_side(EntryFolder(path)):
        return [side]
    sides = []
    for folder in RunFolder(path).entries():
        if side := _read_side(folder):
            sides.append(side)
    if not sides:
        hint = "Give a run that gated or measured a server, or the folder of one load in a trial."
        raise BadInput(Cause.BAD_RECORD, f"{path} holds no result.", hint)
    return sides


def _read_side(folder: EntryFolder) -> Side | None:
    """Return the side that is stored in one load's folder, or None if the folder holds no result."""
    rows = []
    if folder.bench_rows.exists():
        rows = read_bench_rows(folder.bench_rows)
    gate = read_record(folder.result("gate"), GateResult)
    handover = read_record(folder.endpoint, Handover)
    launch = read_record(folder.launch, Launch)
    if rows:
        name = rows[0].model_id
        configuration = rows[0].configuration
    elif handover:
        name = handover.model
        configuration = handover.configuration
    elif gate:
        name = gate.model
        configuration = launch.parts if launch else {}
    else:
        return None
    evaluation = read_record(folder.result("eval"), EvalResult)
    is_one_of_several_loads = folder.path.parent != folder.run.path
    return Side(
        name=name,
        source=folder.path.name if is_one_of_several_loads else folder.run.id,
        configuration=configuration,
        rows=rows,
        gate=gate,
        evaluation=evaluation,
        scores=_read_scores(folder, gate, evaluation),
        launch=launch,
    )


def _read_scores(folder: EntryFolder, gate: GateResult | None, evaluation: EvalResult | None) -> dict[str, SuiteScore]:
    scores = {}
    if gate and (score := SuiteScore.of_gate(gate, _suites_fingerprint(folder))):
        scores["suite"] = score
    if evaluation:
        scores["eval"] = SuiteScore.of_rows(read_rows(folder.eval_rows, Row))
    return scores


def _suites_fingerprint(folder: EntryFolder) -> str:
    """Return the fingerprint of the suite files that a load was asked, as its run has recorded it.

    If that is not known, return a text that no other load has, so that its cases are paired with none.
    """
    run = read_if_sound(folder.run.record, Run)
    if run:
        for name in run.plan.entry_names:
            recorded = run.configuration.get(f"{name}'s suites")
            if recorded and folder.path.absolute().is_relative_to(folder.run.entry(name).path.absolute()):
                return recorded
    return str(folder.path.resolve())


def _ambiguous_run(path: Path, sides: list[Side]) -> BadInput:
    choices = " or ".join(str(RunFolder(path).entry(side.name).path) for side in sides)
    return BadInput(Cause.BAD_RECORD, f"{path} holds {len(sides)} entries.", f"Name one: {choices}")
