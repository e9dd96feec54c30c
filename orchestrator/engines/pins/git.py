"""One commit of llama.cpp or a fork, built with CMake."""

import os
import shutil
from pathlib import Path

from orchestrator.engines.pins.store import Install, Installation, Recipe
from orchestrator.errors import Failure
from orchestrator.host import tools
from orchestrator.host.tools import executable

_COMPILER_MIB = 2048  # nvcc's appetite for each job
_BUILD_HINT = "Read the log, and run `orchestrator doctor` to check the build tools."


def build_path() -> str:
    """PATH for a build, with CUDA's folder added: the Spark keeps nvcc off the default one."""
    return os.pathsep.join([os.environ.get("PATH", ""), "/usr/local/cuda/bin"])


def recipe(url: str, commit: str, cmake_args: tuple[str, ...]) -> Recipe:
    def build(install: Install) -> Installation:
        from orchestrator.host.memory import host_pool

        source, work = install.folder / "source", install.folder / "build"
        env = {**os.environ, "PATH": build_path(), "GIT_TERMINAL_PROMPT": "0"}
        # The history is needed too: llama.cpp takes its build number from the count of commits.
        clone: list[str | Path] = ["git", "clone", "--filter=blob:none", "--no-checkout", "--", url, source]
        install.run(f"cloning {url}", clone, "Check the address and the network.", env)
        git: list[str | Path] = ["git", "-C", source]
        if tools.capture([*git, "cat-file", "-e", f"{commit}^{{commit}}"], env).exit_code:
            install.run(f"fetching {commit}", [*git, "fetch", "origin", commit], "Check the commit.", env)
        install.run("checking out", [*git, "checkout", "--detach", commit], "Check the commit.", env)
        head = tools.capture([*git, "rev-parse", "HEAD"], env).stdout.strip()

        options = ["-DCMAKE_BUILD_TYPE=Release", "-DBUILD_SHARED_LIBS=OFF", "-DLLAMA_CURL=OFF", *cmake_args]
        install.run("configuring", ["cmake", "-S", source, "-B", work, *options], _BUILD_HINT, env)
        jobs = max(1, min(os.cpu_count() or 1, int(host_pool().available_mib // _COMPILER_MIB)))
        make: list[str | Path] = ["cmake", "--build", work, "--config", "Release", "-j", str(jobs), "--target"]
        install.run("building llama-server", [*make, "llama-server"], _BUILD_HINT, env)
        try:
            install.run("building llama-fit-params", [*make, "llama-fit-params"], _BUILD_HINT, env)
        except Failure:
            install.progress.warn(f"this commit has no llama-fit-params, so fit will use its formula ({install.log})")

        server = next(work.rglob(executable(work, "llama-server").name), None)
        if server is None:
            raise Failure("install_failed", f"The build of {url} made no llama-server.", _BUILD_HINT, log=install.log)
        shutil.rmtree(source, ignore_errors=True)
        return Installation(f"git {url} {head}", server.parent)

    return Recipe(["git", url, commit, cmake_args], build)
