"""The cheapest test that shows what is wrong with the bad end of a bisection."""

from msgspec import Struct
from msgspec.structs import replace

from orchestrator.app.searching.loads import Exam, Load
from orchestrator.measure.gate.checks import EXERCISE_NAMES
from orchestrator.measure.gate.result import GateResult
from orchestrator.measure.gate.scope import Scope
from orchestrator.units import listed


class Test(Struct, frozen=True):
    in_words: str
    exam: Exam | None  # None if it takes no load


def cheapest_test(bad: Load, whole: Exam) -> Test:
    """`whole` is what the bad end was asked."""
    launch, gate = bad.result.launch, bad.result.gate
    if launch is None:
        return Test("whether it takes the entry's flags and fits, with no load", None)
    if launch.observed is None:
        return Test("whether it loads", Exam(settings=whole.settings))
    if gate is None:
        return Test("whether it lives through the gate", replace(whole, grid=None))
    if gate.passed:
        return Test("speed", replace(whole, scope=None))
    return Test(f"the gate's {listed(gate.causes)}", Exam(settings=whole.settings, scope=_scope_of(gate)))


def signs_of(bad: Load) -> set[str]:
    """Two builds that share one of these are taken to have one fault."""
    error, gate = bad.result.outcome.error, bad.result.gate
    if error:
        return {error.cause}
    return set(gate.causes) if gate and not gate.passed else {"speed"}


def _scope_of(gate: GateResult) -> Scope:
    if failed := [name for name in EXERCISE_NAMES if name in gate.blockers]:
        return Scope(tuple(failed[:1]), "none")
    if not gate.documents:  # a short check failed, perhaps on a reply to one of the exercises
        asked = [check.name for check in gate.checks if check.name in EXERCISE_NAMES and check.status != "skipped"]
        return Scope(tuple(asked), "none")
    longest = max(gate.documents, key=lambda document: document.prompt_tokens or 0)
    lost = sum(not found for found in longest.recalled.values())
    shows_on_one = "prompt_cache" in gate.blockers or (
        "recall" in gate.blockers and lost > gate.settings.max_lost_codes
    )
    return Scope((), "longest" if shows_on_one else "all")
