"""Resolve a plan into loads: each entry's target and gate settings, and the fingerprints that a run knows them by."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from orchestrator import settings
from orchestrator.app.baselines import recording_for, with_its_baseline
from orchestrator.app.project import Project, vocabulary
from orchestrator.app.run.plan import Plan
from orchestrator.app.run.record import Run
from orchestrator.app.run.session import Session
from orchestrator.app.run.steps import steps_of
from orchestrator.causes import Cause
from orchestrator.engines.target import Target
from orchestrator.errors import BadInput, OrchestratorError
from orchestrator.measure.gate import checks
from orchestrator.measure.suites.own_cases import read_cases
from orchestrator.registry.overrides import gate_settings_for_url
from orchestrator.registry.schema import (
    VECTOR_KINDS,
    GateSettings,
    baseline_fingerprint,
    entry_fingerprint,
    portable_fingerprint,
    suites_fingerprint,
)
from orchestrator.serving.server import Server


class Load(Struct, frozen=True, kw_only=True):
    """A Load is one server to start or reach, and the steps to perform on it."""

    name: str
    target: Target | None  # None for a server at a URL
    plan: Plan
    settings: GateSettings
    server: Server | None = None  # one that the caller holds, to be used in place of a launch
    afterwards: Callable[[Session], None] | None = None  # called after the steps, while the server still runs


def loads_of(project: Project, plan: Plan) -> list[Load]:
    """Resolve each of a plan's entries, and refuse the mistakes that would otherwise show only after a load."""
    return [load_of(project, plan, name) for name in plan.entry_names]


def resolve_each(project: Project, plan: Plan) -> tuple[list[Load], dict[str, OrchestratorError]]:
    """Return the loads of the sound entries, and the error of each other one by its name.

    Raise for a name that is no entry's, and if no entry is sound: the mistake is then likely to be in the command.
    """
    for name in plan.names:
        project.registry.entry(name)
    loads = []
    mistakes = {}
    for name in plan.entry_names:
        try:
            loads.append(load_of(project, plan, name))
        except OrchestratorError as error:
            mistakes[name] = error
    if mistakes and not loads:
        raise next(iter(mistakes.values()))
    return loads, mistakes


def load_of(project: Project, plan: Plan, name: str) -> Load:
    """Return the load that a plan asks of one entry. Raise for a mistake in that entry."""
    plan = replace(plan, recording=recording_for(project, plan, name))
    steps = steps_of(plan)
    may_gate = plan.is_an_experiment or bool(plan.probe) or any(step.is_gate for step in steps)
    needs_text = plan.is_an_experiment or any(step.needs_text and step.name == plan.verb for step in steps)
    if plan.remote:
        settings.api_key(plan.remote.endpoint.api_key_env)
        target = None
        gate = gate_settings_for_url(plan.overrides, vocabulary())
    else:
        target = project.target(name, plan.overrides)
        gate = target.entry.gate
    gate = _with_flags(gate, plan.gate_overrides)
    checks.validate(gate)
    if may_gate:
        gate = with_its_baseline(project, plan, name if target else None, gate)
    read_cases(gate.suites)
    if target and needs_text and target.entry.kind in VECTOR_KINDS and not plan.tries_every_entry:
        raise BadInput(Cause.WRONG_KIND, f"{name} generates no text.", f"Use `orchestrator gate {name}`.")
    return Load(name=name, target=target, plan=plan, settings=gate)


def with_fingerprints(project: Project, run: Run, loads: list[Load]) -> Run:
    """Return a run's record with what these loads' results and verdicts will be known by."""
    portable = {load.name: portable_fingerprint(load.target.entry) for load in loads if load.target}
    changed_gate_keys = {name: run.changed_gate_keys_of(name) for name in run.portable}
    for load in loads:
        changed_gate_keys[load.name] = gate_keys_changed_in(project, load)
    return replace(
        run,
        configuration=run.configuration | fingerprints_of(loads),
        portable=portable | run.portable,  # an earlier one stays, so that an edit during the run shows
        changed_gate_keys=changed_gate_keys,
    )


def fingerprints_of(loads: list[Load]) -> dict[str, str]:
    """Return a fingerprint of each thing that the results of these loads depend on, by its name for the user."""
    fingerprints = {}
    for load in loads:
        if load.target:
            fingerprints[load.name] = entry_fingerprint(load.target.entry, with_gate=True)
        if load.settings.suites:
            fingerprints[f"{load.name}'s suites"] = suites_fingerprint(load.settings)
        if load.settings.baseline:
            fingerprints[f"{load.name}'s baseline"] = baseline_fingerprint(load.settings)
    return fingerprints


def _with_flags(gate: GateSettings, flags: dict[str, Any]) -> GateSettings:
    """Return an entry's gate settings as the gate's own flags change them.

    A flag replaces its key. But --require only adds, since it must never let go of what the entry requires.
    """
    still_required = [name for name in gate.require if name not in flags.get("advisory", ())]
    require = tuple(dict.fromkeys([*still_required, *flags.get("require", ())]))
    suites = tuple(Path(path) for path in flags.get("suites", gate.suites))
    return replace(gate, **flags | {"require": require, "suites": suites})


def gate_keys_changed_in(project: Project, load: Load) -> list[str]:
    """Return the keys in which a load's gate differs from the one that a bare `gate NAME` would run."""
    plan = load.plan
    if load.target is None or not (plan.gate_overrides or plan.recording):
        return []
    # A gate that comes before a recording may be excused from the entry's baseline, so that is resolved afresh.
    try:
        own = with_its_baseline(project, replace(plan, recording=None), load.name, load.target.entry.gate)
    except BadInput:
        return ["baseline"]
    keys = [key for key in own.__struct_fields__ if key != "keep_going"]  # which changes no answer
    return [key for key in keys if not _same_setting(getattr(own, key), getattr(load.settings, key))]


def _same_setting(first: object, second: object) -> bool:
    if isinstance(first, tuple | list) and isinstance(second, tuple | list):
        return set(first) == set(second)
    return first == second
