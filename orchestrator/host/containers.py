"""Our own containers. Each is labelled with its user and with the process that owns it, and is removed by its id.

Container images, as docker or podman describes them.
"""

import os
import re
import secrets
import socket
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec import Struct

from orchestrator.causes import Cause
from orchestrator.errors import Failure
from orchestrator.host import processes
from orchestrator.host.processes import ProcessId

RUNTIME_FAILED = 125  # the exit code of `run` when the fault is the runtime's, and not the program's
_PREFIX = "orchestrator-"
_USER, _OWNER = "llm-orchestrator.user", "llm-orchestrator.owner"
_NAME_AND_OWNER = '{{.Name}} {{index .Config.Labels "' + _OWNER + '"}}'
_REMOVAL_S = 120  # freeing 100 GB can take a while
_MONITOR_GRACE_S = 3


class Container(Struct, frozen=True):
    """It is named before it exists, so that it can be found whenever its client dies."""

    runtime: str
    name: str

    @classmethod
    def new(cls, runtime: str) -> "Container":
        return cls(runtime, _PREFIX + secrets.token_hex(6))

    def claim(self, run_argv: list[str]) -> list[str]:
        """The same `run` command, making a container that belongs to this process."""
        me = processes.this_process()
        labels = ["--label", f"{_USER}={_this_user()}", "--label", f"{_OWNER}={me.pid}/{me.started}"]
        return [*run_argv[:2], "--name", self.name, *labels, *run_argv[2:]]

    def first_process(self) -> tuple[bool, ProcessId | None]:
        """Whether it runs, and its first process. That is None where containers run in a virtual machine."""
        with suppress(Failure, ValueError):
            container_id, pid = _field(self.runtime, self.name, "{{.Id}} {{.State.Pid}}").split()
            if int(pid):
                return True, processes.identify(int(pid)) if _is_inside(int(pid), container_id) else None
        return False, None

    def sockets(self) -> set[int] | None:
        """The inodes of its sockets, for when its processes are another user's. None if the image cannot say."""
        with suppress(Failure):
            listing = ask_runtime(self.runtime, "exec", self.name, "sh", "-c", "ls -l /proc/[0-9]*/fd; true")
            return {int(inode) for inode in re.findall(r"socket:\[(\d+)\]", listing)} or None
        return None

    def remove(self) -> bool:
        """Returns once it is gone, or False if it cannot be removed."""
        return _remove(self.runtime, self.name)


def remove_abandoned(runtime: str) -> None:
    """Remove this user's containers whose owners have died."""
    with suppress(Failure):
        for container_id in _ids(runtime, _PREFIX):
            with suppress(Failure, ValueError):  # it has just gone
                name, owner = _field(runtime, container_id, _NAME_AND_OWNER).split()
                pid, _, started = owner.partition("/")
                is_ours = re.fullmatch(rf"/?{_PREFIX}[0-9a-f]{{12}}", name)
                if is_ours and not ProcessId(int(pid), started).alive:
                    _remove(runtime, name.lstrip("/"))


def ask_runtime(runtime: str, *arguments: str) -> str:
    output = processes.capture([runtime, *arguments])
    if output.exit_code:
        raise runtime_failure(runtime, output.last_line)
    return output.stdout


def runtime_failure(runtime: str, said: str | None, log: Path | None = None) -> Failure:
    hint = f"Check that `{runtime} ps` works for your user, and the engine's container_args and mounts."
    return Failure(Cause.RUNTIME_FAILED, f"{runtime} failed.", hint, said=said, log=log)


def _remove(runtime: str, name: str) -> bool:
    def is_gone() -> bool:
        found = _ids(runtime, name)
        if found:
            processes.capture([runtime, "kill", *found])  # podman's `rm --force` would first wait ten seconds
            processes.capture([runtime, "rm", "--force", "--volumes", *found], timeout_s=_REMOVAL_S)
        return not found

    with suppress(Failure):
        return processes.wait_until(is_gone, _REMOVAL_S, interval_s=0.1) and _end_monitor(name)
    return False


def _end_monitor(name: str) -> bool:
    """A podman client that dies while it creates a container leaves conmon waiting on one that podman has forgotten."""
    monitors = list(processes.running_with("-n", name))
    if processes.wait_until(lambda: not processes.family(monitors), _MONITOR_GRACE_S):
        return True
    return processes.end_all(lambda: processes.family(monitors), grace_s=0)


def _ids(runtime: str, name: str) -> list[str]:
    """A label alone is not enough: an image that is committed from one of ours hands its labels on."""
    filters = "--filter", f"label={_USER}={_this_user()}", "--filter", f"name={name}"
    return ask_runtime(runtime, "ps", "--all", "--quiet", "--no-trunc", *filters).split()


def _field(runtime: str, container: str, template: str) -> str:
    return ask_runtime(runtime, "container", "inspect", "--format", template, container)


def _this_user() -> str:
    """Others may share the daemon, from places where the same pid is another process."""
    with suppress(OSError):
        me = Path("/proc/self")
        return f"{me.stat().st_uid}@{socket.gethostname()}/{(me / 'ns/pid').stat().st_ino}"
    return f"{Path.home().name}@{socket.gethostname()}"


def _is_inside(pid: int, container_id: str) -> bool:
    for name in ("cgroup", "mountinfo"):
        with suppress(OSError):
            if os.fsencode(container_id) in Path(f"/proc/{pid}/{name}").read_bytes():
                return True
    return False


_ABSENT = re.compile(r"no such (?:image|object)|image not known|failed to find image", re.IGNORECASE)


class Image(Struct, frozen=True, kw_only=True):
    """An image, and how its containers are to be run."""

    runtime: str
    reference: str  # what the runtime is given
    arguments: tuple[str, ...] = ()
    mounts: tuple[str, ...] = ()
    # Known once it is on this machine.
    id: str | None = None
    has_a_source: bool = False  # it was pulled, and not built here
    entrypoint: tuple[str, ...] = ()
    command: tuple[str, ...] = ()
    variables: tuple[str, ...] = ()  # NAME=VALUE
    workdir: str = "/"
    user: str = ""

    @property
    def home(self) -> str | None:
        named = next((text.removeprefix("HOME=") for text in self.variables if text.startswith("HOME=")), None)
        is_root = self.user.partition(":")[0] in ("", "root", "0")
        return named or ("/root" if is_root else None)


class _Config(Struct, rename="pascal"):
    entrypoint: tuple[str, ...] | None = None
    cmd: tuple[str, ...] | None = None
    env: tuple[str, ...] | None = None
    working_dir: str | None = None
    user: str | None = None


class _Inspected(Struct, rename="pascal"):
    id: str
    repo_digests: list[str] | None = None
    config: _Config | None = None


def inspected(image: Image) -> Image | None:
    """The image with all that the runtime knows of it, or None if it is not on this machine."""
    try:
        printed = ask_runtime(image.runtime, "image", "inspect", image.reference)
    except Failure as error:
        if _ABSENT.search(error.said or ""):
            return None
        raise
    try:
        (found,) = msgspec.json.decode(printed, type=list[_Inspected])
    except ValueError as error:
        message = f"{image.runtime} described {image.reference} in a way that cannot be read."
        raise Failure(Cause.RUNTIME_FAILED, message, "Use docker or podman.", said=str(error)) from None
    config = found.config or _Config()
    return msgspec.structs.replace(
        image,
        id=f"sha256:{found.id.removeprefix('sha256:')}",
        has_a_source=any(not digest.startswith("localhost/") for digest in found.repo_digests or ()),
        entrypoint=config.entrypoint or (),
        command=config.cmd or (),
        variables=config.env or (),
        workdir=config.working_dir or "/",
        user=config.user or "",
    )
