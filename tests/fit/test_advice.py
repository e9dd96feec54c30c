"""Advice, taken and judged again."""

import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.engines.test_vllm_argv import QWEN3_8B
from tests.fit.test_sizing import ATTENTION, DELTA_NET
from tests.support.models import dense_model, safetensors_model, write_sparse
from tests.support.project import Project

PLACEMENTS = ["", "-ot ffn_.*=CPU", "-ot attn_q=CPU -ot ffn_up=CPU", "-ngl 5", "-ts 3,1", "-nkvo", "-cmoe", "-sm none"]
SHAPES = st.fixed_dictionaries(
    {
        "layers": st.integers(2, 40),
        "width": st.sampled_from([1024, 4096, 8192]),
        "experts": st.sampled_from([0, 4]),
        "ctx": st.sampled_from([8192, 262144]),
    }
)


def pieces_of(advice):
    """Each piece as the keys that it would have the user set."""
    keys = {"max_ctx": "ctx_size", "n_cpu_moe": "n_cpu_moe", "n_gpu_layers": "n_gpu_layers"}
    keys |= {"cache_ram_mib": "cache_ram_mib", "n_parallel": "n_parallel"}
    pieces = [{key: advice[name]} for name, key in keys.items() if advice[name] is not None]
    offered = [option["name"] for option in advice["kv_types"] if option["verdict"] != "no"]
    return pieces + [{"cache_type_k": name, "cache_type_v": name} for name in offered]


@settings(max_examples=60)
@given(SHAPES, st.lists(st.integers(2, 48), max_size=3), st.integers(2, 128), st.sampled_from(PLACEMENTS))
def test_no_advice_is_no_when_it_is_judged_again(shape, cards, host, placement):
    box = [f"--host-memory={host}GiB", *(f"--gpu={size}GiB" for size in cards)]
    with tempfile.TemporaryDirectory() as folder:
        project = Project(Path(folder))
        project.model("m", file=dense_model(project.path, **shape)[0], extra_args=placement)
        for piece in pieces_of(project.json("fit", "m", *box, code=(0, 1))):
            assert project.json("fit", "m", *box, *(f"--set={key}={value}" for key, value in piece.items()))


@pytest.fixture
def mixture(project):
    """54 GiB, nearly all of it experts."""
    weights = dense_model(project.path, layers=36, width=4096, experts=8, ctx=262144)[0]
    project.model("m", file=weights, ctx_size=32768)
    return project


def test_apply_is_not_offered_for_the_packaged_registry(project, monkeypatch):
    shipped = f"[models.m]\nfile = '{dense_model(project.path)[0]}'\nport = {project.port}\n"
    monkeypatch.setattr("orchestrator.app.project.shipped_for_this_box", lambda halo: shipped)  # ours needs the hub
    assert "--apply needs the entry in your own registry" in project.run("fit", "m", "--box", "gb10").stdout
    project.registry_path.write_text(shipped)
    assert "--apply writes it" in project.run("fit", "m", "--box", "gb10").stdout


def test_a_context_is_applied_only_as_far_as_the_card_holds_it(project):
    weights = dense_model(project.path, layers=64, width=8192, ctx=262144)[0]
    project.model("m", file=weights, ctx_size=4096, extra_args="-ot ffn_.*=CPU")
    assert project.json("fit", "m", "--box", "rtx5090", "--host-memory", "128GiB", "--apply")["verdict"] == "fits"
    assert 4096 < project.entry("m").ctx_size < 100_000


@pytest.mark.parametrize(("key", "greedier"), [("n_cpu_moe", -1), ("n_gpu_layers", 1)])
def test_the_advised_placement_is_the_greediest_that_fits(mixture, key, greedier):
    box = ("--gpu", "16GiB", "--host-memory", "128GiB")
    advised = mixture.json("fit", "m", *box, code=1)[key]
    assert mixture.json("fit", "m", *box, "--set", f"{key}={advised}")["verdict"] == "fits"
    assert mixture.json("fit", "m", *box, "--set", f"{key}={advised + greedier}", code=1)["verdict"] == "no"
    assert mixture.json("fit", "m", "--gpu", "16GiB", "--host-memory", "16GiB", code=1)[key] is None


def test_a_placement_is_advised_for_a_host_of_no_given_size_but_is_not_said_to_fit(mixture):
    advised = mixture.json("fit", "m", "--box", "rtx5090", code=1)["n_cpu_moe"]
    assert advised == mixture.json("fit", "m", "--box", "rtx5090", "--host-memory", "128GiB", code=1)["n_cpu_moe"]
    assert "The host must have room" in mixture.run("fit", "m", "--box", "rtx5090", code=1).stdout
    assert mixture.json("fit", "m", "--box", "rtx5090", "--set", f"n_cpu_moe={advised}", code=1)["verdict"] == "unknown"


@pytest.mark.parametrize("kind", ["llama.cpp", "vllm"])
def test_the_advised_slots_are_the_most_that_fit(project, kind):
    project.engine("e", kind=kind)
    if kind == "vllm":
        weights = safetensors_model(project.path / "m", QWEN3_8B, 16 * 2**30)
    else:
        metadata = ATTENTION | DELTA_NET | {"block_count": 64, "attention.head_count_kv": 2}
        metadata |= {"embedding_length": 4096, "vocab_size": 1024, "attention.head_count": 32}
        weights = write_sparse(
            project.path / "m.gguf", "qwen3next", metadata, {"blk.0.ffn_up.weight": (2**17, 3 * 2**16)}
        )
    project.model("m", engine="e", file=weights, ctx_size=16384, n_parallel=64)
    advised = project.json("fit", "m", "--box", "rtx5090", code=1)["n_parallel"]
    fit = project.json("fit", "m", "--box", "rtx5090", "--set", f"n_parallel={advised}")
    assert (fit["verdict"], fit["n_parallel"]) == ("fits", None)
    assert (
        project.json("fit", "m", "--box", "rtx5090", "--set", f"n_parallel={advised + 1}", code=(0, 1))["verdict"]
        != "fits"
    )


def test_a_flag_that_would_win_over_the_advice_is_named(mixture):
    mixture.model("m", extra_args="--gpu-layers 99 --keep 4")
    shown = mixture.run("fit", "m", "--box", "rtx5090", code=1).stdout
    assert shown.count("without --gpu-layers 99 in extra_args") == 1


@pytest.mark.parametrize(
    ("assignment", "code"),
    [
        ("env.CUDA_VISIBLE_DEVICES=0", 0),
        ("env.CUDA_VISIBLE_DEVICES=1", 1),
        ("env.CUDA_VISIBLE_DEVICES=1,7", 1),
        ("extra_args=-dev CUDA1", 1),
        ("extra_args=-dev CUDA2", 2),
        ("extra_args=-sm none -mg 2", 2),
    ],
)
def test_an_entry_chooses_among_planned_cards(mixture, assignment, code):
    assert mixture.json("fit", "m", "--gpu", "96GiB", "--gpu", "24GiB", "--set", assignment, code=code)


def test_a_choice_of_cards_for_another_machine_does_not_empty_a_planned_card(mixture):
    assert (
        mixture.json("fit", "m", "--box", "rtx5090", "--set", "env.CUDA_VISIBLE_DEVICES=3", code=1)["verdict"] == "no"
    )


def test_the_decode_ceiling_knows_that_the_experts_are_on_the_host(mixture):
    on_the_card = mixture.json("fit", "m", "--box", "rtx5090", code=1)
    on_the_host = mixture.json("fit", "m", "--box", "rtx5090", "--set", "n_cpu_moe=36", code=1)
    assert on_the_card["assumed_host_gb_s"] is None
    assert on_the_host["decode_ceiling_tps"] == pytest.approx(100 / 13.5, rel=0.05)


def test_a_glob_in_an_override_is_named(mixture):
    error = mixture.error("fit", "m", "--box", "rtx5090", "--set", "extra_args=-ot *exps=CPU", code=2)
    assert "not a regular expression" in error["message"]
