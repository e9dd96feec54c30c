"""--set."""

import json
from pathlib import Path

import pytest

from orchestrator.engines.target import KINDS
from orchestrator.host.processes import wait_until
from orchestrator.registry.overrides import parse_overrides
from tests.support import fake_engine
from tests.support.project import statuses


@pytest.fixture
def fake(project):
    fake_engine.install(project)
    return project


def sets(*assignments):
    return [word for assignment in assignments for word in ("--set", assignment)]


@pytest.mark.parametrize(
    ("assignment", "keys"),
    [
        ("ctx_size=128K", {"ctx_size": 131072}),
        ("ctx_size=", {"ctx_size": None}),
        ("n_gpu_layers=all", {"n_gpu_layers": "all"}),
        ("mmap=off", {"mmap": False}),
        ("revision=1234567", {"revision": "1234567"}),
        ("system_prompt=[brief] a=b, c", {"system_prompt": "[brief] a=b, c"}),
        ("extra_args=--keep 4 -ot 'a b'", {"extra_args": ["--keep", "4", "-ot", "a b"]}),
        ('extra_args=["--keep", 4]', {"extra_args": ["--keep", "4"]}),
        ("chat_template_file=t.jinja", {"chat_template_file": "t.jinja"}),
        ("speculative=ngram", {"speculative": {"method": "ngram"}}),
        ("sampling={temp = 0.6}", {"sampling": {"temp": 0.6}}),
        ("gate.advisory=accuracy, context", {"gate": {"max_tokens": 9, "advisory": ["accuracy", "context"]}}),
        ("gate.max_tokens=", {"gate": None}),
        ("env.B=2", {"env": {"A": "1", "B": "2"}}),
        ("env.A=", {"env": None}),
        ("quant=Q8_0", {"quant": "Q8_0", "file": None}),
        ("engine=other", {"engine": "other"}),
    ],
)
def test_an_override_gives_what_the_same_edit_of_the_registry_gives(project, assignment, keys):
    project.engine("other", bin_dir="bin")
    project.model("m", repo="o/r", file="m.gguf", ctx_size=4096, env={"A": "1"}, gate={"max_tokens": 9})
    overridden = project.target("m", **parse_overrides([assignment])).entry
    project.model("m", **keys)
    assert overridden == project.entry("m")


@pytest.mark.parametrize(
    ("assignment", "cause", "advice"),
    [
        ("ctx_size", "usage", "ctx_size=32K"),
        ("system_prompt=\udcff", "usage", ""),
        ("ctx_sise=1", "unknown_key", "Did you mean ctx_size?"),
        ("gate.min_acuracy=", "unknown_key", "Did you mean min_accuracy?"),
        ("extends=other", "unknown_key", ""),
        ("gate.min_accuracy=50", "wrong_type", "<= 1"),
        ("gate.min_accuracy=nan", "wrong_type", ""),
        ("gate.corpus=edgr", "wrong_type", "Did you mean edgar?"),
        ("gate.prompt_tokens=1" + "0" * 400, "wrong_type", ""),
        ("gate.advisory=acuracy", "unknown_check", "Did you mean accuracy?"),
        ("port.number=1", "wrong_type", ""),
        ("engine=fak", "unknown_engine", "Did you mean fake?"),
        ("file=", "no_weights", "repo"),
        ("nodes=a,b", "no_equivalent", "rpc"),
        ("env.HF_TOKEN=hunter2", "bad_value", "Export it"),
        ("extra_args=--api-key hunter2", "bad_value", "api_key_env"),
    ],
    ids=lambda text: ascii(text[:30]),
)
def test_a_mistake_is_refused_before_anything_is_recorded(fake, assignment, cause, advice):
    error = fake.error("gate", "fake", "--set", assignment, code=2)
    assert error["cause"] == cause
    assert advice in error["hint"]
    assert "hunter2" not in json.dumps(error)
    assert not fake.state.exists()


@pytest.mark.parametrize("verb", ["show", "fit", "pull", "serve", "unit", "gate", "eval", "bench", "probe", "smoke"])
def test_every_verb_on_an_entry_checks_it(fake, verb):
    assert fake.error(verb, "fake", "--set", "ctx_sise=1", code=2)["cause"] == "unknown_key"


def test_it_reaches_the_fit_the_unit_and_a_tool(fake):
    assert fake.json("fit", "fake", *sets("ctx_size=16K"))["kv_mib"] == 2 * fake.json("fit", "fake")["kv_mib"]
    assert '"--set=system_prompt=100%% $$HOME"' in fake.json("unit", "fake", *sets("system_prompt=100% $HOME"))["unit"]
    run_dir = fake.json("run", "fake", *sets("system_prompt=Be brief."), "--", "true")["run_dir"]
    assert json.loads(Path(run_dir, "fake/endpoint.json").read_text())["system_prompt"] == "Be brief."


def test_serve_says_that_a_system_prompt_reaches_no_other_client(fake):
    assert "other clients must" in " ".join(fake.run("serve", "fake", *sets("system_prompt=Hi")).stderr.split())


def test_a_context_that_was_judged_with_overrides_is_never_written(fake):
    before = fake.registry_path.read_text()
    assert fake.error("fit", "fake", "--apply", *sets("cache_type_k=q4_0"), code=2)["cause"] == "usage"
    assert fake.registry_path.read_text() == before


# A value for each key that an engine lists, and other values that `extra_args` may then hold.
VALUES = {"ctx_size": 2048, "n_parallel": 3, "n_gpu_layers": 7, "flash_attn": "on", "batch_size": 99, "threads": 3}
VALUES |= {"ubatch_size": 33, "cache_type_k": "f32", "cache_type_v": "f32", "cache_ram_mib": 5, "mmap": False}
VALUES |= {"host": "127.0.0.2", "port": 81, "rpc": "127.0.0.1:1", "mmproj": "p.gguf", "chat_template_file": "t.jinja"}
VALUES |= {"reasoning": "off", "reasoning_budget": 7, "reasoning_format": "deepseek", "reasoning_parser": "qwen3"}
VALUES |= {"reasoning_effort": "low", "nodes": "127.0.0.1,b", "repo": "o/other", "file": "other", "quant": "Q2_K"}
VALUES |= {"sampling.temp": 0.25, "sampling.top_p": 0.5, "sampling.top_k": 3, "sampling.min_p": 0.125}
VALUES |= {"speculative.method": "mtp", "speculative.draft": "other.gguf", "speculative.tokens": 9, "n_cpu_moe": 2}
VALUES |= {"allowed_origins": "https://a.example", "tool_parser": "hermes", "node_env": {"127.0.0.1": {"A": "b"}}}
VALUES |= {"aliases": ["other"]}


@pytest.mark.parametrize(("kind", "key"), [(kind, key) for kind, engine in KINDS.items() for key in engine.keys])
def test_every_key_that_an_engine_lists_changes_its_launch(project, kind, key):
    project.engine("e", kind=kind)
    needs = {"reasoning_budget": {"reasoning_parser": "other"}, "node_env": {"nodes": ["127.0.0.1", "b"]}}
    needed = needs.get(key, {}) if kind == "vllm" else {}
    project.model("m", engine="e", repo="o/r", speculative={"method": "draft", "draft": "d.gguf"}, **needed)
    assert project.target("m", **{key: VALUES[key]}).command() != project.target("m").command()


@pytest.mark.parametrize(
    ("kind", "extra_args", "assignment", "wanted", "gone"),
    [
        ("llama.cpp", "--ctx-size 512 --keep 4", "ctx_size=2048", "-c 2048", "512"),
        ("llama.cpp", "--ctx-size=512 --keep 4", "ctx_size=", "--keep 4", "512"),
        ("llama.cpp", "--no-mmap", "mmap=true", "--load-mode mmap", "--no-mmap"),
        ("llama.cpp", "-rea off", "reasoning=on", "--reasoning on", "-rea off"),
        ("llama.cpp", "--spec-type ngram-simple --draft-max 4", "speculative=off", "--jinja", "--draft-max"),
        (
            "llama.cpp",
            """--chat-template-kwargs '{"reasoning_effort": "high", "a": 1}'""",
            "reasoning_effort=low",
            '"a"',
            "high",
        ),
        ("vllm", "--max_model_len 512", "ctx_size=2048", "--max-model-len 2048", "512"),
        (
            "vllm",
            """--override-generation-config '{"top_k": 3}'""",
            "sampling.temp=0.5",
            '3, "temperature": 0.5',
            "null",
        ),
    ],
)
def test_it_wins_over_extra_args(project, kind, extra_args, assignment, wanted, gone):
    project.engine("e", kind=kind)
    project.model("m", engine="e", repo="o/r", extra_args=extra_args)
    line = " ".join(project.target("m", **parse_overrides([assignment])).command().argv)
    assert wanted in line
    assert gone not in line


def test_it_is_recorded_and_never_reaches_the_card(fake):
    fake.model("fake", reasoning="on")
    fake.run("smoke", "fake", code=1)
    card = (fake.path / "cards/fake.md").read_text()

    waived = fake.json("smoke", "fake", *sets("gate.advisory=chat_template,reasoning", "ctx_size=4096"))
    assert waived["set"] == {"gate.advisory": "chat_template,reasoning", "ctx_size": "4096"}
    assert waived["cards"] == []
    assert json.loads(Path(waived["run_dir"], "run.json").read_text())["plan"]["overrides"] == waived["set"]
    assert json.loads(Path(waived["run_dir"], "fake/launch.json").read_text())["knobs"]["ctx_size"] == 4096
    assert "stays off the card" in fake.run("gate", "fake", *sets("reasoning=off")).stdout
    fake.run("card", "--check")
    assert (fake.path / "cards/fake.md").read_text() == card
    assert "card" not in fake.json("smoke", "fake", "--dry-run", *sets("threads=1"))["steps"]


def test_a_server_with_overrides_is_not_borrowed_for_the_plain_entry(fake):
    fake.run("serve", "fake", *sets("ctx_size=4096"))
    assert fake.json("status")["servers"][0]["set"] == {"ctx_size": "4096"}
    assert "it runs with -c 4096" in fake.error("gate", "fake", code=3)["message"]
    assert "already served" in fake.run("gate", "fake", *sets("ctx_size=4K", "gate.min_accuracy=1")).stderr


def test_a_resumed_or_detached_run_keeps_its_overrides(fake):
    fake.run("smoke", "fake", "--detach", *sets("env.FAULT=crash"))
    assert wait_until(lambda: not fake.processes(), 60)
    assert fake.error("smoke", "--resume", code=3)["cause"] == "out_of_memory"
    assert fake.error("smoke", "--resume", *sets("env.FAULT=none"), code=2)["cause"] == "configuration_changed"
    assert fake.json("smoke", "--resume", "--dry-run")["models"][0]["env"]["FAULT"] == "crash"
    assert not (fake.path / "cards").exists()


def test_only_the_gates_keys_can_be_set_for_a_url(project, scripted):
    flags = scripted().flags
    assert (
        statuses(project.json("gate", *flags, *sets("gate.min_decode_tps=1e12"), code=1))["decode_speed"] != "skipped"
    )
    assert "gate.KEY" in project.error("gate", *flags, *sets("ctx_size=1"), code=2)["hint"]
