"""llama.cpp's token routes over a made-up model, for noise and faults that a real one cannot be given at will."""

import math
import random
import zlib
from typing import NamedTuple

_CHOICES = 30  # tokens that have any chance at a position
_UNEXPECTED = -12.0


class Step(NamedTuple):
    depth: int
    is_decoding: bool


def chat_format(body):
    return "".join(f"<{turn['role']}>\n{turn['content']}\n" for turn in body["messages"]) + "<assistant>\n"


class ScriptedModel:
    """`noise` gives the spread that is added to the logits at a `Step`, and `rank` the place of the token it writes."""

    def __init__(self, noise=lambda step: 0, rank=lambda step: 0, template=chat_format, vocabulary=0, seed=0):
        self.noise, self.rank, self.vocabulary = noise, rank, vocabulary
        self._pieces, self._cached, self._chance = {}, [], random.Random(seed)
        self.routes = {
            "/tokenize": lambda body: {"tokens": self._tokens(body.get("content", ""))},
            "/detokenize": lambda body: {"content": "".join(self._pieces.get(id_, "word") for id_ in body["tokens"])},
            "/apply-template": lambda body: {"prompt": template(body)},
            "/completion": self._complete,
        }

    def _tokens(self, text):
        starts = range(0, max(len(text) - 3, 1), 4)
        pieces = [text[start:stop] for start, stop in zip(starts, [*starts[1:], None], strict=True)]
        ids = [zlib.crc32(piece.encode(), self.vocabulary) for piece in pieces]
        self._pieces |= zip(ids, pieces, strict=True)
        return ids

    def _complete(self, body):
        prompt = body["prompt"]
        is_cached = body["cache_prompt"] and prompt[: len(self._cached)] == self._cached
        evaluated = len(prompt) - len(self._cached) * is_cached
        self._cached = prompt
        if "n_probs" not in body:
            return {"tokens": self._write(prompt, body["n_predict"])}
        logprobs = self._logprobs(prompt, Step(len(prompt), is_decoding=evaluated == 1))
        top = [{"id": id_, "logprob": logprobs[id_]} for id_ in list(logprobs)[: body["n_probs"]]]
        ((forced, _),) = body["logit_bias"]
        made = {"id": forced, "logprob": logprobs.get(forced, _UNEXPECTED), "top_logprobs": top}
        return {"completion_probabilities": [made], "timings": {"prompt_n": evaluated}}

    def _write(self, prompt, count):
        text = list(prompt)
        for _ in range(count):
            step = Step(len(text), is_decoding=True)
            text.append(list(self._logprobs(text, step))[self.rank(step)])
        return text[len(prompt) :]

    def _logprobs(self, before, step):
        """The likeliest first."""
        weights = random.Random(str(before[-8:]))
        logits = {id_: weights.gauss(0, 2) + self._chance.gauss(0, self.noise(step)) for id_ in range(_CHOICES)}
        total = math.log(sum(map(math.exp, logits.values())))
        return {id_: logits[id_] - total for id_ in sorted(logits, key=logits.get, reverse=True)}
