"""Finding the server in someone's command, behind wrappers such as `sudo`, `sh -c` and `docker run`."""

import os
import posixpath
import re
import shutil
from collections.abc import Mapping
from pathlib import Path, PureWindowsPath

from msgspec import Struct

from orchestrator.configs.container_run import PATH_SEPARATOR, ContainerRun, whole_path
from orchestrator.configs.original import Original
from orchestrator.configs.shell import ASSIGNMENT, shell_words
from orchestrator.engines.flags import not_importable
from orchestrator.engines.pins.image import variables_in_files
from orchestrator.engines.target import KINDS
from orchestrator.files import quoted
from orchestrator.host.processes import executable

_RUNTIMES = ("docker", "podman")
_WRAPPERS = ("sudo", "exec")
_SHELLS = ("sh", "bash", "dash", "ash", "zsh")
# None of these options changes what the words of a command are.
_SHELL_OPTIONS = re.compile(
    r"(?: -[celux]*o (?:pipefail|errexit|nounset|xtrace)| -[ceilux]+| --(?:login|noprofile|norc)?)+"
)
_CONFIGURES_A_SERVER = re.compile(r"LLAMA_ARG_\w+|(?:LLAMA|VLLM)_API_KEY")
_LOG_IS_OURS = "nohup, & and redirections are left out: `serve` leaves it running, and we keep its log as server.log"
_MAX_SHELLS = 10  # one inside the other
_CHOOSES_A_DAEMON = ("DOCKER_", "CONTAINER_", "CONTAINERS_")  # the starts of such variables' names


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
        return whole_path(path, self.folder)

    def bin_dir(self) -> Path | None:
        """Return the folder of the program, if this machine has it under the name by which an entry would start it."""
        program = self.program or ""
        server = KINDS[self.kind].server
        name = _program_name(program)
        if name.startswith(server) and name != server:  # another build, such as llama-server-cuda
            return None
        if PATH_SEPARATOR.search(program):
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
        folder = Path(whole_path(command.folder, folder))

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
    fix = "Leave out any wrapper, such as taskset or a script."
    if container and opening[:1] in ("", "-"):  # it names no program, so the image's entrypoint runs
        what = container.image
        fix = "If it is, give that program as the entrypoint."
    hint = f"{fix} Any other server can be checked with `gate --url`."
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
        elif program == "nohup":
            del words[0]
            if _LOG_IS_OURS not in self.notes:
                self.notes.append(_LOG_IS_OURS)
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
    folder = Path(whole_path(outer.folder, folder))
    container = ContainerRun("" if has_any_runtime else runtime, arguments, folder, outer.env)
    # An --env-file stays with the runtime. But our own flags and key would win over some of its variables unseen.
    from_files = variables_in_files(container.arguments, folder)
    for_the_server = {name: value for name, value in from_files.items() if _CONFIGURES_A_SERVER.fullmatch(name)}
    inner = _Unwrapped(container.words, for_the_server | container.env, from_files)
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
    return PATH_SEPARATOR.split(program)[-1].removesuffix(".exe")
