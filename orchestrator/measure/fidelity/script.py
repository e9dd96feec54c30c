"""The tokens that a baseline feeds to a server, and the positions among them that it scores."""

import tomllib
from collections.abc import Iterable

from msgspec import Struct

from orchestrator import settings
from orchestrator.causes import Cause
from orchestrator.endpoint.client import Client
from orchestrator.endpoint.facts import render_prompt, tokenize
from orchestrator.errors import Failure, Refused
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
