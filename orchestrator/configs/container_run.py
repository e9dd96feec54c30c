"""Taking a `docker run` or `podman run` apart, and finding where this machine has its paths and its port."""

import csv
import os
import posixpath
import re
from collections.abc import Mapping
from pathlib import Path

from orchestrator.engines.flags import not_importable
from orchestrator.host.ports import is_loopback
from orchestrator.secrets import is_secret

PATH_SEPARATOR = re.compile(r"[/\\]")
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
            source = whole_path(source, self._folder)
        if PATH_SEPARATOR.search(source):  # else it is a volume, which only the runtime can open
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


def whole_path(path: str, folder: Path) -> str:
    """Return a path that may start with ~, or be relative to a folder, as a whole one."""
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
