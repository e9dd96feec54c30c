"""A launch, put in the terms of the layer that measures it and that knows no engine."""

import re

from orchestrator.engines.kinds import KINDS
from orchestrator.engines.logs import LogFacts
from orchestrator.engines.target import Target
from orchestrator.host.system import processor
from orchestrator.measure.configuration import Setup
from orchestrator.measure.gate.evidence import Claims
from orchestrator.serving.launch import Launch
from orchestrator.units import format_mib


def claims_of(target: Target, launch: Launch) -> Claims:
    knobs, seen = launch.knobs, launch.observed or LogFacts(engine=launch.engine)
    template = target.model.folder / (knobs.template_file or "")
    return Claims(
        kind=target.model.kind,
        reasoning=knobs.reasoning,
        reasoning_budget=knobs.reasoning_budget,
        ctx_per_slot=target.engine.promised_context(knobs, launch.sizing),
        slots=knobs.slots,
        model_path=str(launch.weights.main.path),
        template_file=knobs.template_file,
        template_text=template.read_text(encoding="utf-8", errors="replace") if template.is_file() else None,
        gpu_layers=knobs.gpu_layers,
        expects_gpu=launch.expects_gpu,
        layers_offloaded=seen.layers_offloaded,
        layers_total=seen.layers_total,
        uses_gpu=target.engine.uses_gpu(seen),
        reread_tokens=launch.sizing.reread_tokens,
        memory_floor_mib=target.model.memory_floor_mib,
        span_tokens=launch.sizing.span_tokens,
        configuration=launch.parts,
    )


def setup_of(launch: Launch) -> Setup:
    """The hardware is that of the machine that asks, so this is called where the launch was made."""
    box, meanings = launch.box, KINDS[launch.engine].flag_words
    hardware = [processor(), *(f"{format_mib(pool.total_mib)} of {pool.name}" for pool in box.pools)]
    if box.gpu:
        hardware.insert(0, box.gpu)
    settings = [meanings.get(flag, "{1}").format(_value_in(words), words) for flag, words in launch.tuning.items()]
    return Setup(
        hardware=", ".join(hardware),
        pin=launch.pin,
        weights=launch.identity.checkpoint,
        settings=list(filter(None, settings)),
        flags=" ".join(launch.tuning.values()),
    )


def _value_in(words: str) -> str:
    return re.sub(r"^[^ =]*[ =]?", "", words)
