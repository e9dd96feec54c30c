"""A registry entry resolved once, for every layer that works on it."""

import os
from functools import cached_property
from typing import Any

from msgspec.structs import replace

from orchestrator.engines import access
from orchestrator.engines.kinds import KINDS
from orchestrator.engines.launchers.command import Command
from orchestrator.engines.launchers.placement import command_for
from orchestrator.engines.pins import image
from orchestrator.engines.pins.store import Installation
from orchestrator.engines.sizing import Allowance
from orchestrator.errors import OrchestratorError
from orchestrator.host.box import Box, this_box
from orchestrator.progress import Progress
from orchestrator.registry.overrides import Overrides
from orchestrator.registry.schema import Model
from orchestrator.weights.files import Bundle
from orchestrator.weights.locate import AskHub


class Target:
    """An entry with its overrides, its engine, the knobs in force and its weights.

    The installation and the weights are looked up on first use, since that can take a process or the network.
    """

    def __init__(self, model: Model, overrides: Overrides | None = None) -> None:
        """`model` already holds the values of the `overrides`."""
        self.overrides = overrides or {}
        self.engine = KINDS[model.engine_spec.kind](model, tuple(self.overrides))
        self.model = self.engine.model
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
        if self.model.engine_spec.container_image:
            image.follow(self.model.engine_spec, progress)
            self.installation = self.engine.installed()

    def read_box(self) -> Box:
        """This machine now, as this entry's server would see it."""
        return this_box(os.environ | self.model.env, self.engine.devices(self.installation))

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
        access.require_closed(self.engine, self.installation)
        access.require_trusted_nodes(self.model)

    def command(self, weights: Bundle | None = None, allowance: Allowance | None = None) -> Command:
        """Return what starts its server. Every launch, preview and export gets it here, so none can be left open."""
        access.require_closed(self.engine, self.installation)
        invocation = self.engine.invocation(weights, self.installation, allowance)
        command = command_for(invocation, self.model, self.installation)
        return replace(command, warnings=self.engine_warnings + command.warnings)

    def varied(self, **keys: Any) -> "Target":
        """The same entry with some keys changed, whatever its `extra_args` say."""
        return Target(replace(self.model, **keys), self.overrides | keys)
