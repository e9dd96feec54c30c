"""Model files, whether they are here yet or not."""

from pathlib import Path
from typing import Literal

from msgspec import Struct

Format = Literal["gguf", "safetensors"]


def has_size(path: Path, size_bytes: int) -> bool:
    return path.is_file() and path.stat().st_size == size_bytes


class WeightFile(Struct, frozen=True):
    """One file. `name` is relative to its repository or folder, and `sha256` is the hub's if it gives one."""

    name: str
    size_bytes: int
    sha256: str | None = None


class Weights(Struct, frozen=True):
    format: Format
    folder: Path
    files: tuple[WeightFile, ...]
    repo: str | None = None
    revision: str | None = None
    licence: str | None = None  # as the hub lists it
    choice: str | None = None  # the fingerprint of what was asked for, under which its revision is held

    @property
    def path(self) -> Path:
        """What an engine is given: the first shard, or the folder of a safetensors model."""
        return self.folder / self.files[0].name if self.format == "gguf" else self.folder

    @property
    def paths(self) -> list[Path]:
        return [self.folder / file.name for file in self.files]

    @property
    def size_bytes(self) -> int:
        return sum(file.size_bytes for file in self.files)

    def has(self, file: WeightFile) -> bool:
        return has_size(self.folder / file.name, file.size_bytes)

    @property
    def missing(self) -> list[WeightFile]:
        return [file for file in self.files if not self.has(file)]

    @property
    def label(self) -> str:
        name = Path(self.files[0].name).name if self.format == "gguf" else "safetensors"
        return f"{self.repo}@{(self.revision or '')[:12]} {name}" if self.repo else self.path.name


class Bundle(Struct, frozen=True):
    """All that one server loads."""

    main: Weights
    draft: Weights | None = None
    projector: Weights | None = None

    @property
    def parts(self) -> list[Weights]:
        return [part for part in (self.main, self.draft, self.projector) if part]

    @property
    def paths(self) -> list[Path]:
        return [path for part in self.parts for path in part.paths]
