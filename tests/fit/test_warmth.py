"""`fit --depth`, on planned boxes and with no engine. test_real_warmth.py holds its counts to real servers."""

import pytest

from tests.support.conversations import small_dense, small_hybrid
from tests.support.models import dense_model, hybrid_model, safetensors_model

ROOMY = ("--memory", "64GiB")
LLAMA = {"num_hidden_layers": 8, "num_attention_heads": 8, "hidden_size": 1024, "max_position_embeddings": 32768}


@pytest.fixture
def big(project):
    """Its conversations take 128 KiB for each token, so just over 1 GiB at a depth of 8K."""
    project.engine("cpu", version="9222")
    (file,) = dense_model(project.path, layers=64, width=4096)
    project.model("big", engine="cpu", file=file, ctx_size=16384, n_parallel=1, port=project.port)
    return project


def warm(project, *arguments, code=0):
    return project.json("fit", *arguments, "--depth", "8K", code=code)


def test_the_advised_cache_is_the_smallest_that_keeps_one_more(big):
    answer = warm(big, "big", *ROOMY)
    assert (answer["depth"], answer["warm_conversations"]) == (8192, 7)
    assert answer["conversation_mib"] == pytest.approx(1024, abs=1)
    cache_mib = answer["one_more"]["set"]["cache_ram_mib"]
    assert (answer["one_more"]["warm_conversations"], answer["one_more"]["verdict"]) == (8, "fits")
    assert warm(big, "big", *ROOMY, "--set", f"cache_ram_mib={cache_mib}")["warm_conversations"] == 8
    assert warm(big, "big", *ROOMY, "--set", f"cache_ram_mib={cache_mib - 1}")["warm_conversations"] == 7
    said = " ".join(big.run("fit", "big", *ROOMY, "--depth", "8,192").stdout.split())
    assert "It keeps 7 unrelated conversations of 8K tokens warm" in said
    assert f"To keep 8, set cache_ram_mib = {cache_mib}; it then fits." in said


def test_the_advice_names_a_flag_that_would_win_over_it(big):
    big.model("big", extra_args=["-cram", "4096"])
    answer = warm(big, "big", *ROOMY)
    assert answer["warm_conversations"] == 3
    assert answer["one_more"]["take_out"] == ["-cram", "4096"]


def test_the_cache_is_the_one_that_a_launch_would_shrink_to_the_box(big):
    need_mib = warm(big, "big", *ROOMY)["need_mib"]
    answer = warm(big, "big", "--memory", f"{need_mib + 5000}MiB")
    assert "as if cache_ram_mib = 3584" in answer["notes"][-1]
    assert answer["warm_conversations"] == 3
    assert answer["one_more"]["verdict"] == "tight"


def test_what_does_not_fit_has_no_count(big):
    answer = warm(big, "big", "--memory", "4GiB", code=1)
    assert (answer["warm_conversations"], answer["one_more"]) == (None, None)
    assert "does not fit" in answer["warm_reason"]


@pytest.mark.parametrize("keys", [{"ctx_size": 8192}, {"n_parallel": 4}])
def test_a_depth_that_fills_a_requests_context_keeps_none(big, keys):
    big.model("big", **keys)
    answer = warm(big, "big", *ROOMY)
    assert answer["warm_conversations"] == 0
    assert "one request gets a context of" in answer["warm_reason"]
    big.model("big", **answer["one_more"]["set"])
    assert warm(big, "big", *ROOMY)["warm_conversations"] == answer["one_more"]["warm_conversations"] > 0


def test_no_context_is_advised_beyond_the_models_own(big):
    answer = big.json("fit", "big", *ROOMY, "--depth", "200K")
    assert (answer["warm_conversations"], answer["one_more"]) == (0, None)


def test_slots_that_share_too_small_a_context_keep_one_whatever_the_cache(big):
    big.model("big", n_parallel=None, ctx_size=12288)
    answer = warm(big, "big", *ROOMY)
    assert answer["warm_conversations"] == 1
    assert answer["one_more"]["set"] == {"n_parallel": 1}


@pytest.mark.parametrize(
    ("keys", "count"),
    [
        ({"extra_args": ["--no-cache-prompt"]}, 0),
        ({"extra_args": ["--no-cache-prompt", "--cache-prompt"]}, 7),
        ({"env": {"LLAMA_ARG_CACHE_PROMPT": "0"}}, 0),
        ({"extra_args": ["-sps", "0"], "n_parallel": None}, None),
        ({"kind": "embedding"}, None),
    ],
)
def test_settings_that_defeat_the_cache(big, keys, count):
    big.model("big", **keys)
    assert warm(big, "big", *ROOMY)["warm_conversations"] == count


def test_fewer_checkpoints_are_advised_where_a_larger_cache_would_not_fit(big):
    big.model("big", file=small_hybrid(big.path), cache_ram_mib=11)
    need_mib = warm(big, "big", *ROOMY)["need_mib"]
    answer = warm(big, "big", "--memory", f"{need_mib + 1024 + 13}MiB")
    assert answer["one_more"]["extra_args"] == ["--ctx-checkpoints", "4"]


def test_mtp_takes_as_much_from_a_file_as_from_the_models_own_layer(big):
    big.model("big", file=hybrid_model(big.path))
    plain_mib = warm(big, "big", *ROOMY)["conversation_mib"]
    big.model("big", speculative="mtp")
    own_mib = warm(big, "big", *ROOMY)["conversation_mib"]
    big.model("big", speculative={"method": "mtp", "draft": hybrid_model(big.path, "mtp", only_mtp=True)})
    assert warm(big, "big", *ROOMY)["conversation_mib"] == own_mib > plain_mib


def test_an_unknown_architecture_has_no_count(big):
    big.model("big", file=dense_model(big.path, "odd", architecture="odd")[0])
    answer = warm(big, "big", *ROOMY, code=1)
    assert answer["warm_conversations"] is None
    assert "odd" in answer["warm_reason"]


def test_each_model_has_its_own_count(big):
    big.model("short", extends="big", ctx_size=4096)
    file = small_dense(big.path)
    rows = warm(big, "--each", "big", "short", file, *ROOMY)["models"]
    assert [row["warm_conversations"] for row in rows[:2]] == [7, 0]
    assert rows[2]["warm_conversations"] == warm(big, file, *ROOMY)["warm_conversations"] > 1000
    said = big.run("fit", "--depth", "8K", *ROOMY).stdout
    assert "Warm at 8K" in said
    assert "short: It keeps no conversation" in said


@pytest.mark.parametrize("weights", ["o/r", "o/r:Q8_0"])
def test_a_repository_with_no_entry_is_counted_as_its_file_is(big, hub, weights):
    (file,) = dense_model(big.path / "published")
    hub.publish("o/r", {"m-Q8_0.gguf": file})
    count = warm(big, file, *ROOMY)["warm_conversations"]
    assert warm(big, weights, *ROOMY)["warm_conversations"] == count > 1
    assert warm(big, "--each", weights, *ROOMY)["models"][0]["warm_conversations"] == count
    assert f"It keeps {count} unrelated" in " ".join(big.run("fit", weights, "--depth", "8K", *ROOMY).stdout.split())


def test_a_neighbour_takes_room_from_the_cache(big):
    big.model("other", extends="big", port=big.port + 1, cache_ram_mib=0)
    box = ("--memory", f"{2 * warm(big, 'big', *ROOMY)['need_mib'] + 5000}MiB")
    assert warm(big, "big", *box)["warm_conversations"] == 7
    together = warm(big, "big", "other", *box)
    assert together["warm_conversations"] is None
    assert [model["warm_conversations"] for model in together["models"]] == [2, 1]


@pytest.mark.parametrize("depth", ["0", "-5", "deep", "1.5", "4GB", ""])
def test_a_bad_depth_is_refused(big, depth):
    assert "--depth" in big.error("fit", "big", f"--depth={depth}", code=2)["message"]


def test_a_what_if_has_no_conversations(big):
    assert "--depth" in big.error("fit", "--weights-size", "1GB", "--depth", "8K", code=2)["message"]


def on_vllm(project, config, *extra_args):
    project.engine("vllm", kind="vllm", version="0.32.0")
    folder = safetensors_model(project.path / "weights", LLAMA | config)
    project.model("v", engine="vllm", file=folder, ctx_size=16384, port=project.port, extra_args=extra_args)
    return warm(project, "v", "--box", "gb10")


def test_vllm_keeps_what_its_pool_holds_beside_one_block(project):
    """Each takes 256 MiB."""
    answer = on_vllm(project, {}, "--kv-cache-memory-bytes", str(2**30))
    assert answer["warm_conversations"] == 3
    assert on_vllm(project, {}, *answer["one_more"]["extra_args"])["warm_conversations"] == 4


def test_vllm_counts_a_sliding_layer_at_the_whole_depth(project):
    sliding = {"sliding_window": 512, "sliding_window_pattern": 2}
    assert on_vllm(project, sliding, "--kv-cache-memory-bytes", str(2**30))["warm_conversations"] == 3


def test_vllm_without_prefix_caching_keeps_none(project):
    answer = on_vllm(project, {}, "--no-enable-prefix-caching")
    assert answer["warm_conversations"] == 0
    assert answer["one_more"]["extra_args"] == ["--enable-prefix-caching"]


def test_vllm_has_no_count_for_a_recurrent_model(project):
    answer = on_vllm(project, {"layer_types": ["conv", "full_attention"] * 4, "conv_L_cache": 3})
    assert answer["warm_conversations"] is None
    assert "recurrent" in answer["warm_reason"]
