"""Examine whether a server takes a client's first requests whole, has room for them, and can cache them.

None of this needs the model's weights. A part has reached the prompt if making it longer raises the count of tokens.
All but the opening's size is asked with short texts, so that a server which cannot just count has little to read.
"""

import re
from collections.abc import Callable
from copy import deepcopy
from itertools import pairwise
from os.path import commonprefix

from orchestrator.endpoint.client import Client
from orchestrator.endpoint.facts import ServerFacts, read_facts
from orchestrator.endpoint.prompts import Prompts
from orchestrator.endpoint.reply import ErrorKind, Reply
from orchestrator.endpoint.request import Dialect, Request
from orchestrator.endpoint.translation import as_chat, with_instructions_first
from orchestrator.measure.clients.profile import MORE_TEXT, Profile, Tool, tool_name
from orchestrator.measure.clients.result import ClientVerdict, Examination, Problem, ProblemKind, unobserved
from orchestrator.units import format_list

ANSWER_TOKENS = 1024  # the least room that an opening must leave

_TURN_NAMES = ("the first request", "the request with a tool's result", "the request with a second user turn")
_NO_SUCH_PATH = (404, 405, 501)
_NOT_ABOUT_THE_REQUEST = (408, 429, 502, 503, 504)
_REPLY_OPENER_CHARACTERS = 128  # a prompt ends by opening the reply, and the next prompt may write that differently
_TRANSLATION_SLACK_TOKENS = 4
_MOST_TOOLS_BLAMED = 5
_MOST_TOOLS_NAMED = 8
_TIME_OF_DAY = re.compile(r"strftime_now\([^)]{0,80}%-?[HIMRSTXcrs]")
_RAISED_BY_TEMPLATE = re.compile(r"Jinja Exception: (.*)")

_MEND_TEMPLATE = "Run `orchestrator clients NAME --apply`, or set chat_template_file to a template that takes it."
_OTHER_BUILD = "Use a newer build of the engine, or another template."
_MORE_CONTEXT = "Raise ctx_size or lower n_parallel. No slot is longer than the model's own context."
_ASK_AGAIN = "Check the server, and ask again."
_TEMPLATE_WITH_TOOLS = "Set chat_template_file to a template that shows tools whole."
_NO_TOOLS = Problem(
    ProblemKind.DROPPED_TOOL, "The prompt does not show the client's tools, or not what they do.", _TEMPLATE_WITH_TOOLS
)
_TRY_THE_CLIENT = "Run the client itself, and read the server's log."


def examine(
    client: Client, profile: Profile, facts: ServerFacts | None = None, slot_tokens: int | None = None
) -> Examination:
    """Return the verdict on one client. `slot_tokens` is the context to judge by, if it is not this server's own."""
    facts = facts or read_facts(client)
    prompts = Prompts(client, facts)
    short = profile.shortened()
    if problem := _check_taken(prompts, short):
        return Examination(profile.name, version=profile.version).with_problems(problem)

    opening = profile.requests()[0]
    opening_tokens = prompts.count(opening)
    if opening_tokens is None and prompts.is_refused_as_too_long(opening):  # vLLM stops counting at its limit
        problems = [Problem(ProblemKind.CONTEXT_TOO_SMALL, "The opening alone is longer than a slot.", _MORE_CONTEXT)]
    else:
        problems = _check_room(opening_tokens, slot_tokens or facts.ctx_per_slot)
    problems += _check_side_requests(prompts, short)
    counts = [prompts.count(request) for request in short.with_reading_tool_only().requests()]
    known_counts = [count for count in counts if count]
    if known_counts == counts:
        profile = profile.with_a_long_result()
        texts = _prompt_texts(prompts, profile, short, known_counts)
        problems += _check_parts(prompts, short.with_reading_tool_only(), known_counts) or _check_uncut(profile, texts)
        problems += _check_tools(prompts, short)
        if _NO_TOOLS not in problems:
            problems += _check_parameters(prompts, short, known_counts[0])
        problems += _check_clock(facts) or _check_prefix(profile, texts)
    else:
        detail = "The server does not count a prompt's tokens, so what reaches the prompt is not known."
        problems.append(unobserved(detail, _TRY_THE_CLIENT))
    return Examination(profile.name, opening_tokens=opening_tokens, version=profile.version).with_problems(*problems)


def _check_taken(prompts: Prompts, profile: Profile) -> Problem | None:
    """Return the problem with the first of the client's requests that the server does not take.

    A refusal counts even if the client has a way round it, since that can depend on the build. If a template refuses
    its late system message, as Qwen3.5's does, Claude Code asks again without that role after HTTP 400, which
    llama.cpp b9222 sends. It fails after the 500 that 0.7.0 sends.
    """
    for name, request in zip(_TURN_NAMES, profile.requests(), strict=True):
        reply = prompts.failure(request)
        if reply is None:
            continue
        if reply.http_status in _NO_SUCH_PATH and name == _TURN_NAMES[0]:
            detail = f"The server does not have the {profile.dialect.api_name} API ({reply.error})."
            return Problem(ProblemKind.MISSING_DIALECT, detail, "Check the URL, or use a newer build of the engine.")
        if not _is_refusal(reply):
            return unobserved(f"There was no answer to {name}: {reply.error}", _ASK_AGAIN)
        if name == _TURN_NAMES[0] and (problem := _blame_tools(prompts, profile, reply)):
            return problem
        return Problem(ProblemKind.REFUSED, f"The server refuses {name}: {_reason(reply)}", _fix_for(reply))
    return None


def _check_side_requests(prompts: Prompts, profile: Profile) -> list[Problem]:
    """Check the requests that are apart from the conversation, which goes on without them."""
    for request in profile.requests_aside():
        reply = prompts.failure(request)
        if reply and _is_refusal(reply):
            detail = f"The server refuses a side request, such as the one for a title: {_reason(reply)}"
            return [Problem(ProblemKind.REFUSED_SIDE_REQUEST, detail, _fix_for(reply), ClientVerdict.DEGRADED)]
        if reply:
            return [unobserved(f"There was no answer to a side request: {reply.error}", _ASK_AGAIN)]
    return []


def _fix_for(refusal: Reply) -> str:
    return _MEND_TEMPLATE if _RAISED_BY_TEMPLATE.search(str(refusal.error)) else _OTHER_BUILD


def _is_refusal(reply: Reply | None) -> bool:
    return reply is not None and reply.error_kind is ErrorKind.HTTP and reply.http_status not in _NOT_ABOUT_THE_REQUEST


def _reason(refusal: Reply) -> str:
    """Return a refusal's words, without the excerpt of the template that llama.cpp puts before them."""
    if raised := _RAISED_BY_TEMPLATE.search(str(refusal.error)):
        return f"HTTP {refusal.http_status}, from the template: {raised[1]}"
    return str(refusal.error)


def _blame_tools(prompts: Prompts, profile: Profile, refusal: Reply) -> Problem | None:
    """Return the problem that names the tools for which the opening is refused, or None if they are not the cause."""
    opening = profile.requests()[0]

    def is_refused(tools: list[Tool]) -> bool:
        return _is_refusal(prompts.failure(opening.with_fields(tools=tools)))

    if is_refused(profile.with_reading_tool_only().tools):
        toolless = {name: value for name, value in opening.fields.items() if "tool" not in name}
        if prompts.failure(Request(toolless, opening.dialect, opening.headers)):
            return None
        detail = f"The server refuses a request that has tools: {_reason(refusal)}"
        return Problem(ProblemKind.REFUSED, detail, "Start the server with tool calls switched on.")

    names = [tool_name(tool) for tool in _narrow(opening.fields["tools"], is_refused)]
    if not names:
        detail = f"The server refuses these {len(profile.tools)} tools together, but none alone: {_reason(refusal)}"
        return Problem(ProblemKind.REFUSED, detail, "Give the client fewer tools, or use a newer build of the engine.")
    detail = f"The server refuses the tool {' and the tool '.join(names)}: {_reason(refusal)}"
    return Problem(ProblemKind.REFUSED, detail, "Change or remove that tool, or use a newer build of the engine.")


def _narrow(tools: list[Tool], is_refused: Callable[[list[Tool]], bool]) -> list[Tool]:
    """Return the first few tools of a refused set that are also refused alone."""
    if len(tools) == 1:
        return tools
    middle = len(tools) // 2
    blamed: list[Tool] = []
    for half in (tools[:middle], tools[middle:]):
        if len(blamed) < _MOST_TOOLS_BLAMED and is_refused(half):
            blamed += _narrow(half, is_refused)
    return blamed


def _check_room(opening_tokens: int | None, slot_tokens: int | None) -> list[Problem]:
    if slot_tokens is None:
        return [unobserved("The context of one slot is not known.", "Compare the opening with the server's settings.")]
    if opening_tokens is None:
        return [unobserved("The server did not count the opening's tokens.", _TRY_THE_CLIENT)]
    if opening_tokens + ANSWER_TOKENS <= slot_tokens:
        return []
    detail = (
        f"The opening takes {opening_tokens:,} tokens and an answer {ANSWER_TOKENS:,}, but a slot has {slot_tokens:,}."
    )
    return [Problem(ProblemKind.CONTEXT_TOO_SMALL, detail, _MORE_CONTEXT)]


def _check_parts(prompts: Prompts, profile: Profile, counts: list[int]) -> list[Problem]:
    """Check each text in the request that first holds it, and in the last request."""
    dropped = []
    for part in profile.parts():
        requests = profile.with_longer(part).requests()
        for turn in {part.turn, len(requests) - 1}:
            count = prompts.count(requests[turn])
            if count is None:
                return [unobserved(f"The server did not count a prompt with {part.label}.", _TRY_THE_CLIENT)]
            if count <= counts[turn]:
                dropped.append(part.label)
                break
    if not dropped:
        return []
    detail = f"The server answers, but the prompt lacks {format_list(list(dict.fromkeys(dropped)))}."
    return [Problem(ProblemKind.DROPPED_MESSAGE, detail, _MEND_TEMPLATE)]


def _check_uncut(profile: Profile, texts: list[str] | None) -> list[Problem]:
    """Check that each text stands whole in the last prompt, at its real length."""
    if texts is None:  # `_check_prefix` says so
        return []
    cut = [part.label for part in profile.parts() if part.text not in texts[-1]]
    if not cut:
        return []
    detail = f"The server answers, but the prompt has only a piece of {format_list(list(dict.fromkeys(cut)))}."
    return [Problem(ProblemKind.DROPPED_MESSAGE, detail, "Set chat_template_file to a template that cuts nothing.")]


def _check_tools(prompts: Prompts, profile: Profile) -> list[Problem]:
    """Check that each tool, in its place among the others, has a bearing on the length of the prompt."""
    opening = profile.requests()[0]
    tools = opening.fields["tools"]
    opening_tokens = prompts.count(opening)
    dropped = []
    for place, tool in enumerate(tools):
        count = prompts.count(opening.with_fields(tools=[*tools[:place], *_in_place_of(tool), *tools[place + 1 :]]))
        if count is None or opening_tokens is None:
            return [unobserved(f"The server did not count a prompt with the tool {tool_name(tool)}.", _TRY_THE_CLIENT)]
        if count == opening_tokens:
            dropped.append(tool_name(tool))

    if len(dropped) == len(tools):
        return [_NO_TOOLS]
    if not dropped:
        return []
    names = dropped[:_MOST_TOOLS_NAMED]
    if len(dropped) > len(names):
        names.append(f"{len(dropped) - len(names)} more")
    detail = f"The prompt lacks these tools: {format_list(names)}."
    if set(dropped) <= set(profile.optional_tools):
        fix = "The client works without them. To have them, use an engine that takes their type."
        return [Problem(ProblemKind.DROPPED_TOOL, detail, fix, ClientVerdict.DEGRADED)]
    return [Problem(ProblemKind.DROPPED_TOOL, detail, _OTHER_BUILD)]


def _in_place_of(tool: Tool) -> list[Tool]:
    """Return a tool with a longer description. One that is built in has none, and so is left out instead."""
    if "function" in tool:
        return [tool | {"function": _in_place_of(tool["function"])[0]}]
    if "tools" in tool:  # a namespace
        return [tool | {"tools": [*_in_place_of(tool["tools"][0]), *tool["tools"][1:]]}]
    if "name" not in tool:
        return []
    return [tool | {"description": tool.get("description", "") + MORE_TEXT}]


def _check_parameters(prompts: Prompts, profile: Profile, reading_only_tokens: int) -> list[Problem]:
    """Check that one more parameter of the reading tool makes the prompt longer."""
    opening = profile.with_reading_tool_only().requests()[0]
    (tool,) = deepcopy(opening.fields["tools"])
    schema = tool.get("input_schema") or tool.get("function", tool)["parameters"]
    schema["properties"]["one_more_parameter"] = {"type": "string"}
    if prompts.count(opening.with_fields(tools=[tool])) != reading_only_tokens:
        return []
    return [Problem(ProblemKind.DROPPED_TOOL, "The prompt does not show a tool's parameters.", _TEMPLATE_WITH_TOOLS)]


def _check_clock(facts: ServerFacts) -> list[Problem]:
    """Check that the template does not write the time of day, which two prompts in one second could not show."""
    if not _TIME_OF_DAY.search(facts.chat_template or ""):
        return []
    detail = "The template writes the time of day into the prompt, so the opening is read again as that changes."
    fix = "Set chat_template_file to a template that writes at most the date."
    return [Problem(ProblemKind.UNSTABLE_PREFIX, detail, fix, ClientVerdict.DEGRADED)]


def _check_prefix(profile: Profile, texts: list[str] | None) -> list[Problem]:
    """Check that each later prompt starts with the opening.

    Many templates leave out earlier reasoning once the user speaks again. That costs only the last exchange.
    """
    if texts is None:
        return [prefix_not_seen(profile)]
    opening, *later = texts
    for name, text in zip(_TURN_NAMES[1:], later, strict=True):
        kept_characters = len(commonprefix([opening, text]))  # noqa: RUF071 - these are no paths
        if kept_characters < len(opening) - _REPLY_OPENER_CHARACTERS:
            lost_share = 1 - kept_characters / len(opening)
            detail = f"In {name}, the prompt changes early, so {lost_share:.0%} of the opening is read again."
            fix = "Set chat_template_file to a template that leaves earlier turns as they were."
            return [Problem(ProblemKind.UNSTABLE_PREFIX, detail, fix, ClientVerdict.DEGRADED)]
    return []


def prefix_not_seen(profile: Profile) -> Problem:
    """Return the problem that the gate settles by measuring the cache."""
    detail = "The server does not show this dialect's prompts, so whether their prefix is stable is not known."
    return unobserved(detail, f"Measure the cache: orchestrator gate NAME --client {profile.name}")


def _prompt_texts(prompts: Prompts, profile: Profile, short: Profile, short_counts: list[int]) -> list[str] | None:
    """Return the prompt of each turn, from a translation that grows from turn to turn as the server's own does."""
    translations: list[Callable[[Request], Request]] = [as_chat]
    if profile.dialect is not Dialect.CHAT:
        translations.append(lambda request: with_instructions_first(as_chat(request)))
    short_requests = short.with_reading_tool_only().requests()
    for translate in translations:
        counts = [prompts.count_text(prompts.text(translate(request))) for request in short_requests]
        gaps = [own - count for own, count in zip(short_counts, counts, strict=True) if count]
        if None in counts or any(abs(gap - next_gap) > _TRANSLATION_SLACK_TOKENS for gap, next_gap in pairwise(gaps)):
            continue
        texts = [prompts.text(translate(request)) for request in profile.requests()]
        if all(texts):
            return [text for text in texts if text]
    return None
