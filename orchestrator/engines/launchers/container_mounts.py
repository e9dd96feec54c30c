"""What a container sees of this machine: the files that its engine reads, the user's mounts, and compile caches."""

import posixpath
from pathlib import Path

from orchestrator.causes import Cause
from orchestrator.engines.launchers.command import Invocation, Rank
from orchestrator.engines.pins.container_args import flags_in
from orchestrator.errors import BadInput
from orchestrator.host.images import Image


def mount_flags(image: Image, invocation: Invocation, rank: Rank) -> list[str]:
    """The user's come last, and replace any of ours in the same place."""
    sources = {posixpath.normpath(path.as_posix()): path for path in (*invocation.reads, *rank.reads)}
    sources |= {_place_of(path, image, invocation): path for path in invocation.named_files}
    ours = {place: _read_only(path, place) for place, path in sources.items()}
    if image.id and image.home:
        # A volume starts with what the image has there, and belongs to the container's user. A folder does neither.
        volume = f"orchestrator-{image.id.removeprefix('sha256:')[:12]}"
        for cache in invocation.caches:
            place = posixpath.join(image.home, cache)
            ours[place] = ["--volume", f"{volume}-{posixpath.basename(cache).lstrip('.')}:{place}"]
    given = [*image.mounts, *(flag.value for flag in flags_in(image.arguments).items if flag.name == "--volume")]
    for mount in given:
        ours.pop(mount.partition(":")[2].partition(":")[0].rstrip("/"), None)
    theirs = [["--volume", mount] for mount in image.mounts]
    return [word for words in (*ours.values(), *theirs) for word in words]


def require_sources(image: Image) -> None:
    """Docker would make an empty folder in the place of one that is missing, and give it to root."""
    for source in (Path(mount.partition(":")[0]) for mount in image.mounts):
        if source.is_absolute() and not source.exists():
            raise BadInput(Cause.MISSING_FILE, f"There is no {source} to mount.", "Create it, or correct mounts.")


def _place_of(path: Path, image: Image, invocation: Invocation) -> str:
    """Its own path, unless it was named by a relative one. An image may need its own working folder."""
    rank, folder = invocation.ranks[0], invocation.folder
    is_named_in_full = any(str(path) in word for word in (*rank.arguments, *rank.env.values()))
    if is_named_in_full or not (folder and path.is_relative_to(folder)):
        return posixpath.normpath(path.as_posix())
    workdir = flags_in(image.arguments).get("--workdir") or image.workdir
    return posixpath.normpath(posixpath.join(workdir, path.relative_to(folder).as_posix()))


def _read_only(path: Path, place: str) -> list[str]:
    if ":" not in f"{path}{place}":
        return ["--volume", f"{path}:{place}:ro"]
    source, target = (text.replace('"', '""') for text in (str(path), place))
    return ["--mount", f'type=bind,"source={source}","target={target}",readonly']
