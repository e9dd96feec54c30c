"""What needs only stored runs and no server: `runs`, `compare`, and the placeholder rows of `bench --dry-run`."""

import json
import re
from pathlib import Path
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from orchestrator.app.card_history import describe_entry
from orchestrator.app.project import Project
from orchestrator.app.run.descriptions import gate_verdict_of
from orchestrator.app.run.record import EntryResult, Run, RunResult, RunState, read_entries, read_run
from orchestrator.app.run.steps import GATE
from orchestrator.app.sides import pair_sides
from orchestrator.causes import Cause
from orchestrator.errors import BadInput
from orchestrator.files import Output
from orchestrator.measure.bench_rows import LIVE, BenchRow, fixture_rows
from orchestrator.measure.grid import PRESETS, Grid
from orchestrator.registry.overrides import Overrides
from orchestrator.registry.schema import NOTHINK
from orchestrator.reports import comparison
from orchestrator.reports.cards.verdict_log import verdict_in_words
from orchestrator.runs.folders import RunFolder, started_at
from orchestrator.runs.records import decode, encode, encode_rows, read_if_sound
from orchestrator.serving.launch import Launch


class PastEntry(Struct, frozen=True):
    """A PastEntry is one entry in a past run. `passed` is None if it has not ended, or was measured and not judged."""

    name: str
    pin: str | None
    weights: str | None
    passed: bool | None
    verdict: str


class PastRun(Struct, frozen=True, kw_only=True):
    """A PastRun is one run in the list that `runs` shows."""

    id: str
    started: str
    state: RunState | Literal["damaged"]
    run_dir: Path
    models: list[PastEntry] = []
    set: Overrides = {}


def list_runs(project: Project, name: str | None, limit: int) -> list[PastRun]:
    """Return the newest runs, newest first. With a name, return only those of that entry and its twin."""
    folders = list(reversed(project.state.runs()))
    if name:
        folders = [folder for folder in folders if _holds(folder, name) or _holds(folder, name + NOTHINK)]
        if not folders:
            project.registry.entry(name)  # a misspelt name must not look like an entry with no runs
    return [summary_of(folder) for folder in folders[:limit]]


def find_run(project: Project, text: str) -> RunFolder | None:
    """Return a run by its id, the start of its id, or its path. Return None if the text is an entry's name."""
    if RunFolder(Path(text)).record.exists():
        return RunFolder(Path(text).absolute())
    if not re.match(r"\d{8}(?:T|$)", text):
        return None
    folders = [folder for folder in project.state.runs() if folder.id.startswith(text)]
    for folder in folders:
        if folder.id == text:
            return folder
    if len(folders) != 1:
        hint = "`orchestrator runs` lists their ids. For what `serve` started, see `log NAME`."
        raise BadInput(Cause.NO_RUN, f"{len(folders)} runs begin with {text}.", hint)
    return folders[0]


def results_of(folder: RunFolder) -> RunResult:
    plan = read_run(folder).plan
    return RunResult(folder.path, plan, read_entries(folder, plan.entry_names))


def summary_of(folder: RunFolder) -> PastRun:
    try:
        run = read_run(folder)
        results = {result.name: result for result in read_entries(folder, run.plan.entry_names)}
    except BadInput:
        return PastRun(id=folder.id, started=started_at(folder.id), state="damaged", run_dir=folder.path)
    entries = [_past_entry(folder, run, name, results.get(name)) for name in run.plan.entry_names]
    return PastRun(
        id=folder.id, started=run.started, state=run.state, run_dir=folder.path, models=entries, set=run.plan.overrides
    )


def compare(project: Project, a: Path, b: Path, band: float) -> comparison.Comparison:
    """Compare two sides, each of which is given as a path or as a run's id."""
    pairs = pair_sides(_path_of(project, a), _path_of(project, b))
    first, *others = [comparison.compare(side_a, side_b, band) for side_a, side_b in pairs]
    return replace(first, others=others)


def placeholder_rows(grid: Grid | None, model_id: str, out: Path | None) -> list[BenchRow]:
    """Return rows in the shape of a benchmark's, with no figure measured, and write them if a file is given."""
    rows = fixture_rows(grid or PRESETS["quick"], model_id)
    if out:
        Output(out, "file of placeholders", are_placeholders).write(encode_rows(rows))
    return rows


def are_placeholders(data: bytes) -> bool:
    """Return True if these bytes are rows from `bench --dry-run`, with nothing added."""
    try:
        return all(_is_a_placeholder(line) for line in data.splitlines())
    except BadInput:
        return False


def _is_a_placeholder(line: bytes) -> bool:
    row = decode(line, BenchRow, "a row")
    return row.measurement != LIVE and json.loads(encode(row)) == json.loads(line)


def _holds(folder: RunFolder, name: str) -> bool:
    return folder.entry(name).path.exists()


def _past_entry(folder: RunFolder, run: Run, name: str, result: EntryResult | None) -> PastEntry:
    launch = read_if_sound(folder.entry(name).launch, Launch)
    pin = launch.pin if launch else None
    weights = launch.identity.checkpoint if launch else None
    if result:
        return PastEntry(name, pin, weights, result.verdict, _ending_in_words(result))
    if run.finished:
        return PastEntry(name, pin, weights, None, "its records are gone")
    return PastEntry(name, pin, weights, None, run.state)


def _ending_in_words(result: EntryResult) -> str:
    """Return an entry's verdict, then what its other steps found, then any error that is no verdict."""
    gate = None
    if result.gate and not result.gate.reused_from:
        gate = gate_verdict_of(result.gate)
        result = replace(result, steps={name: step for name, step in result.steps.items() if name != GATE.name})
    entry = describe_entry(result)
    clauses = [verdict_in_words(gate, entry.failure), *(step.summary for step in entry.contributions), entry.remark]
    return "; ".join(clause for clause in clauses if clause) or f"exit code {result.outcome.exit_code}"


def _path_of(project: Project, given: Path) -> Path:
    """Return a path as it is, or with a run's id at its start replaced by that run's folder."""
    if given.exists() or given.is_absolute() or not given.parts:
        return given
    run_id, *rest = given.parts
    run = find_run(project, run_id)
    return run.path.joinpath(*rest) if run else given
