"""An OpenAI-compatible server that is right in every way but the ones that a test asks for.

It is for faults and timings that a real engine cannot be made to produce. A token is four characters.
"""

import json
import os
import re
import time
from functools import cache
from pathlib import Path

from tests.support.http import Loopback


@cache
def true_figures():
    """By question. A server in a process of its own reads them from a file, and so starts in a third of the time."""
    if "TRUE_FIGURES" in os.environ:
        return json.loads(Path(os.environ["TRUE_FIGURES"]).read_text())
    from orchestrator.measure.suites.filings import COMPANIES

    filings = [company.filing() for company in COMPANIES]
    return {one.question(item): f"{item.value:.2f}".removesuffix(".00") for one in filings for item in one.items}


def prompt_of(body):
    return "\n".join(message["content"] or "" for message in body["messages"])


def is_item(body):
    """Whether it asks for one of the figures in a built-in report."""
    return any(question in body["messages"][-1]["content"] for question in true_figures())


def is_recall(body):
    return "annual report" in prompt_of(body) and not is_item(body) and not is_count(body)


def is_count(body):
    return "Count from 1 to" in prompt_of(body)


def is_copy(body):
    return "Copy this text" in prompt_of(body)


def is_division(body):
    return "81 / 9" in prompt_of(body)


def call(arguments='{"city": "Oslo"}', **changes):
    made = {"id": "call-1", "type": "function", "function": {"name": "get_weather", "arguments": arguments}}
    return {"tool_calls": [made | changes], "finish_reason": "tool_calls"}


def right_answer(body):
    last = body["messages"][-1]
    if last["role"] == "tool":
        return {"content": f"The tool says {last['content']}"}
    if "tools" in body:
        return call()
    if is_copy(body):
        return {"content": _forced_text(body) or last["content"].partition("\n\n")[2]}
    answer = _known_answer(last["content"].rpartition("\n")[2], prompt_of(body))
    if answer is None:
        return {"content": "word" * body.get("max_tokens", 8), "finish_reason": "length"}
    return {"content": json.dumps({"answer": answer}) if "response_format" in body else answer}


def _forced_text(body):
    if "grammar" in body:
        return json.loads(body["grammar"].removeprefix("root ::= "))
    if "response_format" in body:
        return json.dumps({"text": body["response_format"]["json_schema"]["schema"]["properties"]["text"]["const"]})
    return None


def _known_answer(question, prompt):
    if asked := re.search(r"Count from 1 to (\d+)", question):
        return ", ".join(map(str, range(1, int(asked[1]) + 1)))
    if asked := re.match(r"What is the (access code for \w+)", question):
        planted = re.search(rf"{asked[1]} is (\d+)", prompt)
        return planted[1] if planted else "I cannot find it."
    if added := re.match(r"What is (\d) \+", question):
        return str(2 * int(added[1]))
    if "81 / 9" in question:
        return "9"
    return next((value for known, value in true_figures().items() if known in question), None)


def changing(**changes):
    """The right answer with some fields changed."""
    return lambda body: right_answer(body) | changes


def when(applies, **changes):
    """The right answer, with some fields changed for the requests that `applies` picks."""
    return lambda body: right_answer(body) | (changes if applies(body) else {})


class ScriptedServer(Loopback):
    """`answer` gives a message's fields. It may add finish_reason, tokens, usage, model, token_s, timings, fault."""

    def __init__(self, answer=right_answer, cached=lambda shared, total: shared, port=0, **options):
        self.answer, self.cached = answer, cached
        self.name, self.ctx, self.slots = (
            options.get("name", "scripted"),
            options.get("ctx", 8192),
            options.get("slots", 4),
        )
        self.first_token_s, self.token_s = options.get("first_token_s", 0), options.get("token_s", 0)
        self.prefill_token_s = options.get("prefill_token_s", 0)
        self.per_chunk, self.extra = options.get("per_chunk", 1), options.get("extra", {})
        self.bodies, self._last_prompt = [], ""
        super().__init__(port)
        self.flags = ["--url", f"{self.url}/v1", "--model", "scripted"]

    @property
    def endpoint(self):
        from orchestrator.endpoint.reply import Endpoint

        return Endpoint(f"{self.url}/v1", "scripted")

    def handle(self, request):
        body = request.body()
        replies = {
            "/health": {},
            "/v1/models": {"data": [{"id": self.name}]},
            "/props": {"default_generation_settings": {"n_ctx": self.ctx}, "total_slots": self.slots},
            "/tokenize": lambda body: {"tokens": [0] * (len(body.get("content", "")) // 4)},
        } | self.extra
        if request.path == "/v1/chat/completions":
            self._chat(request, body)
        elif (found := replies.get(request.path)) is None:
            request.reply({}, 404)
        else:
            request.reply(found(body) if callable(found) else found)

    def _chat(self, request, body):
        self.bodies.append(body)
        answer, prompt = dict(self.answer(body)), prompt_of(body)
        fault, finish = answer.pop("fault", None), answer.pop("finish_reason", "stop")
        if fault == "hang":
            self.closing.wait(60)
            return
        if isinstance(fault, int):
            message = answer.get("error", f"scripted fault for {request.headers.get('Authorization')}")
            request.reply({"error": {"message": message}}, fault, answer.get("headers"))
            return
        tokens, timings, counts = answer.pop("tokens", None), answer.pop("timings", {}), answer.pop("usage", {})
        token_s, model = answer.pop("token_s", self.token_s), answer.pop("model", self.name)
        per_chunk = 100 if is_count(body) else self.per_chunk  # or that one reply would take a third of a gate's time
        size = 4 * per_chunk
        deltas = [
            {field: answer[field][start : start + size]}
            for field in ("reasoning_content", "reasoning", "content")
            for start in range(0, len(answer.get(field, "")), size)
        ] + [{"tool_calls": [made | {"index": index}]} for index, made in enumerate(answer.get("tool_calls", []))]
        shared, self._last_prompt = len(os.path.commonprefix([prompt, self._last_prompt])) // 4, prompt  # noqa: RUF071
        usage = {"prompt_tokens": len(prompt) // 4, "completion_tokens": tokens or len(deltas) * per_chunk}
        if (cached := self.cached(shared, len(prompt) // 4)) is not None:
            usage["prompt_tokens_details"] = {"cached_tokens": max(cached, 0)}
        time.sleep((len(prompt) // 4 - shared) * self.prefill_token_s)
        closing = {"model": model, "usage": usage | counts, "timings": timings}
        if not body.get("stream"):
            request.reply({"choices": [{"message": answer, "finish_reason": finish}], **closing})
            return

        def send(event):
            request.wfile.write(f"data: {json.dumps(event)}\n\n".encode())

        request.begin(200, {"Content-Type": "text/event-stream"})
        send({"choices": [{"delta": {"role": "assistant", "content": ""}}]})
        started = time.perf_counter()
        for index, delta in enumerate(deltas):
            time.sleep(max(started + self.first_token_s + index * token_s * per_chunk - time.perf_counter(), 0))
            send({"choices": [{"delta": delta}]})
        if fault == "error_line":
            request.wfile.write(b'error: {"code":400,"message":"the request exceeds the context"}\n\ndata: [DONE]\n\n')
        elif fault != "cut":
            send({"choices": [{"delta": {}, "finish_reason": finish}]})
            send({"choices": [], **closing})
            request.wfile.write(b"data: [DONE]\n\n")
