"""Learn what a server makes of a request, while it computes as little as it can.

llama.cpp computes nothing. It is sent a request that is padded beyond its context, which it refuses only after it has
applied the template, built the grammar and counted the tokens. The conversation in the slot that takes the request may
still move to the host's prompt cache. Other servers count where they have a path for that, and otherwise read the
prompt and write one token.
"""

import re
from functools import cached_property
from typing import Any

from orchestrator.endpoint.client import Client
from orchestrator.endpoint.facts import ServerFacts, Software, render_prompt, require_access, tokenize
from orchestrator.endpoint.reply import Reply
from orchestrator.endpoint.request import Dialect, Request

_COUNTING_PATHS = {Dialect.MESSAGES: "/v1/messages/count_tokens", Dialect.RESPONSES: "/v1/responses/input_tokens"}
_PADDING_WORD = " q"  # at least one token
_OVERFLOW = re.compile(r"exceeds the available context|maximum context length|exceeds the max_model_len")
_OVERFLOW_TOKENS = re.compile(r"request \((\d+) tokens\) exceeds")


class Prompts:
    """This asks one server about the prompts that it would make of requests."""

    def __init__(self, client: Client, facts: ServerFacts) -> None:
        self._client = client
        self._facts = facts
        self._padding = ""
        if facts.software is Software.LLAMA_CPP and facts.ctx_per_slot:
            self._padding = _PADDING_WORD * facts.ctx_per_slot

    def failure(self, request: Request) -> Reply | None:
        """Return the failed reply if the server does not take the request for any reason but its length."""
        reply = self._send(request)
        if reply.error and not _OVERFLOW.search(reply.error):
            return reply
        return None

    def is_refused_as_too_long(self, request: Request) -> bool:
        """Return True if the server says that the request itself exceeds its context."""
        return not self._padding and bool(_OVERFLOW.search(self._send(request).error or ""))

    def count(self, request: Request) -> int | None:
        """Return how many tokens the request's prompt has, or None if the server does not say."""
        if tokens := self._ask_for_count(request):
            return tokens
        reply = self._send(request)
        if not self._padding:
            return reply.prompt_tokens
        overflow = _OVERFLOW_TOKENS.search(reply.error or "")
        if overflow and self._padding_tokens:
            return int(overflow[1]) - self._padding_tokens
        return None

    def text(self, chat: Request) -> str | None:
        """Return the prompt of a request in Chat Completions, or None if the server does not show it."""
        return render_prompt(self._client, **self._body(chat))

    def count_text(self, prompt: str | None) -> int | None:
        """Return how many tokens a prompt has, or None if there is no prompt or no tokenizer."""
        if prompt is None:
            return None
        return len(tokenize(self._client, prompt, opens_prompt=True) or []) or None

    @cached_property
    def _padding_tokens(self) -> int | None:
        # Some tokenizers add a space to the start of a text, so the padding is counted after a word.
        word = tokenize(self._client, "a")
        two_words = tokenize(self._client, "a" + _PADDING_WORD)
        if not word or not two_words:
            return None
        return (len(two_words) - len(word)) * self._padding.count(_PADDING_WORD)

    def _ask_for_count(self, request: Request) -> int | None:
        if request.dialect is Dialect.CHAT:
            return self.count_text(self.text(request))
        body = {"model": self._client.endpoint.model, **self._body(request)}
        tokens = self._client.ask_json(_COUNTING_PATHS[request.dialect], body).get("input_tokens")
        return tokens if isinstance(tokens, int) else None

    def _body(self, request: Request) -> dict[str, Any]:
        return self._client.endpoint.request_fields | request.fields

    def _send(self, request: Request) -> Reply:
        if self._padding:
            # A slot that is named keeps its cache. One that the server chooses is emptied for the request.
            request = _padded(request, self._padding).with_fields(id_slot=(self._facts.slots or 1) - 1)
        reply = self._client.send(request.limited_to(1))
        require_access(self._client.endpoint, reply.http_status)
        return reply


def _padded(request: Request, padding: str) -> Request:
    """Return a request with padding after the user's last words, which are what a template is surest to keep."""
    field = request.dialect.turns_field
    turns = list(request.fields[field])
    for index, turn in reversed(list(enumerate(turns))):
        if turn.get("role") != "user":
            continue
        content = turn["content"]
        if isinstance(content, str):
            turns[index] = turn | {"content": content + padding}
            break
        if "text" in content[-1]:
            turns[index] = turn | {"content": [*content[:-1], content[-1] | {"text": content[-1]["text"] + padding}]}
            break
    return request.with_fields(**{field: turns})
