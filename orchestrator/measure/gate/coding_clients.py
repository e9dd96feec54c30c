"""The check that speaks to the server as each named coding agent does.

It examines the client as the verb `clients` does. Then it adds what needs weights: the client's whole opening, read
cold, a call of its tool for reading, and the turn with that tool's result.
"""

import json

from msgspec.structs import replace

from orchestrator.endpoint.reply import ErrorKind, Exchange, Reply
from orchestrator.endpoint.request import Request
from orchestrator.files import quoted
from orchestrator.measure.clients.examine import examine, prefix_not_seen
from orchestrator.measure.clients.profile import Profile, load_profiles
from orchestrator.measure.clients.result import ClientVerdict, Examination, Problem, ProblemKind, unobserved
from orchestrator.measure.gate import agent, cache
from orchestrator.measure.gate.advice import advise
from orchestrator.measure.gate.evidence import Asker, Evidence, Finding, Trouble
from orchestrator.measure.gate.result import Status
from orchestrator.measure.suites.suite import fresh_line
from orchestrator.units import format_seconds

_CODE = "5820417"
_TOOL_RESULT = f"The code is {_CODE}."
_NEXT_QUESTION = "Thank you. What is 2 + 2?"
_REPLY_OPENER_TOKENS = 32  # the next prompt may write these differently
_STATUSES: tuple[Status, ...] = ("fail", "unknown", "warn")  # the worst first


def clients(asker: Asker) -> Finding:
    """Check that each named client gets through a tool call, in time and with its cache."""
    evidence = asker.evidence
    if not evidence.settings.clients:
        return Finding("skipped", "no client was named", "Name one with --client or gate.clients.")

    for profile in load_profiles(evidence.settings.clients):
        asker.working(f"as {profile.title}")
        evidence.clients.append(_try_client(asker, profile))
        if any(exchange.reply.server_is_gone for exchange in evidence.exchanges):
            break

    detail = "\n".join(map(_describe, evidence.clients))
    problems = [problem for examination in evidence.clients for problem in examination.problems]
    if not problems:
        return Finding("pass", detail)
    status = min(map(_status_of, problems), key=_STATUSES.index)
    return Finding(status, detail, "\n".join(dict.fromkeys(problem.fix for problem in problems)))


def _status_of(problem: Problem) -> Status:
    """Return what a problem makes of the check. What the model chose to say is no fault of the server's."""
    if problem.verdict is ClientVerdict.BROKEN:
        return "fail"
    if problem.kind is ProblemKind.UNOBSERVED:
        return "unknown"
    return "warn"


def _describe(examination: Examination) -> str:
    if not examination.problems:
        return f"{examination.name} works: it called a tool and used the result, with its opening cached"
    details = " ".join(problem.detail for problem in examination.problems)
    return f"{examination.name} is {examination.verdict}: {details}"


def _try_client(asker: Asker, profile: Profile) -> Examination:
    examination = examine(asker.client, profile, asker.evidence.facts)
    problems = [problem for problem in examination.problems if problem != prefix_not_seen(profile)]
    if examination.verdict is not ClientVerdict.BROKEN:
        problems += _hold_two_turns(asker, profile, examination.opening_tokens)
    judged = replace(examination, verdict=ClientVerdict.WORKS, problems=[]).with_problems(*problems)
    return judged.for_entry(asker.evidence.claims.entry)


def _hold_two_turns(asker: Asker, profile: Profile, opening_tokens: int | None) -> list[Problem]:
    """Ask for a call, answer it, and return all that went wrong."""
    evidence = asker.evidence
    tool = profile.reading_tool
    question = f"Use the tool {tool.name} with {json.dumps(tool.arguments)}. Then tell me the code that it shows."
    room_tokens = evidence.facts.context_tokens - (opening_tokens or 0)
    max_tokens = max(min(evidence.settings.max_tokens, room_tokens // 3), 1)  # two replies and the result must fit
    opening = profile.fresh_opening(fresh_line(asker.chance), question)
    opening = opening.limited_to(max_tokens).with_fields(temperature=0)

    first = _send(asker, profile, opening, turn=1)
    problems = [_judge_wait(first, profile, evidence), _judge_reply(first, "the opening", evidence)]
    if any(problem and problem.verdict is ClientVerdict.BROKEN for problem in problems) or first.error:
        return [problem for problem in problems if problem]

    if first.is_cut_off:  # half of a call cannot be passed back
        first = replace(first, tool_calls=[])
    text = _TOOL_RESULT if first.tool_calls else _NEXT_QUESTION
    second = _send(asker, profile, opening.followed_by(first, text), turn=2)
    problems.append(_judge_reply(second, "the second turn", evidence) or _judge_model(first, second))
    if not second.error:
        problems.append(_judge_cache(first, second, evidence))
    return [problem for problem in problems if problem]


def _send(asker: Asker, profile: Profile, request: Request, turn: int) -> Reply:
    """Send a request, and record its reply with the client's name in place of the long request."""
    reply = asker.client.send(request)
    if (reply.completion_tokens or 0) >= request.fields[request.limit_field] and not reply.error:
        reply.finish_reason = "length"  # llama.cpp's Responses API says that such a reply is complete
    asker.keep(Exchange("clients", {"client": profile.name, "turn": turn}, reply))
    return reply


def _judge_wait(first: Reply, profile: Profile, evidence: Evidence) -> Problem | None:
    """Return a problem if the client would have given up before the first token."""
    wait_s = (first.ttft_ms or first.e2e_ms or 0) / 1000
    if wait_s <= profile.timeout_s:
        return None
    detail = (
        f"The opening had no token for {format_seconds(wait_s)}, "
        f"and {profile.title} gives up after {format_seconds(profile.timeout_s)}."
    )
    fix = f"Raise the client's timeout. {_advise(Trouble.SLOW, evidence)}"
    return Problem(ProblemKind.SLOW_READ, detail, fix, ClientVerdict.DEGRADED)


def _judge_reply(reply: Reply, turn: str, evidence: Evidence) -> Problem | None:
    """Return a problem if a request failed, or its reply has a fault that must be the server's."""
    if reply.server_is_gone:
        return unobserved(f"There was no answer to {turn}: {reply.error}.", "Read the server's log.")
    if reply.error_kind is ErrorKind.HTTP and "Failed to parse" not in str(reply.error):
        return Problem(ProblemKind.REFUSED, f"The server refuses {turn}: {reply.error}", "Read the server's log.")
    if fault := agent.server_fault(reply):
        detail = f"The reply to {turn} was not parsed: {fault}."
        return Problem(ProblemKind.UNPARSED_CALL, detail, _advise(Trouble.CALL_NOT_PARSED, evidence))
    return None


def _judge_model(first: Reply, second: Reply) -> Problem | None:
    """Return a problem if the model did not call a tool and then use the result, which leaves the client unproven."""
    fix = "Run the client itself to see whether this model can use its tools."
    if first.tool_calls and _CODE in second.content:
        return None
    if first.is_cut_off or (first.tool_calls and second.is_cut_off):
        detail = "A reply was cut off before the model had used its tool."
        fix = "Raise gate.max_tokens, or the context."
    elif not first.tool_calls:
        detail = f"The model made no call, and said {quoted(first.content)}."
    else:
        detail = f"The call was parsed, but the answer ignores its result: {quoted(second.content)}."
    return Problem(ProblemKind.TOOL_NOT_USED, detail, fix, ClientVerdict.UNKNOWN)


def _judge_cache(first: Reply, second: Reply, evidence: Evidence) -> Problem | None:
    """Return a problem unless the second turn is seen to find the opening in the cache."""
    wanted = evidence.settings.min_cache_ratio
    if second.cached_share is None or not first.prompt_tokens:
        if (cache.share_of_wait_saved(first.ttft_ms, second.ttft_ms) or 0) >= wanted:
            return None
        detail = "The server does not say how much of the second turn was cached."
        return unobserved(detail, "Have the server report cached tokens, or use a newer build of the engine.")

    cached_tokens = second.cached_tokens or 0
    reread_tokens = first.prompt_tokens - cached_tokens
    is_healthy_step = cached_tokens and reread_tokens <= cache.healthy_reread_tokens(evidence) + _REPLY_OPENER_TOKENS
    if cached_tokens >= wanted * first.prompt_tokens or is_healthy_step:
        return None
    detail = f"The second turn read {reread_tokens:,} of the opening's {first.prompt_tokens:,} tokens again."
    trouble = Trouble.LOST_TURNS if cached_tokens else Trouble.NO_REUSE
    return Problem(ProblemKind.LOST_CACHE, detail, _advise(trouble, evidence), ClientVerdict.DEGRADED)


def _advise(trouble: Trouble, evidence: Evidence) -> str:
    passed = {name for name, finding in evidence.findings.items() if finding.status == "pass"}
    return advise(trouble, evidence, passed)
