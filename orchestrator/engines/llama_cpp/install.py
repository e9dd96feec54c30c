"""Find or install the llama.cpp that an engine entry pins."""

import mmap
import os
import re
import shutil
from contextlib import suppress
from functools import cache
from pathlib import Path

from orchestrator import settings
from orchestrator.causes import Cause
from orchestrator.engines.launchers.command import Invocation, Rank
from orchestrator.engines.launchers.placement import answer_of
from orchestrator.engines.llama_cpp.build import Build
from orchestrator.engines.pins import archive, conda, git, image, store
from orchestrator.engines.pins.store import Installation
from orchestrator.errors import BadInput, Failure
from orchestrator.host.tools import executable
from orchestrator.progress import Progress
from orchestrator.registry.schema import EngineSpec, Model

SERVER, FIT_TOOL = "llama-server", "llama-fit-params"


def stray_variables() -> tuple[str, ...]:
    """The LLAMA_* variables in our environment, from which llama.cpp would read flags."""
    return tuple(sorted(name for name in os.environ if name.startswith("LLAMA_") and name != "LLAMA_CACHE"))


def own_variables(model: Model) -> dict[str, str]:
    return {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"} | model.env  # so that CUDA0 is the card that NVML lists first


def binary(installation: Installation, name: str = SERVER) -> Path:
    return executable(installation.bin_dir, name)


def asking(*arguments: str, model: Model | None = None, tool: str | None = None) -> Invocation:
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
        return conda.recipe(store.for_this_platform(spec, spec.conda))
    if spec.archive:
        sha256 = store.for_this_platform(spec, spec.sha256) if spec.sha256 else None
        return archive.recipe(store.for_this_platform(spec, spec.archive), sha256)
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
