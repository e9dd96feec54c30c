"""The whole of `fit`: the verdict, the advice, and the advice applied."""

from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from orchestrator.engines import engine_for
from orchestrator.engines.values import Sizing
from orchestrator.errors import BadInput
from orchestrator.fit.advice import Advice, Option, advise, other_quants
from orchestrator.fit.plan import Method, size_model
from orchestrator.fit.verdict import Fit, judge
from orchestrator.host.box import Box
from orchestrator.registry.edit import set_value
from orchestrator.registry.values import Model, Registry


class Question(Struct, frozen=True, kw_only=True):
    """The models and what-ifs are served together. `ctx_size`, `quants` and the advice are about the first model."""

    box: Box
    models: Sequence[Model] = ()
    what_ifs: Sequence[Sizing] = ()
    method: Method | None = None
    ctx_size: int | None = None
    quants: bool = False


class Answer(Struct, frozen=True):
    fit: Fit
    advice: Advice
    quants: list[Option]
    applied_ctx: int | None = None


def answer(question: Question) -> Answer:
    models, box = list(question.models), question.box
    if question.ctx_size:
        models[0] = engine_for(models[0]).varied(ctx_size=question.ctx_size)
    sized = [size_model(model, box, question.method) for model in models]
    sizings = [*(one.sizing for one in sized), *question.what_ifs]
    advice = advise(sized[0], box, sizings[1:]) if sized else Advice()
    return Answer(judge(sizings, box), advice, other_quants(sized[0], box) if question.quants else [])


def apply(registry: Registry, question: Question) -> Answer:
    """Write the context that was asked about, or else the largest that fits, and answer for the entry as it then is."""
    before, model = answer(question), question.models[0]
    ctx_size = question.ctx_size or before.advice.max_ctx
    if ctx_size is None or (question.ctx_size and not before.fit.passed):
        return before
    if engine_for(replace(model, ctx_size=ctx_size)).knobs().ctx_size != ctx_size:
        message = f"{model.name} sets its context in extra_args, which would win over ctx_size."
        raise BadInput("bad_argument", message, f"Take it out of extra_args ({model.where}), then apply again.")
    edited = set_value(registry, model.name, "ctx_size", ctx_size).model(model.name)
    return replace(answer(replace(question, models=[edited], ctx_size=None)), applied_ctx=ctx_size)
