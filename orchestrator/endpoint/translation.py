"""Rewrite a request in Chat Completions, as servers do before they apply a template.

Servers show a prompt's text only for that dialect. Each has its own rules, so check a translation against the
server's count of the original before you trust it.
"""

import json
from typing import Any

from orchestrator.endpoint.reply import Message, Reply, ToolCall
from orchestrator.endpoint.request import Dialect, Request

_INSTRUCTING_ROLES = ("system", "developer")


def as_chat(request: Request) -> Request:
    """Return a request's conversation and function tools in Chat Completions."""
    if request.dialect is Dialect.CHAT:
        return request
    if request.dialect is Dialect.MESSAGES:
        messages = _from_messages(request.fields)
    else:
        messages = _from_responses(request.fields)

    tools = []
    for tool in request.fields.get("tools", []):
        if schema := tool.get("input_schema") or tool.get("parameters"):
            function = {"name": tool["name"], "description": tool.get("description", ""), "parameters": schema}
            tools.append({"type": "function", "function": function})
    return Request({"messages": messages, "tools": tools})


def with_instructions_first(chat: Request) -> Request:
    """Return a request with all its system and developer messages joined at the front, as vLLM may join them."""
    messages = chat.fields["messages"]
    instructions = [_text_of(message["content"]) for message in messages if message["role"] in _INSTRUCTING_ROLES]
    others = [message for message in messages if message["role"] not in _INSTRUCTING_ROLES]
    return chat.with_fields(messages=[{"role": "system", "content": "\n\n".join(instructions)}, *others])


def _from_messages(fields: dict[str, Any]) -> list[Message]:
    messages = []
    if "system" in fields:
        messages.append({"role": "system", "content": _text_of(fields["system"])})
    for message in fields["messages"]:
        content = message["content"]
        if message["role"] == "assistant":
            reply = Reply(content=_text_of(content))
            for block in _blocks_of(content, "thinking"):
                reply.reasoning += block["thinking"]
            for block in _blocks_of(content, "tool_use"):
                arguments = json.dumps(block["input"], separators=(",", ":"))
                reply.tool_calls.append(ToolCall(block["name"], arguments, block["id"]))
            messages.append(_assistant_message(reply))
            continue
        for block in _blocks_of(content, "tool_result"):
            messages.append(_tool_message(block["tool_use_id"], block["content"]))
        if text := _text_of(content):
            messages.append({"role": message["role"], "content": text})
    return messages


def _from_responses(fields: dict[str, Any]) -> list[Message]:
    messages = []
    if "instructions" in fields:
        messages.append({"role": "system", "content": fields["instructions"]})
    reply = Reply()  # the assistant's items in a row make one message
    for item in fields["input"]:
        if item.get("type") == "reasoning":
            reply.reasoning += _text_of(item["content"])
        elif item.get("type") == "function_call":
            reply.tool_calls.append(ToolCall(item["name"], item["arguments"], item["call_id"]))
        elif item.get("role") == "assistant":
            reply.content += _text_of(item["content"])
        else:
            if reply != Reply():
                messages.append(_assistant_message(reply))
                reply = Reply()
            if item.get("type") == "function_call_output":
                messages.append(_tool_message(item["call_id"], item["output"]))
            else:
                messages.append({"role": item["role"], "content": _text_of(item["content"])})
    return messages


def _assistant_message(reply: Reply) -> Message:
    message = reply.as_message()
    if reply.reasoning:
        message |= {"reasoning_content": reply.reasoning, "reasoning": reply.reasoning}  # llama.cpp's name, and vLLM's
    return message


def _tool_message(call_id: str, content: str | list[Message]) -> Message:
    return {"role": "tool", "tool_call_id": call_id, "content": _text_of(content)}


def _blocks_of(content: str | list[Message], kind: str) -> list[Message]:
    if isinstance(content, str):
        return []
    return [block for block in content if block["type"] == kind]


def _text_of(content: str | list[Message]) -> str:
    if isinstance(content, str):
        return content
    return "\n".join(block["text"] for block in content if "text" in block)
