from pathlib import Path

import pytest

from orchestrator.engines.target import Target
from orchestrator.errors import BadInput
from tests.support.project import ROOT, load_registry

CLEAN = """# Modèles
[defaults]
flash_attn = "on"

[models."qwen3.5-27b"]
repo = "org/model"
quant = "Q4_K_M"
ctx_size = 131072
reasoning = "on"
extra_args = ["--chat-template-kwargs", '{"a": 1}', "--keep", "4"]
"""


@pytest.fixture
def load(tmp_path):
    def loaded(content):
        path = tmp_path / "models.toml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_registry(path)

    return loaded


@pytest.mark.parametrize(
    "variant",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r\n").encode("utf-16"),
        f"\ufeff{CLEAN}".encode("utf-16-be"),
        CLEAN.encode("cp1252"),
        CLEAN.replace("131072", '"128K"'),
        CLEAN.replace("131072", '"131,072"'),
        CLEAN.replace('reasoning = "on"', "reasoning = true").replace('flash_attn = "on"', 'flash_attn = "ON"'),
        CLEAN.replace('"qwen3.5-27b"', "qwen3.5-27b"),
        CLEAN.rpartition("extra_args")[0] + """extra_args = '''--chat-template-kwargs '{"a": 1}' --keep 4'''\n""",
        CLEAN.replace('"4"]', "4]"),
    ],
)
def test_files_as_people_save_them_give_the_clean_result(load, variant):
    assert load(variant).entries == load(CLEAN).entries


@pytest.mark.parametrize(
    ("text", "cause", "line", "hint"),
    [
        ('[models.a]\nfile = "x"\nctx_sise = 1', "unknown_key", 3, "Did you mean ctx_size?"),
        ('[models.a]\nfile = "x"\n\n[models.a.gaet]\nmax_tokens = 1', "unknown_key", 4, "Did you mean gate?"),
        ('[models.a]\nfile = "x"\n[models.a.gate]\nmax_token = 1', "unknown_key", 4, "Did you mean max_tokens?"),
        ('[model.a]\nfile = "x"', "unknown_key", 1, "Did you mean models?"),
        ('[models.a]\nfile = "x"\nport = "high"', "wrong_type", 3, "whole number"),
        ('[models.a]\nfile = "x"\nport = 70000', "wrong_type", 3, "65535"),
        ('[models.a]\nfile = "x"\nctx_size = true', "wrong_type", 3, "int"),
        ('[models.a]\nfile = "x"\nreasoning = "of"', "wrong_type", 3, "Did you mean off?"),
        ('[models.a]\nextends = "b"\n[models.b]\nextends = "a"', "cycle", 4, "Remove"),
        ('[models.base]\nfile = "x"\n[models.b]\nextends = "bsae"', "unknown_model", 4, "Did you mean base?"),
        ('[models.a]\nfile = "x"\n[models."a"]\nfile = "y"', "duplicate", 3, "rename"),
        ('[models.a]\nfile = "x"\nfile = "y"', "duplicate", 3, "rename"),
        ('[models."a.1"]\nfile = "x"\n[models.a.1]\nfile = "y"', "duplicate", 3, "rename"),
        ('[engines.spark]\nbin_dir = "b"\n[models.a]\nfile = "x"\nengine = "sprak"', "unknown_engine", 5, "spark?"),
        ('[engines.e]\ngit = "u"\ncommit = "master"', "bad_engine", 3, "hash"),
        ('[engines.e]\nkind = "vllm"\nimage = "vllm latest"', "bad_engine", 3, "DIGEST"),
        ('[engines.e]\ngit = "u"\nconda = "c"', "bad_engine", 1, "one of"),
        ('[models."../a"]\nfile = "x"', "bad_name", 1, "letters"),
        ("[models.a]\nport = 1", "no_weights", 1, "repo"),
        ('[models.a]\nfile = "C:\\Users\\me\\a.gguf"', "bad_toml", 2, "single quotes"),
        ('[models.a]\nfile = "D:\\new\\test.gguf"', "bad_value", 2, "single quotes"),
        ("[models.a]\nfile = \u201cx\u201d", "bad_toml", 2, "curly"),
    ],
)
def test_a_mistake_gets_its_line_and_a_fix(load, text, cause, line, hint):
    with pytest.raises(BadInput) as raised:
        load(text)
    assert raised.value.cause == cause
    assert f"models.toml:{line}:" in raised.value.message
    assert hint in raised.value.hint


def test_a_registry_over_the_limit_is_refused(load):
    with pytest.raises(BadInput, match="over the limit of 1 MiB"):
        load("#" * 2**20 + "\n")


def test_paths_start_at_the_registry(load, tmp_path):
    registry = load("[engines.e]\nbin_dir = '~/my bin'\n[models.a]\nfile = 'x'\nchat_template_file = 'modèle\\t.jinja'")
    assert registry.entry("a").chat_template_file == tmp_path / "modèle" / "t.jinja"
    assert registry.engines["e"].bin_dir == Path.home() / "my bin"


def test_inheritance_merges_tables_and_drops_the_parents_choice_of_weights(load):
    registry = load("""
[defaults]
gate = { max_tokens = 9 }
[models.a]
repo = "o/a"
file = "a.gguf"
revision = "r"
primary = true
[models.b]
extends = "a"
repo = "o/b"
quant = "Q8_0"
gate = { min_accuracy = 0.9 }
""")
    child = registry.entry("b")
    assert child.gate.max_tokens == 9
    assert child.gate.min_accuracy == 0.9
    assert child.file is None
    assert child.revision is None
    assert not child.primary


def test_a_name_brings_its_declared_twins_primary_first():
    registry = load_registry(ROOT / "models.toml")

    def names(*asked):
        return [model.name for model in registry.with_twins(list(asked))]

    assert names("deepseek-v4-flash") == ["deepseek-v4-flash-nothink", "deepseek-v4-flash"]
    assert names("deepseek-v4-flash-nothink") == ["deepseek-v4-flash-nothink"]
    assert names("gpt-oss-20b") == ["gpt-oss-20b"]
    assert Target(registry.entry("gpt-oss-20b-nothink")).knobs.reasoning == "off"


def test_the_halo_has_the_sparks_names_and_ports_less_the_deepseeks():
    spark, halo = (load_registry(ROOT / name).entries for name in ("models.toml", "models.halo.toml"))
    expected = {name: m.port for name, m in spark.items() if "deepseek" not in name and m.engine != "vllm"}
    assert {name: model.port for name, model in halo.items()} == expected
    assert {(model.ubatch_size, model.mmap) for model in halo.values()} == {(512, False)}
    assert "b10919" in halo["qwen3-8b"].engine_spec.archive["win-64"]
