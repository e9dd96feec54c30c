"""What `status` says of a real server at work, and what `--check` relies on."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from orchestrator.engines.llama_cpp import traffic
from orchestrator.host.processes import wait_until
from orchestrator.serving import health
from orchestrator.serving.server import running_servers
from tests.support.builds import ON_BOTH_BUILDS, use_build
from tests.support.conversations import small_hybrid
from tests.support.puppet import write_puppet
from tests.support.watching import Watched, hung

pytestmark = ON_BOTH_BUILDS


@pytest.fixture(autouse=True)
def on_the_build(puppet, build):
    use_build(puppet, build)


@pytest.fixture
def impatient(monkeypatch):
    """A hung server never answers, so a shorter wait changes no outcome."""
    monkeypatch.setattr(health, "PATIENCE_S", 1)
    monkeypatch.setattr(health, "_SECOND_LOOK_S", 0.1)
    monkeypatch.setattr(traffic, "COUNTERS_TIMEOUT_S", 0.3)


def turn(conversation, number):
    return f"{conversation} " + conversation * (1500 + 40 * number)


def test_it_counts_what_the_clients_saw_and_asks_for_nothing(puppet):
    server = Watched(puppet)
    fresh = server.status()["activity"]
    assert (fresh["requests"], fresh["decode_tps"], fresh["cache_ratio"]) == (1, None, None)

    timings = [server.ask(turn("a", number), max_tokens=40).json()["timings"] for number in range(5)]
    assert server.chat_as("nobody").is_error
    status = server.status()
    activity = status["activity"]
    assert (activity["requests"], activity["refused"], activity["in_flight"]) == (7, 1, 0)
    cached, read, writing_ms = (sum(one[key] for one in timings) for key in ("cache_n", "prompt_n", "predicted_ms"))
    assert activity["cache_ratio"] == pytest.approx(cached / (cached + read), abs=0.001)
    assert activity["decode_tps"] == pytest.approx(5 * 39 * 1000 / writing_ms, rel=0.02)
    assert 0 < activity["memory_mib"] < activity["fit_mib"]
    assert status["problems"] == []
    assert "7 requests, 1 refused, idle" in puppet.run("status").stdout
    assert server.logged("| processing task") == 6


def test_a_check_between_turns_leaves_the_conversation_warm(puppet, monkeypatch):
    puppet.model("tiny", cache_ram_mib=0)
    server = Watched(puppet)
    assert "a token" in server.check()["relied_on"]
    server.ask(turn("a", 0))
    assert "its progress" in server.check()["relied_on"]
    monkeypatch.setattr(health, "_RECENT_S", -1)
    assert "not asked" in server.check()["relied_on"]
    puppet.run("serve", "tiny-nothink")
    assert server.cached(turn("a", 1)) >= 1500

    server.ask("Hello")
    assert server.cached(turn("a", 2)) < 10  # so a probe would have done harm


def test_it_is_asked_for_a_token_where_the_host_cache_has_room(puppet, monkeypatch):
    monkeypatch.setattr(health, "_RECENT_S", -1)
    server = Watched(puppet)
    server.ask(turn("a", 0))
    assert "a token" in server.check()["relied_on"]
    assert server.cached(turn("a", 1)) >= 1500


def test_a_server_that_may_sleep_is_not_woken(puppet):
    puppet.model("tiny", extra_args="--sleep-idle-seconds 1")
    server = Watched(puppet)
    assert wait_until(lambda: server.logged("server is entering sleeping state"), 30)
    assert server.check()["activity"]["requests"] == 1
    assert not server.logged("exiting sleeping state")


@pytest.mark.parametrize(("cache_ram_mib", "problems"), [(0, ["reread"]), (256, [])])
def test_conversations_that_evict_each_other(puppet, cache_ram_mib, problems):
    puppet.model("tiny", cache_ram_mib=cache_ram_mib)
    server = Watched(puppet)
    for number in range(3):
        for conversation in "ab":
            server.ask(turn(conversation, number))
    found = server.problems()
    assert list(found) == problems
    assert all("no room" in detail for detail in found.values())
    server.check()


def test_the_other_reasons_for_reading_again(puppet):
    server = Watched(puppet)
    for document in "abcde":
        server.ask(turn(document, 0))
    assert server.problems() == {}
    for number in range(5):
        server.ask(f"It is {number} o'clock. " + turn("f", 10 + number))
    assert "began differently" in server.problems()["reread"]
    for number in range(5):
        server.ask(turn("g", number), cache_prompt=False)
    assert "switched off" in server.problems()["reread"]
    for number in range(5):
        server.ask(turn("g", number))
    assert server.problems() == {}


def test_a_recurrent_model_with_no_checkpoint_to_go_back_to(puppet):
    puppet.model(
        "tiny", file=small_hybrid(puppet.path), cache_type_k=None, cache_type_v=None, extra_args="--ctx-checkpoints 0"
    )
    server = Watched(puppet)
    for last in range(4):
        server.ask([7] * 1100 + [last + 10] * 20)
    assert "no checkpoint" in server.problems()["reread"]


def test_refusals(puppet, build):
    server = Watched(puppet)
    server.ask("a" * 4000)
    assert server.problems() == {}
    server.ask("a" * 5000)
    assert "(5000 tokens)" in server.problems()["context"]
    for _ in range(3):
        server.chat_as("CUDA error: DeviceLost")
    assert list(server.problems()) == ["context", "refused"]
    assert server.ask({"no": "prompt"}).is_error  # which the current build does not log
    assert wait_until(lambda: server.check()["activity"]["refused"] == {"b9222": 5, "current": 4}[build], 10)
    for _ in range(20):
        server.ask("fine")
    assert server.problems() == {}


def test_drafts_that_are_no_longer_accepted(puppet):
    """The drafter always says what the model would, until the request bans the model's own words."""
    drafter = write_puppet(puppet.path / "drafter-F32.gguf")
    puppet.model("tiny", speculative={"method": "draft", "draft": drafter, "tokens": 4})
    server = Watched(puppet)
    for _ in range(4):
        server.ask("Go", max_tokens=100)
    status = server.status()
    assert status["activity"]["draft_acceptance"] > 0.2
    assert status["problems"] == []
    for _ in range(3):
        server.ask("Go", max_tokens=100, logit_bias=[["z", 1000]])
    assert server.problems()["drafts_rejected"].startswith("0% of the last")


def test_speed_is_held_to_the_gate_of_the_same_setup_at_the_same_depth(puppet):
    """The gate's stored speed is changed, since a test cannot rely on how fast a machine is."""
    puppet.shorten_gate()
    server = Watched(puppet)
    puppet.run("gate", "tiny-nothink")
    (record,) = puppet.state.glob("runs/*-gate/*/gate.json")

    def problems_if_the_gate_had(**document):
        gate = json.loads(record.read_text())
        gate["documents"][0] |= document
        record.write_text(json.dumps(gate))
        return server.problems()

    for number in range(3):
        server.ask(turn("a", number), max_tokens=40)
    assert "slow" not in problems_if_the_gate_had(prompt_tokens=2000, decode_tps=0.1)
    assert "at 2,000" in problems_if_the_gate_had(decode_tps=1e9)["slow"]
    assert "slow" not in problems_if_the_gate_had(prompt_tokens=10)

    puppet.run("stop")
    puppet.model("tiny", ubatch_size=256)
    server = Watched(puppet)
    for number in range(3):
        server.ask(turn("a", number), max_tokens=40)
    assert "slow" not in problems_if_the_gate_had(prompt_tokens=2000)


@pytest.mark.usefixtures("impatient")
def test_an_engine_that_hangs_in_an_answer_with_its_health_at_200(puppet):
    puppet.model("tiny", ctx_size=32768)
    server = Watched(puppet)
    record = server.log.with_name("launch.json")
    record.write_text(json.dumps(json.loads(record.read_text()) | {"stall_timeout_s": 3}))  # a load needs longer
    pulse = health.Pulse(*running_servers())

    with ThreadPoolExecutor() as pool:
        pool.submit(server.ask, "Go", max_tokens=30000, stream=True)
        try:
            assert wait_until(server.is_busy_by_its_log, 30)
            with hung(server.pid):
                assert wait_until(lambda: server.status_now()["problems"], 60, interval_s=0.5)
                failed = server.check(code=3)
                pulse.trouble()
                assert pulse.trouble()
            assert [problem["kind"] for problem in failed["problems"]] == ["stalled"]
            assert "1 request in flight, and made no progress" in failed["problems"][0]["detail"]
            assert wait_until(lambda: not server.status_now()["problems"], 60, interval_s=0.5)
        finally:
            os.kill(server.pid, signal.SIGKILL)  # in the middle of an answer it would outlast a gentler stop


@pytest.mark.usefixtures("impatient")
def test_an_idle_engine_that_has_hung(puppet):
    puppet.model("tiny", cache_ram_mib=0)
    server = Watched(puppet)
    server.ask(turn("a", 0))
    server.status()
    with hung(server.pid):
        assert "not answering" in puppet.run("status").stdout
        assert "has not answered" in server.check(code=3)["problem"]


def test_watch_draws_again_until_it_is_interrupted(puppet):
    server = Watched(puppet)
    watching = puppet.start("status", "--watch")
    assert any("1 request," in line for line in watching.stdout)
    server.ask("Go")
    assert any("2 requests," in line for line in watching.stdout)
    watching.send_signal(signal.SIGINT)
    assert watching.wait(60) == 0
    assert "--watch" in puppet.error("status", "--watch", code=2)["message"]


@pytest.mark.usefixtures("impatient")
def test_a_server_that_logs_nothing_is_not_given_up_on_a_guess(puppet):
    puppet.model("tiny", extra_args="--log-disable")
    server = Watched(puppet)
    server.ask(turn("a", 0))
    assert server.status()["activity"]["requests"] is None
    assert "not asked" in server.check()["relied_on"]
    pulse = health.Pulse(*running_servers())
    with hung(server.pid):
        assert "without showing it" in server.check(code=3)["problem"]
        assert [pulse.trouble(), pulse.trouble()] == [None, None]


def test_a_server_that_shows_nothing_at_all_keeps_its_conversation(puppet):
    puppet.model("tiny", cache_ram_mib=0, extra_args="-lv 1 --no-slots")
    server = Watched(puppet)
    server.ask(turn("a", 0))
    assert server.check()["relied_on"].startswith("/health alone")
    assert server.cached(turn("a", 1)) >= 1500


def test_wrong_keys_are_refusals_and_our_own_looks_are_not(puppet):
    puppet.model("tiny", api_key_env="MY_KEY")
    puppet.env["MY_KEY"] = "made-up"
    server = Watched(puppet)
    del puppet.env["MY_KEY"]
    server.status()
    assert [server.ask("Go").status_code for _ in range(3)] == [401] * 3
    assert wait_until(lambda: "Invalid API Key" in server.problems().get("refused", ""), 10)
    assert server.status()["activity"]["refused"] == 3
