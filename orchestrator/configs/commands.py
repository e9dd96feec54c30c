"""`docker run` and `podman run`, taken apart into an image, the way to run it, and what runs inside.

A command, unwrapped down to the server that it starts.
"""

import csv
import os
import posixpath
import re
import shutil
from pathlib import Path, PureWindowsPath

from msgspec import Struct

from orchestrator.configs import original as text
from orchestrator.configs.original import Original
from orchestrator.engines.flags import unusable
from orchestrator.engines.target import KINDS
from orchestrator.files import quoted
from orchestrator.host.ports import is_loopback
from orchestrator.host.processes import executable
from orchestrator.secrets import is_secret

RUNTIMES = ("docker", "podman")

_SPELLINGS = {"-e": "--env", "-v": "--volume", "-p": "--publish", "--net": "--network"}
_SWITCHES = re.compile(
    r"-[ditqP]+|--(?:rm|rmi|init|detach|interactive|tty|quiet|replace|privileged|read-only|publish-all|sig-proxy"
    r"|no-healthcheck|no-hosts|env-host|http-proxy|oom-kill-disable)"
)
# The launcher sees to these itself.
_OURS = re.compile(
    r"-[ditqP]+|--(?:rm|rmi|init|detach|interactive|tty|quiet|replace|publish-all|sig-proxy|no-healthcheck|name|cidfile"
    r"|restart|pull|log-.*|health-.*|stop-.*|expose|network-alias|ip6?|link|oom-score-adj)"
)
_MOUNT = re.compile(r"(.+?):(/[^:]*)(?::(.*))?", re.DOTALL)


class ContainerRun:
    def __init__(self, runtime: str, arguments: list[str], folder: Path) -> None:
        """`arguments` follow `run`. `folder` is where a mount's relative path starts."""
        self.runtime, self._folder = runtime, folder
        self.arguments: list[str] = []
        self.mounts: list[str] = []
        self.env: dict[str, str] = {}
        self.words: list[str] = []
        self._sources: dict[str, str] = {}  # by their place inside
        self._published: dict[str, tuple[str, str]] = {}  # the address and the port outside, by the port inside
        self._has_host_network = False
        rest = list(arguments)
        while rest and rest[0].startswith("-"):
            self._take(*_next_option(rest))
        if not rest:
            raise unusable(f"its {runtime} run names no image")
        self.image = rest[0]
        self.words += rest[1:]

    def _take(self, flag: str, value: str | None) -> None:
        name = _SPELLINGS.get(flag, flag)
        if _OURS.fullmatch(name):
            return
        if value is None:
            self.arguments.append(flag)
        elif name == "--env" and ("=" in value or is_secret(value)):
            variable, equals, text = value.partition("=")
            self.env[variable] = text if equals else f"${{env.{variable}}}"
        elif name == "--volume" and _MOUNT.fullmatch(value):
            self._mount(value)
        elif name == "--mount" and (bind := _bind(value)):
            self._mount(bind)
        elif name == "--publish":
            *address, outside, inside = ["", *value.removesuffix("/tcp").split(":")]
            self._published[inside] = ":".join(address[1:]).strip("[]"), outside
        elif name == "--network":
            self._has_host_network = value == "host"
        elif name == "--entrypoint":
            self.words = [value] if value else []
        elif name == "--env-file":
            self.arguments += [flag, str(self._folder / value)]
        else:
            self.arguments += [flag, value]

    def _mount(self, text: str) -> None:
        source, place, mode = _MOUNT.findall(text)[0]
        if source.startswith((".", "~")):
            source = os.path.normpath(self._folder / os.path.expanduser(source))  # noqa: PTH111 - raises on ~nobody
        if re.search(r"[/\\]", source):  # else it is a volume, which only the runtime can open
            self._sources[posixpath.normpath(place)] = source
        mount = ":".join(filter(None, (source, place, mode)))
        if ":" in source:
            self.arguments += ["--volume", mount]
        else:
            self.mounts.append(mount)

    def place_of(self, path: str) -> str | None:
        """Where this machine has a path of the container's."""
        path = posixpath.normpath(path)
        for place in sorted(self._sources, key=len, reverse=True):
            if path == place or path.startswith(f"{place}/"):
                return self._sources[place].rstrip("/") + path.removeprefix(place)
        return None

    def outside(self, host: str | None, port: int | None) -> tuple[str | None, str | None]:
        """Return the address and the port at which a server inside was reached. None is loopback, or any port."""
        if self._has_host_network:
            return host, None
        only = next(iter(self._published.values())) if port is None and self._published else None
        address, outside = self._published.get(str(port), only) or ("127.0.0.1", "")
        if not address or (host and is_loopback(host)):  # published on every address, or not reached at all
            return host, outside or None
        return None if is_loopback(address) else address, outside or None


def _next_option(rest: list[str]) -> tuple[str, str | None]:
    word = rest.pop(0)
    flag, equals, value = word.partition("=")
    if _SWITCHES.fullmatch(flag):
        return (flag if _OURS.fullmatch(flag) else word), None
    if not word.startswith("--") and len(word) > 2:  # -p8080:8080
        return word[:2], word[2:].removeprefix("=")
    return flag, value if equals or not rest else rest.pop(0)


def _bind(text: str) -> str | None:
    """A --mount of a folder or a file, as --volume spells it."""
    fields = dict(part.partition("=")[::2] for part in next(csv.reader([" ".join(text.splitlines())]), []))
    source = fields.get("source") or fields.get("src")
    place = fields.get("target") or fields.get("destination") or fields.get("dst")
    is_read_only = fields.get("readonly", fields.get("ro", "false")) not in ("false", "0")
    mount = f"{source}:{place}{':ro' * is_read_only}"
    return mount if fields.get("type") == "bind" and source and _MOUNT.fullmatch(mount) else None


_WRAPPERS = ("sudo", "env", "exec", "nohup")
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)


class Launch(Struct, frozen=True):
    kind: str
    program: str | None  # None is an image's own entrypoint
    arguments: list[str]
    env: dict[str, str]
    folder: Path  # where its relative paths start
    container: ContainerRun | None

    def place_of(self, path: str) -> str | None:
        if self.container:
            return self.container.place_of(path)
        if PureWindowsPath(path).drive:
            return path
        return os.path.normpath(self.folder / os.path.expanduser(path))  # noqa: PTH111 - Path's raises on ~nobody

    def bin_dir(self) -> Path | None:
        """The folder of its program, if this machine has that under the name by which an entry would start it."""
        program, server = self.program or "", KINDS[self.kind].server
        found = self.place_of(program) if re.search(r"[/\\]", program) else shutil.which(program)
        is_another_build = _name(program).startswith(server) and _name(program) != server
        if not found or is_another_build:
            return None
        return Path(found).parent if os.path.isfile(executable(Path(found).parent, server)) else None  # noqa: PTH113


def launch_of(original: Original, folder: Path) -> Launch:
    env = dict(original.env)
    words = _unwrapped(original.words, env)
    container = None
    if original.image:
        container = ContainerRun("", ["--network", "host", original.image, *words], folder)
    elif words and _name(words[0]) in RUNTIMES and "run" in words[1:3]:
        container = ContainerRun(_name(words[0]), words[words.index("run") + 1 :], folder)
        env = container.env  # the others were the client's
        words = _unwrapped(container.words, env)
    start = " ".join(re.sub(r"\s", "?", word) for word in [*map(_name, words[:1]), *words[1:3]])
    for kind, engine in KINDS.items():
        if found := re.match(rf"(?:{engine.starts})(?!\S)", start):
            return Launch(kind, words[0], words[len(found[0].split()) :], env, folder, container)
    for kind, engine in KINDS.items():
        if container and not original.image and re.search(engine.in_image_names, container.image):
            return Launch(kind, None, words[words[:1] == ["serve"] :], env, folder, container)
    what = container.image if container and start[:1] in ("", "-") else " ".join(words[:2])
    hint = "Leave out any wrapper, such as taskset. Any other server can be checked with `gate --url`."
    raise unusable(f"it runs {quoted(what, 80)}, which is not known to be llama-server or vllm serve", hint)


def _name(program: str) -> str:
    return re.split(r"[/\\]", program)[-1].removesuffix(".exe")


def _unwrapped(words: list[str], env: dict[str, str]) -> list[str]:
    """Variables that are set on the way go into `env`."""
    words = list(words)
    while words:
        if assignment := _ASSIGNMENT.fullmatch(words[0]):
            env[assignment[1]] = assignment[2]
            del words[0]
        elif _name(words[0]) in _WRAPPERS:
            del words[0]
        elif words[:2] == ["uv", "run"]:
            del words[:2]
        elif _name(words[0]) in ("sh", "bash") and len(words) == 3 and words[1] in ("-c", "-lc"):
            words = text.shell_words(words[2])
        else:
            break
    return words
