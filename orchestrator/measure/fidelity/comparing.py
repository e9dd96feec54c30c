"""Hold a live server to a baseline."""

from msgspec.structs import asdict

from orchestrator.causes import Cause
from orchestrator.endpoint.client import Client
from orchestrator.endpoint.facts import ServerFacts
from orchestrator.endpoint.predictions import predictor_for
from orchestrator.errors import Refused
from orchestrator.measure.configuration import differences
from orchestrator.measure.fidelity.baseline import Baseline
from orchestrator.measure.fidelity.divergence import divergence
from orchestrator.measure.fidelity.prompts import rendered_conversations, template_diff
from orchestrator.measure.fidelity.reading import OnStep, read
from orchestrator.measure.fidelity.result import Fidelity


def compare(
    baseline: Baseline,
    client: Client,
    facts: ServerFacts,
    configuration: dict[str, str],
    max_kl: float | None,
    on_step: OnStep,
) -> Fidelity:
    """The server must have the baseline's tokenizer."""
    script = baseline.script.within(facts.context_tokens)
    if not script.passages:
        raise Refused(
            Cause.CONTEXT_TOO_SMALL, "The context holds none of the baseline's passages.", "Raise the context."
        )
    predictor = predictor_for(client, facts.software)
    predictions = read(predictor, script, on_step)
    are_both_known = baseline.configuration and configuration
    return Fidelity(
        **asdict(divergence(script.passages, baseline.predictions, predictions)),
        baseline=baseline.label,
        baseline_id=baseline.id,
        floor=baseline.floor,
        max_kl=max_kl,
        deepest=max(predictions),
        reached_decoding=predictor.decoded_steps >= len(script.pairs) / 2,
        positions_left_out=len(baseline.predictions) - len(predictions),
        differences=differences(baseline.configuration, configuration) if are_both_known else None,
        template_diff=template_diff(baseline.conversations, rendered_conversations(client)),
    )
