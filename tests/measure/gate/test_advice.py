"""Advice follows what the set-up shows and what the other checks found."""

import re
import shlex

import pytest

from orchestrator.measure.gate.evidence import Claims
from tests.support.gating import check, gate
from tests.support.project import CURRENT_BIN_DIR, detail, statuses
from tests.support.scripted import changing, is_recall, right_answer, when

VLLM = {"/v1/models": {"data": [{"id": "scripted", "owned_by": "vllm"}]}}
PARSER_FLAGS = ["--enable-auto-tool-choice", "--tool-call-parser hermes"]
BISECT = "`orchestrator bisect big --good OTHER --bad spark`"


def launched(**claims):
    return Claims(**{"entry": "big", "engine": "spark", "engine_lists_builds": True, "kv_types": ("f16",)} | claims)


def fix_of(result, name):
    assert check(result, name).status == "fail"
    return check(result, name).fix


@pytest.mark.parametrize(
    ("name", "answer"), [("recall", when(is_recall, content="1")), ("degenerate_text", changing(reasoning="/" * 40))]
)
def test_only_settings_that_are_set_are_suspected(scripted, name, answer):
    sound = fix_of(gate(scripted(answer=answer), launched(quant="BF16")), name)
    assert sound.startswith("No setting explains this")
    assert BISECT in sound
    assert not re.search("(?i)rope|f16|quant|cut", sound)

    doubtful = fix_of(gate(scripted(answer=answer), launched(kv_types=("q4_0",), flags=["--rope-scale 2"])), name)
    assert "--rope-scale 2" in doubtful
    assert "--set cache_type_k=f16" in doubtful
    assert BISECT in doubtful


def test_codes_lost_from_a_cut_prompt_do_not_blame_the_cache(scripted):
    answer = when(is_recall, content="1", usage={"prompt_tokens": 500, "prompt_tokens_details": None})
    assert "f16" not in fix_of(gate(scripted(answer=answer), launched(kv_types=("q4_0",))), "recall")


def test_a_call_that_is_text_only_when_streamed_blames_the_parser_or_the_build(scripted):
    def answer(body):
        return {"content": "<tool_call>"} if "tools" in body and body["stream"] else right_answer(body)

    fix = fix_of(
        gate(scripted(answer=answer, extra=VLLM), launched(flags=PARSER_FLAGS, template_file="t")), "tool_calls"
    )
    assert "In place of --tool-call-parser hermes" in fix
    assert BISECT in fix
    assert not re.search("enable-auto|template", fix)
    assert "--enable-auto" not in fix_of(gate(scripted(answer=answer, extra=VLLM)), "tool_calls")


def test_cut_answers_get_a_budget_only_if_they_reasoned_without_one(scripted):
    def fix(claims, **reply):
        answer = when(lambda body: "annual report" in str(body), finish_reason="length", **reply)
        return fix_of(gate(scripted(answer=answer), claims), "truncation")

    assert "budget" not in fix(Claims())
    assert fix(Claims(), reasoning="so").startswith("Set a reasoning_budget")
    assert fix(Claims(reasoning_budget=9000), reasoning="so").startswith("Lower reasoning_budget")


def test_a_template_that_cannot_think_or_call_is_said_before_any_document(puppet):
    (puppet.path / "plain.jinja").write_text("{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}me:")
    puppet.model("tiny", chat_template_file="plain.jinja", reasoning_budget=None)
    done = puppet.run("gate", "tiny", code=1)
    shown = " ".join(done.stdout.split())
    assert "this model's template has no thinking" in shown
    assert "--no-twin" in shown
    assert "reasoning failed before any document was read" in shown
    assert "its template drops tools" in done.stderr


@pytest.mark.current
def test_the_commands_in_the_advice_run(puppet):
    puppet.model("tiny", reasoning_format="none")
    puppet.engine("OTHER", bin_dir=CURRENT_BIN_DIR)
    failed = puppet.json("gate", "tiny", code=1)
    fix = next(found["fix"] for found in failed["checks"] if found["name"] == "think_tags")
    assert fix.startswith('Set reasoning_format = "deepseek".')
    own_template, other_build, bisect = (shlex.split(command)[1:] for command in re.findall("`(.*?)`", fix))
    assert "embedded" in detail(puppet.json(*own_template, code=(1, 3)), "chat_template")
    assert statuses(puppet.json(*other_build, code=1))["think_tags"] == "fail"
    assert puppet.error(*bisect[:-1], "OTHER,cpu", code=1)["cause"] == "bad_ends"
