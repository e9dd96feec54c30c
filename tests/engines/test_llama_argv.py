import json

import pytest

from orchestrator.engines.llama_cpp.argv import server_flags
from orchestrator.engines.llama_cpp.build import Build
from orchestrator.errors import BadInput
from tests.support.project import ROOT

THINKS = ["--chat-template-kwargs", '{"enable_thinking": true, "style": "terse"}']


def test_the_512k_recipe_has_its_sources_flags(project):
    shown = project.json("show", "deepseek-v4-flash-tq3", "--registry", ROOT / "models.toml")
    line = " ".join(shown["argv"])
    assert "--host 127.0.0.1 --port 8085 -c 524288 -np 1 -ngl 99 -fa on -b 4096 -ub 2048 -ctk q4_0 -ctv tq3_0" in line
    assert "--threads 20 --jinja --reasoning on --reasoning-budget 256 --reasoning-format deepseek" in line
    assert any("set commit or bin_dir" in note for note in shown["notes"])
    assert (
        project.error("pull", "deepseek-v4-flash-tq3", "--registry", ROOT / "models.toml", code=2)["cause"] == "no_pin"
    )


def test_extra_args_win_however_they_are_spelled(project):
    project.model(
        "m", file="m.gguf", ctx_size=4096, extra_args=["--ctx_size", "8192", "--parallel", "2", "--port", "9"]
    )
    target = project.target("m")
    knobs = target.knobs
    assert knobs.ctx_size == 8192
    assert knobs.ctx_per_slot == 4096
    assert knobs.port == 9
    assert "4096" not in target.command().argv


@pytest.mark.parametrize("switch", [THINKS, ["--reasoning", "on", "--reasoning-budget", "64"], ["-rea", "on"]])
def test_a_twins_own_reasoning_replaces_the_switches_it_inherits(project, switch):
    project.model("m", file="m.gguf", extra_args=switch)
    project.model("quiet", extends="m", reasoning="off")
    assert project.target("m").knobs.reasoning == "on"
    for name in ("quiet", "m-nothink"):
        flags = server_flags(project.entry(name), None, Build())
        assert flags.get("--reasoning") == "off"
        assert flags.get("--reasoning-budget") is None
        assert flags.json("--chat-template-kwargs") == ({"style": "terse"} if switch is THINKS else {})


def test_a_nothink_entry_that_thinks_is_an_error(project):
    project.model("m-nothink", file="m.gguf", extra_args=["--reasoning", "off", *THINKS])
    assert project.error("show", "m-nothink", code=2)["cause"] == "nothink_thinks"


def test_a_registry_with_no_engines_uses_the_users_build_unpinned(project, tiny):
    project.model("m", file=tiny.weights, ctx_size=0, extra_args=["--jinja", "--reasoning", "off"])
    project.env["LOCAL_LLM_LLAMA_BIN_DIR"] = tiny.bin_dir
    shown = project.json("show", "m")
    assert shown["reasoning"] == "off"
    assert shown["pin"].split()[0] == "unpinned"
    assert shown["argv"].count("--jinja") == 1
    assert project.json("fit", "m")["kv_mib"] == 180  # its own 8,192 tokens


def test_knobs_are_spelled_as_the_build_wants(project):
    project.model("m", file="m.gguf", mmap=False, reasoning="off", reasoning_effort="low")
    old = server_flags(project.entry("m"), None, Build("--no-mmap  do not map\n--reasoning-budget N  thinking\n"))
    new = server_flags(project.entry("m"), None, Build("-lm,   --load-mode MODE  how\n-rea,  --reasoning [on|off]\n"))
    assert "--no-mmap" in old.words
    assert old.get("--reasoning-budget") == "0"
    assert "--reasoning" not in old
    assert json.loads(old.get("--chat-template-kwargs")) == {"reasoning_effort": "low", "enable_thinking": False}
    assert new.get("--load-mode") == "none"
    assert new.get("--reasoning") == "off"
    assert "--no-mmap" not in new.words


@pytest.mark.parametrize(
    ("keys", "cause", "expected"),
    [
        ({"cache_type_v": "tq3_0"}, "bad_argument", "Unsupported cache type: tq3_0"),
        ({"extra_args": ["--bogus"]}, "bad_argument", "invalid argument: --bogus"),
        ({"extra_args": ["--draft-max", "4"]}, "bad_argument", "Replace it with --spec-draft-n-max"),
        ({"extra_args": ["--api-key", "secret"]}, "bad_argument", "api_key_env"),
        ({"chat_template_file": "absent.jinja"}, "missing_file", "absent.jinja"),
        ({"speculative": {"method": "dspark", "draft": "d.gguf"}}, "unsupported_speculation", "ngram"),
        ({"speculative": {"method": "mtp"}}, "unsupported_speculation", "no multi-token-prediction head"),
        ({"speculative": {"method": "draft"}}, "bad_speculation", "takes a draft model"),
    ],
)
def test_the_real_binary_refuses_before_any_load(real, keys, cause, expected):
    real.model("tiny", **keys)
    error = real.error("serve", "tiny", code=2)
    assert error["cause"] == cause
    assert expected in json.dumps(error)
    assert not list(real.state.rglob("server.log"))


def test_rpc_workers_are_passed_through_checked_and_warned_of(project, scripted):
    project.model("m", file="m.gguf", rpc=[f"127.0.0.1:{scripted().port}"])
    command = project.target("m").command()
    assert command.argv[command.argv.index("--rpc") + 1] == project.entry("m").rpc[0]
    assert "no authentication" in command.invocation.warnings[0]
    project.target("m").engine.check_peers(None, None, None)
    project.model("m", rpc=[f"127.0.0.1:{project.port}"])
    with pytest.raises(Exception, match="does not answer"):
        project.target("m").engine.check_peers(None, None, None)


def test_a_vllm_knob_is_an_error(project):
    project.model("m", file="m.gguf", nodes=["a", "b"])
    with pytest.raises(BadInput, match="has no nodes"):
        project.target("m")
