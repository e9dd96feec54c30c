"""The three dialects give one Reply."""

import json

import pytest

from orchestrator.endpoint.client import Client
from orchestrator.endpoint.reply import Endpoint, ErrorKind
from orchestrator.endpoint.request import Dialect
from orchestrator.endpoint.stream import ReplyReader
from tests.support.builds import ON_BOTH_BUILDS, use_build
from tests.support.dialects import assert_calls_and_goes_on, weather_request
from tests.support.project import ROOT
from tests.support.puppet import REPLY, THOUGHT, use_puppet


def client_of(project, name, build):
    use_build(project, build)
    return Client(Endpoint(project.json("serve", name)["base_url"], name))


@ON_BOTH_BUILDS
def test_a_call_and_its_result_on_the_real_server(real, build):
    use_puppet(
        real, reply=("<tool_call>", '\n{"name": "get_weather", "arguments": {"city": "Oslo"}}\n', "</tool_call>")
    )
    real.model("tiny", chat_template_file=ROOT / "tests/support/chatml-tools.jinja")
    with client_of(real, "tiny-nothink", build) as client:
        replies = [assert_calls_and_goes_on(client, dialect) for dialect in Dialect]
    assert len({(reply.tool_calls[0].arguments, reply.completion_tokens) for reply in replies}) == 1


@ON_BOTH_BUILDS
def test_reasoning_and_text_on_the_real_server(puppet, build):
    with client_of(puppet, "tiny", build) as client:
        for dialect in Dialect:
            request = weather_request(dialect).with_fields(tools=[])
            reply = client.send(request)
            assert (reply.reasoning.strip(), reply.content, reply.finish_reason) == (THOUGHT, REPLY, "stop"), dialect
            assert client.send(request.followed_by(reply, "Again?")).prompt_tokens > reply.prompt_tokens
            assert client.send(request.followed_by(reply, "Again?" * 2000)).http_status == 400


@pytest.mark.parametrize(
    ("dialect", "event", "kind", "words"),
    [
        (Dialect.MESSAGES, {"type": "error", "error": {"message": "overloaded"}}, ErrorKind.STREAM, "overloaded"),
        (Dialect.MESSAGES, {"type": "content_block_delta", "delta": {"text": "Hi"}}, ErrorKind.CUT, "ended before"),
        (Dialect.MESSAGES, {"delta": 7}, ErrorKind.STREAM, "not of the Messages API"),
        (Dialect.RESPONSES, {"type": "error", "message": "no room"}, ErrorKind.STREAM, "no room"),
        (
            Dialect.RESPONSES,
            {"type": "response.failed", "response": {"error": {"message": "x"}}},
            ErrorKind.STREAM,
            "x",
        ),
        (Dialect.RESPONSES, {"type": "response.output_text.delta", "delta": "Hi"}, ErrorKind.CUT, "ended before"),
    ],
)
def test_a_stream_that_fails_or_breaks_off_is_an_error(dialect, event, kind, words):
    reader = ReplyReader(dialect=dialect)
    reader.feed(f"event: any\ndata: {json.dumps(event)}\n\n".encode(), 1)
    reply = reader.finish(2)
    assert reply.error_kind is kind
    assert words in reply.error
