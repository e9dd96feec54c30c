"""The script that a fidelity check feeds to a server, and the arithmetic that compares two servers' predictions.

A script is one long answer as token ids, with some positions marked. At each marked position a server is asked for the
probabilities of the next token. Probabilities mean the same only if two servers read the same input, so this module
also compares how they tokenize a text and render a conversation.
"""

import difflib
import math
import random
import re
import statistics
import tomllib
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from os.path import commonprefix
from typing import Any

from msgspec import Struct

from orchestrator import settings
from orchestrator.causes import Cause
from orchestrator.endpoint.client import Client
from orchestrator.endpoint.facts import detokenize, render_prompt, tokenize
from orchestrator.endpoint.predictions import Prediction, Predictor
from orchestrator.errors import Failure, Refused
from orchestrator.files import quoted
from orchestrator.measure.filler import filler

# Composing a script
_USUAL_DEPTH = 16384
_SECTIONS_TOKENS = 1000  # about the length of the four sections together
_SECTION_ENDS = (0, 1 / 16, 1 / 4, 1)  # as shares of the depth, unless the section before is in the way
_PAIRS_PER_PASSAGE = 5
_LEAST_STRIDE = 5
_REPLY_TOKENS = 8  # of the context, left for the reply
_ANSWER_MARK = "The report begins here."

# Feeding it in short pieces
_LEAST_PIECE_TOKENS = 37
_MOST_PIECES = 100

# Comparing predictions
_LEAST_REST = 1e-4  # about what rounding leaves uncertain in the sum of the top tokens
_RESAMPLES = 1000

# Comparing tokenizers and templates
_LOOSE_TOKENS = 3  # the first tokens may differ, since engines differ on whether a text opens with a space
_MOST_DIFF_LINES = 12
_MONTH = r"(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)[a-z]*"
_DAY = rf"\d{{4}}-\d\d-\d\d|\d\d? {_MONTH} \d{{4}}|{_MONTH} \d\d?, \d{{4}}"
_DATE = re.compile(rf"(?:\b[A-Z][a-z]+day, )?(?:{_DAY})(?: \d\d:\d\d(?::\d\d)?)?")
_QUESTION = {"role": "user", "content": "When does the first ferry leave?"}
_TOOL = {"name": "timetable", "description": "List the crossings.", "parameters": {"type": "object", "properties": {}}}
_CALL = {"id": "call00001", "type": "function", "function": {"name": "timetable", "arguments": "{}"}}
# Each conversation says whether to think, so that twins render it alike.
_NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}
_CONVERSATIONS: dict[str, dict[str, Any]] = {
    "one question": {"messages": [_QUESTION], **_NO_THINKING},
    "one question with thinking": {"messages": [_QUESTION], "chat_template_kwargs": {"enable_thinking": True}},
    "a system message and two turns": {
        "messages": [
            {"role": "system", "content": "You sell ferry tickets."},
            _QUESTION,
            {"role": "assistant", "content": "At seven."},
            {"role": "user", "content": "And the last?"},
        ],
        **_NO_THINKING,
    },
    "a tool call": {
        "messages": [
            _QUESTION,
            {"role": "assistant", "content": "", "tool_calls": [_CALL]},
            {"role": "tool", "tool_call_id": _CALL["id"], "content": "07:00"},
        ],
        "tools": [{"type": "function", "function": _TOOL}],
        **_NO_THINKING,
    },
}

Predictions = dict[int, Prediction]  # by position
OnStep = Callable[[int, int], None]  # is told how many pairs are done, and how many there are


class Passage(Struct, frozen=True):
    """A Passage is a stretch of one kind of text, in which pairs of neighbouring positions are scored.

    `pairs` holds the first position of each pair, which is reached by prefill. The second is reached by decoding.
    """

    depth: int  # where its section starts
    kind: str
    pairs: list[int]

    @property
    def positions(self) -> list[int]:
        """Return both positions of every pair."""
        positions = []
        for first in self.pairs:
            positions += [first, first + 1]
        return positions


class Script(Struct, frozen=True):
    """A Script is the tokens that a server is fed, and the passages among them that are scored."""

    tokens: list[int]
    passages: list[Passage]

    @property
    def pairs(self) -> list[int]:
        """Return the first position of every pair, in all passages."""
        pairs = []
        for passage in self.passages:
            pairs += passage.pairs
        return pairs

    def within(self, context_tokens: int) -> "Script":
        """Return the script without the passages that this context cannot hold."""
        fitting = [passage for passage in self.passages if passage.pairs[-1] + _REPLY_TOKENS <= context_tokens]
        return Script(self.tokens, fitting)


class Tokenisation(Struct, frozen=True):
    """A Tokenisation is a text and the tokens that one server turned it into."""

    text: str
    tokens: list[int]

    @classmethod
    def by(cls, client: Client) -> "Tokenisation":
        """Return this server's tokenisation of the script's text."""
        text = whole_text()
        return cls(text, tokens_of(client, text))

    def difference(self, client: Client) -> str | None:
        """Return, in words, how this server tokenizes the text differently, or None if it agrees."""
        tested = tokens_of(client, self.text)
        tail = self.tokens[_LOOSE_TOKENS:]
        if tested[-len(tail) :] == tail and abs(len(tested) - len(self.tokens)) < _LOOSE_TOKENS:
            return None
        shared = len(commonprefix([self.tokens, tested]))  # noqa: RUF071 - tokens, not paths
        place = quoted(detokenize(client, tested[shared : shared + 6]) or "")
        return f"the same text gives other tokens ({len(tested):,} against {len(self.tokens):,}), first at {place}"


class Divergence(Struct, frozen=True, kw_only=True):
    """A Divergence is how far a tested server's predictions are from a trusted server's.

    KL is in nats, measured from the trusted server. Perplexity covers only the positions at which both servers gave
    the probability of the true token.
    """

    positions: int
    mean_kl: float
    interval: tuple[float, float]  # 95%, from resampling whole passages
    by_depth: dict[int, float]
    by_path: dict[str, float]  # prefill and decode
    by_kind: dict[str, float]
    top_token_agreement: float
    perplexity: float | None
    baseline_perplexity: float | None


def depth_past(span_tokens: int | None) -> int:
    """Return a depth at which the last section is reached by one request that is longer than the span.

    The span is the ubatch or the sliding window, whichever is longer.
    """
    if not span_tokens:
        return 0
    return span_tokens * 4 // 3 + _SECTIONS_TOKENS


def default_depth(span_tokens: int | None, document_tokens: int | None) -> int:
    """Return a depth that costs no more prefill than the gate's two documents, unless the span needs more."""
    affordable = min(2 * (document_tokens or _USUAL_DEPTH), _USUAL_DEPTH)
    return max(affordable, depth_past(span_tokens))


def whole_text() -> str:
    """Return the text of every passage, without the padding between sections."""
    _, sections = _question_and_sections()
    texts: list[str] = []
    for section in sections:
        texts += section.values()
    return "\n\n".join(texts)


def tokens_of(client: Client, text: str, *, opens_prompt: bool = False) -> list[int]:
    """Return the server's token ids for a text. Raise if the server does not give them."""
    tokens = tokenize(client, text, opens_prompt=opens_prompt)
    if tokens is None:
        raise Failure(Cause.NO_LOGPROBS, "The server does not turn text into token ids.", "Use llama.cpp or vLLM.")
    return tokens


def compose_script(client: Client, depth: int, context_tokens: int) -> Script:
    """Return a script of about `depth` tokens, written as one answer in the model's own chat format."""
    question, sections = _question_and_sections()
    depth = min(depth, context_tokens - _REPLY_TOKENS)
    tokens = _opening(client, question)
    passages = []
    for number, (end_share, section) in enumerate(zip(_SECTION_ENDS, sections, strict=True)):
        tokens_by_kind = {kind: tokens_of(client, f"{text}\n\n") for kind, text in section.items()}
        section_length = sum(map(len, tokens_by_kind.values()))
        wanted_start = round(end_share * depth) - section_length
        tokens += _padding(client, seed=number, count=wanted_start - len(tokens))
        section_start = len(tokens)
        for kind, passage_tokens in tokens_by_kind.items():
            pairs = _pairs_in(len(tokens), len(passage_tokens))
            if pairs:
                passages.append(Passage(section_start, kind, pairs))
            tokens += passage_tokens
    script = Script(tokens, passages).within(context_tokens)
    if len(script.passages) < len(sections[0]):
        message = f"A baseline does not fit in {context_tokens} tokens."
        raise Refused(Cause.CONTEXT_TOO_SMALL, message, "Give the server a context of 2K or more.")
    return script


def predict_script(
    predictor: Predictor, script: Script, on_step: OnStep, shift: int = 0, in_pieces: bool = False
) -> Predictions:
    """Feed a script to a server, and return its prediction at each scored position.

    `shift` moves every pair along by that many tokens. `in_pieces` feeds the text between two pairs in short requests,
    and not in one.
    """
    tokens = script.tokens
    pairs = [first + shift for first in script.pairs]
    piece_tokens = len(tokens)
    if in_pieces:
        piece_tokens = max(_LEAST_PIECE_TOKENS, len(tokens) // _MOST_PIECES)

    predictions = {}
    fed_tokens = 0
    for done, first in enumerate(pairs):
        on_step(done, len(pairs))
        for piece_end in range(fed_tokens + piece_tokens, first - 1, piece_tokens):
            predictor.predict(tokens[:piece_end], tokens[piece_end])
        by_prefill, by_decoding = predictor.predict_two(tokens[:first], tokens[first], tokens[first + 1])
        predictions[first] = by_prefill
        predictions[first + 1] = by_decoding
        fed_tokens = first + 1
    return predictions


def measure_noise(
    new_predictor: Callable[[], Predictor], script: Script, original: Predictions, progress_of: Callable[[str], OnStep]
) -> dict[str, float]:
    """Return how far a server differs from its own `original` predictions: the mean KL for each harmless change.

    Both changes alter only the shapes of the batches in which the server computes.
    """
    changes = [("prefill for decoding", 1, False), ("decoding for prefill, in short pieces", -1, True)]
    noise = {}
    for change, shift, in_pieces in changes:
        repeated = predict_script(new_predictor(), script, progress_of(change), shift, in_pieces)
        shared_positions = original.keys() & repeated.keys()
        kls = [kl(original[position], repeated[position]) for position in shared_positions]
        noise[change] = round(statistics.fmean(kls), 6)
    return noise


def kl(trusted: Prediction, tested: Prediction) -> float:
    """Return the KL divergence of the tested prediction from the trusted one.

    It is summed over the trusted server's top tokens and one bucket for the rest, so it errs low. A token that the
    tested server does not list gets the most probability that it could have. Leaving such tokens out would give 0 for
    two servers that agree on nothing.
    """
    expected = {token: math.exp(logprob) for token, logprob in trusted.top.items()}
    seen = {}
    for token in expected:
        if token in tested.top:
            seen[token] = math.exp(tested.top[token])

    unlisted_scale = _rest(seen.values()) / _rest(expected[token] for token in seen)
    least_listed = math.exp(min(tested.top.values()))
    for token, probability in expected.items():
        if token not in seen:
            seen[token] = min(probability * unlisted_scale, least_listed)

    buckets = [(expected[token], seen[token]) for token in expected]
    buckets.append((_rest(expected.values()), _rest(seen.values())))
    # `- p + q` cancels in the sum. It keeps rounding from making any term negative.
    return sum(p * math.log(p / q) - p + q for p, q in buckets)


def divergence(
    passages: list[Passage], trusted: Mapping[int, Prediction], tested: Mapping[int, Prediction]
) -> Divergence:
    """Return how far the tested predictions are from the trusted ones, over these passages."""
    kl_at = {}
    by_passage = []
    by_depth: dict[int, list[float]] = defaultdict(list)
    by_kind: dict[str, list[float]] = defaultdict(list)
    by_path: dict[str, list[float]] = {"prefill": [], "decode": []}
    for passage in passages:
        passage_kls = []
        for position in passage.positions:
            kl_at[position] = kl(trusted[position], tested[position])
            passage_kls.append(kl_at[position])
        for first in passage.pairs:
            by_path["prefill"].append(kl_at[first])
            by_path["decode"].append(kl_at[first + 1])
        by_passage.append(passage_kls)
        by_depth[passage.depth] += passage_kls
        by_kind[passage.kind] += passage_kls

    agreements = []
    trusted_logprobs = []
    tested_logprobs = []
    for position in kl_at:
        agreements.append(trusted[position].likeliest == tested[position].likeliest)
        trusted_logprob = trusted[position].logprob
        tested_logprob = tested[position].logprob
        if trusted_logprob is not None and tested_logprob is not None:
            trusted_logprobs.append(trusted_logprob)
            tested_logprobs.append(tested_logprob)

    return Divergence(
        positions=len(kl_at),
        mean_kl=_mean(kl_at.values()),
        interval=_confidence_interval(by_passage),
        by_depth={depth: _mean(kls) for depth, kls in by_depth.items()},
        by_path={path: _mean(kls) for path, kls in by_path.items()},
        by_kind={kind: _mean(kls) for kind, kls in by_kind.items()},
        top_token_agreement=round(statistics.fmean(agreements), 4),
        perplexity=_perplexity(tested_logprobs),
        baseline_perplexity=_perplexity(trusted_logprobs),
    )


def rendered_conversations(client: Client) -> dict[str, str]:
    """Return some sample conversations as the model reads them, with any BOS token and without today's date.

    A conversation that the server refuses is left out.
    """
    texts = {}
    for name, request in _CONVERSATIONS.items():
        rendered = render_prompt(client, **request)
        if not rendered:
            continue
        tokens = tokenize(client, rendered, opens_prompt=True)
        if not tokens:
            continue
        if text := detokenize(client, tokens):
            texts[name] = _DATE.sub("[date]", text)
    return texts


def template_diff(trusted: dict[str, str], tested: dict[str, str]) -> list[str]:
    """Return a heading and the diff of the first conversation that is rendered differently, or no lines if none is."""
    changed = []
    for name, trusted_text in trusted.items():
        if name in _CONVERSATIONS and tested.get(name) != trusted_text:
            changed.append(name)
    if not changed:
        return []
    name = changed[0]
    heading = f"the template renders {len(changed)} of {len(trusted)} conversations otherwise, such as {name}:"
    if name not in tested:
        return [heading, "(it is not rendered at all)"]
    diff = list(difflib.unified_diff(_visible_lines(trusted[name]), _visible_lines(tested[name]), n=1, lineterm=""))
    lines = [line for line in diff[2:] if not line.startswith("@@")]  # the first two lines would name files
    if len(lines) > _MOST_DIFF_LINES:
        lines = [*lines[:_MOST_DIFF_LINES], "…"]
    return [heading, *lines]


def _question_and_sections() -> tuple[str, list[dict[str, str]]]:
    """Return the question that the script answers, and each section's passages by their kind."""
    data = tomllib.loads((settings.DATA_DIR / "fidelity.toml").read_text(encoding="utf-8"))
    return data["question"], data["sections"]


def _opening(client: Client, question: str) -> list[int]:
    """Return the tokens that the template puts before the answer to this question.

    A later turn marks the answer as finished, so that the template adds neither thinking nor a tool call to it.
    """
    messages = [
        {"role": "user", "content": question},
        {"role": "assistant", "content": _ANSWER_MARK},
        {"role": "user", "content": "Thank you."},
    ]
    rendered = render_prompt(client, messages) or ""
    opening, mark, _ = rendered.partition(_ANSWER_MARK)
    if not mark:
        opening = f"{question}\n\n"
    return tokens_of(client, opening, opens_prompt=True)


def _padding(client: Client, seed: int, count: int) -> list[int]:
    """Return exactly `count` tokens of filler that end with a blank line."""
    if count <= 0:
        return []
    blank_line = tokens_of(client, "\n\n")
    tokens: list[int] = []
    while len(tokens) < count:
        for content in ("prose", "json", "reasoning", "code"):
            text = filler(content, seed + 4 * len(tokens), 1500)
            tokens += tokens_of(client, text) + blank_line
    return (tokens[:count] + blank_line)[-count:]


def _pairs_in(start: int, length: int) -> list[int]:
    """Return the first positions of pairs that are spread evenly over a passage, clear of its two ends."""
    stride = max(length // _PAIRS_PER_PASSAGE, _LEAST_STRIDE)
    firsts = range(start + 2, start + length - 2, stride)
    return list(firsts[:_PAIRS_PER_PASSAGE])


def _rest(probabilities: Iterable[float]) -> float:
    """Return the probability that is left for all other tokens."""
    return max(1 - math.fsum(probabilities), _LEAST_REST)


def _mean(kls: Iterable[float]) -> float:
    return round(statistics.fmean(kls), 6)


def _confidence_interval(kls_by_passage: list[list[float]]) -> tuple[float, float]:
    """Return the 95% interval of the mean KL, by resampling.

    Whole passages are drawn, because neighbouring positions are not independent.
    """
    chance = random.Random(0)
    means = []
    for _ in range(_RESAMPLES):
        drawn = chance.choices(kls_by_passage, k=len(kls_by_passage))
        total_kl = sum(map(sum, drawn))
        positions = sum(map(len, drawn))
        means.append(total_kl / positions)
    cuts = statistics.quantiles(means, n=40)
    return round(cuts[0], 6), round(cuts[-1], 6)


def _perplexity(logprobs: list[float]) -> float | None:
    if not logprobs:
        return None
    return round(math.exp(-statistics.fmean(logprobs)), 3)


def _visible_lines(text: str) -> list[str]:
    """Return the lines of a text with their ends spelled out, since a changed space or line end is a common fault."""
    lines_with_ends = re.findall(r".*\n|.+", text)
    return [line.replace("\n", "\\n")[:200] for line in lines_with_ends]
