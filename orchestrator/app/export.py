"""Which entries are exported, and what is said of each.

An export for llama-server's own router.

An export for llama-swap, with the sets of models that fit together.

export: a router's file, which is written whole or not at all.
"""

import re
import shlex
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from orchestrator.app.history import standing_of
from orchestrator.app.project import Project
from orchestrator.app.servers import carried_variables, environment_for, left_behind_warnings
from orchestrator.configs import llama_swap, preset
from orchestrator.configs.original import Skipped
from orchestrator.engines.command import Command
from orchestrator.engines.flags import unusable
from orchestrator.engines.sizing import Allowance
from orchestrator.engines.target import Target
from orchestrator.errors import BadInput, OrchestratorError
from orchestrator.files import Output, is_sealed, printable, sealed
from orchestrator.fit.sets import largest_sets
from orchestrator.fit.sized import Sized, on_one_box, size_target
from orchestrator.fit.verdict import judge
from orchestrator.host.box import Box
from orchestrator.host.ports import is_loopback
from orchestrator.host.processes import python_module
from orchestrator.progress import Progress
from orchestrator.registry.schema import NOTHINK
from orchestrator.secrets import is_secret, setting_holds_a_secret
from orchestrator.serving.prepare import beside_servers
from orchestrator.serving.server import running_servers
from orchestrator.units import format_mib, listed

HEADER = "Written by `orchestrator export`."
_LOOPBACK = "127.0.0.1"
_PULL = "`orchestrator pull NAME` fetches them."


class Chosen(Struct, frozen=True):
    target: Target
    is_gated: bool
    standing: str

    @property
    def mark(self) -> str:
        return (
            f"{self.target.name} {self.standing}."
            if self.is_gated
            else f"NOT GATED: {self.target.name} {self.standing}."
        )


class Export(Struct, kw_only=True):
    format: str
    exported: list[str] = []
    not_gated: list[str] = []  # those of `exported`
    skipped: list[Skipped] = []
    missing: list[str] = []  # those of the models not exported that were named, or that the old file holds
    warnings: list[str] = []
    sets: list[list[str]] = []
    text: str = ""

    @property
    def passed(self) -> bool:
        return bool(self.exported) and not self.missing

    def include(self, one: Chosen) -> None:
        self.exported.append(one.target.name)
        if not one.is_gated:
            self.not_gated.append(one.target.name)


def wanted_names(project: Project, names: list[str]) -> list[str]:
    """Return the names, or those of all entries, each with its twin."""
    pairs = ((name, name.removesuffix(NOTHINK) + NOTHINK) for name in names or project.registry.entries)
    return list(dict.fromkeys(name for pair in pairs for name in pair))


def choose(project: Project, names: list[str], everything: bool, export: Export) -> list[Chosen]:
    """Those that are passed over go into `export`. A twin with no entry of its own is taken if it has been gated."""
    declared, chosen = project.registry.entries, []
    for name in wanted_names(project, names):
        is_implied = name not in declared and name not in names
        try:
            one = _judged(project, name)
        except BadInput as error:
            if name in names:
                raise
            export.skipped += [Skipped.by(name, error)] * (not is_implied)
            continue
        if one.is_gated or (everything and not is_implied):
            chosen.append(one)
        elif not is_implied:
            export.skipped.append(Skipped(name, f"It {one.standing}."))
    return chosen


def _judged(project: Project, name: str) -> Chosen:
    target, found = project.target(name), standing_of(project, name)
    if not is_loopback(target.knobs.host):  # clients come through the router, which has its own address and keys
        target = target.varied(host=_LOOPBACK)
    target.require_closed()
    if found is None:
        return Chosen(target, False, "has no verdict yet")
    if not found.passed:
        return Chosen(target, False, f"did not pass on {found.date}")
    if not found.is_current:
        doubt = "has changed" if found.is_outdated else "is not known to be unchanged"
        return Chosen(target, False, f"{doubt} since it passed on {found.date}")
    waiver = f", with {listed(found.waived)} waived" if found.waived else ""
    return Chosen(target, True, f"passed the gate on {found.date}{waiver}")


def bare_command(target: Target, allowance: Allowance | None = None) -> Command:
    """The server's own command, for a launcher that will install, download and convert nothing."""
    weights = target.known_weights()
    if target.installation is None or weights is None or any(part.missing for part in weights.parts):
        raise unusable("its engine or its weights are not here", _PULL)
    command = target.command(weights, allowance)
    if setting_holds_a_secret(command.argv):
        raise unusable("its flags hold a secret, which the file would show", "Use llama-swap with the guard.")
    if command.remote_ranks:
        raise unusable("it spans several machines, which only the guard can start")
    if any(
        word.startswith("<") and word.endswith(">") and word not in target.entry.extra_args for word in command.argv
    ):
        raise unusable("its command line is not known yet", _PULL)
    return command


def variables_of(command: Command) -> dict[str, str]:
    """Return the variables that may be written out: the entry's, and this shell's that bear on the run."""
    inherited = {} if command.runtime else carried_variables()
    variables = {name: value for name, value in command.engine_env.items() if name in inherited} | command.env
    return {name: value for name, value in variables.items() if not is_secret(name, value)}


def secret_variables_of(target: Target) -> dict[str, str]:
    """Return each secret variable that the server needs, and the one in the router's environment that must hold it."""
    own = {name: name for name, value in target.entry.env.items() if is_secret(name, value)}
    return own | target.engine.key_variables


def write_preset(chosen: list[Chosen], export: Export) -> None:
    """The router starts every model with its own program and variables, so all must have been gated with those."""
    sections: list[str] = []
    first: Target | None = None
    for one in chosen:
        target = one.target
        try:
            sections.append(preset.section(target.name, _arguments(target, first), [one.mark]))
        except BadInput as error:
            export.skipped.append(Skipped.by(target.name, error))
            continue
        first = first or target
        export.include(one)
        if target.entry.system_prompt:
            export.warnings.append(f"{target.name}: a preset cannot carry its system_prompt, so clients must send it")
    if first:
        header = [HEADER, "The router counts models, not memory, and nothing guards it. Start it with:"]
        header.append(f"  {_router(first)} --models-preset THIS_FILE --models-max 1")
        export.text = "\n".join(["".join(f"; {line}\n" for line in header), *sections])


def _arguments(target: Target, first: Target | None) -> list[str]:
    spec = target.entry.engine_spec
    if not isinstance(target.engine, preset.ENGINE) or spec.container_image:
        raise unusable("a preset is for a llama-server outside a container", "Use --to llama-swap.")
    if first and _router(first) != _router(target):
        raise unusable(
            f"its engine, env, key or allowed_origins is not that of {first.name}", "Name it in an export of its own."
        )
    return target.engine.from_anywhere(bare_command(target).argv[1:])


def _router(target: Target) -> str:
    """Return the start of the router's command. The router is what checks keys and origins."""
    command = bare_command(target)
    words = [f"{name}={shlex.quote(value)}" for name, value in variables_of(command).items()]
    # With :? a shell refuses to start it if the variable is not set.
    words += [f'{name}="${{{holder}:?}}"' for name, holder in secret_variables_of(target).items()]
    words.append(shlex.join([command.argv[0], *preset.router_flags(command.argv[1:])]))
    return printable(" ".join(words)).replace("\n", " ")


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
            tables[target.name] = llama_swap.table_of(_swappable(project, target, twin, view, remarks, guard))
        except BadInput as error:
            export.skipped += [Skipped.by(each.target.name, error) for each in both]
            continue
        views += [view] if view else []
        for each in both:
            export.include(each)
        export.warnings += [f"{target.name}: {text.rstrip('.')}" for text in (*doubts, *_warnings(target))]
    if tables:
        header, matrix = _routing(views, export, guard)
        slowest_s = max(one.target.entry.health_timeout_s for one in chosen)
        export.text = llama_swap.file_text([HEADER, _LISTEN, *header], tables, slowest_s) + matrix


def _paired(chosen: list[Chosen]) -> list[tuple[Chosen, Chosen | None]]:
    """A twin that differs only in not thinking is the same server, asked in another way."""
    by_name = {one.target.name: one for one in chosen}
    twins = {}
    for name, one in by_name.items():
        if (twin := by_name.get(name + NOTHINK)) and one.target.knobs.reasoning != "off":
            model = one.target.entry
            if replace(twin.target.entry, **{key: getattr(model, key) for key in _FREE_TO_DIFFER}) == model:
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
) -> llama_swap.Swappable:
    prompt, server = target.entry.system_prompt, None
    with suppress(*[OrchestratorError] * guard):
        server = _server(target, view)
    return llama_swap.Swappable(
        name=target.name,
        model_id=target.knobs.model_id,
        host=target.knobs.host,
        server=server,
        guard=_guard(project, target) if guard else None,
        twin=twin.target.name if twin else None,
        system_prompt=prompt if prompt and llama_swap.can_carry(prompt) else None,
        api_key_env=secret_variables_of(target).get(target.engine.key_variable),
        remarks=remarks,
    )


def _server(target: Target, view: View | None) -> llama_swap.Start:
    command = bare_command(target, Allowance.on(view[1], view[0].sizing) if view else None)
    argv = command.argv if command.runtime else target.engine.from_anywhere(command.argv)
    return llama_swap.Start(argv, variables_of(command), secret_variables_of(target))


def _guard(project: Project, target: Target) -> llama_swap.Start:
    address = f"--set=host={target.knobs.host}", f"--set=port={target.knobs.port}"
    argv = python_module("orchestrator", "serve", target.name, "--foreground", *address)
    variables = {name: value for name, value in environment_for(project).items() if name.isupper()}
    # `serve` refuses to start without a key that the entry names. One from this shell must be insisted on here.
    return llama_swap.Start(argv, variables, {} if target.entry.api_key_env else target.engine.key_variables)


def _warnings(target: Target) -> list[str]:
    model, warnings = target.entry, []
    if model.system_prompt:
        where = (
            "it is in the model's metadata"
            if llama_swap.can_carry(model.system_prompt)
            else "it cannot be written there"
        )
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
    return header, llama_swap.matrix_text(names, sets)


_KIND = "export"
_COMMENTS = {"llama-swap": "# {}", "preset": "; {}"}
_HOLDS = "This file holds:"


def export(
    project: Project,
    to: Literal["llama-swap", "preset"],
    names: list[str],
    progress: Progress,
    *,
    everything: bool,
    path: Path | None,
    box: Box | None,
    guard: bool,
) -> Export:
    """Export the entries. A file is left alone if the new one would lack a model that is named, or that it has now."""
    output = Output(path, _KIND, lambda data: is_sealed(data, _KIND)) if path else None
    done = Export(format=to)
    chosen = choose(project, names, everything, done)
    if to == "preset":
        write_preset(chosen, done)
    else:
        write_llama_swap(project, chosen, done, progress, box=box, guard=guard)

    due = [*names, *_models_in(output.old_bytes if output else b"")]
    done.missing = [name for name in wanted_names(project, names) if name in due and name not in done.exported]
    if done.text:
        done.warnings += left_behind_warnings()
        holds = _COMMENTS[to].format(" ".join([_HOLDS, *done.exported]))
        done.text = sealed(f"{done.text}{holds}\n", _KIND, _COMMENTS[to])
    if output and done.passed:
        # It may hold a system prompt, so it is no more readable than the registry.
        output.write(done.text.encode(), private=not project.path.stat().st_mode & 0o044)
    elif output:
        done.exported = []
        done.not_gated = []
    return done


def _models_in(old_export: bytes) -> list[str]:
    lines = re.findall(rf"^[#;] {_HOLDS}(.*)", old_export.decode(), re.MULTILINE)
    return " ".join(lines).split()
