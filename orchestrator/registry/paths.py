"""How a path is written in a registry, so that a project can be moved or cloned."""

import os
from pathlib import Path


def written_path(path: Path, folder: Path) -> str:
    """Return a path for a registry in this folder: relative if it is inside, and else whole, with no `..`.

    Links are kept where they can be, since a link in a cache has the model's name and its target does not.
    """
    path = _without_climbing(path.absolute())
    for base in (_without_climbing(folder), folder.resolve()):
        if path.is_relative_to(base):
            relative = path.relative_to(base).as_posix()
            if not relative.startswith(("~", "packaged:")):  # these would be read as other places
                return relative
    return str(path)


def _without_climbing(path: Path) -> Path:
    """Return the same place with no `..`. That leads to the parent of a link's target, and not of the link."""
    place = Path(path.anchor)
    for part in path.parts[1:]:
        if part != "..":
            place /= part
        elif os.path.islink(place):  # noqa: PTH114 - Path's raises on a long name
            place = place.resolve().parent
        else:
            place = place.parent
    return place
