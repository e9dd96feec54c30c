"""The user's own flags for `docker run`. They pass through, apart from those that would take a container from us.

A container image. A digest or an id is a pin already; a tag is locked to the id that it had when first seen.
"""

import re
import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from orchestrator import settings
from orchestrator.causes import Cause
from orchestrator.engines.flags import Flags
from orchestrator.engines.pins.store import Install, Installation
from orchestrator.errors import BadInput, Failure
from orchestrator.files import write_atomically
from orchestrator.host.containers import Image, inspected
from orchestrator.progress import Progress
from orchestrator.registry.schema import EngineSpec
from orchestrator.runs.records import fingerprint
from orchestrator.secrets import is_secret

_SPELLINGS = {"-e": "--env", "-v": "--volume", "--net": "--network", "-w": "--workdir", "-u": "--user"}
_REFUSED = {
    r"--detach|--restart|-[dit]*d[dit]*": "the supervisor stays attached to its container, and removes it",
    r"--tty|-i?ti?": "the server has no terminal",
    r"--name|--cidfile|--replace": "each container gets a name of ours, by which it is found again",
    r"--entrypoint": "the engine's program is found in the image, and started through the entrypoint that it has",
}


def flags_in(arguments: Sequence[str]) -> Flags:
    words = [part for word in arguments for part in re.split(r"(?<=^-[evwu])(?=[^=])", word)]  # -eNAME=VALUE
    return Flags(words, lambda flag: _SPELLINGS.get(flag, flag), "container_args")


def variables_in(arguments: Sequence[str]) -> dict[str, str]:
    assignments = (flag.value.partition("=") for flag in flags_in(arguments).items if flag.name == "--env")
    return {name: value for name, equals, value in assignments if equals}


def variables_in_files(arguments: Sequence[str], folder: Path) -> dict[str, str]:
    """Those of --env-file. The runtime itself reports a file that is missing."""
    paths = (folder / flag.value for flag in flags_in(arguments).items if flag.name == "--env-file")
    texts = (path.read_text(errors="replace") for path in paths if path.is_file())
    return dict(found for text in texts for found in re.findall(r"^\s*(\w+)=(.*)$", text, re.MULTILINE))


def require_usable(spec: EngineSpec) -> None:
    def error(problem: str, hint: str) -> BadInput:
        return BadInput(Cause.BAD_ENGINE, f'Engine "{spec.name}" ({spec.where}): container_args {problem}.', hint)

    for flag in flags_in(spec.container_args).items:
        if not flag.name.startswith("-") or len(flag.words) > 2:
            raise error(f"has {flag.words[-1]!r}, which belongs to no flag", "The engine's flags go in extra_args.")
        for pattern, reason in _REFUSED.items():
            if re.fullmatch(pattern, flag.name):
                raise error(f"cannot have {flag.name}", f"Remove it: {reason}.")
        if flag.name == "--rm" and flag.value not in ("", "true"):
            raise error("would keep its containers", "Remove --rm: each container goes when its program ends.")
        if flag.name == "--network" and flag.value != "host":
            raise error(f"asks for the network {flag.value}", "Remove it: the server listens on the host's own port.")
    for name, value in variables_in(spec.container_args).items():
        if is_secret(name, value):
            hint = f'Export it in your shell, and pass only its name: "--env", "{name}".'
            raise error(f"would put {name} on a command line", hint)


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
