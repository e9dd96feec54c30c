"""Record a baseline from a live server."""

from datetime import UTC, datetime
from functools import partial

from orchestrator.causes import Cause
from orchestrator.endpoint.client import Client
from orchestrator.endpoint.facts import ServerFacts
from orchestrator.endpoint.predictions import predictor_for
from orchestrator.errors import Refused
from orchestrator.measure.fidelity.baseline import MOST_NOISE, Baseline
from orchestrator.measure.fidelity.prompts import Tokenisation, rendered_conversations
from orchestrator.measure.fidelity.reading import OnStep, noise, read
from orchestrator.measure.fidelity.script import compose
from orchestrator.progress import Progress


def record(
    client: Client, facts: ServerFacts, depth: int, configuration: dict[str, str], progress: Progress
) -> Baseline:
    model = client.endpoint.model

    def on_step(doing: str) -> OnStep:
        return partial(progress.working, f"{model}: {doing}")

    script = compose(client, depth, facts.context_tokens)
    new_predictor = partial(predictor_for, client, facts.software)
    predictions = read(new_predictor(), script, on_step("token probabilities"))
    measured = noise(new_predictor, script, predictions, lambda change: on_step(f"its noise, by {change}"))
    change = max(measured, key=measured.__getitem__)
    if measured[change] > MOST_NOISE:
        message = f"{model} differs from itself by a KL of {measured[change]:.3f} with {change}, and so is no baseline."
        raise Refused(Cause.TOO_NOISY, message, "Try another pin or back end, an f16 cache, or flash attention off.")
    return Baseline(
        model=model,
        recorded=datetime.now(UTC).date().isoformat(),
        weights=configuration.get("weights") or facts.weights_name,
        configuration=configuration,
        noise=measured,
        conversations=rendered_conversations(client),
        tokenisation=Tokenisation.by(client),
        script=script,
        predictions=predictions,
    )
