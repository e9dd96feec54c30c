"""The Python API. Errors are the subclasses of `orchestrator.errors.OrchestratorError`.

```python
from orchestrator import api

if api.fit("qwen3-8b").passed:
    with api.serve("qwen3-8b-nothink") as endpoint:
        print(endpoint.base_url, api.gate(endpoint).passed)
```

`overrides` is the command line's --set, as a dict: `{"ctx_size": 8192, "gate.min_accuracy": 0.9}`.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import cast

from msgspec import structs

from orchestrator.app import baselines, cards, measuring, servers
from orchestrator.app import fit as fitting
from orchestrator.app.project import Project
from orchestrator.app.run.plan import Remote, Request
from orchestrator.app.run.record import EntryResult, RunResult
from orchestrator.causes import Cause
from orchestrator.endpoint.reply import Endpoint
from orchestrator.engines.target import Target
from orchestrator.errors import BadInput, Refused
from orchestrator.fit.verdict import Fit
from orchestrator.measure.bench import BenchResult
from orchestrator.measure.gate.evidence import Claims
from orchestrator.measure.gate.result import GateResult
from orchestrator.measure.grid import Grid
from orchestrator.progress import SILENT, Progress
from orchestrator.registry.overrides import Overrides
from orchestrator.registry.schema import GateSettings, Switch
from orchestrator.reports.cards.card import CardUpdate
from orchestrator.serving.server import Server
from orchestrator.serving.start import StartOptions

__all__ = ["BenchResult", "CardUpdate", "Endpoint", "EntryResult", "Fit", "GateResult", "GateSettings", "Grid"]
__all__ += ["Progress", "RunResult", "Served", "bench", "card", "fit", "gate", "serve", "smoke"]

RegistryPath = str | PathLike[str] | None


class Served:
    """This is a server that is ready, for as long as the `with` block of `serve` lasts."""

    def __init__(self, project: Project, target: Target, server: Server) -> None:
        self._project = project
        self._target = target
        self._server = server
        self.base_url = server.launch.endpoint.base_url
        self.model = server.launch.endpoint.model
        self.log = server.folder.server_log


def fit(*names: str, registry: RegistryPath = None, box: str | None = None, overrides: Overrides | None = None) -> Fit:
    """Return the fit of these entries served together, here or on a planned box such as "gb10"."""
    project = _project(registry)
    targets = [project.target(name, overrides) for name in names]
    question = fitting.Question(targets=targets, box=fitting.planned_box(project, box), wants_advice=False)
    return fitting.fit(project, question).fit


@contextmanager
def serve(
    name: str,
    *,
    registry: RegistryPath = None,
    force: bool = False,
    replace: bool = False,
    overrides: Overrides | None = None,
    progress: Progress = SILENT,
) -> Iterator[Served]:
    """Install, fit, download and launch. The server stops when the block ends, or when this process dies."""
    project = _project(registry)
    target = project.target(name, overrides)
    with servers.serve(project, target, StartOptions(force=force, replace=replace), progress) as server:
        yield Served(project, target, server)


def gate(
    target: Served | Endpoint,
    *,
    reasoning: Switch = "auto",
    settings: GateSettings | None = None,
    spend: bool = False,
    self_hosted: bool = False,
    registry: RegistryPath = None,
    progress: Progress = SILENT,
) -> GateResult:
    """Gate a server from `serve` against its entry, or any endpoint against `reasoning`."""
    project, request, server = _request_for(target, registry, settings, reasoning)
    request = _consented(request, spend, self_hosted)
    return cast(GateResult, measuring.gate(project, request, progress, server=server).entries[0].gate)


def bench(
    target: Served | Endpoint,
    grid: Grid | None = None,
    *,
    ignore_gate: bool = False,
    regate: bool = False,
    settings: GateSettings | None = None,
    spend: bool = False,
    self_hosted: bool = False,
    registry: RegistryPath = None,
    progress: Progress = SILENT,
) -> BenchResult:
    """Gate a server, then measure its speed. A failed gate raises `Refused`, unless `ignore_gate` is given."""
    project, request, server = _request_for(target, registry, settings)
    request = structs.replace(_consented(request, spend, self_hosted), ignore_gate=ignore_gate, regate=regate)
    (entry,) = measuring.bench(project, request, progress, grid, gate_url=True, server=server).entries
    if entry.gate and "bench" not in entry.steps:
        message = f"{entry.name} failed its gate ({', '.join(entry.gate.blockers)}), so it was not measured."
        raise Refused(Cause.GATE_FAILED, message, "Mend that, or give ignore_gate=True.")
    return cast(BenchResult, entry.steps["bench"])


def smoke(
    *names: str,
    full: bool = False,
    grid: Grid | None = None,
    resume: bool = False,
    registry: RegistryPath = None,
    force: bool = False,
    replace: bool = False,
    overrides: Overrides | None = None,
    progress: Progress = SILENT,
) -> RunResult:
    """Do the whole job for each name and its twins. An entry's error is in its `outcome`, and is not raised."""
    project = _project(registry)
    request = Request(names=list(names), overrides=overrides or {}, start=StartOptions(force=force, replace=replace))
    plan = measuring.plan_smoke(project, request, full=full, grid=grid, resume=resume)
    return measuring.smoke(project, plan, progress, resume=resume)


def card(*names: str, registry: RegistryPath = None, write: bool = True) -> list[CardUpdate]:
    """Regenerate these models' cards, or every card that exists. The last update is that of their index."""
    return cards.update_cards(_project(registry), list(names), write=write)


def _project(registry: RegistryPath) -> Project:
    return Project(None if registry is None else Path(registry)).remember()


def _request_for(
    target: Served | Endpoint, registry: RegistryPath, settings: GateSettings | None, reasoning: Switch = "auto"
) -> tuple[Project, Request, Server | None]:
    """Return what the verbs need to measure a server.

    Gate settings that are not the entry's own become overrides, and so keep the result off its card.
    """
    if isinstance(target, Endpoint):
        remote = Remote(endpoint=target, claims=Claims(reasoning=reasoning))
        return _project(registry), Request(remote=remote, overrides=_overrides_between(settings, GateSettings())), None
    if not isinstance(target, Served):
        raise BadInput(Cause.USAGE, f"{target!r} is not a server.", "Give what `serve` yields, or an Endpoint.")
    overrides = target._target.overrides | _overrides_between(settings, target._target.entry.gate)
    return target._project, Request(names=[target._target.name], overrides=overrides), target._server


def _consented(request: Request, spend: bool, self_hosted: bool) -> Request:
    """Return the request, after refusing a hosted API whose cost the caller has not accepted."""
    if request.remote is None:
        return request
    return structs.replace(request, remote=request.remote.for_measuring(spend=spend, self_hosted=self_hosted))


def _overrides_between(settings: GateSettings | None, own: GateSettings) -> Overrides:
    """Return the overrides that turn the entry's own gate settings into those that the caller gave."""
    given = structs.asdict(settings or own)
    if given["suites"] != own.suites:  # a program's paths start at its working folder, and not at the registry
        given["suites"] = [str(Path(path).absolute()) for path in given["suites"]]
    if given["baseline"] and given["baseline"] != own.baseline:
        given["baseline"] = baselines.from_here(str(given["baseline"]))
    return {f"gate.{key}": value for key, value in given.items() if value != getattr(own, key)}
