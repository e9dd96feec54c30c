"""How a server turns text and conversations into what its model reads."""

import difflib
import re
from os.path import commonprefix
from typing import Any

from msgspec import Struct

from orchestrator.endpoint.client import Client
from orchestrator.endpoint.facts import detokenize, render_prompt, tokenize
from orchestrator.measure.fidelity.script import tokens_of, whole_text
from orchestrator.textfile import quoted

_LOOSE_TOKENS = 3  # engines differ on whether a text opens with a space
_DIFF_LINES = 12
_MONTH = r"(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)[a-z]*"
_DAY = rf"\d{{4}}-\d\d-\d\d|\d\d? {_MONTH} \d{{4}}|{_MONTH} \d\d?, \d{{4}}"
_DATE = re.compile(rf"(?:\b[A-Z][a-z]+day, )?(?:{_DAY})(?: \d\d:\d\d(?::\d\d)?)?")

_ASKED = {"role": "user", "content": "When does the first ferry leave?"}
_TOOL = {"name": "timetable", "description": "List the crossings.", "parameters": {"type": "object", "properties": {}}}
_CALL = {"id": "call00001", "type": "function", "function": {"name": "timetable", "arguments": "{}"}}
# Each says whether to think, so that twins render it alike.
_QUIET = {"chat_template_kwargs": {"enable_thinking": False}}
_CONVERSATIONS: dict[str, dict[str, Any]] = {
    "one question": {"messages": [_ASKED], **_QUIET},
    "one question with thinking": {"messages": [_ASKED], "chat_template_kwargs": {"enable_thinking": True}},
    "a system message and two turns": {
        "messages": [
            {"role": "system", "content": "You sell ferry tickets."},
            _ASKED,
            {"role": "assistant", "content": "At seven."},
            {"role": "user", "content": "And the last?"},
        ],
        **_QUIET,
    },
    "a tool call": {
        "messages": [
            _ASKED,
            {"role": "assistant", "content": "", "tool_calls": [_CALL]},
            {"role": "tool", "tool_call_id": _CALL["id"], "content": "07:00"},
        ],
        "tools": [{"type": "function", "function": _TOOL}],
        **_QUIET,
    },
}


class Tokenisation(Struct, frozen=True):
    text: str
    tokens: list[int]

    @classmethod
    def by(cls, client: Client) -> "Tokenisation":
        return cls(whole_text(), tokens_of(client, whole_text()))

    def difference(self, client: Client) -> str | None:
        """Where this server's tokens for the text are other ones, or None."""
        ours, theirs = self.tokens, tokens_of(client, self.text)
        tail = ours[_LOOSE_TOKENS:]
        if theirs[-len(tail) :] == tail and abs(len(theirs) - len(ours)) < _LOOSE_TOKENS:
            return None
        same = len(commonprefix([ours, theirs]))  # noqa: RUF071 - tokens, not paths
        where = quoted(detokenize(client, theirs[same : same + 6]) or "")
        return f"the same text is {len(theirs):,} tokens for {len(ours):,}, and they differ first at {where}"


def rendered_conversations(client: Client) -> dict[str, str]:
    """As the model reads them, with any BOS and without today's date. One that the server refuses is left out."""
    found = {}
    for name, request in _CONVERSATIONS.items():
        rendered = render_prompt(client, **request)
        tokens = rendered and tokenize(client, rendered, opens_prompt=True)
        if text := tokens and detokenize(client, tokens):
            found[name] = _DATE.sub("[date]", text)
    return found


def template_diff(trusted: dict[str, str], tested: dict[str, str]) -> list[str]:
    """A heading and the diff of the first conversation that is rendered otherwise. Empty if none is."""
    changed = [name for name in trusted if name in _CONVERSATIONS and tested.get(name) != trusted[name]]
    if not changed:
        return []
    name = changed[0]
    heading = f"the template renders {len(changed)} of {len(trusted)} conversations otherwise, such as {name}:"
    if name not in tested:
        return [heading, "(it is not rendered at all)"]
    before, after = (_visible_lines(side[name]) for side in (trusted, tested))
    lines = [line for line in difflib.unified_diff(before, after, n=1, lineterm="") if not line.startswith("@@")][2:]
    return [heading, *lines[:_DIFF_LINES], *["…"] * (len(lines) > _DIFF_LINES)]


def _visible_lines(text: str) -> list[str]:
    """A changed space or line end is a common fault, and must show."""
    return [line.replace("\n", "\\n")[:200] for line in re.findall(r".*\n|.+", text)]
