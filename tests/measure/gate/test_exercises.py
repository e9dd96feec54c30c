"""Recall, turns, tools and overlapping requests, on a scripted server that is wrong in one way at a time."""

import threading
import time

import pytest

from orchestrator.endpoint.reply import Reply
from orchestrator.measure.gate.evidence import Claims
from orchestrator.measure.gate.text import degeneracy
from orchestrator.measure.suites.filings import COMPANIES
from orchestrator.measure.suites.recall import AccessCode
from tests.support.gating import check, gate
from tests.support.scripted import (
    call,
    changing,
    is_copy,
    is_division,
    is_item,
    is_recall,
    prompt_of,
    right_answer,
    when,
)

WEAK = {"advisory": ("accuracy",)}


def without(part):
    """A server that does not read one part of a long document."""

    def answer(body):
        *earlier, last = body["messages"]
        text = last["content"]
        if is_recall(body):
            document, gap, question = text.rpartition("\n\n")
            third = len(document) // 3
            text = document[: part * third] + document[(part + 1) * third :] + gap + question
        return right_answer(body | {"messages": [*earlier, last | {"content": text}]})

    return answer


@pytest.mark.parametrize(("part", "depth"), [(0, "start"), (1, "middle"), (2, "end")])
def test_the_lost_depth_is_named(scripted, part, depth):
    result = gate(scripted(answer=without(part), ctx=131072), prompt_tokens=20_000)
    assert result.blockers == ["recall"]
    assert check(result, "recall").detail.count(f"lost the {depth}") == 2
    assert result.longest_prompt_tokens is None


@pytest.mark.parametrize(
    ("said", "is_found"),
    [("It is 1,234,567.", True), ("1\u202f234\u202f567", True), ("1 2 3 4 5 6 7", True), ("1234, 567", False)],
)
def test_a_code_is_found_however_its_digits_are_grouped(said, is_found):
    assert AccessCode("Harbor", "1234567").is_in(Reply(content=said)) is is_found


def test_noise_above_64k_fails_recall_and_accuracy_and_proves_only_the_first_document(scripted):
    server = scripted(answer=when(lambda body: len(prompt_of(body)) > 4 * 65536, content="7"), ctx=131072)
    result = gate(server, prompt_tokens=None)
    assert result.correct == 11
    assert result.blockers == ["recall", "accuracy"]
    assert 47_000 < result.longest_prompt_tokens < 49_000
    assert "too weak" not in check(result, "accuracy").detail


@pytest.mark.parametrize(("word", "passes"), [("Exxon", True), ("annual", False)])
def test_an_allowance_covers_one_lost_code_whose_document_is_then_not_proven(scripted, word, passes):
    server = scripted(answer=lambda body: (without(0) if word in prompt_of(body) else right_answer)(body), ctx=131072)
    result = gate(server, prompt_tokens=None, max_lost_codes=1, require=("recall",))
    assert result.passed == passes
    assert (result.longest_prompt_tokens or 0) < 50_000


def test_recall_costs_no_new_prefill(scripted):
    server = scripted()
    gate(server)
    documents = {prompt_of(body).rpartition("\n\n")[0] for body in server.bodies if is_item(body) or is_recall(body)}
    assert len(documents) == 2


@pytest.mark.parametrize(("wrong", "status"), [(5, "pass"), (6, "warn"), (9, "fail")])
def test_one_document_may_be_below_the_floor_by_chance_alone(scripted, wrong, status):
    filing = COMPANIES[1].filing()
    questions = [filing.question(item) for item in filing.items[:wrong]]
    server = scripted(answer=when(lambda body: any(one in prompt_of(body) for one in questions), content="7"))
    assert check(gate(server), "accuracy").status == status


def test_a_weak_model_on_a_sound_server_is_called_that(scripted):
    found = check(gate(scripted(answer=when(is_item, content="$416,161"))), "accuracy")
    assert found.status == "fail"
    assert "the server reads its prompt" in found.detail
    assert "quant" not in found.fix


def test_a_required_check_is_not_waived(scripted):
    server = scripted(answer=when(lambda body: "What is the access code" in prompt_of(body), content="No idea."))
    result = gate(server, advisory=("multi_turn", "recall"))
    assert result.passed
    assert result.waived == ["multi_turn", "recall"]
    assert result.proven == ["an answer of 1,000 tokens", "exact text", "the prompt cache", "tool calls", "accuracy"]
    assert gate(server, require=("recall",), advisory=("multi_turn", "recall")).blockers == ["recall"]


@pytest.mark.parametrize("has_tokenizer", [True, False])
def test_a_prompt_that_is_cut_and_said_to_be(scripted, has_tokenizer):
    usage = {"prompt_tokens": 50_000, "prompt_tokens_details": {"cached_tokens": 0}}
    answer = when(lambda body: len(prompt_of(body)) > 4 * 50_000, usage=usage)
    server = scripted(answer=answer, ctx=131072, extra={} if has_tokenizer else {"/tokenize": None})
    result = gate(server, prompt_tokens=None, advisory=("prompt_cache",))
    assert result.blockers == ["prompt_length"]
    assert "XOM was cut short" in check(result, "prompt_length").detail


@pytest.mark.parametrize(
    "usage",
    [
        {"prompt_tokens_details": {"cached_tokens": 8000}},
        {"prompt_tokens_details": {"cached_tokens": -1}},
        {"prompt_tokens": 0},
        {"prompt_tokens": 9000},
        {"prompt_tokens": 4000},
        {"completion_tokens": 0},
    ],
    ids=str,
)
def test_counts_that_cannot_be_true(scripted, usage):
    result = gate(scripted(answer=when(is_item, usage=usage)))
    assert check(result, "prompt_length").status == "fail"
    assert (result.warm_cache_ratio or 0) <= 1


class Crowded:
    """Right when a request is alone, and changed while another is being answered."""

    def __init__(self, **changes):
        self.changes, self.active, self.most, self.lock = changes, 0, 0, threading.Lock()

    def __call__(self, body):
        if not prompt_of(body).startswith("The access code") or len(body["messages"]) > 1:
            return right_answer(body)
        with self.lock:
            self.active += 1
            self.most = max(self.most, self.active)
        time.sleep(0.05)
        with self.lock:
            is_crowded = self.active > 1
            self.active -= 1
        return right_answer(body) | (self.changes if is_crowded else {})


@pytest.mark.parametrize(
    ("changes", "words"),
    [({"fault": 500}, "sent alone, the same request is answered"), ({"content": "lorem"}, "right when sent alone")],
)
def test_a_fault_that_shows_only_under_load(scripted, changes, words):
    result = gate(scripted(answer=Crowded(**changes)), **WEAK)
    assert result.blockers == ["isolation"]
    assert words in check(result, "isolation").detail


def test_a_leak_that_shows_only_under_load(scripted):
    assert "think_tags" in gate(scripted(answer=Crowded(content="<|im_end|>")), **WEAK).blockers


def test_sixty_requests_of_mixed_lengths_overlap_up_to_the_slots_and_never_on_one(scripted):
    crowded = Crowded()
    server = scripted(answer=crowded, slots=3)
    assert check(gate(server), "isolation").detail.startswith("60 requests, 3 at once: 60 gave")
    assert 1 < crowded.most <= 3
    lengths = [len(prompt_of(body)) for body in server.bodies if "for Harbor is" in prompt_of(body)[:40]]
    assert max(lengths) > 8 * min(lengths)
    assert check(gate(scripted(slots=1)), "isolation").status == "skipped"


@pytest.mark.parametrize("has_a_switch", [True, False])
def test_overlapping_requests_turn_thinking_off_only_where_the_template_can(scripted, has_a_switch):
    server = scripted(extra={"/apply-template": lambda body: {"prompt": str(body) if has_a_switch else "<think>"}})
    assert gate(server).passed
    assert sum("chat_template_kwargs" in body for body in server.bodies if not is_copy(body)) == 60 * has_a_switch


def has_turns(body):
    return any(message["role"] == "assistant" for message in body["messages"]) and "tools" not in body


def test_reasoning_is_passed_back_under_the_name_that_it_came_by(scripted):
    server = scripted(answer=changing(reasoning="So."))
    assert gate(server).passed
    third_turn = next(body for body in server.bodies if len(body["messages"]) == 5)
    assert [message.get("reasoning") for message in third_turn["messages"]] == [None, "So.", None, "So.", None]


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"usage": {"prompt_tokens_details": {"cached_tokens": 0}}}, "turn 2 reused 0 tokens"),
        ({"usage": {"prompt_tokens": 40, "prompt_tokens_details": None}}, "to 40 as turns were added"),
        ({"fault": 400}, "turn 2 failed"),
    ],
)
def test_a_conversation_that_the_server_breaks_fails_even_for_a_weak_model(scripted, changes, words):
    result = gate(scripted(answer=when(has_turns, **changes)), **WEAK)
    assert result.blockers == ["multi_turn"]
    assert words in check(result, "multi_turn").detail


@pytest.mark.parametrize("claims", [Claims(), Claims(reread_tokens=2048)])
def test_turns_are_judged_on_a_server_that_rereads_a_ubatch(scripted, claims):
    rereads = {"cached": lambda shared, total: shared - 2030, "ctx": 131072}
    assert check(gate(scripted(**rereads), claims), "multi_turn").status == "pass"
    forgetful = when(has_turns, usage={"prompt_tokens_details": {"cached_tokens": 0}})
    assert check(gate(scripted(answer=forgetful, **rereads), claims), "multi_turn").status == "fail"


def test_a_dead_cache_is_left_to_its_own_check(scripted):
    assert gate(scripted(cached=lambda shared, total: 0)).blockers == ["all_answered", "prompt_cache"]


@pytest.mark.parametrize("role", ["system", "assistant"])
def test_a_template_that_drops_a_role(scripted, role):
    def render(body):
        return {"prompt": " ".join(message["content"] for message in body["messages"] if message["role"] != role)}

    assert gate(scripted(extra={"/apply-template": render})).blockers == ["multi_turn"]


def on_call(stream=None, **changes):
    def applies(body):
        return "tools" in body and len(body["messages"]) == 1 and stream in (None, body["stream"])

    return when(applies, **changes)


def on_result(**changes):
    return when(lambda body: body["messages"][-1]["role"] == "tool", **changes)


NO_CALL = {"tool_calls": [], "finish_reason": "stop"}
TOOL_REPLIES = {
    "leaked": ("fail", on_call(content='<tool_call>{"name": "get_weather"}', **NO_CALL)),
    "leaked beside the call": ("fail", on_call(content="[TOOL_CALLS]")),
    "inside the thought": ("fail", on_call(reasoning="<function=get_weather>", **NO_CALL)),
    "malformed": ("fail", on_call(**call('{"city": "Oslo"'))),
    "encoded twice": ("fail", on_call(**call('"{}"'))),
    "an object, streamed": ("fail", on_call(True, **call({"city": "Oslo"}))),
    "an object, plain": ("fail", on_call(False, **call({"city": "Oslo"}))),
    "no id": ("fail", on_call(**call(id=None))),
    "finished as stop": ("fail", on_call(True, finish_reason="stop")),
    "finished as a call, with none": ("fail", on_call(tool_calls=[])),
    "lost from the stream": ("fail", on_call(True, **NO_CALL)),
    "arguments lost from the stream": ("fail", on_call(True, **call("{}"))),
    "a parser error": ("fail", on_call(fault=500, error="Failed to parse input at pos 0: <tool_call>")),
    "refused only when streamed": ("fail", on_call(True, fault=400)),
    "an error on the result": ("fail", on_result(fault=500)),
    "a leak in the final answer": ("fail", on_result(content="Warm.<|im_end|>")),
    "no call": ("warn", on_call(content="It is cold there.", **NO_CALL)),
    "the wrong arguments": ("warn", on_call(**call('{"town": 3}'))),
    "the result ignored": ("warn", on_result(content="Who knows?")),
    "no parser": ("skipped", on_call(fault=400, error='"auto" tool choice requires --tool-call-parser to be set')),
    "no jinja": ("skipped", on_call(fault=500, error="tools param requires --jinja flag")),
}


@pytest.mark.parametrize(("status", "answer"), TOOL_REPLIES.values(), ids=TOOL_REPLIES)
def test_only_the_servers_tool_faults_fail_unless_the_check_is_required(scripted, status, answer):
    server = scripted(answer=answer, slots=1)
    result = gate(server, **WEAK)
    assert check(result, "tool_calls").status == status
    assert result.passed == (status != "fail")
    assert gate(server, require=("tool_calls",)).blockers == ["tool_calls"]


LEAKS = ["<|channel>thought", "<|channel|>analysis", "[THINK]", "<|im_end|>", "<\uff5cAssistant\uff5c>", "<seed:think>"]


@pytest.mark.parametrize("token", [*LEAKS, "<end_of_turn>", "\nuser\n", "<own_token>"])
def test_a_leak_of_any_family(scripted, token):
    props = {"default_generation_settings": {"n_ctx": 8192}, "chat_template": "{{ '<own_token>' }}"}
    result = gate(scripted(answer=when(is_division, content=f"{token}\n9"), extra={"/props": props}))
    assert result.blockers == ["think_tags"]


def test_ordinary_tags_and_bars_are_no_leak(scripted):
    assert gate(scripted(answer=when(is_division, content="<table>|a|<b>[NOTE WELL] 1 <2 <answer_here>\n9"))).passed


@pytest.mark.parametrize("period", [81, 110, 777, 5000])
def test_a_loop_of_any_period(period):
    piece = " ".join(map(str, range(2000)))[: period - 1] + "x"
    assert f"{period:,} characters" in degeneracy("An opening that does not repeat. " + piece * 14)
    assert degeneracy(piece * 2) is None


def test_a_short_failure_stops_the_gate_before_any_document_unless_told_to_go_on(scripted):
    server = scripted(answer=when(is_division, content="81"))
    stopped = gate(server)
    assert stopped.blockers == ["dividend_echo"]
    assert check(stopped, "recall").detail == "not reached"
    assert not any(map(is_item, server.bodies))
    went_on = gate(server, keep_going=True)
    assert went_on.blockers == ["dividend_echo"]
    assert went_on.items == 22
