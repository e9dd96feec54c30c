"""Carry out a search as a run, which can be resumed, detached and listed like any other."""

from collections.abc import Callable
from contextlib import suppress

from orchestrator import settings
from orchestrator.app.plan import Plan
from orchestrator.app.project import Project
from orchestrator.app.run_record import Outcome
from orchestrator.app.runs import OpenRun, Subject, open_run, planned
from orchestrator.app.searching.loads import Loader
from orchestrator.app.steps import gate
from orchestrator.app.steps.step import Product, Result
from orchestrator.causes import Cause
from orchestrator.errors import BadInput, Failure, OrchestratorError
from orchestrator.progress import Progress
from orchestrator.runs.folders import StateFolder
from orchestrator.runs.records import write_record
from orchestrator.serving.neighbours import in_the_way


def require_own_engines() -> None:
    if settings.llama_bin_dir():
        message = "LOCAL_LLM_LLAMA_BIN_DIR is set, so every llama.cpp engine would be that one build."
        raise BadInput(Cause.BAD_SETTING, message, "Unset it, and give that build an engine with bin_dir.")


def open_search(project: Project, plan: Plan, *, resume: bool) -> OpenRun:
    """A server on the entry's port would be borrowed for one load, and be in the way of the next."""
    stored = planned(project, plan, resume=resume)
    if stored.bisect:
        require_own_engines()
    target = project.target(stored.names[0], stored.overrides)
    for server in [] if plan.start.replace else in_the_way(target, project.state):
        message = f"{server.name} is {server.state} on port {server.port}, and every load of {target.name} needs that."
        raise Failure(Cause.PORT_TAKEN, message, f"Run `orchestrator stop {server.name}`, or add --replace.")
    return open_run(project, plan, resume=resume)


def carry_out(
    state: StateFolder,
    run: OpenRun,
    product: Product[Result],
    conduct: Callable[[Subject, Loader], Result],
    progress: Progress,
) -> Result:
    """A resumed search is conducted from its start, and finds the loads that it has already made."""
    (subject,) = run.subjects
    loader = Loader(state, run, run.folder.entry(subject.name), progress)
    run.update(finished=None)
    try:
        gate.STEP.before_load(run.plan, subject.settings, progress)
        result = conduct(subject, loader)
        write_record(loader.folder.result(product.name), result)
    except OrchestratorError as error:
        _finish(loader, Outcome.of_error(subject.name, error))
        raise
    except BaseException:
        with suppress(OSError):
            run.update(owner=None)
        raise
    _finish(loader, Outcome(name=subject.name, exit_code=product.exit_code(result)))
    return result


def _finish(loader: Loader, outcome: Outcome) -> None:
    write_record(loader.folder.outcome, outcome)
    loader.run.finish(did_work=True)
