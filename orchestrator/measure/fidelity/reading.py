"""Take a server through a script, and measure how far it differs from itself."""

import statistics
from collections.abc import Callable

from orchestrator.endpoint.predictions import Prediction, Predictor
from orchestrator.measure.fidelity.divergence import kl
from orchestrator.measure.fidelity.script import Script

Predictions = dict[int, Prediction]  # by position
OnStep = Callable[[int, int], None]  # told the pairs done, and how many there are

_LEAST_PIECE_TOKENS = 37
_MOST_PIECES = 100


def read(predictor: Predictor, script: Script, on_step: OnStep, shift: int = 0, in_pieces: bool = False) -> Predictions:
    """`shift` moves each pair along. `in_pieces` feeds the text between pairs in short requests, and not in one."""
    tokens, pairs = script.tokens, [first + shift for first in script.pairs]
    piece_tokens = max(_LEAST_PIECE_TOKENS, len(tokens) // _MOST_PIECES) if in_pieces else len(tokens)
    found, fed = {}, 0
    for done, first in enumerate(pairs):
        on_step(done, len(pairs))
        for stop in range(fed + piece_tokens, first - 1, piece_tokens):
            predictor.predict(tokens[:stop], tokens[stop])
        found[first], found[first + 1] = predictor.predict_two(tokens[:first], tokens[first], tokens[first + 1])
        fed = first + 1
    return found


def noise(
    new_predictor: Callable[[], Predictor], script: Script, first: Predictions, on_step: Callable[[str], OnStep]
) -> dict[str, float]:
    """The mean KL from the `first` reading, by each harmless change. Both change the shapes of the batches."""
    changes = {"prefill for decoding": (1, False), "decoding for prefill, in short pieces": (-1, True)}
    found = {}
    for change, (shift, in_pieces) in changes.items():
        again = read(new_predictor(), script, on_step(change), shift, in_pieces)
        found[change] = round(statistics.fmean(kl(first[at], again[at]) for at in first.keys() & again.keys()), 6)
    return found
