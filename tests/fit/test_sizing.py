import json
import shutil

import pytest

from orchestrator.engines import engine_for
from orchestrator.engines.llama_cpp import dry_run
from orchestrator.engines.logs import LogFacts
from orchestrator.engines.values import Sizing
from orchestrator.fit.audit import audit
from orchestrator.weights.values import Bundle, WeightFile, Weights
from tests.support.models import dense_model, write_sparse
from tests.support.project import reference


def both_ways(project, name):
    engine = engine_for(project.entry(name))
    return engine.size(engine.locate(), engine.installed()), engine.size(engine.locate(), None)


@pytest.mark.parametrize("index", range(9))
def test_reference_cases(real, index):
    case = json.loads(reference("gguf/cases.json").read_text())["cases"][index]
    with shutil.copyfile(reference("gguf") / case["header"], real.path / "m.gguf").open("r+b") as file:
        file.truncate(case["file_bytes"])
    real.model("m", engine="cpu", file="m.gguf", **case["knobs"])
    by_engine, by_formula = both_ways(real, "m")
    assert (by_engine.method, by_formula.method) == ("engine", "formula")
    for part in ("kv_mib", "state_mib"):
        assert getattr(by_engine, part) == pytest.approx(case[part], abs=1)
        assert getattr(by_formula, part) == pytest.approx(case[part], rel=0.01)
    assert by_engine.weights_mib == pytest.approx(case["weights_mib"], rel=0.01)
    # The dry run cannot share a cache between slots as the server does by default, so there it may err high.
    assert 0.99 <= by_engine.compute_mib / case["compute_mib"] <= (1.01 if "n_parallel" in case["knobs"] else 1.05)
    assert case["compute_mib"] <= by_formula.compute_mib
    assert by_formula.need_mib >= by_engine.need_mib - 1


@pytest.mark.parametrize(
    "keys",
    [
        {"ctx_size": 5000, "n_parallel": 3},
        {"ctx_size": 8192},
        {"ctx_size": 8192, "n_parallel": 2, "extra_args": ["-kvu", "-ctk", "q4_0", "--port", "1"], "flash_attn": "off"},
    ],
)
def test_the_formula_agrees_with_the_engine(real, keys):
    real.model("m", engine="cpu", file=dense_model(real.path, layers=4, width=2048)[0], **keys)
    by_engine, by_formula = both_ways(real, "m")
    assert by_formula.kv_mib == pytest.approx(by_engine.kv_mib, abs=0.01)
    assert by_formula.compute_mib >= by_engine.compute_mib


def test_deepseek4_matches_the_public_log_fragments(project):
    metadata = {"block_count": 43, "context_length": 2**20, "embedding_length": 4096, "vocab_size": 129280}
    metadata |= {"attention.head_count": 64, "attention.key_length": 512, "attention.sliding_window": 128}
    metadata |= {"attention.indexer.key_length": 128, "attention.compress_ratios": [0, 0, *[4, 128] * 20, 4]}
    write_sparse(project.path / "m.gguf", "deepseek4", metadata, {"output_norm.weight": (32,)})
    project.model(
        "m", file="m.gguf", ctx_size=64000, n_parallel=1, batch_size=4096, ubatch_size=4096, cache_type_k="bf16"
    )
    engine = engine_for(project.entry("m"))
    sizing = engine.size(engine.locate(), None)
    raw_window, compressed = 182.75, (21 * 16128 * (512 + 128) + 20 * 512 * 512) * 2 / 2**20
    assert sizing.kv_mib == pytest.approx(raw_window + compressed)
    assert sizing.state_mib == pytest.approx(1.31 + 10.0 + 0.33, abs=0.01)


def test_an_unknown_architecture_is_a_lower_bound_by_formula_and_a_refusal_by_engine(real):
    real.model("m", engine="cpu", file=dense_model(real.path, architecture="novel")[0])
    fit = real.json("fit", "m", "--box", "gb10", code=1)
    assert (fit["verdict"], fit["kv_mib"], fit["max_ctx"]) == ("unknown", None, None)
    assert real.json("fit", "m", "--box", "gb10", "--memory", "1GiB", code=1)["verdict"] == "no"
    assert real.error("fit", "m", code=3)["cause"] == "unknown_architecture"


def test_an_unknown_tensor_type_is_refused_by_the_engine(real):
    (path,) = dense_model(real.path)
    data = bytearray(path.read_bytes())
    data[data.index(b"token_embd.weight") + len(b"token_embd.weight") + 20] = 200
    path.write_bytes(data)
    real.model("m", engine="cpu", file=path)
    assert real.error("fit", "m", code=3)["cause"] == "unknown_ggml_type"


def test_a_quantised_v_cache_without_flash_attention_is_refused_by_the_engine(real):
    real.model("tiny", flash_attn="off")
    assert real.error("serve", "tiny", code=3)["cause"] == "v_cache_needs_flash_attn"


def test_a_draft_model_is_counted_and_one_that_cannot_load_is_refused_first(real, tiny):
    alone = real.json("fit", "tiny")
    real.model("tiny", speculative={"method": "draft", "draft": tiny.weights})
    assert real.json("fit", "tiny")["draft_mib"] >= alone["need_mib"]
    real.model(
        "tiny", speculative={"method": "draft", "draft": dense_model(real.path, architecture="deepseek4-dspark")[0]}
    )
    error = real.error("serve", "tiny", code=3)
    assert (error["cause"], "draft model" in error["message"]) == ("unknown_architecture", True)
    assert not list(real.state.rglob("server.log"))


def test_no_stand_in_is_made_on_a_file_system_without_sparse_files(real, monkeypatch):
    (path,) = dense_model(real.path)
    real.model("m", engine="cpu", file=path)
    engine = engine_for(real.entry("m"))
    header = dry_run.shard_headers(engine.locate().main)
    monkeypatch.setattr("orchestrator.weights.read._header", lambda *_: header[0])
    remote = Bundle(Weights("gguf", real.path / "absent", (WeightFile(path.name, path.stat().st_size),)))
    assert engine.size(remote, engine.installed()).method == "engine"
    monkeypatch.setattr(dry_run, "supports_sparse_files", lambda _: False)
    assert engine.size(remote, engine.installed()).method == "formula"


def test_a_prediction_more_than_two_percent_off_is_flagged():
    predicted = Sizing(method="engine", weights_mib=1000, kv_mib=1000, compute_mib=1000)
    audits = audit(predicted, LogFacts(engine="llama.cpp", weights_mib=1019, kv_mib=1021, compute_mib=900))
    assert {found.part: found.within_tolerance for found in audits} == {"weights": True, "kv": False, "compute": False}
