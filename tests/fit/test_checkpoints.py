"""The fit's figure for llama.cpp's checkpoints, against the sizes that real servers log."""

import re

import pytest

from orchestrator.engines.llama_cpp import formula
from orchestrator.engines.llama_cpp.build import Build
from orchestrator.engines.llama_cpp.saved import Habits
from orchestrator.fit.advice import WhatIf
from orchestrator.fit.sized import size_target
from orchestrator.host.box import this_box
from tests.support.builds import ON_BOTH_BUILDS, use_build
from tests.support.conversations import all_stay_warm, small_dense, small_hybrid, small_sliding
from tests.support.models import write_sparse

CHECKPOINTS = 32
DEPTH = 4000  # nearly the whole context
ROUNDING_MIB = 0.001  # of the log's figures
MTP = {"speculative": "mtp"}


def register(project, write_model, write_drafter=None, **keys):
    if write_drafter:
        keys["speculative"] = {"method": "draft", "draft": write_drafter(project.path)}
    keys = {"ctx_size": 4096, "n_parallel": 1, "threads": 1, "port": project.port} | keys
    project.model("small", engine="cpu", file=write_model(project.path), **keys)


def each_mib(project, *options, slots=1):
    return project.json("fit", "small", *options, code=(0, 1))["checkpoints_mib"] / (CHECKPOINTS * slots)


def largest_logged_mib(project):
    project.run("serve", "small")
    all_stay_warm(project.port, 1, DEPTH)
    project.run("stop", "small")
    (log,) = project.state.rglob("server.log")
    return max(map(float, re.findall(r"created context checkpoint.*size = ([\d.]+) MiB", log.read_text())))


@pytest.mark.parametrize(
    ("write_model", "keys", "logged_mib"),
    [
        (small_sliding, {}, 0.946),
        (small_sliding, {"n_parallel": None}, 4 * 1.262),
        (small_sliding, {"write_drafter": small_dense}, 2.937),
        (small_sliding, {"write_drafter": small_sliding}, 1.893),
        (small_sliding, {"extra_args": ["--swa-full"]}, 0),
        (small_sliding, {"extra_args": ["--ctx-checkpoints", "8"]}, 0.946 / 4),
        (small_hybrid, {}, 0.103),
        (small_hybrid, MTP, 1.151),
        (small_dense, {"write_drafter": small_sliding}, 0),
    ],
)
def test_a_build_that_is_not_known_gets_the_sizes_that_b9222_logs(project, write_model, keys, logged_mib):
    project.engine("cpu", version="9222")
    register(project, write_model, **keys)
    assert logged_mib - ROUNDING_MIB <= each_mib(project, "--box", "gb10") <= logged_mib * 1.05


def test_a_build_from_before_the_smaller_checkpoints_is_not_taken_to_have_them():
    assert Habits.of(Build("--checkpoint-min-step N    the least spacing")).saves_behind_the_window


@pytest.mark.parametrize(("window", "has_checkpoints"), [(128, True), (2**30, False)])
def test_an_unknown_architecture_has_checkpoints_if_its_window_can_slide(project, window, has_checkpoints):
    project.engine("cpu", version="9222")
    metadata = {"block_count": 2, "context_length": 8192, "embedding_length": 64, "attention.head_count": 1}
    metadata["attention.sliding_window"] = window
    register(project, lambda folder: write_sparse(folder / "odd.gguf", "odd", metadata, {"output_norm.weight": (64,)}))
    assert (each_mib(project, "--box", "gb10") > 0) == has_checkpoints


def thorough(*values):
    return pytest.param(*values, marks=pytest.mark.thorough)


@ON_BOTH_BUILDS
@pytest.mark.parametrize(
    ("write_model", "keys", "slots"),
    [
        (small_sliding, {"write_drafter": small_dense}, 1),
        thorough(small_sliding, {}, 1),
        thorough(small_sliding, {"n_parallel": None}, 4),
        thorough(small_sliding, {"n_parallel": 2, "ctx_size": 8192}, 2),
        thorough(small_sliding, {"write_drafter": small_sliding}, 1),
        thorough(small_hybrid, {}, 1),
        thorough(small_hybrid, MTP, 1),
        thorough(small_hybrid, {"write_drafter": small_hybrid}, 1),
    ],
)
def test_the_size_is_the_servers(real, build, write_model, keys, slots):
    use_build(real, build)
    register(real, write_model, **keys)
    logged_mib = largest_logged_mib(real)
    assert logged_mib - ROUNDING_MIB <= each_mib(real, slots=slots) <= logged_mib * 1.05


@pytest.mark.parametrize(("write_model", "logged_mib"), [(small_sliding, 0.946), (small_hybrid, 0.103)])
def test_an_architecture_that_only_the_engine_knows_errs_high(real, monkeypatch, write_model, logged_mib):
    monkeypatch.setattr(formula, "_KNOWN_ARCHITECTURES", ())
    register(real, write_model)
    assert logged_mib - 0.005 <= each_mib(real) <= logged_mib * 1.5  # the dry run rounds a state to 0.01 MiB


@ON_BOTH_BUILDS
def test_advice_searches_with_the_installed_builds_sizes(real, build):
    use_build(real, build)
    register(real, small_hybrid, **MTP)
    box = this_box()
    what_if = WhatIf(size_target(real.target("small"), box), box)
    assert what_if.estimate(ctx_size=32768).checkpoints_mib == what_if.exact(ctx_size=32768).checkpoints_mib
