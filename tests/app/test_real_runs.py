"""Whole pipelines on the real llama-server."""

import json
import statistics
import sys
from pathlib import Path

import pytest

from tests.support.project import TEST_CACHE, statuses
from tests.support.puppet import REPLY, use_puppet

CLIENT = """
import json, os, openai
messages = [{"role": "user", "content": "What is the capital of France?"}]
reply = openai.OpenAI().chat.completions.create(model=os.environ["OPENAI_MODEL"], messages=messages, temperature=0)
record = json.load(open(os.environ["LOCAL_LLM_ENDPOINT_RECORD"]))
print(json.dumps([reply.choices[0].message.content, record]))
raise SystemExit(7)
"""


@pytest.mark.slow
@pytest.mark.alone
def test_full_and_bench_share_one_load_and_agree_with_the_engines_own_timings(real):
    real.shorten_gate()
    grid = ["--lengths", "1K", "--streams", "1", "--repeats", "2", "--output-tokens", "128"]
    found = real.json("smoke", "tiny-nothink", "--full", "--bench", *grid)
    assert len(list(real.state.rglob("server.log"))) == 1
    for model in found["models"]:
        folder = Path(found["run_dir"], model["name"])
        assert (folder / "server.log").read_text().count("server is listening") == 1
        assert model["gate"]["corpus"] == model["eval"]["corpus"] == "imported"
        assert model["eval"]["items"] == 3
        assert model["bench"]["rows"][0]["quality_parity"] == "verified"
        batches = [json.loads(line) for line in (folder / "bench-requests.jsonl").read_text().splitlines()]
        replies = [batch["batch"]["replies"][0] for batch in batches if not batch["is_drift_repeat"]]
        # Two clocks on the same requests: a stall reaches ours alone, so this allows what `bench` itself allows.
        for ours, theirs in (("output_toks_per_s", "server_decode_tps"), ("prefill_toks_per_s", "server_prefill_tps")):
            assert model["bench"]["rows"][0][ours] == pytest.approx(
                statistics.median(r[theirs] for r in replies), rel=0.25
            )
    card = (real.path / "cards/tiny.md").read_text()
    assert card.count("| extract-full (imported) |") == 1
    assert card.count("That is the benchmark's median") == 1
    assert "extract-full" in card.partition("## Changelog")[2]


def test_run_drives_the_openai_package(puppet):
    answer, record = json.loads(
        puppet.run_apart("run", "tiny-nothink", "--", sys.executable, "-c", CLIENT, code=7).stdout
    )
    assert answer == REPLY
    assert record["gate"]["passed"] is True
    assert record["ctx_per_slot"] == 4096
    assert record["kv_pool_tokens"] == 4096
    assert record["slots"] == 1
    assert all(record[key] for key in ("engine_pin", "weights", "flags", "fingerprint"))
    assert puppet.processes() == []


@pytest.mark.thorough
@pytest.mark.slow
def test_speculation_is_measured_against_a_control(real, short_probe):
    real.model("tiny", speculative={"method": "ngram", "tokens": 4})
    real.shorten_gate()
    only = "spec_speedup,spec_inter_token,spec_acceptance,spec_grounded,spec_lossless,spec_methods,samplers"
    found = dimensions_of(real, only)
    assert 0 < found["spec_acceptance"]["figures"]["acceptance_rate"] <= 1
    assert "ngram" in found["spec_methods"]["figures"]["methods"]
    assert "ngram" in found["spec_speedup"]["detail"]
    assert found["spec_lossless"]["figures"]["tokens"] == 8 * 32
    assert set(found["samplers"]["figures"].values()) == {"acts"}
    real.run("card", "tiny")
    assert "| spec_lossless | measured | no loss found" in (real.path / "cards/tiny.md").read_text()


def test_a_draft_models_acceptance_is_read(puppet, short_probe):
    puppet.model("tiny", speculative={"method": "draft", "tokens": 4, "draft": puppet.tables["models"]["tiny"]["file"]})
    found = dimensions_of(puppet, "spec_acceptance,spec_methods")
    assert 0 < found["spec_acceptance"]["figures"]["acceptance_rate"] <= 1
    assert "draft" in found["spec_methods"]["figures"]["methods"]


def test_schemas_and_tools_are_probed(real):
    use_puppet(real, reply=['{"name": ', '"Oslo", ', '"population": ', "70000, ", '"coastal": ', "true}"])
    found = dimensions_of(real, "structured_overhead,structured_first_use,tools")
    assert found["tool_calls"]["problem"]  # a puppet calls none


def dimensions_of(project, only):
    """Each of which must have been measured."""
    found = {one["name"]: one for one in project.json("probe", "tiny-nothink", "--only", only)["dimensions"]}
    assert {dimension["status"] for dimension in found.values()} == {"measured"}, found
    return found


@pytest.mark.builds
@pytest.mark.parametrize("build", [6441, 7423])  # 8646 has a trial
def test_the_nothink_twin_passes_on_every_build(real, short_isolation, build):
    real.env["LOCAL_LLM_CACHE_DIR"] = str(TEST_CACHE)
    real.engine("cpu", conda=f"llama.cpp =={build} cpu*")
    real.shorten_gate()
    served = real.json("serve", "tiny-nothink")
    log = real.json("log", "tiny-nothink")
    assert served["kv_mib"] == 47.81
    assert log["ctx_per_slot"] == 4096
    assert log["weights_mib"] == pytest.approx(136.4, abs=0.1)
    gate = real.json("gate", "tiny-nothink")
    assert statuses(gate)["recall"] == "pass"
    assert statuses(gate)["thinking_switch"] == "pass"
    real.run("stop")
