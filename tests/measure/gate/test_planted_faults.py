"""Faults that users have reported, each planted by a proxy in front of one real llama-server.

Every gate has the same seed, so the server computes each reply once, and then only those that a fault changes.
"""

import json
import re
from functools import partial
from pathlib import Path

import pytest

from orchestrator.app.run import steps
from tests.support.filings import annual_report
from tests.support.project import ROOT, Project, detail, failing, statuses
from tests.support.proxy import Proxy, said_in
from tests.support.scripted import prompt_of

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("one server")]

SETTINGS = ["--corpus", "imported", "--max-tokens", "64", "--json-schema", "--set", "gate.min_cache_ratio=0.5"]
SETTINGS += ["--advisory", "accuracy,dividend_echo", "--require", "recall", "--reasoning", "off"]
SETTINGS += ["--set", "gate.max_lost_codes=1"]
LONG = 2500  # characters: more than the first filing has, and fewer than the second


@pytest.fixture(scope="module")
def served(tiny, tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("planted"))
    project.env |= {"LOCAL_LLM_CACHE_DIR": str(project.path / "cache"), "LOCAL_LLM_STATE_DIR": str(project.state)}
    project.use(tiny)
    project.model("tiny", n_parallel=2, ctx_size=8192, chat_template_file=ROOT / "tests/support/chatml-tools.jinja")
    for ticker, paragraphs in (("ONE", 4), ("TWO", 30)):
        (project.path / f"{ticker}.htm").write_bytes(annual_report(ticker, filler_paragraphs=paragraphs))
        project.run("filings", "import", f"{ticker}.htm")
    project.run("serve", "tiny-nothink")
    yield project
    project.close()


@pytest.fixture(scope="module")
def heard():
    return {}


@pytest.fixture
def behind(served, heard, short_isolation, monkeypatch):
    monkeypatch.setattr(steps, "run_gate", partial(steps.run_gate, seed=0))
    proxies = []

    def gate(*flags, code=1, **fault):
        proxies.append(Proxy(f"http://127.0.0.1:{served.port}", heard, **fault))
        return served.json("gate", "--url", proxies[-1].url, *SETTINGS, *flags, code=code)

    yield gate
    for proxy in proxies:
        proxy.close()


def test_the_sound_control_passes(behind):
    gate = behind(code=0, slots=2)
    assert {statuses(gate)[name] for name in ("recall", "prompt_length", "isolation", "tool_calls")} == {"pass"}
    kept = map(json.loads, Path(gate["run_dir"], "tiny-nothink/gate-replies.jsonl").read_text().splitlines())
    streamed, plain, final = (line["reply"] for line in kept if line["check"] == "tool_calls")
    assert [reply["finish_reason"] for reply in (streamed, plain)] == ["tool_calls"] * 2
    assert streamed["raw"].startswith("data: ")
    assert "degrees" in final["content"]


def test_noise_past_a_depth_loses_that_document(behind):
    def noise(body, event):
        if len(prompt_of(body)) > LONG and said_in(event).get("content"):
            said_in(event)["content"] = re.sub(r"\d", lambda digit: str(9 - int(digit[0])), said_in(event)["content"])

    gate = behind(tell=noise)
    _, second = gate["documents"]
    assert failing(gate) == ["recall"]
    assert re.search(r"TWO \(.*\) lost the start, middle and end", detail(gate, "recall"))
    assert (gate["longest_prompt_tokens"] or 0) < second["prompt_tokens"]


def test_a_prompt_cut_from_the_front(behind):
    def cut(body):
        last = body["messages"][-1]
        document, gap, question = last["content"].rpartition("\n\n")
        return body | {"messages": [*body["messages"][:-1], last | {"content": document[-LONG:] + gap + question}]}

    gate = behind(ask=cut)
    assert failing(gate) == ["prompt_length", "recall"]
    assert "TWO was cut short" in detail(gate, "prompt_length")
    assert gate["documents"][1]["recalled"]["start"] is False
    assert gate["documents"][1]["recalled"]["end"] is True


def test_now_and_then_another_requests_answer(behind):
    overlapping = []

    def crossed(body):
        if not body["messages"][0]["content"].startswith("The access code"):
            return body
        overlapping.append(body)
        return overlapping[-2] if len(overlapping) % 6 == 0 else body

    gate = behind(ask=crossed, slots=2)
    assert failing(gate) == ["isolation"]
    assert "another request's code" in detail(gate, "isolation")
    assert gate["items"] == 0


def test_a_cache_that_an_assistant_turn_empties(behind):
    gate = behind(ask=lambda body: body | {"cache_prompt": all(m["role"] != "assistant" for m in body["messages"])})
    assert failing(gate) == ["multi_turn"]
    assert "turn 2 reused 0 tokens" in detail(gate, "multi_turn")


def test_a_system_message_that_is_dropped(behind):
    gate = behind(ask=lambda body: body | {"messages": [m for m in body["messages"] if m["role"] != "system"]})
    assert failing(gate) == ["multi_turn"]
    assert "system message" in detail(gate, "multi_turn")


@pytest.mark.parametrize(
    ("check", "field", "added"),
    [
        ("think_tags", "content", "<jupyter_text>"),  # special in this vocabulary alone
        ("degenerate_text", "content", " ".join(f"word{letter}" for letter in "abcdefghijklmnopqr") * 100),
        ("reasoning", "reasoning_content", "Nine nines."),
    ],
    ids=["leak", "loop", "thought"],
)
def test_something_added_to_the_answer_to_81_by_9(behind, check, field, added):
    def add(body, event):
        if "81 / 9" in prompt_of(body) and said_in(event).get("role"):
            said_in(event)[field] = added + (said_in(event).get(field) or "")

    gate = behind(tell=add)
    assert failing(gate) == [check]
    assert gate["items"] == 0


def test_arguments_as_an_object(behind):
    def as_object(body, event):
        for call in said_in(event).get("tool_calls", []) if not body["stream"] else []:
            call["function"]["arguments"] = json.loads(call["function"]["arguments"])

    gate = behind(tell=as_object)
    assert failing(gate) == ["tool_calls"]
    assert "the plain call: its arguments are an object" in detail(gate, "tool_calls")


def test_more_cached_tokens_than_were_sent(behind):
    def inflate(body, event):
        if usage := event.get("usage"):
            usage["prompt_tokens_details"] = {"cached_tokens": 5 * usage["prompt_tokens"]}

    assert failing(behind(tell=inflate)) == ["prompt_length"]


def test_a_longer_name_is_another_model(behind):
    assert failing(behind(tell=lambda body, event: event.update(model="tiny-nothink-20b"))) == ["model_identity"]


def test_your_own_cases(behind, served):
    cases = [{"prompt": "What is the capital of France?", "expect": {"contains": city}} for city in ("Paris", "Lima")]
    (served.path / "cases.jsonl").write_text("\n".join(map(json.dumps, cases)))
    gate = behind("--suite", "cases.jsonl")
    assert failing(gate) == ["suite"]
    assert [(failure["id"], "Paris" in failure["came"]) for failure in gate["suite_failures"]] == [
        ("cases.jsonl:2", True)
    ]
