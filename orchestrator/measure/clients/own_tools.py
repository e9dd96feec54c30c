"""Read the user's own tool schemas, and give them to a client as it would send them."""

import json
from pathlib import Path
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from orchestrator.causes import Cause
from orchestrator.endpoint.request import Dialect
from orchestrator.errors import BadInput
from orchestrator.files import quoted, read_text_file
from orchestrator.measure.clients.profile import Profile, Tool, tool_name
from orchestrator.units import MIB

_LARGEST_FILE_BYTES = 4 * MIB
_MOST_TOOLS = 1000
_SCHEMA_KEYS = ("parameters", "input_schema", "inputSchema")  # OpenAI's, Anthropic's and MCP's
_HINT = 'Give a JSON list of tools, a request that has "tools", or an MCP server\'s answer to tools/list.'


class OwnTool(Struct, frozen=True):
    """An OwnTool is one of the user's tools, in no dialect."""

    name: str
    description: str
    schema: dict[str, Any]


def read_tools(path: Path) -> list[OwnTool]:
    """Return the tools in a JSON file. They may be in the form of any dialect, or of MCP."""
    text = read_text_file(path, "file of tools", _LARGEST_FILE_BYTES).unix_text
    try:
        content = json.loads(text)
        # This refuses what cannot be sent on: NaN, half of a character, and nesting without end.
        json.dumps(content, allow_nan=False, ensure_ascii=False, indent=0).encode()
        tools = _tools_in(content, path)
    except (ValueError, RecursionError) as error:
        raise BadInput(Cause.USAGE, f"{path} is not JSON that a client could send: {error}.", _HINT) from None
    if not 0 < len(tools) <= _MOST_TOOLS:
        raise BadInput(Cause.USAGE, f"{path} has {len(tools):,} tools, and may have 1 to {_MOST_TOOLS:,}.", _HINT)
    return tools


def with_own_tools(profile: Profile, own_tools: list[OwnTool]) -> Profile:
    """Return a profile that also sends these tools. The client can work without them."""
    taken = {tool_name(tool) for tool in profile.tools}
    added = []
    for tool in own_tools:
        name = tool.name
        while name in taken:  # a client also keeps the names of its tools apart
            name += "_"
        taken.add(name)
        added.append(_in_dialect(replace(tool, name=name), profile))
    optional = [*profile.optional_tools, *map(tool_name, added)]
    return replace(profile, tools=[*profile.tools, *added], optional_tools=optional)


def _tools_in(content: Any, path: Path) -> list[OwnTool]:
    if isinstance(content, list):
        return [tool for item in content for tool in _tools_in(item, path)]
    if isinstance(content, dict):
        for wrapper in ("result", "tools", "function"):
            if wrapper in content:
                return _tools_in(content[wrapper], path)
        if "name" not in content and content.get("type") not in (None, "function", "object"):
            return []  # a built-in tool such as web_search, which has no schema
        schema = next((content[key] for key in _SCHEMA_KEYS if content.get(key) is not None), {"type": "object"})
        name = content.get("name")
        description = content.get("description") or ""
        if name and isinstance(name, str) and isinstance(description, str) and isinstance(schema, dict):
            return [OwnTool(name, description, schema)]
    raise BadInput(Cause.USAGE, f"{path} has something that is no tool: {quoted(json.dumps(content))}.", _HINT)


def _in_dialect(tool: OwnTool, profile: Profile) -> Tool:
    named = {"name": tool.name, "description": tool.description}
    if profile.dialect is Dialect.MESSAGES:
        return named | {"input_schema": tool.schema}
    function = named | {"parameters": tool.schema}
    if profile.dialect is Dialect.CHAT:
        return {"type": "function", "function": function}
    function |= {"type": "function"}
    if any(own.get("type") == "namespace" for own in profile.tools):  # such a client puts each MCP server in one
        return {"type": "namespace", "name": tool.name, "description": "", "tools": [function]}
    return function
