"""The kinds of engine, by the name that `kind` gives them under [engines].

Who may reach a server. It is closed to other machines and to web pages, unless its entry opens it.

A registry entry resolved once, for every layer that works on it.
"""

import os
from functools import cached_property
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from orchestrator.causes import Cause
from orchestrator.engines.base import Engine
from orchestrator.engines.command import Command
from orchestrator.engines.flags import user_flags
from orchestrator.engines.launchers import command_for
from orchestrator.engines.llama_cpp.engine import LlamaCpp
from orchestrator.engines.logs import LogFacts
from orchestrator.engines.pins import image
from orchestrator.engines.pins.store import Installation
from orchestrator.engines.sizing import Allowance
from orchestrator.engines.vllm.engine import Vllm
from orchestrator.errors import BadInput, OrchestratorError
from orchestrator.files import unreadable
from orchestrator.host.box import Box, this_box
from orchestrator.host.ports import is_loopback
from orchestrator.progress import Progress
from orchestrator.registry.overrides import Overrides
from orchestrator.registry.schema import Entry
from orchestrator.units import listed
from orchestrator.weights.files import Bundle
from orchestrator.weights.locate import AskHub

KINDS: dict[str, type[Engine]] = {
    "llama.cpp": LlamaCpp,
    "vllm": Vllm,
}


def read_log(path: Path, kind: str | None = None) -> LogFacts:
    """Read an engine's log. With no `kind`, its first lines tell whose it is."""
    try:
        with path.open("rb") as file:
            start = file.read(2**16).replace(b"\0", b"")
    except OSError as error:
        raise unreadable(f"the log {path}", error) from None
    recognised = (engine for engine in KINDS.values() if engine.recognises_log(start))
    return (KINDS.get(kind or "") or next(recognised, LlamaCpp)).read_log(path)


def require_closed(engine: Engine, installation: Installation | None) -> None:
    """Refuse a server that strangers could use. What depends on the build is checked once that is installed."""
    if engine.has_key:
        return
    model = engine.entry
    give_a_key = 'Put a key in a variable and name it, as in api_key_env = "MY_KEY"'
    for variable in engine.other_key_variables:
        if os.environ.get(variable):
            message = f"{model.label}: {variable} is set, but the server would not get it, and would have no key."
            raise BadInput(Cause.KEYLESS, message, f"{give_a_key}; or unset {variable}.")
    for host in _hosts(engine):
        if not (is_loopback(host) or model.allow_keyless):
            message = f"{model.label} would listen on {host} with no API key, so anyone on that network could use it."
            raise BadInput(
                Cause.KEYLESS, message, f"{give_a_key}. If that network is to be trusted, set allow_keyless = true."
            )
    if flags := engine.flags_open_to_any_page(installation):
        message = f"{model.label}: any web page could reach files or tools through {listed(flags)}."
        hint = f"{give_a_key}. It needs none if its origins are limited, which llama.cpp can do from b10010."
        raise BadInput(Cause.KEYLESS, message, hint)


def require_trusted_nodes(model: Entry) -> None:
    """Refuse to span boxes unless their networks are trusted. PyTorch opens a port there that no key can guard."""
    is_one_box = all(is_loopback(node.rpartition("@")[2]) for node in model.nodes)
    if len(model.nodes) > 1 and not (is_one_box or model.allow_keyless):
        message = f"{model.label}: its nodes meet at a port that listens on every interface, and takes no key."
        hint = "Close port 29501 (or your --master-port) to all but the nodes, then set allow_keyless = true."
        raise BadInput(Cause.KEYLESS, message, hint)


def _hosts(engine: Engine) -> list[str]:
    """Return every host that its flags name, since some builds listen on all of them."""
    flags = user_flags(engine.entry, engine.canonical).items
    return [engine.resolve_knobs().host, *(flag.value for flag in flags if flag.name == "--host")]


class Target:
    """An entry with its overrides, its engine, the knobs in force and its weights.

    The installation and the weights are looked up on first use, since that can take a process or the network.
    """

    def __init__(self, model: Entry, overrides: Overrides | None = None) -> None:
        """`model` already holds the values of the `overrides`."""
        self.overrides = overrides or {}
        self.engine = KINDS[model.engine_spec.kind](model, tuple(self.overrides))
        self.entry = self.engine.entry
        self.name = model.name
        self.knobs = self.engine.resolve_knobs()

    @cached_property
    def installation(self) -> Installation | None:
        return self.engine.installed()

    @cached_property
    def weights(self) -> Bundle:
        return self.engine.locate()

    def install(self, progress: Progress) -> Installation:
        self.installation = self.installation or self.engine.install(progress)
        return self.installation

    @property
    def engine_warnings(self) -> list[str]:
        return [self.installation.warning] if self.installation and self.installation.warning else []

    def follow_its_tag(self, progress: Progress) -> None:
        """Move to the image that its tag names now."""
        if self.entry.engine_spec.container_image:
            image.follow(self.entry.engine_spec, progress)
            self.installation = self.engine.installed()

    def read_box(self) -> Box:
        """This machine now, as this entry's server would see it."""
        return this_box(os.environ | self.entry.env, self.engine.devices(self.installation))

    def known_weights(self) -> Bundle | None:
        """Its weights, downloaded or not, as far as they can be told without the network."""
        try:
            return self.engine.locate(AskHub.NEVER)
        except OrchestratorError:
            return None

    def refresh_weights(self) -> None:
        """Ask the hub again which revision is meant."""
        self.weights = self.engine.locate(AskHub.ALWAYS)

    def download(self, progress: Progress) -> None:
        self.weights = self.engine.pull(self.weights, progress)

    def require_closed(self) -> None:
        """Refuse to start a server that strangers could reach."""
        require_closed(self.engine, self.installation)
        require_trusted_nodes(self.entry)

    def command(self, weights: Bundle | None = None, allowance: Allowance | None = None) -> Command:
        """Return what starts its server. Every launch, preview and export gets it here, so none can be left open."""
        require_closed(self.engine, self.installation)
        invocation = self.engine.invocation(weights, self.installation, allowance)
        command = command_for(invocation, self.entry, self.installation)
        return replace(command, warnings=self.engine_warnings + command.warnings)

    def varied(self, **keys: Any) -> "Target":
        """The same entry with some keys changed, whatever its `extra_args` say."""
        return Target(replace(self.entry, **keys), self.overrides | keys)
