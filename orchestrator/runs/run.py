"""A run's own record, and how each of its entries ended."""

from typing import Any

from msgspec import Struct


class Run(Struct, frozen=True, kw_only=True):
    verb: str
    started: str
    names: list[str]  # registry entries; none for a run against a URL
    plan: dict[str, Any] = {}
    configuration: dict[str, str] = {}
    owner: tuple[int, str] | None = None  # the pid and start time of the command at work on it
    finished: str | None = None
    times_finished: int = 0  # a run that ended in an error can be resumed and end again


class Outcome(Struct, frozen=True, kw_only=True):
    name: str
    exit_code: int
    error: dict[str, str | None] | None = None

    @property
    def passed(self) -> bool:
        return self.exit_code == 0
