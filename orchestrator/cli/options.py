"""The options that several verbs share, and how their text becomes values.

Options that belong together are the fields of one `OptionGroup`. A verb takes the group as one parameter, and
`expand_groups` shows typer its fields instead:

    def probe(*, server: ServerOptions, gate: Annotated[GateOptions, only("max_tokens", "regate")]) -> int:
"""

import inspect
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypeVar, get_args, get_origin

import typer
from msgspec import Struct, structs

from orchestrator.causes import Cause
from orchestrator.cli.output import say
from orchestrator.errors import BadInput, OrchestratorError, did_you_mean
from orchestrator.measure.suites import SUITES
from orchestrator.units import parse_count, parse_size

if TYPE_CHECKING:
    from orchestrator.app.project import Project
    from orchestrator.app.run.plan import Remote, Request, Workload
    from orchestrator.app.run.record import RunResult
    from orchestrator.host.box import Box
    from orchestrator.measure.grid import Grid
    from orchestrator.serving.start import StartOptions

T = TypeVar("T")

_NAME_HELP = "An entry from `orchestrator list`. Add -nothink to turn its thinking off."
_MOST_STREAMS = 256
_LARGEST_COUNT = 2**24

_FOR_HOSTED_APIS = ("spend", "self_hosted")  # few need these options, so --help lists them last


class OptionGroup(Struct, frozen=True):
    """An OptionGroup holds options that belong together. Each field is annotated as a typer parameter."""


def only(*fields: str) -> tuple[str, ...]:
    """Name the fields of a group that a verb offers. The other fields keep their defaults."""
    return fields


def expand_groups(verb: Callable[..., int]) -> Callable[..., int]:
    """Return a function for typer that takes each field of the verb's option groups as a parameter of its own."""
    parameters: list[inspect.Parameter] = []
    groups: dict[str, tuple[type[OptionGroup], tuple[str, ...]]] = {}
    for parameter in inspect.signature(verb).parameters.values():
        kind = parameter.annotation
        offered = None
        if get_origin(kind) is Annotated:
            kind, offered = get_args(kind)
        if isinstance(kind, type) and issubclass(kind, OptionGroup):
            fields = inspect.signature(kind).parameters
            offered = offered or tuple(fields)
            groups[parameter.name] = (kind, offered)
            parameters += [fields[name].replace(kind=parameter.KEYWORD_ONLY) for name in offered]
        else:
            parameters.append(parameter)

    def call_with_groups(**values: Any) -> int:
        filled = {}
        for name, (group, field_names) in groups.items():
            filled[name] = group(**{field: values.pop(field) for field in field_names})
        return verb(**filled, **values)

    parameters.sort(key=lambda parameter: parameter.name in _FOR_HOSTED_APIS)
    call_with_groups.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    call_with_groups.__doc__ = verb.__doc__
    return call_with_groups


def option(flag: str, help_text: str, metavar: str | None = None) -> Any:
    """Declare a switch, or an option whose value --help shows as `metavar`."""
    return typer.Option(flag, help=help_text, metavar=metavar, show_default=False)


def count_option(flag: str, help_text: str, least: int = 1, most: int | None = None) -> Any:
    """Declare an option whose value is a whole number."""
    return typer.Option(flag, help=help_text, metavar="N", min=least, max=most, show_default=False)


def name_argument(metavar: str, help_text: str = _NAME_HELP) -> Any:
    """Declare an argument that the shell completes with the names of the registry's entries."""
    return typer.Argument(metavar=metavar, help=help_text, autocompletion=_complete_name)


def _complete_name(incomplete: str) -> list[str]:
    from orchestrator.app.project import Project

    with suppress(OrchestratorError):
        return [name for name in Project().registry.entries if name.startswith(incomplete)]
    return []


Name = Annotated[str, name_argument("NAME")]
OptionalName = Annotated[str | None, name_argument("[NAME]")]
Names = Annotated[list[str] | None, name_argument("[NAME]...")]

Json = Annotated[bool, option("--json", "Print one JSON object.")]
Assignments = Annotated[
    list[str] | None, option("--set", "Override a registry key for this command; repeatable.", "KEY=VALUE")
]
Force = Annotated[bool, option("--force", "Go on even if it does not fit or fails the gate. This can freeze the box.")]
StopFirst = Annotated[bool, option("--replace", "Stop your server that holds the port, and start it again at the end.")]
Resume = Annotated[bool, option("--resume", "Continue the latest run of this kind, skipping what is done.")]
Junit = Annotated[Path | None, option("--junit", "Also write the checks as JUnit XML.", "FILE")]
Lengths = Annotated[str | None, option("--lengths", "The prompt lengths to time, in tokens.", "1K,8K")]
OutputTokens = Annotated[int | None, count_option("--output-tokens", "Tokens for each request to generate.", least=2)]


class CommonOptions(OptionGroup, frozen=True):
    """These say which registry a verb uses, and whether it prints JSON."""

    registry: Annotated[
        Path | None, option("--registry", "The registry to use, in place of the nearest models.toml.", "FILE")
    ] = None
    as_json: Json = False

    def find_project(self) -> "Project":
        """Return the project without reading its registry or recording its use.

        This is for a verb that must work whatever the registry holds, or that must change nothing.
        """
        from orchestrator.app.project import Project

        project = Project(self.registry)
        if project.is_above:
            say((f"Using {project.path}", "dim"), stderr=True)
        return project

    def open_project(self) -> "Project":
        """Return the project, and raise if its registry has a mistake."""
        project = self.find_project()
        project.registry  # noqa: B018 - read now, so that every verb reports a mistake in it
        return project.remember()


class BoxOptions(OptionGroup, frozen=True):
    """These describe a box to plan for, in place of this machine."""

    box_name: Annotated[
        str | None, option("--box", "Plan for another box: gb10, halo, rtx5090 or one in the registry.", "NAME")
    ] = None
    memory: Annotated[str | None, option("--memory", "Plan for this much available memory.", "SIZE")] = None
    gpus: Annotated[
        list[str] | None, option("--gpu", "Plan for a GPU with this much memory; repeat for more GPUs.", "SIZE")
    ] = None
    host_memory: Annotated[
        str | None, option("--host-memory", "Plan for this much system memory beside the GPUs.", "SIZE")
    ] = None

    def planned_box(self, project: "Project") -> "Box | None":
        """Return the box that the options describe, or None if none of them is given."""
        from orchestrator.app.fit import planned_box

        return planned_box(
            project,
            self.box_name,
            memory_bytes=_optional_size("--memory", self.memory),
            gpu_bytes=[parse_value("--gpu", size, parse_size) for size in self.gpus or []],
            host_bytes=_optional_size("--host-memory", self.host_memory),
        )


class ServerOptions(OptionGroup, frozen=True):
    """These say which server to measure: an entry's, or any server at a URL."""

    name: OptionalName = None
    url: Annotated[
        str | None, option("--url", "In place of NAME: any OpenAI-compatible server, ending in /v1.", "URL")
    ] = None
    model: Annotated[str | None, option("--model", "The model's id at --url, if it lists several.", "ID")] = None
    api_key_env: Annotated[
        str | None, option("--api-key-env", "The environment variable that holds the key for --url.", "VARIABLE")
    ] = None
    spend: Annotated[bool, option("--spend", "Accept that a hosted API at --url charges for this.")] = False
    self_hosted: Annotated[bool, option("--self-hosted", "The public address in --url is your own server.")] = False

    def remote(self, speculative: str | None = None, **claimed: Any) -> "Remote | None":
        """Return the server at --url, or None if an entry is named instead.

        `claimed` is what the user says about that server, as fields of `Claims`.
        """
        from orchestrator.app.run.plan import Remote
        from orchestrator.endpoint.reply import endpoint_from_url
        from orchestrator.measure.gate.evidence import Claims

        claims = Claims(**claimed)
        if self.url and not self.name:
            remote = Remote(endpoint=endpoint_from_url(self.url, self.model or "", self.api_key_env), claims=claims)
            return remote.for_measuring(spend=self.spend, self_hosted=self.self_hosted, speculative=speculative)
        if not self.name or self.url or self.model:
            raise BadInput(Cause.USAGE, "Give either NAME or --url.", "`orchestrator list` shows the names.")
        if self.api_key_env or claims != Claims():
            hint = f"For {self.name}, set it in the registry."
            raise BadInput(Cause.USAGE, "That option describes a server at --url.", hint)
        return None


class SeveralServerOptions(ServerOptions, frozen=True):
    """These say which servers to measure, one after another: those of some entries or of all, or one at a URL."""

    names: Names = None
    every_entry: Annotated[bool, option("--all", "In place of NAME: every entry, one after another.")] = False
    resume: Resume = False

    def remote(self, speculative: str | None = None, **claimed: Any) -> "Remote | None":
        if self.every_entry and (self.names or self.url):
            raise BadInput(Cause.USAGE, "--all takes no NAME and no --url.", "Give only one of the three.")
        named = ", ".join(self.names or [])
        if self.every_entry or (self.resume and not named and not self.url):
            named = "each entry"
        return ServerOptions.remote(structs.replace(self, name=named), speculative, **claimed)

    def gives_a_table(self, run: "RunResult") -> bool:
        """Return True if a run is shown as that of several entries. With --all it always is, for programs' sake."""
        return self.every_entry or len(run.entries) > 1

    def entry_names(self, project: "Project", *, needs_text: bool) -> list[str]:
        """Return each name once. With `needs_text`, --all leaves out the entries that generate none."""
        from orchestrator.registry.schema import VECTOR_KINDS

        if not self.every_entry:
            return list(dict.fromkeys(self.names or []))
        entries = list(project.registry.entries.values())
        if needs_text:
            entries = [entry for entry in entries if entry.kind not in VECTOR_KINDS]
        if not entries:
            message = f"{project.path} has no entry that this verb can measure."
            raise BadInput(Cause.USAGE, message, "Add one with `orchestrator add`.")
        return [entry.name for entry in entries]


SeveralServers = Annotated[
    SeveralServerOptions, only("names", "every_entry", "resume", "url", "model", "api_key_env", "spend", "self_hosted")
]


class GateOptions(OptionGroup, frozen=True):
    """These change what the gate asks and how it judges, and say when it runs."""

    corpus: Annotated[str | None, option("--corpus", "Which documents to ask about.", "|".join(SUITES))] = None
    prompt_tokens: Annotated[
        str | None, option("--prompt-tokens", "The length of the built-in documents, such as 16K.", "N")
    ] = None
    max_tokens: Annotated[int | None, count_option("--max-tokens", "The most tokens that an answer may take.")] = None
    json_schema: Annotated[bool, option("--json-schema", "Have the server constrain answers to a JSON schema.")] = False
    suites: Annotated[
        list[Path] | None, option("--suite", "Your own test cases, as JSON Lines; repeatable.", "FILE")
    ] = None
    clients: Annotated[
        list[str] | None, option("--client", "Coding agents to speak as, such as claude-code,pi.", "A,B")
    ] = None
    baseline: Annotated[
        str | None, option("--baseline", "The recorded baseline that the fidelity check compares with.", "NAME|FILE")
    ] = None
    advisory: Annotated[list[str] | None, option("--advisory", "Checks that only warn when they fail.", "A,B")] = None
    require: Annotated[
        list[str] | None, option("--require", "Checks that must pass, and may not warn or be skipped.", "A,B")
    ] = None
    keep_going: Annotated[
        bool, option("--keep-going", "Go on to the long documents even if a check has already failed.")
    ] = False
    timeout: Annotated[int | None, count_option("--timeout", "Seconds to wait for a reply that has stalled.")] = None
    ignore_gate: Annotated[bool, option("--ignore-gate", "Go on even if the gate fails. It must still fit.")] = False
    regate: Annotated[bool, option("--regate", "Run the gate again, even if this server has passed it.")] = False

    def changed_settings(self) -> dict[str, Any]:
        """Return the keys of the entry's gate table that these options override."""
        from orchestrator.app import baselines

        settings: dict[str, Any] = {}
        if self.corpus:
            if self.corpus not in SUITES:
                raise BadInput(Cause.USAGE, f"There is no corpus {self.corpus}.", did_you_mean(self.corpus, SUITES))
            settings["corpus"] = self.corpus
        if self.prompt_tokens:
            settings["prompt_tokens"] = _positive_count("--prompt-tokens", self.prompt_tokens)
        if self.max_tokens:
            settings["max_tokens"] = self.max_tokens
        if self.json_schema:
            settings["json_schema"] = True
        if self.suites:  # absolute, since the run may be resumed from another folder
            settings["suites"] = [str(path.expanduser().absolute()) for path in self.suites]
        if self.clients:  # an empty name is kept, so that it is refused
            settings["clients"] = split_commas(",".join(self.clients)) or ("",)
        if self.baseline == "":
            hint = "Give an entry's name or a file, or leave the flag out."
            raise BadInput(Cause.USAGE, "--baseline is empty.", hint)
        if self.baseline:
            settings["baseline"] = baselines.from_here(self.baseline)
        if self.advisory:
            settings["advisory"] = split_commas(",".join(self.advisory))
        if self.require:
            settings["require"] = split_commas(",".join(self.require))
        if self.keep_going:
            settings["keep_going"] = True
        if self.timeout:
            settings["request_timeout_s"] = self.timeout
        return settings


class LaunchOptions(OptionGroup, frozen=True):
    """These say how an entry's server is started."""

    replace: Annotated[
        bool, option("--replace", "Stop your server that holds the port. If this load fails, it is started again.")
    ] = False
    force: Force = False
    health_timeout: Annotated[
        int | None, count_option("--health-timeout", "Seconds to wait for the model to load.")
    ] = None
    assignments: Assignments = None

    def start_options(self, detach: bool = False) -> "StartOptions":
        from orchestrator.serving.start import StartOptions

        return StartOptions(force=self.force, replace=self.replace, detach=detach, health_timeout_s=self.health_timeout)


# A verb that only measures a server takes the time that a load may need from the registry.
LaunchToMeasure = Annotated[LaunchOptions, only("replace", "force", "assignments")]


class LongRunOptions(OptionGroup, frozen=True):
    """These let a long run go on in the background, or after a break."""

    detach: Annotated[bool, option("--detach", "Run in the background; follow it with `status`.")] = False
    resume: Resume = False
    # The run's folder. Only the process that --detach starts is given this option.
    carry_on: Annotated[Path | None, typer.Option("--carry-on", hidden=True)] = None


class GridOptions(OptionGroup, frozen=True):
    """These say which speeds a benchmark measures."""

    preset: Annotated[
        Literal["quick", "full"] | None, option("--preset", "The speed grid to start from; quick by default.")
    ] = None
    lengths: Lengths = None
    contents: Annotated[
        str | None, option("--contents", "The kinds of prompt: prose, code, reasoning or json.", "A,B")
    ] = None
    streams: Annotated[str | None, option("--streams", "How many requests to send at once.", "1,4")] = None
    repeats: Annotated[int | None, count_option("--repeats", "How many times to measure each combination.")] = None
    output_tokens: OutputTokens = None

    def grid(self, seed: int | None = None) -> "Grid | None":
        """Return the grid that the options describe, or None if none of them is given."""
        from orchestrator.measure.grid import CONTENTS, PRESETS

        contents = tuple(split_commas(self.contents))
        for content in contents:
            if content not in CONTENTS:
                raise BadInput(Cause.USAGE, f"There is no content {content}.", did_you_mean(content, CONTENTS))
        changes = _given(
            lengths=_positive_counts("--lengths", self.lengths),
            contents=contents,
            streams=_positive_counts("--streams", self.streams, _MOST_STREAMS),
            repeats=self.repeats,
            output_tokens=self.output_tokens,
            seed=seed,
        )
        if not self.preset and not changes:
            return None
        return structs.replace(PRESETS[self.preset or "quick"], **changes)


class WorkloadOptions(OptionGroup, frozen=True):
    """These say which requests a trial or a bisection times."""

    lengths: Lengths = None
    streams: Annotated[
        int | None, count_option("--streams", "How many requests to send at once.", most=_MOST_STREAMS)
    ] = None
    repeats: Annotated[int | None, count_option("--repeats", "Rounds of requests in each load.", least=2)] = None
    output_tokens: OutputTokens = None

    def workload(self, goal: str | None) -> "Workload":
        from orchestrator.app.run.plan import Workload
        from orchestrator.measure.tuning import Goal

        changes = _given(
            lengths=_positive_counts("--lengths", self.lengths),
            streams=self.streams,
            repeats=self.repeats,
            output_tokens=self.output_tokens,
        )
        return Workload(goal=Goal(goal or Goal.REQUEST), **changes)


def build_request(
    *names: str | None, launch: LaunchOptions, gate: GateOptions, remote: "Remote | None" = None
) -> "Request":
    """Return the request that a run starts from. A name that was not given is None, and is left out."""
    from orchestrator.app.run.plan import Request

    return Request(
        names=[name for name in names if name],
        remote=remote,
        gate_overrides=gate.changed_settings(),
        overrides=overrides_from(launch.assignments),
        ignore_gate=gate.ignore_gate,
        regate=gate.regate,
        start=launch.start_options(),
    )


def overrides_from(assignments: list[str] | None) -> dict[str, Any]:
    """Return the registry keys and values that --set gives."""
    from orchestrator.registry.overrides import parse_overrides

    return parse_overrides(assignments or [])


def require_names(names: list[str] | None) -> list[str]:
    """Return the names, and raise if there is none."""
    if not names:
        raise BadInput(Cause.USAGE, "Which model?", "Give a NAME from `orchestrator list`.")
    return names


def split_commas(text: str | None) -> list[str]:
    """Return the words of a list such as "a, B", in lower case."""
    return [word.strip().lower() for word in (text or "").split(",") if word.strip()]


def parse_value(flag: str, text: str, parse: Callable[[str], T]) -> T:
    """Return the parsed text, or raise BadInput that names the flag."""
    try:
        return parse(text)
    except ValueError as error:
        raise BadInput(Cause.USAGE, f"{flag}: {error}.") from None


def optional_count(flag: str, text: str | None) -> int | None:
    """Return a positive count such as 16K, or None if the flag was not given."""
    if text is None:
        return None
    return _positive_count(flag, text)


def _optional_size(flag: str, text: str | None) -> int | None:
    if not text:
        return None
    return parse_value(flag, text, parse_size)


def _positive_count(flag: str, text: str, most: int = _LARGEST_COUNT) -> int:
    count = parse_value(flag, text, parse_count)
    if not 0 < count <= most:
        raise BadInput(Cause.USAGE, f"{flag} cannot be {text}.", f"Give a number from 1 to {most:,}.")
    return count


def _positive_counts(flag: str, text: str | None, most: int = _LARGEST_COUNT) -> tuple[int, ...]:
    return tuple(_positive_count(flag, word, most) for word in split_commas(text))


def _given(**values: Any) -> dict[str, Any]:
    """Return the values that the user gave, leaving out None and empty tuples."""
    return {name: value for name, value in values.items() if value not in (None, ())}
