"""Strings and numbers that no sound server sends. Each must end in a verdict, and never in an internal error."""

import pytest

from tests.support.gating import check, gate
from tests.support.project import detail, statuses
from tests.support.scripted import changing, is_division, when

HALF_A_CHARACTER = "m\ud800"
UNUSABLE_NUMBERS = [10**400, -(10**400), float("inf"), float("nan")]


def short_id(value):
    return ascii(value)[:8]


def test_a_tokenizer_that_always_gives_one_token_counts_as_none(scripted):
    server = scripted(answer=when(is_division, content="<answer_here>\n9"), extra={"/tokenize": {"tokens": [7]}})
    result = gate(server)
    assert result.passed
    assert "characters sent" in check(result, "prompt_length").detail
    assert 1000 < result.longest_prompt_tokens <= 2000


def test_half_a_character_in_the_only_model_id(project, scripted):
    server = scripted(answer=changing(model="m?"), name=HALF_A_CHARACTER)
    result = project.json("gate", "--url", server.url, "--prompt-tokens", "900")
    assert result["model"] == "m?"
    assert result["passed"]


def test_half_a_character_among_several_model_ids(project, scripted):
    server = scripted(extra={"/v1/models": {"data": [{"id": "a"}, {"id": HALF_A_CHARACTER}]}})
    assert project.error("gate", "--url", server.url, code=2)["hint"] == "Use one of: a, m?."


@pytest.mark.parametrize("half", ["\ud800", "\udc00"], ids=ascii)
@pytest.mark.parametrize("field", ["content", "reasoning", "model", "finish_reason"])
def test_half_a_character_in_a_reply(project, scripted, field, half):
    result = project.json("gate", *scripted(answer=changing(**{field: half})).flags, code=1)
    assert "the reply is not of the Chat Completions API" in detail(result, "all_answered")


def test_half_a_character_in_an_error(project, scripted):
    server = scripted(answer=changing(fault=500, error=HALF_A_CHARACTER))
    assert "m\\ud800" in detail(project.json("gate", *server.flags, code=1), "all_answered")


@pytest.mark.parametrize("number", [*UNUSABLE_NUMBERS, 1e308], ids=short_id)
def test_an_embedding_that_is_huge_or_not_finite(project, scripted, number):
    rows = [{"index": index, "embedding": [number, 1]} for index in range(3)]
    server = scripted(extra={"/v1/embeddings": {"data": rows}})
    result = project.json("gate", *server.flags, "--kind", "embedding", code=1)
    assert statuses(result)["all_answered"] == "fail"
    assert result["items"] == 0


@pytest.mark.parametrize("number", UNUSABLE_NUMBERS, ids=short_id)
def test_a_rerank_score_that_is_huge_or_not_finite(project, scripted, number):
    rows = [{"index": index, "relevance_score": number} for index in range(2)]
    server = scripted(extra={"/v1/rerank": {"results": rows}})
    result = project.json("gate", *server.flags, "--kind", "rerank", code=1)
    assert statuses(result)["all_answered"] == "fail"
    assert result["items"] == 0


@pytest.mark.parametrize("speed", [1e-320, 1e308])
def test_speeds_that_cannot_be_true_give_way_to_our_own_clock(scripted, speed):
    result = gate(scripted(answer=changing(timings={"prompt_per_second": speed, "predicted_per_second": speed})))
    assert result.passed
    assert 1 < result.cold_prefill_tps < 1e12
