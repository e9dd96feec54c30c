"""A launch, put in the terms of the layer that measures it and that knows no engine."""

from orchestrator.engines.logs import LogFacts
from orchestrator.engines.target import Target
from orchestrator.measure.gate.evidence import Claims
from orchestrator.serving.launch import Launch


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
        configuration=_configuration_parts(target, launch),
    )


def _configuration_parts(target: Target, launch: Launch) -> dict[str, str]:
    """The launch in named parts, each of which `compare` counts as one difference."""
    parts = {
        "box": launch.box.name,
        "engine": launch.pin,
        "weights": launch.identity.checkpoint,
        "reasoning": launch.knobs.thinking,
        "speculative": launch.knobs.speculative,
    }
    for flag, words in launch.tuning.items():
        if group := target.engine.group_of(flag):
            parts[group] += f"; {words}"
        else:
            parts[flag] = words
    return parts
