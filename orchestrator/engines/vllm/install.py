"""Find or install the vLLM that an engine entry pins: a pip release, a container image, or the user's own."""

import os
import re
import shutil
import sys
from functools import cache
from pathlib import Path

from orchestrator.causes import Cause
from orchestrator.engines.launchers.command import Invocation, Rank
from orchestrator.engines.launchers.placement import answer_of
from orchestrator.engines.pins import image, pip, store
from orchestrator.engines.pins.git import build_path
from orchestrator.engines.pins.store import Installation
from orchestrator.errors import BadInput, Failure
from orchestrator.host import tools
from orchestrator.host.nvidia import nvidia_gpus
from orchestrator.progress import Progress
from orchestrator.registry.schema import EngineSpec

SERVER = "vllm"
# `vllm --version` imports torch, which takes many seconds.
VERSION_CODE = "import importlib.metadata as m; print(m.version('vllm'))"
_PRINT_SPECULATIVE = (
    "import importlib.util as u; folder = u.find_spec('vllm').submodule_search_locations[0];"
    "print(open(folder + '/config/speculative.py').read())"
)


def recipe_of(spec: EngineSpec) -> store.Recipe | None:
    return pip.recipe(spec.pip) if spec.pip and not spec.bin_dir else None


def installed(spec: EngineSpec) -> Installation | None:
    if spec.container_image:
        return image.installed(spec)
    if recipe := recipe_of(spec):
        found = store.installed(spec, recipe)
        return found and _verified(spec, found)
    on_path = shutil.which("vllm")
    folder = spec.bin_dir or (on_path and Path(on_path).parent)
    if not folder or not (folder / "vllm").is_file():
        return None
    pinned = bool(spec.version or spec.pip)
    pin = f"{'bin_dir' if pinned else 'unpinned'} vllm {version_in(folder)}"
    return _verified(spec, Installation(pin, folder, pinned))


def install(spec: EngineSpec, progress: Progress) -> Installation:
    if spec.container_image:
        return image.install(spec, progress)
    if recipe := recipe_of(spec):
        return _verified(spec, store.install(spec, recipe, progress))
    message = f'Engine "{spec.name}" ({spec.where}) has no vllm command in {spec.bin_dir or "PATH"}.'
    raise BadInput(Cause.NO_ENGINE, message, "Give it pip, image, or the bin_dir of an environment that holds vLLM.")


@cache
def version_in(bin_dir: Path) -> str:
    python = bin_dir / "python"
    output = tools.capture([python, "-P", "-c", VERSION_CODE]) if python.exists() else None
    if output is None or output.exit_code:
        output = tools.capture([bin_dir / "vllm", "--version"], timeout_s=300)
    version = re.search(r"^\d+\.\d+\S*", output.stdout, re.MULTILINE)
    if output.exit_code or not version:
        raise Failure(Cause.ENGINE_BROKEN, f"{bin_dir / 'vllm'} does not run.", "Reinstall it.", said=output.last_line)
    return version[0]


@cache
def speculative_source(installation: Installation) -> str | None:
    """The file in which this vLLM lists its speculation methods. Importing it would load torch."""
    if installation.image:
        call = Invocation(server=SERVER, tool="python3", ranks=[Rank(["-c", _PRINT_SPECULATIVE], {})])
        output = answer_of(call, installation)
        return None if output.exit_code else output.stdout
    found = installation.bin_dir.parent.glob("lib/*/site-packages/vllm/config/speculative.py")
    return next((path.read_text(encoding="utf-8") for path in found), None)


def tools_needed(installation: Installation | None) -> dict[str, bool]:
    """Triton and FlashInfer compile kernels while the model loads."""
    python = installation.bin_dir / "python" if installation else Path(sys.executable)
    path = os.pathsep.join([str(python.parent), build_path()])
    names = ["gcc", *["nvcc"] * bool(nvidia_gpus({})), *["ninja"] * bool(installation)]
    needed = {name: shutil.which(name, path=path) is not None for name in names}
    if python.exists():
        include = tools.capture([python, "-c", "import sysconfig; print(sysconfig.get_path('include'))"]).last_line
        needed["Python.h (python3-dev)"] = Path(include, "Python.h").is_file()
    return needed


def _verified(spec: EngineSpec, installation: Installation) -> Installation:
    wanted = spec.version or (spec.pip or "").partition("==")[2]
    version = version_in(installation.bin_dir)
    if wanted and wanted not in (version, version.partition("+")[0]):
        message = f'Engine "{spec.name}" ({spec.where}) is pinned to {wanted}, but its vLLM is {version}.'
        raise Failure(Cause.PIN_MISMATCH, message, "Install that version, or change the pin.")
    return installation
