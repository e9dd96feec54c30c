"""Stop the servers that are in a load's way, and bring them back as they were if that load fails."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
from msgspec import Struct
from msgspec.structs import replace

from orchestrator.causes import Cause
from orchestrator.errors import Failure, OrchestratorError, from_os_error
from orchestrator.progress import Progress
from orchestrator.registry.schema import ModelSettings
from orchestrator.secrets import REMOVED, words_without_secrets
from orchestrator.serving.job import Job
from orchestrator.serving.launch import Launch
from orchestrator.serving.load import load, wait_for_port
from orchestrator.serving.owner import Owner
from orchestrator.serving.sameness import changed_files
from orchestrator.serving.server import Server
from orchestrator.serving.waiting import Timeouts

_SLOWER_LOAD = 3  # times as long as its first load took, since its weights may have left the page cache


class _Stopped(Struct, frozen=True):
    """`job` is None if it could not be read."""

    server: Server
    job: Job | None


@contextmanager
def replacing(servers: list[Server], timeouts: Timeouts, progress: Progress) -> Iterator[None]:
    """A server that a run had started for itself is not brought back: that run has ended with it."""
    stopped = []
    try:
        for server in servers:
            if server.shared:
                stopped.append(_Stopped(server, _job_of(server)))
            progress.working(f"stopping {server.name}")
            server.dismiss()
            progress.note(f"stopped {server.name}")
        yield
    except (OrchestratorError, OSError) as raised:
        error = from_os_error(raised) if isinstance(raised, OSError) else raised
        for old in stopped:
            progress.warn(f"{error.message} Bringing {old.server.name} back.")
            error.message += f" {_bring_back(old, timeouts, progress)}"
        raise error from None
    except KeyboardInterrupt:
        for old in stopped:
            progress.warn(f"{old.server.name} was stopped, and is not brought back after an interruption")
        raise


def _job_of(server: Server) -> Job | None:
    """Its environment and the secrets in its flags are read from the engine's process, since they are never stored."""
    launch, record = server.known_launch, server.process
    engine = record.engine and record.engine.find()
    if not (launch and launch.observed and engine):
        return None
    with suppress(psutil.Error, OSError):
        env = engine.environ()
        argv = _with_secrets_of(engine.cmdline(), launch.argv)
        lacks_a_secret = any(
            REMOVED in word for words in (argv, *(rank.argv for rank in launch.remote_ranks)) for word in words
        )
        knows_ranks = bool(launch.remote_ranks) == server.folder.rank_log(1).exists()
        has_its_variables = record.container or launch.env.keys() <= env.keys()  # a container's are in its argv
        if env and has_its_variables and knows_ranks and not (record.cleanup_argv or lacks_a_secret):
            return Job(
                folder=str(server.path),
                cwd=engine.cwd(),
                argv=argv,
                env=env,
                floor_mib=_floor_mib(launch),
                address=(server.host, server.port),
                remote_ranks=[(rank.node, rank.argv) for rank in launch.remote_ranks],
                runtime=record.container.runtime if record.container else None,
            )
    return None


def _with_secrets_of(running: list[str], recorded: list[str]) -> list[str]:
    """Return the recorded command line with its secrets put back. The running one may have more words before them."""
    pairs = zip(words_without_secrets(running), running, strict=True)
    secrets = iter([word for shown, word in pairs if shown != word])
    return [next(secrets, word) if REMOVED in word else word for word in recorded]


def _floor_mib(launch: Launch) -> float:
    if launch.files:
        return launch.sizing.floor_mib
    # The first release did not record it. This is the default, or less for a server that ran closer than that.
    return min(ModelSettings().memory_floor_mib, (launch.headroom_mib or 0) / 2)


def _bring_back(old: _Stopped, timeouts: Timeouts, progress: Progress) -> str:
    """Returns a sentence on how it went."""
    name = old.server.name
    try:
        _load_again(old, timeouts, progress)
    except (OrchestratorError, OSError) as error:
        reason = error.message if isinstance(error, OrchestratorError) else from_os_error(error).message
        return f"The {name} that it replaced is down too, and could not be brought back: {reason}"
    return f"The {name} that it was to replace is serving again."


def _load_again(old: _Stopped, timeouts: Timeouts, progress: Progress) -> None:
    server, job = old.server, old.job
    if job is None:
        raise Failure(Cause.BAD_RECORD, "it was not ready, or how it was started is not known.")
    launch = server.launch
    argv = _with_its_own_files(server, job)
    timeouts = Timeouts(max(timeouts.health_s, _SLOWER_LOAD * (launch.load_s or 0), 60), max(timeouts.stall_s, 60))
    launch = replace(launch, argv=argv, load_s=None, observed=None, audits=[], headroom_mib=None)
    job = replace(job, folder=str(server.home.new_run("serve").entry(server.name).path), argv=argv)
    wait_for_port(server.host, server.port, progress)
    with Owner(server.home, shared=True) as owner:
        load(launch, job, server.folder.template, owner, timeouts, progress, force=True)  # it is as it was
        owner.detach()


def _with_its_own_files(server: Server, job: Job) -> list[str]:
    """Return its command line, with our copy in place of a template that has been edited. No other file may differ."""
    argv, folder = job.argv, Path(job.cwd)
    changed, template = changed_files(server.launch, server.loaded_at), server.launch.knobs.template_file
    if template and folder / template in changed and server.folder.template.exists():
        changed.remove(folder / template)
        argv = [str(server.folder.template) if word == template else word for word in argv]
    if changed:
        raise Failure(Cause.CONFIGURATION_CHANGED, f"{changed[0].name} has changed since it was loaded.")
    return argv
