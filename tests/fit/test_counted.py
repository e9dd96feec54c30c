"""All that a server will load or hold is in its fit, however it is named."""

import subprocess

import pytest

from orchestrator import api
from orchestrator.engines.llama_cpp import implied
from orchestrator.host.memory import host_pool
from tests.support import fake_engine
from tests.support.models import adapter, dense_model, write_sparse
from tests.support.project import Project

SMALL_BOX = ("--host-memory", "16GiB")


@pytest.fixture
def entry(project):
    project.model("m", file=dense_model(project.path)[0], ctx_size=4096, cache_ram_mib=0)
    dense_model(project.path, "large", layers=30, width=8192)  # 25 GiB
    assert project.json("fit", "m", *SMALL_BOX)["verdict"] == "fits"
    return project


@pytest.mark.parametrize(
    ("keys", "part"),
    [
        ({"extra_args": "--lora lora.gguf"}, "adapters_mib"),
        ({"extra_args": "--lora-scaled small.gguf:1,lora.gguf:0.5 --lora small.gguf"}, "adapters_mib"),
        ({"env": {"LLAMA_ARG_MMPROJ": "projector.gguf"}}, "projector_mib"),
        ({"env": {"LLAMA_ARG_SPEC_DRAFT_MODEL": "large.gguf"}}, "draft_mib"),
        ({"env": {"LLAMA_ARG_CTX_SIZE": str(2**24)}, "ctx_size": None}, "kv_mib"),
    ],
)
def test_what_a_flag_or_a_variable_adds_is_counted(entry, keys, part):
    large = (2**17, 2**17)  # 17 GiB
    adapter(entry.path / "small.gguf")
    write_sparse(entry.path / "lora.gguf", "llama", {"general.type": "adapter"}, {"large.lora_a": large})
    write_sparse(entry.path / "projector.gguf", "clip", {}, {"mm.0.weight": large})
    entry.model("m", **keys)
    fit = entry.json("fit", "m", *SMALL_BOX, code=1)
    assert fit["verdict"] == "no"
    assert fit[part] >= 16 * 1024


def test_a_key_beats_a_variable(entry):
    entry.model("m", env={"LLAMA_ARG_CTX_SIZE": str(2**24)})
    assert entry.json("fit", "m", *SMALL_BOX)["verdict"] == "fits"


@pytest.mark.parametrize("keys", [{"extra_args": "--model-vocoder large.gguf"}, {"env": {"FORK_TABLE": "large.gguf"}}])
def test_a_large_file_that_we_cannot_size_makes_a_lower_bound(entry, keys):
    entry.model("m", **keys)
    fit = entry.json("fit", "m", *SMALL_BOX, code=1)
    assert fit["verdict"] == "unknown"
    assert "large.gguf" in fit["unknowns"][0]
    assert not api.fit("m", registry=entry.registry_path, box="rtx5090").may_launch


def test_a_floor_above_the_headroom_is_no(entry):
    entry.model("m", memory_floor_mib=16 * 1024)
    assert "16.0 GiB must stay free" in entry.run("fit", "m", *SMALL_BOX, code=1).stdout


def test_a_context_above_the_models_own_is_said_at_fit_and_at_serve(project):
    fake_engine.install(project, ctx_size=8192, file=dense_model(project.path, "short", ctx=4096)[0])
    assert "4,096" in project.json("fit", "fake")["notes"][0]
    assert "4,096" in project.run("serve", "fake").stderr
    assert project.json("fit", "fake", "--set", "n_parallel=2")["notes"] == []


def test_a_config_file_counts_and_is_recorded_for_a_build_that_reads_it(project):
    fake_engine.install(project, ctx_size=None)
    (project.path / "llama.cpp").mkdir()
    text = "ctx-size = 2048 ; short\napi-key = secret\n[other]\nctk = q4_0\n[*]\nnp=1\n"
    (project.path / "llama.cpp/config.ini").write_text(text)
    project.env["XDG_CONFIG_HOME"] = str(project.path)
    assert project.json("fit", "fake")["kv_mib"] == 128
    (project.path / "fake-bin/libllama-common.so").write_bytes(b"\0config.ini\0")
    assert project.json("fit", "fake")["kv_mib"] == 2
    assert "config.ini" in project.run("serve", "fake").stderr
    recorded = next(project.state.rglob("launch.json")).read_text()
    assert "ctx-size = 2048" in recorded
    assert "secret" not in recorded


@pytest.mark.parametrize(
    ("name", "value", "words"),
    [("CPU_MOE", "1", ["--cpu-moe"]), ("CPU_MOE", "0", []), ("KV_OFFLOAD", "false", ["--no-kv-offload"])],
)
def test_a_switch_in_a_variable(project, name, value, words):
    project.model("m", file="m.gguf", env={f"LLAMA_ARG_{name}": value})
    assert implied.variable_words(project.entry("m")) == words


def with_help(project, text):
    """Give the scripted engine a --help that lists these flags."""
    server = project.path / "fake-bin/llama-server"
    server.write_text(server.read_text().replace('echo "version', f'echo "{text}"; echo "version'))


@pytest.mark.parametrize("keys", [{"extra_args": "--window 2048"}, {"env": {"LLAMA_ARG_TOKENS": "2048"}}])
def test_a_spelling_or_a_variable_that_only_the_build_has_is_counted(project, keys):
    fake_engine.install(project, ctx_size=None, **keys)
    with_help(project, "-c, --window N   the context (env: LLAMA_ARG_TOKENS)")
    assert project.json("fit", "fake")["kv_mib"] == 2


@pytest.mark.parametrize("keys", [{"extra_args": "--helper large.gguf"}, {"env": {"LLAMA_ARG_SMALL": "large.gguf"}}])
def test_weights_under_a_spelling_that_only_the_build_has_make_a_lower_bound(project, keys):
    fake_engine.install(project, **keys)
    dense_model(project.path, "large", layers=30, width=8192)
    with_help(project, "-md, --helper FILE   the drafter (env: LLAMA_ARG_SMALL)")
    assert "large.gguf" in project.json("fit", "fake", *SMALL_BOX, code=1)["unknowns"][0]


def test_an_underscore_in_a_flag_reaches_the_dry_run(real):
    needs = [
        real.json("fit", "tiny", "--set", f"extra_args={flag} 2048")["compute_mib"]
        for flag in ("--ubatch_size", "--ubatch-size", "--keep")
    ]
    assert needs[0] == needs[1] > needs[2]


def test_a_drafter_that_cannot_load_alone_is_a_stated_allowance(real, tiny):
    """The dry run is real for the model. For the drafter it is scripted, since b9222 has no such architecture."""
    shape = {"block_count": 3, "embedding_length": 4096, "attention.head_count": 32, "attention.head_count_kv": 8}
    head = write_sparse(real.path / "head.gguf", "dflash", shape, {"blk.0.fc.weight": (2**16, 2**16)})
    refusal = "failed to initialize the context: dflash requires ctx_other to be set"
    with_dry_run(real, tiny, f'case "$2" in *head.gguf) echo "{refusal}" >&2; exit 1;; esac')
    real.model("tiny", speculative={"method": "eagle3", "draft": head})
    fit = real.json("fit", "tiny", "--memory", "16GiB")
    assert fit["method"] == "engine"
    assert fit["verdict"] == "fits"
    assert fit["draft_mib"] > head.stat().st_size / 2**20 + 1024
    assert "allowance" in fit["notes"][0]


def test_a_dry_run_whose_log_is_cut_short_is_run_again(real, tiny):
    """The real tool, with its log cut as a busy machine cuts it: five times, before the last size."""
    whole = real.json("fit", "tiny")["compute_mib"]
    cut = 'echo >>cuts; [ $(wc -l <cuts) -gt 5 ] || { "$REAL" "$@" 2>&1 | sed "/compute buffer/,\\$d" >&2; exit; }'
    with_dry_run(real, tiny, f'if [ "$1" = -m ]; then {cut}; fi')
    assert real.json("fit", "tiny")["compute_mib"] == whole


def test_mtp_keeps_a_state_for_each_of_three_tokens_unless_told_otherwise(project):
    shape = {"block_count": 5, "nextn_predict_layers": 1, "embedding_length": 4096, "vocab_size": 1024}
    shape |= {"attention.head_count": 32, "ssm.inner_size": 4096, "ssm.state_size": 128, "ssm.conv_kernel": 4}
    weights = write_sparse(project.path / "m.gguf", "qwen35", shape, {"output_norm.weight": (32,)})
    project.model("m", file=weights, ctx_size=4096, speculative="mtp")
    default = project.json("fit", "m", *SMALL_BOX)
    longer = project.json("fit", "m", *SMALL_BOX, "--set", "extra_args=--spec-draft-n-max 5")
    assert longer["draft_mib"] - default["draft_mib"] == pytest.approx(2 * default["state_mib"], abs=0.05)


@pytest.mark.alone
def test_the_weights_that_another_registrys_server_maps_are_not_available(project, tmp_path_factory):
    """The fake server logs a large mapping, which a real one could make only by reading that much."""
    mapped_mib = int(host_pool().available_mib / 2)
    fake_engine.install(project, env={"MAPPED_MIB": mapped_mib})
    project.json("serve", "fake")
    other = Project(tmp_path_factory.mktemp("other"))
    other.env = {"LOCAL_LLM_STATE_DIR": str(other.state), "LOCAL_LLM_CACHE_DIR": str(other.path)}
    other.model("m", file=dense_model(other.path)[0])
    there = other.json("fit", "m")
    # Other programs move the free memory between two readings, but by far less than the mapping.
    assert host_pool().available_mib - there["available_mib"] == pytest.approx(mapped_mib, rel=0.4)


def with_dry_run(real, tiny, script):
    """The real server, beside a llama-fit-params that runs `script` first. $REAL is the real tool."""
    (real.path / "llama-server").symlink_to(f"{tiny.bin_dir}/llama-server")
    tool = real.path / "llama-fit-params"
    tool.write_text(f'#!/bin/sh\nREAL="{tiny.bin_dir}/llama-fit-params"\n{script}\nexec "$REAL" "$@"\n')
    tool.chmod(0o755)
    real.engine("cpu", bin_dir=real.path)


@pytest.mark.parametrize(
    "said",
    ["", "  what():  failed to load model", "GGML_ASSERT(n_embd > 0) failed", "error loading model: no target_layers"],
    ids=["nothing", "only the abort", "an assertion", "a damaged file"],
)
def test_a_drafter_whose_dry_run_fails_for_no_harmless_reason_is_refused(real, tiny, said):
    with_dry_run(real, tiny, f'case "$2" in *dense*) echo "{said}" >&2; exit 134;; esac')
    real.model("tiny", speculative={"method": "draft", "draft": dense_model(real.path)[0]})
    assert "refuses its draft model" in real.error("serve", "tiny", code=3)["message"]
    assert not list(real.state.rglob("server.log"))


def test_a_dry_run_whose_log_always_ends_among_the_sizes_gives_none(real, tiny):
    cut = '"$REAL" "$@" 2>&1 | sed "/compute buffer/q" >&2; exit'
    with_dry_run(real, tiny, f'if [ "$1" = -m ]; then {cut}; fi')
    assert real.error("fit", "tiny", code=3)["cause"] == "dry_run_failed"


def test_the_reason_for_an_abort_is_read_at_the_first_try_on_a_busy_box(real, tiny):
    with_dry_run(real, tiny, 'if [ "$1" = -m ]; then echo >>tries; fi')
    real.model("tiny", file=dense_model(real.path, architecture="nonesuch")[0])
    busy = [subprocess.Popen(["sh", "-c", "while :; do :; done"]) for _ in range(2)]
    try:
        causes = [real.error("fit", "tiny", code=3)["cause"] for _ in range(3)]
    finally:
        for process in busy:
            process.kill()
            process.wait()
    assert causes == ["unknown_architecture"] * 3
    assert (real.path / "tries").read_text() == "\n" * 3


def test_weights_that_a_dry_run_does_not_report_are_still_counted(real, tiny):
    with_dry_run(real, tiny, 'if [ "$1" = -m ]; then "$REAL" "$@" | sed "s/^Host [0-9]*/Host 7/"; exit; fi')
    assert real.json("fit", "tiny")["weights_mib"] == pytest.approx(136.4, abs=0.1)


@pytest.mark.parametrize("flags", ["-ctv q8_0 -fa off", "--moe-cache-mib 100"])
def test_the_formula_refuses_what_the_engine_surely_would(entry, flags):
    assert entry.json("fit", "m", *SMALL_BOX, "--set", f"extra_args={flags}", code=1)["shortfall"]


def test_sampling_on_the_back_end_keeps_four_figures_for_each_token(entry):
    entry.model("m", n_parallel=64)
    without = entry.json("fit", "m", *SMALL_BOX)["need_mib"]
    assert entry.json("fit", "m", *SMALL_BOX, "--set", "extra_args=-bs")["need_mib"] == pytest.approx(without + 1)
