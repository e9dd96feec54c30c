"""Faults in the text of replies, each planted by a proxy in front of the real llama-server, on both builds.

The model is a puppet. Where a capable model would count, the proxy has the server's own grammar make it count.
"""

import json
import re
from functools import partial

import pytest

from orchestrator.app.run import steps
from tests.support.builds import BUILDS, use_build
from tests.support.project import Project, detail, failing, statuses
from tests.support.proxy import Proxy, said_in
from tests.support.puppet import use_puppet
from tests.support.scripted import is_copy, is_count, is_division, prompt_of, right_answer

pytestmark = pytest.mark.xdist_group("a puppet")

SETTINGS = ["--prompt-tokens", "1500", "--max-tokens", "2000", "--advisory", "accuracy,recall,multi_turn"]


@pytest.fixture(scope="module", params=BUILDS)
def served(request, tiny, tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("text"))
    project.env |= {"LOCAL_LLM_CACHE_DIR": str(project.path / "cache"), "LOCAL_LLM_STATE_DIR": str(project.state)}
    project.use(tiny)
    use_build(project, request.param)
    use_puppet(project, reply=("The answer", " is", " 9", ", of course."))
    project.model("tiny", ctx_size=8192)
    project.run("serve", "tiny-nothink")
    project.heard = {}
    yield project
    project.close()


def counting(body):
    if not is_count(body):
        return body
    return body | {"grammar": f"root ::= {json.dumps(right_answer(body)['content'])}"}


@pytest.fixture
def behind(served, monkeypatch):
    monkeypatch.setattr(steps, "run_gate", partial(steps.run_gate, seed=0))
    proxies = []

    def gate(*flags, code=1, ask=counting, **fault):
        proxies.append(Proxy(f"http://127.0.0.1:{served.port}", served.heard, ask, **fault))
        return served.json("gate", "--url", proxies[-1].url, *SETTINGS, *flags, code=code)

    yield gate
    for proxy in proxies:
        proxy.close()


def rewriting(change, applies=lambda body: True):
    """Return a fault that changes each piece of content."""

    def tell(body, event):
        if applies(body) and (piece := said_in(event).get("content")):
            said_in(event)["content"] = change(piece)

    return tell


def ending_with(added, applies=lambda body: True):
    """Return a fault that adds to the end of the content. `added` is given the content so far."""
    pieces = []

    def tell(body, event):
        pieces.append(said_in(event).get("content") or "")
        if event["choices"] and event["choices"][0].get("finish_reason"):
            if applies(body):
                choice = event["choices"][0]
                choice["delta" if body["stream"] else "message"]["content"] = pieces[-1] + added("".join(pieces))
            pieces.clear()

    return tell


def is_streamed(body):
    return body["stream"]


def test_the_sound_control_passes_and_proves_a_long_answer(behind):
    gate = behind(code=0)
    assert {statuses(gate)[name] for name in ("exact_text", "garbled_text", "long_answer")} == {"pass"}
    assert "forced by a grammar" in detail(gate, "exact_text")
    assert 950 <= gate["longest_answer_tokens"] <= 1000


@pytest.mark.parametrize(
    ("tell", "words"),
    [
        (rewriting(lambda piece: piece.replace(" ", ""), is_streamed), "has lost its spaces"),
        (rewriting(lambda piece: piece.replace(", of course.", ""), is_streamed), "ends after character 15"),
        (ending_with(lambda content: content, is_streamed), "comes twice"),
    ],
    ids=["spaces", "cut", "twice"],
)
def test_a_stream_that_differs_from_the_plain_reply(behind, tell, words):
    gate = behind(tell=tell)
    assert set(failing(gate)) - {"exact_text", "dividend_echo"} == {"stream_agreement"}
    assert words in detail(gate, "stream_agreement")
    assert gate["items"] == 0


@pytest.mark.parametrize(
    ("tell", "words"),
    [
        (rewriting(lambda piece: piece.encode("ascii", "ignore").decode()), "has lost all text outside ASCII"),
        (rewriting(lambda piece: piece.replace("\n", " ")), "has lost its line breaks"),
        (rewriting(lambda piece: piece.replace("🚀", "??"), is_streamed), "streamed, has '??"),
        (ending_with(lambda content: " qz vx"), "goes on after character 45, with ' qz vx'"),
    ],
    ids=["not ascii", "line breaks", "emoji", "noise after"],
)
def test_text_that_is_changed_on_its_way(behind, tell, words):
    gate = behind(tell=tell)
    assert failing(gate) == ["exact_text"]
    assert words in detail(gate, "exact_text")


@pytest.mark.parametrize(
    ("tell", "words"),
    [
        (rewriting(lambda piece: piece.replace(" ", "Ġ").replace("\n", "Ċ")), "a raw token"),
        (rewriting(lambda piece: piece.replace("\n", "<0x0A>")), "a raw token"),
        (rewriting(lambda piece: piece.encode().decode("latin-1")), "decoded wrongly"),
        (ending_with(lambda content: "\nUser: thanks"), "runs on into the next turn"),
    ],
    ids=["byte pairs", "byte tokens", "mojibake", "next turn"],
)
def test_garbled_text_fails_both_checks(behind, tell, words):
    gate = behind(tell=tell)
    assert failing(gate) == ["garbled_text", "exact_text"]
    assert words in detail(gate, "garbled_text")


def test_a_raw_token_after_a_document_alone(behind):
    gate = behind(tell=rewriting(lambda piece: piece.replace(" is", "Ġis"), lambda body: "Exxon" in prompt_of(body)))
    assert failing(gate) == ["garbled_text"]


def test_a_server_with_only_schemas_is_forced_by_one(behind):
    def without_grammars(body):
        return counting({key: value for key, value in body.items() if key != "grammar"})

    assert "forced by a schema" in detail(behind(ask=without_grammars, code=0), "exact_text")


def test_a_weak_model_with_no_grammar_is_not_tested(behind):
    def unconstrained(body):
        return {key: value for key, value in body.items() if key not in ("grammar", "response_format")}

    gate = behind(ask=unconstrained, code=0)
    assert statuses(gate)["exact_text"] == statuses(gate)["long_answer"] == "warn"
    assert gate["longest_answer_tokens"] is None


def test_one_junk_token_after_a_long_prompt(behind):
    pieces = []

    def junk(body, event):
        if is_count(body) and said_in(event).get("content"):
            pieces.append(said_in(event)["content"])
            if len(pieces) == 500:
                said_in(event)["content"] += "ardin"

    gate = behind(tell=junk)
    assert failing(gate) == ["long_answer"]
    last_right = re.findall(r"(\d+),", "".join(pieces[:500]))[-1]
    assert re.search(rf"went wrong after {last_right}, at token \d+: '\d*ardin", detail(gate, "long_answer"))


def test_one_slow_document_fails_the_floor_and_is_named_without_one(behind):
    def slow(body, event):
        if "timings" in event and not (is_copy(body) or is_division(body)):
            event["timings"]["predicted_per_second"] = 1 if "Exxon" in prompt_of(body) else 7

    gate = behind("--set", "gate.min_decode_tps=3", tell=slow)
    assert failing(gate) == ["decode_speed"]
    assert [document["decode_tps"] for document in gate["documents"]] == [7, 1]
    assert "XOM is 7.0 times as slow as AAPL" in detail(behind(tell=slow, code=0), "decode_speed")
