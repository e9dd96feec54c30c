"""An upgrade moves the default engine, and holds each entry that was not proven on the new one where it is.

This module knows which entries an upgrade concerns, and how the registry is written. `several.py` makes the loads.
"""

from datetime import UTC, datetime

from msgspec.structs import replace

from orchestrator.app.run.plan import Plan
from orchestrator.causes import Cause
from orchestrator.errors import BadInput
from orchestrator.registry import edit
from orchestrator.registry.overrides import with_overrides
from orchestrator.registry.schema import VECTOR_KINDS, Entry, Registry, entry_fingerprint
from orchestrator.reports.document import publishable
from orchestrator.secrets import safe_to_show


def new_default(registry: Registry, plan: Plan) -> str | None:
    """Return the engine that a plan tries as the default, or None if the plan is no upgrade."""
    trial = plan.trial
    if trial is None or not trial.every_entry or registry.packaged or "engine" not in registry.defaults:
        return None
    if len(trial.variants) != 1 or set(trial.variants[0]) != {"engine"}:
        return None
    engine: str | None = trial.variants[0]["engine"]
    return engine


def timed_twin_of(registry: Registry, plan: Plan, name: str) -> str | None:
    """Return an earlier entry of the plan that differs from this one only in thinking, and so has its speed."""
    own = _apart_from_thinking(registry.entry(name))
    for earlier in plan.names[: plan.names.index(name)]:
        if _apart_from_thinking(registry.entry(earlier)) == own:
            return earlier
    return None


def is_timed(registry: Registry, plan: Plan, name: str) -> bool:
    """Return True if an upgrade gives an entry a whole trial. The others get one load, for the full gate."""
    return registry.entry(name).kind not in VECTOR_KINDS and timed_twin_of(registry, plan, name) is None


def move_default(registry: Registry, engine: str, reasons_to_hold: dict[str, str], *, save: bool) -> Registry:
    """Make an engine the default in one write, and return the edited registry.

    Each entry that follows the default moves with it, unless it has a reason to be held.
    """
    followers = edit.followers_of_the_default(registry)
    today = datetime.now(UTC).date().isoformat()
    lines = {}
    for name, parent in followers.items():
        if name in reasons_to_hold:
            reason = publishable(safe_to_show(reasons_to_hold[name]))
            lines[name] = edit.EngineLine(
                str(registry.entry(name).engine), f"held back from {engine}, {today}: {reason}"
            )
        elif parent and (parent in reasons_to_hold or parent not in followers):
            lines[name] = edit.EngineLine(engine, f"it does not stay behind with {parent}")

    def require_what_was_tried(edited: Registry) -> None:
        for name in edited.entries:
            expected = registry.entries.get(name)
            if expected and name in followers and name not in reasons_to_hold:
                expected = with_overrides(registry, expected, {"engine": engine})
            if expected is None or entry_fingerprint(edited.entry(name)) != entry_fingerprint(expected):
                message = f"Moving the default engine would give {edited.entry(name).label} a set-up that is not tried."
                raise BadInput(Cause.CANNOT_APPLY, message, "Give that entry an engine of its own, and try again.")

    return edit.move_default_engine(registry, engine, lines, require_what_was_tried, save=save)


def _apart_from_thinking(entry: Entry) -> str:
    return entry_fingerprint(replace(entry, name="", reasoning=None, reasoning_beats_args=False))
