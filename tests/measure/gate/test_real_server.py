"""The gate failing, for the right reason, on the real llama-server."""

import json
import os
import subprocess
import sys

import pytest

from orchestrator.host.ports import is_taken
from orchestrator.host.processes import wait_until
from tests.support.project import ROOT, TEST_CACHE, detail, statuses
from tests.support.puppet import use_puppet


def loosen(real, **gate):
    real.model("tiny", gate=real.tables["models"]["tiny"]["gate"] | gate)


def test_no_cache_prompt_stops_early_with_the_cost(puppet):
    puppet.model("tiny", extra_args=["--no-cache-prompt"])
    gate = puppet.json("gate", "tiny-nothink", code=1)
    assert statuses(gate)["prompt_cache"] == "fail"
    assert gate["stopped_early"] == "the prompt cache is not reused"
    assert gate["warm_cache_ratio"] == 0
    assert "no reuse" in detail(gate, "prompt_cache")
    assert "suite would take" in detail(gate, "prompt_cache")
    assert puppet.processes() == []


def test_reasoning_format_none_leaks_think_tags(puppet):
    puppet.model("tiny", reasoning_format="none")
    assert statuses(puppet.json("gate", "tiny", code=1))["think_tags"] == "fail"


def test_a_twin_declared_off_whose_template_always_thinks(puppet):
    template = (
        puppet.entry("tiny")
        .chat_template_file.read_text()
        .replace("enable_thinking is defined and enable_thinking", "true")
    )
    (puppet.path / "always.jinja").write_text(template)
    puppet.model("tiny", extra_args=["--chat-template-file", "always.jinja"])
    found = statuses(puppet.json("gate", "tiny-nothink", code=1))
    assert found["thinking_switch"] == "fail"
    assert found["reasoning"] == "fail"


def test_a_missing_gpu_fails_before_the_first_long_prompt(puppet):
    puppet.model("tiny", n_gpu_layers=99)
    gate = puppet.json("gate", "tiny-nothink", "--force", code=1)
    assert statuses(gate)["gpu_offload"] == "fail"
    assert gate["items"] == 0


def test_unbounded_thinking_stops_the_gate_at_its_first_item(puppet):
    use_puppet(puppet, stops_thinking=False)
    puppet.model("tiny", reasoning_budget=None)
    loosen(puppet, max_tokens=8, advisory=["multi_turn", "degenerate_text"])
    gate = puppet.json("gate", "tiny", code=1)
    assert statuses(gate)["truncation"] == "fail"
    assert gate["stopped_early"] == "too many answers were cut off"


def test_a_split_context_fails_before_any_document(puppet):
    puppet.model("tiny", extra_args=["-np", "2"])
    gate = puppet.json("gate", "tiny", code=1)
    assert statuses(gate)["context"] == "fail"
    assert gate["items"] == 0


@pytest.mark.slow
def test_wrong_rope_fails_recall(tiny):
    argv = [sys.executable, "-m", "scripts.repeat_gate", "--seeds", "1", "--short", "--case", "rope"]
    done = subprocess.run(argv, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "1 of 1 verdicts are right" in done.stdout


@pytest.mark.thorough
@pytest.mark.slow
def test_a_larger_model_recalls_without_a_schema(real):
    real.env |= {"LOCAL_LLM_MODELS_DIR": str(TEST_CACHE / "models"), "HF_HUB_OFFLINE": "0"}
    real.model("tiny", file=None, repo="HuggingFaceTB/SmolLM2-360M-Instruct", chat_template_file=None)
    real.shorten_gate()
    loosen(real, json_schema=False, max_tokens=48, max_truncated=3)
    assert statuses(json.loads(real.run_apart("gate", "tiny-nothink", "--json").stdout))["recall"] == "pass"


def test_llama_cpps_router_with_a_key(puppet, tiny):
    weights = puppet.tables["models"]["tiny"]["file"]
    (puppet.path / "presets.ini").write_text(
        f"[small]\nmodel = {weights}\nc = 3072\nnp = 1\nt = 1\nctk = q8_0\nctv = q8_0\n"
    )
    puppet.env |= {
        "LLAMA_API_KEY": "a-key",
        "LLAMA_CACHE": str(puppet.path / "none"),
        "HF_HOME": str(puppet.path / "none"),
    }
    argv = [f"{tiny.bin_dir}/llama-server", "--port", str(puppet.port), "--models-preset", "presets.ini", "--offline"]
    flags = ["--url", f"http://127.0.0.1:{puppet.port}", "--model", "small"]
    flags += ["--max-tokens", "32", "--prompt-tokens", "1500", "--advisory", "accuracy,recall,multi_turn"]
    with subprocess.Popen(argv, cwd=puppet.path, env=os.environ | puppet.env) as router:
        try:
            assert wait_until(lambda: is_taken("127.0.0.1", puppet.port), 30)
            assert puppet.error("gate", *flags, code=2)["cause"] == "unauthorized"
            gate = puppet.json("gate", *flags, "--api-key-env", "LLAMA_API_KEY")
        finally:
            router.terminate()
    assert "3,072 tokens a slot" in detail(gate, "context")
    assert statuses(gate)["prompt_cache"] == "pass"
    assert "tokens sent" in detail(gate, "prompt_length")


@pytest.mark.slow
def test_empty_content_at_the_budget_is_named_as_that(real):
    real.shorten_gate()
    loosen(real, json_schema=False, max_tokens=32, max_truncated=22, advisory=[], keep_going=True)
    found = statuses(real.json("gate", "tiny", code=1))
    assert found["empty_at_budget"] == "fail"
    assert found["dividend_echo"] == "unknown"


def test_an_embedding_model_gets_the_short_gate(real, tiny):
    real.model(
        "vectors", engine="cpu", file=tiny.weights, kind="embedding", port=real.port, extra_args=["--pooling", "mean"]
    )
    gate = real.json("gate", "vectors")
    assert gate["items"] == 4
    assert statuses(gate)["accuracy"] == "pass"
    assert statuses(gate)["repeatable"] == "pass"
