"""Finding the server in someone's command, behind wrappers such as `sudo`, `sh -c` and `docker run`."""

import csv
import os
import posixpath
import re
import shutil
from collections.abc import Mapping
from pathlib import Path, PureWindowsPath

from msgspec import Struct

from orchestrator.configs.original import Original
from orchestrator.configs.shell import ASSIGNMENT, shell_words
from orchestrator.engines.flags import not_importable
from orchestrator.engines.target import KINDS
from orchestrator.files import quoted
from orchestrator.host.ports import is_loopback
from orchestrator.host.processes import executable
from orchestrator.secrets import is_secret

_RUNTIMES = ("docker", "podman")
_WRAPPERS = ("sudo", "exec", "nohup")
_SHELLS = ("sh", "bash", "dash", "ash", "zsh")
# None of these options changes what the words of a command are.
_SHELL_OPTIONS = re.compile(
    r"(?: -[celux]*o (?:pipefail|errexit|nounset|xtrace)| -[ceilux]+| --(?:login|noprofile|norc)?)+"
)
_MAX_SHELLS = 10  # one inside the other
_CHOOSES_A_DAEMON = ("DOCKER_", "CONTAINER_", "CONTAINERS_")  # the starts of such variables' names
_PATH_SEPARATOR = re.compile(r"[/\\]")

_LONG_OPTIONS = {"-e": "--env", "-v": "--volume", "-p": "--publish", "-w": "--workdir", "--net": "--network"}
_OPTIONS_WITH_NO_VALUE = re.compile(
    r"-[ditqP]+|--(?:rm|rmi|init|detach|interactive|tty|quiet|replace|privileged|read-only|publish-all|sig-proxy"
    r"|no-healthcheck|no-hosts|env-host|http-proxy|oom-kill-disable)"
)
# Our launcher sees to what these options do.
_DROPPED_OPTIONS = re.compile(
    r"-[ditqP]+|--(?:rm|rmi|init|detach|interactive|tty|quiet|replace|publish-all|sig-proxy|no-healthcheck|name|cidfile"
    r"|restart|pull|log-.*|health-.*|stop-.*|expose|network-alias|ip6?|link|oom-score-adj|sdnotify|cgroups|conmon-pidfile)"
)
_DEFAULT_PORTS = ("8080", "8000")  # of llama-server and of vLLM
_MOUNT = re.compile(r"(.+?):(/[^:]*)(?::(.*))?", re.DOTALL)


class ContainerRun:
    """A ContainerRun is a `docker run` or `podman run`, taken apart into its image, its options and its command.

    `arguments` are the words after `run`, and `folder` is where the relative path of a mount starts.
    `outer_env` holds the variables that were set for the runtime, which `--env NAME` passes on.
    """

    def __init__(self, runtime: str, arguments: list[str], folder: Path, outer_env: Mapping[str, str]) -> None:
        self.runtime = runtime
        self.arguments: list[str] = []  # the options that are passed on as they are
        self.mounts: list[str] = []
        self.env: dict[str, str] = {}
        self.words: list[str] = []  # the command that runs inside
        self.has_own_entrypoint = False
        self._folder = folder
        self._outer_env = outer_env
        self._workdir = ""  # unknown, unless the command gives it
        self._mount_sources: dict[str, str] = {}  # by their place inside
        self._published: dict[str, tuple[str, str]] = {}  # the address and the port outside, by the port inside
        self._has_host_network = False

        rest = list(arguments)
        while rest and rest[0].startswith("-"):
            flag, value = _pop_option(rest)
            self._take_option(flag, value)
        if not rest:
            raise not_importable(f"its {runtime} run names no image")
        self.image = rest[0]
        self.words += rest[1:]

    def place_of(self, path: str) -> str | None:
        """Return where this machine has a path of the container, or None if no mount leads to it."""
        path = posixpath.normpath(posixpath.join(self._workdir, path))
        for place in sorted(self._mount_sources, key=len, reverse=True):
            if path == place or path.startswith(f"{place}/"):
                return self._mount_sources[place].rstrip("/") + path.removeprefix(place)
        return None

    def enter(self, folder: str) -> None:
        """Make the command start in this folder of the container."""
        self._workdir = posixpath.join(self._workdir, folder)
        if not self._workdir.startswith("/"):
            raise not_importable(f"it starts in {folder}, which only its image could find", "Give the whole path.")
        self.arguments += ["--workdir", self._workdir]

    def address_outside(self, host: str | None, port: int | None) -> tuple[str | None, str | None]:
        """Return the host and the port at which a server inside was reached. None stands for loopback, or any port."""
        if self._has_host_network:
            return host, None
        if str(port) in self._published:
            address, outer_port = self._published[str(port)]
        elif port is None and self._published:
            usual = [inner for inner in self._published if inner in _DEFAULT_PORTS]
            address, outer_port = self._published[(usual or list(self._published))[0]]
        else:
            return None, None

        # With no address, a port is published on every one. A server on the container's loopback is never reached.
        if not address or (host and is_loopback(host)):
            return host, outer_port or None
        if is_loopback(address):
            return None, outer_port or None
        return address, outer_port or None

    def is_published_on_every_address(self) -> bool:
        """Return True if the command publishes a port and names no address for it."""
        return any(not address for address, _ in self._published.values())

    def _take_option(self, flag: str, value: str | None) -> None:
        name = _LONG_OPTIONS.get(flag, flag)
        if _DROPPED_OPTIONS.fullmatch(name):
            return
        if value is None:
            self.arguments.append(flag)
        elif name == "--env" and "=" in value:
            variable, _, text = value.partition("=")
            self.env[variable] = text
        elif name == "--env" and is_secret(value):
            self.env[value] = f"${{env.{value}}}"
        elif name == "--env" and value in self._outer_env:
            self.env[value] = self._outer_env[value]
        elif name == "--workdir":
            self.enter(value)
        elif name == "--volume" and _MOUNT.fullmatch(value):
            self._take_mount(value)
        elif name == "--mount" and (volume := _bind_mount_as_volume(value)):
            self._take_mount(volume)
        elif name == "--publish":
            self._take_published_port(value)
        elif name == "--network":
            self._has_host_network = value == "host"
        elif name == "--entrypoint":
            self.has_own_entrypoint = True
            self.words = [value] if value else []
        elif name == "--env-file":
            self.arguments += [flag, str(self._folder / value)]
        else:
            self.arguments += [flag, value]

    def _take_mount(self, text: str) -> None:
        """Take in SOURCE:PLACE[:MODE]."""
        source, place, mode = _MOUNT.findall(text)[0]
        if source.startswith((".", "~")):
            source = _whole_path(source, self._folder)
        if _PATH_SEPARATOR.search(source):  # else it is a volume, which only the runtime can open
            self._mount_sources[posixpath.normpath(place)] = source
        mount = f"{source}:{place}"
        if mode:
            mount += f":{mode}"
        if ":" in source:  # a drive letter, which the key `mounts` cannot hold
            self.arguments += ["--volume", mount]
        else:
            self.mounts.append(mount)

    def _take_published_port(self, text: str) -> None:
        """Take in [[ADDRESS:]OUTER_PORT:]INNER_PORT."""
        outside, _, inner_port = text.removesuffix("/tcp").rpartition(":")
        address, _, outer_port = outside.rpartition(":")
        self._published[inner_port] = (address.strip("[]"), outer_port)


class ServerCommand(Struct, frozen=True):
    """A ServerCommand is the part of a command that starts an engine, with the place in which it runs."""

    kind: str
    program: str | None  # None stands for an image's own entrypoint
    arguments: list[str]
    env: dict[str, str]
    folder: Path  # where its relative paths start
    container: ContainerRun | None
    notes: list[str] = []

    def place_of(self, path: str) -> str | None:
        """Return where this machine has a path that the command names, or None if only its container has it."""
        if self.container:
            return self.container.place_of(path)
        if PureWindowsPath(path).drive:
            return path
        return _whole_path(path, self.folder)

    def bin_dir(self) -> Path | None:
        """Return the folder of the program, if this machine has it under the name by which an entry would start it."""
        program = self.program or ""
        server = KINDS[self.kind].server
        name = _program_name(program)
        if name.startswith(server) and name != server:  # another build, such as llama-server-cuda
            return None
        if _PATH_SEPARATOR.search(program):
            path = self.place_of(program)
        else:
            path = shutil.which(program, path=self.env.get("PATH"))
        if not path:
            return None
        folder = Path(path).parent
        if not os.path.isfile(executable(folder, server)):  # noqa: PTH113 - Path's raises on a long name
            return None
        return folder


def server_command_of(original: Original, folder: Path) -> ServerCommand:
    """Return the command of the server that an original starts. Raise if it starts no engine that we know."""
    inherited = os.environ if original.inherited is None else original.inherited
    command = _Unwrapped(original.words, original.env, {} if original.image else inherited)
    container = None
    if original.image:
        options = ["--network", "host", *original.container_options]
        container = ContainerRun("", [*options, original.image, *command.words], folder, {})
    elif command.words and _program_name(command.words[0]) in _RUNTIMES and "run" in command.words[1:3]:
        container, command = _inside_the_container(command, folder, original.has_any_runtime)
    if container and command.folder:
        container.enter(command.folder)
    elif command.folder:
        folder = Path(_whole_path(command.folder, folder))

    words = command.words
    opening = _opening_of(words)
    for kind, engine in KINDS.items():
        if start := re.match(rf"(?:{engine.starts})(?!\S)", opening):
            arguments = words[len(start[0].split()) :]
            return ServerCommand(kind, words[0], arguments, command.env, folder, container, command.notes)

    if container and not original.image and _goes_to_the_entrypoint(container, words):
        for kind, engine in KINDS.items():
            if re.search(engine.in_image_names, container.image):
                if words[:1] == ["serve"]:
                    words = words[1:]
                return ServerCommand(kind, None, words, command.env, folder, container, command.notes)

    what = " ".join(words[:2])
    if container and opening[:1] in ("", "-"):  # it names no program, so the image's entrypoint runs
        what = container.image
    hint = "Leave out any wrapper, such as taskset. Any other server can be checked with `gate --url`."
    raise not_importable(f"it runs {quoted(what, 80)}, which is not known to be llama-server or vllm serve", hint)


class _Unwrapped:
    """This holds the command that some wrappers run, with the variables and the folder that they give it.

    `inherited` holds the variables that a shell among the wrappers would have besides `env`.
    """

    def __init__(self, words: list[str], env: Mapping[str, str], inherited: Mapping[str, str]) -> None:
        self.words = list(words)
        self.env = dict(env)
        self.folder = ""
        self.notes: list[str] = []
        self._inherited = inherited
        self._shells = 0
        while self.words and self._take_wrapper():
            pass

    def _take_wrapper(self) -> bool:
        """Remove the outermost wrapper, and return False if there is none."""
        words = self.words
        program = _program_name(words[0])
        if assignment := ASSIGNMENT.fullmatch(words[0]):
            self.env[assignment[1]] = assignment[2]
            del words[0]
        elif program in _WRAPPERS:
            del words[0]
        elif program == "env":
            del words[0]
            if words and words[0].startswith("--chdir="):
                folder = words.pop(0).removeprefix("--chdir=")
                self.folder = folder if folder.startswith("~") else posixpath.join(self.folder, folder)
        elif words[:2] == ["uv", "run"]:
            del words[:2]
        elif program in _SHELLS:
            return self._take_shell()
        else:
            return False
        return True

    def _take_shell(self) -> bool:
        """Put the command of `sh -c TEXT` in its place, and return False if the shell is given anything else."""
        options = "".join(f" {word}" for word in self.words[1:-1])
        if not _SHELL_OPTIONS.fullmatch(options) or not re.search(r" -\w*c", options) or self._shells == _MAX_SHELLS:
            return False
        if re.search(r" -\w*[il]| --login", options):
            self.notes.append("its shell read a profile, which we do not: put any variable that it needs in env")
        self._shells += 1
        self.words = shell_words(self.words[-1], {**self._inherited, **self.env})
        return True


def _inside_the_container(outer: _Unwrapped, folder: Path, has_any_runtime: bool) -> tuple[ContainerRun, _Unwrapped]:
    """Return the container that a `docker run` or `podman run` starts, and the command that runs in it."""
    runtime = _program_name(outer.words[0])
    arguments = outer.words[outer.words.index("run") + 1 :]
    folder = Path(_whole_path(outer.folder, folder))
    container = ContainerRun("" if has_any_runtime else runtime, arguments, folder, outer.env)
    inner = _Unwrapped(container.words, container.env, {})
    inner.notes += outer.notes
    for name in outer.env:
        if name.startswith(_CHOOSES_A_DAEMON):
            inner.notes.append(f"{name} was set for {runtime}, and is not copied: export it if it is needed")
    return container, inner


def _goes_to_the_entrypoint(container: ContainerRun, words: list[str]) -> bool:
    """Return True if these words are arguments for the image's own entrypoint, and not a program of their own."""
    is_a_script = bool(words) and words[0].endswith((".sh", ".py"))
    return words == container.words and not container.has_own_entrypoint and not is_a_script


def _opening_of(words: list[str]) -> str:
    """Return the program's name and the next two words, with spaces only between words."""
    if not words:
        return ""
    first_words = [_program_name(words[0]), *words[1:3]]
    return " ".join(re.sub(r"\s", "?", word) for word in first_words)


def _program_name(program: str) -> str:
    return _PATH_SEPARATOR.split(program)[-1].removesuffix(".exe")


def _whole_path(path: str, folder: Path) -> str:
    return os.path.normpath(folder / os.path.expanduser(path))  # noqa: PTH111 - Path's raises on an unknown ~USER


def _pop_option(words: list[str]) -> tuple[str, str | None]:
    """Remove the first option from the words of a `run`, and return its flag and its value."""
    word = words.pop(0)
    flag, equals, value = word.partition("=")
    if _OPTIONS_WITH_NO_VALUE.fullmatch(flag):
        if _DROPPED_OPTIONS.fullmatch(flag):
            return flag, None
        return word, None  # whole, since it may be --privileged=false
    if not word.startswith("--") and len(word) > 2:  # such as -p8080:8080
        return word[:2], word[2:].removeprefix("=")
    if equals or not words:
        return flag, value
    return flag, words.pop(0)


def _bind_mount_as_volume(text: str) -> str | None:
    """Return the value of a --mount as --volume spells it, or None unless it mounts a folder or a file."""
    one_line = " ".join(text.splitlines())
    fields = {}
    for part in next(csv.reader([one_line]), []):
        key, _, value = part.partition("=")
        fields[key] = value
    source = fields.get("source") or fields.get("src")
    place = fields.get("target") or fields.get("destination") or fields.get("dst")

    volume = f"{source}:{place}"
    if fields.get("readonly", fields.get("ro", "false")) not in ("false", "0"):
        volume += ":ro"
    if fields.get("type") == "bind" and source and _MOUNT.fullmatch(volume):
        return volume
    return None
