"""What a registry names, as far as its own words say. This needs no listing from the hub and no engine."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from orchestrator import settings
from orchestrator.engines.flags import wanted_draft
from orchestrator.engines.kinds import KINDS
from orchestrator.errors import BadInput
from orchestrator.registry.schema import EngineSpec, Model, Registry
from orchestrator.runs.seen import Named


def named_by(registry: Registry) -> Named:
    """Return the repositories that it names, and the paths that it names among our weights and engines."""
    repos, paths = set(), set()
    weights = settings.models_dir().resolve()
    for model in registry.models.values():
        repos |= repos_of(model)
        for path in paths_written_in(model):
            for place in (path.parent.resolve() / path.name, path.resolve()):  # a link, and its target
                if place.is_relative_to(weights):
                    paths.add(place.relative_to(weights))
    for spec in registry.engines.values():
        paths.update(folders_of(spec))
    return Named(sorted(repos), sorted(paths))


def repos_of(model: Model) -> set[str]:
    repos = [model.repo]
    with suppress(BadInput):  # its speculation is wrong, which its own commands report
        draft = wanted_draft(model)
        repos.append(draft.repo if draft else None)
    return set(filter(None, repos))


def paths_written_in(model: Model) -> Iterator[Path]:
    """Yield each file or folder that one of the entry's words could mean."""
    words = [model.file, model.mmproj, model.speculative.draft, *model.extra_args, *model.env.values()]
    for word in filter(None, words):
        for text in word.rpartition("=")[2].split(","):
            for name in {text, text.rpartition(":")[0] or text}:  # an adapter may be FILE:SCALE
                for base in (model.folder, settings.models_dir()):
                    yield from filter(os.path.exists, [base / os.path.expanduser(name)])  # noqa: PTH111 - never raises
    yield from filter(None, [model.chat_template_file])


def folders_of(spec: EngineSpec) -> Iterator[Path]:
    if spec.bin_dir:
        yield spec.bin_dir
    with suppress(BadInput):  # it has no pin for this platform
        if recipe := KINDS[spec.kind].recipe(spec):
            yield recipe.folder
