"""Say how many conversations of one depth stay warm on a box, and which change would keep one more.

The engine counts them and proposes changes. Each change is then sized, judged and counted as the entry itself was.
"""

from collections import Counter
from collections.abc import Sequence

from msgspec import Struct

from orchestrator.engines.sizing import Sizing
from orchestrator.engines.warmth import Change, Warmth
from orchestrator.errors import OrchestratorError
from orchestrator.fit.prompt_cache import with_cache_that_fits
from orchestrator.fit.sized import Sized, size_target
from orchestrator.fit.verdict import BEST_FIRST, Verdict, judge
from orchestrator.host.box import Box
from orchestrator.registry.schema import VECTOR_KINDS
from orchestrator.units import format_count, round_up

_CTX_STEP = 1024


class OneMore(Struct, frozen=True):
    """This holds a change that keeps more conversations warm, how many that makes, and how the target then fits."""

    change: Change
    conversations: int
    verdict: Verdict
    take_out: list[str]  # the words in `extra_args` that would win over its keys


def warmth_among(all_sized: Sequence[Sized], what_ifs: Sequence[Sizing], box: Box, depth: int) -> list[Warmth]:
    """Return the count for each of some targets that are served together, as if it were the last to be launched."""
    counts = []
    for sized in all_sized:
        others = [other.sizing for other in all_sized if other is not sized] + list(what_ifs)
        warmth = _warmth_on(sized, box, depth, others)
        if warmth.conversations and judge([sized.sizing, *others], box).verdict == "no":
            warmth = Warmth(None, "it does not fit, so it would not be launched")
        counts.append(warmth)
    return counts


def one_more(sized: Sized, box: Box, depth: int, warmth: Warmth, others: Sequence[Sizing]) -> OneMore | None:
    """Return the first of the engine's changes that keeps more and fits, or else the one that comes nearest to it."""
    found = []
    for change in warmth.changes:
        try:
            changed = _sized_with(change, sized, box)
        except OrchestratorError:
            continue  # the engine would refuse it
        verdict = judge([changed.sizing, *others], box).verdict
        count = _warmth_on(changed, box, depth, others).conversations
        if count is None or count <= (warmth.conversations or 0):
            continue
        overruling = Counter(sized.target.entry.extra_args) - Counter(changed.target.entry.extra_args)
        found.append(OneMore(change, count, verdict, list(overruling.elements())))
        if verdict == "fits":
            break
    return min(found, key=lambda one: BEST_FIRST.index(one.verdict), default=None)


def _warmth_on(sized: Sized, box: Box, depth: int, others: Sequence[Sizing]) -> Warmth:
    """Return how many conversations stay warm, with the prompt cache that a launch beside the others would get."""
    target = sized.target
    sizing = sized.sizing
    if target.entry.kind in VECTOR_KINDS:
        return Warmth(None, f"a model of the kind {target.entry.kind} holds no conversations")
    request_ctx = sizing.request_ctx or sizing.ctx_size
    if request_ctx is None:
        return Warmth(None, "the context that one request gets is not known")
    if depth >= request_ctx:
        reason = f"one request gets a context of {format_count(request_ctx)}, which must also hold the next turn"
        return Warmth(0, reason, changes=_longer_contexts(sized, depth))
    launched = with_cache_that_fits(sized, box, others).sizing
    installation = None if box.planned else target.installation
    return target.engine.warmth(target.weights, installation, box, launched, depth)


def _sized_with(change: Change, sized: Sized, box: Box) -> Sized:
    target = sized.target.varied(**change.keys)
    if change.words:
        target = target.varied(extra_args=(*target.entry.extra_args, *change.words))
    return size_target(target, box, sized.sizing.method, check_flags=False)


def _longer_contexts(sized: Sized, depth: int) -> tuple[Change, ...]:
    """Return the contexts that may hold a request of this depth: for slots that share it, and that divide it."""
    ctx_size = round_up(depth + 1, _CTX_STEP)
    slots = sized.target.knobs.slots or 1
    return tuple(Change({"ctx_size": size}) for size in sorted({ctx_size, ctx_size * slots}))
