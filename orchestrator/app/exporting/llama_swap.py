"""An export for llama-swap, with the sets of models that fit together."""

from contextlib import suppress
from typing import Any

from msgspec.structs import replace

from orchestrator.app.environment import environment_for
from orchestrator.app.exporting.chosen import (
    HEADER,
    Chosen,
    Export,
    bare_command,
    secret_variables_of,
    variables_of,
)
from orchestrator.app.project import Project
from orchestrator.configs import llama_swap_export as swap
from orchestrator.configs.original import Skipped
from orchestrator.engines.sizing import Allowance
from orchestrator.engines.target import Target
from orchestrator.errors import BadInput, OrchestratorError
from orchestrator.fit.sets import largest_sets
from orchestrator.fit.sized import Sized, size_target
from orchestrator.fit.together import on_one_box
from orchestrator.fit.verdict import judge
from orchestrator.host.box import Box
from orchestrator.host.tools import python_module
from orchestrator.progress import Progress
from orchestrator.registry.schema import NOTHINK
from orchestrator.serving.discovery import running_servers
from orchestrator.serving.neighbours import beside_servers
from orchestrator.textfile import printable
from orchestrator.units import format_mib

View = tuple[Sized, Box]

_FREE_TO_DIFFER = ("name", "where", "primary", "gate", "reasoning", "reasoning_beats_args")  # in a twin with no reload
_MANY_SETS = 1000
_LISTEN = "Start llama-swap with -listen 127.0.0.1:8080, or give it apiKeys: left alone, it is open to the network."


def write_llama_swap(
    project: Project, chosen: list[Chosen], export: Export, progress: Progress, *, box: Box | None, guard: bool
) -> None:
    tables: dict[str, dict[str, Any]] = {}
    views: list[View] = []
    for one, twin in _paired(chosen):
        target, both = one.target, [one, twin] if twin else [one]
        progress.working(f"{target.name}: checking the fit")
        view, doubts = _sized(target, box)
        remarks = [*(each.mark for each in both), *doubts]
        try:
            tables[target.name] = swap.table_of(_swappable(project, target, twin, view, remarks, guard))
        except BadInput as error:
            export.skipped += [Skipped.by(each.target.name, error) for each in both]
            continue
        views += [view] if view else []
        for each in both:
            export.include(each)
        export.warnings += [f"{target.name}: {text.rstrip('.')}" for text in (*doubts, *_warnings(target))]
    if tables:
        header, matrix = _routing(views, export, guard)
        slowest_s = max(one.target.model.health_timeout_s for one in chosen)
        export.text = swap.file_text([HEADER, _LISTEN, *header], tables, slowest_s) + matrix


def _paired(chosen: list[Chosen]) -> list[tuple[Chosen, Chosen | None]]:
    """A twin that differs only in not thinking is the same server, asked in another way."""
    by_name = {one.target.name: one for one in chosen}
    twins = {}
    for name, one in by_name.items():
        if (twin := by_name.get(name + NOTHINK)) and one.target.knobs.reasoning != "off":
            model = one.target.model
            if replace(twin.target.model, **{key: getattr(model, key) for key in _FREE_TO_DIFFER}) == model:
                twins[name] = twin
    return [
        (one, twins.get(name))
        for name, one in by_name.items()
        if not (name.endswith(NOTHINK) and name.removesuffix(NOTHINK) in twins)
    ]


def _sized(target: Target, planned: Box | None) -> tuple[View | None, list[str]]:
    """On this machine with none of our servers loaded, since llama-swap will be the one to load them."""
    try:
        box = planned or beside_servers(target.read_box(), running_servers())
        sized = size_target(target, box)
    except OrchestratorError as error:
        return None, [f"It is in no set, since it could not be sized: {error.message}"]
    fit = judge([sized.sizing], box)
    doubt = f"It is in no set, since it {'does' if fit.verdict == 'no' else 'may'} not fit: it {fit.summary}."
    return (sized, box), [doubt] * (not fit.passed)


def _swappable(
    project: Project, target: Target, twin: Chosen | None, view: View | None, remarks: list[str], guard: bool
) -> swap.Swappable:
    prompt, server = target.model.system_prompt, None
    with suppress(*[OrchestratorError] * guard):
        server = _server(target, view)
    return swap.Swappable(
        name=target.name,
        model_id=target.knobs.model_id,
        host=target.knobs.host,
        server=server,
        guard=_guard(project, target) if guard else None,
        twin=twin.target.name if twin else None,
        system_prompt=prompt if prompt and swap.can_carry(prompt) else None,
        api_key_env=secret_variables_of(target).get(target.engine.key_variable),
        remarks=remarks,
    )


def _server(target: Target, view: View | None) -> swap.Start:
    command = bare_command(target, Allowance.on(view[1], view[0].sizing) if view else None)
    argv = command.argv if command.runtime else target.engine.from_anywhere(command.argv)
    return swap.Start(argv, variables_of(command), secret_variables_of(target))


def _guard(project: Project, target: Target) -> swap.Start:
    address = f"--set=host={target.knobs.host}", f"--set=port={target.knobs.port}"
    argv = python_module("orchestrator", "serve", target.name, "--foreground", *address)
    variables = {name: value for name, value in environment_for(project).items() if name.isupper()}
    # `serve` refuses to start without a key that the entry names. One from this shell must be insisted on here.
    return swap.Start(argv, variables, {} if target.model.api_key_env else target.engine.key_variables)


def _warnings(target: Target) -> list[str]:
    model, warnings = target.model, []
    if model.system_prompt:
        where = "it is in the model's metadata" if swap.can_carry(model.system_prompt) else "it cannot be written there"
        warnings.append(f"llama-swap adds no system_prompt to requests, so clients must send it; {where}")
    if variable := target.engine.api_key_env:
        warnings.append(f"llama-swap must have {variable} in its environment, and clients must send that key")
    return warnings


def _routing(views: list[View], export: Export, guard: bool) -> tuple[list[str], str]:
    """Lines for the header, and the matrix. A tight set can run out of memory later, so it needs the guard."""
    if not views:
        return [], ""
    sized, box = on_one_box(views)
    names = [one.target.name for one in sized]
    sets = largest_sets([one.sizing for one in sized], box, tight=guard)
    export.sets = [[names[at] for at in one.members] for one in sets]
    if len(sets) > _MANY_SETS:
        export.warnings.append(f"there are {len(sets):,} sets, which llama-swap may refuse: name fewer models")
    pools = ", ".join(f"{pool.name} {format_mib(pool.available_mib)}" for pool in box.pools)
    header = [" ".join(printable(f"The sets fit {box.name}, with this much available: {pools}.").split())]
    if any(one.is_tight for one in sets):
        header.append("A tight set has no room for all that grows later. If memory runs out, the guard stops a model.")
    return header, swap.matrix_text(names, sets)
