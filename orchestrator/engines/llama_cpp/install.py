"""Find or install the llama.cpp that an engine entry pins.

The pinned binary checks its own command line: with --version at the end it parses everything and loads nothing.
"""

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
from orchestrator.engines.launchers import answer_of
from orchestrator.engines.llama_cpp.flag_table import Build
from orchestrator.engines.logs import clean
from orchestrator.engines.pins import git, image, packages, store
from orchestrator.engines.pins.store import Installation
from orchestrator.errors import BadInput, Failure
from orchestrator.host.processes import executable
from orchestrator.progress import Progress
from orchestrator.registry.schema import EngineSpec, Entry

SERVER, FIT_TOOL = "llama-server", "llama-fit-params"


def stray_variables() -> tuple[str, ...]:
    """The LLAMA_* variables in our environment, from which llama.cpp would read flags."""
    return tuple(sorted(name for name in os.environ if name.startswith("LLAMA_") and name != "LLAMA_CACHE"))


def own_variables(model: Entry) -> dict[str, str]:
    return {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"} | model.env  # so that CUDA0 is the card that NVML lists first


def binary(installation: Installation, name: str = SERVER) -> Path:
    return executable(installation.bin_dir, name)


def asking(*arguments: str, model: Entry | None = None, tool: str | None = None) -> Invocation:
    """A call of one of its programs. With a model it has that server's variables, and so sees the same devices."""
    rank = Rank(list(arguments), own_variables(model) if model else {})
    folder = model.folder if model else None
    return Invocation(server=SERVER, tool=tool, ranks=[rank], folder=folder, unset=stray_variables())


@cache
def build_of(installation: Installation | None, name: str = SERVER) -> Build:
    if installation is None:
        return Build()
    return Build(answer_of(asking("--help", tool=name), installation).text)


def holds_text(installation: Installation, text: bytes) -> bool:
    """Whether the server or one of its libraries holds this text: for what a build does and its help does not say."""
    folders = installation.bin_dir, installation.bin_dir.parent / "lib"
    libraries = [path for folder in folders for name in ("*llama*.*", "*ggml*.*") for path in folder.glob(name)]
    for path in {path.resolve() for path in (binary(installation), *libraries)}:
        with (
            suppress(OSError, ValueError),  # a folder, or an empty file
            path.open("rb") as file,
            mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content,
        ):
            if content.find(text) >= 0:
                return True
    return False


def installed(spec: EngineSpec) -> Installation | None:
    if folder := settings.llama_bin_dir():
        return _users_own(spec, folder, must_match=False)
    if spec.bin_dir:
        return _users_own(spec, spec.bin_dir, must_match=True) if spec.bin_dir.exists() else None
    if spec.image:
        return image.installed(spec)
    if recipe := recipe_of(spec):
        return store.installed(spec, recipe)
    on_path = shutil.which(SERVER)
    if on_path and not spec.git:
        return _users_own(spec, Path(on_path).parent, must_match=True)
    return None


def install(spec: EngineSpec, progress: Progress) -> Installation:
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
    if spec.conda:
        return packages.conda_recipe(store.for_this_platform(spec, spec.conda))
    if spec.archive:
        sha256 = store.for_this_platform(spec, spec.sha256) if spec.sha256 else None
        return packages.archive_recipe(store.for_this_platform(spec, spec.archive), sha256)
    return git.recipe(spec.git, spec.commit, spec.cmake_args) if spec.git and spec.commit else None


def _no_server_in(folder: Path) -> BadInput:
    return BadInput(Cause.NO_ENGINE, f"There is no {SERVER} in {folder}.", "Name the folder that holds it (build/bin).")


def does_not_run(installation: Installation, said: str) -> Failure:
    if installation.image:
        hint = f"The image must have {SERVER} as its entrypoint, on PATH or in /app, and be built for this machine."
        return Failure(Cause.ENGINE_BROKEN, f"{SERVER} does not run in the {installation.pin}.", hint, said=said)
    library = re.search(r"shared libraries: ([^\s:]+)", said)
    hint = f"Install the package that has {library[1]}." if library else "Rebuild it for this machine."
    return Failure(Cause.ENGINE_BROKEN, f"{binary(installation)} does not run.", hint, said=said)


def _users_own(spec: EngineSpec, folder: Path, must_match: bool) -> Installation:
    server = executable(folder, SERVER)
    if not server.is_file():
        raise _no_server_in(folder)
    unchecked = Installation("unpinned", folder)
    output = answer_of(asking("--version"), unchecked)
    if output.exit_code:
        raise does_not_run(unchecked, output.last_line)
    line = re.search(r"^version: (.*)", output.text, re.MULTILINE)
    version = line[1].strip() if line else "unknown"
    commits = re.findall(r"\b[0-9a-f]{7,40}\b", version)
    pin = spec.commit or spec.version or ""
    same_commit = bool(pin) and any(commit.startswith(pin) or pin.startswith(commit) for commit in commits)
    same_number = (spec.version or "").removeprefix("b") in re.findall(r"[\w.]+", version)
    matches = same_commit or same_number
    if pin and must_match and not matches:
        message = f'Engine "{spec.name}" ({spec.where}) is pinned to {pin}, but {server} is version {version}.'
        raise Failure(Cause.PIN_MISMATCH, message, "Rebuild it at the pin, or change the pin.")
    return Installation(f"{'bin_dir' if matches else 'unpinned'} llama-server {version}", folder, matches)


_REPLACEMENTS = {
    "--no-mmap": "--load-mode none",
    "--mmap": "--load-mode mmap",
    "--mlock": "--load-mode mlock",
    "--direct-io": "--load-mode dio",
    "-dio": "--load-mode dio",
    "--draft": "--spec-draft-n-max",
    "--draft-max": "--spec-draft-n-max",
    "--draft-n": "--spec-draft-n-max",
    "--draft-min": "--spec-draft-n-min",
    "--load-mode": "--no-mmap",
    "--reasoning": "--reasoning-budget 0",
}


def check_flags(model: Entry, flags: Flags, named_files: list[Path], installation: Installation) -> None:
    check = asking(*flags.words, "--version", model=model)
    output = answer_of(replace(check, named_files=named_files), installation)
    if output.exit_code == 0:
        return
    lines = [clean(line) for line in output.text.splitlines()]
    said = next((line for line in lines if line.startswith("error")), output.last_line)
    if not said.startswith("error") and answer_of(asking("--version", model=model), installation).exit_code:
        raise does_not_run(installation, said)
    check_rpc_workers(model, flags)  # some builds connect to them as they parse
    problem, hint = _explain(said, model, flags, build_of(installation))
    message = f'{model.name} cannot start: engine "{model.engine_spec.name}" {problem}.'
    raise BadInput(Cause.BAD_ARGUMENT, message, hint, said=said)


def _explain(said: str, model: Entry, flags: Flags, build: Build) -> tuple[str, str]:
    named = re.search(r'argument:? "?([^\s"]+)', said)
    flag = named[1] if named else "its command line"
    if kv_type := re.search(r"Unsupported cache type: (\S+)", said):
        hint = f"Give it an engine that has that type ({model.where}), or use one of f16, q8_0, q4_0."
        return f"does not know the KV type {kv_type[1]}", hint
    if device := re.search(r"invalid device: (\w+)", said):
        return f"has no device {device[1]}", "Check the driver; llama-server --list-devices names those that it sees."
    if variable := re.search(r'environment variable "(\w+)"', said):
        return f"does not accept the value of {variable[1]}", f"Correct it in env ({model.where})."
    if any(given.words == (flag,) for given in flags.items) and build.takes(flag):
        return f"needs a value after {flag}", f"Give it one at {model.where}; llama-server --help lists them."
    if flag == "--reasoning-budget":
        hint = f"Remove reasoning_budget ({model.where}), or pin a newer build."
        return "takes only -1 or 0 as a reasoning budget", hint
    if (instead := _REPLACEMENTS.get(flag)) and not build.takes(flag) and build.takes(instead.split()[0]):
        return f"does not have {flag}", f"Replace it with {instead} in extra_args ({model.where})."
    return f"does not accept {flag}", f"Correct it at {model.where}; llama-server --help lists what this build takes."


def check_rpc_workers(model: Entry, flags: Flags) -> None:
    for worker in filter(None, (flags.get("--rpc") or "").split(",")):
        host, _, port = worker.rpartition(":")
        if not (host and port.isdecimal() and int(port) < 2**16):
            raise BadInput(
                Cause.BAD_VALUE, f"{model.where}: {worker} is not an RPC worker's address.", "Write HOST:PORT."
            )
        try:
            socket.create_connection((host, int(port)), timeout=5).close()
        except OSError as error:
            hint = f"Start ggml-rpc-server (rpc-server in older builds) there with --host {host} --port {port}."
            message = f"The RPC worker {worker} does not answer."
            raise Failure(Cause.NODE_UNREACHABLE, message, hint, said=str(error)) from None
