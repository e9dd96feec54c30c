"""The gate failing, for the right reason, on the real llama-server."""

import pytest

from tests.support.project import detail, statuses

pytestmark = pytest.mark.alone


def loosen(real, **gate):
    real.model("tiny", gate=real.tables["models"]["tiny"]["gate"] | gate)


def test_no_cache_prompt_stops_early_with_the_cost(real):
    real.model("tiny", extra_args=["--no-cache-prompt"])
    real.shorten_gate()
    gate = real.json("gate", "tiny-nothink", code=1)
    assert statuses(gate)["prompt_cache"] == "fail"
    assert gate["items"] == 5  # two cold rows and three warm ones
    assert gate["warm_cache_ratio"] == 0
    assert "no reuse" in detail(gate, "prompt_cache")
    assert "suite would take" in detail(gate, "prompt_cache")
    assert real.processes() == []


def test_reasoning_format_none_leaks_think_tags(real):
    real.model("tiny", reasoning_format="none")
    real.shorten_gate()
    loosen(real, json_schema=False, max_tokens=16)
    assert statuses(real.json("gate", "tiny", code=1))["think_tags"] == "fail"


def test_a_twin_declared_off_whose_template_always_thinks(real):
    template = (
        real.entry("tiny")
        .chat_template_file.read_text()
        .replace("enable_thinking is defined and enable_thinking", "true")
    )
    (real.path / "always.jinja").write_text(template)
    real.model("tiny", extra_args=["--chat-template-file", "always.jinja"])
    real.shorten_gate()
    loosen(real, json_schema=False, max_tokens=16)
    found = statuses(real.json("gate", "tiny-nothink", code=1))
    assert found["thinking_switch"] == "fail"
    assert found["reasoning"] == "fail"


def test_a_missing_gpu_fails_before_the_first_long_prompt(real):
    real.model("tiny", n_gpu_layers=99)
    gate = real.json("gate", "tiny-nothink", code=1)
    assert statuses(gate)["gpu_offload"] == "fail"
    assert gate["items"] == 0


def test_unbounded_thinking_and_a_split_context(real):
    real.model("tiny", reasoning_budget=None, extra_args=["-np", "2"])
    real.shorten_gate()
    loosen(real, json_schema=False, max_tokens=8, advisory=[])
    gate = real.json("gate", "tiny", code=1)
    assert statuses(gate)["truncation"] == "fail"
    assert statuses(gate)["context"] == "fail"
    assert gate["stopped_early"] == "too many answers were cut off"


@pytest.mark.slow
def test_empty_content_at_the_budget_is_named_as_that(real):
    loosen(real, json_schema=False, max_tokens=32, max_truncated=22, advisory=[])
    found = statuses(real.json("gate", "tiny", code=1))
    assert found["empty_at_budget"] == "fail"
    assert found["accuracy"] == "fail"


def test_an_embedding_model_gets_the_short_gate(real, tiny):
    real.model(
        "vectors", engine="cpu", file=tiny.weights, kind="embedding", port=real.port, extra_args=["--pooling", "mean"]
    )
    gate = real.json("gate", "vectors")
    assert gate["items"] == 4
    assert statuses(gate)["accuracy"] == "pass"
    assert statuses(gate)["repeatable"] == "pass"
