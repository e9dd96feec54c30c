import json
import socket
from pathlib import Path

import pytest

from orchestrator.cli.main import run
from orchestrator.measure.grid import Cell
from tests.support.scripted import changing, prompt_of, right_answer

SMALL = ["--lengths", "512", "--streams", "1", "--repeats", "2", "--output-tokens", "8"]
LOCKED = """
format model_id provider_route engine_route hosting prompt_shape length content streams ttft_ms
first_answer_ms tpot_ms e2e_ms output_toks_per_s aggregate_toks_per_s prefill_toks_per_s prompt_tokens
completion_tokens reasoning_tokens prompt_cache_hit_tokens prompt_cache_miss_tokens cache_attribution
speculative accepted_token_ratio requests errors think_tag_leaks drift quality_parity gate measurement
speed_provenance fingerprint configuration
"""


def test_fixture_rows_need_nothing_and_say_what_they_are(project):
    rows = [json.loads(line) for line in project.run("bench", "--dry-run", "--preset", "full").stdout.splitlines()]
    assert len(rows) == 4 * 4 * 5
    assert {(*row, row["measurement"], row["speed_provenance"]) for row in rows} == {
        (*LOCKED.split(), "dry-run-fixture", "fixture-placeholder-not-measured")
    }
    assert not project.state.exists()


def test_a_grid_has_unique_prompts_own_seeds_and_skips_with_arithmetic(project, scripted):
    # A busy machine reads so short a reply in one piece, and can then time it only by the server's own figure.
    server = scripted(answer=changing(timings={"predicted_per_second": 1000}), ctx=2048, slots=2, token_s=0.001)
    axes = ["--lengths", "1K,4K", "--contents", "prose,code,reasoning,json", "--streams", "2,4", "--repeats", "2"]
    found = project.json("bench", *server.flags, *axes, "--output-tokens", "16", "--out", "rows.jsonl")
    assert found["skipped"]["1K-code-x4-out16"] == "4 × 1,040 > 4,096 (the KV pool)"
    assert found["skipped"]["4K-code-x2-out16"] == "4,096 + 16 > 2,048 (the context)"
    rows = [json.loads(line) for line in (project.path / "rows.jsonl").read_text().splitlines()]
    assert [list(row) for row in rows] == [LOCKED.split()] * 4
    for row in rows:
        assert row["measurement"] == "live"
        assert row["quality_parity"] == "unverified"
        assert row["requests"] == 4
        assert row["completion_tokens"] == 16
        assert 950 < row["prompt_tokens"] <= 1024
        assert row["prompt_cache_hit_tokens"] == 0
        assert row["drift"] is not None
    measured = server.bodies[1:17]
    assert len({body["seed"] for body in measured}) == 16
    assert len({prompt_of(body).partition("\n")[0] for body in server.bodies}) == len(server.bodies) == 1 + 16 + 4
    page = Path(found["run_dir"], "scripted/bench.html").read_text()
    assert page.count("<svg") == 4
    assert "<script" not in page
    assert "src=" not in page


def test_the_published_skip():
    assert Cell(32768, "prose", 16, 1024).too_large_for(None, 447_488) == "16 × 33,792 > 447,488 (the KV pool)"


def test_failed_requests_are_counted_left_out_and_retried_on_resume(project, scripted):
    server = scripted(
        answer=lambda body: right_answer(body) | ({"fault": "cut", "content": "x"} if len(server.bodies) == 2 else {})
    )
    (row,) = project.json("bench", *server.flags, *SMALL, code=3)["rows"]
    assert row["errors"] == 1
    assert row["requests"] == 2
    assert row["completion_tokens"] == 8
    asked = len(server.bodies)
    assert (
        project.error("bench", *server.flags, "--repeats", "5", "--resume", code=2)["cause"] == "configuration_changed"
    )
    (row,) = project.json("bench", *server.flags, "--resume")["rows"]
    assert row["errors"] == 0
    assert len(server.bodies) - asked == 2


def test_what_the_server_does_not_count_is_unknown(project, scripted):
    server = scripted(
        cached=lambda shared, total: None, answer=changing(content="a</think>b"), extra={"/tokenize": None}
    )
    found = project.json("bench", *server.flags, *SMALL)
    (row,) = found["rows"]
    assert row["cache_attribution"] == "unknown"
    assert row["accepted_token_ratio"] == "unknown"
    assert row["prompt_cache_hit_tokens"] is None
    assert row["think_tag_leaks"] == 2
    assert found["sized_by_tokenizer"] is False


def test_a_failed_gate_blocks_it_unless_forced_and_then_the_rows_say_so(project, scripted):
    flags = [*scripted(cached=lambda shared, total: 0).flags, "--gate", *SMALL]
    assert project.json("bench", *flags, code=1)["passed"] is False
    assert project.json("bench", *flags, "--force")["rows"][0]["quality_parity"] == "gate-failed"


@pytest.mark.parametrize("verb", ["bench", "probe"])
@pytest.mark.parametrize("flags", [[], ["--spend"], ["--api-key-env", "KEY"], ["--spend", "--api-key-env", "UNSET"]])
def test_a_hosted_url_is_refused_before_any_network_call(monkeypatch, capsys, verb, flags):
    def no_network(*_, **__):
        pytest.fail("it used the network")

    monkeypatch.setattr(socket, "getaddrinfo", no_network)
    monkeypatch.setattr(socket.socket, "connect", no_network)
    monkeypatch.setenv("KEY", "key")
    assert run([verb, "--url", "https://api.hosted.invalid/v1", "--model", "m", "--json", *flags]) == 2
    assert json.loads(capsys.readouterr().out)["error"]["cause"] in ("hosted_refused", "api_key_missing")


def test_a_speed_that_the_servers_own_timing_contradicts_is_not_reported(project, scripted):
    server = scripted(answer=changing(tokens=32, timings={"predicted_per_second": 5.9}))
    found = project.json("bench", *server.flags, *SMALL)
    assert found["rows"][0]["output_toks_per_s"] == 5.9
    assert "the server's own timing says 5.9" in Path(found["run_dir"], "scripted/bench.md").read_text()
