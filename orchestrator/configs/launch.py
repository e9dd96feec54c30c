"""A command, unwrapped down to the server that it starts."""

import os
import re
import shutil
from pathlib import Path, PureWindowsPath

from msgspec import Struct

from orchestrator.configs import words as text
from orchestrator.configs.container_run import RUNTIMES, ContainerRun
from orchestrator.configs.original import Original
from orchestrator.engines.command_line import unusable
from orchestrator.engines.kinds import KINDS
from orchestrator.host.tools import executable
from orchestrator.textfile import quoted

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
            words = text.of_a_shell(words[2])
        else:
            break
    return words
