"""A profile is the shape and size of a coding agent's first requests. Each is one file in `data/clients/`."""

import json
import re
from collections.abc import Iterator, Sequence
from datetime import date
from functools import cache
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from orchestrator.causes import Cause
from orchestrator.endpoint.reply import Message
from orchestrator.endpoint.request import Dialect, Request
from orchestrator.errors import BadInput, did_you_mean
from orchestrator.measure.filler import filler
from orchestrator.settings import DATA_DIR

Tool = dict[str, Any]

_FOLDER = DATA_DIR / "clients"
_TEXT = re.compile(r"<(\d{1,6})>")  # stands for a text of so many characters
_FILLER_PER_CHARACTER = 1.22  # our plain prose takes fewer tokens than as much of a client's text
_SHORT_CHARACTERS = 24
MORE_TEXT = " and then some more words"
_TOOL_RESULT = "the tool's result"
_LINES_OF_A_FILE = "".join(f"\n<{length}>" for length in range(1000, 1008))


class ReadingTool(Struct, frozen=True):
    """This names the tool with which a client reads a file, and gives the arguments of one such call."""

    name: str
    arguments: dict[str, Any]


class Part(Struct, frozen=True):
    """A Part is one text of a conversation. `turn` is the index of the first request that holds it."""

    label: str
    turn: int
    index: int  # among all the texts
    text: str


class Profile(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A Profile describes one version of one client, in the form of the client's own dialect."""

    name: str
    title: str
    version: str
    recorded: date  # when the requests of that version were seen
    dialect: Dialect  # the API that it speaks: chat, messages or responses
    timeout_s: float  # how long the client waits for an event
    headers: dict[str, str] = {}  # of every HTTP request
    reading_tool: ReadingTool
    optional_tools: list[str] = []  # the names of the tools that the client can do without
    fields: dict[str, Any] = {}  # of every turn
    side_requests: list[dict[str, Any]] = []  # whole requests, apart from the conversation
    turns: list[list[Message]]  # what each request adds: the opening, a tool's result, and a further user turn
    tools: list[Tool]  # of every turn
    settings: dict[str, Any] = {}  # what `export` writes; see `SettingsForm` in configs/client_settings.py

    def requests(self) -> list[Request]:
        """Return the request of each turn. Each holds the whole conversation so far."""
        requests = []
        conversation: list[Message] = []
        for turn in self.turns:
            conversation += turn
            requests.append(self._request(self.fields | {self.dialect.turns_field: conversation, "tools": self.tools}))
        return requests

    def fresh_opening(self, mark: str, question: str) -> Request:
        """Return the first request, with a question as the user's last words.

        The mark opens the first text and the first tool's description. A template may begin with either, so a new mark
        keeps a server from finding the prompt in its cache.
        """
        messages = list(self.turns[0])
        last = max(index for index, message in enumerate(messages) if message.get("role") == "user")
        shape = json.dumps(messages[last])
        *_, words = _TEXT.finditer(shape)
        messages[last] = json.loads(shape[: words.start()] + json.dumps(question)[1:-1] + shape[words.end() :])

        def marked(shapes: Any) -> Any:
            return json.loads(_TEXT.sub(lambda text: f"{mark} {text[0]}", json.dumps(shapes), count=1))

        fields, messages = marked([self.fields, messages])
        return replace(self, fields=fields, turns=[messages], tools=marked(self.tools)).requests()[0]

    def requests_aside(self) -> list[Request]:
        """Return the requests that the client makes apart from its conversation."""
        return [self._request(fields) for fields in self.side_requests]

    def shortened(self) -> "Profile":
        """Return this profile with a few words for each text. It has the same shape, and costs little to read."""

        def shorten(text: re.Match[str]) -> str:
            length = int(text[1])
            return f"<{min(length, _SHORT_CHARACTERS + length % _SHORT_CHARACTERS)}>"  # so that the texts still differ

        shapes = {name: getattr(self, name) for name in ("fields", "side_requests", "turns", "tools")}
        return replace(self, **json.loads(_TEXT.sub(shorten, json.dumps(shapes))))

    def with_tools(self, tools: list[Tool]) -> "Profile":
        return replace(self, tools=tools)

    def with_reading_tool_only(self) -> "Profile":
        return self.with_tools([tool for tool in self.tools if tool_name(tool) == self.reading_tool.name])

    def parts(self) -> list[Part]:
        """Return the texts that the model must be shown, in order. Its own earlier reasoning is not among them."""
        parts: list[Part] = []
        for turn, label, shape in self._labelled_shapes():
            for length in _TEXT.findall(json.dumps(shape)):
                parts.append(Part(label, turn, len(parts), _words(int(length))))
        return parts

    def with_longer(self, part: Part, more: str = MORE_TEXT) -> "Profile":
        """Return this profile with more words in one part."""
        shapes = json.dumps([self.fields, self.turns])
        end = list(_TEXT.finditer(shapes))[part.index].end()
        fields, turns = json.loads(shapes[:end] + json.dumps(more)[1:-1] + shapes[end:])
        return replace(self, fields=fields, turns=turns)

    def with_a_long_result(self) -> "Profile":
        """Return this profile with a tool's result of several long lines, as a file that is read has."""
        result = next(part for part in self.parts() if part.label == _TOOL_RESULT)
        return self.with_longer(result, _LINES_OF_A_FILE)

    def _labelled_shapes(self) -> Iterator[tuple[int, str, Any]]:
        """Yield all that can hold a text, with its turn and the words by which a user would know it."""
        yield 0, "the system prompt", self.fields
        labels = []
        for turn, messages in enumerate(self.turns):
            for message in messages:
                label = _kind_of(message)
                labels.append(label)
                if label.endswith("message"):
                    yield turn, f"{label} {labels.count(label)}", message
                else:
                    yield turn, label, message

    def _request(self, shape: dict[str, Any]) -> Request:
        filled = _TEXT.sub(lambda text: _words(int(text[1])), json.dumps(shape))
        return Request(json.loads(filled), self.dialect, self.headers)


def client_names() -> list[str]:
    """Return the names of the clients that have a profile."""
    return sorted(path.stem for path in _FOLDER.glob("*.yaml"))


def load_profile(name: str) -> Profile:
    """Return a client's profile. Raise if there is none of that name."""
    if name not in client_names():
        raise BadInput(Cause.USAGE, f"There is no client named {name}.", did_you_mean(name, client_names()))
    keys = msgspec.yaml.decode((_FOLDER / f"{name}.yaml").read_bytes())
    return msgspec.convert(keys | {"name": name}, Profile)


def load_profiles(names: Sequence[str] = ()) -> list[Profile]:
    """Return the profiles of the named clients, or of all if none is named."""
    return [load_profile(name) for name in dict.fromkeys(names or client_names())]


def tool_name(tool: Tool) -> str:
    """Return a tool's name in any dialect. A built-in tool has only a type."""
    return str(tool.get("function", tool).get("name") or tool["type"])


def _kind_of(message: Message) -> str:
    kinds = {message.get("role"), message.get("type")}
    if isinstance(message.get("content"), list):
        kinds |= {block["type"] for block in message["content"]}
    if kinds & {"tool", "tool_result", "function_call_output"}:
        return _TOOL_RESULT
    if kinds & {"tool_use", "function_call"} or "tool_calls" in message:
        return "the tool call"
    return f"{message.get('role')} message"


@cache
def _words(characters: int) -> str:
    """Return filler that needs no escaping in JSON, and that a template's trimming leaves as it is."""
    return filler("prose", characters, round(characters * _FILLER_PER_CHARACTER)) + "."
