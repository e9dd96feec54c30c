"""One question with one tool, in each dialect, and the two turns that every server should get through."""

from orchestrator.endpoint.request import Dialect, Request

_QUESTION = "What is the temperature in Oslo right now? Use the tool."
_TOOL = {"name": "get_weather", "description": "Get the current temperature in a city."}
_SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
_TOOLS = {
    Dialect.CHAT: {"type": "function", "function": _TOOL | {"parameters": _SCHEMA}},
    Dialect.MESSAGES: _TOOL | {"input_schema": _SCHEMA},
    Dialect.RESPONSES: _TOOL | {"type": "function", "parameters": _SCHEMA},
}


def weather_request(dialect):
    fields = {dialect.turns_field: [{"role": "user", "content": _QUESTION}], "tools": [_TOOLS[dialect]]}
    return Request(fields | {"temperature": 0}, dialect).limited_to(64)


def assert_calls_and_goes_on(client, dialect):
    request = weather_request(dialect)
    called = client.send(request)
    assert (called.error, called.finish_reason) == (None, "tool_calls"), (dialect, called)
    (call,) = called.tool_calls
    assert call.id
    assert call.name == "get_weather"
    assert "Oslo" in call.arguments

    answered = client.send(request.followed_by(called, '{"celsius": 17.5}').limited_to(8))
    assert answered.error is None, (dialect, answered)
    assert answered.completion_tokens
    assert called.prompt_tokens < answered.prompt_tokens
    assert called.prompt_tokens / 2 < answered.cached_tokens < answered.prompt_tokens, (dialect, answered)
    return called
