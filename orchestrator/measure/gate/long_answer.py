"""The check that a long answer stays right after a long prompt.

The model is asked to count, which any capable model does exactly. A model that tires stops, skips, repeats itself or
says so in words. A server that breaks puts junk into the count, or turns it into noise.
"""

import re
from itertools import islice

from msgspec import Struct
from msgspec.structs import replace

from orchestrator.endpoint.facts import TokenCounter
from orchestrator.endpoint.reply import Reply
from orchestrator.files import quoted
from orchestrator.measure.gate.evidence import NOT_REACHED, Asker, Evidence, Finding, LongAnswer, Reading, Trouble
from orchestrator.measure.schemas import answer_schema
from orchestrator.measure.suites.suite import Document, request_fields, schema_fields
from orchestrator.units import format_figure

_WANTED_TOKENS = 1000
_TOKENS_PER_CHARACTER = 0.8  # of a count, for a server with no tokenizer
_LOWEST_GOAL = 5
_HIGHEST_GOAL = 999  # past it, a model may write thousands in several ways

_OPENING = re.compile(r"(?<!\d)1[\s,;.]+2[\s,;.]+3(?!\d)")
_MOST_OPENINGS = 4  # a remark before the count may quote its start
_WORD = re.compile(r"\.\.\.|…|[^\s,;.…]+")
_CLOSERS = "\"'`]})* \n"  # of a list, a code block or JSON
_LONGEST_JUNK_WORDS = 8
_NUMBERS_THAT_SHOW_A_COUNT = 3
_ELLIPSES = ("...", "…")

# Words are a remark, and not noise, if they are few or if enough of them are common.
_LONGEST_SIGN_OFF_WORDS = 3
_LONGEST_SIGN_OFF_CHARACTERS = 24
_NUMBER_OR_RANGE = re.compile(r"\W{0,2}\d+(?:[-\u2013]\d+)?\W{0,2}")
_COMMON_WORD = re.compile(
    r"\W{0,2}(?:a|and|are|as|for|from|i|in|is|it|me|numbers|of|on|so|that|the|this|to|you)\W{0,2}"
)
_LEAST_SHARE_OF_COMMON_WORDS = 1 / 8
_PLAIN_WORD = re.compile(r"[(\[*`]*(?:[A-Za-z][a-z']*)?[)\]*`:!]*")


class _Count(Struct, frozen=True):
    """This holds a count as far as it is right, and the words that follow."""

    reached: int
    right_text: str
    rest: list[str]


def ask_long_answer(asker: Asker, document: Document, reading: Reading) -> None:
    """Ask the model to count, after a document that the server has just read, and keep the reply as evidence."""
    evidence = asker.evidence
    counter = TokenCounter(asker.client)
    tokens = min(_WANTED_TOKENS, document.max_tokens // 2)  # the other half is for reasoning
    goal = _goal_for(tokens, counter)
    asker.working(f"{reading.name}, an answer of about {tokens:,} tokens")

    request = request_fields(evidence.settings, document.max_tokens)
    if evidence.settings.json_schema:  # it starts the count and keeps it going, but leaves each digit to the model
        free_characters = len(_counted_to(goal)) - len(_counted_to(3))
        request |= schema_fields(answer_schema(f"^{_counted_to(3)}[0-9, ]{{{free_characters}}}$"))
    question = f"Now a different task. Count from 1 to {goal}: write every number, with a comma and a space between."
    case = replace(document.cases[0], question=question)
    request["messages"] = asker.client.endpoint.messages(document.prompt(case))
    reply = asker.client.complete(request)
    asker.keep_about("long_answer", reading, {"question": question}, reply)

    right_tokens = _tokens_of(_read_count(reply.content, goal), goal, reply, counter)
    evidence.long_answer = LongAnswer(reading, goal, reply, right_tokens)


def long_answer(evidence: Evidence) -> Finding:
    """Check that a long answer after the longest document holds no junk, and does not turn into noise."""
    asked = evidence.long_answer
    if asked is None:
        return NOT_REACHED
    reply = asked.reply
    after = f"after {asked.reading.label}"
    if reply.error:
        return Finding("fail", f"the request for a long answer {after} failed: {reply.error}", "Read the server's log.")

    count = _read_count(reply.content, asked.goal)
    place = f"asked {after} to count to {asked.goal}, it went wrong after {count.reached}"
    if asked.right_tokens:
        place += f", at token {asked.right_tokens + 1:,}"
    if junk := _junk_in(count, asked.goal):
        return Finding("fail", f"{place}: {quoted(' '.join(junk))} stands in the midst of the count", Trouble.NOISE)
    if _ends_in_noise(count, asked.goal):
        return Finding("fail", f"{place}: the rest is noise, {quoted(' '.join(count.rest))}", Trouble.NOISE)
    if count.reached == asked.goal:
        return Finding("pass", f"counted to {asked.goal} {after}, in {format_figure(asked.right_tokens, ',')} tokens")

    detail = f"asked {after} to count to {asked.goal}, it got to {count.reached}"
    if reply.is_cut_off and len(count.rest) <= 1:
        return Finding("warn", f"{detail} before it was cut off", "Raise gate.max_tokens, or the server's own limit.")
    if not count.reached:
        return Finding("warn", f"asked {after} to count to {asked.goal}, the model said {quoted(reply.content, 30)}")
    if not count.rest:
        return Finding("warn", f"{detail} and stopped, as a model that tires does")
    return Finding("warn", f"{detail} and said {quoted(' '.join(count.rest), 30)}, as a model that tires does")


def _counted_to(goal: int) -> str:
    return ", ".join(map(str, range(1, goal + 1)))


def _goal_for(tokens: int, counter: TokenCounter) -> int:
    """Return the number up to which a count takes about this many tokens."""
    goal = _HIGHEST_GOAL
    for _ in range(3):  # short numbers take fewer tokens, so each estimate refines the last
        text = _counted_to(goal)
        taken = counter.exact_count(text) or round(len(text) * _TOKENS_PER_CHARACTER)
        goal = min(max(goal * tokens // taken, _LOWEST_GOAL), _HIGHEST_GOAL)
    return goal


def _tokens_of(count: _Count, goal: int, reply: Reply, counter: TokenCounter) -> int | None:
    """Return the length of the right part of a count, by the server's tokenizer or else by its own report."""
    if not count.reached:
        return None
    if tokens := counter.exact_count(count.right_text):
        return tokens
    is_all_counted = count.reached == goal and (reply.reasoning_tokens or not reply.reasoning)
    if is_all_counted and reply.completion_tokens:
        return reply.completion_tokens - (reply.reasoning_tokens or 0)
    return None


def _read_count(content: str, goal: int) -> _Count:
    """Read a reply from the place at which its count goes furthest."""
    starts = [opening.start() for opening in islice(_OPENING.finditer(content), _MOST_OPENINGS)]
    counts = [_read_from_start(content[start:], goal) for start in [*starts, 0]]
    return max(counts, key=lambda count: count.reached)


def _read_from_start(text: str, goal: int) -> _Count:
    text = text.rstrip(_CLOSERS)
    reached = 0
    end = 0
    for word in _WORD.finditer(text):
        if reached == goal - 1 and word[0] == "and":
            continue
        number = word[0].rstrip(_CLOSERS) if reached == goal - 1 else word[0]
        if reached == goal or number != str(reached + 1):
            break
        reached += 1
        end = word.end()
    return _Count(reached, text[:end], _WORD.findall(text, end))


def _junk_in(count: _Count, goal: int) -> list[str]:
    """Return the words that break into a count which then goes on as if nothing had happened, if there are any."""
    if not count.reached or _resumes(count.rest, count.reached, goal):  # it only skipped a number or two
        return []
    for length in range(1, _LONGEST_JUNK_WORDS + 1):
        if not _resumes(count.rest[length:], count.reached, goal):
            continue
        inserted = count.rest[:length]
        is_repeat = inserted == [str(number) for number in range(count.reached - length + 1, count.reached + 1)]
        is_remark = inserted[0] in _ELLIPSES or (length > 1 and _are_prose(inserted))
        if is_repeat or is_remark:
            return []
        return inserted
    return []


def _resumes(words: list[str], reached: int, goal: int) -> bool:
    """Return True if the words take a count up again. One junk token can spoil two numbers, so those may be missing."""
    for first in range(reached + 1, min(reached + 3, goal) + 1):
        last = min(first + _NUMBERS_THAT_SHOW_A_COUNT - 1, goal)
        numbers = [str(number) for number in range(first, last + 1)]
        if words[: len(numbers)] == numbers:
            return True
    return False


def _ends_in_noise(count: _Count, goal: int) -> bool:
    """Return True if a count that was under way is followed by neither more numbers nor a remark in words."""
    if count.reached < _NUMBERS_THAT_SHOW_A_COUNT:
        return False
    words = [word for word in count.rest if not _NUMBER_OR_RANGE.fullmatch(word) and word not in _ELLIPSES]
    is_short = len(words) <= _LONGEST_SIGN_OFF_WORDS and sum(map(len, words)) <= _LONGEST_SIGN_OFF_CHARACTERS
    if is_short and (count.reached == goal or all(map(_PLAIN_WORD.fullmatch, words))):
        return False
    return not _are_prose(words)


def _are_prose(words: list[str]) -> bool:
    common = [word for word in words if _COMMON_WORD.fullmatch(word.lower())]
    return len(common) >= len(words) * _LEAST_SHARE_OF_COMMON_WORDS
