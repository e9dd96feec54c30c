"""The client's retries, and what it makes of text that is not well formed."""

import time

import pytest

from orchestrator.endpoint.client import Client
from tests.support.scripted import changing, right_answer


def busy(wait_s, status=429):
    return {"fault": status, "headers": {"Retry-After": wait_s}}


@pytest.mark.parametrize("retries", [0, 3])
def test_a_server_that_stays_busy_is_asked_once_more_for_each_retry(scripted, retries):
    server = scripted(answer=changing(**busy(0)))
    with Client(server.endpoint, retries=retries) as client:
        assert client.chat("Hello").http_status == 429
    assert len(server.bodies) == 1 + retries


def test_the_wait_is_the_one_that_the_server_asks_for(scripted, monkeypatch):
    refusals = [busy(7), busy(11, status=503)]
    server = scripted(answer=lambda body: refusals.pop(0) if refusals else right_answer(body))
    sleeps = []
    monkeypatch.setattr(time, "sleep", sleeps.append)
    with Client(server.endpoint) as client:
        assert client.chat("What is 81 / 9?").content == "9"
    assert sleeps[:2] == [7, 11]


@pytest.mark.parametrize(
    "refusal", [busy(6), busy(10**400), {"fault": 503}, busy(0, status=500)], ids=["long", "huge", "no wait", "broken"]
)
def test_other_refusals_are_not_tried_again(scripted, refusal):
    server = scripted(answer=changing(**refusal))
    with Client(server.endpoint, timeout_s=5) as client:
        assert client.chat("Hello").http_status == refusal["fault"]
    assert len(server.bodies) == 1


def test_a_refused_field_uses_up_no_retry(scripted):
    refusals = [{"fault": 400, "error": "seed is not supported"}, busy(0)]
    server = scripted(answer=lambda body: refusals.pop(0) if refusals else right_answer(body))
    with Client(server.endpoint, retries=1) as client:
        assert client.chat("What is 81 / 9?", seed=1).content == "9"
    assert ["seed" in body for body in server.bodies] == [True, False, False]


def test_a_request_for_facts_is_tried_again_too(scripted):
    server = scripted(answer=changing(**busy(0)))
    with Client(server.endpoint, retries=2) as client:
        assert client.ask("/v1/chat/completions", {"messages": [{"role": "user", "content": "Hi"}]}).status_code == 429
    assert len(server.bodies) == 3


def test_half_a_character_is_replaced_wherever_it_is_and_a_whole_one_is_kept(scripted):
    server = scripted(extra={"/props": {"a\ud800": [{"b": "\udc00c"}], "face": "\U0001f600", "text": "\\ud800"}})
    with Client(server.endpoint) as client:
        assert client.ask_json("/props") == {"a?": [{"b": "?c"}], "face": "\U0001f600", "text": "\\ud800"}


def test_a_header_that_is_not_ascii_does_no_harm(scripted):
    server = scripted(answer=changing(fault=503, error="closed", headers={"Retry-After": "bient\xf4t"}))
    with Client(server.endpoint) as client:
        assert client.chat("Hello").error == "HTTP 503: closed"
