"""Carry out `fit` and `pull`: judge the memory, advise on it, and download what the verdict allows.

`fit` also takes weights that have no entry. They are judged as `add` would register them, and a repository that is
named without a quant gets one that suits the box.
"""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from orchestrator.app.new_entry import NO_ENTRY, entry_for_weights
from orchestrator.app.project import Project
from orchestrator.causes import Cause
from orchestrator.engines.flags import wanted_weights
from orchestrator.engines.sizing import Sizing, SizingMethod
from orchestrator.engines.target import Target
from orchestrator.engines.warmth import Warmth
from orchestrator.errors import BadInput, OrchestratorError, from_os_error
from orchestrator.fit.advice import Advice, Option, WhatIf, advise, other_quants
from orchestrator.fit.prompt_cache import with_cache_that_fits
from orchestrator.fit.shares import Share, shares_of, what_to_drop
from orchestrator.fit.sized import named_box, on_one_box, size_target, with_main_pool, with_sizes
from orchestrator.fit.verdict import BEST_FIRST, Fit, judge
from orchestrator.fit.warm import OneMore, one_more, warmth_among
from orchestrator.host.box import Box, this_box
from orchestrator.progress import Progress
from orchestrator.registry.edit import set_values
from orchestrator.registry.overrides import Overrides, checked_overrides, flatten_overrides
from orchestrator.registry.schema import NEW_CONTEXT, NOTHINK, VECTOR_KINDS, Registry
from orchestrator.serving.prepare import beside_servers, box_for, in_the_way, prepare
from orchestrator.weights.files import LATEST_QUANT, bits_of, gguf_models, keys_for_weights
from orchestrator.weights.locate import Wanted, find_local, newest_listing

_MOST_USEFUL_BITS = 8  # more take twice the memory and the time, for answers that are hard to tell apart


class Question(Struct, frozen=True, kw_only=True):
    """A Question is what `fit` is asked.

    The targets and what-ifs are served together. `ctx_size` and `quants` are about the first target, and there is
    advice only if it is the only one.
    """

    targets: Sequence[Target] = ()
    what_ifs: Sequence[Sizing] = ()
    box: Box | None = None  # None is this machine as it is now
    method: SizingMethod | None = None
    ctx_size: int | None = None
    depth: int | None = None  # the tokens of each conversation, to count how many stay warm
    quants: bool = False
    wants_advice: bool = True


class Answer(Struct, frozen=True):
    """An Answer is what `fit` replies to a Question."""

    fit: Fit
    advice: Advice = Advice()
    quants: list[Option] = []
    applied_ctx: int | None = None
    recommended: str | None = None  # a quant, for a repository that was named without one
    shares: list[Share] = []  # one for each target
    drop: list[str] = []  # the targets without which the rest would fit
    warmth: list[Warmth] = []  # one for each target, if a depth was given
    one_more: OneMore | None = None


class Row(Struct, frozen=True):
    """A Row says how one model would fit alone, or why it could not be sized."""

    name: str
    share: Share | None = None
    error: OrchestratorError | None = None
    warmth: Warmth | None = None

    @property
    def passed(self) -> bool:
        return self.share is not None and self.share.alone.passed


class Pulled(Struct, frozen=True):
    """This holds where `pull` put an entry's engine and weights."""

    name: str
    pin: str
    bin_dir: Path
    weights: Path | None


def fit(project: Project, question: Question) -> Answer:
    """Judge whether all that the question names fits its box together."""
    targets = list(question.targets)
    if not targets and not question.what_ifs:
        raise BadInput(Cause.USAGE, "There is nothing to fit.", "Give the name of a model.")
    if not targets:
        return Answer(judge(question.what_ifs, question.box or beside_servers(this_box())))
    if question.ctx_size:
        targets[0] = targets[0].varied(ctx_size=question.ctx_size)

    leaving = []
    for target in targets:
        target.require_ready()
        leaving += in_the_way(target, project.state)
    views = []  # each target's sizing, with the box as its own engine sees it
    for target in targets:
        own_box = question.box or beside_servers(target.read_box(), leaving)
        views.append((size_target(target, own_box, question.method), own_box))
        target.engine.check_files(target.weights, None if own_box.planned else target.installation)

    all_sized, box = on_one_box(views)
    first, *rest = all_sized
    others = [sized.sizing for sized in rest] + list(question.what_ifs)
    verdict = judge([first.sizing, *others], box)
    if verdict.may_launch and not others:  # say if the launch would cap the prompt cache
        capped = with_cache_that_fits(first, box).sizing
        verdict = replace(verdict, notes=[*verdict.notes, *capped.notes[len(first.sizing.notes) :]])
    answer = Answer(verdict, shares=shares_of(all_sized, box))
    if question.depth:
        answer = replace(answer, warmth=warmth_among(all_sized, question.what_ifs, box, question.depth))
    if rest:
        answer = replace(answer, drop=what_to_drop(answer.shares, question.what_ifs, box))
    elif question.wants_advice:
        answer = replace(answer, advice=advise(WhatIf(*views[0], box, others)))
        if question.depth:
            answer = replace(answer, one_more=one_more(first, box, question.depth, answer.warmth[0], others))
    if question.quants:
        answer = replace(answer, quants=other_quants(WhatIf(*views[0], box, others)))
    return answer


def fit_each(project: Project, names: list[str], overrides: Overrides, question: Question) -> list[Row]:
    """Put a question about each of these names alone, or about each entry if there are none."""
    checked_overrides(project.registry, overrides)  # a mistake in them is not one entry's
    names = list(dict.fromkeys(names or project.registry.entries))
    if not names:
        raise BadInput(Cause.USAGE, f"{project.path} has no entries.", "Give a repository or a file, or `add` one.")
    for name in names:
        if not _names_weights(project.registry, name):
            project.registry.entry(name)  # which refuses a misspelt name

    rows = []
    for name in names:
        try:
            alone = replace(question, targets=[target_for(project, name, overrides)], wants_advice=False)
            _, answer = fit_or_recommend(project, alone)
        except OrchestratorError as error:
            rows.append(Row(name, error=error))
        except OSError as error:
            rows.append(Row(name, error=from_os_error(error)))
        else:
            warmth = answer.warmth[0] if answer.warmth else None
            rows.append(Row(answer.shares[0].name, answer.shares[0], warmth=warmth))
    return rows


def fit_or_recommend(project: Project, question: Question) -> tuple[Question, Answer]:
    """Answer a question, and return the answer with the question that it is really about.

    For a repository that was named without a quant, that is the recommended quant, or the smallest if none fits.
    """
    if not _leaves_the_quant_open(question):
        return question, fit(project, question)
    options = fit(project, replace(question, quants=True, depth=None)).quants
    candidates = [option for option in options if option.verdict in ("fits", "tight")]
    for option in sorted(candidates, key=_preference):
        narrowed = _about_one_quant(question, option)
        answer = fit(project, narrowed)  # the table of options goes by file sizes, and this by the quant's own header
        if answer.fit.passed:
            return narrowed, replace(answer, quants=options, recommended=option.name)
    narrowed = _about_one_quant(question, options[0])
    return narrowed, replace(fit(project, narrowed), quants=options)


def apply_fit(project: Project, question: Question) -> Answer:
    """Write the context that was asked about, or else the largest that fits, and answer for the entry as it then is."""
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
        hint = f"Take it out of extra_args ({target.entry.where}), then apply again."
        raise BadInput(Cause.BAD_ARGUMENT, message, hint)

    project.adopt(set_values(project.registry, target.name, {"ctx_size": ctx_size}))
    after = fit(project, replace(question, targets=[project.target(target.name)], ctx_size=None))
    return replace(after, applied_ctx=ctx_size)


def pull_target(project: Project, target: Target, progress: Progress, *, engine_only: bool, force: bool) -> Pulled:
    """Install a target's engine and, if the target fits, download its newest weights."""
    target.require_ready()
    target.follow_its_tag(progress)
    installation = target.install(progress, force=force)
    weights = None
    if not engine_only:
        prepare(target, project.state, progress, force=force, refresh=True)
        weights = target.weights.main.path
    return Pulled(target.name, installation.pin, installation.bin_dir, weights)


def planned_box(
    project: Project,
    name: str | None,
    *,
    memory_bytes: int | None = None,
    gpu_bytes: Sequence[int] = (),
    host_bytes: int | None = None,
) -> Box | None:
    """Return the box that a name and these sizes describe, or None for this machine as it is."""
    is_given_by_parts = bool(gpu_bytes) or host_bytes is not None
    if memory_bytes is not None and is_given_by_parts:
        raise BadInput(Cause.USAGE, "--memory is for a box with one pool.", "Use it, or --gpu with --host-memory.")
    if name:
        box = named_box(name, project.registry.boxes)
    elif is_given_by_parts:
        box = Box("planned box", None, planned=True)
    elif memory_bytes is not None:
        box = this_box()
    else:
        return None
    if memory_bytes is not None:
        return with_main_pool(box, memory_bytes)
    return with_sizes(box, gpu_bytes, host_bytes)


def target_for(project: Project, text: str, overrides: Overrides) -> Target:
    """Return the target for an entry's name, a repository or a file. An entry of that name comes first."""
    registry = project.registry
    if not _names_weights(registry, text):
        return project.target(text, overrides)
    keys: dict[str, Any] = keys_for_weights(text)
    name = _name_for(keys)
    if not _is_gguf(keys):
        keys["engine"] = "vllm"
    else:
        if registry.default_kind != "llama.cpp":
            keys["engine"] = "llama.cpp"
        if "file" not in keys:
            keys.setdefault("quant", LATEST_QUANT)

    entry = entry_for_weights(registry, name, keys, overrides, thinks=True).resolved(registry, name)
    target = Target(entry, flatten_overrides(overrides))
    if "ctx_size" in overrides:
        return target
    native_ctx = target.engine.size(target.weights, None).native_ctx or NEW_CONTEXT
    return Target(replace(target.entry, ctx_size=min(native_ctx, NEW_CONTEXT)), target.overrides)


def options_of_add(registry: Registry, target: Target, assignments: list[str]) -> list[str]:
    """Return the options with which `add` registers weights just as they were sized.

    `assignments` are the arguments of --set, which have already been refused if they hold a secret.
    """
    entry = target.entry
    options = {"--repo": entry.repo, "--quant": entry.quant, "--file": entry.file}
    if not entry.repo:
        options["--file"] = str(find_local(wanted_weights(entry)))
    is_in_force = entry.ctx_size == target.knobs.ctx_size  # else `extra_args` sets another, which --ctx would take out
    is_the_default = entry.ctx_size == NEW_CONTEXT and entry.kind not in VECTOR_KINDS and not target.overrides
    if entry.ctx_size and is_in_force and not is_the_default:
        options["--ctx"] = str(entry.ctx_size)
    if "engine" in target.overrides:
        options["--engine"] = target.overrides["engine"]
    elif entry.engine_spec.kind != registry.default_kind:
        options["--engine"] = entry.engine_spec.kind

    words = []
    for option, value in options.items():
        if value:
            words += [option, value]
    if entry.revision and "revision" not in target.overrides:
        words += ["--set", f"revision={entry.revision}"]
    said_already = ["repo", "quant", "file"]
    if entry.ctx_size:
        said_already.append("ctx_size")
    if options.get("--engine"):
        said_already.append("engine")
    for assignment in assignments:
        if assignment.partition("=")[0].strip() not in said_already:
            words += ["--set", assignment]
    return words


def _names_weights(registry: Registry, text: str) -> bool:
    """Return True if the text is a repository or a path, and no entry's name."""
    if text in registry.entries or text.removesuffix(NOTHINK) in registry.entries:
        return False
    if re.search(r"[/\\]|\.gguf$", text, re.IGNORECASE):
        return True
    return os.path.exists(text)  # noqa: PTH110 - never raises


def _name_for(keys: dict[str, str]) -> str:
    """Return what weights with no entry are called: REPO, REPO:QUANT, REPO:FILE or FILE."""
    repo = keys.get("repo")
    quant_or_file = keys.get("quant") or Path(keys.get("file", "")).name
    if repo and quant_or_file:
        return f"{repo}:{quant_or_file}"
    return repo or quant_or_file


def _is_gguf(keys: dict[str, str]) -> bool:
    """Return True if these keys name GGUF weights, and False for a folder or a repository of safetensors."""
    if "repo" not in keys:
        return Path(keys["file"]).is_file()
    if "quant" in keys or "file" in keys:
        return True
    listing = newest_listing(Wanted(Path(), keys["repo"], revision=keys.get("revision")))
    return bool(gguf_models(listing.files))


def _leaves_the_quant_open(question: Question) -> bool:
    """Return True if the first target is a repository that was named without a quant."""
    if not question.targets:
        return False
    entry = question.targets[0].entry
    return entry.where == NO_ENTRY and entry.quant == LATEST_QUANT


def _about_one_quant(question: Question, option: Option) -> Question:
    """Return the question with this quant as its first target."""
    first, *others = question.targets
    entry = replace(first.entry, name=f"{first.entry.repo}:{option.name}", file=option.file, quant=None)
    return replace(question, targets=[Target(entry, first.overrides), *others], quants=False)


def _preference(option: Option) -> tuple[bool, int, float]:
    """Return a sort key that puts first the largest quant that `fits`, or else the smallest that is `tight`.

    The smallest has the most room to grow.
    """
    is_wasteful = bits_of(option.name) > _MOST_USEFUL_BITS
    size_rank = option.weights_mib
    if option.verdict == "fits" and not is_wasteful:
        size_rank = -size_rank
    return is_wasteful, BEST_FIRST.index(option.verdict), size_rank
