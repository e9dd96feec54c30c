"""show: what would be launched, worked out without installing, downloading or starting anything."""

from msgspec import Struct

from orchestrator.engines.launchers.command import Command
from orchestrator.engines.sizing import Allowance
from orchestrator.engines.target import Target
from orchestrator.errors import OrchestratorError
from orchestrator.weights.store import bytes_to_download


class Preview(Struct, frozen=True):
    target: Target
    command: Command
    download_bytes: int | None
    notes: list[str]


def preview(target: Target) -> Preview:
    spec, notes = target.model.engine_spec, []
    if target.installation is None:
        notes.append(f'Engine "{spec.name}" is not installed yet, so the flags are spelled for a current build.')
        if spec.git and not spec.commit:
            notes.append(f"Its commit is not known: set commit or bin_dir at {spec.where}.")
    weights = allowance = download_bytes = None
    try:
        weights = target.weights
        download_bytes = sum(map(bytes_to_download, weights.parts))
        if target.engine.takes_allowance:
            box = target.read_box()
            allowance = Allowance.on(box, target.engine.size(weights, None, box))
    except OrchestratorError as error:
        notes.append(f"{error.message} {error.hint or ''}".strip())
    command = target.command(weights, allowance).without_secrets()
    return Preview(target, command, download_bytes, notes + command.warnings)
