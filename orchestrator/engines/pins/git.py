"""One commit of llama.cpp or a fork, built with CMake."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

from orchestrator.engines.pins.store import Install, Installation, Recipe
from orchestrator.errors import Failure
from orchestrator.host import tools
from orchestrator.host.tools import executable

_COMPILER_MIB = 2048  # nvcc's appetite for each job
_BUILD_HINT = "Read the log, and run `orchestrator doctor` to check the build tools. The next try goes on from here."
_OPTIONS = (
    *("-DCMAKE_BUILD_TYPE=Release", "-DBUILD_SHARED_LIBS=OFF", "-DLLAMA_CURL=OFF"),
    *("-DLLAMA_BUILD_UI=OFF", "-DLLAMA_USE_PREBUILT_UI=OFF"),  # the web UI is a download that no commit pins
)


def build_path() -> str:
    """PATH for a build, with CUDA's folder added: the Spark keeps nvcc off the default one."""
    return os.pathsep.join([os.environ.get("PATH", ""), "/usr/local/cuda/bin"])


def recipe(url: str, commit: str, cmake_args: tuple[str, ...]) -> Recipe:
    def build(install: Install) -> Installation:
        source, work = install.folder / "source", install.folder / "build"
        env = {**os.environ, "PATH": build_path(), "GIT_TERMINAL_PROMPT": "0"}
        head = _check_out(install, url, commit, source, env)
        install.run("configuring", ["cmake", "-S", source, "-B", work, *_OPTIONS, *cmake_args], _BUILD_HINT, env)
        _make(install, work, "llama-server", env)
        if not _make_any(install, work, ["llama-fit-params"], env):
            install.progress.warn(f"this commit has no llama-fit-params, so fit will use its formula ({install.log})")
        if "-DGGML_RPC=ON" in cmake_args and not _make_any(install, work, ["ggml-rpc-server", "rpc-server"], env):
            install.progress.warn(f"its RPC worker could not be built ({install.log})")
        server = next(work.rglob(executable(work, "llama-server").name), None)
        if server is None:
            raise Failure("install_failed", f"The build of {url} made no llama-server.", _BUILD_HINT, log=install.log)
        shutil.rmtree(source, ignore_errors=True)
        return Installation(f"git {url} {head}", server.parent)

    return Recipe(["git", url, commit, cmake_args], build, resumes=True)


def _check_out(install: Install, url: str, commit: str, source: Path, env: dict[str, str]) -> str:
    """Returns the commit's whole hash. An earlier build's checkout is kept, so that its objects stay fresh."""
    git: list[str | Path] = ["git", "-C", source]
    finished = install.folder / "checked-out"
    if not (finished.exists() and source.exists()):
        shutil.rmtree(source, ignore_errors=True)
        # The history is needed too: llama.cpp takes its build number from the count of commits.
        clone: list[str | Path] = ["git", "clone", "--filter=blob:none", "--no-checkout", "--", url, source]
        install.run(f"cloning {url}", clone, "Check the address and the network.", env)
        if tools.capture([*git, "cat-file", "-e", f"{commit}^{{commit}}"], env).exit_code:
            install.run(f"fetching {commit}", [*git, "fetch", "origin", commit], "Check the commit.", env)
    install.run("checking out", [*git, "checkout", "--force", "--detach", commit], "Check the commit.", env)
    finished.touch()
    return tools.capture([*git, "rev-parse", "HEAD"], env).stdout.strip()


def _make(install: Install, work: Path, target: str, env: dict[str, str]) -> None:
    from orchestrator.host.memory import host_pool

    jobs = max(1, min(os.cpu_count() or 1, int(host_pool().available_mib // _COMPILER_MIB)))
    make: list[str | Path] = ["cmake", "--build", work, "--config", "Release", "-j", str(jobs), "--target", target]
    install.run(f"building {target}", make, _BUILD_HINT, env)


def _make_any(install: Install, work: Path, names: list[str], env: dict[str, str]) -> bool:
    """Build a tool that not every commit has, or that has had several names."""
    for name in names:
        with suppress(Failure):
            _make(install, work, name, env)
            return True
    return False
