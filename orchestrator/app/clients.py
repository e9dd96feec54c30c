"""Carry out `clients`: examine coding agents on a stand-in for an entry's server, or on a server at a URL."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from orchestrator import settings
from orchestrator.app.new_entry import NO_ENTRY
from orchestrator.causes import Cause
from orchestrator.endpoint.client import Client
from orchestrator.endpoint.facts import ServerFacts, is_same_model, only_listed_model, read_facts, require_reachable
from orchestrator.endpoint.reply import Endpoint
from orchestrator.engines.base import NoStandIn
from orchestrator.engines.target import Target
from orchestrator.errors import BadInput, did_you_mean
from orchestrator.host.tether import tethered_folder
from orchestrator.measure.clients.examine import examine
from orchestrator.measure.clients.own_tools import read_tools, with_own_tools
from orchestrator.measure.clients.profile import Profile, load_profiles
from orchestrator.measure.clients.result import ClientVerdict, Examination, unobserved
from orchestrator.progress import SILENT, Progress
from orchestrator.registry.schema import VECTOR_KINDS
from orchestrator.serving.stand_in import serve_stand_in


class StandIn(Struct, frozen=True):
    """A StandIn is a running server with a target's engine, flags, template and vocabulary, and no weights.

    Its own context is too small for any request, so that it cannot generate. `slot_tokens` is the real server's.
    """

    client: Client
    facts: ServerFacts
    slot_tokens: int | None
    entry: str | None  # its name, if the target is in the registry

    def examine(self, profile: Profile) -> Examination:
        return examine(self.client, profile, self.facts, self.slot_tokens).for_entry(self.entry)


class ClientsAnswer(Struct, frozen=True):
    """This holds the verdict on each client for one server."""

    name: str
    clients: list[Examination]
    slot_tokens: int | None = None
    on_stand_in: bool = False

    @property
    def passed(self) -> bool:
        return all(client.verdict is not ClientVerdict.BROKEN for client in self.clients)


def profiles_for(names: Sequence[str], tools_file: Path | None) -> list[Profile]:
    """Return the profiles of the named clients, or of all, each with the user's own tools."""
    profiles = load_profiles(names)
    if tools_file is None:
        return profiles
    own_tools = read_tools(tools_file.expanduser())
    return [with_own_tools(profile, own_tools) for profile in profiles]


def examine_target(target: Target, profiles: list[Profile], progress: Progress) -> ClientsAnswer:
    """Examine clients on a stand-in. Where there can be none, each client is unknown."""
    examinations = []
    try:
        with stand_in(target, progress) as standing:
            for profile in profiles:
                progress.working(f"Asking as {profile.title}")
                examinations.append(standing.examine(profile))
    except NoStandIn as error:
        fix = error.hint or _command_that_settles(target, profiles)
        problem = unobserved(error.message, fix)
        unknown = [Examination(profile.name, version=profile.version).with_problems(problem) for profile in profiles]
        return ClientsAnswer(target.name, unknown)
    return ClientsAnswer(target.name, examinations, standing.slot_tokens, on_stand_in=True)


def examine_url(endpoint: Endpoint, profiles: list[Profile], progress: Progress) -> ClientsAnswer:
    """Examine clients on a running server.

    llama.cpp computes nothing for this, though one slot's conversation may move to the host's prompt cache. Other
    servers read short prompts and write one token for each.
    """
    with Client(endpoint) as client:
        require_reachable(client)
        endpoint = replace(endpoint, model=endpoint.model or only_listed_model(client))
    examinations = []
    with Client(endpoint) as client:
        facts = read_facts(client)
        _require_served(endpoint, facts)
        for profile in profiles:
            progress.working(f"Asking as {profile.title}")
            examinations.append(examine(client, profile, facts))
    return ClientsAnswer(endpoint.model, examinations, facts.ctx_per_slot)


@contextmanager
def stand_in(target: Target, progress: Progress = SILENT) -> Iterator[StandIn]:
    """Yield a stand-in for a target's server, which leaves nothing behind. Raise NoStandIn if there can be none."""
    if target.entry.kind in VECTOR_KINDS:
        message = f"{target.name} generates no text, so no agent can use it."
        raise BadInput(Cause.USAGE, message, "Name a chat model.")
    if not target.engine.has_stand_in:
        raise NoStandIn(Cause.NO_EQUIVALENT, f"{target.engine.title} cannot start without the model's weights.")
    target.weights  # noqa: B018 - a wrong name is refused before an engine is installed
    installation = target.install(progress)
    progress.working(f"Starting a stand-in for {target.name}")
    with tethered_folder(settings.cache_dir(), "stand-in-") as folder:
        # The engine alone knows what its flags and the model's own limit leave for one slot.
        with serve_stand_in(target, installation, folder, has_own_context=True) as client:
            slot_tokens = read_facts(client).ctx_per_slot
        with serve_stand_in(target, installation, folder, has_own_context=False) as client:
            entry = None if target.entry.where == NO_ENTRY else target.name
            yield StandIn(client, read_facts(client), slot_tokens, entry)


def _require_served(endpoint: Endpoint, facts: ServerFacts) -> None:
    """Refuse a model that the server does not list, since its 404 would look like that of a missing dialect."""
    names = [*facts.model_ids, *facts.other_names]
    if names and not any(is_same_model(endpoint.model, name) for name in names):
        message = f"{endpoint.base_url} does not list the model {endpoint.model}."
        raise BadInput(Cause.USAGE, message, did_you_mean(endpoint.model, facts.model_ids))


def _command_that_settles(target: Target, profiles: list[Profile]) -> str:
    clients = ",".join(profile.name for profile in profiles)
    if target.entry.where == NO_ENTRY:
        return (
            f"Register it with `orchestrator add`, then ask the real server: orchestrator gate NAME --client {clients}"
        )
    return f"Ask the real server: orchestrator gate {target.name} --client {clients}"
