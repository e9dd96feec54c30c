"""A trial and a bisection on conda-forge's real builds."""

import pytest

from tests.support.first_passages import write_short_baseline
from tests.support.project import TEST_CACHE

pytestmark = pytest.mark.builds


@pytest.fixture
def conda(real):
    real.env["LOCAL_LLM_CACHE_DIR"] = str(TEST_CACHE)
    real.engine("cpu", conda="llama.cpp ==9222 cpu*")
    real.shorten_gate()
    return real


def test_an_older_pin_gets_a_verdict_and_a_wrong_rope_base_is_broken(conda):
    conda.engine("old", conda="llama.cpp ==8646 cpu*")
    varied = ["--vary", "engine=old", "--vary", "extra_args=,--rope-freq-base 10000"]
    short = ["--lengths", "256", "--output-tokens", "16", "--repeats", "2"]
    baseline = write_short_baseline(conda.path / "short.json")
    found = conda.json("trial", "tiny-nothink", *varied, *short, "--baseline", baseline, code=(0, 1))
    sound, wrong = found["variants"]
    # Which of two builds is faster depends on the machine, but the verdict must follow from the figures.
    contrast = sound["contrast"]
    assert contrast["gain"] == pytest.approx(found["control"]["figure"] / sound["figure"], rel=0.01)
    assert sound["loads"] == found["control"]["loads"] == 2
    if sound["verdict"] in ("better", "worse"):
        assert (contrast["gain"] > 1) == (sound["verdict"] == "better")
        assert max(contrast["gain"], 1 / contrast["gain"]) - 1 > contrast["noise"]
    assert (found["best"] == sound) == (sound["verdict"] in ("better", "level"))
    assert "8646" in sound["setup"]["pin"]
    assert sound["kl"] < 0.01
    assert sound["decode_tps"] > 0
    assert wrong["verdict"] == "broken"
    assert wrong["reason"].startswith("fidelity")


def test_where_a_positive_reasoning_budget_starts_to_work(conda):
    found = conda.json("bisect", "tiny", "--good", "b9222", "--bad", "7700")
    assert [found["last_good"], found["first_bad"]] == ["8606", "8224"]
    assert "takes only -1 or 0" in found["steps"][1]["reason"]
    assert len(list(conda.state.rglob("server.log"))) == 1
