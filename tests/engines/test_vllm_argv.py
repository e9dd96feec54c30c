import json

import pytest

from orchestrator.errors import BadInput

QWEN3_8B = {
    "model_type": "qwen3",
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "max_position_embeddings": 40960,
    "torch_dtype": "bfloat16",
}


@pytest.fixture
def qwen(project, hub):
    files = {name: project.path / name for name in ("config.json", "model.safetensors.index.json", "a.safetensors")}
    files["config.json"].write_text(json.dumps(QWEN3_8B))
    files["model.safetensors.index.json"].write_text(json.dumps({"weight_map": {"w": "a.safetensors"}}))
    with files["a.safetensors"].open("wb") as weights:
        weights.truncate(16 * 2**30)
    hub.publish("org/qwen", files | {"unused.safetensors": files["a.safetensors"]})
    project.engine("v", kind="vllm", pip="vllm==0.33.0")
    project.model(
        "q", engine="v", repo="org/qwen", ctx_size=32768, n_parallel=4, reasoning="on", reasoning_parser="qwen3"
    )
    return project


def value(argv, flag):
    return argv[argv.index(flag) + 1]


def test_the_cards_knobs_become_vllms(qwen):
    qwen.model("q", cache_type_k="fp8", reasoning_budget=256, sampling={"temp": 0.6}, speculative={"method": "ngram"})
    shown = qwen.json("show", "q")
    argv = shown["argv"]
    flags = ("--max-model-len", "--max-num-seqs", "--kv-cache-dtype", "--reasoning-parser", "--host")
    assert [value(argv, flag) for flag in flags] == ["32768", "4", "fp8", "qwen3", "127.0.0.1"]
    assert json.loads(value(argv, "--override-generation-config")) == {"temperature": 0.6}
    assert json.loads(value(argv, "--speculative-config"))["method"] == "ngram"
    assert "--enable-prompt-tokens-details" in argv
    assert shown["env"]["VLLM_NO_USAGE_STATS"] == "1"
    assert shown["env"]["VLLM_HOST_IP"] == "127.0.0.1"
    assert shown["request_fields"] == {"thinking_token_budget": 256}
    twin = qwen.json("show", "q-nothink")
    assert json.loads(value(twin["argv"], "--default-chat-template-kwargs")) == {"enable_thinking": False}
    assert twin["request_fields"] == {}


def test_memory_comes_from_the_plan_without_a_download(qwen, hub):
    fit = qwen.json("fit", "q", "--box", "gb10")
    assert fit["verdict"] == "fits"
    assert fit["weights_mib"] == 16 * 1024
    assert fit["kv_mib"] == pytest.approx(4 * 32768 * 36 * 2 * 8 * 128 * 2 / 2**20, rel=0.005)
    assert hub.sent_bytes < 2000
    qwen.model("q", ctx_size=1024)
    argv, fit = qwen.json("show", "q")["argv"], qwen.json("fit", "q", "--memory", "500GiB")
    assert int(value(argv, "--kv-cache-memory-bytes")) == fit["kv_mib"] * 2**20
    assert 0 < float(value(argv, "--gpu-memory-utilization")) < 1


def test_two_nodes_each_hold_half(qwen):
    alone = qwen.json("fit", "q", "--box", "gb10")
    qwen.model("q", nodes=["127.0.0.1", "spark-b"], env={"HF_TOKEN": "secret", "NOTE": "a b; c"})
    shared, shown = qwen.json("fit", "q", "--box", "gb10"), qwen.json("show", "q")
    assert shared["weights_mib"] == alone["weights_mib"] / 2
    assert shared["kv_mib"] == alone["kv_mib"] / 2
    assert [value(shown["argv"], flag) for flag in ("--nnodes", "--node-rank", "--tensor-parallel-size")] == [
        "2",
        "0",
        "2",
    ]
    remote = shown["remote_ranks"][0]["argv"]
    assert remote[0] == "ssh"
    assert remote[-2] == "spark-b"
    assert remote[-1].endswith("--node-rank 1 --headless")
    assert "'NOTE=a b; c'" in remote[-1]
    assert "secret" not in json.dumps(shown)


def test_an_image_runs_by_digest_with_the_key_passed_by_name(qwen):
    image = "vllm/vllm-openai@sha256:" + "a" * 64
    qwen.engine("v", kind="vllm", image=image)
    qwen.model("q", api_key_env="MY_KEY")
    command = qwen.target("q").command()
    assert command.argv[:2] == ["docker", "run"]
    assert value(command.argv, image) == "serve"
    assert "VLLM_API_KEY" in command.argv
    assert command.cleanup_argv == ["docker", "rm", "--force", value(command.argv, "--name")]


@pytest.mark.parametrize(
    "keys",
    [
        {"n_gpu_layers": 99},
        {"ubatch_size": 512},
        {"mmap": False},
        {"flash_attn": "on"},
        {"cache_type_k": "q4_0"},
        {"cache_type_k": "fp8", "cache_type_v": "f16"},
        {"rpc": ["127.0.0.1:1"]},
    ],
)
def test_a_knob_with_no_equivalent_is_an_error(qwen, keys):
    qwen.model("q", **keys)
    with pytest.raises(BadInput, match="no equivalent"):
        qwen.target("q")


def test_a_context_beyond_the_model_and_an_unknown_cache_are_caught_by_the_fit(qwen):
    qwen.model("q", ctx_size=100_000)
    assert qwen.error("fit", "q", code=2)["cause"] == "context_above_model_limit"
    (qwen.path / "config.json").write_text(json.dumps({"model_type": "novel"}))
    assert qwen.json("fit", "q", "--box", "gb10", code=1)["verdict"] == "unknown"
