"""What every engine does for one registry entry."""

from typing import Protocol

from orchestrator.engines.values import Allowance, Command, Installation, Knobs, Sizing
from orchestrator.progress import Progress
from orchestrator.registry.values import Model
from orchestrator.weights.values import Bundle


class Engine(Protocol):
    model: Model
    smaller_kv_types: tuple[str, ...]
    takes_allowance: bool  # whether its command line depends on the fit

    def knobs(self) -> Knobs:
        """Needs no engine, weights or network."""

    def varied(self, *, ctx_size: int | None = None, kv_type: str | None = None, plain: bool = False) -> Model:
        """The entry with a knob changed whatever `extra_args` says. `plain` switches speculation off."""

    def installed(self) -> Installation | None:
        """Raises if what is there is not the pin."""

    def install(self, progress: Progress) -> Installation: ...

    def locate(self, *, refresh: bool = False) -> Bundle:
        """The files to load. Downloads none of them."""

    def pull(self, bundle: Bundle, progress: Progress) -> Bundle: ...

    def size(self, bundle: Bundle, installation: Installation | None) -> Sizing:
        """By the engine's own dry run if it is installed and has one, else by formula."""

    def command(self, bundle: Bundle | None, installation: Installation | None, allowance: Allowance | None) -> Command:
        """What is not known yet appears as a placeholder in angle brackets."""

    def check_flags(self, installation: Installation) -> None:
        """Refuse, before any download, a command line that this build would not take."""

    def check_peers(self, bundle: Bundle, installation: Installation, sizing: Sizing) -> None:
        """Refuse to start unless every other machine that takes part is ready."""

    def speculation_methods(self, installation: Installation) -> list[str] | None:
        """None if the build does not say."""
