"""The check that a long answer stays right after a long prompt.

The model is asked to count, which any capable model does exactly. A model that tires stops, skips, repeats itself or
says so in words. A server that breaks puts junk into the count, or turns it into noise.
"""

import re
from itertools import islice, pairwise

from msgspec import Struct
from msgspec.structs import replace

from orchestrator.endpoint.facts import TokenCounter
from orchestrator.endpoint.reply import Reply
from orchestrator.files import quoted
from orchestrator.measure.gate.evidence import (
    NOT_REACHED,
    Asker,
    Claims,
    Evidence,
    Finding,
    LongAnswer,
    Reading,
    Trouble,
)
from orchestrator.measure.gate.text import degeneracy, ran_out_of_budget
from orchestrator.measure.schemas import answer_schema
from orchestrator.measure.suites.suite import Document, request_fields, schema_fields
from orchestrator.units import format_figure

_WANTED_TOKENS = 1000
_TOKENS_PER_CHARACTER = 0.8  # of a count, for a server with no tokenizer
_LOWEST_GOAL = 5
_HIGHEST_GOAL = 999  # past it, a model may write thousands in several ways

_OPENING = re.compile(r"(?<!\d)1[\s,;.]+2[\s,;.]+3(?!\d)")
_MOST_OPENINGS = 4  # a remark before the count may quote its start
_ELLIPSIS = re.compile(r"\.\.\.|…|\\[lc]?dots")
_WORD = re.compile(rf"{_ELLIPSIS.pattern}|[^\s,;.…]+")
_CLOSERS = "\"'`]})* \n"  # of a list, a code block or JSON
_NUMBERS_THAT_SHOW_A_COUNT = 3
_LONGEST_BREAK_WORDS = 8
_SHORTEST_REMARK_WORDS = 3

# A sound word is a number, a word or a clause in another script, with little around it. Noise has many odd ones.
_SOUND_WORD = re.compile(r"\W{0,2}(?:\d{1,4}(?:[-\u2013]\d{1,4})?|[A-Z]?[a-zà-ÿ'-]+|[A-Z]+|[^\x00-\x7f]{4,})\W{0,2}")
_ODD_SHARE_OF_NOISE = 1 / 3
_ODD_WORDS_OF_A_FLOURISH = 3
_NUMBERS_TO_JUDGE = 20


class _Count(Struct, frozen=True):
    """This holds a count as far as it is right, and the words that follow."""

    reached: int
    right_text: str
    rest: list[str]


class _Fault(Struct, frozen=True):
    """This holds what only a broken server would put in a count, and the number that it follows."""

    after: int
    description: str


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
    reading.long_answer = LongAnswer(goal, reply, right_tokens)


def long_answer(evidence: Evidence) -> Finding:
    """Check that a long answer after the longest document holds no junk, and does not turn into noise."""
    for reading in evidence.readings:
        if reading.long_answer:
            return _judge(reading.long_answer, f"after {reading.label}", evidence.claims)
    return NOT_REACHED


def _judge(asked: LongAnswer, after: str, claims: Claims) -> Finding:
    reply = asked.reply
    if reply.error:
        return Finding("fail", f"the request for a long answer {after} failed: {reply.error}", "Read the server's log.")

    if not reply.content.strip() and not reply.is_cut_off and not ran_out_of_budget(reply, claims):
        return Finding("fail", f"the reply to a request for a long answer {after} is empty", Trouble.NOISE)

    count = _read_count(reply.content, asked.goal)
    if fault := _first_fault(count, asked.goal):
        place = f"asked {after} to count to {asked.goal}, it went wrong after {fault.after}"
        if asked.right_tokens and fault.after == count.reached:
            place += f", at token {asked.right_tokens + 1:,}"
        return Finding("fail", f"{place}: {fault.description}", Trouble.NOISE)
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


def _first_fault(count: _Count, goal: int) -> _Fault | None:
    """Follow a count past the model's own lapses, and return the first junk or noise in it."""
    reached = count.reached
    words = count.rest
    while reached and (resumed := _where_it_resumes(words, reached, goal)):
        length, following = resumed
        if not _is_a_lapse(words[:length], reached, following):
            return _Fault(reached, f"{quoted(' '.join(words[:length]))} stands in the midst of the count")
        reached = following - 1
        while length < len(words) and words[length] == str(reached + 1):
            reached += 1
            length += 1
        words = words[length:]
    if _is_noise(words, is_under_way=_NUMBERS_THAT_SHOW_A_COUNT <= reached < goal):
        return _Fault(reached, f"the rest is noise, {quoted(' '.join(words))}")
    return None


def _where_it_resumes(words: list[str], reached: int, goal: int) -> tuple[int, int] | None:
    """Return after how many words, and with which number, a count goes on. One junk token can spoil two numbers."""
    for length in range(_LONGEST_BREAK_WORDS + 1):
        for first in range(reached + 1, min(reached + 3, goal) + 1):
            last = min(first + _NUMBERS_THAT_SHOW_A_COUNT - 1, goal)
            numbers = [str(number) for number in range(first, last + 1)]
            if words[length : length + len(numbers)] == numbers:
                return length, first
    return None


def _is_a_lapse(inserted: list[str], reached: int, following: int) -> bool:
    """Return True if a model would break a count in this way: by a skip, a repeat, one wrong number or a remark."""
    repeated = [str(number) for number in range(reached - len(inserted) + 1, reached + 1)]
    if inserted == repeated:  # which is also true of a skip, where nothing is inserted
        return True
    if len(inserted) == 1 and inserted[0].isdecimal():  # a lost or an added token changes a number's length
        return following == reached + 2 and len(inserted[0]) == len(str(reached + 1))
    if _ELLIPSIS.fullmatch(inserted[0]) or "hundred" in inserted:
        return True
    return len(inserted) >= _SHORTEST_REMARK_WORDS and all(map(_SOUND_WORD.fullmatch, inserted))


def _is_noise(words: list[str], *, is_under_way: bool) -> bool:
    """Return True if these words are neither a remark nor more counting. Only a count under way allows no flourish."""
    numbers = [int(word) for word in words if re.fullmatch(r"[0-9]{1,4}", word)]
    others = [word for word in words if not re.fullmatch(r"[0-9]{1,4}", word)]
    if degeneracy(" ".join(others)):
        return True
    if words and _ELLIPSIS.fullmatch(words[0]):
        return False

    steps = [second - first for first, second in pairwise(numbers)]
    steady_steps = sum(first == second for first, second in pairwise(steps))
    if is_under_way and len(numbers) >= _NUMBERS_TO_JUDGE and steady_steps < len(steps) / 2:
        return True
    odd = [word for word in others if not _SOUND_WORD.fullmatch(word) and not _ELLIPSIS.fullmatch(word)]
    allowed = 0 if is_under_way else _ODD_WORDS_OF_A_FLOURISH
    return len(odd) > allowed and len(odd) >= len(others) * _ODD_SHARE_OF_NOISE
