"""One commit of llama.cpp or a fork, built with CMake.

The builds that lie between two pins, in order from the first to the second.
"""

import os
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from msgspec.structs import replace

from orchestrator.causes import Cause
from orchestrator.engines.pins import packages
from orchestrator.engines.pins.store import (
    Install,
    Installation,
    Recipe,
    engines_dir,
    for_this_platform,
    lock_name,
    this_platform,
)
from orchestrator.errors import BadInput, Failure
from orchestrator.host import processes
from orchestrator.host.processes import executable
from orchestrator.progress import Progress
from orchestrator.registry.schema import EngineSpec
from orchestrator.registry.source import IMAGE
from orchestrator.runs.records import fingerprint, locked
from orchestrator.secrets import with_bare_urls

_COMPILER_MIB = 2048  # nvcc's appetite for each job
_BUILD_HINT = "Read the log, and run `orchestrator doctor` to check the build tools. The next try goes on from here."
_OPTIONS = (
    *("-DCMAKE_BUILD_TYPE=Release", "-DBUILD_SHARED_LIBS=OFF", "-DLLAMA_CURL=OFF"),
    *("-DLLAMA_BUILD_UI=OFF", "-DLLAMA_USE_PREBUILT_UI=OFF"),  # the web UI is a download that no commit pins
)


def tools_needed(cmake_args: Sequence[str]) -> dict[str, bool]:
    needed = ["git", "cmake", "c++", *["nvcc"] * ("-DGGML_CUDA=ON" in cmake_args)]
    return {tool: shutil.which(tool, path=build_path()) is not None for tool in needed}


def build_path() -> str:
    """PATH for a build, with CUDA's folder added: the Spark keeps nvcc off the default one."""
    return os.pathsep.join([os.environ.get("PATH", ""), "/usr/local/cuda/bin"])


def recipe(url: str, commit: str, cmake_args: tuple[str, ...]) -> Recipe:
    def build(install: Install) -> Installation:
        _clone(install, url)
        built = _build(install, url, commit, cmake_args)
        shutil.rmtree(_source(install), ignore_errors=True)
        return built

    return Recipe(["git", url, commit, cmake_args], build, resumes=True)


class WorkTree:
    """One checkout in which commit after commit is built, so that each compiles only what has changed."""

    def __init__(self, spec: EngineSpec, progress: Progress) -> None:
        self._url, self._cmake_args = spec.git or "", spec.cmake_args
        self.folder = engines_dir() / fingerprint("work tree", self._url, self._cmake_args, this_platform())
        self._install = Install(spec, self.folder, progress)
        self._built: dict[str, Installation] = {}  # the one commit that it holds now

    def between(self, first: str, last: str) -> tuple[list[str], bool]:
        """The commits from one to the other along the main line, and whether the last is the newer."""
        self.folder.mkdir(parents=True, exist_ok=True)
        _clone(self._install, self._url)
        _git(self._install, "fetch", "--tags", "--force", "origin")  # without the network, what is here may do
        first, last = _resolve(self._install, first), _resolve(self._install, last)
        for older, newer in ((first, last), (last, first)):
            if _git(self._install, "merge-base", "--is-ancestor", older, newer).exit_code == 0:
                listing = _git(self._install, "rev-list", "--first-parent", "--reverse", f"{older}..{newer}")
                commits = [older, *listing.stdout.split()]
                return (commits, True) if older == first else (commits[::-1], False)
        raise BadInput(
            Cause.BAD_RANGE, f"Neither of {first} and {last} descends from the other.", "Give two of one branch."
        )

    def build(self, commit: str) -> Installation:
        if commit in self._built:
            return self._built[commit]
        self._built = {}
        for tool in ("llama-server", "llama-fit-params"):  # another commit's must not stand in for one that is not made
            for path in self.folder.glob(f"build/**/{executable(self.folder, tool).name}"):
                path.unlink()
        self._built[commit] = _build(self._install, self._url, commit, self._cmake_args)
        return self._built[commit]


def _source(install: Install) -> Path:
    return install.folder / "source"


def _environment(install: Install) -> dict[str, str]:
    """Return git's variables. A login in the address travels in these, so that no process list or clone holds it."""
    env = {**os.environ, "PATH": build_path(), "GIT_TERMINAL_PROMPT": "0"}
    url = install.spec.git or ""
    if url != with_bare_urls(url):
        index = int(env.get("GIT_CONFIG_COUNT") or 0)
        env[f"GIT_CONFIG_KEY_{index}"] = f"url.{url}.insteadOf"
        env[f"GIT_CONFIG_VALUE_{index}"] = with_bare_urls(url)
        env["GIT_CONFIG_COUNT"] = str(index + 1)
    return env


def _git(install: Install, *arguments: str) -> processes.ProgramOutput:
    return processes.capture(["git", "-C", _source(install), *arguments], _environment(install), timeout_s=600)


def _clone(install: Install, url: str) -> None:
    """An earlier build's clone is kept, so that its objects stay fresh."""
    source, finished = _source(install), install.folder / "checked-out"
    if finished.exists() and source.exists():
        return
    finished.unlink(missing_ok=True)
    shutil.rmtree(source, ignore_errors=True)
    url = with_bare_urls(url)
    # The history is needed too: llama.cpp takes its build number from the count of commits.
    clone: list[str | Path] = ["git", "clone", "--filter=blob:none", "--no-checkout", "--", url, source]
    install.run(f"cloning {url}", clone, "Check the address and the network.", _environment(install))
    finished.touch()


def _resolve(install: Install, name: str) -> str:
    """The whole hash of a commit, a tag or a branch."""
    is_a_hash = re.fullmatch(r"[0-9a-f]{7,64}", name)
    for spelling in [name] if is_a_hash else [f"origin/{name}", name]:
        found = _git(install, "rev-parse", "--verify", "--end-of-options", f"{spelling}^{{commit}}")
        if found.exit_code == 0:
            return found.stdout.strip()
    fetch: list[str | Path] = ["git", "-C", _source(install), "fetch", "--end-of-options", "origin", name]
    install.run(f"fetching {name}", fetch, "Check the commit.", _environment(install))
    return _git(install, "rev-parse", "FETCH_HEAD^{commit}").stdout.strip()


def _build(install: Install, url: str, commit: str, cmake_args: tuple[str, ...]) -> Installation:
    source, work, env = _source(install), install.folder / "build", _environment(install)
    head = _resolve(install, commit)
    install.run(
        "checking out", ["git", "-C", source, "checkout", "--force", "--detach", head], "Check the commit.", env
    )
    install.run("configuring", ["cmake", "-S", source, "-B", work, *_OPTIONS, *cmake_args], _BUILD_HINT, env)
    _make(install, work, "llama-server", env)
    if not _make_any(install, work, ["llama-fit-params"], env):
        install.progress.warn(f"this commit has no llama-fit-params, so fit will use its formula ({install.log})")
    if "-DGGML_RPC=ON" in cmake_args and not _make_any(install, work, ["ggml-rpc-server", "rpc-server"], env):
        install.progress.warn(f"its RPC worker could not be built ({install.log})")
    server = next(work.rglob(executable(work, "llama-server").name), None)
    if server is None:
        raise Failure(Cause.INSTALL_FAILED, "The build made no llama-server.", _BUILD_HINT, log=install.log)
    return Installation(f"git {url} {head}", server.parent)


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


_SHORT_HASH = 10


class Series:
    """Engines by label, from the good end to the bad one."""

    def __init__(self, specs: dict[str, EngineSpec], bad_is_newer: bool | None = None, tree: WorkTree | None = None):
        self.specs = specs
        self.bad_is_newer = bad_is_newer
        self._tree = tree

    @property
    def is_built_in_place(self) -> bool:
        """Whether each build takes the place of the one before."""
        return self._tree is not None

    def build(self, label: str) -> Installation | None:
        """None for an engine that is installed as any other is."""
        return self._tree.build(self.specs[label].commit or label) if self._tree else None


@contextmanager
def series_of(
    own: EngineSpec, engines: dict[str, EngineSpec], good: str, bad: str, among: Sequence[str], progress: Progress
) -> Iterator[Series]:
    """Each word is an engine's name, an archive's address, or what the entry's `own` engine is pinned by."""
    if among:
        yield _listed(own, engines, good, bad, among)
        return
    base = next((engines[word] for word in (good, bad) if word in engines), own)
    ends = [_pin_in(engines[word], base) if word in engines else word for word in (good, bad)]
    if base.conda:
        yield _conda_versions(base, ends, progress)
    elif base.git:
        tree = WorkTree(base, progress)
        with locked(lock_name(tree.folder), "bisecting this repository", progress):
            commits, bad_is_newer = tree.between(*ends)
            yield Series({one[:_SHORT_HASH]: _at_commit(base, one) for one in commits}, bad_is_newer, tree)
    else:
        raise _cannot_list(base)


def _cannot_list(spec: EngineSpec) -> BadInput:
    message = f'The builds between these two cannot be listed from engine "{spec.name}" ({spec.where}).'
    return BadInput(Cause.BAD_RANGE, message, "Use one conda or git engine, or name the builds in order with --among.")


def _pin_in(spec: EngineSpec, base: EngineSpec) -> str:
    if spec.conda and base.conda:
        return packages.version_in(for_this_platform(spec, spec.conda))
    if spec.commit and (spec.git, spec.cmake_args) == (base.git, base.cmake_args):
        return spec.commit
    raise _cannot_list(spec)


def _conda_versions(base: EngineSpec, ends: list[str], progress: Progress) -> Series:
    progress.working("listing conda-forge's builds")
    versions = packages.versions_of(for_this_platform(base, base.conda or ""))
    ends = [_without_b(end) for end in ends]
    for end in ends:
        if end not in versions:
            hint = f"Its newest are {', '.join(versions[-8:]) or 'none'}."
            raise BadInput(Cause.BAD_RANGE, f"conda-forge has no build {end} for this platform.", hint)
    wanted = _from_to(versions, *ends)
    return Series({one: _spec_for(base, one) for one in wanted}, versions.index(ends[1]) > versions.index(ends[0]))


def _listed(own: EngineSpec, engines: dict[str, EngineSpec], good: str, bad: str, among: Sequence[str]) -> Series:
    """An end that the list leaves out is taken to lie beyond it: the good one before, and the bad one after."""
    words = list(dict.fromkeys(among))
    if not {good, bad} & set(words) and sorted([good, *words, bad], key=_by_numbers) == [bad, *words, good]:
        words.reverse()  # the numbers in their names show that it runs from the bad end
    words = [good] * (good not in words) + words + [bad] * (bad not in words)
    return Series({word: engines.get(word) or _spec_for(own, word) for word in _from_to(words, good, bad)})


def _by_numbers(word: str) -> list[int]:
    return [int(digits) for digits in re.findall(r"\d{1,18}", word)]


def _from_to(words: list[str], first: str, last: str) -> list[str]:
    start, end = words.index(first), words.index(last)
    return words[start : end + 1] if start < end else words[end : start + 1][::-1]


def _without_b(version: str) -> str:
    return re.sub(r"^b(?=\d+$)", "", version)


def _at_commit(base: EngineSpec, commit: str) -> EngineSpec:
    return replace(base, name=commit[:_SHORT_HASH], commit=commit, bin_dir=None, version=None)


def _spec_for(base: EngineSpec, word: str) -> EngineSpec:
    bare = EngineSpec(name=word, where=base.where, kind=base.kind)
    if re.match(r"https?://", word):
        return replace(bare, name=word.partition("?")[0].rpartition("/")[2], archive=word)
    if base.image and IMAGE.fullmatch(word):
        return replace(base.with_image(word), name=word)
    if base.git and re.fullmatch(r"[0-9a-f]{7,64}", word):
        return _at_commit(base, word)
    if base.conda and re.fullmatch(r"b?\d[\w.]*", word):
        return replace(bare, conda=packages.at_version(for_this_platform(base, base.conda), _without_b(word)))
    if base.pip and re.fullmatch(r"\d[\w.+!-]*", word):
        return replace(bare, pip=f"{base.pip.partition('==')[0]}=={word}")
    hint = "Give an engine's name, an archive's address, or a version, commit or image like the entry's own."
    raise BadInput(Cause.BAD_RANGE, f"{word} names no build.", hint)
