"""The verb `pull`: install entries' engines and download their weights."""

from typing import TYPE_CHECKING, Annotated

from orchestrator.cli.options import Assignments, CommonOptions, Names, option, overrides_from, require_names
from orchestrator.cli.output import print_json, say, show_progress
from orchestrator.cli.views import JsonObject

if TYPE_CHECKING:
    from orchestrator.app.fit import Pulled


def pull(
    *,
    names: Names = None,
    engine_only: Annotated[bool, option("--engine-only", "Install the engine, and download no weights.")] = False,
    force: Annotated[bool, option("--force", "Download the weights even if they do not fit.")] = False,
    assignments: Assignments = None,
    common: CommonOptions,
) -> int:
    """Install the engine and, if they fit, download the weights."""
    from orchestrator.app.fit import pull_target

    names = require_names(names)
    project = common.open_project()
    targets = [project.target(name, overrides_from(assignments)) for name in names]
    with show_progress() as progress:
        results = [pull_target(project, target, progress, engine_only=engine_only, force=force) for target in targets]

    if common.as_json:
        print_json({"models": [_pulled_json(pulled) for pulled in results]})
        return 0
    for pulled in results:
        say((pulled.name, "bold"))
        say(f"  engine   {pulled.pin}")
        if pulled.weights:
            say(f"  weights  {pulled.weights}")
    return 0


def _pulled_json(pulled: "Pulled") -> JsonObject:
    return {"name": pulled.name, "pin": pulled.pin, "bin_dir": pulled.bin_dir, "weights": pulled.weights}
