"""What vLLM takes beyond its weights and its pool, against the figures in public logs."""

import json

import pytest
from msgspec.structs import replace

from orchestrator.engines.flags import Flags
from orchestrator.engines.logs import LogFacts
from orchestrator.engines.sizing import Allowance
from orchestrator.engines.vllm import install, overhead
from orchestrator.engines.vllm.argv import canonical
from orchestrator.errors import Refused
from orchestrator.fit.sized import named_box, size_target
from orchestrator.fit.verdict import audit, judge
from tests.engines.test_vllm_argv import QWEN3_8B, value
from tests.fit.test_vllm_pools import GEMMA_4_31B, GIB, QWEN_27B
from tests.support.models import safetensors_model
from tests.support.project import reference

QWEN3_06B = {"hidden_size": 1024, "intermediate_size": 3072, "vocab_size": 151936}
QWEN_8B = QWEN3_8B | {"vocab_size": 151936}
LLAMA_70B = {"hidden_size": 8192, "intermediate_size": 28672, "vocab_size": 128256}
GPT_OSS = {"hidden_size": 2880, "intermediate_size": 2880, "vocab_size": 201088}
GEMMA_31B = GEMMA_4_31B | {"vocab_size": 262144}
GEMMA_26B = {"hidden_size": 2816, "intermediate_size": 2112, "vocab_size": 262144}
QWEN_35B = {"hidden_size": 2048, "moe_intermediate_size": 512, "num_experts_per_tok": 8, "vocab_size": 248320}
HYBRID = QWEN_27B | {"hidden_size": 5120, "intermediate_size": 17408, "vocab_size": 248320, "vision_config": {"a": 1}}
HYBRID_BYTES = 26_381_249_312
ON_A_5090 = "--kv-cache-dtype fp8 --enforce-eager --max-model-len 32768"
CARD = named_box("rtx5090", {})
GB10 = named_box("gb10", {})


def entry(project, config, flags="", size_bytes=GIB, **keys):
    project.engine("v", kind="vllm", pip="vllm==0.33.0")
    weights = safetensors_model(project.path / "m", config, size_bytes)
    project.model("m", engine="v", file=weights, extra_args=flags, **keys)


def fit_on(project, *box):
    return project.json("fit", "m", *box, code=(0, 1))


def pool_of(fit, name):
    return next(pool for pool in fit["pools"] if pool["name"] == name)


@pytest.mark.parametrize(
    ("box", "config", "flags", "slots", "batch_tokens", "with_encoder", "logged_gib"),
    [
        # An RTX A5000, in LMCache/LMCache#3430.
        (CARD, QWEN_8B, "", 256, 8192, False, 1.36),
        # H100s, in llm-d/llm-d-benchmark.
        (CARD, QWEN3_06B, "", 1024, 8192, False, 5.79),
        (CARD, LLAMA_70B, "", 1024, 8192, False, 5.58),
        (CARD, GPT_OSS, "", 1024, 8192, False, 8.54),
        # GB10s, in jethac/dgx-spark-hijinks.
        (GB10, GEMMA_31B, "", 256, 2048, False, 5.5),
        (GB10, GEMMA_26B, "", 256, 4096, True, 6.7),
        (GB10, QWEN_35B, "-sc.num_speculative_tokens 15", 128, 65536, True, 18.1),
    ],
)
def test_the_range_holds_each_log(box, config, flags, slots, batch_tokens, with_encoder, logged_gib):
    flags = Flags(flags.split(), canonical, "a test").folded()
    ours = overhead.within_the_share(
        config, flags, box, slots=slots, batch_tokens=batch_tokens, with_encoder=with_encoder
    )
    assert ours.low <= logged_gib * 1024 <= ours.high
    assert ours.high - logged_gib * 1024 < 3 * 1024


def test_the_ranges_hold_what_is_gone_before_vllm_measures():
    """The context is an H100's, in llm-d/llm-d-benchmark. The processes are a GB10's, in llamastash/llamastash#81."""
    alone = Flags([], canonical, "a test")
    context = overhead.beside_the_share(alone, CARD)
    assert context.low <= 0.5 * 1024 <= 0.61 * 1024 <= context.high
    assert overhead.beside_the_share(alone.then("-tp", 2), CARD).high >= 1.54 * 1024
    processes = overhead.on_the_host(alone, 1)
    assert processes.low <= 2.6 * 1024 <= 2.7 * 1024 <= processes.high


@pytest.mark.parametrize("source", ["ours", "the recipe's"])
def test_a_hybrid_that_runs_on_a_5090_is_launched_there(project, source):
    config = HYBRID
    if source != "ours":
        config = json.loads(reference("failures/hybrid-27b.config.json").read_text())
    entry(project, config, ON_A_5090, HYBRID_BYTES)
    fit = project.json("fit", "m", "--box", "rtx5090")
    assert fit["verdict"] == "tight"
    assert 1 <= fit["pool_requests"] <= 91_022 / 32768


@pytest.mark.parametrize(("utilisation", "passes"), [(0.8, False), (0.9, True), (0.95, True), (0.99, False)])
def test_it_passes_at_the_utilisations_that_people_give_a_5090(project, utilisation, passes):
    entry(project, HYBRID, f"{ON_A_5090} --gpu-memory-utilization {utilisation}", HYBRID_BYTES, n_parallel="auto")
    assert (fit_on(project, "--box", "rtx5090")["verdict"] in ("fits", "tight")) == passes


@pytest.mark.parametrize("flags", ["", "--gpu-memory-utilization 0.92"])
def test_advice_rests_on_the_high_end(project, flags):
    entry(project, HYBRID, f"{ON_A_5090} {flags}", HYBRID_BYTES, n_parallel=1)
    advised = fit_on(project, "--box", "rtx5090")["max_ctx"]
    fit = fit_on(project, "--box", "rtx5090", "--ctx", advised)
    assert advised < 91_022
    assert (fit["headroom_mib"] >= 1024, fit["doubt"]) == (True, None)


def test_between_the_ends_a_card_is_tried_and_shared_memory_is_not(project):
    def verdicts(box):
        by_size = {}
        for half_gib in range(2 * 18, 2 * 112):
            with (project.path / "m/model.safetensors").open("wb") as weights:
                weights.truncate(half_gib * GIB // 2)
            fit = judge([size_target(target.varied(), box).sizing], box)
            pool = fit.pools[0]
            fitting_ends = sum(pool.available_mib - mib >= 1024 for mib in (pool.least_need_mib, pool.need_mib))
            by_size.setdefault(fitting_ends, set()).add((fit.verdict, fit.may_launch))
        return by_size

    entry(project, QWEN_8B, ctx_size=4096)
    target = project.target("m")
    roomy = {("fits", True), ("tight", True)}
    assert verdicts(CARD) == {2: roomy, 1: {("tight", True)}, 0: {("no", False)}}
    assert verdicts(GB10) == {2: roomy, 1: {("unknown", False)}, 0: {("no", False)}}


def test_a_small_model_is_not_launched_into_shared_memory_that_only_its_low_end_fits(project):
    entry(project, QWEN_8B, ctx_size=1024)
    box = named_box("gb10", {})
    sizing = size_target(project.target("m"), box).sizing
    nearly_full = replace(box, host=replace(box.host, available_mib=sizing.need_mib))
    assert not judge([sizing], nearly_full).may_launch


def test_the_range_is_shown(project):
    entry(project, QWEN_8B, size_bytes=107 * GIB, ctx_size=4096)
    fit = fit_on(project, "--box", "gb10")
    shown = project.run("fit", "m", "--box", "gb10", code=1).stdout
    assert f"{fit['least_need_mib'] / 1024:.1f} GiB to {fit['need_mib'] / 1024:.1f} GiB" in shown
    assert "Only the low end" in shown


def test_vllm_gets_the_pool_of_one_card_and_a_utilisation_that_its_check_passes(project):
    entry(project, QWEN_8B, "--kv-offloading-size 2", 29 * GIB, ctx_size=4096)
    target = project.target("m")
    sizing = size_target(target, CARD).sizing
    assert sizing.card_mib[0] > CARD.cards[0].available_mib - 1024
    argv = target.command(allowance=Allowance.on(CARD, sizing)).argv
    assert int(value(argv, "--kv-cache-memory-bytes")) == (sizing.kv_mib - 2048) * 2**20
    assert 0.9 < float(value(argv, "--gpu-memory-utilization")) < 30.83 / 31.84  # what an idle 5090 shows to vLLM
    log = LogFacts(engine="vllm", weights_mib=29 * 1024, kv_mib=sizing.kv_mib - 2048, compute_mib=520)
    assert [each.within_tolerance for each in audit(sizing, log, str)] == [True] * 3


def test_slots_share_one_context_unless_their_number_is_given(project):
    entry(project, QWEN_8B, ctx_size=32768)
    assert 1 < fit_on(project, "--box", "gb10")["pool_requests"] < 1.2
    assert fit_on(project, "--box", "gb10", "--set", "n_parallel=4")["pool_requests"] == pytest.approx(4, abs=0.01)


def test_a_hybrid_needs_a_block_for_each_slot_and_is_advised_fewer(project):
    """vLLM logged 939 blocks in this pool."""
    entry(project, QWEN_27B, f"--block-size 16 --kv-cache-memory-bytes {round(46.26 * GIB)}", n_parallel=1200)
    fit = fit_on(project, "--gpu", "96GiB")
    assert fit["verdict"] == "no"
    assert "1,200 parallel requests need" in fit["shortfall"]
    assert fit["n_parallel"] == pytest.approx(939, rel=0.06)


@pytest.mark.parametrize(
    ("flags", "low_gib", "high_gib"),
    [
        ("--cpu-offload-gb 14", 14, 28),
        ("--cpu_offload_g=14", 14, 28),
        ("--offload-group-size 4 --offload-num-in-group 2", 8.84, 17.68),
        ("--kv-offloading-size 10", 10, 20),
        ("--swap-space 16", 0, 16),
        ("--enable-sleep-mode", 0, 20),
        ("--enable-lora --max-lora-rank 256 --max-cpu-loras 8", 11.25, 22.5),
        ("--api-server-count 9", 4, 12),
    ],
)
def test_what_lands_on_the_host_is_judged_there(project, flags, low_gib, high_gib):
    box = ("--gpu", "32GiB", "--host-memory", "8GiB")
    entry(project, QWEN_8B, size_bytes=20 * GIB, ctx_size=4096)
    before = pool_of(fit_on(project, *box), "memory")
    project.model("m", extra_args=flags)
    fit = fit_on(project, *box)
    host = pool_of(fit, "memory")
    added_gib = [(host[key] - before[key]) / 1024 for key in ("least_need_mib", "need_mib")]
    assert added_gib == pytest.approx([low_gib, high_gib], abs=0.01)
    assert (before["verdict"], fit["verdict"]) == ("fits", "no" if low_gib > 5 else "unknown")
    assert fit_on(project, "--gpu", "32GiB")["verdict"] == "unknown"
    assert fit_on(project, "--gpu", "32GiB", "--host-memory", "64GiB")["verdict"] == "fits"


def test_offloaded_weights_leave_the_card_unless_only_some_may_match(project):
    box = ("--gpu", "24GiB", "--host-memory", "64GiB")
    entry(project, QWEN_8B, "--cpu-offload-gb 14", 30 * GIB, ctx_size=4096)
    fit = fit_on(project, *box)
    assert (fit["verdict"], pool_of(fit, "GPU0")["parts"]["weights"]) == ("fits", 16 * 1024)
    project.model("m", extra_args="--cpu-offload-gb 14 --cpu-offload-params experts")
    assert fit_on(project, *box)["verdict"] == "tight"
    project.model("m", extra_args="--cpu-offload-gb lots")
    assert "number of GiB" in project.error("fit", "m", *box, code=2)["message"]


def test_another_node_must_have_room_on_its_cards_and_on_its_host(project, monkeypatch):
    """The other node's answers are scripted, since there is no second machine with a card."""
    entry(project, QWEN_8B, "--cpu-offload-gb 10", 60 * GIB, ctx_size=4096, nodes=["127.0.0.1", "b"])
    target = project.target("m")
    sizing = size_target(target, CARD).sizing
    for name in ("_require_way_back", "_require_pin", "_require_weights"):
        monkeypatch.setattr(install, name, lambda *_: None)

    def check(host_gib, card_gib):
        answer = [f"MemAvailable: {host_gib * 2**20} kB", str(card_gib * 1024)]
        monkeypatch.setattr(install, "run_on_node", lambda *_: answer)
        target.engine.check_peers(target.weights, None, sizing)

    check(32, 31)
    for host_gib, card_gib in ((8, 31), (64, 16), (32, 0)):
        with pytest.raises(Refused, match="its share is"):
            check(host_gib, card_gib)


def test_the_cache_of_images_grows_on_the_host(project):
    entry(project, HYBRID, "--mm-processor-cache-gb 200", ctx_size=4096)
    fit = fit_on(project, "--box", "gb10")
    assert (fit["verdict"], fit["media_cache_mib"], fit["cache_ram_mib"]) == ("tight", 200 * 1024, None)
    assert fit_on(project, "--box", "rtx5090")["verdict"] == "unknown"


@pytest.mark.parametrize(
    ("more", "flags"),
    [
        ({}, "--kv-transfer-config.kv_connector LMCacheConnectorV1"),
        ({}, "--kv-offloading-size 1 --kv-offloading-backend lmcache"),
        ({}, "--mm-ipc-gpu-memory-gb 2"),
        ({}, "--device-ids 1"),
        ({}, "--speculative-model org/draft"),
        ({"speculators_config": {"algorithm": "eagle3"}}, ""),
        ({"ple_layer_ids": [1]}, ""),
    ],
)
def test_what_we_cannot_size_is_unknown(project, more, flags):
    entry(project, QWEN_8B | more, flags, ctx_size=4096)
    assert fit_on(project, "--gpu", "32GiB", "--gpu", "1GiB")["verdict"] == "unknown"
