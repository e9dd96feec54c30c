"""Find or install the llama.cpp that an engine pins, and ask that build about itself and about a command line."""

import mmap
import os
import re
import shutil
import socket
from contextlib import suppress
from functools import cache
from pathlib import Path

from msgspec.structs import replace

from orchestrator import settings
from orchestrator.causes import Cause
from orchestrator.engines.command import Invocation, Rank
from orchestrator.engines.flags import Flags
from orchestrator.engines.launchers import run_engine_program
from orchestrator.engines.llama_cpp.build import NO_BUILD, Build
from orchestrator.engines.llama_cpp.flag_table import replacement_for
from orchestrator.engines.logs import clean_log_line
from orchestrator.engines.pins import git, image, packages, store
from orchestrator.engines.pins.store import Installation
from orchestrator.errors import BadInput, Failure
from orchestrator.host.processes import ProgramOutput, executable
from orchestrator.progress import Progress
from orchestrator.registry.schema import EngineSpec, Entry

SERVER = "llama-server"
FIT_TOOL = "llama-fit-params"
# Upstream also ships all of its programs as one, in which each is a subcommand.
_SINGLE_PROGRAM = "llama"
_SUBCOMMANDS = {SERVER: "serve", FIT_TOOL: "fit-params"}
_RPC_TIMEOUT_S = 5


def installed(spec: EngineSpec) -> Installation | None:
    """Return the build that this engine uses, or None if it is not installed. Raise if the build is not the pin."""
    if folder := settings.llama_bin_dir():
        return _users_own_build(spec, folder, must_match=False)
    if spec.bin_dir:
        if not spec.bin_dir.exists():
            return None
        return _users_own_build(spec, spec.bin_dir, must_match=True)
    if spec.image:
        return image.installed(spec)
    if recipe := recipe_of(spec):
        return store.installed(spec, recipe)
    on_path = shutil.which(SERVER)
    if on_path and not spec.git:
        return _users_own_build(spec, Path(on_path).parent, must_match=True)
    return None


def install(spec: EngineSpec, progress: Progress) -> Installation:
    """Install this engine's pin. Raise if it has no pin that we can install."""
    if spec.bin_dir:
        raise _no_server_in(spec.bin_dir)
    if spec.image:
        return image.install(spec, progress)
    if recipe := recipe_of(spec):
        return store.install(spec, recipe, progress)
    if spec.git:
        message = f'Engine "{spec.name}" ({spec.where}) names no commit of {spec.git}.'
        raise BadInput(Cause.NO_PIN, message, "Set commit to the one you trust, or bin_dir to your own build of it.")
    hint = "Set LOCAL_LLM_LLAMA_BIN_DIR, put llama-server on PATH, or pin one under [engines]."
    raise BadInput(Cause.NO_ENGINE, f"No llama-server was found for {spec.where}.", hint)


def recipe_of(spec: EngineSpec) -> store.Recipe | None:
    """Return how we install this pin, or None if the user provides the build."""
    if spec.conda:
        return packages.conda_recipe(store.for_this_platform(spec, spec.conda))
    if spec.archive:
        sha256 = None
        if spec.sha256:
            sha256 = store.for_this_platform(spec, spec.sha256)
        return packages.archive_recipe(store.for_this_platform(spec, spec.archive), sha256)
    if spec.git and spec.commit:
        return git.recipe(spec.git, spec.commit, spec.cmake_args)
    return None


def program_path(installation: Installation, name: str = SERVER) -> Path:
    """Return the file that holds one of a build's programs, whether or not it exists."""
    own_file = executable(installation.bin_dir, name)
    single_file = executable(installation.bin_dir, _SINGLE_PROGRAM)
    if single_file.is_file() and not own_file.is_file():
        return single_file
    return own_file


def stray_variables() -> tuple[str, ...]:
    """Return the LLAMA_* variables in our own environment, from which llama.cpp would read flags."""
    names = [name for name in os.environ if name.startswith("LLAMA_") and name != "LLAMA_CACHE"]
    return tuple(sorted(names))


def server_variables(entry: Entry) -> dict[str, str]:
    """Return the variables that we set for the entry's server."""
    return {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"} | entry.env  # so that CUDA0 is the card that NVML lists first


def program_call(*arguments: str, entry: Entry | None = None, tool: str | None = None) -> Invocation:
    """Return a call of the server, or of another of llama.cpp's programs.

    With an entry, the call has the variables and the folder of that entry's server, and so sees the same devices.
    """
    variables = {}
    folder = None
    if entry:
        variables = server_variables(entry)
        folder = entry.folder
    rank = Rank(list(arguments), variables)
    return Invocation(server=SERVER, tool=tool, ranks=[rank], folder=folder, unset=stray_variables())


def as_built(call: Invocation, installation: Installation | None) -> Invocation:
    """Return a call as this build takes it, which for upstream's single program is as a subcommand."""
    if installation is None or not _is_a_subcommand(call.program, installation):
        return call
    (rank,) = call.ranks
    rank = replace(rank, arguments=[_SUBCOMMANDS[call.program], *rank.arguments])
    return replace(call, tool=_SINGLE_PROGRAM, ranks=[rank])


def run_program(call: Invocation, installation: Installation, timeout_s: float = 60) -> ProgramOutput:
    """Run one of a build's programs to its end, and return its output."""
    return run_engine_program(as_built(call, installation), installation, timeout_s)


@cache
def build_of(installation: Installation | None, name: str = SERVER) -> Build:
    """Return what one installed program says in its --help. Each program is asked only once."""
    if installation is None:
        return NO_BUILD
    if not _is_a_subcommand(name, installation):
        return _help_of_own_file(installation, name)
    return Build(run_program(program_call("--help", tool=name), installation).text)


def holds_text(installation: Installation, text: bytes) -> bool:
    """Return True if the server or one of its libraries holds this text, which can tell what the help does not."""
    paths = [program_path(installation)]
    for folder in (installation.bin_dir, installation.bin_dir.parent / "lib"):
        paths += folder.glob("*llama*.*")
        paths += folder.glob("*ggml*.*")
    for path in set(map(Path.resolve, paths)):
        with (
            suppress(OSError, ValueError),  # a folder, or an empty file
            path.open("rb") as file,
            mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content,
        ):
            if content.find(text) >= 0:
                return True
    return False


def check_flags(entry: Entry, flags: Flags, named_files: list[Path], installation: Installation) -> None:
    """Raise if the build refuses this command line.

    With --version at the end, the server parses every flag and value and loads nothing.
    """
    call = program_call(*flags.words, "--version", entry=entry)
    output = run_program(replace(call, named_files=named_files), installation)
    if output.exit_code == 0:
        return
    said = _first_error_line(output.text) or output.last_line
    if not said.startswith("error"):
        without_flags = run_program(program_call("--version", entry=entry), installation)
        if without_flags.exit_code:
            raise _does_not_run(installation, said)
    check_rpc_workers(entry, flags)  # some builds connect to the workers as they parse
    problem, hint = _explain_refusal(said, entry, flags, build_of(installation))
    message = f'{entry.name} cannot start: engine "{entry.engine_spec.name}" {problem}.'
    raise BadInput(Cause.BAD_ARGUMENT, message, hint, said=said)


def check_rpc_workers(entry: Entry, flags: Flags) -> None:
    """Raise unless every worker that --rpc names accepts a connection."""
    workers = flags.get("--rpc") or ""
    for worker in workers.split(","):
        if not worker:
            continue
        host, _, port = worker.rpartition(":")
        if not (host and port.isdecimal() and int(port) < 2**16):
            message = f"{entry.where}: {worker} is not an RPC worker's address."
            raise BadInput(Cause.BAD_VALUE, message, "Write HOST:PORT.")
        try:
            socket.create_connection((host, int(port)), timeout=_RPC_TIMEOUT_S).close()
        except OSError as error:
            message = f"The RPC worker {worker} does not answer."
            hint = f"Start ggml-rpc-server (rpc-server in older builds) there with --host {host} --port {port}."
            raise Failure(Cause.NODE_UNREACHABLE, message, hint, said=str(error)) from None


def _is_a_subcommand(name: str, installation: Installation) -> bool:
    """Return True if a program has no file of its own, so that the single program must stand in for it."""
    if installation.image:  # upstream's server images have llama-server, and the other programs only as subcommands
        return name == FIT_TOOL and not _help_of_own_file(installation, name).takes("-m")
    return program_path(installation, name).stem == _SINGLE_PROGRAM


@cache
def _help_of_own_file(installation: Installation, name: str) -> Build:
    return Build(run_engine_program(program_call("--help", tool=name), installation).text)


def _users_own_build(spec: EngineSpec, folder: Path, must_match: bool) -> Installation:
    """Return the build in a folder of the user's. With `must_match`, raise if the engine pins another."""
    build = Installation("unpinned", folder)
    server = program_path(build)
    if not server.is_file():
        raise _no_server_in(folder)
    version = _version_as_of(build, tuple(path.stat().st_ctime_ns for path in build.files() if path.exists()))
    if _is_the_pin(version, spec):
        return Installation(f"bin_dir llama-server {version}", folder, True)
    pin = spec.commit or spec.version
    if pin and must_match:
        message = f'Engine "{spec.name}" ({spec.where}) is pinned to {pin}, but {server} is version {version}.'
        raise Failure(Cause.PIN_MISMATCH, message, "Rebuild it at the pin, or change the pin.")
    return Installation(f"unpinned llama-server {version}", folder, False)


@cache
def _version_as_of(installation: Installation, change_times: tuple[int, ...]) -> str:
    """Return a build's version. Entries that share a build ask it once, and again if one of its files changes."""
    return _version_of(installation)


def _version_of(installation: Installation) -> str:
    output = run_program(program_call("--version"), installation)
    if output.exit_code:
        raise _does_not_run(installation, output.last_line)
    if line := re.search(r"^version: (.*)", output.text, re.MULTILINE):
        return line[1].strip()
    return "unknown"


def _is_the_pin(version: str, spec: EngineSpec) -> bool:
    """Return True if a version holds the commit, the build number or the release that is pinned.

    A version reads like "9222 (3c585b3)" or "0.7.0 (build 11669, commit 3c585b3)". Tags begin with b or v.
    """
    pin = spec.commit or spec.version
    if not pin:
        return False
    for commit in re.findall(r"\b[0-9a-f]{7,40}\b", version):
        if commit.startswith(pin) or pin.startswith(commit):
            return True
    number = re.sub("^[bv]", "", spec.version or "")
    return number in re.findall(r"[\w.-]+", version)


def _no_server_in(folder: Path) -> BadInput:
    message = f"There is no {SERVER} in {folder}, and no {_SINGLE_PROGRAM}."
    return BadInput(Cause.NO_ENGINE, message, "Name the folder that holds it (build/bin).")


def _does_not_run(installation: Installation, said: str) -> Failure:
    if installation.image:
        hint = f"The image must have {SERVER} as its entrypoint, on PATH or in /app, and be built for this machine."
        return Failure(Cause.ENGINE_BROKEN, f"{SERVER} does not run in the {installation.pin}.", hint, said=said)
    hint = "Rebuild it for this machine."
    if library := re.search(r"shared libraries: ([^\s:]+)", said):
        hint = f"Install the package that has {library[1]}."
    return Failure(Cause.ENGINE_BROKEN, f"{program_path(installation)} does not run.", hint, said=said)


def _first_error_line(text: str) -> str | None:
    for line in map(clean_log_line, text.splitlines()):
        if line.startswith("error"):
            return line
    return None


def _explain_refusal(said: str, entry: Entry, flags: Flags, build: Build) -> tuple[str, str]:
    """Return the problem that the engine's error line shows, as a clause about the engine, and a hint for it."""
    if kv_type := re.search(r"Unsupported cache type: (\S+)", said):
        hint = f"Give it an engine that has that type ({entry.where}), or use one of f16, q8_0, q4_0."
        return f"does not know the KV type {kv_type[1]}", hint
    if device := re.search(r"invalid device: (\w+)", said):
        return f"has no device {device[1]}", "Check the driver; llama-server --list-devices names those that it sees."
    if path := re.search(r"(?:failed to open file|not a directory:) (.+)", said):
        return f"cannot open {path[1]}", f"Correct that path ({entry.where}); a container sees only what is mounted."
    if variable := re.search(r'environment variable "(\w+)"', said):
        return f"does not accept the value of {variable[1]}", f"Correct it in env ({entry.where})."
    general_hint = f"Correct it at {entry.where}; llama-server --help lists what this build takes."
    argument = re.search(r'argument:? "?([^\s"]+)', said)
    if argument is None:
        return "does not accept its command line", general_hint
    flag = argument[1]
    stands_alone = any(given.words == (flag,) for given in flags.items)
    if stands_alone and build.takes(flag):
        return f"needs a value after {flag}", f"Give it one at {entry.where}; llama-server --help lists them."
    if flag == "--reasoning-budget":
        hint = f"Remove reasoning_budget ({entry.where}), or pin a newer build."
        return "takes only -1 or 0 as a reasoning budget", hint
    replacement = replacement_for(flag)
    if replacement and not build.takes(flag) and build.takes(replacement.split()[0]):
        return f"does not have {flag}", f"Replace it with {replacement} in extra_args ({entry.where})."
    return f"does not accept {flag}", general_hint
