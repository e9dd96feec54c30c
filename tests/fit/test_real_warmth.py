"""`fit --depth` against real servers, on which that many conversations then take turns."""

import pytest

from tests.engines.test_real_vllm import BIN_DIR, ON_ONE_CORE, ON_THE_CPU
from tests.support.builds import ON_BOTH_BUILDS, use_build
from tests.support.conversations import all_stay_warm, small_dense, small_hybrid, small_sliding
from tests.support.project import TEST_CACHE

FEW_CHECKPOINTS = ["--ctx-checkpoints", "4"]
NO_IDLE = ["--no-cache-idle-slots"]


def use(project, build, write_model, **keys):
    use_build(project, build)
    keys = {"ctx_size": 4096, "n_parallel": 1, "threads": 1, "port": project.port} | keys
    project.model("small", engine="cpu", file=write_model(project.path), **keys)


def stay_warm(project, conversations, depth, long_turns):
    project.run("serve", "small")
    try:
        return all_stay_warm(project.port, conversations, depth, long_turns)
    finally:
        project.run("stop", "small")


def assert_counted(project, depth, long_turns=1, short_by=0):
    """The server keeps as many as `fit` says, and no more than `short_by` beyond them."""
    answer = project.json("fit", "small", "--depth", depth, code=(0, 1))  # a cache with no cap is `unknown`
    count = answer["warm_conversations"]
    assert count > 0
    assert stay_warm(project, count, depth, long_turns), answer["warm_reason"]
    assert not stay_warm(project, count + short_by + 1, depth, long_turns), answer["warm_reason"]
    return answer


@ON_BOTH_BUILDS
def test_the_count_is_the_servers_and_the_advice_keeps_one_more(real, build):
    use(real, build, small_dense, cache_ram_mib=1)
    answer = assert_counted(real, 900)
    real.model("small", **answer["one_more"]["set"])
    assert stay_warm(real, answer["warm_conversations"] + 1, 900, 1)


@pytest.mark.thorough
@ON_BOTH_BUILDS
@pytest.mark.parametrize("extra_args", [[], ["--slot-prompt-similarity", "0.5"]])
def test_conversations_with_one_opening_are_parted_only_by_the_flag_that_is_advised(real, build, extra_args):
    use(real, build, small_dense, cache_ram_mib=0, n_parallel=3, ctx_size=6144, extra_args=extra_args)
    is_advised = "--slot-prompt-similarity 0.5 in" in real.run("fit", "small", "--depth", 1900).stdout
    real.run("serve", "small")
    assert all_stay_warm(real.port, 3, 1900, opening=600) == bool(extra_args) != is_advised


@pytest.mark.thorough
@ON_BOTH_BUILDS
@pytest.mark.parametrize("cache_ram_mib", [1, 3, 6])
@pytest.mark.parametrize("depth", [1000, 2200, 3500])
def test_depths_and_cache_sizes(real, build, depth, cache_ram_mib):
    use(real, build, small_dense, cache_ram_mib=cache_ram_mib)
    assert_counted(real, depth)


SLOTS = {
    "no cache": {"cache_ram_mib": 0},
    "no cap": {"cache_ram_mib": -1},
    "quantised": {"cache_type_k": "q8_0", "cache_type_v": "q8_0"},
    "split": {"n_parallel": 3, "ctx_size": 6144},
    "split, small cache": {"n_parallel": 3, "ctx_size": 6144, "cache_ram_mib": 1},
    "split, no cap": {"n_parallel": 2, "cache_ram_mib": -1},
    "split, idle kept": {"n_parallel": 3, "ctx_size": 6144, "extra_args": NO_IDLE},
    "shared": {"n_parallel": None},
    "shared, room for one": {"n_parallel": None, "ctx_size": 2048},
    "shared, no cache": {"n_parallel": None, "cache_ram_mib": 0},
    "shared, no cap": {"n_parallel": None, "cache_ram_mib": -1},
    "shared, idle kept": {"n_parallel": None, "ctx_size": 8192, "extra_args": NO_IDLE},
    "shared, idle kept, room for three": {"n_parallel": None, "extra_args": NO_IDLE},
}


@pytest.mark.thorough
@ON_BOTH_BUILDS
@pytest.mark.parametrize("keys", SLOTS.values(), ids=SLOTS)
def test_slots(real, build, keys):
    use(real, build, small_dense, **{"cache_ram_mib": 3} | keys)
    assert_counted(real, 1200)


LAYOUTS = {
    "hybrid": (small_hybrid, {"cache_ram_mib": 12}),
    "hybrid, few checkpoints": (small_hybrid, {"cache_ram_mib": 3, "extra_args": FEW_CHECKPOINTS}),
    "hybrid, shared": (small_hybrid, {"cache_ram_mib": 12, "n_parallel": None, "ctx_size": 8192}),
    "hybrid, MTP": (small_hybrid, {"cache_ram_mib": 8, "speculative": "mtp", "extra_args": FEW_CHECKPOINTS}),
    "sliding": (small_sliding, {"cache_ram_mib": 36}),
    "sliding, few checkpoints": (small_sliding, {"cache_ram_mib": 8, "extra_args": FEW_CHECKPOINTS}),
    "sliding, shared": (small_sliding, {"cache_ram_mib": 16, "n_parallel": None, "ctx_size": 8192}),
    "sliding, kept whole": (small_sliding, {"cache_ram_mib": 7, "extra_args": ["--swa-full"]}),
}


@pytest.mark.thorough
@ON_BOTH_BUILDS
@pytest.mark.parametrize(("write_model", "keys"), LAYOUTS.values(), ids=LAYOUTS)
def test_states_windows_and_checkpoints(real, build, write_model, keys):
    """The turns are many enough to leave every checkpoint. How many stay, and their size, vary a little."""
    use(real, build, write_model, **keys)
    assert_counted(real, 2400, long_turns=34, short_by=1)


@pytest.mark.thorough
@ON_BOTH_BUILDS
def test_a_drafters_cache_is_saved_too(real, build):
    drafter = {"method": "draft", "draft": small_dense(real.path, layers=1)}
    use(real, build, small_dense, cache_ram_mib=3, speculative=drafter)
    assert_counted(real, 1200)


@pytest.mark.thorough
@pytest.mark.vllm
@pytest.mark.xdist_group("vllm")
def test_vllm_keeps_what_its_pool_holds(real):
    (weights,) = (TEST_CACHE / "models/HuggingFaceTB/SmolLM2-135M-Instruct").glob("[0-9a-f]*")
    real.engine("vllm", kind="vllm", bin_dir=BIN_DIR, version="0.32.0")
    keys = {"ctx_size": 1024, "n_parallel": 2, "port": real.port, "extra_args": ON_THE_CPU} | ON_ONE_CORE
    real.model("small", engine="vllm", file=weights, **keys)
    assert_counted(real, 640, short_by=1)
