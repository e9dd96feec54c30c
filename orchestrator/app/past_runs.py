"""runs: what was run, on which pin, and how it ended.

compare, and the placeholder rows of `bench --dry-run`: what needs no server.
"""

import json
import re
from pathlib import Path
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from orchestrator.app.history import entry_of
from orchestrator.app.project import Project
from orchestrator.app.run.record import EntryResult, RunResult, RunState, read_entries, read_run
from orchestrator.causes import Cause
from orchestrator.errors import BadInput
from orchestrator.files import Output
from orchestrator.measure.bench_rows import LIVE, BenchRow, fixture_rows
from orchestrator.measure.grid import PRESETS, Grid
from orchestrator.registry.overrides import Overrides
from orchestrator.registry.schema import NOTHINK
from orchestrator.reports import comparison
from orchestrator.runs.folders import RunFolder, started_at
from orchestrator.runs.records import decode, encode, encode_rows, read_if_sound
from orchestrator.serving.launch import Launch


class PastEntry(Struct, frozen=True):
    """`passed` is None if it has not ended, or was measured and not judged."""

    name: str
    pin: str | None
    weights: str | None
    passed: bool | None
    verdict: str


class PastRun(Struct, frozen=True, kw_only=True):
    id: str
    started: str
    state: RunState | Literal["damaged"]
    run_dir: Path
    models: list[PastEntry] = []
    set: Overrides = {}


def list_runs(project: Project, name: str | None, limit: int) -> list[PastRun]:
    """The newest first. A name brings its twin."""
    folders = project.state.runs()[::-1]
    if name:
        names = name, name + NOTHINK
        folders = [folder for folder in folders if any(folder.entry(one).path.exists() for one in names)]
        if not folders:
            project.registry.entry(name)  # a misspelt name must not look like a model with no runs
    return list(map(summary_of, folders[:limit]))


def find_run(project: Project, text: str) -> RunFolder | None:
    """By its id, the start of its id, or its path. None if the text is meant as a model's name."""
    if RunFolder(Path(text)).record.exists():
        return RunFolder(Path(text).absolute())
    if not re.match(r"\d{8}(?:T|$)", text):
        return None
    folders = [folder for folder in project.state.runs() if folder.id.startswith(text)]
    folders = [folder for folder in folders if folder.id == text] or folders
    if len(folders) != 1:
        hint = "`orchestrator runs` lists their ids. For what `serve` started, see `log NAME`."
        raise BadInput(Cause.NO_RUN, f"{len(folders)} runs begin with {text}.", hint)
    return folders[0]


def results_of(folder: RunFolder) -> RunResult:
    plan = read_run(folder).plan
    return RunResult(folder.path, plan, read_entries(folder, plan.entry_names))


def summary_of(folder: RunFolder) -> PastRun:
    try:
        run, ended = read_run(folder), {entry.name: entry for entry in results_of(folder).entries}
    except BadInput:
        return PastRun(id=folder.id, started=started_at(folder.id), state="damaged", run_dir=folder.path)
    models = []
    for name in run.plan.entry_names:
        launch, result = read_if_sound(folder.entry(name).launch, Launch), ended.get(name)
        pin, weights = (launch.pin, launch.identity.checkpoint) if launch else (None, None)
        verdict = _verdict(result) if result else {"finished": "its records are gone"}.get(run.state, run.state)
        models.append(PastEntry(name, pin, weights, result.verdict if result else None, verdict))
    return PastRun(
        id=folder.id, started=run.started, state=run.state, run_dir=folder.path, models=models, set=run.plan.overrides
    )


def _verdict(result: EntryResult) -> str:
    entry = entry_of(result)
    others = [step.summary for step in entry.contributions if not step.verdict]
    return "; ".join(filter(None, [entry.verdict, *others, entry.remark])) or f"exit code {result.outcome.exit_code}"


def compare(project: Project, a: Path, b: Path, band: float) -> comparison.Comparison:
    """Each side is a path, or else a run's id."""
    pairs = comparison.paired(_found(project, a), _found(project, b))
    first, *others = (comparison.compare(ours, theirs, band) for ours, theirs in pairs)
    return replace(first, others=others)


def _found(project: Project, given: Path) -> Path:
    run = None if given.exists() or not given.parts else find_run(project, given.parts[0])
    return run.path.joinpath(*given.parts[1:]) if run and not given.is_absolute() else given


def placeholder_rows(grid: Grid | None, model_id: str, out: Path | None) -> list[BenchRow]:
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
