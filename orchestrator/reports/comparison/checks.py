"""What two runs show besides speed: the checks that turned, and their figures side by side."""

from collections.abc import Callable

from msgspec import Struct

from orchestrator.measure.gate.evidence import NOT_REACHED
from orchestrator.measure.gate.result import Check, GateResult, Status
from orchestrator.reports.comparison.sides import Side
from orchestrator.units import figure, format_mib, format_seconds


class Turn(Struct, frozen=True, kw_only=True):
    name: str
    a: Status
    b: Status
    detail: str  # of B's
    is_regression: bool


def turned(a: GateResult | None, b: GateResult | None) -> list[Turn]:
    """A check that a gate never reached has not turned."""
    before, after = ({one.name: one for one in gate.checks if _was_asked(one)} if gate else {} for gate in (a, b))
    return [
        Turn(
            name=name, a=old.status, b=new.status, detail=new.detail.splitlines()[0], is_regression=_regressed(old, new)
        )
        for name, old in before.items()
        if (new := after.get(name)) and new.status != old.status
    ]


def _was_asked(check: Check) -> bool:
    return check.detail != NOT_REACHED.detail


def _regressed(old: Check, new: Check) -> bool:
    """It fails now, or it proved a use of the server and no longer does."""
    if new.blocks or old.status != "pass":
        return new.blocks and not old.blocks
    if new.name == "fidelity":  # which is skipped where there is no baseline
        return new.status == "warn"
    return new.name in ("tool_calls", "multi_turn") and not new.advisory


def _gate(side: Side) -> str | None:
    gate = side.gate_summary
    return f"{'passed' if gate.passed else 'FAILED'}, {gate.correct}/{gate.items} right" if gate else None


def _fidelity(side: Side) -> str | None:
    found = side.gate_summary.fidelity if side.gate_summary else None
    return f"KL {found.mean_kl:.4f} from {found.baseline_id}" if found else None


def _recall(side: Side) -> str | None:
    return f"{figure(side.gate.longest_prompt_tokens, ',')} tokens" if side.gate and side.gate.documents else None


def _evaluation(side: Side) -> str | None:
    found = side.evaluation
    return f"{found.correct}/{found.items} right on {found.corpus}" if found else None


_FIGURES: dict[str, Callable[[Side], str | None]] = {
    "gate": _gate,
    "fidelity": _fidelity,
    "recalled": _recall,
    "eval": _evaluation,
    "memory": lambda side: format_mib(side.launch.memory_mib) if side.launch else None,
    "KV cache": lambda side: format_mib(side.launch.kv_mib) if side.launch else None,
    "load time": lambda side: format_seconds(side.launch.load_s) if side.launch and side.launch.load_s else None,
}


def figures(a: Side, b: Side) -> dict[str, tuple[str | None, str | None]]:
    both = {label: (of(a), of(b)) for label, of in _FIGURES.items()}
    return {label: pair for label, pair in both.items() if any(pair)}
