"""fit, serve and gate, from Python. Errors are the subclasses of `orchestrator.errors.OrchestratorError`.

```python
from orchestrator import api

if api.fit("qwen3-8b").passed:
    with api.serve("qwen3-8b-nothink") as endpoint:
        print(endpoint.base_url, api.gate(endpoint).passed)
```
"""

from collections.abc import Iterator
from contextlib import contextmanager
from os import PathLike
from pathlib import Path

from orchestrator.endpoint.values import Endpoint
from orchestrator.fit.plan import size_model
from orchestrator.fit.verdict import Fit, judge
from orchestrator.gate.run import run_gate
from orchestrator.gate.values import Claims, GateResult
from orchestrator.host.box import choose_box
from orchestrator.progress import SILENT, Progress
from orchestrator.registry.load import load_registry, state_folder
from orchestrator.registry.values import GateSettings, Model, Registry, Switch
from orchestrator.serving.prepare import box_for
from orchestrator.serving.server import Server
from orchestrator.serving.start import StartOptions, served
from orchestrator.smoke.session import claims_of

__all__ = ["Endpoint", "Fit", "GateResult", "GateSettings", "Progress", "Served", "fit", "gate", "serve"]

RegistryPath = str | PathLike[str] | None


class Served:
    """A server that is ready, for as long as its `with` block lasts."""

    def __init__(self, server: Server, model: Model) -> None:
        self._server, self._model = server, model
        self.base_url = server.launch.endpoint.base_url
        self.model = server.launch.endpoint.model
        self.log = server.folder.server_log


def _registry(path: RegistryPath) -> Registry:
    return load_registry(None if path is None else Path(path))


def fit(*names: str, registry: RegistryPath = None, box: str | None = None) -> Fit:
    """The memory verdict for these models served together, here or on a planned box such as "gb10"."""
    loaded = _registry(registry)
    models = [loaded.model(name) for name in names]
    machine = choose_box(box) if box else box_for(models, state_folder(loaded))
    return judge([size_model(model, machine).sizing for model in models], machine)


@contextmanager
def serve(
    name: str, *, registry: RegistryPath = None, force: bool = False, replace: bool = False, progress: Progress = SILENT
) -> Iterator[Served]:
    """Install, fit, download and launch. The server stops when the block ends, or when this process dies."""
    loaded = _registry(registry)
    model, state = loaded.model(name), state_folder(loaded)
    folder = state.new_run("serve").entry(name)
    with served(model, state, folder, StartOptions(force=force, replace=replace, shared=True), progress) as server:
        yield Served(server, model)


def gate(
    target: Served | Endpoint,
    *,
    reasoning: Switch = "auto",
    settings: GateSettings | None = None,
    progress: Progress = SILENT,
) -> GateResult:
    """Gate a server from `serve` against its entry, or any endpoint against `reasoning`."""
    if isinstance(target, Endpoint):
        return run_gate(target, Claims(reasoning=reasoning), settings or GateSettings(), progress=progress)
    server, model = target._server, target._model
    claims = claims_of(model, server.launch)
    result = run_gate(
        server.launch.endpoint, claims, settings or model.gate, headroom_mib=server.headroom_mib, progress=progress
    )
    server.require_alive()
    return result
