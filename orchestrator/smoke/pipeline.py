"""The order of the steps. Each model is loaded once, and one model's failure does not stop the next."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from msgspec import Struct

from orchestrator.bench.handover import Handover
from orchestrator.cards.history import Entry, read_entry
from orchestrator.engines import engine_for
from orchestrator.errors import BadInput, Failure, OrchestratorError, Refused, from_os_error
from orchestrator.extraction.corpus import real_filings
from orchestrator.gate import checks
from orchestrator.progress import Progress
from orchestrator.registry.load import state_folder
from orchestrator.registry.values import Model, Registry
from orchestrator.runs.folders import EntryFolder, RunFolder
from orchestrator.runs.records import read_record, write_record
from orchestrator.runs.run import Outcome
from orchestrator.serving.launch import Launch
from orchestrator.serving.start import served
from orchestrator.smoke import runs
from orchestrator.smoke.plan import Plan
from orchestrator.smoke.probing import Probing
from orchestrator.smoke.session import Session

Use = Callable[[Handover, EntryFolder], None]


class Report(Struct, frozen=True):
    folder: RunFolder
    entries: list[Entry]

    @property
    def exit_code(self) -> int:
        return max(entry.outcome.exit_code for entry in self.entries)


def validate(registry: Registry, plan: Plan) -> None:
    """Mistakes that would otherwise show only after a load."""
    checks.validate(plan.gate_settings(None))
    for model in map(registry.model, plan.names):
        checks.validate(plan.gate_settings(model))
        engine_for(model).knobs()
        if model.kind in ("embedding", "rerank") and plan.verb in ("eval", "bench"):
            raise BadInput("wrong_kind", f"{model.name} generates no text.", f"Use `orchestrator gate {model.name}`.")


def execute(registry: Registry, folder: RunFolder, progress: Progress, use: Use | None = None) -> Report:
    """Do what the run's plan asks and its folder does not yet hold. `use` is called with each gated endpoint."""
    plan, did_work = runs.plan_of(runs.read_run(folder)), False
    names = [plan.remote.endpoint.model] if plan.remote else plan.names
    for name in names:
        entry = folder.entry(name)
        before = read_record(entry.outcome, Outcome)
        if before and (before.passed or (before.exit_code == Refused.exit_code and not before.error)):
            progress.note(f"{name}: already done")
            continue
        did_work = True
        runs.reopen(folder)
        try:
            outcome = Outcome(name=name, exit_code=_run_entry(registry, plan, name, entry, progress, use))
        except (OrchestratorError, OSError) as raised:
            error = from_os_error(raised) if isinstance(raised, OSError) else raised
            outcome = Outcome(name=name, exit_code=error.exit_code, error=error.as_dict())
            if len(names) > 1:
                progress.warn(error.message)
        write_record(entry.outcome, outcome)
    runs.finish(folder, did_work)
    return Report(folder, [ended for name in names if (ended := read_entry(folder.entry(name)))])


def _run_entry(
    registry: Registry, plan: Plan, name: str, folder: EntryFolder, progress: Progress, use: Use | None
) -> int:
    model = None if plan.remote else registry.model(name)
    settings = plan.gate_settings(model)
    if settings.corpus != "builtin":  # EDGAR may refuse, and that should not cost a load
        real_filings(settings.corpus, not plan.eval, progress)
    with _session(registry, plan, model, folder, progress) as session:
        if not plan.probe:
            return _steps(session, plan, use)
        probing = Probing(session, model, plan)
        probing.measure()
    probing.finish(state_folder(registry))
    return 0


@contextmanager
def _session(
    registry: Registry, plan: Plan, model: Model | None, folder: EntryFolder, progress: Progress
) -> Iterator[Session]:
    if plan.remote:
        yield Session(plan.remote, plan.gate_settings(None), folder, progress)
    elif model:
        _require_same_as_before(model, read_record(folder.launch, Launch))
        with served(model, state_folder(registry), folder, plan.start, progress) as server:
            yield Session.on(server, model, plan.gate_settings(model), folder, progress)


def _require_same_as_before(model: Model, earlier: Launch | None) -> None:
    """An unpinned engine or a local file can change under a registry that has not."""
    if earlier is None:
        return
    engine = engine_for(model)
    installation = engine.installed()
    if (installation and installation.pin != earlier.pin) or engine.locate() != earlier.weights:
        message = f"{model.name} cannot be resumed: its engine or its weights have changed."
        raise BadInput("configuration_changed", message, "Start a new run without --resume.")


def _steps(session: Session, plan: Plan, use: Use | None) -> int:
    gate = session.gate() if plan.gate else None
    failed = gate is not None and not gate.passed
    if failed and not plan.ignore_gate:
        return Refused.exit_code
    handover, errors = session.hand_over(gate), 0
    if session.remote.claims.kind in ("chat", "multimodal"):
        errors += session.eval().errors if plan.eval else 0
        errors += session.bench(handover, plan.grid).errors if plan.grid else 0
    if use:
        use(handover, session.folder)
    # Forcing lets a benchmark go on, but a smoke run's exit code is still the gate's verdict.
    return Failure.exit_code if errors else Refused.exit_code if failed and plan.verb == "smoke" else 0
