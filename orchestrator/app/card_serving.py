"""Describe for a card how an entry was served, or how it would be if it has not been run."""

import re
from contextlib import suppress

from msgspec.structs import replace

from orchestrator.engines.base import Knobs
from orchestrator.engines.target import KINDS, Target
from orchestrator.errors import OrchestratorError
from orchestrator.fit.advice import decode_ceiling
from orchestrator.fit.sized import size_target
from orchestrator.fit.verdict import judge
from orchestrator.host.box import Box, this_box
from orchestrator.host.hardware import processor_name
from orchestrator.registry.schema import EngineSpec
from orchestrator.reports.cards import tables
from orchestrator.reports.cards.material import PlannedEntry, Serving
from orchestrator.reports.cards.regions import card_text_without_secrets
from orchestrator.reports.document import publishable
from orchestrator.serving.launch import Launch
from orchestrator.serving.prepare import beside_servers
from orchestrator.serving.server import running_servers
from orchestrator.serving.setup import Setup
from orchestrator.units import counted, format_mib, format_range
from orchestrator.weights.read import identify, is_at_hand

_VERDICTS = {"fits": "fits", "tight": "only just fits", "unknown": "may not fit", "no": "does not fit"}


def machine_of(launch: Launch) -> str:
    """Return the name of what a load ran on: its GPUs, or else its processor."""
    ran_on_the_cpu = launch.observed and KINDS[launch.engine].uses_gpu(launch.observed) is False
    if ran_on_the_cpu:
        return launch.processor or "a CPU"
    return _name_of(launch.box, launch.processor)


def engine_of(launch: Launch) -> str:
    """Return the name and version of a load's engine, such as "llama.cpp 9222"."""
    source, _, build = _pin_of(launch).partition(" ")
    if source == "conda":  # NAME VERSION BUILD HASH
        return " ".join(build.split()[:2])
    build = re.sub(r" sha256:\w+|^llama-server |^vllm[ =]+|^ggml-org/llama\.cpp ", "", build)
    build = re.sub(r", commit \w+(?=\))", "", build)  # it follows a build's number
    return f"{launch.engine} {build}"


def serving_of(launch: Launch, entry_fingerprint: str | None) -> Serving:
    """Return how a load was served. The fingerprint is the entry's portable one, if that is known."""
    settings = {"Engine": _pin_of(launch), "Weights": launch.identity.checkpoint}
    knobs = launch.knobs
    if observed := launch.observed:
        knobs = replace(knobs, ctx_per_slot=observed.ctx_per_slot, slots=observed.slots or knobs.slots)
    settings |= _settings_in(launch.engine, knobs, launch.tuning)
    if launch.kv_mib is not None:
        settings["KV cache"] = format_mib(launch.kv_mib)
    if launch.headroom_mib is not None:
        settings["Memory left after the load"] = format_mib(launch.headroom_mib)

    setup = Setup.of_launch(launch)
    # The stamp of a large file is its place on one disk, which would tell two clones apart. A small one has a hash.
    hashed_files = [(name, stamp[:12]) for name, stamp in setup.files or [] if ":" not in stamp]
    setup = replace(setup, box=None, pin=_pin_of(launch), files=hashed_files, settings=entry_fingerprint)
    return Serving(
        machine=machine_of(launch), engine=engine_of(launch), setup=setup, identity=launch.identity, settings=settings
    )


def can_be_sized(target: Target) -> bool:
    """Return True if all that a fit reads of a target's weights is on this machine."""
    weights = target.known_weights()
    return weights is not None and all(is_at_hand(part) for part in weights.parts)


def plan_for(target: Target, configuration: str) -> PlannedEntry:
    """Return what is known and predicted of an entry. Neither the network nor the engine is asked."""
    entry = target.entry
    engine = _planned_engine(entry.engine_spec)
    tuning = target.engine.invocation(None, None, None).tuning
    flags = {flag: publishable(words) for flag, words in tuning.items()}
    checkpoint = publishable(" ".join(filter(None, [entry.repo, entry.quant, entry.file])))
    settings = {"Engine": engine} | _settings_in(entry.engine_spec.kind, target.knobs, flags)
    serving = Serving(machine="", engine=engine, setup=Setup(weights=checkpoint, flags=flags), settings=settings)
    plan = PlannedEntry(name=target.name, configuration=configuration, serving=serving)
    with suppress(OrchestratorError):  # `fit`, which the card then names, says what is wrong
        if can_be_sized(target):
            return _with_prediction(plan, target)
    return plan


def _with_prediction(plan: PlannedEntry, target: Target) -> PlannedEntry:
    box = beside_servers(this_box(), leaving=running_servers())  # a card outlasts whatever is served now
    sizing = size_target(target, box, "formula").sizing
    fit = judge([sizing], box)
    machine = _name_of(box, processor_name())
    need = format_range(fit.least_need_mib, fit.need_mib)
    if fit.unknowns:
        need = f"at least {need}"
    parts = [f"weights {format_mib(fit.weights_mib)}", f"KV cache {format_mib(fit.kv_mib)}"]
    settings = plan.serving.settings | {"Memory (predicted)": f"{need} in all: {', '.join(parts)}"}
    if ceiling_tps := decode_ceiling(sizing, box).decode_ceiling_tps:
        settings["Decode (predicted)"] = f"at most {ceiling_tps:,.0f} tokens a second, by the memory's bandwidth"
    serving = replace(plan.serving, machine=machine, identity=identify(target.weights.main), settings=settings)
    return replace(plan, serving=serving, prediction=f"{_VERDICTS[fit.verdict]} on {machine}, where it {fit.summary}")


def _name_of(box: Box, processor: str | None) -> str:
    if box.gpu is None:
        return processor or "a CPU"
    if len(box.cards) > 1:
        return box.name
    return box.gpu


def _pin_of(launch: Launch) -> str:
    return card_text_without_secrets(tables.short_pin(launch.pin))


def _planned_engine(spec: EngineSpec) -> str:
    for pin in (spec.commit, spec.version, spec.pip, spec.container_image, spec.conda):
        if isinstance(pin, str):
            pin = publishable(tables.short_pin(pin))
            return pin if spec.kind in pin else f"{spec.kind} {pin}"
    return f'{spec.kind}, as the registry\'s engine "{spec.name}"'


def _settings_in(engine_kind: str, knobs: Knobs, flags: dict[str, str]) -> dict[str, str]:
    """Return the settings that a reader asks about first, by label."""
    settings = {}
    if knobs.ctx_per_slot:
        settings["Context"] = f"{knobs.ctx_per_slot:,} tokens"
        if knobs.slots:
            settings["Context"] += f", for {counted(knobs.slots, 'request')} at a time"
    settings["Thinking"] = knobs.thinking

    patterns = []
    for key, spelling in KINDS[engine_kind].keys.items():
        if key.startswith("sampling."):
            patterns.append(spelling.partition(" ")[0])
    given = [words for flag, words in flags.items() if re.fullmatch("|".join(patterns), flag)]
    settings["Sampling"] = " ".join(given) or "the model's or the engine's defaults"
    return settings
