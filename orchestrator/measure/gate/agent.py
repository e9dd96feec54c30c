"""A tool call, streamed and plain, then its result and the final answer.

A conversation as an agent holds one: does it keep its system message, its first turn and its cache?
"""

import json
import re

from msgspec import Struct

from orchestrator.endpoint.reply import Message, Reply
from orchestrator.files import quoted
from orchestrator.measure import leaks
from orchestrator.measure.gate import cache, text
from orchestrator.measure.gate.evidence import Asker, Evidence, Finding, Trouble, fix_for, user
from orchestrator.measure.schemas import is_valid
from orchestrator.measure.suites.numbers import NumberScorer
from orchestrator.measure.suites.recall import Code, fresh_codes, short_text
from orchestrator.measure.suites.suite import fresh_line
from orchestrator.units import figure

_CHECK = "tool_calls"
_NAME = "get_weather"
_PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
_FUNCTION = {"name": _NAME, "description": "Get the current temperature in a city.", "parameters": _PARAMETERS}
_TOOLS = [{"type": "function", "function": _FUNCTION}]
_QUESTION = user("What is the temperature in Oslo right now? Use the tool.")
_CALL_AS_JSON = re.compile(rf'"name":\s*"{_NAME}"')
_REFUSALS = (400, 404, 422, 501)
_SAYS_UNSUPPORTED = re.compile(r"not support|unsupported|requires", re.IGNORECASE)  # llama.cpp says so with a 500


def tool_calls(asker: Asker) -> Finding:
    asker.working("a tool call")
    evidence, fix = asker.evidence, fix_for(Trouble.TOOLS, asker.evidence)
    replies = {"streamed": _ask(asker, [_QUESTION])}
    if not replies["streamed"].server_is_gone:
        replies["plain"] = _ask(asker, [_QUESTION], stream=False)
    if all(map(_refuses_tools, replies.values())):
        return Finding("skipped", f"the server takes no tools: {replies['plain'].error}", fix)
    shows_tools = any(reply.tool_calls for reply in replies.values()) or _shows_tools(asker)
    for way, reply in replies.items():
        fault = _fault(reply) or (shows_tools and _leak(reply, evidence))
        if fault:
            return Finding("fail", f"the {way} call: {fault}", fix)
    if not shows_tools:
        return Finding("skipped", "the template does not show tools to the model", fix)
    return _missing_call(replies, fix) or _result_turn(asker, replies["streamed"], fix)


def _ask(asker: Asker, messages: list[Message], stream: bool = True) -> Reply:
    evidence = asker.evidence
    max_tokens = min(evidence.settings.max_tokens, evidence.facts.context_tokens // 4)  # two replies must fit
    reply = asker.ask(_CHECK, messages, tools=_TOOLS, stream=stream, max_tokens=max(max_tokens, 1))
    text.look_up_tags(asker.client, evidence)
    return reply


def _refuses_tools(reply: Reply) -> bool:
    error = reply.error or ""
    if "Failed to parse" in error:  # it took the tools, and could not read what the model made of them
        return False
    return reply.http_status in _REFUSALS or bool(reply.http_status and _SAYS_UNSUPPORTED.search(error))


def _shows_tools(asker: Asker) -> bool:
    """True unless the rendered prompt proves otherwise."""
    rendered = asker.rendered([_QUESTION], tools=_TOOLS)
    return rendered is None or _NAME in rendered


def _fault(reply: Reply) -> str | None:
    """What no model's choice of words can explain."""
    if reply.error or reply.is_cut_off:
        return reply.error
    # Reasoning may spell out a call that it is about to make, so markup there counts only if the call never came.
    searched = reply.content if reply.tool_calls else f"{reply.content} {reply.reasoning}"
    if markup := leaks.TOOL_MARKUP.search(searched):
        return f"its markup leaked as text: {quoted(searched[markup.start() :].strip())}"
    for call in reply.tool_calls:
        if not call.arguments_were_text:
            return "its arguments are an object, where clients expect a string of JSON"
        if not is_valid(call.arguments, {"type": "object"}):
            return f"its arguments are malformed: {quoted(call.arguments)}"
        if not (call.id and call.name):
            return f"it has no {'name' if call.id else 'id'}"
    if len({call.id for call in reply.tool_calls}) < len(reply.tool_calls):
        return "two calls have one id"
    if (reply.finish_reason == "tool_calls") != bool(reply.tool_calls):
        return f"finish_reason is {reply.finish_reason}, with {'a' if reply.tool_calls else 'no'} call"
    return None


def _leak(reply: Reply, evidence: Evidence) -> str | None:
    token = None if reply.is_cut_off else text.leaked_token(reply.content, evidence)
    return token and f"{quoted(token)} leaked as text: {quoted(reply.content)}"


def _missing_call(replies: dict[str, Reply], fix: str) -> Finding | None:
    """Why there is not a good call both ways, if there is not."""
    one_is_right = any(map(_is_the_right_call, replies.values()))
    for way, reply in replies.items():
        if reply.is_cut_off:
            return Finding("warn", f"max_tokens cut the {way} reply off", "Raise gate.max_tokens.")
        if _is_the_right_call(reply):
            continue
        made = " ".join(f"{call.name}({call.arguments})" for call in reply.tool_calls)
        if one_is_right and (made or not reply.content.strip()):
            return Finding("fail", f"the {way} reply has {quoted(made) if made else 'nothing'}, unlike the other", fix)
        if not made and _CALL_AS_JSON.search(reply.content):  # which a weak model may write by itself
            return Finding("fail", f"the {way} call came as text: {quoted(reply.content)}", fix)
        if not made:
            return Finding("warn", f"the model made no {way} call, and said {quoted(reply.content)}", fix)
    return None


def _is_the_right_call(reply: Reply) -> bool:
    return any(call.name == _NAME and is_valid(call.arguments, _PARAMETERS) for call in reply.tool_calls)


def _result_turn(asker: Asker, called: Reply, fix: str) -> Finding:
    degrees = f"{asker.chance.randint(11, 29)}.{asker.chance.randint(1, 9)}"
    result = json.dumps({"celsius": float(degrees)})
    results = [{"role": "tool", "tool_call_id": call.id, "content": result} for call in called.tool_calls]
    messages = [_QUESTION, called.as_message(), *results]
    answer = _ask(asker, messages)
    if fault := _fault(answer) or _leak(answer, asker.evidence):
        return Finding("fail", f"the turn after the result: {fault}", fix)
    if not (answer.content.strip() or answer.tool_calls or answer.is_cut_off):
        return Finding("fail", "the turn after the result is empty", fix)
    if degrees not in answer.content:
        rendered = asker.rendered(messages, tools=_TOOLS)
        if rendered is not None and degrees not in rendered:
            return Finding("fail", "the tool's result does not reach the prompt", fix)
        return Finding("warn", f"the calls are well formed; the answer ignores the result: {quoted(answer.content)}")
    if not _is_the_right_call(called):
        call = called.tool_calls[0]
        return Finding("warn", f"the call is well formed, but wrong: {quoted(f'{call.name}({call.arguments})')}")
    return Finding("pass", "a call, streamed and plain, then an answer from its result")


_CONVERSATION_CHECK = "multi_turn"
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
        return asker.ask(_CONVERSATION_CHECK, messages, NumberScorer(), max_tokens=max_tokens)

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
        reply = asker.ask(_CONVERSATION_CHECK, [*messages, user(case.question)], case.scorer, max_tokens=max_tokens)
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
