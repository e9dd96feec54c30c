"""The tokens that a baseline feeds to a server, and the positions among them that it scores.

How a server turns text and conversations into what its model reads.

How far one server's predictions are from another's.

Take a server through a script, and measure how far it differs from itself.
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

_USUAL_DEPTH = 16384
_SECTIONS_TOKENS = 1000  # about what the four come to
_SHARES_OF_THE_DEPTH = (0, 1 / 16, 1 / 4, 1)  # where each section ends, unless the one before is in its way
_PAIRS_A_PASSAGE = 5
_LEAST_STRIDE = 5
_SPARE_TOKENS = 8  # of the context, for the reply
_MARK = "The report begins here."


class Passage(Struct, frozen=True):
    """Each of `pairs` is a position that is reached by prefill. The next one is reached by decoding."""

    depth: int  # where its section starts
    kind: str
    pairs: list[int]

    @property
    def positions(self) -> list[int]:
        return [first + step for first in self.pairs for step in (0, 1)]


class Script(Struct, frozen=True):
    tokens: list[int]
    passages: list[Passage]

    @property
    def pairs(self) -> list[int]:
        return [first for passage in self.passages for first in passage.pairs]

    def within(self, context_tokens: int) -> "Script":
        """Without the passages that this context cannot hold."""
        fitting = [passage for passage in self.passages if passage.pairs[-1] + _SPARE_TOKENS <= context_tokens]
        return Script(self.tokens, fitting)


def depth_past(span_tokens: int | None) -> int:
    """Deep enough that the last section is reached by one request that is longer than the ubatch and the window."""
    return span_tokens * 4 // 3 + _SECTIONS_TOKENS if span_tokens else 0


def default_depth(span_tokens: int | None, document_tokens: int | None) -> int:
    """Beyond the span, it costs no more prefill than the gate's two documents."""
    return max(min(2 * (document_tokens or _USUAL_DEPTH), _USUAL_DEPTH), depth_past(span_tokens))


def whole_text() -> str:
    return "\n\n".join(text for section in _question_and_sections()[1] for text in section.values())


def compose(client: Client, depth: int, context_tokens: int) -> Script:
    """One answer in the model's own chat format, about `depth` tokens long."""
    question, sections = _question_and_sections()
    depth = min(depth, context_tokens - _SPARE_TOKENS)
    tokens, passages = _opening(client, question), []
    for number, (share, section) in enumerate(zip(_SHARES_OF_THE_DEPTH, sections, strict=True)):
        texts = {kind: tokens_of(client, f"{text}\n\n") for kind, text in section.items()}
        tokens += _padding(client, number, round(share * depth) - len(tokens) - sum(map(len, texts.values())))
        start = len(tokens)
        for kind, text in texts.items():
            passages.append(Passage(start, kind, [len(tokens) + offset for offset in _offsets(len(text))]))
            tokens += text
    script = Script(tokens, [passage for passage in passages if passage.pairs]).within(context_tokens)
    if len(script.passages) < len(sections[0]):
        raise Refused(
            Cause.CONTEXT_TOO_SMALL, f"A baseline does not fit in {context_tokens} tokens.", "Give it 2K or more."
        )
    return script


def tokens_of(client: Client, text: str, *, opens_prompt: bool = False) -> list[int]:
    tokens = tokenize(client, text, opens_prompt=opens_prompt)
    if tokens is None:
        raise Failure(Cause.NO_LOGPROBS, "The server does not turn text into token ids.", "It takes llama.cpp or vLLM.")
    return tokens


def _question_and_sections() -> tuple[str, list[dict[str, str]]]:
    text = tomllib.loads((settings.DATA_DIR / "fidelity.toml").read_text(encoding="utf-8"))
    return text["question"], text["sections"]


def _opening(client: Client, question: str) -> list[int]:
    """All that the template puts before a finished answer, which it neither thinks about nor treats as a tool call."""
    turns = (("user", question), ("assistant", _MARK), ("user", "Thank you."))
    rendered = render_prompt(client, [{"role": role, "content": content} for role, content in turns]) or ""
    opening, found, _ = rendered.partition(_MARK)
    return tokens_of(client, opening if found else f"{question}\n\n", opens_prompt=True)


def _padding(client: Client, seed: int, count: int) -> list[int]:
    if count <= 0:
        return []
    ending, tokens = tokens_of(client, "\n\n"), list[int]()
    while len(tokens) < count:
        for content in ("prose", "json", "reasoning", "code"):
            tokens += tokens_of(client, filler(content, seed + 4 * len(tokens), 1500)) + ending
    return (tokens[:count] + ending)[-count:]


def _offsets(length: int) -> Iterable[int]:
    stride = max(length // _PAIRS_A_PASSAGE, _LEAST_STRIDE)
    return range(2, length - 2, stride)[:_PAIRS_A_PASSAGE]


_LOOSE_TOKENS = 3  # engines differ on whether a text opens with a space
_DIFF_LINES = 12
_MONTH = r"(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)[a-z]*"
_DAY = rf"\d{{4}}-\d\d-\d\d|\d\d? {_MONTH} \d{{4}}|{_MONTH} \d\d?, \d{{4}}"
_DATE = re.compile(rf"(?:\b[A-Z][a-z]+day, )?(?:{_DAY})(?: \d\d:\d\d(?::\d\d)?)?")

_ASKED = {"role": "user", "content": "When does the first ferry leave?"}
_TOOL = {"name": "timetable", "description": "List the crossings.", "parameters": {"type": "object", "properties": {}}}
_CALL = {"id": "call00001", "type": "function", "function": {"name": "timetable", "arguments": "{}"}}
# Each says whether to think, so that twins render it alike.
_QUIET = {"chat_template_kwargs": {"enable_thinking": False}}
_CONVERSATIONS: dict[str, dict[str, Any]] = {
    "one question": {"messages": [_ASKED], **_QUIET},
    "one question with thinking": {"messages": [_ASKED], "chat_template_kwargs": {"enable_thinking": True}},
    "a system message and two turns": {
        "messages": [
            {"role": "system", "content": "You sell ferry tickets."},
            _ASKED,
            {"role": "assistant", "content": "At seven."},
            {"role": "user", "content": "And the last?"},
        ],
        **_QUIET,
    },
    "a tool call": {
        "messages": [
            _ASKED,
            {"role": "assistant", "content": "", "tool_calls": [_CALL]},
            {"role": "tool", "tool_call_id": _CALL["id"], "content": "07:00"},
        ],
        "tools": [{"type": "function", "function": _TOOL}],
        **_QUIET,
    },
}


class Tokenisation(Struct, frozen=True):
    text: str
    tokens: list[int]

    @classmethod
    def by(cls, client: Client) -> "Tokenisation":
        return cls(whole_text(), tokens_of(client, whole_text()))

    def difference(self, client: Client) -> str | None:
        """Where this server's tokens for the text are other ones, or None."""
        ours, theirs = self.tokens, tokens_of(client, self.text)
        tail = ours[_LOOSE_TOKENS:]
        if theirs[-len(tail) :] == tail and abs(len(theirs) - len(ours)) < _LOOSE_TOKENS:
            return None
        same = len(commonprefix([ours, theirs]))  # noqa: RUF071 - tokens, not paths
        where = quoted(detokenize(client, theirs[same : same + 6]) or "")
        return f"the same text is {len(theirs):,} tokens for {len(ours):,}, and they differ first at {where}"


def rendered_conversations(client: Client) -> dict[str, str]:
    """As the model reads them, with any BOS and without today's date. One that the server refuses is left out."""
    found = {}
    for name, request in _CONVERSATIONS.items():
        rendered = render_prompt(client, **request)
        tokens = rendered and tokenize(client, rendered, opens_prompt=True)
        if text := tokens and detokenize(client, tokens):
            found[name] = _DATE.sub("[date]", text)
    return found


def template_diff(trusted: dict[str, str], tested: dict[str, str]) -> list[str]:
    """A heading and the diff of the first conversation that is rendered otherwise. Empty if none is."""
    changed = [name for name in trusted if name in _CONVERSATIONS and tested.get(name) != trusted[name]]
    if not changed:
        return []
    name = changed[0]
    heading = f"the template renders {len(changed)} of {len(trusted)} conversations otherwise, such as {name}:"
    if name not in tested:
        return [heading, "(it is not rendered at all)"]
    before, after = (_visible_lines(side[name]) for side in (trusted, tested))
    lines = [line for line in difflib.unified_diff(before, after, n=1, lineterm="") if not line.startswith("@@")][2:]
    return [heading, *lines[:_DIFF_LINES], *["…"] * (len(lines) > _DIFF_LINES)]


def _visible_lines(text: str) -> list[str]:
    """A changed space or line end is a common fault, and must show."""
    return [line.replace("\n", "\\n")[:200] for line in re.findall(r".*\n|.+", text)]


_LEAST_REST = 1e-4  # about what rounding leaves uncertain in the sum of the top tokens
_RESAMPLES = 1000


class Divergence(Struct, frozen=True, kw_only=True):
    """KL is in nats, from the trusted side. Perplexity is over the positions where both sides gave the true token's."""

    positions: int
    mean_kl: float
    interval: tuple[float, float]  # 95%, from resampling whole passages
    by_depth: dict[int, float]
    by_path: dict[str, float]  # prefill and decode
    by_kind: dict[str, float]
    top_token_agreement: float
    perplexity: float | None
    baseline_perplexity: float | None


def kl(trusted: Prediction, tested: Prediction) -> float:
    """Over the trusted side's top tokens and one bucket for the rest, so it errs low.

    A token that the tested side does not list gets the most that it could have. Leaving such tokens out would give 0
    for two servers that agree on nothing.
    """
    expected = {token: math.exp(logprob) for token, logprob in trusted.top.items()}
    seen = {token: math.exp(tested.top[token]) for token in expected if token in tested.top}
    expected_elsewhere = _rest(expected[token] for token in seen)
    scale = _rest(seen.values()) / expected_elsewhere
    least_listed = math.exp(min(tested.top.values()))
    seen |= {token: min(expected[token] * scale, least_listed) for token in expected if token not in seen}
    pairs = [(expected[token], seen[token]) for token in expected] + [(_rest(expected.values()), _rest(seen.values()))]
    # The last two terms cancel in the sum. They keep rounding from making any term negative.
    return sum(p * math.log(p / q) - p + q for p, q in pairs)


def _rest(probabilities: Iterable[float]) -> float:
    return max(1 - math.fsum(probabilities), _LEAST_REST)


def divergence(
    passages: list[Passage], trusted: Mapping[int, Prediction], tested: Mapping[int, Prediction]
) -> Divergence:
    kls = {at: kl(trusted[at], tested[at]) for passage in passages for at in passage.positions}
    by_depth, by_kind = defaultdict[int, list[int]](list), defaultdict[str, list[int]](list)
    for passage in passages:
        by_depth[passage.depth] += passage.positions
        by_kind[passage.kind] += passage.positions
    prefilled = [first for passage in passages for first in passage.pairs]

    def mean_at(positions: Iterable[int]) -> float:
        return round(statistics.fmean(kls[at] for at in positions), 6)

    scored = [at for at in kls if trusted[at].logprob is not None and tested[at].logprob is not None]
    return Divergence(
        positions=len(kls),
        mean_kl=mean_at(kls),
        interval=_interval([[kls[at] for at in passage.positions] for passage in passages]),
        by_depth={depth: mean_at(positions) for depth, positions in by_depth.items()},
        by_path={"prefill": mean_at(prefilled), "decode": mean_at(first + 1 for first in prefilled)},
        by_kind={kind: mean_at(positions) for kind, positions in by_kind.items()},
        top_token_agreement=round(statistics.fmean(trusted[at].likeliest == tested[at].likeliest for at in kls), 4),
        perplexity=_perplexity([tested[at] for at in scored]),
        baseline_perplexity=_perplexity([trusted[at] for at in scored]),
    )


def _interval(passages: list[list[float]]) -> tuple[float, float]:
    """Whole passages are drawn, because neighbouring positions are not independent."""
    chance = random.Random(0)
    draws = (chance.choices(passages, k=len(passages)) for _ in range(_RESAMPLES))
    cuts = statistics.quantiles((sum(map(sum, drawn)) / sum(map(len, drawn)) for drawn in draws), n=40)
    return round(cuts[0], 6), round(cuts[-1], 6)


def _perplexity(predictions: list[Prediction]) -> float | None:
    if not predictions:
        return None
    return round(math.exp(-statistics.fmean(prediction.logprob or 0 for prediction in predictions)), 3)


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
