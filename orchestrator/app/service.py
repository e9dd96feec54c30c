"""Carry out `serve --foreground` for a systemd unit: report the start, and feed the watchdog while the server works.

systemd decides when a server has hung and whether it is started again. We only tell it what we see.
"""

import signal
import time
from collections.abc import Callable

from orchestrator.app import servers
from orchestrator.app.project import Project
from orchestrator.app.status import ServerStatus, status_at_launch
from orchestrator.causes import Cause
from orchestrator.engines.target import Target
from orchestrator.errors import Failure, OrchestratorError
from orchestrator.host import processes
from orchestrator.host.systemd import Systemd
from orchestrator.progress import Progress
from orchestrator.serving.health import Pulse
from orchestrator.serving.server import Server
from orchestrator.serving.start import StartOptions, timeouts_for
from orchestrator.units import format_seconds

_BEFORE_THE_LOAD_S = 120  # for the fit, and for a port to be released
_STATUS_EVERY_S = 1
_LOOKS_PER_WATCHDOG = 4
_LONGEST_PAUSE_S = 30  # between two looks
_POLL_S = 1


def start_time_s(target: Target, options: StartOptions) -> float:
    """Return the time that covers a start: the fit, the longest load that we allow, and the first token."""
    timeouts = timeouts_for(target, options)
    return _BEFORE_THE_LOAD_S + timeouts.health_s + timeouts.stall_s


def run_service(
    project: Project,
    target: Target,
    options: StartOptions,
    progress: Progress,
    systemd: Systemd,
    on_ready: Callable[[ServerStatus], None],
) -> None:
    """Serve the target until it ends, and raise unless it was asked to. A stop during the load is an interruption.

    After a stop the unit is inactive. If `stop` or --replace ends the load, the unit is failed, but not restarted.
    """
    start_progress = _StartProgress(progress, systemd, start_time_s(target, options))
    try:
        with servers.serve(project, target, options, start_progress) as server:
            _require_our_own(server)
            try:
                on_ready(status_at_launch(server))
                _keep_serving(server, systemd)
            except KeyboardInterrupt:  # this is how systemd stops it
                systemd.stopping(f"stopping {server.name}")
    except KeyboardInterrupt:
        systemd.show(f"{target.name} was stopped")
        raise
    except OrchestratorError as error:
        systemd.show(error.message)
        if error.cause == Cause.STOPPED:  # by `stop` or --replace during the load, which a restart must not undo
            raise KeyboardInterrupt from None
        raise
    systemd.show(f"{target.name} was stopped")


def _require_our_own(server: Server) -> None:
    """Refuse a borrowed server, which the unit could neither stop nor keep alive after a logout."""
    if server.supervisor not in processes.descendants(processes.this_process()):
        message = f"{server.name} is already served outside this unit."
        raise Failure(Cause.PORT_TAKEN, message, f"Run `orchestrator stop {server.name}`, then start the unit.")


def _keep_serving(server: Server, systemd: Systemd) -> None:
    """Report the server as ready, and return when it has been asked to stop. Raise if it ends in any other way."""
    status = f"{server.name} is serving at {server.base_url}"
    if systemd.watchdog_s:
        watchdog = _Watchdog(server, systemd, systemd.watchdog_s)
        systemd.ready(status)
        watchdog.feed_until_the_end(status)
    else:
        systemd.ready(status)
    server.wait_for_end()


class _Watchdog:
    """A _Watchdog feeds systemd's watchdog while a server has a pulse, and stops the server when that runs out."""

    def __init__(self, server: Server, systemd: Systemd, limit_s: float) -> None:
        self._server = server
        self._systemd = systemd
        self._limit_s = limit_s
        self._has_run_out = False
        # Unhandled, systemd's signal would dump our core, and nothing would record why the server ended.
        signal.signal(signal.SIGABRT, self._on_signal)

    def feed_until_the_end(self, status: str) -> None:
        """Return when the server has ended. If the watchdog runs out first, stop the server and raise."""
        pulse = Pulse(self._server)
        pause_s = min(self._limit_s / _LOOKS_PER_WATCHDOG, _LONGEST_PAUSE_S)
        trouble = None
        while not processes.wait_until(self._is_over, pause_s, min(_POLL_S, pause_s)):
            trouble = pulse.trouble()
            if trouble:
                self._systemd.show(f"{status}, but {trouble}")
            else:
                self._systemd.feed_watchdog(status)

        if self._has_run_out and not self._server.ending:
            detail = f"the watchdog stopped it after {format_seconds(self._limit_s)} with no sign of life"
            if trouble:
                detail += f" ({trouble})"
            raise self._server.stop_as_stalled(detail)

    def _is_over(self) -> bool:
        return self._has_run_out or not self._server.supervisor.alive

    def _on_signal(self, *_: object) -> None:
        self._has_run_out = True


class _StartProgress(Progress):
    """A _StartProgress passes each report on, and also gives it to systemd.

    Each report of work renews the start time, so that a download, a build or a wait for another load may take as long
    as it needs, while a start that hangs is still given up. A step that reports nothing, such as pulling an image,
    gets `start_time_s`.
    """

    def __init__(self, progress: Progress, systemd: Systemd, start_s: float) -> None:
        self._progress = progress
        self._systemd = systemd
        self._start_s = start_s
        self._quiet_until = 0.0

    def working(self, text: str, done: float | None = None, total: float | None = None) -> None:
        self._progress.working(text, done, total)
        if done is None or time.monotonic() >= self._quiet_until:  # a count can move many times a second
            self._quiet_until = time.monotonic() + _STATUS_EVERY_S
            self._systemd.still_starting(text, self._start_s)

    def note(self, text: str) -> None:
        self._progress.note(text)

    def warn(self, text: str) -> None:
        self._progress.warn(text)
