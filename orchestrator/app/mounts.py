"""Find the folders that must be mounted before an entry can be served."""

import os
import sys
from pathlib import Path

from orchestrator import settings
from orchestrator.app.project import Project
from orchestrator.engines.target import Target
from orchestrator.registry.source import local_path

_MOST_LINKS = 40  # where Linux gives up on a path


def folders_needed(project: Project, target: Target) -> list[Path]:
    """Return the folders that a load of the target goes through, less those that lie on the way to another."""
    folders: set[Path] = set()
    for path in _paths_used(project, target):
        folders.update(_folders_through(path))
    on_the_way = {parent for folder in folders for parent in folder.parents}
    return sorted(folders - on_the_way)


def _paths_used(project: Project, target: Target) -> list[Path]:
    entry = target.entry
    paths = [Path(sys.executable), Path(sys.prefix), settings.DATA_DIR.parent]
    paths += [project.path, project.state.path, settings.cache_dir(), settings.models_dir()]
    paths.append(Path.home())  # which holds the load lock
    paths += target.engine.named_files()

    if weights := target.known_weights():
        paths += weights.paths
    else:  # their disk may be unmounted now
        names = (entry.file, entry.mmproj, entry.speculative.draft)
        paths += [local_path(name, entry.folder) for name in names if name]

    if entry.engine_spec.bin_dir:
        paths.append(entry.engine_spec.bin_dir)
    if target.installation and not target.installation.image:
        paths += [target.installation.bin_dir, *target.installation.files()]
    for mount in entry.engine_spec.mounts:
        source = Path(mount.partition(":")[0])
        if source.is_absolute():  # otherwise it names a volume
            paths.append(source)
    return paths


def _folders_through(path: Path) -> list[Path]:
    """Return the real folder that a path leads to, and that of each symbolic link on the way. systemd follows none."""
    folders = []
    path = path.absolute()
    for _ in range(_MOST_LINKS):
        link = next((part for part in [*reversed(path.parents), path] if os.path.islink(part)), None)  # noqa: PTH114
        if link is None:
            break
        folders.append(link.parent)
        path = link.parent / link.readlink() / path.relative_to(link)
    if os.path.isfile(path):  # noqa: PTH113 - Path's own tests raise in a folder that is closed to us
        path = path.parent
    return [Path(os.path.normpath(folder)) for folder in [*folders, path]]
