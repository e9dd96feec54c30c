"""Ask a server for numbers in place of text: token probabilities, embeddings and rerank scores.

The OpenAI API has no way to ask for the probabilities of given token ids, so each engine is asked in its own way.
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

TOP_TOKENS = (
    20  # how many of the likeliest tokens are kept at each position, which is the most that vLLM gives by default
)
_LOGPROB_DIGITS = 4
_LOWEST_LOGPROB = -100.0
_MAX_REREAD_TOKENS = 250_000  # more than a whole gate reads
_GREEDY_FIELDS = {"temperature": 0, "ignore_eos": True, "presence_penalty": 0, "frequency_penalty": 0}
_BROKEN_CHARACTER = "\ufffd"
# Reading numbers out of a server's JSON can raise these. An integer that no float can hold raises the last.
_MALFORMED_ERRORS = (KeyError, TypeError, ValueError, OverflowError)

T = TypeVar("T")


class Prediction(Struct, frozen=True):
    """A Prediction holds the model's log-probabilities at one position of a text."""

    logprob: float | None  # of the token that really comes next, if it is known
    top: dict[int, float]  # of the likeliest tokens, by id

    @property
    def likeliest(self) -> int:
        """Return the id of the likeliest token."""
        return max(self.top, key=lambda token: self.top[token])

    @property
    def is_sound(self) -> bool:
        """Return True if these figures can be the top of the model's own distribution.

        Raw logits cannot be, and nor can probabilities that a sampler or a limit has cut down to a few tokens.
        """
        logprobs = [*self.top.values(), self.logprob or 0]
        if not all(_LOWEST_LOGPROB <= logprob <= 0 for logprob in logprobs):
            return False
        possible_tokens = sum(logprob > _LOWEST_LOGPROB for logprob in self.top.values())
        total_probability = sum(map(math.exp, self.top.values()))
        return len(self.top) == TOP_TOKENS and possible_tokens > 1 and total_probability < 1.01


class Predictor(ABC):
    """A Predictor has a server read one text from its start, without using what the server had cached before.

    Its methods raise a Failure with the cause `no_logprobs` if the server cannot give what is asked.
    """

    def __init__(self, client: Client) -> None:
        self.decoded_steps = 0  # as far as the server's own counts show
        self._client = client
        self._fed_tokens = 0
        self._reread_tokens = 0

    @abstractmethod
    def predict(self, before: list[int], token: int) -> Prediction:
        """Return what the model expects after `before`, where `token` really comes."""

    @abstractmethod
    def predict_two(self, before: list[int], first: int, second: int) -> tuple[Prediction, Prediction]:
        """Return the predictions for two tokens in a row: the first from prefill, the second from a decoding step."""

    @abstractmethod
    def generate(self, prompt: list[int], count: int) -> list[int]:
        """Generate `count` tokens, taking the likeliest each time, with no penalty and no end of turn."""

    def _post(self, path: str, fields: dict[str, Any], reply_type: type[T]) -> T:
        client = self._client
        response = client.ask(path, {"model": client.endpoint.model, **fields}, client.timeout_s)
        if response is None:
            raise _no_logprobs("it did not answer")
        if not response.is_success:
            said = client.without_key(error_text(response.content))
            raise _no_logprobs(f"HTTP {response.status_code}, {said}")
        try:
            return msgspec.json.decode(response.content, type=reply_type)
        except (msgspec.MsgspecError, UnicodeDecodeError, RecursionError) as error:
            raise _no_logprobs(f"its reply does not hold them as numbers ({error})") from None

    def _count_rereading(self, prompt_tokens: int, evaluated_tokens: int) -> None:
        """Add up the tokens that the server read a second time, and raise once there are too many to wait for."""
        new_tokens = prompt_tokens - self._fed_tokens
        self._fed_tokens = prompt_tokens
        if new_tokens > 0:
            self._reread_tokens += max(evaluated_tokens - new_tokens, 0)
        if self._reread_tokens > _MAX_REREAD_TOKENS:
            message = "The server reads the text again for each position, which is too slow."
            hint = "Switch its prompt cache on and send it nothing else, or record the baseline with a smaller --depth."
            raise Failure(Cause.NO_LOGPROBS, message, hint)


class _LlamaToken(Struct):
    """This is one generated token in llama.cpp's reply, with the likeliest tokens at its position."""

    id: int
    logprob: float
    top_logprobs: list["_LlamaToken"] = []


class _LlamaReply(Struct):
    """This is the part of a reply from llama.cpp's /completion that we read."""

    tokens: list[int] = []
    completion_probabilities: list[_LlamaToken] = []
    timings: dict[str, Any] = {}


class _LlamaCppPredictor(Predictor):
    """This sends llama.cpp one request for each position.

    A prompt that is one token longer than the last takes one step of decoding.
    """

    def predict(self, before: list[int], token: int) -> Prediction:
        # The bias forces the token, and leaves the reported figures as they were.
        bias = [[self._token_to_force(token), 100]]
        reply = self._complete(
            before, temperature=0, n_predict=1, n_probs=TOP_TOKENS, post_sampling_probs=False, logit_bias=bias
        )
        if not reply.completion_probabilities:
            raise _no_logprobs("its reply holds none")
        generated = reply.completion_probabilities[0]
        candidates = [generated, *generated.top_logprobs]
        return _make_prediction({candidate.id: candidate.logprob for candidate in candidates}, token)

    def predict_two(self, before: list[int], first: int, second: int) -> tuple[Prediction, Prediction]:
        return self.predict(before, first), self.predict([*before, first], second)

    def generate(self, prompt: list[int], count: int) -> list[int]:
        reply = self._complete(
            prompt, **_GREEDY_FIELDS, n_predict=count, return_tokens=True, repeat_penalty=1, dry_multiplier=0
        )
        return _require_tokens(reply.tokens)

    def _token_to_force(self, token: int) -> int:
        """Return `token`, or a stand-in if it is only part of a character, for which llama.cpp reports no figures."""
        text = detokenize(self._client, [token])
        if text and _BROKEN_CHARACTER not in text:
            return token
        stand_ins = tokenize(self._client, "a")
        if not stand_ins:
            return token
        return stand_ins[-1]

    def _complete(self, prompt: list[int], **fields: Any) -> _LlamaReply:
        body = {"prompt": prompt, "id_slot": 0, "cache_prompt": self._fed_tokens > 0, **fields}
        reply = self._post("/completion", body, _LlamaReply)
        evaluated_tokens = reply.timings.get("prompt_n")
        if not isinstance(evaluated_tokens, int):
            evaluated_tokens = 0
        self._count_rereading(len(prompt), evaluated_tokens)
        if evaluated_tokens == 1:
            self.decoded_steps += 1
        return reply


class _VllmLogprobs(Struct):
    """This holds the likeliest tokens at each generated position, under names such as "token_id:42"."""

    top_logprobs: list[dict[str, float]]


class _VllmChoice(Struct):
    """This is what vLLM generated for one request."""

    logprobs: _VllmLogprobs | None = None
    token_ids: list[int] | None = None


class _VllmPromptDetails(Struct):
    """This says how much of the prompt was cached."""

    cached_tokens: int | None = None


class _VllmUsage(Struct):
    """This holds the counts of one request."""

    prompt_tokens_details: _VllmPromptDetails | None = None


class _VllmReply(Struct):
    """This is the part of a reply from vLLM's /v1/completions that we read."""

    choices: tuple[_VllmChoice]
    usage: _VllmUsage | None = None


class _VllmPredictor(Predictor):
    """This has vLLM generate each token that is to be scored.

    Scoring the prompt with `prompt_logprobs` would take gigabytes that vLLM has not set aside.
    """

    def __init__(self, client: Client) -> None:
        super().__init__(client)
        self._cache_salt = secrets.token_hex()

    def predict(self, before: list[int], token: int) -> Prediction:
        (logprobs,) = self._forced_logprobs(before, token, 1)
        return _make_prediction(logprobs, token)

    def predict_two(self, before: list[int], first: int, second: int) -> tuple[Prediction, Prediction]:
        prefilled, decoded = self._forced_logprobs(before, first, 2)
        self.decoded_steps += 1
        second_prediction = _make_prediction(decoded, second)
        if second_prediction.logprob is None:  # one request can force only one token, so this takes another
            logprob = self.predict([*before, first], second).logprob
            second_prediction = Prediction(logprob, second_prediction.top)
        return _make_prediction(prefilled, first), second_prediction

    def generate(self, prompt: list[int], count: int) -> list[int]:
        choice = self._complete(prompt, max_tokens=count, return_token_ids=True)
        return _require_tokens(choice.token_ids)

    def _forced_logprobs(self, before: list[int], token: int, count: int) -> list[dict[int, float]]:
        """Force `token` to come `count` times, and return the log-probabilities at each position by token id."""
        choice = self._complete(
            before, max_tokens=count, logprobs=TOP_TOKENS, allowed_token_ids=[token], return_tokens_as_token_ids=True
        )
        if choice.logprobs is None or len(choice.logprobs.top_logprobs) != count:
            raise _no_logprobs("its reply holds none")
        return [_key_by_token_id(position) for position in choice.logprobs.top_logprobs]

    def _complete(self, prompt: list[int], **fields: Any) -> _VllmChoice:
        body = {"prompt": prompt, "cache_salt": self._cache_salt, "repetition_penalty": 1, **_GREEDY_FIELDS, **fields}
        reply = self._post("/v1/completions", body, _VllmReply)
        evaluated_tokens = 0
        if reply.usage and reply.usage.prompt_tokens_details:
            evaluated_tokens = len(prompt) - (reply.usage.prompt_tokens_details.cached_tokens or 0)
        self._count_rereading(len(prompt), evaluated_tokens)
        return reply.choices[0]


def predictor_for(client: Client, software: Software | None) -> Predictor:
    """Return a Predictor for one text. Any server that is not llama.cpp is asked in vLLM's way."""
    if software is Software.LLAMA_CPP:
        return _LlamaCppPredictor(client)
    return _VllmPredictor(client)


def embed(client: Client, texts: list[str]) -> list[list[float]] | None:
    """Return the embedding of each text, or None unless the server gave one for each."""
    answer = client.ask_json("/v1/embeddings", {"model": client.endpoint.model, "input": texts}, client.timeout_s)
    vectors = []
    try:
        for row in sorted(answer["data"], key=lambda row: row["index"]):
            vectors.append([float(number) for number in row["embedding"]])
    except _MALFORMED_ERRORS:
        return None
    if len(vectors) != len(texts) or not all(vectors):
        return None
    return vectors


def rerank(client: Client, query: str, documents: list[str]) -> list[float] | None:
    """Return each document's relevance to the query, or None unless the server scored each."""
    body = {"model": client.endpoint.model, "query": query, "documents": documents}
    answer = client.ask_json("/v1/rerank", body, client.timeout_s)
    try:
        scores = {row["index"]: float(row["relevance_score"]) for row in answer["results"]}
        return [scores[index] for index in range(len(documents))]
    except _MALFORMED_ERRORS:
        return None


def _make_prediction(logprobs: dict[int, float], token: int) -> Prediction:
    """Round a server's log-probabilities and keep the likeliest. Raise if they are not sound."""
    rounded = {}
    for candidate, logprob in logprobs.items():
        rounded[candidate] = round(max(logprob, _LOWEST_LOGPROB), _LOGPROB_DIGITS)
    likeliest_first = sorted(rounded.items(), key=lambda item: -item[1])
    prediction = Prediction(rounded.get(token), dict(likeliest_first[:TOP_TOKENS]))
    if not prediction.is_sound:
        raise _no_logprobs(f"they are not the top {TOP_TOKENS} of the model's own distribution")
    return prediction


def _key_by_token_id(logprobs: dict[str, float]) -> dict[int, float]:
    try:
        return {int(name.split("token_id:")[1]): logprob for name, logprob in logprobs.items()}
    except (IndexError, ValueError):
        raise _no_logprobs("it names tokens by their text, and not by their ids") from None


def _require_tokens(tokens: list[int] | None) -> list[int]:
    if not tokens:
        raise _no_logprobs("its reply holds no token ids")
    return tokens


def _no_logprobs(reason: str) -> Failure:
    hint = f"Use llama.cpp or vLLM, set to give its top {TOP_TOKENS} log-probabilities from before sampling."
    return Failure(Cause.NO_LOGPROBS, f"The server gives no usable token probabilities: {reason}.", hint)
