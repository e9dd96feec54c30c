"""The store of installed engines, which has one folder for each pin.

A folder's manifest is written last, so a folder without one is an install that never finished. The manifest seals
the engine's files, and an engine whose files have changed since is refused.
"""

import hashlib
import platform
import re
import shutil
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import TypeVar

from msgspec import Struct
from msgspec.structs import force_setattr, replace

from orchestrator import settings
from orchestrator.causes import Cause
from orchestrator.errors import BadInput, Failure
from orchestrator.host import processes
from orchestrator.host.containers import Image
from orchestrator.progress import Progress
from orchestrator.registry.schema import EngineSpec
from orchestrator.runs.records import fingerprint, locked, read_if_sound, read_record, write_record
from orchestrator.secrets import with_bare_urls, without_secrets, words_without_secrets

_ENGINE_FILE = re.compile(
    r"(?:lib)?(?:llama(?:-server|-fit-params|-common)?(?:-impl)?|ggml[\w-]*|mtmd|vllm)(?:\.[\w.]+)?"
)
_ERROR_LINE = re.compile(r"(?i)\b(?:error|fatal)\b[: ]")
_PERCENT_DONE = re.compile(r"\[ *(\d+)%\]")  # as make prints it

_Pin = TypeVar("_Pin")


class Installation(Struct, frozen=True):
    """An Installation is an engine that is ready to run. `pin` says exactly which build it is."""

    pin: str
    bin_dir: Path
    pinned: bool = True
    sealed: bool = False  # whether we installed it and check it. A user's own build can change under its pin
    image: Image | None = None  # the container image that holds its programs, if they are not in `bin_dir`
    warning: str | None = None

    def __post_init__(self) -> None:
        force_setattr(self, "pin", with_bare_urls(self.pin))  # a pin is published, and its URL may hold a login

    def files(self) -> list[Path]:
        """Return the engine's programs and libraries."""
        files: list[Path] = []
        for folder in (self.bin_dir, self.bin_dir.parent / "lib"):
            if folder.is_dir():
                files += _engine_files_in(folder, folder.stat().st_ctime_ns)
        return files


@cache
def _engine_files_in(folder: Path, changed_ns: int) -> tuple[Path, ...]:
    """List a folder once for all the entries that use its build, and again if the folder has changed."""
    return tuple(path for path in sorted(folder.glob("*")) if _ENGINE_FILE.fullmatch(path.name) and path.is_file())


class Installer:
    """An Installer runs the commands of one install in its folder, logging them and showing their progress."""

    def __init__(self, spec: EngineSpec, folder: Path, progress: Progress) -> None:
        self.spec = spec
        self.folder = folder
        self.progress = progress
        self.log = folder.with_suffix(".log")

    def run(self, step: str, argv: Sequence[str | Path], hint: str, env: Mapping[str, str] | None = None) -> str:
        """Run a command and return the last line that it printed. If it fails, raise with `hint` as the fix.

        `step` says what the command does, in words that follow "while", such as "configuring".
        """
        label = f'engine "{self.spec.name}": {step}'
        last_line = ""
        first_error = ""
        self.progress.working(label)
        with self.log.open("a", encoding="utf-8", buffering=1) as log:
            log.write(f"$ {' '.join(words_without_secrets(map(str, argv)))}\n")

            def on_line(line: str) -> None:
                nonlocal last_line, first_error
                log.write(without_secrets(line))
                if line.strip():
                    last_line = line.strip()
                if not first_error and _ERROR_LINE.search(line):
                    first_error = last_line
                if percent := _PERCENT_DONE.match(line):
                    self.progress.working(label, int(percent[1]), 100)

            exit_code = processes.stream(argv, on_line, env)
        if exit_code:
            message = f'Engine "{self.spec.name}" ({self.spec.where}) failed while {step}.'
            raise Failure(Cause.INSTALL_FAILED, message, hint, said=first_error or last_line, log=self.log)
        return last_line


class Recipe(Struct, frozen=True):
    """A Recipe says how to install one pin. `key` holds all that decides the result, and `build` does the work."""

    key: object
    build: Callable[[Installer], Installation]
    resumes: bool = False  # whether `build` can go on from what a failed try left

    @property
    def folder(self) -> Path:
        return engines_dir() / fingerprint(self.key, this_platform())


class _Seal(Struct, frozen=True):
    """This records one file as it was when it was installed."""

    size_bytes: int
    modified_ns: int
    sha256: str


class _Manifest(Struct, frozen=True):
    """This records a finished install. Its paths are relative to the install's folder."""

    pin: str
    bin_dir: str
    seals: dict[str, _Seal]


def installed(spec: EngineSpec, recipe: Recipe) -> Installation | None:
    """Return what a recipe installed, or None if it has not been run to its end. Raise if a file has changed since."""
    folder = recipe.folder
    manifest = read_record(manifest_in(folder), _Manifest)
    if manifest is None:
        return None
    for name, seal in manifest.seals.items():
        if not _is_intact(folder / name, seal):
            message = f'Engine "{spec.name}" is not its pin: {name} has changed since it was installed.'
            raise Failure(Cause.PIN_MISMATCH, message, f"Delete {folder}, and it is installed afresh.")
    return Installation(manifest.pin, folder / manifest.bin_dir, sealed=True)


def install(spec: EngineSpec, recipe: Recipe, progress: Progress) -> Installation:
    """Follow a recipe and seal the result, unless another process has done so by the time that we hold the lock."""
    folder = recipe.folder
    with locked(lock_name(folder), f'installing engine "{spec.name}"', progress):
        if installation := installed(spec, recipe):
            return installation
        # It is built in place and not moved there, since conda prefixes and virtual environments hold their own path.
        _discard_unfinished(recipe)
        folder.mkdir(parents=True, exist_ok=True)
        try:
            installation = recipe.build(Installer(spec, folder, progress))
            _write_manifest(folder, installation)
        except BaseException:
            _discard_unfinished(recipe)
            raise
    progress.note(f'installed engine "{spec.name}": {installation.pin}')
    return replace(installation, sealed=True)


def engines_dir() -> Path:
    return settings.cache_dir() / "engines"


def lock_name(folder: Path) -> str:
    """Return the name of the lock that is held while an engine's folder is being changed."""
    return f"engine-{folder.name}"


def manifest_in(folder: Path) -> Path:
    return folder / "manifest.json"


def pin_in(folder: Path) -> str | None:
    """Return the pin that is installed in a folder, or None if its install never finished."""
    manifest = read_if_sound(manifest_in(folder), _Manifest)
    if manifest is None:
        return None
    return with_bare_urls(manifest.pin)


def this_platform() -> str:
    """Return this platform in conda's spelling, such as linux-64 or linux-aarch64."""
    system = {"win32": "win", "darwin": "osx"}.get(sys.platform, sys.platform)
    machine = platform.machine().lower()
    if machine in ("x86_64", "amd64"):
        machine = "64"
    return f"{system}-{machine}"


def for_this_platform(spec: EngineSpec, value: _Pin | Mapping[str, _Pin]) -> _Pin:
    """Return this platform's pin from a key that holds either one pin or a table of pins by platform."""
    if not isinstance(value, Mapping):
        return value
    if this_platform() not in value:
        message = f'Engine "{spec.name}" ({spec.where}) has no pin for {this_platform()}.'
        raise BadInput(Cause.NO_PIN, message, "Add one, or use an engine that is built from git or has a bin_dir.")
    return value[this_platform()]


def _discard_unfinished(recipe: Recipe) -> None:
    if not recipe.resumes:
        shutil.rmtree(recipe.folder, ignore_errors=True)


def _write_manifest(folder: Path, installation: Installation) -> None:
    seals = {str(path.relative_to(folder)): _seal(path) for path in installation.files()}
    bin_dir = installation.bin_dir.relative_to(folder)
    write_record(manifest_in(folder), _Manifest(installation.pin, str(bin_dir), seals))


def _seal(path: Path) -> _Seal:
    status = path.stat()
    with path.open("rb") as file:
        return _Seal(status.st_size, status.st_mtime_ns, hashlib.file_digest(file, "sha256").hexdigest())


def _is_intact(path: Path, seal: _Seal) -> bool:
    """Return True if a file is still what was sealed. It is hashed only if its size or its time has changed."""
    if not path.is_file():
        return False
    status = path.stat()
    if status.st_size == seal.size_bytes and status.st_mtime_ns == seal.modified_ns:
        return True
    return _seal(path).sha256 == seal.sha256
