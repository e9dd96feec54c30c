"""Was each speculated token the plain server's choice, or within its noise of it?

Comparing texts cannot tell. On a GPU, verifying drafts in a batch tips close tokens, and all that follows then differs.
"""

import math
from functools import partial

from msgspec import Struct

from orchestrator.endpoint.client import Client
from orchestrator.endpoint.facts import detokenize, read_facts, render_prompt
from orchestrator.endpoint.predictions import Predictor, predictor_for
from orchestrator.measure.fidelity.baseline import LEAST_FLOOR, floor_of
from orchestrator.measure.fidelity.recording import record
from orchestrator.measure.fidelity.script import tokens_of
from orchestrator.progress import Progress

_STRETCH_TOKENS = 16  # that the plain server writes at a time
_SHARE_BEYOND_NOISE = 0.01  # that is allowed, since noise has a long tail
_FAR_BEYOND = 4  # times the tolerance, which is never allowed


class Continuation(Struct, frozen=True):
    prompt: list[int]
    tokens: list[int]


class Departure(Struct, frozen=True):
    """A speculated token that the plain server would not have chosen."""

    speculated: str
    plain: str
    gap: float  # in nats, between the two; at least this, if the speculated one's figure is not known


class Choices(Struct, frozen=True):
    tokens: int
    departures: list[Departure]
    floor: float

    @property
    def tolerance(self) -> float:
        """Noise moves the gap between two tokens by about twice the root of its KL. This is five times as much."""
        return 10 * math.sqrt(self.floor)

    @property
    def beyond_noise(self) -> list[Departure]:
        """The widest first."""
        return sorted((one for one in self.departures if one.gap > self.tolerance), key=lambda one: -one.gap)

    @property
    def is_lossy(self) -> bool:
        too_many = len(self.beyond_noise) > _SHARE_BEYOND_NOISE * self.tokens
        return too_many or any(one.gap > _FAR_BEYOND * self.tolerance for one in self.departures)


def continuations(client: Client, prompts: tuple[str, ...], count: int) -> list[Continuation]:
    """Greedy replies as token ids. Raises `no_logprobs` if the server does not give them."""
    predictor, found = predictor_for(client, read_facts(client).software), []
    for prompt in prompts:
        rendered = render_prompt(client, client.endpoint.messages(prompt)) or prompt
        tokens = tokens_of(client, rendered, opens_prompt=True)
        found.append(Continuation(tokens, predictor.generate(tokens, count)))
    return found


def examine(plain: Client, speculated: list[Continuation], progress: Progress) -> Choices:
    facts = read_facts(plain)
    predictor, departures = predictor_for(plain, facts.software), []
    on_step = partial(progress.working, f"{plain.endpoint.model}: probe, each speculated token")
    for done, continuation in enumerate(speculated):
        on_step(done, len(speculated))
        departures += _departures(plain, predictor, continuation)
    choices = Choices(sum(len(one.tokens) for one in speculated), departures, LEAST_FLOOR)
    if not choices.is_lossy:
        return choices
    # Only now is it worth the time to learn whether this box is noisier than that.
    return Choices(choices.tokens, departures, floor_of(record(plain, facts, 0, {}, progress).noise))


def _departures(client: Client, predictor: Predictor, continuation: Continuation) -> list[Departure]:
    """The plain server writes on from the speculated text, and is set back on it wherever the two part."""
    before, due, found = list(continuation.prompt), list(continuation.tokens), []
    while due:
        for own in predictor.generate(before, min(_STRETCH_TOKENS, len(due)))[: len(due)]:
            token = due.pop(0)
            if own != token:
                found.append(_departure(client, predictor, before, token, own))
            before.append(token)
            if own != token:
                break
    return found


def _departure(client: Client, predictor: Predictor, before: list[int], token: int, own: int) -> Departure:
    prediction = predictor.predict(before, token)
    least = min(prediction.top.values())
    gap = prediction.top.get(own, least) - (least if prediction.logprob is None else prediction.logprob)
    return Departure(detokenize(client, [token]) or "", detokenize(client, [own]) or "", round(gap, 3))
