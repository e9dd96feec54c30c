"""Container images, as docker or podman describes them."""

import re

import msgspec
from msgspec import Struct

from orchestrator.causes import Cause
from orchestrator.errors import Failure
from orchestrator.host.containers import ask_runtime

_ABSENT = re.compile(r"no such (?:image|object)|image not known|failed to find image", re.IGNORECASE)


class Image(Struct, frozen=True, kw_only=True):
    """An image, and how its containers are to be run."""

    runtime: str
    reference: str  # what the runtime is given
    arguments: tuple[str, ...] = ()
    mounts: tuple[str, ...] = ()
    # Known once it is on this machine.
    id: str | None = None
    has_a_source: bool = False  # it was pulled, and not built here
    entrypoint: tuple[str, ...] = ()
    command: tuple[str, ...] = ()
    variables: tuple[str, ...] = ()  # NAME=VALUE
    workdir: str = "/"
    user: str = ""

    @property
    def home(self) -> str | None:
        named = next((text.removeprefix("HOME=") for text in self.variables if text.startswith("HOME=")), None)
        is_root = self.user.partition(":")[0] in ("", "root", "0")
        return named or ("/root" if is_root else None)


class _Config(Struct, rename="pascal"):
    entrypoint: tuple[str, ...] | None = None
    cmd: tuple[str, ...] | None = None
    env: tuple[str, ...] | None = None
    working_dir: str | None = None
    user: str | None = None


class _Inspected(Struct, rename="pascal"):
    id: str
    repo_digests: list[str] | None = None
    config: _Config | None = None


def inspected(image: Image) -> Image | None:
    """The image with all that the runtime knows of it, or None if it is not on this machine."""
    try:
        printed = ask_runtime(image.runtime, "image", "inspect", image.reference)
    except Failure as error:
        if _ABSENT.search(error.said or ""):
            return None
        raise
    try:
        (found,) = msgspec.json.decode(printed, type=list[_Inspected])
    except ValueError as error:
        message = f"{image.runtime} described {image.reference} in a way that cannot be read."
        raise Failure(Cause.RUNTIME_FAILED, message, "Use docker or podman.", said=str(error)) from None
    config = found.config or _Config()
    return msgspec.structs.replace(
        image,
        id=f"sha256:{found.id.removeprefix('sha256:')}",
        has_a_source=any(not digest.startswith("localhost/") for digest in found.repo_digests or ()),
        entrypoint=config.entrypoint or (),
        command=config.cmd or (),
        variables=config.env or (),
        workdir=config.working_dir or "/",
        user=config.user or "",
    )
