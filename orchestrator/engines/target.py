"""A registry entry resolved into its engine and weights, ready to launch.

This is the only module that names the engines. Every command for a server is made here, so this is also where a
server is kept closed to other machines and to web pages unless its entry opens it.
"""

import os
from functools import cached_property
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from orchestrator.causes import Cause
from orchestrator.engines.base import Engine
from orchestrator.engines.command import Command, without_user
from orchestrator.engines.flags import user_flags
from orchestrator.engines.launchers import command_for
from orchestrator.engines.limits import within_container
from orchestrator.engines.llama_cpp.engine import LlamaCpp
from orchestrator.engines.logs import LogFacts
from orchestrator.engines.needs import require_steps_done
from orchestrator.engines.pins import image, kernels
from orchestrator.engines.pins.store import Installation
from orchestrator.engines.sizing import Allowance, Sizing
from orchestrator.engines.vllm.engine import Vllm
from orchestrator.errors import BadInput, OrchestratorError
from orchestrator.files import unreadable
from orchestrator.host.box import Box, this_box
from orchestrator.host.hardware import this_hardware
from orchestrator.host.memory import HOST
from orchestrator.host.ports import is_loopback
from orchestrator.progress import Progress
from orchestrator.registry.overrides import Overrides
from orchestrator.registry.schema import Entry
from orchestrator.units import format_list
from orchestrator.weights.files import Bundle
from orchestrator.weights.locate import AskHub

# The engines, by the name that `kind` gives them under [engines].
KINDS: dict[str, type[Engine]] = {
    "llama.cpp": LlamaCpp,
    "vllm": Vllm,
}

_LOG_START_BYTES = 2**16  # enough of a log to tell which engine wrote it
_GIVE_A_KEY = 'Put a key in a variable and name it, as in api_key_env = "MY_KEY"'


class Target:
    """A Target is an entry with its overrides, its engine, the knobs in force and its weights.

    The installation and the weights are looked up on first use, since that can take a process or the network.
    """

    def __init__(self, entry: Entry, overrides: Overrides | None = None) -> None:
        """Resolve an entry that already holds the values of the `overrides`."""
        self.overrides = overrides or {}
        self.engine = KINDS[entry.engine_spec.kind](entry, tuple(self.overrides))
        self.entry = self.engine.entry
        self.name = entry.name
        self.knobs = self.engine.resolve_knobs()

    def varied(self, **keys: Any) -> "Target":
        """Return a target for the same entry with some keys changed, whatever its `extra_args` say."""
        return Target(replace(self.entry, **keys), self.overrides | keys)

    @cached_property
    def installation(self) -> Installation | None:
        return self.engine.installed()

    @property
    def engine_warnings(self) -> list[str]:
        if self.installation and self.installation.warning:
            return [self.installation.warning]
        return []

    @cached_property
    def engine_mismatch(self) -> BadInput | None:
        """Return the error for a pin that is built for a GPU which this box lacks, or None if it may run here."""
        spec = self.entry.engine_spec
        if not kernels.gpu_back_end(spec):
            return None
        if self.installation and not self.installation.sealed:  # the user's own build has taken the pin's place
            return None
        return kernels.mismatch(spec, this_hardware(os.environ | self.entry.env))

    def require_usable_engine(self) -> None:
        """Refuse an engine that would be built, pulled or loaded on this box to no purpose."""
        if self.engine_mismatch:
            raise self.engine_mismatch
        spec = self.entry.engine_spec
        is_users_own_build = self.installation and not self.installation.image
        if spec.container_image and not is_users_own_build:
            image.require_host_network(spec)

    def install(self, progress: Progress, *, force: bool = False) -> Installation:
        """Return the engine's installation, installing it first if there is none.

        Unless it is forced, an engine that this box cannot use is not installed.
        """
        if self.installation is None:
            self.require_ready()
            if not force:
                self.require_usable_engine()
            self.installation = self.engine.install(progress)
        return self.installation

    def follow_its_tag(self, progress: Progress) -> None:
        """Move an engine in a container to the image that its tag names now."""
        if self.entry.engine_spec.container_image:
            image.follow_tag(self.entry.engine_spec, progress)
            self.installation = self.engine.installed()

    @cached_property
    def weights(self) -> Bundle:
        return self.engine.locate()

    def known_weights(self) -> Bundle | None:
        """Return the weights, downloaded or not, or None if they cannot be identified without the network."""
        try:
            return self.engine.locate(AskHub.NEVER)
        except OrchestratorError:
            return None

    def refresh_weights(self) -> None:
        """Ask the hub again which revision is meant."""
        self.weights = self.engine.locate(AskHub.ALWAYS)

    def download(self, progress: Progress) -> None:
        self.weights = self.engine.pull(self.weights, progress)

    def read_box(self) -> Box:
        """Return this box as it is now, and as this entry's server would see it."""
        spec = self.entry.engine_spec
        is_vllm = isinstance(self.engine, Vllm)
        uses_rocm = is_vllm or kernels.gpu_back_end(spec) == "ROCm" or "rocm" in (spec.container_image or "")
        listed = self.engine.devices(self.installation)
        # vLLM checks its share against MemAvailable before it starts.
        return this_box(os.environ | self.entry.env, listed, uses_rocm=uses_rocm, counts_nvidias_pool=not is_vllm)

    def size(self, weights: Bundle, installation: Installation | None, box: Box) -> Sizing:
        """Return the engine's sizing, held to its container's limit, with a note if the engine cannot run here."""
        sizing = self.engine.size(weights, installation, box)
        if not box.planned and self.engine_mismatch:
            note = f"a launch would be refused without --force. {self.engine_mismatch.message.removesuffix('.')}"
            sizing = replace(sizing, notes=(*sizing.notes, note))

        limit_mib = image.memory_limit_mib(self.entry.engine_spec)
        if limit_mib is None or (installation and not installation.image):
            return sizing
        on_host = self._parts_outside_the_gpu(weights, sizing, box)
        return within_container(sizing, on_host, limit_mib, may_cap_cache=self.engine.has_default_cache(installation))

    def _parts_outside_the_gpu(self, weights: Bundle, sizing: Sizing, box: Box) -> dict[str, float]:
        """Return the parts of a sizing that no GPU's driver allocates."""
        if box.has_gpu_in_host_pool and sizing.method == "formula":
            # The formula puts all in the one pool, so it is asked again as if the GPU were a card.
            card = replace(box.main_pool, name="GPU0")
            sizing = self.engine.size(weights, None, replace(box, cards=(card,)))
        elif not box.cards and not box.has_gpu_in_host_pool:
            return sizing.parts
        return sizing.places.get(HOST, {})

    def require_ready(self) -> None:
        """Refuse an entry whose `needs` are not met, before anything is installed, sized or downloaded for it."""
        require_steps_done(self.entry)

    def require_closed(self) -> None:
        """Refuse to start a server that strangers could reach."""
        _require_key_if_open(self.engine, self.installation)
        _require_trusted_nodes(self.entry)

    def command(self, weights: Bundle | None = None, allowance: Allowance | None = None) -> Command:
        """Return the command that starts the server.

        Every launch, preview and export gets its command here, so none of them can leave a server open.
        """
        _require_key_if_open(self.engine, self.installation)
        invocation = self.engine.invocation(weights, self.installation, allowance)
        command = command_for(invocation, self.entry, self.installation)
        return replace(command, warnings=self.engine_warnings + command.warnings)


def read_log(path: Path, kind: str | None = None) -> LogFacts:
    """Read an engine's log. With no `kind`, the start of the log tells which engine wrote it."""
    try:
        with path.open("rb") as file:
            start = file.read(_LOG_START_BYTES).replace(b"\0", b"")  # UTF-16 has a zero beside each ASCII character
    except OSError as error:
        raise unreadable(f"the log {path}", error) from None
    if kind in KINDS:
        return KINDS[kind].read_log(path)
    for engine in KINDS.values():
        if engine.recognises_log(start):
            return engine.read_log(path)
    return LlamaCpp.read_log(path)


def _require_key_if_open(engine: Engine, installation: Installation | None) -> None:
    """Refuse a server with no key that strangers could use. What depends on the build is checked once installed."""
    if engine.has_key:
        return
    entry = engine.entry
    for variable in engine.other_key_variables:
        if os.environ.get(variable):
            message = f"{entry.label}: {variable} is set, but the server would not get it, and would have no key."
            raise BadInput(Cause.KEYLESS, message, f"{_GIVE_A_KEY}; or unset {variable}.")
    for host in _listening_hosts(engine):
        if not is_loopback(host) and not entry.allow_keyless:
            message = f"{entry.label} would listen on {host} with no API key, so anyone on that network could use it."
            hint = f"{_GIVE_A_KEY}. If that network is to be trusted, set allow_keyless = true."
            raise BadInput(Cause.KEYLESS, message, hint)
    if flags := engine.flags_open_to_any_page(installation):
        message = f"{entry.label}: any web page could reach files or tools through {format_list(flags)}."
        hint = f"{_GIVE_A_KEY}. It needs none if its origins are limited, which llama.cpp can do from b10010."
        raise BadInput(Cause.KEYLESS, message, hint)


def _listening_hosts(engine: Engine) -> list[str]:
    """Return every host that the flags name, since some builds listen on all of them and not just the last."""
    flags = user_flags(engine.entry, engine.canonical).items
    extra_hosts = [flag.value for flag in flags if flag.name == "--host"]
    return [engine.resolve_knobs().host, *extra_hosts]


def _require_trusted_nodes(entry: Entry) -> None:
    """Refuse to span boxes unless their networks are trusted. PyTorch opens a port there that no key can guard."""
    if len(entry.nodes) < 2 or entry.allow_keyless:
        return
    if not all(is_loopback(without_user(node)) for node in entry.nodes):
        message = f"{entry.label}: its nodes meet at a port that listens on every interface, and takes no key."
        hint = "Close port 29501 (or your --master-port) to all but the nodes, then set allow_keyless = true."
        raise BadInput(Cause.KEYLESS, message, hint)
