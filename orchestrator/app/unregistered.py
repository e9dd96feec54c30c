"""fit, for weights that have no entry: as `add` would register them, and with a quant chosen for the box."""

import os
import re
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from orchestrator.app.fit import NO_ENTRY, Answer, Question, fit
from orchestrator.app.project import Project
from orchestrator.configs.drafts import engine_of_kind
from orchestrator.engines.target import Target
from orchestrator.fit.advice import Option
from orchestrator.fit.verdict import BEST_FIRST
from orchestrator.registry.load import inherit, make_model
from orchestrator.registry.overrides import Overrides, dotted, overridden
from orchestrator.registry.schema import NEW_CONTEXT, NOTHINK, EngineSpec
from orchestrator.registry.tables import free_ports
from orchestrator.weights.choose import LATEST, bits_of, gguf_models
from orchestrator.weights.locate import Wanted, newest_listing
from orchestrator.weights.naming import keys_of

_MOST_USEFUL_BITS = 8  # more take twice the memory and the time, for answers that are hard to tell apart


def target_for(project: Project, text: str, overrides: Overrides) -> Target:
    """An entry of that name comes first."""
    registry = project.registry
    names_weights = re.search(r"[/\\]|\.gguf$", text, re.IGNORECASE) or os.path.exists(text)  # noqa: PTH110
    if text in registry.models or text.removesuffix(NOTHINK) in registry.models or not names_weights:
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
    return Target(replace(target.model, ctx_size=min(native, NEW_CONTEXT)), target.overrides)


def _is_gguf(keys: dict[str, str]) -> bool:
    if "repo" not in keys:
        return Path(keys["file"]).is_file()
    if "quant" in keys or "file" in keys:
        return True
    return bool(gguf_models(newest_listing(Wanted(Path(), keys["repo"], revision=keys.get("revision"))).files))


def fit_or_recommend(project: Project, question: Question) -> tuple[Question, Answer]:
    """For a repository with no quant, the answer is about the one that is recommended, or else the smallest."""
    if not (
        question.targets and question.targets[0].model.where == NO_ENTRY and question.targets[0].model.quant == LATEST
    ):
        return question, fit(project, question)
    first, *others = question.targets
    options = fit(project, replace(question, quants=True)).quants

    def about(option: Option) -> tuple[Question, Answer]:
        model = replace(first.model, name=f"{first.model.repo}:{option.name}", file=option.file, quant=None)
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
