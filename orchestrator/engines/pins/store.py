"""One folder for each pin. Its manifest is written last, so a folder without one is an install that never finished."""

import hashlib
import platform
import re
import shutil
import sys
from collections.abc import Callable, Mapping, Sequence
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
_Pin = TypeVar("_Pin")


class Installation(Struct, frozen=True):
    """An engine that is ready to run. `pin` says exactly which one it is."""

    pin: str
    bin_dir: Path
    pinned: bool = True
    sealed: bool = False  # ours, and checked against its manifest; a user's own build can change under its pin
    image: Image | None = None  # if its programs are in one, and not in `bin_dir`
    warning: str | None = None

    def __post_init__(self) -> None:
        force_setattr(self, "pin", with_bare_urls(self.pin))  # a pin is published, and its URL may hold a login

    def files(self) -> list[Path]:
        """Its programs and libraries."""
        places = self.bin_dir, self.bin_dir.parent / "lib"
        named = (path for place in places for path in sorted(place.glob("*")) if _ENGINE_FILE.fullmatch(path.name))
        return [path for path in named if path.is_file()]


class _Seal(Struct, frozen=True):
    size_bytes: int
    modified_ns: int
    sha256: str


class _Manifest(Struct, frozen=True):
    pin: str
    bin_dir: str
    seals: dict[str, _Seal]


class Install:
    """An install under way: its folder, and commands that are logged and shown."""

    def __init__(self, spec: EngineSpec, folder: Path, progress: Progress) -> None:
        self.spec = spec
        self.folder = folder
        self.progress = progress
        self.log = folder.with_suffix(".log")

    def run(self, step: str, argv: Sequence[str | Path], hint: str, env: Mapping[str, str] | None = None) -> str:
        """Returns the last line that the command printed."""
        label = f'engine "{self.spec.name}": {step}'
        last = first_error = ""
        self.progress.working(label)
        with self.log.open("a", encoding="utf-8", buffering=1) as log:
            log.write(f"$ {' '.join(words_without_secrets(map(str, argv)))}\n")

            def on_line(line: str) -> None:
                nonlocal last, first_error
                log.write(without_secrets(line))
                last = line.strip() or last
                if not first_error and re.search(r"(?i)\b(?:error|fatal)\b[: ]", line):
                    first_error = last
                if percent := re.match(r"\[ *(\d+)%\]", line):
                    self.progress.working(label, int(percent[1]), 100)

            exit_code = processes.stream(argv, on_line, env)
        if exit_code:
            message = f'Engine "{self.spec.name}" ({self.spec.where}) failed while {step}.'
            raise Failure(Cause.INSTALL_FAILED, message, hint, said=first_error or last, log=self.log)
        return last


class Recipe(Struct, frozen=True):
    """How to install one pin. `key` holds all that decides the result, and `build` does the work."""

    key: object
    build: Callable[[Install], Installation]
    resumes: bool = False  # whether `build` can go on from what a failed one left

    @property
    def folder(self) -> Path:
        return engines_dir() / fingerprint(self.key, this_platform())


def engines_dir() -> Path:
    return settings.cache_dir() / "engines"


def lock_name(folder: Path) -> str:
    return f"engine-{folder.name}"


def manifest_in(folder: Path) -> Path:
    return folder / "manifest.json"


def pin_in(folder: Path) -> str | None:
    """None for an install that never finished."""
    manifest = read_if_sound(manifest_in(folder), _Manifest)
    return with_bare_urls(manifest.pin) if manifest else None


def installed(spec: EngineSpec, recipe: Recipe) -> Installation | None:
    manifest = read_record(manifest_in(recipe.folder), _Manifest)
    if manifest is None:
        return None
    for name, seal in manifest.seals.items():
        if not _is_intact(recipe.folder / name, seal):
            message = f'Engine "{spec.name}" is not its pin: {name} has changed since it was installed.'
            raise Failure(Cause.PIN_MISMATCH, message, f"Delete {recipe.folder}, and it is installed afresh.")
    return Installation(manifest.pin, recipe.folder / manifest.bin_dir, sealed=True)


def install(spec: EngineSpec, recipe: Recipe, progress: Progress) -> Installation:
    folder = recipe.folder
    with locked(lock_name(folder), f'installing engine "{spec.name}"', progress):
        if found := installed(spec, recipe):
            return found
        # Built in place, not moved there: conda prefixes and virtual environments hold their own path.
        _clear(recipe)
        folder.mkdir(parents=True, exist_ok=True)
        try:
            built = recipe.build(Install(spec, folder, progress))
            seals = {str(path.relative_to(folder)): _seal(path) for path in built.files()}
            write_record(manifest_in(folder), _Manifest(built.pin, str(built.bin_dir.relative_to(folder)), seals))
        except BaseException:
            _clear(recipe)
            raise
    progress.note(f'installed engine "{spec.name}": {built.pin}')
    return replace(built, sealed=True)


def _clear(recipe: Recipe) -> None:
    if not recipe.resumes:
        shutil.rmtree(recipe.folder, ignore_errors=True)


def _seal(path: Path) -> _Seal:
    with path.open("rb") as file:
        return _Seal(path.stat().st_size, path.stat().st_mtime_ns, hashlib.file_digest(file, "sha256").hexdigest())


def _is_intact(path: Path, seal: _Seal) -> bool:
    if not path.is_file():
        return False
    untouched = (path.stat().st_size, path.stat().st_mtime_ns) == (seal.size_bytes, seal.modified_ns)
    return untouched or _seal(path).sha256 == seal.sha256


def this_platform() -> str:
    """This platform in conda's spelling, such as linux-64 or linux-aarch64."""
    system = {"win32": "win", "darwin": "osx"}.get(sys.platform, sys.platform)
    machine = platform.machine().lower()
    return system + "-" + {"x86_64": "64", "amd64": "64"}.get(machine, machine)


def for_this_platform(spec: EngineSpec, value: _Pin | Mapping[str, _Pin]) -> _Pin:
    if not isinstance(value, Mapping):
        return value
    if this_platform() not in value:
        message = f'Engine "{spec.name}" ({spec.where}) has no pin for {this_platform()}.'
        raise BadInput(Cause.NO_PIN, message, "Add one, or use an engine that is built from git or has a bin_dir.")
    return value[this_platform()]
