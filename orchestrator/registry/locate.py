"""Which registry is meant, and where its runs and cards are kept."""

from pathlib import Path

from msgspec import Struct

from orchestrator import settings
from orchestrator.host.halo import halo_memory
from orchestrator.runs.folders import StateFolder


class Location(Struct, frozen=True):
    path: Path
    packaged: bool = False  # ours, for a user who has none; nothing is written beside it

    @property
    def state(self) -> StateFolder:
        return StateFolder(settings.state_dir(None if self.packaged else self.path.parent))

    @property
    def cards(self) -> Path:
        return (self.state.path if self.packaged else self.path.parent) / "cards"


def packaged_registry(halo: bool) -> Path:
    name = "models.halo.toml" if halo else "models.toml"
    # A wheel carries the repository's two registries as package data.
    return next(path for path in (settings.DATA_DIR / name, settings.DATA_DIR.parents[1] / name) if path.exists())


def find_registry(path: Path | None = None) -> Location:
    """The one that is named, else the one in this folder, else the packaged one."""
    named = path or settings.models_toml()
    if named:
        return Location(named.expanduser().absolute())
    halo = halo_memory() is not None
    if halo and Path("models.halo.toml").exists():
        return Location(Path("models.halo.toml").absolute())
    if Path("models.toml").exists():
        return Location(Path("models.toml").absolute())
    return Location(packaged_registry(halo), packaged=True)
