"""Each check, made to fail by a fault that no flag of a real server causes."""

import json
from pathlib import Path
from xml.etree import ElementTree

import pytest

from orchestrator.endpoint.reply import Reply
from orchestrator.measure.gate.cache import prompt_cache
from orchestrator.measure.gate.checks import CHECK_NAMES
from orchestrator.measure.gate.evidence import Claims, Evidence, Reading
from orchestrator.measure.suites.suite import Row, speeds_of_rows
from tests.support.gating import check, gate
from tests.support.project import BASELINE, ROOT, reference, statuses
from tests.support.scripted import (
    changing,
    is_copy,
    is_count,
    is_division,
    is_item,
    is_recall,
    prompt_of,
    right_answer,
    when,
)

THINKING, QUIET = Claims(reasoning="on", reasoning_budget=256), Claims(reasoning="off")
LAUNCHED = {"model_path": "/m.gguf"}


def on_items(**changes):
    """A fault on the 22 items alone."""
    return when(is_item, **changes)


def props(**more):
    return {"extra": {"/props": {"default_generation_settings": {"n_ctx": 8192}, "chat_template": "served"} | more}}


def swapped_switch(body):
    return {"prompt": "quiet" if body.get("chat_template_kwargs") == {"enable_thinking": False} else "thinking"}


def first_code_for_all():
    codes = []

    def answer(body):
        if len(body["messages"]) == 1 and prompt_of(body).startswith("The access code"):
            codes.append(right_answer(body))
            return codes[0]
        return right_answer(body)

    return answer


def fault(name, script=None, *, blockers=None, **options):
    """Return a fault that fails the named check. Only that check may block, unless `blockers` lists them all."""
    return pytest.param(name, script or {}, options, blockers or [name], id=name)


# With no item answered, the cache and the accuracy are unknown.
NO_ITEMS = ["all_answered", "prompt_cache", "accuracy"]
FAULTS = [
    fault("all_answered", {"answer": on_items(fault="cut")}, blockers=NO_ITEMS),
    fault("all_answered", {"answer": on_items(fault="error_line")}, blockers=NO_ITEMS),
    fault(
        "all_answered",
        {"answer": changing(fault="hang")},
        request_timeout_s=1,
        blockers=["all_answered", "stream_agreement", "dividend_echo"],
    ),
    fault("model_identity", {"name": "an-older-model"}),
    fault("model_identity", props(model_path="/other.gguf"), claims=Claims(**LAUNCHED)),
    fault("context", {"ctx": 4096}, claims=Claims(ctx_per_slot=8192)),
    fault("gpu_offload", claims=Claims(gpu_layers=99, uses_gpu=True, layers_offloaded=30, layers_total=44)),
    fault("headroom", claims=Claims(memory_floor_mib=1024), headroom=lambda: 900),
    fault("decode_speed", {"token_s": 0.01}, min_decode_tps=1e6),
    fault("chat_template", props(), claims=Claims(template_file="t.jinja", template_text="asked for")),
    fault("thinking_switch", {"extra": {"/apply-template": swapped_switch}}, claims=QUIET),
    fault("reasoning", claims=THINKING),
    fault("reasoning", {"answer": changing(reasoning="hm")}, claims=QUIET),
    fault("think_tags", {"answer": when(is_division, content="so</think>9")}),
    fault("reasoning_budget", {"answer": on_items(reasoning_content=str(list(range(300))))}, claims=THINKING),
    fault("stream_agreement", {"answer": when(lambda body: is_division(body) and not body["stream"], content="8")}),
    fault("garbled_text", {"answer": on_items(reasoning="theĠsum")}),
    fault("exact_text", {"answer": when(is_copy, content="Q7 Gre, caf")}),
    fault("long_answer", {"answer": when(is_count, content="1, 2, 3, 4, 5x, 6, 7, 8")}),
    fault("cold_rows", {"cached": lambda shared, total: total - 1}),
    fault(
        "prompt_cache",
        {"cached": lambda shared, total: shared // 2},
        claims=Claims(**LAUNCHED),
        advisory=("chat_template",),
    ),
    fault("degenerate_text", {"answer": changing(reasoning="/" * 40)}),
    fault("degenerate_text", {"answer": changing(reasoning="I see. " * 20)}),
    fault("degenerate_text", {"answer": changing(reasoning="caf\ufffd")}),
    fault("dividend_echo", {"answer": when(is_division, content="81")}),
    fault("accuracy", {"answer": on_items(content="12")}),
    fault("empty_answers", {"answer": on_items(content="")}, advisory=("accuracy",)),
    fault(
        "empty_at_budget",
        {"answer": on_items(content="", reasoning="so", tokens=258)},
        claims=THINKING,
        advisory=("accuracy",),
    ),
    # The gate stops at the first item, which is cut off.
    fault(
        "truncation",
        {"answer": on_items(finish_reason="length")},
        blockers=["all_answered", "truncation", "prompt_cache", "accuracy"],
    ),
    fault("recall", {"answer": when(is_recall, content="1")}),
    fault(
        "prompt_length",
        {"answer": on_items(usage={"prompt_tokens": 1500, "prompt_tokens_details": None})},
        advisory=("prompt_cache",),
    ),
    fault("multi_turn", {"answer": when(lambda body: len(body["messages"]) == 5, content="I forget.")}),
    fault("tool_calls", {"answer": when(lambda body: "tools" in body, finish_reason="stop")}),
    fault("isolation", {"answer": first_code_for_all()}),
    fault(
        "clients",
        {"answer": when(lambda body: "tool_choice" in body, finish_reason="tool_calls")},
        clients=("opencode",),
    ),
    fault("fidelity", baseline=str(BASELINE)),
    fault("suite", suites=(Path(__file__).with_name("cases.jsonl"),)),
]


def test_a_right_server_passes_twice_with_really_cold_rows(scripted):
    server = scripted(answer=changing(reasoning="A table:\n|---|---|\n" + "-" * 60))
    for _ in range(2):
        result = gate(server, THINKING)
        assert result.passed
        assert result.items == 22
        assert result.correct == 22
        assert 1900 < result.longest_prompt_tokens <= 2000
    asked = [body for body in server.bodies if is_item(body)]
    assert {(body["temperature"], body["seed"], body["max_tokens"], body["stream"]) for body in asked} == {
        (0, 42, 4096, True)
    }
    assert len({prompt_of(body).partition("\n")[0] for body in asked}) == 4


@pytest.mark.parametrize(("name", "script", "options", "blockers"), FAULTS)
def test_a_fault_fails_its_own_check(scripted, name, script, options, blockers):
    result = gate(scripted(**script), **options)
    assert not result.passed
    assert check(result, name).status == "fail"
    assert result.blockers == blockers


def test_every_check_has_a_fault_and_a_place_in_the_docs():
    names = set(CHECK_NAMES)
    assert {case.id for case in FAULTS} == names
    assert [name for name in names if f"| `{name}` |" not in (ROOT / "docs/gate.md").read_text()] == []


def test_documents_are_as_long_as_the_real_filings_unless_the_context_caps_them(scripted):
    for ctx, expected in ((131072, [48_000, 110_000]), (32768, [28_600, 28_600])):
        server = scripted(ctx=ctx)
        gate(server, prompt_tokens=None)
        items = list(filter(is_item, server.bodies))
        assert [len(prompt_of(items[n])) // 4 for n in (0, -1)] == pytest.approx(expected, rel=0.015)


def test_no_counters_is_unknown_and_does_not_pass(scripted):
    result = gate(scripted(cached=lambda shared, total: None))
    assert result.blockers == ["prompt_cache"]
    assert check(result, "prompt_cache").status == "unknown"
    assert result.warm_cache_ratio is None


def test_a_server_that_rereads_one_ubatch_is_told_from_one_that_reuses_nothing(scripted):
    rereads = scripted(cached=lambda shared, total: shared - 2030, ctx=131072)
    short = check(gate(rereads, prompt_tokens=6000), "prompt_cache")
    assert short.status == "unknown"
    assert "too short to judge" in short.detail
    assert "too short" in check(gate(rereads, Claims(reread_tokens=2048), prompt_tokens=1500), "prompt_cache").detail
    assert gate(rereads, prompt_tokens=int(short.fix.split()[3])).passed


def test_whole_blocks_are_allowed_for(scripted):
    metrics = {"/metrics": b'vllm:cache_config_info{block_size="528"} 1.0\n'}
    server = scripted(cached=lambda shared, total: shared // 528 * 528, extra=metrics)
    result = gate(server, prompt_tokens=1550)
    assert result.passed
    assert result.warm_cache_ratio < 0.8


def test_truncation_has_an_allowance_and_stops_the_gate_past_it(scripted):
    def sometimes(body):
        return right_answer(body) | (
            {"content": "", "finish_reason": "length"} if "was total" in prompt_of(body) else {}
        )

    assert gate(scripted(answer=sometimes), max_truncated=6).passed
    result = gate(scripted(answer=sometimes), max_truncated=1)
    assert result.blockers == ["all_answered", "truncation"]
    assert result.items < 11


def test_the_real_run_passes_the_cache_check():
    rows = []
    for line in map(json.loads, reference("answers/deepseek-v4-flash-tokens.jsonl").read_text().splitlines()):
        reply = Reply(prompt_tokens=line["prompt_tokens"], cached_tokens=line["cached_prompt_tokens"])
        rows.append(
            Row(
                id="", corpus="edgar", mode="full", warm=line["warm"], expected=0, value=0, score="correct", reply=reply
            )
        )
    assert len(rows) == 121
    assert speeds_of_rows(rows).overall_cache_ratio == 0.8795
    assert (
        prompt_cache(Evidence(model="m", readings=[Reading(name="all", text="", sent_tokens=0, rows=rows)])).status
        == "pass"
    )


def test_a_url_is_gated_and_its_text_stays_text(project, scripted):
    hostile = "</think>[red]\x1b[2J<b>&"
    server = scripted(answer=changing(content=hostile), name="scripted-2026\x1b[2J\0")
    shown = project.run("gate", *server.flags, "--reasoning", "off", "--junit", "out.xml", code=1).stdout
    assert "[red]" in shown
    assert "\x1b" not in shown
    failed = [
        case.get("name")
        for case in ElementTree.parse(project.path / "out.xml").iter("testcase")
        if case.find("failure") is not None
    ]
    assert "think_tags" in failed
    assert (
        project.error("gate", "--url", f"http://127.0.0.1:{project.port}/v1", "--model", "m", code=3)["cause"]
        == "unreachable"
    )
    assert "accuracy?" in project.error("gate", *server.flags, "--advisory", "acuracy", code=2)["hint"]


@pytest.mark.parametrize(
    ("score", "failing"),
    [
        (lambda index, text: -(text.split()[-1] in ("well.", "wrench.", "years.", "songs.")), []),
        (lambda index, text: 0.5, ["accuracy"]),
        (lambda index, text: -index, ["repeatable"]),
        (lambda index, text: float("nan"), ["all_answered", "accuracy", "repeatable"]),
    ],
)
def test_a_rerankers_short_gate(project, scripted, score, failing):
    def rerank(body):
        return {
            "results": [{"index": n, "relevance_score": score(n, text)} for n, text in enumerate(body["documents"])]
        }

    found = project.json(
        "gate", *scripted(extra={"/v1/rerank": rerank}).flags, "--kind", "rerank", code=int(bool(failing))
    )
    assert [name for name, status in statuses(found).items() if status == "fail"] == failing
