"""Checks that use the server as an agent does: with a conversation of several turns, and with a tool call."""

import json
import re

from msgspec import Struct

from orchestrator.endpoint.reply import Message, Reply, ToolCall
from orchestrator.files import quoted
from orchestrator.measure import leaks
from orchestrator.measure.gate import cache, text
from orchestrator.measure.gate.evidence import Asker, Evidence, Finding, Trouble, user_message
from orchestrator.measure.schemas import is_valid
from orchestrator.measure.suites.numbers import NumberScorer
from orchestrator.measure.suites.recall import AccessCode, fresh_codes, short_text
from orchestrator.measure.suites.suite import fresh_line
from orchestrator.units import format_figure

_FIRST_TURN_TOKENS = 400
_LONG_MESSAGE_TOKENS = 60
_PROMPT_ONLY_REPLY_TOKENS = 16  # some APIs take no less

_TOOL_NAME = "get_weather"
_TOOL_PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
_TOOLS = [
    {
        "type": "function",
        "function": {
            "name": _TOOL_NAME,
            "description": "Get the current temperature in a city.",
            "parameters": _TOOL_PARAMETERS,
        },
    }
]
_TOOL_QUESTION = user_message("What is the temperature in Oslo right now? Use the tool.")
_CALL_AS_JSON = re.compile(rf'"name":\s*"{_TOOL_NAME}"')
_REFUSAL_STATUSES = (400, 404, 422, 501)
_SAYS_UNSUPPORTED = re.compile(r"not support|unsupported|requires", re.IGNORECASE)  # llama.cpp says so with a 500


class _Conversation(Struct, kw_only=True):
    """This holds the replies of one conversation.

    The first turn's text was read once before, with another question. Its reply therefore shows how much the server
    reuses of a prompt with no assistant turn in it.
    """

    first_turn: Reply
    later_turns: list[Reply] = []  # turn 2, and then each try at turn 3
    recalled_code: bool = False


def multi_turn(asker: Asker) -> Finding:
    """Check that a conversation keeps its first turn and its cache, and that each role reaches the prompt."""
    asker.working("a conversation")
    code, other_code = fresh_codes(asker.chance, 2)
    conversation = _converse(asker, code)
    for number, reply in enumerate([conversation.first_turn, *conversation.later_turns], 1):
        if not reply.error:
            continue
        if asker.evidence.claims.hosted and "reasoning" in reply.error:
            return Finding("warn", f"this API refuses a conversation that holds earlier reasoning: {reply.error}")
        return Finding("fail", f"turn {min(number, 3)} failed: {reply.error}", Trouble.LOST_TURNS)

    findings = [
        _judge_memory(conversation),
        _judge_cache(conversation, asker.evidence),
        _judge_role(asker, "system", other_code),
        _judge_role(asker, "assistant", other_code),
    ]
    problems = [finding for finding in findings if finding]
    for problem in problems:
        if problem.status == "fail":
            return problem
    if problems:
        return problems[0]

    last_turn = conversation.later_turns[-1]
    cached = (
        f"{format_figure(last_turn.cached_tokens, ',')} of {format_figure(last_turn.prompt_tokens, ',')} tokens cached"
    )
    return Finding("pass", f"turn 3 recalls turn 1, with {cached}; a system message reaches the prompt")


def tool_calls(asker: Asker) -> Finding:
    """Check a tool call, streamed and plain, and then the answer that follows the tool's result."""
    asker.working("a tool call")
    evidence = asker.evidence
    replies = {"streamed": _ask_with_tools(asker, [_TOOL_QUESTION])}
    if not replies["streamed"].server_is_gone:
        replies["plain"] = _ask_with_tools(asker, [_TOOL_QUESTION], stream=False)
    if all(map(_refuses_tools, replies.values())):
        detail = f"the server does not accept tools: {replies['plain'].error}"
        return Finding("skipped", detail, Trouble.TOOLS_NOT_TAKEN)

    model_sees_tools = any(reply.tool_calls for reply in replies.values()) or evidence.template_shows_tools is not False
    trouble = Trouble.CALL_NOT_PARSED
    if any(_has_right_call(reply) and not server_fault(reply) for reply in replies.values()):
        trouble = Trouble.CALL_DIFFERS
    for mode, reply in replies.items():
        fault = server_fault(reply)
        if not fault and model_sees_tools:
            fault = _leaked_token_fault(reply, evidence)
        if fault:
            return Finding("fail", f"the {mode} call: {fault}", trouble)
    if not model_sees_tools:
        return Finding("skipped", "the template does not show tools to the model", Trouble.TOOLS_NOT_TAKEN)

    if problem := _judge_missing_call(replies, trouble):
        return problem
    return _judge_result_turn(asker, replies["streamed"])


def _converse(asker: Asker, code: AccessCode) -> _Conversation:
    """Hold three turns: the first gives a code, and the third asks for it."""
    evidence = asker.evidence
    room_tokens = evidence.facts.context_tokens - evidence.shared_opening_tokens
    max_tokens = max(min(evidence.settings.max_tokens, room_tokens // 8), 1)  # three replies and turn 1 must fit

    for length in _first_turn_lengths(evidence, room_tokens // 2):
        notes = f"{fresh_line(asker.chance)}\n{short_text(code, asker.chance, length)}"
        messages = [user_message(f"{notes}\n\n{_sum_question(2)}")]
        first_turn = _send_prompt_only(asker, [user_message(f"{notes}\n\n{_sum_question(1)}")])
        if not first_turn.error:  # the notes are now cached, so ask the real first turn
            first_turn = asker.ask("multi_turn", messages, NumberScorer(), max_tokens=max_tokens)
        if first_turn.cached_tokens is None or cache.reused_more_than_opening(first_turn, evidence):
            break
    conversation = _Conversation(first_turn=first_turn)
    if first_turn.error:
        return conversation

    messages += [first_turn.as_message(), user_message(_sum_question(3))]
    second_turn = asker.ask("multi_turn", messages, NumberScorer(), max_tokens=max_tokens)
    conversation.later_turns.append(second_turn)
    if second_turn.error:
        return conversation

    messages.append(second_turn.as_message())
    for case in code.cases():
        question = user_message(case.question)
        third_turn = asker.ask("multi_turn", [*messages, question], case.scorer, max_tokens=max_tokens)
        conversation.later_turns.append(third_turn)
        conversation.recalled_code = code.is_in(third_turn)
        if conversation.recalled_code or third_turn.error:
            break
    return conversation


def _first_turn_lengths(evidence: Evidence, max_tokens: int) -> list[int]:
    """Return the lengths in tokens to try for the first turn.

    The turn must be longer than what a healthy server reads again. For a server at a URL that amount is unknown, so a
    second length allows for the largest ubatch in use.
    """
    reread_tokens = cache.healthy_reread_tokens(evidence)
    lengths = [min(_FIRST_TURN_TOKENS + reread_tokens, max_tokens)]
    longest = _FIRST_TURN_TOKENS + cache.LARGEST_UBATCH
    known_to_fit = evidence.facts.ctx_per_slot or evidence.settings.prompt_tokens or longest
    if not reread_tokens and not evidence.claims.is_launched and longest <= min(max_tokens, known_to_fit):
        lengths.append(longest)
    return lengths


def _sum_question(number: int) -> str:
    return f"What is {number} + {number}? Reply with the number only."


def _send_prompt_only(asker: Asker, messages: list[Message]) -> Reply:
    """Send a request of which only the prompt matters. No check reads the text of its reply."""
    return asker.ask("multi_turn, prompt only", messages, max_tokens=_PROMPT_ONLY_REPLY_TOKENS)


def _judge_memory(conversation: _Conversation) -> Finding | None:
    """Return a finding if the first turn was lost on the way to the third."""
    first_tokens = conversation.first_turn.prompt_tokens
    for reply in conversation.later_turns:
        if first_tokens and reply.prompt_tokens and reply.prompt_tokens <= first_tokens:
            detail = f"the prompt went from {first_tokens:,} tokens to {reply.prompt_tokens:,} as turns were added"
            return Finding("fail", detail, Trouble.LOST_TURNS)
    if conversation.recalled_code:
        return None
    last_turn = conversation.later_turns[-1]
    if last_turn.is_cut_off and not last_turn.content:
        return Finding("warn", "max_tokens cut turn 3 off before it gave the code from turn 1")
    detail = f"asked in turn 3 for a code from turn 1, the model said {quoted(last_turn.content)}"
    return Finding("fail", detail, Trouble.LOST_CODES)


def _judge_cache(conversation: _Conversation, evidence: Evidence) -> Finding | None:
    """Return a finding if turn 2 or 3 reused under half of what turn 1 did, or if that cannot be told."""
    first_turn = conversation.first_turn
    not_judged = "turn 3 recalls turn 1, but the cache was not judged"
    if first_turn.cached_share is None:
        return Finding("warn", f"{not_judged}: the server reports no cached-token counts")
    if not cache.reused_more_than_opening(first_turn, evidence):
        return Finding("warn", f"{not_judged}: the server reads even a single turn again")

    for number, reply in enumerate(conversation.later_turns[:2], 2):
        if cache.reused_tokens(reply, evidence) >= cache.reused_tokens(first_turn, evidence) / 2:
            continue
        detail = (
            f"turn {number} reused {reply.cached_tokens or 0:,} tokens, "
            f"where a prompt with no assistant turn reused {first_turn.cached_tokens:,}"
        )
        if evidence.claims.hosted:  # each request may reach another machine
            return Finding("warn", detail)
        return Finding("fail", f"{detail}, so each turn will read the whole chat again", Trouble.LOST_TURNS)
    return None


def _judge_role(asker: Asker, role: str, code: AccessCode) -> Finding | None:
    """Return a finding unless a message in this role is seen to reach the prompt.

    A long message must show in the rendered prompt, and must raise the count of prompt tokens over a short one.
    """
    short_messages = _messages_with_role(role, "Be brief.")
    long_messages = _messages_with_role(role, short_text(code, asker.chance, _LONG_MESSAGE_TOKENS))
    short_reply = _send_prompt_only(asker, short_messages)
    long_reply = _send_prompt_only(asker, long_messages)
    if error := short_reply.error or long_reply.error:
        return Finding("warn", f"the server does not accept {role} messages: {error}")

    rendered = asker.rendered(long_messages)
    added_tokens = None
    if short_reply.prompt_tokens and long_reply.prompt_tokens:
        added_tokens = long_reply.prompt_tokens - short_reply.prompt_tokens
    if rendered is None and added_tokens is None:
        return Finding("warn", f"the server neither shows nor counts its prompts, so the {role} message was not tested")

    is_not_rendered = rendered is not None and code.digits not in rendered
    is_not_counted = added_tokens is not None and added_tokens < _LONG_MESSAGE_TOKENS // 4
    if is_not_rendered or is_not_counted:
        fix = f"Use a template that has the {role} role."
        if rendered is not None and not is_not_rendered:
            fix = "The template shows it, so look for a proxy that drops it."
        return Finding("fail", f"the {role} message does not reach the prompt", fix)
    return None


def _messages_with_role(role: str, content: str) -> list[Message]:
    """Return the shortest conversation that holds this content in this role."""
    messages = [{"role": role, "content": content}, user_message("Go on.")]
    if role == "assistant":
        messages.insert(0, user_message("Hello."))
    return messages


def _ask_with_tools(asker: Asker, messages: list[Message], stream: bool = True) -> Reply:
    evidence = asker.evidence
    max_tokens = min(evidence.settings.max_tokens, evidence.facts.context_tokens // 4)  # two replies must fit
    reply = asker.ask("tool_calls", messages, tools=_TOOLS, stream=stream, max_tokens=max(max_tokens, 1))
    text.look_up_tags(asker.client, evidence)
    return reply


def _refuses_tools(reply: Reply) -> bool:
    """Return True if the reply's error says that the server does not accept tools at all."""
    error = reply.error or ""
    if not reply.http_status:
        return False
    if "Failed to parse" in error:  # the server took the tools, and then could not read the model's call
        return False
    return reply.http_status in _REFUSAL_STATUSES or _SAYS_UNSUPPORTED.search(error) is not None


def server_fault(reply: Reply) -> str | None:
    """Describe a fault in a reply that must be the server's, because no choice of words by a model explains it."""
    if reply.error:
        return reply.error
    if reply.is_cut_off:
        return None

    # Reasoning may spell out a call that it is about to make, so markup there counts only if the call never came.
    searched = reply.content
    if not reply.tool_calls:
        searched += f" {reply.reasoning}"
    if markup := leaks.TOOL_MARKUP.search(searched):
        return f"its markup leaked as text: {quoted(searched[markup.start() :].strip())}"

    for call in reply.tool_calls:
        if fault := _call_fault(call):
            return fault
    if len({call.id for call in reply.tool_calls}) < len(reply.tool_calls):
        return "two calls have the same id"
    if reply.tool_calls and reply.finish_reason != "tool_calls":
        return f"finish_reason is {reply.finish_reason}, though the reply holds a call"
    if not reply.tool_calls and reply.finish_reason == "tool_calls":
        return "finish_reason is tool_calls, though the reply holds no call"
    return None


def _call_fault(call: ToolCall) -> str | None:
    if not call.arguments_were_text:
        return "its arguments are an object, where clients expect a string of JSON"
    if not is_valid(call.arguments, {"type": "object"}):
        return f"its arguments are malformed: {quoted(call.arguments)}"
    if not call.id:
        return "it has no id"
    if not call.name:
        return "it has no name"
    return None


def _leaked_token_fault(reply: Reply, evidence: Evidence) -> str | None:
    if reply.is_cut_off:
        return None
    if token := text.leaked_token(reply.content, evidence):
        return f"{quoted(token)} leaked as text: {quoted(reply.content)}"
    return None


def _judge_missing_call(replies: dict[str, Reply], trouble: Trouble) -> Finding | None:
    """Return a finding if the streamed or the plain reply has no call, or if only one of them has the right call."""
    either_is_right = any(map(_has_right_call, replies.values()))
    for mode, reply in replies.items():
        if reply.is_cut_off:
            return Finding("warn", f"max_tokens cut the {mode} reply off", "Raise gate.max_tokens.")
        if _has_right_call(reply):
            continue
        if reply.tool_calls:
            if either_is_right:
                calls = quoted(" ".join(map(_call_as_text, reply.tool_calls)))
                return Finding("fail", f"the {mode} reply calls {calls}, though the other has the right call", trouble)
            continue
        if either_is_right and not reply.content.strip():
            return Finding("fail", f"the {mode} reply is empty, though the other has the right call", trouble)
        if _CALL_AS_JSON.search(reply.content):  # a weak model may write this by itself
            return Finding("fail", f"the {mode} call came as text: {quoted(reply.content)}", trouble)
        return Finding("warn", f"the model made no {mode} call, and said {quoted(reply.content)}")
    return None


def _judge_result_turn(asker: Asker, call_reply: Reply) -> Finding:
    """Give the model a result for each of its calls, and judge the answer that follows."""
    degrees = f"{asker.chance.randint(11, 29)}.{asker.chance.randint(1, 9)}"
    result = json.dumps({"celsius": float(degrees)})
    messages = [_TOOL_QUESTION, call_reply.as_message()]
    for call in call_reply.tool_calls:
        messages.append({"role": "tool", "tool_call_id": call.id, "content": result})

    answer = _ask_with_tools(asker, messages)
    if fault := server_fault(answer) or _leaked_token_fault(answer, asker.evidence):
        return Finding("fail", f"the turn after the tool's result: {fault}", Trouble.CALL_NOT_PARSED)
    if not (answer.content.strip() or answer.tool_calls or answer.is_cut_off):
        return Finding("fail", "the turn after the tool's result is empty", Trouble.CALL_NOT_PARSED)
    if degrees not in answer.content:
        rendered = asker.rendered(messages, tools=_TOOLS)
        if rendered is not None and degrees not in rendered:
            return Finding(
                "fail", "the tool's result does not reach the prompt", "Use a template that has the tool role."
            )
        return Finding("warn", f"the calls are well formed; the answer ignores the result: {quoted(answer.content)}")
    if not _has_right_call(call_reply):
        wrong_call = quoted(_call_as_text(call_reply.tool_calls[0]))
        return Finding("warn", f"the call is well formed, but wrong: {wrong_call}")
    return Finding("pass", "the tool was called, streamed and plain, and the answer used its result")


def _has_right_call(reply: Reply) -> bool:
    return any(call.name == _TOOL_NAME and is_valid(call.arguments, _TOOL_PARAMETERS) for call in reply.tool_calls)


def _call_as_text(call: ToolCall) -> str:
    return f"{call.name}({call.arguments})"
