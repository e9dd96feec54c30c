"""Write gated entries as a router's file: a preset for llama-server's own router, or llama-swap's YAML."""

import re
import shlex
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from orchestrator.app.project import Project
from orchestrator.app.variables import carried_variables, environment_for, left_behind_warnings
from orchestrator.app.verdicts import Verdicts
from orchestrator.configs import llama_swap_export, preset
from orchestrator.configs.llama_swap_neighbour import Neighbour, read_neighbour
from orchestrator.configs.original import Skipped
from orchestrator.engines.command import Command
from orchestrator.engines.flags import not_importable
from orchestrator.engines.sizing import Allowance
from orchestrator.engines.target import Target
from orchestrator.errors import BadInput, OrchestratorError
from orchestrator.files import Output, is_sealed, printable, with_seal
from orchestrator.fit.sets import largest_sets
from orchestrator.fit.sized import Sized, on_one_box, size_target
from orchestrator.fit.verdict import judge
from orchestrator.host.box import Box
from orchestrator.host.ports import is_loopback
from orchestrator.host.processes import python_module
from orchestrator.progress import Progress
from orchestrator.registry.schema import NOTHINK
from orchestrator.reports.cards.verdict_log import Standing
from orchestrator.runs.records import fingerprint
from orchestrator.secrets import is_secret, setting_holds_a_secret
from orchestrator.serving.prepare import beside_servers
from orchestrator.serving.server import running_servers
from orchestrator.units import format_list, format_mib

_KIND = "export"
_COMMENTS = {"llama-swap": "# {}", "preset": "; {}"}
_HEADER = "Written by `orchestrator export`."
_HOLDS = "This file holds:"
_LISTEN = "Start llama-swap with -listen 127.0.0.1:8080, or give it apiKeys: left alone, it is open to the network."
_NO_ROUTING = "This file has no routing, so that it merges with yours. llama-swap runs its models one at a time."
_PULL = "`orchestrator pull NAME` fetches them."
_LOOPBACK = "127.0.0.1"
_MANY_SETS = 1000
# A twin that differs in these keys alone can be served with no second load.
_FREE_TO_DIFFER = ("name", "where", "primary", "aliases", "gate", "reasoning", "reasoning_beats_args")

_SizedOnBox = tuple[Sized, Box]


class Export(Struct, kw_only=True):
    """An Export is the text of a router's file, with what it holds and what was left out."""

    format: str
    exported: list[str] = []
    not_gated: list[str] = []  # the exported entries that have no current pass
    skipped: list[Skipped] = []
    missing: list[str] = []  # the entries that were named, or that the old file holds, and that were not exported
    warnings: list[str] = []
    sets: list[list[str]] = []
    text: str = ""

    @property
    def passed(self) -> bool:
        return bool(self.exported) and not self.missing


def export_entries(
    project: Project,
    to: Literal["llama-swap", "preset"],
    names: list[str],
    progress: Progress,
    *,
    everything: bool,
    path: Path | None,
    box: Box | None,
    guard: bool,
    standalone: bool = False,
    beside: Path | None = None,
) -> Export:
    """Export the entries. A file is left alone if the new one would lack an entry that is named, or that it has now.

    A `standalone` file for llama-swap has settings and routing that cannot be merged with another's. `beside` is the
    user's own file, whose names the export keeps clear of.
    """
    output = Output(path, _KIND, lambda data: is_sealed(data, _KIND)) if path else None
    exporter = _Exporter(project, Export(format=to), read_neighbour(beside) if beside else Neighbour())
    targets = exporter.choose(names, everything=everything)
    if to == "preset":
        exporter.write_preset(targets)
    else:
        exporter.write_llama_swap(targets, progress, box=box, guard=guard, standalone=standalone)

    result = exporter.result
    due = list(names)
    if output:
        due += _entries_in(output.old_bytes)
    result.missing = [name for name in _with_twins(project, names) if name in due and name not in result.exported]
    if result.text:
        result.warnings += left_behind_warnings()
        holds = _COMMENTS[to].format(" ".join([_HOLDS, *result.exported]))
        result.text = with_seal(f"{result.text}{holds}\n", _KIND, _COMMENTS[to])
    if output and result.passed:
        # It may hold a system prompt, so it is no more readable than the registry.
        others_may_read = project.path.stat().st_mode & 0o044
        output.write(result.text.encode(), private=not others_may_read)
    elif output:
        result.exported = []
        result.not_gated = []
    return result


class _Exporter:
    """This fills in an Export: it chooses the entries, and writes them in one of the formats."""

    def __init__(self, project: Project, result: Export, neighbour: Neighbour) -> None:
        self.result = result
        self._neighbour = neighbour
        self._project = project
        self._standings: dict[str, Standing | None] = {}
        self._boxes: dict[str, Box] = {}

    def choose(self, names: list[str], *, everything: bool) -> list[Target]:
        """Return the targets to export. A twin with no entry of its own is taken only if it has been gated."""
        verdicts = Verdicts(self._project)
        targets = []
        for name in _with_twins(self._project, names):
            is_implied = name not in self._project.registry.entries and name not in names
            if is_implied and verdicts.newest_on(name) is None:
                continue
            try:
                target = self._project.target(name)
                self._standings[name] = verdicts.standing_of(target)
                target.require_ready()
                target = _behind_a_router(target)
            except BadInput as error:
                if name in names:
                    raise
                if not is_implied:
                    self.result.skipped.append(Skipped.by(name, error))
                continue
            standing = self._standings[name]
            if not is_gated(standing) and (is_implied or not everything):
                self.result.skipped.append(Skipped(name, f"It {standing_in_words(standing)}."))
            elif name in self._neighbour.names:
                reason = f"{self._neighbour.label} has that name, and llama-swap takes each once. Remove it there."
                self.result.skipped.append(Skipped(name, reason))
            else:
                targets.append(target)
        return targets

    def write_preset(self, targets: list[Target]) -> None:
        """Write a preset. Its router starts every entry with one program and one environment, which all must share."""
        sections = []
        first: Target | None = None
        aliases = self._usable_aliases(targets, preset.can_carry)
        for target in targets:
            try:
                arguments = _preset_arguments(target, first)
                sections.append(preset.section(target.name, arguments, [self._mark(target)], aliases[target.name]))
            except BadInput as error:
                self.result.skipped.append(Skipped.by(target.name, error))
                continue
            first = first or target
            self._include(target)
            if target.entry.system_prompt:
                warning = f"{target.name}: a preset cannot carry its system_prompt, so clients must send it"
                self.result.warnings.append(warning)
        if first:
            header = [
                _HEADER,
                "The router counts models, not memory, and nothing guards it. Start it with:",
                f"  {_router_command(first)} --models-preset THIS_FILE --models-max 1",
            ]
            comments = "".join(f"; {line}\n" for line in header)
            self.result.text = "\n".join([comments, *sections])

    def write_llama_swap(
        self, targets: list[Target], progress: Progress, *, box: Box | None, guard: bool, standalone: bool
    ) -> None:
        """Write llama-swap's file. Only a standalone one lets the entries that fit together run together."""
        aliases = self._usable_aliases(targets, llama_swap_export.can_carry)
        tables: dict[str, dict[str, Any]] = {}
        all_sized = []
        for target, twin in _paired_with_twins(targets):
            served = [target, twin] if twin else [target]
            progress.working(f"{target.name}: checking the fit")
            sized, doubts = self._sized_alone(target, box)
            remarks = [self._mark(each) for each in served] + doubts
            try:
                swappable = _swappable(self._project, target, twin, sized, remarks, aliases, guard=guard)
                tables[target.name] = llama_swap_export.table_of(swappable)
            except BadInput as error:
                self.result.skipped += [Skipped.by(each.name, error) for each in served]
                continue
            if sized:
                all_sized.append(sized)
            for each in served:
                self._include(each)
            for warning in doubts + _llama_swap_warnings(target):
                self.result.warnings.append(f"{target.name}: {warning.rstrip('.')}")
        if not tables:
            return

        slowest_s = max(target.entry.health_timeout_s for target in targets if target.name in tables)
        header, matrix = self._routing(all_sized, guard=guard)
        if standalone:
            settings = f"{llama_swap_export.timeout_setting(slowest_s)}\n{matrix}"
            if (count := len(self.result.sets)) > _MANY_SETS:
                self.result.warnings.append(f"there are {count:,} sets, which llama-swap may refuse: name fewer models")
        else:
            warnings = self._merging_warnings(slowest_s)
            self.result.warnings += warnings
            header = [_NO_ROUTING, *(_one_line(f"Warning: {warning}.") for warning in warnings)]
            settings = ""
        self.result.text = llama_swap_export.file_text([_HEADER, _LISTEN, *header], tables) + settings

    def _usable_aliases(self, targets: list[Target], can_carry: Callable[[str], bool]) -> dict[str, list[str]]:
        """Return each target's aliases, without those over which a router would refuse to start.

        An alias that two entries claim goes to neither, since its clients might get the wrong model unawares.
        """
        claims = Counter(name for target in targets for name in target.entry.served_names)
        usable: dict[str, list[str]] = {}
        for target in targets:
            usable[target.name] = []
            for alias in target.entry.served_names[1:]:
                if claims[alias] > 1:
                    reason = "another entry has that name too"
                elif alias in self._neighbour.names:
                    reason = f"{self._neighbour.label} has that name"
                elif not can_carry(alias):
                    reason = "this format cannot hold it"
                else:
                    usable[target.name].append(alias)
                    continue
                self.result.warnings.append(f"{target.name}: its alias {alias} is left out, since {reason}")
        return usable

    def _merging_warnings(self, slowest_s: float) -> list[str]:
        """Return what the user must know of a file that leaves llama-swap's settings and routing to their own."""
        neighbour = self._neighbour
        warnings = []
        if any(len(together) > 1 for together in self.result.sets):
            warnings.append("some models fit together, but run one at a time: only a --standalone file has routing")
        if neighbour.health_timeout_s < slowest_s:
            setting = llama_swap_export.timeout_setting(slowest_s)
            warnings.append(f"llama-swap ends a slow load unless {neighbour.label} has `{setting}` or more")
        for group in neighbour.sharing_groups:
            warnings.append(
                f"the group {group} of {neighbour.label} runs beside these models, and may not fit with them"
            )
        return warnings

    def _sized_alone(self, target: Target, planned: Box | None) -> tuple[_SizedOnBox | None, list[str]]:
        """Size a target by itself. The list has a sentence on why it may not load, if that is so."""
        try:
            box = planned or self._box_seen_by(target)
            has_passed = is_gated(self._standings[target.name])  # then its engine has taken these very flags
            sized = size_target(target, box, check_flags=not has_passed)
        except OrchestratorError as error:
            return None, [f"It could not be sized: {error.message}"]
        fit = judge([sized.sizing], box)
        if fit.passed:
            return (sized, box), []
        doubt = "does not fit" if fit.verdict == "no" else "may not fit"
        return (sized, box), [f"It {doubt}: it {fit.summary}."]

    def _box_seen_by(self, target: Target) -> Box:
        """Return this box with none of our servers loaded, since llama-swap will be the one to load them.

        Entries with the same engine and variables see the same devices, so the engine is asked once for them all.
        """
        viewpoint = fingerprint(target.entry.engine_spec, target.entry.env)
        if viewpoint not in self._boxes:
            self._boxes[viewpoint] = beside_servers(target.read_box(), running_servers())
        return self._boxes[viewpoint]

    def _routing(self, all_sized: list[_SizedOnBox], *, guard: bool) -> tuple[list[str], str]:
        """Return lines for the header, and the matrix of sets. A tight set is allowed only under the guard."""
        if not all_sized:
            return [], ""
        sized, box = on_one_box(all_sized)
        names = [each.target.name for each in sized]
        sets = largest_sets([each.sizing for each in sized], box, tight=guard)
        for fitting_set in sets:
            self.result.sets.append([names[position] for position in fitting_set.members])

        pools = ", ".join(f"{pool.name} {format_mib(pool.available_mib)}" for pool in box.pools)
        header = [_one_line(f"The sets fit {box.name}, with this much available: {pools}.")]
        if any(fitting_set.is_tight for fitting_set in sets):
            header.append(
                "A tight set has no room for all that grows later. If memory runs out, the guard stops a model."
            )
        return header, llama_swap_export.matrix_text(names, sets)

    def _include(self, target: Target) -> None:
        self.result.exported.append(target.name)
        if not is_gated(self._standings[target.name]):
            self.result.not_gated.append(target.name)

    def _mark(self, target: Target) -> str:
        return mark_of(target.name, self._standings[target.name])


def _with_twins(project: Project, names: list[str]) -> list[str]:
    """Return the names, or those of all entries, each with its twin."""
    with_twins = []
    for name in names or project.registry.entries:
        with_twins += [name, name.removesuffix(NOTHINK) + NOTHINK]
    return list(dict.fromkeys(with_twins))


def _one_line(text: str) -> str:
    return " ".join(printable(text).split())


def _entries_in(old_export: bytes) -> list[str]:
    lines = re.findall(rf"^[#;] {_HOLDS}(.*)", old_export.decode(), re.MULTILINE)
    return " ".join(lines).split()


def _behind_a_router(target: Target) -> Target:
    """Return the target on loopback, since clients come through the router, which has its own address and keys."""
    if not is_loopback(target.knobs.host):
        target = target.varied(host=_LOOPBACK)
    target.require_closed()
    return target


def mark_of(name: str, standing: Standing | None) -> str:
    """Return the comment that stands above an entry in an exported file."""
    sentence = f"{name} {standing_in_words(standing)}."
    return sentence if is_gated(standing) else f"NOT GATED: {sentence}"


def is_gated(standing: Standing | None) -> bool:
    return standing is not None and standing.verdict.passed and standing.is_current


def standing_in_words(standing: Standing | None) -> str:
    """Return a clause that follows an entry's name, such as "did not pass on 2026-12-01"."""
    if standing is None:
        return "has no verdict yet"
    verdict = standing.verdict
    if not (verdict.gate or verdict.failure):
        return "has no known verdict, since its records are damaged"
    if not verdict.passed:
        return f"did not pass on {verdict.date}"
    if standing.is_outdated:
        return f"has changed since it passed on {verdict.date}"
    if not standing.is_current:
        return f"is not known to be unchanged since it passed on {verdict.date}"
    if verdict.waived:
        return f"passed the gate on {verdict.date}, with {format_list(verdict.waived)} waived"
    return f"passed the gate on {verdict.date}"


def _bare_command(target: Target, allowance: Allowance | None = None) -> Command:
    """Return the server's own command, for a router that will install, download and convert nothing."""
    weights = target.known_weights()
    if target.installation is None or weights is None or any(part.missing for part in weights.parts):
        raise not_importable("its engine or its weights are not here", _PULL)
    command = target.command(weights, allowance)
    if setting_holds_a_secret(command.argv):
        raise not_importable("its flags hold a secret, which the file would show", "Use llama-swap with the guard.")
    if command.remote_ranks:
        raise not_importable("it spans several machines, which only the guard can start")
    for word in command.argv:
        is_a_placeholder = word.startswith("<") and word.endswith(">")
        if is_a_placeholder and word not in target.entry.extra_args:
            raise not_importable("its command line is not known yet", _PULL)
    return command


def _variables_of(command: Command) -> dict[str, str]:
    """Return the variables that may be written out: the entry's, and this shell's that bear on the run."""
    inherited = {} if command.runtime else carried_variables()
    variables = {name: value for name, value in command.engine_env.items() if name in inherited} | command.env
    return {name: value for name, value in variables.items() if not is_secret(name, value)}


def _secret_variables_of(target: Target) -> dict[str, str]:
    """Return each secret variable that the server needs, and the one in the router's environment that must hold it."""
    own = {name: name for name, value in target.entry.env.items() if is_secret(name, value)}
    return own | target.engine.key_variables


def _preset_arguments(target: Target, first: Target | None) -> list[str]:
    if not isinstance(target.engine, preset.ENGINE) or target.entry.engine_spec.container_image:
        raise not_importable("a preset is for a llama-server outside a container", "Use --to llama-swap.")
    if first and _router_command(first) != _router_command(target):
        reason = f"its engine, env, key or allowed_origins is not that of {first.name}"
        raise not_importable(reason, "Name it in an export of its own.")
    _, flags = _program_and_flags(_bare_command(target).argv)
    return target.engine.from_anywhere(flags)


def _router_command(target: Target) -> str:
    """Return the start of the command of a preset's router. The router is what checks keys and origins."""
    command = _bare_command(target)
    words = [f"{name}={shlex.quote(value)}" for name, value in _variables_of(command).items()]
    # With :? a shell refuses to start it if the variable is not set.
    words += [f'{name}="${{{holder}:?}}"' for name, holder in _secret_variables_of(target).items()]
    program, flags = _program_and_flags(command.argv)
    words.append(shlex.join([*program, *preset.router_flags(flags)]))
    return printable(" ".join(words)).replace("\n", " ")


def _program_and_flags(argv: list[str]) -> tuple[list[str], list[str]]:
    """Split a command line before its first flag. The program may be two words, as in `llama serve`."""
    first_flag = next(index for index, word in enumerate(argv) if word.startswith("-"))
    return argv[:first_flag], argv[first_flag:]


def _paired_with_twins(targets: list[Target]) -> list[tuple[Target, Target | None]]:
    """Return each target with its twin, or with None. A twin is paired if one server can serve both.

    A paired twin is not listed again.
    """
    by_name = {target.name: target for target in targets}
    twins = {}
    for target in targets:
        twin = by_name.get(target.name + NOTHINK)
        if twin is None or target.knobs.reasoning == "off":
            continue
        own_values = {key: getattr(target.entry, key) for key in _FREE_TO_DIFFER}
        if replace(twin.entry, **own_values) == target.entry:
            twins[target.name] = twin
    paired_names = {twin.name for twin in twins.values()}
    return [(target, twins.get(target.name)) for target in targets if target.name not in paired_names]


def _swappable(
    project: Project,
    target: Target,
    twin: Target | None,
    sized: _SizedOnBox | None,
    remarks: list[str],
    aliases: dict[str, list[str]],
    *,
    guard: bool,
) -> llama_swap_export.Swappable:
    try:
        server = _server_start(target, sized)
    except OrchestratorError:
        if not guard:  # the guard starts the server itself, and needs no bare command
            raise
        server = None
    prompt = target.entry.system_prompt
    return llama_swap_export.Swappable(
        name=target.name,
        model_id=target.knobs.model_id,
        host=target.knobs.host,
        server=server,
        guard=_guard_start(project, target) if guard else None,
        aliases=aliases[target.name],
        twin_names=[twin.name, *aliases[twin.name]] if twin else [],
        slots=target.knobs.slots,
        system_prompt=prompt if prompt and llama_swap_export.can_carry(prompt) else None,
        api_key_env=_secret_variables_of(target).get(target.engine.key_variable),
        remarks=remarks,
    )


def _server_start(target: Target, sized_on_box: _SizedOnBox | None) -> llama_swap_export.Start:
    allowance = None
    if sized_on_box:
        sized, box = sized_on_box
        allowance = Allowance.on(box, sized.sizing)
    command = _bare_command(target, allowance)
    argv = command.argv if command.runtime else target.engine.from_anywhere(command.argv)
    return llama_swap_export.Start(argv, _variables_of(command), _secret_variables_of(target))


def _guard_start(project: Project, target: Target) -> llama_swap_export.Start:
    address = [f"--set=host={target.knobs.host}", f"--set=port={target.knobs.port}"]
    argv = python_module("orchestrator", "serve", target.name, "--foreground", *address)
    variables = {name: value for name, value in environment_for(project).items() if name.isupper()}
    # `serve` refuses to start without a key that the entry names. One from this shell must be insisted on here.
    secret_variables = {} if target.entry.api_key_env else target.engine.key_variables
    return llama_swap_export.Start(argv, variables, secret_variables)


def _llama_swap_warnings(target: Target) -> list[str]:
    warnings = []
    if prompt := target.entry.system_prompt:
        where = "it is in the model's metadata" if llama_swap_export.can_carry(prompt) else "it cannot be written there"
        warnings.append(f"llama-swap adds no system_prompt to requests, so clients must send it; {where}")
    if variable := target.engine.api_key_env:
        warnings.append(f"llama-swap must have {variable} in its environment, and clients must send that key")
    return warnings
