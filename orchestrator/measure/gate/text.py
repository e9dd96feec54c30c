"""Checks on the text of replies: leaked markup, loops and broken characters.

Checks on the chat template, and on where the thinking goes.
"""

import hashlib
import re
from collections.abc import Iterator
from pathlib import PurePath

from orchestrator.endpoint.client import Client
from orchestrator.endpoint.facts import tokenize
from orchestrator.endpoint.reply import Reply
from orchestrator.files import quoted
from orchestrator.measure import leaks
from orchestrator.measure.gate.evidence import NOTHING_ANSWERED, Claims, Evidence, Finding, Trouble, fix_for, pass_if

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


_TAG_TOKENS = 8  # closing the thought takes a few tokens beyond the budget


def template_sha256(evidence: Evidence) -> str | None:
    template = evidence.facts.chat_template
    return hashlib.sha256(template.encode()).hexdigest() if template else None


def chat_template(evidence: Evidence) -> Finding:
    served, claims = evidence.facts.chat_template, evidence.claims
    if not served:
        return Finding("unknown" if claims.model_path else "skipped", "the server does not show its template")
    digest = f"sha256 {(template_sha256(evidence) or '')[:12]}"
    if claims.template_file is None:
        source = "embedded in the model" if claims.model_path else "as served"
        return Finding("pass", f"{source}, {digest}")
    name = PurePath(claims.template_file).name
    if served.split() != (claims.template_text or "").split():
        return Finding("fail", f"the served template ({digest}) is not {name}", "Look in the log for a template error.")
    return Finding("pass", f"the file {name}, {digest}")


def thinking_switch(evidence: Evidence) -> Finding:
    declared, rendered = evidence.claims.reasoning, evidence.rendered
    if declared == "auto":
        return Finding("skipped", "no thinking mode is declared")
    if rendered is None:
        return Finding("skipped", "the server renders no prompts")
    fix = "Use a template that reads enable_thinking (chat_template_file), and check extra_args."
    if declared == "off" and rendered.rstrip().endswith("<think>"):
        return Finding("fail", "thinking is declared off, but the prompt ends in an open <think>", fix)
    if evidence.rendered_on == evidence.rendered_off:
        # Harmless for a model that always or never thinks; the reasoning check judges what it really does.
        return Finding("warn", "the switch does not change the rendered prompt", fix)
    other_twins = {"on": evidence.rendered_off, "off": evidence.rendered_on}[declared]
    if rendered == other_twins:
        return Finding("fail", f"thinking is declared {declared}, but the prompt is the other twin's", fix)
    return Finding("pass", f"the prompt is the thinking-{declared} one, and differs from the other")


def reasoning(evidence: Evidence) -> Finding:
    declared, replies = evidence.claims.reasoning, [row.reply for row in evidence.answered]
    if declared == "off":  # one reply that reasons is too many, whatever was asked
        replies = evidence.replies + evidence.replies_for("recall", "multi_turn", "isolation", "tool_calls")
    thought = [reply for reply in replies if reply.reasoning.strip() or reply.reasoning_tokens]
    detail = f"declared {declared}; {len(thought)} of {len(replies)} replies reasoned"
    if thought and thought[0].reasoning_field:
        detail += f" (in {thought[0].reasoning_field})"
    if declared == "auto" or not replies:
        return Finding("skipped", detail)
    if declared == "off" and thought:
        return Finding("fail", detail, "The template ignores the switch, or something in extra_args overrides it.")
    if declared == "on" and len(thought) < len(replies) / 2:
        return Finding("fail", detail, "Check that the template thinks, and reasoning_format or reasoning_parser.")
    return Finding("pass", detail)


def reasoning_budget(evidence: Evidence) -> Finding:
    budget, longest = evidence.claims.reasoning_budget, evidence.longest_reasoning_tokens
    if budget is None:
        return Finding("skipped", "no budget is set")
    if longest is None:
        return Finding("unknown", "the server neither counts reasoning tokens nor tokenizes text")
    detail = f"the longest reasoning took {longest} tokens (budget: {budget})"
    fix = "This build or template ignores the budget: pin a newer engine."
    return pass_if(longest <= budget * 1.05 + _TAG_TOKENS, detail, fix)


def ran_out_of_budget(reply: Reply, claims: Claims) -> bool:
    """Whether the reasoning was cut at its budget, and the model then stopped without an answer."""
    if reply.content.strip() or reply.finish_reason != "stop" or claims.reasoning == "off":
        return False
    if claims.reasoning_budget is None:  # a server behind a URL may have a budget that we were not told of
        return claims.model_path is None and bool(reply.reasoning.strip())
    return (reply.completion_tokens or 0) >= claims.reasoning_budget


def empty_at_budget(evidence: Evidence) -> Finding:
    if not evidence.answered:
        return NOTHING_ANSWERED
    if evidence.claims.reasoning == "off":
        return Finding("skipped", "thinking is off")
    replies = [row.reply for row in evidence.answered]
    if evidence.division_streamed and not evidence.waives("dividend_echo"):  # that check says only that it was empty
        replies.append(evidence.division_streamed)
    if spent := [reply for reply in replies if ran_out_of_budget(reply, evidence.claims)]:
        detail = (
            f"{len(spent)} replies are empty at the reasoning budget's cap ({spent[0].completion_tokens} tokens, "
            f"budget {evidence.claims.reasoning_budget or 'not given'}, finish_reason stop)"
        )
        return Finding("fail", detail, "Raise reasoning_budget, or add a system_prompt that asks for a concise answer.")
    return Finding("pass", "none")
