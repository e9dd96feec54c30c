"""A tool call, streamed and plain, then its result and the final answer."""

import json
import re

from orchestrator.endpoint.address import Message
from orchestrator.endpoint.reply import Reply
from orchestrator.measure import leaks
from orchestrator.measure.gate import text
from orchestrator.measure.gate.advice import Trouble, fix_for
from orchestrator.measure.gate.asker import Asker, user
from orchestrator.measure.gate.evidence import Evidence, Finding
from orchestrator.measure.schemas import is_valid
from orchestrator.textfile import quoted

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
