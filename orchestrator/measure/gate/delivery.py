"""Checks that text arrives as it was made: whole, once, decoded, and the same whether it is streamed or plain."""

import html
import json
import os
import re
from collections.abc import Callable, Iterator
from typing import Any

from msgspec import Struct

from orchestrator.endpoint.facts import Software
from orchestrator.endpoint.reply import Reply
from orchestrator.files import quoted
from orchestrator.measure.gate.evidence import NOTHING_ANSWERED, Asker, Evidence, Finding, Trouble, user_message
from orchestrator.measure.suites.plain_numbers import answer_to_division
from orchestrator.measure.suites.suite import schema_fields, short_reply_tokens

KNOWN_TEXT = 'Grüße, café 你好 🚀\n\nif a < b:\n    x["k"] = 1'
# A forced text opens with this mark. It is not in the prompt, so it shows that the server applied the grammar.
_MARK = "Q7 "
_FORCED_TEXT = _MARK + KNOWN_TEXT
_COPY_QUESTION = user_message(f"Copy this text exactly, and write nothing else.\n\n{KNOWN_TEXT}")
_CHARACTERS_SHOWN = 24
_MOST_PAIRS = 4  # of replies to 81 / 9

# What a server can lose of a text, each with the pattern that finds it.
_LOSSES = {"its spaces": " ", "its line breaks": r"\n", "all text outside ASCII": r"[^\x00-\x7f\ufffd]"}

# The bytes 0x80 to 0xBF, which continue a character in UTF-8, as Latin-1 and Windows-1252 show them.
_CONTINUATION = r"[\x80-\xbf" + bytes(range(0x80, 0xA0)).decode("cp1252", errors="ignore") + "]"
_GARBLES = {
    "a raw token": re.compile(r"[\u0120\u010a]|\u2581(?=\w)(?!\w*\uff5c)|<0x[0-9A-F]{2}>"),
    "a control character": re.compile(r"[\x00-\x08\x0e-\x1f]"),
    "UTF-8 that was decoded wrongly": re.compile(rf"[\xc2\xc3]{_CONTINUATION}|[\xe2-\xe8\xef\xf0]{_CONTINUATION}{{2}}"),
}
_NEXT_TURN = re.compile(r"(?<![A-Za-z])(?:User|USER|Human|HUMAN|Assistant|ASSISTANT):|### (?:Instruction|Response):")
# The user's own cases may ask for anything, and a reply whose prompt alone matters is cut off anywhere.
_CHECKS_WITH_FREE_TEXT = ("suite", "multi_turn, prompt only")


class _Way(Struct, frozen=True):
    """This is one way to force a text: its name, its request fields, and how to take the text out of a reply."""

    name: str
    fields: dict[str, Any]
    text_in: Callable[[str], str]


def exact_text(asker: Asker) -> Finding:
    """Check that a known text arrives exactly, streamed and plain.

    A grammar forces the text, so that no skill of the model is needed. If none takes hold, the model is asked to copy.
    """
    asker.working("a known text")
    for way in _ways_to_force(asker.evidence):
        replies = _ask_both_modes(asker, way.fields)
        if any(reply.server_is_gone for reply in replies.values()):
            return Finding("unknown", "the server stopped answering")
        texts = {mode: way.text_in(reply.content) for mode, reply in replies.items()}
        if any(_MARK.strip() in text for text in texts.values()):
            return _judge_forced(replies, texts, way.name)
    return _judge_copies(_ask_both_modes(asker, {}))


def garbled_text(evidence: Evidence) -> Finding:
    """Check that no reply holds raw tokens or mojibake, or runs on into the next turn."""
    replies = [row.reply for row in evidence.answered]
    replies += [exchange.reply for exchange in evidence.exchanges if exchange.check not in _CHECKS_WITH_FREE_TEXT]
    if not evidence.main_replies:
        return NOTHING_ANSWERED

    for garble, pattern in _GARBLES.items():
        if any(pattern.search(reading.text) for reading in evidence.readings):  # a model may quote its document
            continue
        for reply in replies:
            for text in (reply.content, reply.reasoning, *(call.arguments for call in reply.tool_calls)):
                if match := pattern.search(text):
                    return Finding(
                        "fail", f"a reply holds {garble}: {_around(text, match.start())}", Trouble.RAW_TOKENS
                    )
    for reply in replies:
        content = reply.content.lstrip()
        if match := _NEXT_TURN.search(content, 1):  # a label before the answer is only a model's manner
            detail = f"a reply runs on into the next turn: {_around(content, match.start())}"
            return Finding("fail", detail, Trouble.RAW_TOKENS)
    return Finding("pass", "no raw tokens, mojibake or further turns")


def stream_agreement(evidence: Evidence) -> Finding:
    """Check that a streamed and a plain reply to one question are the same text.

    A server whose plain replies vary among themselves is held only to the same answer, delivered whole and once.
    """
    if not evidence.plain_divisions:
        return Finding("unknown", "the question was not asked both streamed and plain")
    streamed = evidence.division
    plain = evidence.plain_divisions[-1]
    for mode, reply in (("streamed", streamed), ("plain", plain)):
        if reply.error:
            return Finding("fail", f"the {mode} request failed: {reply.error}")

    difference = _difference(plain, streamed)
    if difference is None:
        return Finding("pass", "streamed and plain replies are the same")
    if _varies(evidence.plain_divisions) and _say_the_same(plain, streamed):
        return Finding("pass", "streamed and plain replies give the same answer; the server's wording varies")
    return Finding("fail", f"against the plain reply, {difference}", Trouble.STREAM_DIFFERS)


def needs_another_pair(evidence: Evidence) -> bool:
    """Return True if 81 / 9 must be asked again, to tell a fault from rounding.

    Rounding can tip a close token, and most of all between a cold prompt and a cached one. But it does not tip the
    streamed reply one way and the plain reply the other every time.
    """
    streamed = evidence.division
    plain = evidence.plain_divisions[-1]
    if streamed.error or plain.error or _difference(plain, streamed) is None:
        return False
    if _varies(evidence.plain_divisions) and _say_the_same(plain, streamed):
        return False
    return len(evidence.plain_divisions) < _MOST_PAIRS


def _ways_to_force(evidence: Evidence) -> Iterator[_Way]:
    """Yield the ways to force a text that this server may have. A grammar is best, since JSON escapes line breaks."""
    grammar = f"root ::= {json.dumps(_FORCED_TEXT, ensure_ascii=False)}"
    software = evidence.facts.software
    must_think = bool(evidence.division.reasoning) and not evidence.has_thinking_switch
    if software is Software.LLAMA_CPP and not must_think:  # its grammars also bind the reasoning
        yield _Way("a grammar", {"grammar": grammar}, str.strip)
    if software is Software.VLLM:
        yield _Way("a grammar", {"structured_outputs": {"grammar": grammar}}, str.strip)
    properties = {"text": {"type": "string", "const": _FORCED_TEXT}}
    schema = {"type": "object", "properties": properties, "required": ["text"], "additionalProperties": False}
    yield _Way("a schema", schema_fields(schema), _text_in_json)


def _ask_both_modes(asker: Asker, fields: dict[str, Any]) -> dict[str, Reply]:
    evidence = asker.evidence
    # At worst each byte is a token, and the gate's own limit is then left for the reasoning.
    max_tokens = short_reply_tokens(evidence.settings, evidence.facts.ctx_per_slot) + 2 * len(_FORCED_TEXT.encode())
    fields = {**fields, **asker.without_thinking, "max_tokens": max_tokens}
    replies = {"streamed": asker.ask("exact_text", [_COPY_QUESTION], stream=True, **fields)}
    if not replies["streamed"].server_is_gone:
        replies["plain"] = asker.ask("exact_text", [_COPY_QUESTION], stream=False, **fields)
    return replies


def _text_in_json(content: str) -> str:
    """Return the text in a reply that was held to our schema, or the whole reply if it is not such JSON."""
    content = content.strip()
    try:
        (text,) = json.loads(content.removeprefix("```json").removesuffix("```")).values()
    except (ValueError, AttributeError, RecursionError):
        return content
    return str(text)


def _judge_forced(replies: dict[str, Reply], texts: dict[str, str], way: str) -> Finding:
    trouble = Trouble.STREAM_DIFFERS if _FORCED_TEXT in texts.values() else Trouble.CHANGED_TEXT
    for mode, text in texts.items():
        if error := replies[mode].error:
            return Finding("fail", f"the {mode} request for a forced text failed: {error}", trouble)
        if text == _FORCED_TEXT:
            continue
        if replies[mode].is_cut_off and replies[mode].reasoning and _FORCED_TEXT.startswith(text):
            return Finding("warn", f"max_tokens cut the {mode} text off", "Raise gate.max_tokens.")
        return Finding("fail", f"a forced text, {mode}, {_describe_change(_FORCED_TEXT, text)}", trouble)
    return Finding("pass", f"spaces, line breaks, code, accents, CJK and emoji arrive exactly (forced by {way})")


def _judge_copies(replies: dict[str, Reply]) -> Finding:
    """Judge the copies that the model made freely. It may be too weak to copy, so only a mechanical change fails."""
    exact_modes = [mode for mode, reply in replies.items() if reply.content.count(KNOWN_TEXT) == 1]
    trouble = Trouble.STREAM_DIFFERS if exact_modes else Trouble.CHANGED_TEXT
    for mode, reply in replies.items():
        if reply.error:
            return Finding("fail", f"the {mode} request for a copy failed: {reply.error}", trouble)
        text = reply.content.strip()
        if mode not in exact_modes and (exact_modes or _mechanical_change(KNOWN_TEXT, text)):
            return Finding("fail", f"a copied text, {mode}, {_describe_change(KNOWN_TEXT, text)}", trouble)
    if exact_modes:
        return Finding("pass", "spaces, line breaks, code, accents, CJK and emoji arrive exactly (copied)")
    change = _describe_change(KNOWN_TEXT, replies["plain"].content.strip())
    return Finding("warn", f"the server forces no text, and the model's copy {change}")


def _difference(plain: Reply, streamed: Reply) -> str | None:
    """Describe how the streamed reply differs from the plain one, or return None if they are the same."""
    parts = {"answer": (plain.content, streamed.content), "reasoning": (plain.reasoning, streamed.reasoning)}
    for part, texts in parts.items():
        expected, came = (text.strip().removesuffix("\ufffd") for text in texts)
        # At max_tokens, a stream may still be holding back what could be the start of a tag.
        was_cut_together = plain.is_cut_off and streamed.is_cut_off and came and expected.startswith(came)
        if came != expected and not was_cut_together:
            return f"the streamed {part} {_describe_change(expected, came)}"
    return None


def _varies(plain_replies: list[Reply]) -> bool:
    return len({(reply.content, reply.reasoning) for reply in plain_replies}) > 1


def _say_the_same(plain: Reply, streamed: Reply) -> bool:
    """Return True if two replies in different words give the same number, and both or neither have reasoning."""
    return (
        bool(plain.content.strip()) == bool(streamed.content.strip())
        and bool(plain.reasoning.strip()) == bool(streamed.reasoning.strip())
        and answer_to_division(plain.content) == answer_to_division(streamed.content)
        and streamed.content.strip() != 2 * plain.content.strip()
    )


def _mechanical_change(expected: str, came: str) -> str | None:
    """Name a change that a server makes and a model does not, if this text has undergone one."""
    letters = _ascii_letters(expected)
    if not letters:
        return None
    if expected in (html.unescape(came), came.replace("\\n", "\n")):
        return "has been escaped"
    if _ascii_letters(came) == 2 * letters:
        return "comes twice"
    if _ascii_letters(came) == letters:
        for loss, pattern in _LOSSES.items():
            if re.search(pattern, expected) and not re.search(pattern, came):
                return f"has lost {loss}"
    return None


def _ascii_letters(text: str) -> str:
    """Return a text's ASCII letters and digits, which are the same after any change to its spaces or its encoding."""
    return re.sub(r"[^A-Za-z0-9]+", "", text)


def _describe_change(expected: str, came: str) -> str:
    """Say how a text differs from what was expected, and where it first does."""
    if not came:
        return "is empty"
    if change := _mechanical_change(expected, came):
        return f"{change}: {quoted(came)}"
    position = len(os.path.commonprefix([expected, came]))  # noqa: RUF071 - these are no paths
    rest_expected = quoted(expected[position:], _CHARACTERS_SHOWN)
    rest_came = quoted(came[position:], _CHARACTERS_SHOWN)
    if position == len(came):
        return f"ends after character {position:,}, without {rest_expected}"
    if position == len(expected):
        return f"goes on after character {position:,}, with {rest_came}"
    return f"has {rest_came} at character {position + 1:,}, in place of {rest_expected}"


def _around(text: str, position: int) -> str:
    return quoted(text[max(position - _CHARACTERS_SHOWN, 0) :])
