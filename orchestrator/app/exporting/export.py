"""export: a router's file, which is written whole or not at all."""

import re
from pathlib import Path
from typing import Literal

from orchestrator.app.environment import left_behind_warnings
from orchestrator.app.exporting.chosen import Export, choose, wanted_names
from orchestrator.app.exporting.llama_swap import write_llama_swap
from orchestrator.app.exporting.preset import write_preset
from orchestrator.app.project import Project
from orchestrator.host.box import Box
from orchestrator.outputs import Output, is_sealed, sealed
from orchestrator.progress import Progress

_KIND = "export"
_COMMENTS = {"llama-swap": "# {}", "preset": "; {}"}
_HOLDS = "This file holds:"


def export(
    project: Project,
    to: Literal["llama-swap", "preset"],
    names: list[str],
    progress: Progress,
    *,
    everything: bool,
    path: Path | None,
    box: Box | None,
    guard: bool,
) -> Export:
    """Export the entries. A file is left alone if the new one would lack a model that is named, or that it has now."""
    output = Output(path, _KIND, lambda data: is_sealed(data, _KIND)) if path else None
    done = Export(format=to)
    chosen = choose(project, names, everything, done)
    if to == "preset":
        write_preset(chosen, done)
    else:
        write_llama_swap(project, chosen, done, progress, box=box, guard=guard)

    due = [*names, *_models_in(output.old_bytes if output else b"")]
    done.missing = [name for name in wanted_names(project, names) if name in due and name not in done.exported]
    if done.text:
        done.warnings += left_behind_warnings()
        holds = _COMMENTS[to].format(" ".join([_HOLDS, *done.exported]))
        done.text = sealed(f"{done.text}{holds}\n", _KIND, _COMMENTS[to])
    if output and done.passed:
        # It may hold a system prompt, so it is no more readable than the registry.
        output.write(done.text.encode(), private=not project.path.stat().st_mode & 0o044)
    elif output:
        done.exported = []
        done.not_gated = []
    return done


def _models_in(old_export: bytes) -> list[str]:
    lines = re.findall(rf"^[#;] {_HOLDS}(.*)", old_export.decode(), re.MULTILINE)
    return " ".join(lines).split()
