"""A container image. A digest or an id is a pin already; a tag is locked to the id that it had when first seen."""

import re
import shutil
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from orchestrator import settings
from orchestrator.causes import Cause
from orchestrator.engines.pins.container_args import require_usable
from orchestrator.engines.pins.store import Install, Installation
from orchestrator.errors import Failure
from orchestrator.host.images import Image, inspected
from orchestrator.progress import Progress
from orchestrator.registry.schema import EngineSpec
from orchestrator.runs.records import fingerprint
from orchestrator.textfile import write_atomically

_ID = re.compile(r"sha256:[0-9a-f]{12,64}|[0-9a-f]{64}")


def runtime_of(spec: EngineSpec) -> str:
    has_only_podman = shutil.which("podman") and not shutil.which("docker")
    return spec.runtime or ("podman" if has_only_podman else "docker")


def as_written(spec: EngineSpec) -> Image:
    """All that is known without asking the runtime."""
    require_usable(spec)
    return Image(
        runtime=runtime_of(spec), reference=spec.image or "", arguments=spec.container_args, mounts=spec.mounts
    )


def installed(spec: EngineSpec) -> Installation | None:
    """None too where the runtime does not answer, so that an entry can be shown and sized on any machine."""
    with suppress(Failure):
        return _held(spec)
    return None


def install(spec: EngineSpec, progress: Progress) -> Installation:
    if inspected(as_written(spec)) is None:
        _pull(spec, progress)
    found = _held(spec)
    if found is None:
        message = f'Engine "{spec.name}" ({spec.where}) is locked to {_short(_locked_id(spec))}, which is gone.'
        hint = f"{spec.image} is now another image. Run `orchestrator pull` on the entry to follow it."
        raise Failure(Cause.PIN_MISMATCH, message, hint)
    return found


def follow(spec: EngineSpec, progress: Progress) -> None:
    """Lock a tag to what it names now: in its registry if it came from one, and else on this machine."""
    before, here = _locked_id(spec), inspected(as_written(spec))
    if not _is_a_tag(spec):
        return
    if here is None:
        _pull(spec, progress)
    elif here.has_a_source:
        try:
            _pull(spec, progress)
        except Failure as error:
            progress.warn(f"{spec.image} is taken as it is on this machine, since it was not pulled: {error.said}")
    now = inspected(as_written(spec))
    if now and now.id and now.id != before:
        write_atomically(_lock(spec), now.id.encode())
        earlier = f", in place of {_short(before)}" if before else ""
        progress.note(f"{spec.image} is locked to {_short(now.id)}{earlier}")


def _held(spec: EngineSpec) -> Installation | None:
    named = inspected(as_written(spec))
    if not _is_a_tag(spec):
        return _installation(f"image {named.id if _is_an_id(spec) else spec.image}", named) if named else None
    locked_id = _locked_id(spec)
    if named and named.id and not locked_id:
        locked_id = named.id
        write_atomically(_lock(spec), locked_id.encode())
    if not locked_id:
        return None
    pin = f"image {spec.image} {locked_id}"
    if named and named.id == locked_id:
        return _installation(pin, replace(named, reference=locked_id))
    held = inspected(replace(as_written(spec), reference=locked_id))
    if held and named:
        moved = f"{spec.image} has moved to {_short(named.id)}, and {_short(locked_id)} is used until you run `pull`"
        return _installation(pin, held, moved)
    return _installation(pin, held) if held else None


def _installation(pin: str, image: Image, warning: str | None = None) -> Installation:
    return Installation(pin, _locks(), sealed=True, image=image, warning=warning)


def _pull(spec: EngineSpec, progress: Progress) -> None:
    runtime, reference = runtime_of(spec), spec.image or ""
    if _is_an_id(spec) or reference.startswith("localhost/"):
        message = f'Engine "{spec.name}" ({spec.where}) names the image {reference}, which {runtime} does not have.'
        raise Failure(Cause.INSTALL_FAILED, message, "Build it or load it: it has no registry to be pulled from.")
    _locks().mkdir(parents=True, exist_ok=True)
    hint = "Check its name, or build it if it is your own."
    Install(spec, _lock(spec), progress).run(f"pulling {reference}", [runtime, "pull", reference], hint)


def _is_an_id(spec: EngineSpec) -> bool:
    return _ID.fullmatch(spec.image or "") is not None


def _is_a_tag(spec: EngineSpec) -> bool:
    return not _is_an_id(spec) and "@" not in (spec.image or "")


def _locks() -> Path:
    return settings.cache_dir() / "image-ids"


def _lock(spec: EngineSpec) -> Path:
    return _locks() / fingerprint(runtime_of(spec), spec.image)


def _locked_id(spec: EngineSpec) -> str | None:
    if not _lock(spec).exists():
        return None
    text = _lock(spec).read_text(encoding="utf-8", errors="replace").strip()
    return text if _ID.fullmatch(text) else "sha256:" + "0" * 64  # a damaged lock holds to no image


def _short(image_id: str | None) -> str:
    return (image_id or "").removeprefix("sha256:")[:12]
