"""A chat template wrapped so that it takes the conversations that it would refuse or drop a part of.

A survey has a server render short conversations of many shapes. The shapes that the original loses give the wrapper's
rules, and a second survey shows whether the wrapper has left all the others as they were, byte for byte.

A template that leaves out earlier reasoning at each user turn, as Qwen3.5's does, also leaves it out at a message that
the wrapper has made into one.
"""

import re
from itertools import product
from typing import Any

from msgspec import Struct
from msgspec.structs import asdict

from orchestrator.endpoint.client import Client
from orchestrator.endpoint.facts import render_prompt
from orchestrator.endpoint.reply import Message, Reply, ToolCall
from orchestrator.files import is_sealed, with_seal
from orchestrator.settings import DATA_DIR

KIND = "template"

_LAST_LINE_OF_WRAPPER = "{#- The original template follows. #}\n"
# The seal needs a line of its own. Its comment opens on the line before, so that it adds no line end to a prompt.
_BEFORE_SEAL = "{#\n"
# llama.cpp leaves this out of a prompt only at the very start of a file.
_EMPTY_FIRST_LINE = re.compile(r"\A\n[ \t]*(?=\{[%#])")

# Each shape is a conversation's roles. A `call` is an assistant's turn that calls a tool.
_OPENINGS = ("system user", "system developer user", "system developer system user")
_LATER_INSTRUCTION = "system user system"
_ANSWER = "user assistant user"
_USER_AFTER = {"user": "user user", "tool": "user call tool user", "assistant": "user call user tool"}
_SHAPES = (
    *_OPENINGS,
    _LATER_INSTRUCTION,
    _ANSWER,
    *_USER_AFTER.values(),
    "user",
    "developer user",
    "system system user",
    "system user developer",
    "system user assistant system user",
    "system user call tool system",
    "system user call tool assistant user",
)
_TOOL = {
    "type": "function",
    "function": {
        "name": "look",
        "description": "Look at a file.",
        "parameters": {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]},
    },
}
_CALL = ToolCall("look", '{"path": "notes"}', "call00001")  # Mistral's templates want an id of nine characters


class Conversation(Struct, frozen=True):
    """A Conversation is one shape, in one of the ways in which a client may write it."""

    shape: str
    has_parts: bool = False  # each text is a list of two parts
    has_tools: bool = True
    thinks: bool = True

    def render(self, client: Client) -> str | None:
        """Return the prompt that the server makes of it, or None if the server refuses it or drops any of its text."""
        messages = []
        all_texts = []
        for number, role in enumerate(self.shape.split()):
            texts = [f"Text {number}a.", f"Text {number}b."]
            messages.append(self._message(role, texts))
            if role != "call":
                all_texts += texts
        fields: dict[str, Any] = {"chat_template_kwargs": {"enable_thinking": self.thinks}}
        if self.has_tools:
            fields["tools"] = [_TOOL]
        prompt = render_prompt(client, messages, **fields) or ""
        if not all(text in prompt for text in all_texts):
            return None
        return prompt

    def _message(self, role: str, texts: list[str]) -> Message:
        if role == "call":
            return Reply(reasoning="I will look.", reasoning_field="reasoning_content", tool_calls=[_CALL]).as_message()
        message: Message = {"role": role, "content": " ".join(texts)}
        if self.has_parts:
            message["content"] = [{"type": "text", "text": text} for text in texts]
        if role == "assistant" and self.thinks:
            message["reasoning_content"] = "I know this."
        if role == "tool":
            message["tool_call_id"] = _CALL.id
        return message


Survey = dict[Conversation, str]  # the prompt of each conversation that a template took whole


class Rules(Struct, frozen=True):
    """The Rules say which messages the wrapper rewrites. The defaults rewrite none."""

    opening_limit: int | None = None  # how many system or developer messages may open a conversation
    moves_later: bool = False  # whether those after the opening become user turns
    joins_parts: bool = False  # whether the parts of one become one text
    joins_answers: bool = False  # the same for an answer, whose reasoning llama.cpp may have made its first part
    joins_after: tuple[str, ...] = ()  # the roles that a user turn may not follow

    def describe(self) -> list[str]:
        """Return, in words, what the wrapper does."""
        changes = []
        if self.moves_later or self.opening_limit is not None:
            changes.append("a system or developer message that the template would lose becomes a user turn")
        if self.joins_parts:
            changes.append("the parts of a system or developer message are joined")
        if self.joins_answers:
            changes.append("the parts of an earlier answer are joined, without its reasoning")
        if "user" in self.joins_after:
            changes.append("neighbouring user turns are joined")
        if set(self.joins_after) - {"user"}:
            changes.append("a user's words beside a tool's result are joined to that result")
        return changes


def survey(client: Client) -> Survey:
    """Have the server render every shape in every way, and return the prompts of those that it took whole."""
    prompts = {}
    for shape, has_parts, has_tools, thinks in product(_SHAPES, (False, True), (False, True), (False, True)):
        conversation = Conversation(shape, has_parts, has_tools, thinks)
        if prompt := conversation.render(client):
            prompts[conversation] = prompt
    return prompts


def rules_for(original: Survey) -> Rules:
    """Return the rules that rewrite what this template loses."""

    def loses(shape: str) -> bool:
        return Conversation(shape) not in original

    return Rules(
        opening_limit=next((count for count, shape in enumerate(_OPENINGS) if loses(shape)), None),
        moves_later=loses(_LATER_INSTRUCTION),
        joins_parts=not loses("system user") and Conversation("system user", has_parts=True) not in original,
        joins_answers=loses(_ANSWER),
        joins_after=tuple(role for role, shape in _USER_AFTER.items() if loses(shape)),
    )


def first_changed(original: Survey, wrapped: Survey) -> Conversation | None:
    """Return a conversation that the original took whole and that now renders otherwise, if there is one."""
    return next(
        (conversation for conversation, prompt in original.items() if wrapped.get(conversation) != prompt), None
    )


def wrap(template: str, rules: Rules) -> str:
    """Return the text of a sealed file that holds the wrapper and then the template, as a server has read it."""
    wrapper = (DATA_DIR / "mend.jinja").read_text(encoding="utf-8")
    values = asdict(rules) | {"joins_after": list(rules.joins_after)}  # Jinja reads Python's own literals
    template = _EMPTY_FIRST_LINE.sub("", template)
    return with_seal(wrapper.replace("RULES", repr(values)) + template + _BEFORE_SEAL, KIND, "# {} #}}")


def is_unedited_wrapper(data: bytes) -> bool:
    return is_sealed(data, KIND)


def unwrap(wrapped: str) -> str:
    """Return the template inside a text that `wrap` made."""
    return wrapped.partition(_LAST_LINE_OF_WRAPPER)[2].rpartition(_BEFORE_SEAL)[0]
