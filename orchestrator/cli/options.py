"""Options that several verbs share."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypeVar

import typer

from orchestrator.causes import Cause
from orchestrator.errors import BadInput, OrchestratorError
from orchestrator.measure.suites import SUITES
from orchestrator.units import parse_count, parse_size

if TYPE_CHECKING:
    from orchestrator.app.project import Project
    from orchestrator.host.box import Box

T = TypeVar("T")

_NAME_HELP = "As `orchestrator list` shows it, or that with -nothink."


def complete_name(incomplete: str) -> list[str]:
    from orchestrator.app.project import Project

    with suppress(OrchestratorError):
        return [name for name in Project().registry.entries if name.startswith(incomplete)]
    return []


def _flag(name: str, help_text: str, metavar: str | None = None) -> Any:
    return typer.Option(name, help=help_text, metavar=metavar, show_default=False)


def _count(name: str, help_text: str, least: int = 1) -> Any:
    return typer.Option(name, help=help_text, metavar="N", min=least, show_default=False)


Name = Annotated[str, typer.Argument(metavar="NAME", help=_NAME_HELP, autocompletion=complete_name)]
OptionalName = Annotated[str | None, typer.Argument(metavar="[NAME]", help=_NAME_HELP, autocompletion=complete_name)]
Names = Annotated[list[str] | None, typer.Argument(metavar="[NAME]...", help=_NAME_HELP, autocompletion=complete_name)]

Json = Annotated[bool, _flag("--json", "Print one JSON object.")]
RegistryPath = Annotated[Path | None, _flag("--registry", "The registry, in place of the nearest models.toml.", "FILE")]
Set = Annotated[list[str] | None, _flag("--set", "Override a registry key for this command; repeatable.", "KEY=VALUE")]

BoxName = Annotated[str | None, _flag("--box", "Plan for gb10, halo, rtx5090 or [boxes.NAME].", "NAME")]
Memory = Annotated[str | None, _flag("--memory", "Plan for this much available memory.", "SIZE")]
Gpus = Annotated[list[str] | None, _flag("--gpu", "Plan for this card; repeat for more.", "SIZE")]
HostMemory = Annotated[str | None, _flag("--host-memory", "And for this much beside it.", "SIZE")]

Force = Annotated[bool, _flag("--force", "Go on though the fit or the gate says no. This can freeze the box.")]
IgnoreGate = Annotated[bool, _flag("--ignore-gate", "Go on though the gate says no; the fit still applies.")]
Replace = Annotated[bool, _flag("--replace", "Swap out our server on that port; a failed load brings it back.")]
HealthTimeout = Annotated[int | None, _count("--health-timeout", "Seconds to wait for the load.")]
Resume = Annotated[bool, _flag("--resume", "Carry on the latest such run, skipping what is done.")]
Detach = Annotated[bool, _flag("--detach", "Run in the background; follow it with status.")]
CarryOn = Annotated[Path | None, typer.Option("--carry-on", hidden=True)]  # for the process that --detach starts

Url = Annotated[str | None, _flag("--url", "Any OpenAI-compatible server, ending in /v1.", "URL")]
ModelId = Annotated[str | None, _flag("--model", "The model's id at that URL, if it lists several.", "ID")]
ApiKeyEnv = Annotated[str | None, _flag("--api-key-env", "The variable that holds the API key.", "VARIABLE")]
Spend = Annotated[bool, _flag("--spend", "Accept that a hosted API charges for this.")]
SelfHosted = Annotated[bool, _flag("--self-hosted", "The public address in --url is your own server.")]
Reasoning = Annotated[Literal["on", "off", "auto"], _flag("--reasoning", "What the server at --url should do.")]

CorpusName = Annotated[str | None, _flag("--corpus", "Which documents to ask about.", "|".join(SUITES))]
PromptTokens = Annotated[str | None, _flag("--prompt-tokens", "Length of the built-in documents, such as 16K.", "N")]
MaxTokens = Annotated[int | None, _count("--max-tokens", "The limit on each answer.")]
Advisory = Annotated[list[str] | None, _flag("--advisory", "Checks that only warn.", "A,B")]
Require = Annotated[list[str] | None, _flag("--require", "Checks that must pass, not warn or be skipped.", "A,B")]
Suites = Annotated[list[Path] | None, _flag("--suite", "Your own cases, as JSON Lines; repeatable.", "FILE")]
Baseline = Annotated[str | None, _flag("--baseline", "What `fidelity` holds the server to.", "NAME|FILE")]
KeepGoing = Annotated[bool, _flag("--keep-going", "Read the long documents though a check has already failed.")]
Regate = Annotated[bool, _flag("--regate", "Gate the server again, though this process has passed.")]
JsonSchema = Annotated[bool, _flag("--json-schema", "Hold answers to a JSON schema.")]
RequestTimeout = Annotated[int | None, _count("--timeout", "Seconds that a reply may make no progress.")]
Junit = Annotated[Path | None, _flag("--junit", "Also write the checks as JUnit XML.", "FILE")]

Preset = Annotated[Literal["quick", "full"] | None, _flag("--preset", "The grid to start from; quick by default.")]
Lengths = Annotated[str | None, _flag("--lengths", "Prompt lengths.", "1K,8K")]
Contents = Annotated[str | None, _flag("--contents", "Of prose, code, reasoning, json.", "A,B")]
Streams = Annotated[str | None, _flag("--streams", "Requests in flight at once.", "1,4")]
Repeats = Annotated[int | None, _count("--repeats", "Batches for each cell.")]
OutputTokens = Annotated[int | None, _count("--output-tokens", "Tokens for each request to generate.", 2)]


def find_project(registry: Path | None) -> "Project":
    """For a verb that must work whatever the registry holds, or that may change nothing."""
    from orchestrator.app.project import Project
    from orchestrator.cli.output import say

    project = Project(registry)
    if project.is_above:
        say((f"Using {project.path}", "dim"), stderr=True)
    return project


def open_project(registry: Path | None) -> "Project":
    project = find_project(registry)
    project.registry  # noqa: B018 - read now, so that every verb reports a mistake in it
    return project.remember()


def planned_box(
    project: "Project", name: str | None, memory: str | None, gpus: list[str] | None, host_memory: str | None
) -> "Box | None":
    from orchestrator.app import fit

    return fit.planned_box(
        project,
        name,
        memory_bytes=optional_size("--memory", memory),
        gpu_bytes=[parsed("--gpu", size, parse_size) for size in gpus or []],
        host_bytes=optional_size("--host-memory", host_memory),
    )


def overrides_from(assignments: list[str] | None) -> dict[str, Any]:
    from orchestrator.registry.overrides import parse_overrides

    return parse_overrides(assignments or [])


def words(text: str | None) -> list[str]:
    return [word.strip().lower() for word in (text or "").split(",") if word.strip()]


def parsed(flag: str, text: str, parse: Callable[[str], T]) -> T:
    try:
        return parse(text)
    except ValueError as error:
        raise BadInput(Cause.USAGE, f"{flag}: {error}.") from None


def total_size(flag: str, texts: list[str] | None) -> int | None:
    return sum(parsed(flag, text, parse_size) for text in texts) if texts else None


def optional_size(flag: str, text: str | None) -> int | None:
    return parsed(flag, text, parse_size) if text else None


def optional_count(flag: str, text: str | None) -> int | None:
    return positive_count(flag, text) if text else None


def positive_count(flag: str, text: str, most: int = 2**24) -> int:
    count = parsed(flag, text, parse_count)
    if not 0 < count <= most:
        raise BadInput(Cause.USAGE, f"{flag} cannot be {text}.", f"Give a number from 1 to {most:,}.")
    return count
