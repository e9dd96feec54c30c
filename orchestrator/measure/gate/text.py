"""Checks on the text of replies: leaked markup, loops and broken characters."""

import re
from collections.abc import Iterator

from orchestrator.endpoint.client import Client
from orchestrator.endpoint.facts import tokenize
from orchestrator.endpoint.reply import Reply
from orchestrator.measure import leaks
from orchestrator.measure.gate.advice import Trouble, fix_for
from orchestrator.measure.gate.evidence import NOTHING_ANSWERED, Evidence, Finding
from orchestrator.textfile import quoted

_RULES = r"-=_*#. "  # drawn in long runs by healthy Markdown
_SHORT_LOOP = re.compile(
    rf"\ufffd|([^{_RULES}])\1{{23}}|(?![{_RULES}|:]{{8}})(.{{2,80}}?)\2{{11}}|(.)\3{{199}}", re.DOTALL
)
_LOOP_TURNS, _LOOP_CHARACTERS = 4, 1000  # a longer piece must come round this often, and fill this much
_ANCHOR_CHARACTERS = 250
_SEARCHED_CHARACTERS = 100_000  # at each end of a text
_MOST_TAGS_TO_LOOK_UP = 50


def look_up_tags(client: Client, evidence: Evidence) -> None:
    """Ask the server's tokenizer about each tag in a reply. Only a special token comes back as one token."""
    for reply in evidence.replies + evidence.replies_for():
        for tag in leaks.tags_in(reply.content):
            if tag not in evidence.is_one_token and len(evidence.is_one_token) < _MOST_TAGS_TO_LOOK_UP:
                evidence.is_one_token[tag] = len(tokenize(client, tag) or ()) == 1


def leaked_token(content: str, evidence: Evidence) -> str | None:
    template = evidence.facts.chat_template or ""
    special = (tag for tag in leaks.tags_in(content) if tag in template or evidence.is_one_token.get(tag))
    return leaks.known_token_in(content) or next(special, None)


def think_tags(evidence: Evidence) -> Finding:
    if not evidence.replies:
        return NOTHING_ANSWERED
    for reply in evidence.replies + evidence.replies_about_codes:
        if token := leaked_token(reply.content, evidence):
            detail = f"{quoted(token)} is in the content of a reply: {quoted(reply.content)}"
            return Finding("fail", detail, fix_for(Trouble.LEAKED_MARKUP, evidence))
    return Finding("pass", "none in content")


def degenerate_text(evidence: Evidence) -> Finding:
    if not evidence.replies:
        return NOTHING_ANSWERED
    for fault in _degeneracies(evidence.replies + evidence.replies_about_codes):
        return Finding("fail", fault, "Try an f16 KV cache, then another quant.")
    return Finding("pass", "no long repeats or broken characters")


def _degeneracies(replies: list[Reply]) -> Iterator[str]:
    for reply in replies:
        for text in (reply.content, reply.reasoning):
            whole = text.removesuffix("\ufffd") if reply.is_cut_off else text  # the cut may halve a character
            if fault := degeneracy(whole):
                yield fault


def degeneracy(text: str) -> str | None:
    """What is wrong with a text that loops, with any period, or has a broken character."""
    if len(text) > 2 * _SEARCHED_CHARACTERS:
        text = text[:_SEARCHED_CHARACTERS] + text[-_SEARCHED_CHARACTERS:]
    if found := _SHORT_LOOP.search(text):
        return f"a reply holds {quoted(found[0], 30)}"
    for start in range(0, len(text) - _LOOP_CHARACTERS + 1, _ANCHOR_CHARACTERS // 5):
        again = text.find(text[start : start + _ANCHOR_CHARACTERS], start + 1)
        if again < 0:
            continue
        piece = text[start:again]
        turns = max(_LOOP_TURNS, -(-_LOOP_CHARACTERS // len(piece)))
        if text.startswith(piece * turns, start) and piece.strip(f"{_RULES}|:\n"):
            return f"a reply repeats the {len(piece):,} characters of {quoted(piece, 30)} {turns} times or more"
    return None
