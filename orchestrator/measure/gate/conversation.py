"""A conversation as an agent holds one: does it keep its system message, its first turn and its cache?"""

from msgspec import Struct

from orchestrator.endpoint.address import Message
from orchestrator.endpoint.reply import Reply
from orchestrator.measure.gate import cache
from orchestrator.measure.gate.asker import Asker, user
from orchestrator.measure.gate.evidence import Evidence, Finding
from orchestrator.measure.suites.numbers import NumberScorer
from orchestrator.measure.suites.recall import Code, fresh_codes, short_text
from orchestrator.measure.suites.suite import fresh_line
from orchestrator.textfile import quoted
from orchestrator.units import figure

_CHECK = "multi_turn"
_FIRST_TURN_TOKENS = 400
_MESSAGE_TOKENS = 60
_UNREAD = "multi_turn, prompt only"  # requests of which only the prompt matters
_UNREAD_TOKENS = 16  # some APIs take no less


class _Talk(Struct, kw_only=True):
    control: Reply  # the first turn, read once before with another question: what is reused with no turns at all
    later_turns: list[Reply] = []
    remembered: bool = False


def multi_turn(asker: Asker) -> Finding:
    asker.working("a conversation")
    code, other_code = fresh_codes(asker.chance, 2)
    talk = _converse(asker, code)
    for number, reply in enumerate([talk.control, *talk.later_turns], 1):
        if reply.error and asker.evidence.claims.hosted and "reasoning" in reply.error:
            return Finding("warn", f"this API does not take reasoning back: {reply.error}")
        if reply.error:
            return Finding("fail", f"turn {min(number, 3)} failed: {reply.error}", "Check the chat template.")
    doubts = [_first_turn_lost(talk), _cache_lost(talk, asker.evidence)]
    doubts += [_message_lost(asker, role, other_code) for role in ("system", "assistant")]
    if any(doubts):
        return max(filter(None, doubts), key=lambda doubt: doubt.status == "fail")
    last = talk.later_turns[-1]
    kept = f"{figure(last.cached_tokens, ',')} of {figure(last.prompt_tokens, ',')} tokens cached"
    return Finding("pass", f"turn 3 recalls turn 1, with {kept}; a system message reaches the prompt")


def _sum(number: int) -> str:
    return f"What is {number} + {number}? Reply with the number only."


def _converse(asker: Asker, code: Code) -> _Talk:
    evidence = asker.evidence
    room = evidence.facts.context_tokens - evidence.shared_opening_tokens
    max_tokens = max(min(evidence.settings.max_tokens, room // 8), 1)  # three replies and the first turn must fit

    def say(messages: list[Message]) -> Reply:
        return asker.ask(_CHECK, messages, NumberScorer(), max_tokens=max_tokens)

    for tokens in _first_turn_lengths(evidence, room // 2):
        notes = f"{fresh_line(asker.chance)}\n{short_text(code, asker.chance, tokens)}"
        messages = [user(f"{notes}\n\n{_sum(2)}")]
        cold = asker.ask(_UNREAD, [user(f"{notes}\n\n{_sum(1)}")], max_tokens=_UNREAD_TOKENS)
        talk = _Talk(control=cold if cold.error else say(messages))
        if talk.control.cached_tokens is None or _reused_tokens(talk.control, evidence) > cache.PREAMBLE_TOKENS:
            break
    if talk.control.error:
        return talk
    messages += [talk.control.as_message(), user(_sum(3))]
    talk.later_turns.append(say(messages))
    messages.append(talk.later_turns[-1].as_message())
    for case in code.cases():
        if talk.remembered or talk.later_turns[-1].error:
            break
        reply = asker.ask(_CHECK, [*messages, user(case.question)], case.scorer, max_tokens=max_tokens)
        talk.later_turns.append(reply)
        talk.remembered = code.is_in(reply)
    return talk


def _first_turn_lengths(evidence: Evidence, most_tokens: int) -> list[int]:
    """Longer than what a healthy server reads again. Behind a URL that is not known, so a longer one may follow."""
    step = cache.step_tokens(evidence)
    lengths = [_FIRST_TURN_TOKENS + step]
    longest = _FIRST_TURN_TOKENS + cache.LARGEST_UBATCH
    known_to_fit = evidence.facts.ctx_per_slot or evidence.settings.prompt_tokens or longest
    if not step and evidence.claims.model_path is None and longest <= min(most_tokens, known_to_fit):
        lengths.append(longest)
    return [min(length, most_tokens) for length in lengths]


def _reused_tokens(reply: Reply, evidence: Evidence) -> int:
    return (reply.cached_tokens or 0) - evidence.shared_opening_tokens


def _first_turn_lost(talk: _Talk) -> Finding | None:
    first, fix = talk.control.prompt_tokens, "Check the chat template, and any proxy that trims the history."
    for reply in talk.later_turns:
        if first and reply.prompt_tokens and reply.prompt_tokens <= first:
            detail = f"the prompt went from {first:,} tokens to {reply.prompt_tokens:,} as turns were added"
            return Finding("fail", detail, fix)
    if talk.remembered:
        return None
    last = talk.later_turns[-1]
    if last.is_cut_off and not last.content:
        return Finding("warn", "max_tokens cut turn 3 off before it gave the code from turn 1")
    detail = f"asked in turn 3 for a code from turn 1, it said {quoted(last.content)}"
    return Finding("fail", detail, fix)


def _cache_lost(talk: _Talk, evidence: Evidence) -> Finding | None:
    without_turns = _reused_tokens(talk.control, evidence)
    if talk.control.cached_share is None:
        return Finding("warn", "turn 3 recalls turn 1; with no cached-token counts, its cache was not judged")
    if without_turns <= cache.PREAMBLE_TOKENS:
        return Finding("warn", "turn 3 recalls turn 1; its cache was not judged, since even one turn is read again")
    for number, reply in enumerate(talk.later_turns[:2], 2):
        if _reused_tokens(reply, evidence) < without_turns / 2:
            detail = f"turn {number} reused {reply.cached_tokens or 0:,} tokens, where a prompt with no assistant "
            detail += f"turn reused {talk.control.cached_tokens:,}"
            if evidence.claims.hosted:  # each request may reach another machine
                return Finding("warn", detail)
            fix = "Every turn of a chat will read it all again. Try a newer version of the server, or another template."
            return Finding("fail", detail, fix)
    return None


def _message_lost(asker: Asker, role: str, code: Code) -> Finding | None:
    """A longer message must show in the rendered prompt, and in the count of the prompt's tokens."""
    opening = [user("Hello.")] if role == "assistant" else []
    brief, long = (
        [*opening, {"role": role, "content": content}, user("Go on.")]
        for content in ("Be brief.", short_text(code, asker.chance, _MESSAGE_TOKENS))
    )
    before, after = (asker.ask(_UNREAD, messages, max_tokens=_UNREAD_TOKENS) for messages in (brief, long))
    if error := before.error or after.error:
        return Finding("warn", f"it takes no {role} message: {error}")
    rendered = asker.rendered(long)
    is_counted = bool(before.prompt_tokens and after.prompt_tokens)
    if rendered is None and not is_counted:
        return Finding("warn", f"the server neither renders nor counts prompts, so its {role} message was not seen")
    is_missing = rendered is not None and code.digits not in rendered
    growth = (after.prompt_tokens or 0) - (before.prompt_tokens or 0)
    if is_missing or (is_counted and growth < _MESSAGE_TOKENS // 4):
        fix = f"Use a template that has the {role} role, and look for a proxy that drops the message."
        return Finding("fail", f"the {role} message does not reach the prompt", fix)
    return None
