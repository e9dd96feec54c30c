"""Token probabilities for given token ids. The OpenAI API has no way to ask, so each engine is asked in its own.

Embedding and rerank requests. Each gives None unless the server returned one result per input.
"""

import math
import secrets
from abc import ABC, abstractmethod
from typing import Any, TypeVar

import msgspec
from msgspec import Struct

from orchestrator.causes import Cause
from orchestrator.endpoint.client import Client
from orchestrator.endpoint.facts import Software, detokenize, tokenize
from orchestrator.endpoint.stream import error_text
from orchestrator.errors import Failure

T = TypeVar("T")

TOP = 20  # the most that vLLM gives by default
_DIGITS = 4
_LOWEST_LOGPROB = -100.0
_MOST_REREAD_TOKENS = 250_000  # more than a whole gate reads
_GREEDY = {"temperature": 0, "ignore_eos": True, "presence_penalty": 0, "frequency_penalty": 0}


class Prediction(Struct, frozen=True):
    """Log-probabilities at one position: of the token that really comes, if it is known, and of the likeliest."""

    logprob: float | None
    top: dict[int, float]

    @property
    def likeliest(self) -> int:
        return max(self.top, key=self.top.__getitem__)

    @property
    def is_sound(self) -> bool:
        """Logits are not, nor are probabilities that a sampler or a limit has cut down to a few tokens."""
        known = [*self.top.values(), self.logprob or 0]
        if not all(_LOWEST_LOGPROB <= logprob <= 0 for logprob in known):
            return False
        possible = sum(logprob > _LOWEST_LOGPROB for logprob in self.top.values())
        return len(self.top) == TOP and possible > 1 and sum(map(math.exp, self.top.values())) < 1.01


class Predictor(ABC):
    """Reads one text from its start, without what the server has cached before. Raises `no_logprobs` if it cannot."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._fed_tokens = 0
        self._reread_tokens = 0
        self.decoded_steps = 0  # as far as the server's own counts show

    @abstractmethod
    def predict(self, before: list[int], token: int) -> Prediction:
        """What the model expects after `before`, where `token` comes."""

    @abstractmethod
    def predict_two(self, before: list[int], first: int, second: int) -> tuple[Prediction, Prediction]:
        """The first comes from prefill, and the second from one step of decoding."""

    @abstractmethod
    def generate(self, prompt: list[int], count: int) -> list[int]:
        """The likeliest token each time, with no penalty and no end of turn."""

    def _post(self, path: str, body: dict[str, Any], reply_type: type[T]) -> T:
        client = self._client
        response = client.ask(path, {"model": client.endpoint.model, **body}, client.timeout_s)
        if response is None:
            raise _no_logprobs("it did not answer")
        if not response.is_success:
            raise _no_logprobs(f"HTTP {response.status_code}, {client.without_key(error_text(response.content))}")
        try:
            return msgspec.json.decode(response.content, type=reply_type)
        except (msgspec.MsgspecError, UnicodeDecodeError) as error:
            raise _no_logprobs(f"its reply does not hold them as numbers ({error})") from None

    def _count(self, prompt_tokens: int, evaluated_tokens: int) -> None:
        new_tokens = prompt_tokens - self._fed_tokens
        self._fed_tokens = prompt_tokens
        if new_tokens > 0:
            self._reread_tokens += max(evaluated_tokens - new_tokens, 0)
        if self._reread_tokens > _MOST_REREAD_TOKENS:
            hint = "Switch its prompt cache on and leave it to itself, or record the baseline with a smaller --depth."
            raise Failure(
                Cause.NO_LOGPROBS, "The server reads the text again for each position, which is too slow.", hint
            )


def predictor_for(client: Client, software: Software | None) -> Predictor:
    return _LlamaCpp(client) if software is Software.LLAMA_CPP else _Vllm(client)


def _no_logprobs(reason: str) -> Failure:
    hint = f"It takes llama.cpp or vLLM, giving its top {TOP} log-probabilities from before sampling."
    return Failure(Cause.NO_LOGPROBS, f"The server gives no usable token probabilities: {reason}.", hint)


def _prediction(logprobs: dict[int, float], token: int) -> Prediction:
    kept = {id_: round(max(logprob, _LOWEST_LOGPROB), _DIGITS) for id_, logprob in logprobs.items()}
    top = dict(sorted(kept.items(), key=lambda item: -item[1])[:TOP])
    prediction = Prediction(kept.get(token), top)
    if not prediction.is_sound:
        raise _no_logprobs(f"they are not the top {TOP} of the model's own distribution")
    return prediction


class _LlamaToken(Struct):
    id: int
    logprob: float
    top_logprobs: list["_LlamaToken"] = []


class _LlamaReply(Struct):
    tokens: list[int] = []
    completion_probabilities: list[_LlamaToken] = []
    timings: dict[str, Any] = {}


class _LlamaCpp(Predictor):
    """One request for each position. A prompt that is one token longer than the last is one step of decoding."""

    def predict(self, before: list[int], token: int) -> Prediction:
        # A bias forces the token and leaves the reported figures as they were. Part of a character gets none at all.
        is_whole = "\ufffd" not in (detokenize(self._client, [token]) or "\ufffd")
        forced = token if is_whole else (tokenize(self._client, "a") or [token])[-1]
        fields = {"n_predict": 1, "n_probs": TOP, "post_sampling_probs": False, "logit_bias": [[forced, 100]]}
        for made in self._complete(before, temperature=0, **fields).completion_probabilities:
            return _prediction({one.id: one.logprob for one in (made, *made.top_logprobs)}, token)
        raise _no_logprobs("its reply holds none")

    def predict_two(self, before: list[int], first: int, second: int) -> tuple[Prediction, Prediction]:
        return self.predict(before, first), self.predict([*before, first], second)

    def generate(self, prompt: list[int], count: int) -> list[int]:
        fields = {"n_predict": count, "return_tokens": True, "repeat_penalty": 1, "dry_multiplier": 0}
        return _some(self._complete(prompt, **_GREEDY, **fields).tokens)

    def _complete(self, prompt: list[int], **fields: Any) -> _LlamaReply:
        body = {"prompt": prompt, "id_slot": 0, "cache_prompt": self._fed_tokens > 0, **fields}
        reply = self._post("/completion", body, _LlamaReply)
        evaluated = reply.timings.get("prompt_n")
        self._count(len(prompt), evaluated if isinstance(evaluated, int) else 0)
        self.decoded_steps += evaluated == 1
        return reply


class _VllmLogprobs(Struct):
    top_logprobs: list[dict[str, float]]


class _VllmChoice(Struct):
    logprobs: _VllmLogprobs | None = None
    token_ids: list[int] | None = None


class _VllmCached(Struct):
    cached_tokens: int | None = None


class _VllmUsage(Struct):
    prompt_tokens_details: _VllmCached | None = None


class _VllmReply(Struct):
    choices: tuple[_VllmChoice]
    usage: _VllmUsage | None = None


class _Vllm(Predictor):
    """Only generated tokens are scored. `prompt_logprobs` would take gigabytes that vLLM has not set aside."""

    def __init__(self, client: Client) -> None:
        super().__init__(client)
        self._salt = secrets.token_hex()

    def predict(self, before: list[int], token: int) -> Prediction:
        return _prediction(self._logprobs(before, token, 1)[0], token)

    def predict_two(self, before: list[int], first: int, second: int) -> tuple[Prediction, Prediction]:
        prefilled, decoded = self._logprobs(before, first, 2)
        self.decoded_steps += 1
        following = _prediction(decoded, second)
        if following.logprob is None:  # one request can force only one token
            following = Prediction(self.predict([*before, first], second).logprob, following.top)
        return _prediction(prefilled, first), following

    def generate(self, prompt: list[int], count: int) -> list[int]:
        return _some(self._complete(prompt, max_tokens=count, return_token_ids=True).token_ids)

    def _logprobs(self, before: list[int], forced: int, count: int) -> list[dict[int, float]]:
        fields = {"logprobs": TOP, "allowed_token_ids": [forced], "return_tokens_as_token_ids": True}
        found = self._complete(before, max_tokens=count, **fields).logprobs
        if found is None or len(found.top_logprobs) != count:
            raise _no_logprobs("its reply holds none")
        try:
            return [{int(name.split("token_id:")[1]): one[name] for name in one} for one in found.top_logprobs]
        except (IndexError, ValueError):
            raise _no_logprobs("it names tokens by their text, and not by their ids") from None

    def _complete(self, prompt: list[int], **fields: Any) -> _VllmChoice:
        body = {"prompt": prompt, "cache_salt": self._salt, "repetition_penalty": 1, **_GREEDY, **fields}
        reply = self._post("/v1/completions", body, _VllmReply)
        details = reply.usage and reply.usage.prompt_tokens_details
        self._count(len(prompt), len(prompt) - (details.cached_tokens or 0) if details else 0)
        return reply.choices[0]


def _some(tokens: list[int] | None) -> list[int]:
    if not tokens:
        raise _no_logprobs("its reply holds no token ids")
    return tokens


def embed(client: Client, texts: list[str]) -> list[list[float]] | None:
    found = client.ask_json("/v1/embeddings", {"model": client.endpoint.model, "input": texts}, client.timeout_s)
    try:
        rows = sorted(found["data"], key=lambda row: row["index"])
        vectors = [[float(number) for number in row["embedding"]] for row in rows]
    except (KeyError, TypeError, ValueError):
        return None
    return vectors if len(vectors) == len(texts) and all(vectors) else None


def rerank(client: Client, query: str, documents: list[str]) -> list[float] | None:
    body = {"model": client.endpoint.model, "query": query, "documents": documents}
    found = client.ask_json("/v1/rerank", body, client.timeout_s)
    try:
        scores = {row["index"]: float(row["relevance_score"]) for row in found["results"]}
        return [scores[index] for index in range(len(documents))]
    except (KeyError, TypeError, ValueError):
        return None
