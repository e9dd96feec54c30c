"""vLLM's pool, against what public logs show of real servers. The configurations hold their structure keys only.

The logs of Gemma 4 31B, Gemma 4 26B and Qwen3.6 35B are from a GB10, in jethac/dgx-spark-hijinks. That of MiniMax M2.7
is from two GB10s, in eugr/spark-vllm-docker#396.
"""

import json

import pytest

from tests.support.models import safetensors_model
from tests.support.project import reference

GIB = 2**30
GEMMA_4 = {"attention_k_eq_v": True, "head_dim": 256, "global_head_dim": 512, "sliding_window": 1024}
GEMMA_4 |= {"max_position_embeddings": 262144, "dtype": "bfloat16"}
GEMMA_4_31B = GEMMA_4 | {"num_attention_heads": 32, "num_key_value_heads": 16, "num_global_key_value_heads": 4}
GEMMA_4_31B |= {"layer_types": (["sliding_attention"] * 5 + ["full_attention"]) * 10}
GEMMA_4_31B |= {"hidden_size": 5376, "intermediate_size": 21504}
GEMMA_4_26B = GEMMA_4 | {"num_attention_heads": 16, "num_key_value_heads": 8, "num_global_key_value_heads": 2}
GEMMA_4_26B |= {"layer_types": (["sliding_attention"] * 5 + ["full_attention"]) * 5}
QWEN_3_5 = {"head_dim": 256, "full_attention_interval": 4, "mamba_ssm_dtype": "float32", "linear_conv_kernel_dim": 4}
QWEN_3_5 |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "linear_num_key_heads": 16}
QWEN_3_5 |= {"max_position_embeddings": 262144, "mtp_num_hidden_layers": 1}
QWEN_27B = QWEN_3_5 | {"num_hidden_layers": 64, "num_attention_heads": 24, "num_key_value_heads": 4}
QWEN_27B |= {"linear_num_value_heads": 48}
QWEN_35B = QWEN_3_5 | {"num_hidden_layers": 40, "num_attention_heads": 16, "num_key_value_heads": 2}
QWEN_35B |= {"linear_num_value_heads": 32}
ITS_DRAFTER = {"num_hidden_layers": 8, "num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128}
DEEPSEEK_V3 = {"num_hidden_layers": 61, "kv_lora_rank": 512, "qk_rope_head_dim": 64, "max_position_embeddings": 163840}
GLM_5 = DEEPSEEK_V3 | {"num_hidden_layers": 78, "index_head_dim": 128, "max_position_embeddings": 202752}
MINIMAX_M2 = {"num_hidden_layers": 62, "num_attention_heads": 48, "num_key_value_heads": 8, "head_dim": 128}
MINIMAX_M2 |= {"attn_type_list": [1] * 62, "max_position_embeddings": 196608}
NEMOTRON_H = {"hybrid_override_pattern": "MEM*EMEM*", "num_attention_heads": 32, "num_key_value_heads": 2}
NEMOTRON_H |= {"head_dim": 128, "mamba_num_heads": 64, "mamba_head_dim": 64, "ssm_state_size": 128, "n_groups": 8}
NEMOTRON_H |= {"conv_kernel": 4, "max_position_embeddings": 262144}
THE_REPORTS_FLAGS = "--max-model-len 8192 --kv-cache-dtype fp8_e4m3 --max-num-seqs 15"


def fit_of(project, config, flags, size_bytes=GIB, code=(0, 1), **keys):
    project.engine("v", kind="vllm", pip="vllm==0.33.0")
    project.model(
        "m", engine="v", file=safetensors_model(project.path / "m", config, size_bytes), extra_args=flags, **keys
    )
    return project.json("fit", "m", "--box", "gb10", code=code)


@pytest.mark.parametrize(
    ("config", "flags", "pool_gib", "logged_requests"),
    [
        (GEMMA_4_31B, "--max-model-len 8192 --kv-cache-dtype fp8_e4m3", 22.74, 15.26),
        (GEMMA_4_26B, "--max-model-len 8192 --max-num-batched-tokens 4096", 40.61, 35.75),
        (QWEN_27B, "", 46.26, 2.86),
        (DEEPSEEK_V3, "", 133.02, 12.41),
        (GLM_5, "-tp 8", 32.06, 1.70),
        (MINIMAX_M2, "-tp 2", 28.74, 1.22),
    ],
    ids=["sliding in fp8", "sliding", "hybrid", "latent", "sparse latent", "split in two"],
)
def test_a_pool_holds_the_requests_that_vllm_logged(project, config, flags, pool_gib, logged_requests):
    flags += f" --block-size 16 --kv-cache-memory-bytes {round(pool_gib * GIB)}"
    found = fit_of(project, {"text_config": config}, flags)
    assert found["pool_requests"] == pytest.approx(logged_requests, rel=0.02)


def test_a_hybrid_with_a_drafter_is_padded_as_its_log_shows(project):
    speculative = {
        "method": "draft",
        "tokens": 15,
        "draft": str(safetensors_model(project.path / "draft", ITS_DRAFTER)),
    }
    flags = f"--block-size 16 --kv-cache-memory-bytes {round(62.31 * GIB)}"
    assert fit_of(project, QWEN_35B, flags, speculative=speculative)["pool_requests"] == 4.71


@pytest.mark.parametrize("source", ["ours", "the report's"])
def test_gemma_4_fits_a_spark_within_a_tenth_of_its_real_pool(project, source):
    config = {"text_config": GEMMA_4_31B}
    if source != "ours":
        config = json.loads(reference("reports/gemma-4-31b.config.json").read_text())
    found = fit_of(project, config, THE_REPORTS_FLAGS, 62545461248)
    assert found["verdict"] == "fits"
    assert 22.4 <= found["kv_mib"] / 1024 <= 22.4 * 1.1


def test_a_utilisation_is_filled_and_the_pool_is_what_it_leaves(project):
    found = fit_of(project, GEMMA_4_31B, f"{THE_REPORTS_FLAGS} --gpu_memory_utilization=0.72", 62545461248)
    assert found["need_mib"] == pytest.approx((0.72 * 121.7 + 3) * 1024)  # its processes are outside the share
    assert 15.26 * 0.9 <= found["pool_requests"] <= 15.26
    assert "requests of 8,192 tokens" in found["notes"][0]
    assert "--kv-cache-memory-bytes" not in project.json("show", "m")["argv"]
    assert fit_of(project, GEMMA_4_31B, "--gpu-memory-utilization 0.97")["verdict"] == "no"


def test_a_utilisation_that_leaves_no_room_for_one_request_is_no_and_gets_a_context(project):
    found = fit_of(project, GEMMA_4_31B, "--gpu-memory-utilization 0.65", 62545461248, code=1)
    assert "a request of 262,144 tokens needs" in found["shortfall"]
    assert "a request of 262,144 tokens needs" in project.run("fit", "m", "--box", "gb10", code=1).stdout
    assert project.json("fit", "m", "--box", "gb10", "--ctx", found["max_ctx"])["verdict"] == "fits"
    assert project.json("fit", "m", "--box", "gb10", "--ctx", found["max_ctx"] + 1024)["verdict"] == "tight"
    assert "may not start" in project.run("fit", "m", "--box", "gb10", "--ctx", found["max_ctx"] + 1024).stdout
    assert fit_of(project, GEMMA_4_31B, "--gpu-memory-utilization 0.4", 62545461248)["verdict"] == "no"
    assert fit_of(project, QWEN_27B, "--gpu-memory-utilization 0.95 --kv-cache-memory-bytes 30G")["verdict"] == "no"


def test_an_automatic_context_takes_what_the_box_has_and_no_more(project):
    found = fit_of(project, MINIMAX_M2, "--max-model-len auto", 80 * GIB)
    assert found["verdict"] == "fits"
    assert found["pool_requests"] == 1
    assert found["headroom_mib"] < 10 * 1024
    assert fit_of(project, MINIMAX_M2, "--max-model-len auto", 120 * GIB)["verdict"] == "no"


@pytest.mark.parametrize("config", [QWEN_35B, NEMOTRON_H], ids=["gated delta net", "Mamba-2"])
def test_a_hybrid_is_sized_and_given_a_pool_for_its_states_too(project, config):
    found = fit_of(project, {"text_config": config}, "", ctx_size=4096, n_parallel=8)
    assert found["verdict"] == "fits"
    assert found["state_mib"] > 0
    assert found["pool_requests"] >= 8
    argv = project.json("show", "m")["argv"]
    given_mib = int(argv[argv.index("--kv-cache-memory-bytes") + 1]) / 2**20
    assert given_mib == pytest.approx(found["kv_mib"] + found["state_mib"], abs=0.02)


def test_what_changes_the_layout_changes_the_pool(project):
    def pool_mib(config, flags=""):
        found = fit_of(project, config, flags, ctx_size=65536, n_parallel=4)
        return found["kv_mib"] + found["state_mib"]

    assert pool_mib(QWEN_35B, "-sc.method mtp -sc.num_speculative_tokens=3") > 1.1 * pool_mib(QWEN_35B)
    assert pool_mib(GEMMA_4_26B, "--disable-hybrid-kv-cache-manager") > 5 * pool_mib(GEMMA_4_26B)
    assert pool_mib(GEMMA_4_26B | {"num_kv_shared_layers": 12}) == pytest.approx(0.6 * pool_mib(GEMMA_4_26B))
    assert pool_mib(DEEPSEEK_V3, "--hf-overrides.num_hidden_layers 122") == pytest.approx(2 * pool_mib(DEEPSEEK_V3))


def test_an_encoder_gets_room_and_quantised_weights_are_not_widened(project):
    config = {"text_config": GEMMA_4_26B, "vision_config": {"a": 1}, "quantization_config": {"quant_method": "awq"}}
    found = fit_of(project, config, "--dtype float32")
    assert found["weights_mib"] == 1024
    assert found["projector_mib"] > 0
    assert fit_of(project, config, "--language-model-only")["projector_mib"] == 0


@pytest.mark.parametrize("more", [{"compress_ratios": [4]}, {"mamba_d_state": 16}, {"layer_types": ["novel"]}])
def test_a_layout_that_is_not_known_is_unknown_unless_it_is_given_its_share(project, more):
    assert fit_of(project, MINIMAX_M2 | more, "")["verdict"] == "unknown"
    found = fit_of(project, MINIMAX_M2 | more, "--gpu-memory-utilization 0.5")
    assert found["verdict"] == "fits"
    assert found["pool_requests"] is None


@pytest.mark.parametrize(
    ("flags", "verdict", "reason"),
    [
        ("--kv-cache-memory-bytes 1G", "no", "a request of 262,144 tokens needs"),
        ("-tp 2", "no", "split over 2 GPUs, and this box has 1"),
        ("--tensor-parallel 5", "no", "24 attention heads"),
        ("--gpu-memory-util 0.99", "no", ""),
        ("--num-gpu-blocks-override 100000", "unknown", "--num-gpu-blocks-override"),
        ("--config flags.yaml", "unknown", "--config"),
        ("--enable-lora", "unknown", "adapters"),
    ],
)
def test_what_would_not_start_or_is_not_sized_never_fits(project, flags, verdict, reason):
    found = fit_of(project, QWEN_27B, flags, n_parallel=1)
    assert found["verdict"] == verdict
    assert reason in f"{found['shortfall']} {found['unknowns']}"


def test_it_is_placed_on_the_planned_card_that_it_chooses(project):
    fit_of(project, QWEN_27B, "", ctx_size=8192, env={"CUDA_VISIBLE_DEVICES": "1"})
    assert project.json("fit", "m", "--gpu", "80GiB", "--gpu", "4GiB", code=1)["pools"][0]["name"] == "GPU1"
    assert project.json("fit", "m", "--gpu", "4GiB", "--gpu", "80GiB")["verdict"] == "fits"


@pytest.mark.parametrize("cut", ["by a download", "by git-lfs"])
def test_weights_that_are_not_whole_get_no_verdict(project, cut):
    fit_of(project, QWEN_27B, "", ctx_size=8192)
    header = json.dumps({"__metadata__": {}, "w": {"data_offsets": [0, 4096]}}).encode()
    short = len(header).to_bytes(8, "little") + header + bytes(4095)
    (project.path / "m/model.safetensors").write_bytes(short if cut == "by a download" else b"version 1\noid sha256:0")
    assert project.error("fit", "m", "--box", "gb10", code=2)["cause"] == "missing_shard"
