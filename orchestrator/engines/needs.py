"""The steps in an entry's `needs` that are still to be done before its server can start.

An import records there what it could not carry. We see for ourselves when an image is built, a file is there or the
nodes are named. Any other step stands until the user deletes it.
"""

import os

from orchestrator.causes import Cause
from orchestrator.engines.pins.image import image_as_written, runtime_of
from orchestrator.errors import BadInput, Failure
from orchestrator.host.containers import inspect_image
from orchestrator.registry.schema import Entry
from orchestrator.registry.source import local_path


def steps_left(entry: Entry) -> list[str]:
    """Return a sentence for each step that is not done yet."""
    steps = [_image_step(entry), *_file_steps(entry), _nodes_step(entry)]
    for step in entry.needs.steps:
        steps.append(f"{step.rstrip('.')}, then delete that step from needs.steps.")
    return [step for step in steps if step]


def require_steps_done(entry: Entry) -> None:
    """Refuse an entry that still has steps to be done."""
    if steps := steps_left(entry):
        hint = " ".join([*steps, "Delete from its needs whatever does not apply to you."])
        raise BadInput(Cause.NOT_READY, f"{entry.label} cannot start yet.", hint)


def _image_step(entry: Entry) -> str | None:
    spec = entry.engine_spec
    image = entry.needs.image
    if not image or spec.container_image != image:  # the user has chosen another engine or image since
        return None
    step = f"Build the image {image}"
    if entry.needs.build:
        step += f" with {entry.needs.build}"
    try:
        if inspect_image(image_as_written(spec)):
            return None
    except Failure:
        return f"{step}, and check that `{runtime_of(spec)} ps` works, since we cannot see its images."
    return f"{step}, or set image to one that is published."


def _file_steps(entry: Entry) -> list[str]:
    steps = []
    for name, origin in entry.needs.files.items():
        path = local_path(name, entry.folder)
        if not os.path.exists(path):  # noqa: PTH110 - Path's raises on a long name
            steps.append(f"Provide {path} ({origin})." if origin else f"Provide {path}.")
    return steps


def _nodes_step(entry: Entry) -> str | None:
    wanted = entry.needs.nodes
    boxes = len(entry.nodes) or 1 + len(entry.rpc)
    if wanted is None or boxes >= wanted:
        return None
    if entry.engine_spec.kind == "llama.cpp":
        return f"It needs {wanted} boxes: list the others in rpc."
    return f"It needs {wanted} boxes: list them in nodes, this one first."
