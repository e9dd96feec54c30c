"""Where a client's profile differs from the requests that the real client made."""

import json

from orchestrator.endpoint.request import Dialect
from orchestrator.measure.clients.profile import tool_name

_SIZE_TOLERANCE = 0.25
_OF_EVERY_REQUEST = {"model", "stream", "stream_options"}  # our own client adds these


def drift(profile, bodies):
    """A line for each difference in the first two turns, and in the requests that have no tools."""
    turns = [body for body in bodies if body.get("tools")]
    aside = [body for body in bodies if not body.get("tools")]
    lines = []
    for label, ours, theirs in [
        ("turn", profile.requests()[:2], turns),
        ("side request", profile.requests_aside(), aside),
    ]:
        if len(ours) != len(theirs):
            lines.append(f"{label}s: the profile has {len(ours)}, and the client {len(theirs)}")
        for number, (request, body) in enumerate(zip(ours, theirs, strict=False), 1):
            lines += [f"{label} {number}, {line}" for line in _differences(profile, request.fields, body)]
    return lines


def _differences(profile, ours, theirs):
    # The exported settings may switch an optional tool off.
    absent = set(profile.optional_tools) - {tool_name(tool) for tool in theirs.get("tools", [])}
    if "tools" in ours:
        ours = ours | {"tools": [tool for tool in ours["tools"] if tool_name(tool) not in absent]}

    our_shape, their_shape = _shape(profile, ours), _shape(profile, theirs)
    for aspect in our_shape:
        if our_shape[aspect] != their_shape[aspect]:
            yield f"{aspect}: the profile has {our_shape[aspect]}, and the client {their_shape[aspect]}"
    our_size, their_size = len(json.dumps(ours)), len(json.dumps(theirs))
    if abs(our_size - their_size) > _SIZE_TOLERANCE * their_size:
        yield f"size: the profile has {our_size:,} characters, and the client {their_size:,}"


def _shape(profile, body):
    messages = body[profile.dialect.turns_field]
    return {
        "roles": [message.get("role") or message["type"] for message in messages],
        "block types": [_block_types(profile, message) for message in messages],
        "fields": sorted(body.keys() - _OF_EVERY_REQUEST),
        "tools": sorted(f"{tool.get('type', 'function')} {tool_name(tool)}" for tool in body.get("tools", [])),
    }


def _block_types(profile, message):
    content = message.get("content")
    if isinstance(content, list):
        return sorted({block["type"] for block in content})
    if profile.dialect is Dialect.MESSAGES:  # there a string is short for one block, and a client writes it either way
        return ["text"]
    return type(content).__name__
