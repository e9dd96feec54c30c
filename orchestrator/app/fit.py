"""fit and pull: the memory verdict, its advice, and the download that the verdict allows."""

from collections.abc import Sequence
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from orchestrator.app.project import Project
from orchestrator.engines.sizing import Sizing, SizingMethod
from orchestrator.engines.target import Target
from orchestrator.errors import BadInput
from orchestrator.fit.advice import Advice, Option, advise, other_quants
from orchestrator.fit.sized import size_target
from orchestrator.fit.verdict import Fit, judge
from orchestrator.host.box import Box
from orchestrator.progress import Progress
from orchestrator.serving.neighbours import box_for
from orchestrator.serving.prepare import prepare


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


class Pulled(Struct, frozen=True):
    name: str
    pin: str
    bin_dir: Path
    weights: Path | None


def fit(project: Project, question: Question) -> Answer:
    targets = list(question.targets)
    if not targets and not question.what_ifs:
        raise BadInput("usage", "There is nothing to fit.", "Give the name of a model.")
    if question.ctx_size:
        targets[0] = targets[0].varied(ctx_size=question.ctx_size)
    box = question.box or box_for(targets, project.state)
    sized = [size_target(target, box, question.method) for target in targets]
    sizings = [*(one.sizing for one in sized), *question.what_ifs]
    if not (sized and question.wants_advice):
        return Answer(judge(sizings, box))
    quants = other_quants(sized[0], box) if question.quants else []
    return Answer(judge(sizings, box), advise(sized[0], box, sizings[1:]), quants)


def apply_fit(project: Project, question: Question) -> Answer:
    """Write the context that was asked about, or else the largest that fits, and answer for the entry as it then is."""
    from orchestrator.registry.edit import set_value

    (target,) = question.targets
    if target.overrides:
        message = "--apply would write a context that was judged with other settings than the entry has."
        raise BadInput("usage", message, "Write what you --set to the registry first, or drop --apply.")
    question = replace(question, box=question.box or box_for([target], project.state))  # one reading for both answers
    before = fit(project, question)
    ctx_size = question.ctx_size or before.advice.max_ctx
    if ctx_size is None or (question.ctx_size and not before.fit.passed):
        return before
    if Target(replace(target.model, ctx_size=ctx_size)).knobs.ctx_size != ctx_size:
        message = f"{target.name} sets its context in extra_args, which would win over ctx_size."
        raise BadInput("bad_argument", message, f"Take it out of extra_args ({target.model.where}), then apply again.")
    project.registry = set_value(project.registry, target.name, "ctx_size", ctx_size)
    after = fit(project, replace(question, targets=[project.target(target.name)], ctx_size=None))
    return replace(after, applied_ctx=ctx_size)


def pull(project: Project, target: Target, progress: Progress, *, engine_only: bool, force: bool) -> Pulled:
    installation, weights = target.install(progress), None
    if not engine_only:
        prepare(target, box_for([target], project.state), progress, force=force, refresh=True)
        weights = target.weights.main.path
    return Pulled(target.name, installation.pin, installation.bin_dir, weights)
