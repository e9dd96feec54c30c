import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.endpoint import stream
from orchestrator.endpoint.client import Client
from orchestrator.endpoint.reply import Endpoint
from orchestrator.endpoint.stream import ReplyReader
from tests.support.project import reference
from tests.support.scripted import changing


def event(delta=None, finish=None, **rest):
    fields = {"choices": [{"delta": delta or {}, "finish_reason": finish}], **rest}
    return f"data: {json.dumps(fields, ensure_ascii=False)}\r\n\r\n"


def read(*timed):
    reader = ReplyReader()
    for at_ms, data in timed:
        reader.feed(data if isinstance(data, bytes) else data.encode(), at_ms)
    return reader.finish(timed[-1][0] if timed else 0)


@given(
    st.lists(st.tuples(st.sampled_from(["content", "reasoning", "reasoning_content"]), st.text())), st.integers(1, 90)
)
def test_text_survives_any_split_of_the_bytes(parts, size):
    data = ("".join(event({field: text}) for field, text in parts) + event(finish="stop") + "data: [DONE]").encode()
    reply = read(*((0, data[at : at + size]) for at in range(0, len(data), size)))
    assert reply.error is None
    assert reply.content == "".join(text for field, text in parts if field == "content")
    assert reply.reasoning == "".join(text for field, text in parts if field != "content")


@given(st.lists(st.binary() | st.sampled_from([b"data: ", b"\n", b"{}", b'{"choices":[{"delta":7}]}', b"error: "])))
def test_noise_is_an_error_never_an_answer_or_a_crash(pieces):
    assert read(*enumerate(pieces)).error


@pytest.mark.parametrize(("first", "later"), [(1, 1), (4, 4), (1, 4)], ids=["plain", "batched", "speculative"])
def test_time_per_token_holds_however_tokens_are_chunked(first, later):
    chunks = [(500 + 10 * later * n, event({"content": "word" * (later if n else first)})) for n in range(17)]
    usage = {"completion_tokens": first + 16 * later}
    ending = (chunks[-1][0], event(finish="length")), (9000, event(usage=usage))
    reply = read((1, event({"role": "assistant", "content": ""})), *chunks, *ending)
    assert reply.ttft_ms == 500
    assert reply.tpot_ms == 10


def test_tokens_that_follow_the_visible_message_are_timed_too():
    visible = [(500 + 170 * n, event({"content": "word"})) for n in range(113)]
    reply = read(*visible, (500 + 170 * 255, event(finish="length", usage={"completion_tokens": 256})))
    assert reply.decode_tps == pytest.approx(5.9, rel=0.01)


@pytest.mark.parametrize(
    ("gap_ms", "servers_tps", "reported_tps"),
    [(75, 5.9, 5.9), (0, 5.9, 5.9), (100, 9.8, 10), (100, 50, 10), (100, -1, 10), (0, None, None)],
    ids=["a hidden start", "a buffering proxy", "agreement", "a slow link", "nonsense", "nothing to go by"],
)
def test_no_speed_is_faster_than_the_servers_own_timing(gap_ms, servers_tps, reported_tps):
    chunks = [(500 + gap_ms * n, event({"content": "word"})) for n in range(16)]
    counts = {"usage": {"prompt_tokens": 1000, "completion_tokens": 16}}
    counts["timings"] = {"predicted_per_second": servers_tps, "prompt_per_second": 300}
    reply = read(*chunks, (chunks[-1][0], event(finish="length", **counts)))
    assert reply.decode_tps == pytest.approx(reported_tps)
    assert reply.prefill_tps == 300


def test_the_first_token_may_be_reasoning_and_the_last_may_be_unseen():
    usage = {"completion_tokens": 3}
    reply = read(
        (5, event({"reasoning": "hm"})), (15, event({"content": "9"})), (25, event(finish="stop", usage=usage))
    )
    assert reply.ttft_ms == 5
    assert reply.first_answer_ms == 15
    assert reply.tpot_ms == 10


@pytest.mark.parametrize(
    ("fields", "cached"),
    [
        ({"timings": {"cache_n": 7}}, 7),
        ({"usage": {"prompt_tokens_details": {"cached_tokens": 0}}}, 0),
        ({"usage": {"prompt_cache_hit_tokens": 5}}, 5),
        ({"usage": {"prompt_tokens_details": None}}, None),
    ],
)
def test_every_spelling_of_the_cache_counter(fields, cached):
    assert read((0, event(finish="stop", **fields))).cached_tokens == cached


def test_a_recorded_vllm_stream():
    reply = read((0, reference("logs/vllm-stream-reasoning.sse").read_bytes()))
    assert reply.error is None
    assert reply.reasoning_field == "reasoning"
    assert reply.reasoning_tokens == 2
    assert reply.content[-1] == "I"


def test_a_reply_over_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr(stream, "MAX_EVENT_BYTES", 100)
    assert read((0, "data: " + "x" * 200)).error_kind == "too_large"


@pytest.mark.parametrize(
    ("fault", "kind"), [("cut", "cut"), ("error_line", "stream"), (503, "http"), ("hang", "timeout")]
)
def test_a_broken_request_is_an_error_that_hides_the_key(scripted, monkeypatch, fault, kind):
    monkeypatch.setenv("KEY", "very-secret")
    with Client(
        Endpoint(scripted(answer=changing(fault=fault)).endpoint.base_url, "m", "KEY"), timeout_s=0.5
    ) as client:
        reply = client.chat("What is 81 / 9?")
    assert reply.error_kind == kind
    assert "very-secret" not in reply.error


@pytest.mark.parametrize("speed", [1e-320, 1e308])
def test_a_speed_that_cannot_be_true_is_unknown(speed):
    timings = {"prompt_per_second": speed, "predicted_per_second": speed}
    ending = event(finish="stop", usage={"prompt_tokens": 100, "completion_tokens": 2}, timings=timings)
    reply = read((100, event({"content": "a"})), (110, event({"content": "b"})), (110, ending))
    assert reply.server_prefill_tps is None
    assert reply.server_decode_tps is None
    assert reply.prefill_tps == 1000
    assert reply.decode_tps == 100


def test_progress_with_a_time_that_cannot_be_true_is_an_error():
    reply = read((0, event(finish="stop", prompt_progress={"total": 9, "processed": 1, "time_ms": 1e308})))
    assert reply.error_kind == "stream"
    assert "time_ms" in reply.error
