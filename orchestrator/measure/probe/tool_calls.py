"""Do tool calls arrive as calls?"""

import re
from collections import Counter
from pathlib import Path
from typing import Any

from msgspec import Struct

from orchestrator.endpoint.client import Client
from orchestrator.endpoint.reply import Exchange, Reply, ToolCall
from orchestrator.measure.leaks import TOOL_MARKUP
from orchestrator.measure.probe.dimensions import Dimension, measured, no_claim
from orchestrator.measure.schemas import is_valid
from orchestrator.runs.records import write_rows


def _object(**properties: dict[str, Any]) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": list(properties)}


_TEXT = {"type": "string"}
_PARAMETERS = {
    "get_weather": _object(city=_TEXT),
    "book_room": _object(guest=_object(name=_TEXT, email=_TEXT), nights={"type": "integer"}),
}
_TOOLS = [
    {"type": "function", "function": {"name": name, "description": name.replace("_", " "), "parameters": parameters}}
    for name, parameters in _PARAMETERS.items()
]
_MARKUP = re.compile(rf'{TOOL_MARKUP.pattern}|"name":\s*"(?:get_weather|book_room)"')
_CALL_AS_CODE = re.compile(r"(?:get_weather|book_room)\(")


class _ToolCase(Struct, frozen=True):
    prompt: str
    calls: tuple[str, ...]
    stream: bool = False


_CASES = {
    "single": _ToolCase("What is the weather in Oslo? Use the tool.", ("get_weather",)),
    "parallel": _ToolCase("Get the weather in Oslo and in Lima, with both calls at once.", ("get_weather",) * 2),
    "nested": _ToolCase("Book a room for 2 nights for the guest Test Guest, guest@example.com.", ("book_room",)),
    "streamed": _ToolCase("What is the weather in Lima? Use the tool.", ("get_weather",), stream=True),
    "none due": _ToolCase("Without using any tool, say hello.", ()),
}


def _is_well_formed(call: ToolCall) -> bool:
    return call.arguments_were_text and call.name in _PARAMETERS and is_valid(call.arguments, _PARAMETERS[call.name])


def outcome(reply: Reply, expected: tuple[str, ...]) -> str:
    # Reasoning may name a call that it is about to make; markup there counts only if the call never came.
    hidden = not reply.tool_calls and _MARKUP.search(reply.reasoning)
    if hidden or _MARKUP.search(reply.content) or _CALL_AS_CODE.search(reply.content):
        return "leaked"
    if reply.error or not all(map(_is_well_formed, reply.tool_calls)):
        return "malformed"
    made = tuple(call.name for call in reply.tool_calls)
    if made == expected:
        return "parsed"
    return "missed" if len(made) <= len(expected) else "unwanted"


def tool_calls(client: Client, max_tokens: int, replies_path: Path | None) -> Dimension:
    fields = {"tools": _TOOLS, "parallel_tool_calls": True, "temperature": 0, "max_tokens": max_tokens}
    requests = {
        name: fields | {"messages": client.endpoint.messages(case.prompt), "stream": case.stream}
        for name, case in _CASES.items()
    }
    replies = {name: client.complete(request) for name, request in requests.items()}
    if replies_path:
        write_rows(replies_path, [Exchange(f"tool_calls, {name}", requests[name], replies[name]) for name in _CASES])
    if all(reply.error for reply in replies.values()):
        return no_claim("tool_calls", f"the server refuses tools: {replies['single'].error}")
    outcomes = {name: outcome(reply, _CASES[name].calls) for name, reply in replies.items()}
    counts = dict.fromkeys(("parsed", "malformed", "leaked"), 0) | Counter(outcomes.values())
    wrong = ", ".join(f"{name}: {kind}" for name, kind in outcomes.items() if kind != "parsed")
    detail = ", ".join(f"{count} {kind}" for kind, count in counts.items())
    if wrong:
        detail += f" ({wrong})"
    return measured("tool_calls", detail, len(outcomes), bool(wrong), cases=outcomes, **counts)
