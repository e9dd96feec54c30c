"""One side of a comparison, read from whatever was given: rows in a file, an entry's folder, or a run."""

from pathlib import Path

from msgspec import Struct

from orchestrator.causes import Cause
from orchestrator.errors import BadInput
from orchestrator.measure.bench.rows import BenchRow, read_bench_rows
from orchestrator.measure.gate.result import GateResult
from orchestrator.measure.handover import GateSummary, Handover
from orchestrator.measure.suites.evaluation import EvalResult
from orchestrator.runs.folders import EntryFolder, RunFolder
from orchestrator.runs.records import read_record
from orchestrator.serving.launch import Launch


class Side(Struct, frozen=True, kw_only=True):
    name: str
    source: str = ""  # the run's id, or the file's name
    configuration: dict[str, str] = {}
    rows: list[BenchRow] = []
    gate: GateResult | None = None
    evaluation: EvalResult | None = None
    launch: Launch | None = None

    @classmethod
    def of_rows(cls, rows: list[BenchRow], source: str = "") -> "Side":
        return cls(name=rows[0].model_id, source=source, configuration=rows[0].configuration, rows=rows)

    @property
    def gate_summary(self) -> GateSummary | None:
        if self.rows:
            return self.rows[0].gate
        return GateSummary.of(self.gate) if self.gate else None


def paired(a: Path, b: Path) -> list[tuple[Side, Side]]:
    """Runs with several entries are paired by name."""
    firsts, seconds = _sides_in(a), _sides_in(b)
    benchmarked = [side for side in firsts if side.rows], [side for side in seconds if side.rows]
    for ours, theirs in ((firsts, seconds), benchmarked):
        if len(ours) == len(theirs) == 1:
            return [(ours[0], theirs[0])]
    pairs = [(first, second) for first in firsts for second in seconds if first.name == second.name]
    if not pairs:
        path, several = (a, firsts) if len(firsts) > 1 else (b, seconds)
        choices = " or ".join(str(RunFolder(path).entry(side.name).path) for side in several)
        raise BadInput(Cause.BAD_RECORD, f"{path} holds {len(several)} entries.", f"Name one: {choices}")
    return pairs


def _sides_in(path: Path) -> list[Side]:
    if not path.is_dir():
        return [Side.of_rows(read_bench_rows(path), path.name)]
    own = _side_in(EntryFolder(path))
    sides = [own] if own else list(filter(None, map(_side_in, RunFolder(path).entries())))
    if not sides:
        hint = "Give a run that gated or measured a server, or the folder of one load in a trial."
        raise BadInput(Cause.BAD_RECORD, f"{path} holds no result.", hint)
    return sides


def _side_in(folder: EntryFolder) -> Side | None:
    rows = read_bench_rows(folder.bench_rows) if folder.bench_rows.exists() else []
    gate, handover = read_record(folder.result("gate"), GateResult), read_record(folder.endpoint, Handover)
    launch = read_record(folder.launch, Launch)
    if rows:
        name, configuration = rows[0].model_id, rows[0].configuration
    elif handover:
        name, configuration = handover.model, handover.configuration
    elif gate:
        name, configuration = gate.model, launch.parts if launch else {}
    else:
        return None
    is_inner = folder.path.parent != folder.run.path
    return Side(
        name=name,
        source=folder.path.name if is_inner else folder.run.id,
        configuration=configuration,
        rows=rows,
        gate=gate,
        evaluation=read_record(folder.result("eval"), EvalResult),
        launch=launch,
    )
