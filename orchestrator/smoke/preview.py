"""What would be launched, worked out without installing, downloading or starting anything."""

from msgspec import Struct

from orchestrator.engines import engine_for
from orchestrator.engines.values import Allowance, Command, Knobs
from orchestrator.errors import OrchestratorError
from orchestrator.host.box import this_box
from orchestrator.registry.values import Model
from orchestrator.serving.prepare import exposure_warnings


class Preview(Struct, frozen=True, kw_only=True):
    name: str
    command: Command
    knobs: Knobs
    engine: str
    pin: str | None  # None until it is installed
    download_bytes: int | None
    notes: list[str]


def preview(model: Model) -> Preview:
    engine, spec, notes = engine_for(model), model.engine_spec, []
    knobs, installation, bundle, allowance = engine.knobs(), engine.installed(), None, None
    if installation is None:
        notes.append(f'Engine "{spec.name}" is not installed yet, so the flags are spelled for a current build.')
        if spec.git and not spec.commit:
            notes.append(f"Its commit is not known: set commit or bin_dir at {spec.where}.")
    try:
        bundle = engine.locate()
        if engine.takes_allowance:
            allowance = Allowance(engine.size(bundle, None), this_box().smallest_device_mib)
    except OrchestratorError as error:
        notes.append(f"{error.message} {error.hint or ''}".strip())
    command = engine.command(bundle, installation, allowance)
    return Preview(
        name=model.name,
        command=command,
        knobs=knobs,
        engine=spec.name,
        pin=installation.pin if installation else None,
        download_bytes=sum(file.size_bytes for part in bundle.parts for file in part.missing) if bundle else None,
        notes=notes + command.warnings + exposure_warnings(model, knobs),
    )
