"""fit and pull: the memory verdict, its advice, and the download that the verdict allows.

fit, for weights that have no entry: as `add` would register them, and with a quant chosen for the box.
"""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from orchestrator.app.project import Project
from orchestrator.causes import Cause
from orchestrator.configs.drafts import engine_of_kind
from orchestrator.engines.sizing import Sizing, SizingMethod
from orchestrator.engines.target import Target
from orchestrator.errors import BadInput
from orchestrator.fit.advice import Advice, Option, WhatIf, advise, other_quants
from orchestrator.fit.sized import named_box, on_one_box, size_target, with_main_pool, with_sizes
from orchestrator.fit.verdict import BEST_FIRST, Fit, judge
from orchestrator.host.box import Box, this_box
from orchestrator.progress import Progress
from orchestrator.registry.edit import free_ports
from orchestrator.registry.load import inherit, make_model
from orchestrator.registry.overrides import Overrides, dotted, overridden
from orchestrator.registry.schema import NEW_CONTEXT, NOTHINK, EngineSpec
from orchestrator.serving.prepare import beside_servers, box_for, in_the_way, prepare
from orchestrator.weights.files import LATEST, bits_of, gguf_models, keys_of
from orchestrator.weights.locate import Wanted, newest_listing

NO_ENTRY = "not in the registry"  # in place of a line of it


class Question(Struct, frozen=True, kw_only=True):
    """The targets and what-ifs are served together. `ctx_size`, `quants` and the advice are about the first target."""

    targets: Sequence[Target] = ()
    what_ifs: Sequence[Sizing] = ()
    box: Box | None = None  # None is this machine as it is now
    method: SizingMethod | None = None
    ctx_size: int | None = None
    quants: bool = False
    wants_advice: bool = True


class Answer(Struct, frozen=True):
    fit: Fit
    advice: Advice = Advice()
    quants: list[Option] = []
    applied_ctx: int | None = None
    recommended: str | None = None  # a quant, for a repository that was named without one


class Pulled(Struct, frozen=True):
    name: str
    pin: str
    bin_dir: Path
    weights: Path | None


def fit(project: Project, question: Question) -> Answer:
    targets = list(question.targets)
    if not targets and not question.what_ifs:
        raise BadInput(Cause.USAGE, "There is nothing to fit.", "Give the name of a model.")
    if question.ctx_size:
        targets[0] = targets[0].varied(ctx_size=question.ctx_size)
    if not targets:
        return Answer(judge(question.what_ifs, question.box or beside_servers(this_box())))
    leaving = [server for target in targets for server in in_the_way(target, project.state)]
    boxes = [question.box or beside_servers(target.read_box(), leaving) for target in targets]
    views = [(size_target(target, box, question.method), box) for target, box in zip(targets, boxes, strict=True)]
    sized, box = on_one_box(views)
    others = [*(one.sizing for one in sized[1:]), *question.what_ifs]
    verdict = judge([sized[0].sizing, *others], box)
    if not question.wants_advice:
        return Answer(verdict)
    what_if = WhatIf(*views[0], box, others)
    return Answer(verdict, advise(what_if), other_quants(what_if) if question.quants else [])


def planned_box(
    project: Project,
    name: str | None,
    *,
    memory_bytes: int | None = None,
    gpu_bytes: Sequence[int] = (),
    host_bytes: int | None = None,
) -> Box | None:
    """The box that these describe, or None for this machine as it is."""
    by_parts = bool(gpu_bytes) or host_bytes is not None
    if memory_bytes is not None and by_parts:
        raise BadInput(Cause.USAGE, "--memory is for a box with one pool.", "Use it, or --gpu with --host-memory.")
    if name:
        box = named_box(name, project.registry.boxes)
    elif by_parts:
        box = Box("planned box", None, planned=True)
    elif memory_bytes is not None:
        box = this_box()
    else:
        return None
    if memory_bytes is not None:
        return with_main_pool(box, memory_bytes)
    return with_sizes(box, gpu_bytes, host_bytes)


def apply_fit(project: Project, question: Question) -> Answer:
    """Write the context that was asked about, or else the largest that fits, and answer for the entry as it then is."""
    from orchestrator.registry.edit import set_values

    (target,) = question.targets
    if target.entry.where == NO_ENTRY:
        raise BadInput(Cause.USAGE, f"{target.name} has no entry to write to.", "Run `orchestrator add` first.")
    if target.overrides:
        message = "--apply would write a context that was judged with other settings than the entry has."
        raise BadInput(Cause.USAGE, message, "Write what you --set to the registry first, or drop --apply.")
    question = replace(question, box=question.box or box_for(target, project.state))  # one reading for both answers
    before = fit(project, question)
    ctx_size = question.ctx_size or before.advice.max_ctx
    if ctx_size is None or (question.ctx_size and not before.fit.passed):
        return before
    if Target(replace(target.entry, ctx_size=ctx_size)).knobs.ctx_size != ctx_size:
        message = f"{target.name} sets its context in extra_args, which would win over ctx_size."
        raise BadInput(
            Cause.BAD_ARGUMENT, message, f"Take it out of extra_args ({target.entry.where}), then apply again."
        )
    project.adopt(set_values(project.registry, target.name, {"ctx_size": ctx_size}))
    after = fit(project, replace(question, targets=[project.target(target.name)], ctx_size=None))
    return replace(after, applied_ctx=ctx_size)


def pull(project: Project, target: Target, progress: Progress, *, engine_only: bool, force: bool) -> Pulled:
    target.follow_its_tag(progress)
    installation, weights = target.install(progress), None
    if not engine_only:
        prepare(target, project.state, progress, force=force, refresh=True)
        weights = target.weights.main.path
    return Pulled(target.name, installation.pin, installation.bin_dir, weights)


_MOST_USEFUL_BITS = 8  # more take twice the memory and the time, for answers that are hard to tell apart


def target_for(project: Project, text: str, overrides: Overrides) -> Target:
    """An entry of that name comes first."""
    registry = project.registry
    names_weights = re.search(r"[/\\]|\.gguf$", text, re.IGNORECASE) or os.path.exists(text)  # noqa: PTH110
    if text in registry.entries or text.removesuffix(NOTHINK) in registry.entries or not names_weights:
        return project.target(text, overrides)
    keys: dict[str, Any] = keys_of(text)
    name = ":".join(filter(None, (keys.get("repo"), keys.get("quant") or Path(keys.get("file", "")).name)))
    is_gguf = _is_gguf(keys)
    if is_gguf and "file" not in keys:
        keys.setdefault("quant", LATEST)
    engine, new = engine_of_kind(registry, "llama.cpp" if is_gguf else "vllm")
    engines = registry.engines | {one: EngineSpec(name=one, where=NO_ENTRY, **new[one]) for one in new}
    keys |= {"n_parallel": 1, "port": next(free_ports(registry))}
    defaults = registry.defaults if engine == registry.defaults.get("engine") else {"engine": engine}
    model = make_model(name, NO_ENTRY, registry.path.parent, inherit(defaults, keys), engines)
    target = Target(overridden(replace(registry, engines=engines), model, overrides), dotted(overrides))
    if "ctx_size" in overrides:
        return target
    native = target.engine.size(target.weights, None).native_ctx or NEW_CONTEXT
    return Target(replace(target.entry, ctx_size=min(native, NEW_CONTEXT)), target.overrides)


def _is_gguf(keys: dict[str, str]) -> bool:
    if "repo" not in keys:
        return Path(keys["file"]).is_file()
    if "quant" in keys or "file" in keys:
        return True
    return bool(gguf_models(newest_listing(Wanted(Path(), keys["repo"], revision=keys.get("revision"))).files))


def fit_or_recommend(project: Project, question: Question) -> tuple[Question, Answer]:
    """For a repository with no quant, the answer is about the one that is recommended, or else the smallest."""
    if not (
        question.targets and question.targets[0].entry.where == NO_ENTRY and question.targets[0].entry.quant == LATEST
    ):
        return question, fit(project, question)
    first, *others = question.targets
    options = fit(project, replace(question, quants=True)).quants

    def about(option: Option) -> tuple[Question, Answer]:
        model = replace(first.entry, name=f"{first.entry.repo}:{option.name}", file=option.file, quant=None)
        asked = replace(question, targets=[Target(model, first.overrides), *others], quants=False)
        return asked, replace(fit(project, asked), quants=options)

    for option in sorted((one for one in options if one.verdict in ("fits", "tight")), key=_preference):
        asked, answer = about(option)  # the table goes by file sizes, and this by its own header
        if answer.fit.passed:
            return asked, replace(answer, recommended=option.name)
    return about(options[0])


def _preference(option: Option) -> tuple[bool, int, float]:
    """The largest that `fits`, or else the smallest that is `tight`, which has the most room to grow."""
    is_wasteful = bits_of(option.name) > _MOST_USEFUL_BITS
    wants_large = option.verdict == "fits" and not is_wasteful
    return is_wasteful, BEST_FIRST.index(option.verdict), -option.weights_mib if wants_large else option.weights_mib
