"""Everything before a load, in the order that refuses soonest: engine, flags, fit, and only then the download."""

from orchestrator.causes import Cause
from orchestrator.engines.target import Target
from orchestrator.errors import Failure, Refused
from orchestrator.fit.advice import advise
from orchestrator.fit.sized import Sized
from orchestrator.fit.verdict import Fit, judge
from orchestrator.fit.what_if import WhatIf
from orchestrator.host.box import Box
from orchestrator.progress import Progress
from orchestrator.runs.folders import StateFolder
from orchestrator.serving.neighbours import box_for


def admit(target: Target, state: StateFolder, progress: Progress, *, force: bool, refresh: bool = False) -> Sized:
    """Raises unless its engine takes its flags and it fits. No weights are downloaded."""
    target.engine.check_flags(target.install(progress))
    progress.working(f"{target.name}: checking the fit")
    if refresh:
        _refresh(target, progress)
    box = box_for(target, state)
    sized = size_for_launch(target, box, force)
    require_fit(sized, box, force)
    return sized


def prepare(target: Target, state: StateFolder, progress: Progress, *, force: bool, refresh: bool = False) -> Sized:
    sized, listed = admit(target, state, progress, force=force, refresh=refresh), target.weights
    target.download(progress)
    if target.weights == listed:
        return sized
    return size_for_launch(target, box_for(target, state), force)  # a conversion is another file


def _refresh(target: Target, progress: Progress) -> None:
    before = target.known_weights()
    try:
        target.refresh_weights()
    except Failure as error:
        if before is None:
            raise
        progress.warn(f"{target.name} stays at {before.main.label}, since the hub was not reached: {error.message}")
    if before and not before.main.missing and before.main.revision != target.weights.main.revision:
        progress.note(f"{target.name}: moving from {before.main.label} to {target.weights.main.label}")


def size_for_launch(target: Target, box: Box, force: bool) -> Sized:
    try:
        return Sized(target, target.engine.size(target.weights, target.installation, box))
    except Failure:
        if not force:
            raise
        return Sized(target, target.engine.size(target.weights, None, box))


def require_fit(sized: Sized, box: Box, force: bool) -> Fit:
    fit, model = judge([sized.sizing], box), sized.target.model
    if fit.may_launch or force:
        return fit
    if fit.verdict == "unknown":
        message = f"{model.name} may not fit: it {fit.summary}, without {' or '.join(fit.unknowns)}."
        raise Refused(
            Cause.FIT_UNKNOWN, message, "Pin an engine that has llama-fit-params, or take the risk with --force."
        )
    advice = advise(WhatIf(sized, box))
    settings = " or ".join(f"{key} = {value}{advice.proviso(key)}" for key, value in advice.keys.items())
    remedy = f"Set {settings} ({model.where})" if settings else "Use a smaller quant, or free memory"
    if fit.shortfall and sized.target.knobs.gpu_layers:
        remedy = f"Check the driver with `orchestrator doctor`, or set n_gpu_layers = 0 ({model.where})"
    elif fit.shortfall:
        remedy += ", or change that flag"
    message = f"{model.name} does not fit: it {fit.summary}."
    raise Refused(Cause.DOES_NOT_FIT, message, f"{remedy}; see `orchestrator fit {model.name}`.")
