"""Exports, used as their routers would use them. llama-swap is not run: its commands are, behind a stand-in for it."""

import json
import os
import re
import shlex
import subprocess
from contextlib import closing, contextmanager
from pathlib import Path

import httpx
import jsonschema
import pytest
import yaml

from orchestrator.configs.preset import section
from orchestrator.engines.llama_cpp.build import flag_for_setting, words_for_setting
from orchestrator.errors import BadInput
from orchestrator.host.processes import wait_until
from tests.support import fake_engine
from tests.support.flags import meaning
from tests.support.llama_swap import LlamaSwap
from tests.support.models import dense_model
from tests.support.project import failing, free_port, reference


@contextmanager
def started(project, argv, env, port):
    def is_healthy():
        assert process.poll() is None, (project.path / "started.log").read_text()
        try:
            return httpx.get(f"http://127.0.0.1:{port}/health").is_success
        except httpx.TransportError:
            return False

    with (project.path / "started.log").open("w") as log:
        process = subprocess.Popen(argv, env=os.environ | env, stdout=log, stderr=log, cwd="/")
    try:
        assert wait_until(is_healthy, 120)
        yield f"http://127.0.0.1:{port}/v1"
    finally:
        process.terminate()
        process.wait(60)


def gate_at(project, url, name, reasoning, code=0):
    gate = [f"--set=gate.{key}={json.dumps(value)}" for key, value in project.tables["models"]["tiny"]["gate"].items()]
    return project.json("gate", "--url", url, "--model", name, "--reasoning", reasoning, *gate, code=code)


@pytest.fixture
def three(project):
    """Of 25, 25 and 49 GB, on an engine that is scripted."""
    fake_engine.install(project)
    del project.tables["models"]["fake"]
    for port, (name, layers) in enumerate({"a": 26, "b": 26, "c": 52}.items(), start=project.port):
        (file,) = dense_model(project.path / name, layers=layers, width=8192)
        project.model(name, engine="fake", file=file, port=port, ctx_size=1024, cache_ram_mib=0)
    return project


def test_only_what_has_passed_as_it_now_is_is_exported(project):
    fake_engine.install(project)
    del project.tables["models"]["fake"]
    project.env["FAULT"] = "instant"
    (file,) = dense_model(project.path)
    for name in ("passed", "changed", "failed", "new"):
        project.model(name, engine="fake", file=file, port=free_port(), ctx_size=4096, gate={"prompt_tokens": 800})
    project.model("failed", gate={"prompt_tokens": 800, "min_decode_tps": 1e12})
    for name in ("passed", "changed", "failed"):
        project.run("gate", name, code=int(name == "failed"))
    project.run("gate", "new", "--set", "threads=1")
    project.model("changed", ubatch_size=64)
    done = project.json("export", "--to", "preset")
    assert done["exported"] == re.findall(r"^\[(.*)\]", done["text"], re.MULTILINE) == ["passed"]
    assert [one["reason"].split()[2] for one in done["skipped"]] == ["changed", "not", "no"]
    for to in ("preset", "llama-swap"):
        marked = re.findall(r"NOT GATED: (\w+)", project.run("export", "--to", to, "--all").stdout)
        assert marked == ["changed", "failed", "new"]


def test_the_matrix_holds_the_sets_that_fit_and_the_file_is_valid(three):
    three.model("a", system_prompt='Be "brief".\n# really', api_key_env="MY_KEY", extra_args=["--tags", "${PORT} it's"])
    three.model("a-nothink", extends="a", reasoning="off")
    three.model("b-nothink", extends="b", reasoning="off", ctx_size=2048)
    three.env["HF_TOKEN"] = three.env["MY_KEY"] = "hunter2"
    for options in ([], ["--no-guard"]):
        done = three.json("export", "--to", "llama-swap", "--all", "--standalone", "--memory", "60GiB", *options)
        document = yaml.safe_load(done["text"])
        matrix = document["routing"]["router"]["settings"]["matrix"]
        sets = [[matrix["vars"][short] for short in text.split(" & ")] for text in matrix["sets"].values()]
        assert sets == done["sets"] == [["a", "b"], ["a", "b-nothink"], ["b", "b-nothink"], ["c"]]
        assert list(document["models"]["a"]["filters"]["setParamsByID"]) == ["a-nothink"]
        assert document["models"]["a"]["metadata"]["system_prompt"] == 'Be "brief".\n# really'
        assert document["healthCheckTimeout"] == 900
        assert "hunter2" not in done["text"]
        schema = json.loads(reference("configs/llama-swap/config-schema.json").read_text())
        jsonschema.Draft7Validator(schema).validate(document)
        for table in document["models"].values():  # the schema itself lets unknown keys through
            assert set(table) <= set(schema["properties"]["models"]["additionalProperties"]["properties"])


def test_a_file_has_models_alone_unless_it_stands_alone_and_says_what_that_costs(three):
    three.model("a", n_parallel=16)
    three.model("b", n_parallel=2, health_timeout_s=1500)
    done = three.json("export", "--to", "llama-swap", "--all", "--memory", "60GiB")
    document = yaml.safe_load(done["text"])
    assert list(document) == ["models"]
    assert [table["concurrencyLimit"] for table in document["models"].values()] == [16, 10, 1024]
    assert {table["unloadTimeout"] for table in document["models"].values()} == {200}
    for said in ("one at a time", "healthCheckTimeout: 1500"):
        assert said in done["text"] and said in " ".join(done["warnings"])


THEIRS = """
healthCheckTimeout: 900
groups:
  always: {members: [mine], persistent: true}
  quiet: {members: [c]}
models:
  c: {cmd: x}
  mine:
    cmd: x
    aliases: [gpt-4o]
    filters: {setParamsByID: {"${MODEL_ID}:low": {temperature: 0}}}
"""


def test_an_export_keeps_clear_of_the_file_beside_it(three):
    (three.path / "theirs.yaml").write_text(THEIRS)
    three.model("a", aliases=["gpt-4o", "mine:low", "free"])
    export = ["export", "--to", "llama-swap", "--all", "--memory", "40GiB", "--beside"]
    done = three.json(*export, "theirs.yaml")
    assert done["exported"] == ["a", "b"]
    assert "theirs.yaml has that name" in done["skipped"][0]["reason"]
    assert yaml.safe_load(done["text"])["models"]["a"]["aliases"] == ["free"]
    gpt, low, group = (warning for warning in done["warnings"] if "theirs.yaml" in warning)
    assert "gpt-4o" in gpt and "mine:low" in low and "group always" in group

    assert three.error(*export, "theirs.yaml", "--standalone", code=2)["cause"] == "usage"
    (three.path / "theirs.yaml").write_text("models: [c]")
    assert three.error(*export, "theirs.yaml", code=2)["cause"] == "bad_config"


def test_an_alias_that_would_stop_a_router_is_left_out(three):
    three.model("a", aliases=["both", "b", "own", "${x};"])
    three.model("b", aliases=["both"])
    swap = three.json("export", "a", "b", "--to", "llama-swap", "--all")
    assert [table.get("aliases") for table in yaml.safe_load(swap["text"])["models"].values()] == [["own"], None]
    preset = three.json("export", "a", "b", "--to", "preset", "--all")
    assert re.findall(r"^alias = (.*)", preset["text"], re.MULTILINE) == ["own"]
    for done in (swap, preset):
        assert re.findall(r"its alias (\S+) is left out", str(done["warnings"])) == ["both", "b", "${x};", "both"]


def test_a_model_that_does_not_fit_is_in_no_set_and_says_so(three):
    done = three.json("export", "--to", "llama-swap", "--all", "--memory", "40GiB")
    assert done["sets"] == [["a"], ["b"]]
    assert "does not fit" in yaml.safe_load(done["text"])["models"]["c"]["description"]


@pytest.mark.parametrize("options", ["llama-swap", "llama-swap --no-guard", "preset"])
def test_importing_an_export_gives_the_same_flags(three, options):
    (three.path / "g.gbnf").write_text("root ::= x")
    extra = ["--no-warmup", "-ot", r"blk\.(1|2)=CPU", "--tags", "a 'b' ${c}", "--grammar-file", "g.gbnf"]
    three.model("a", extra_args=extra, reasoning_effort="low", sampling={"temp": 0.5}, n_gpu_layers=3, mmap=False)
    three.model("a", aliases=["org/a"])
    three.model("a-nothink", extends="a", reasoning="off", aliases=["quick"])
    three.run("export", "a", "--all", "--output", "out", "--to", *options.split())
    engine = ["--engine", "fake"] * (options == "preset")  # which names no program
    assert three.json("import", "out", "--prefix", "back-", *engine)["imported"] == ["back-a", "back-a-nothink"]
    for name in ("a", "a-nothink"):
        before, after = (three.json("show", each)["argv"] for each in (name, f"back-{name}"))
        assert meaning(after) == meaning(before)
        assert after[0] == before[0]
        assert list(three.entry(f"back-{name}").aliases) == three.entry(name).served_names


def test_an_export_replaces_only_an_export(three):
    (three.path / "theirs.ini").write_text("[mine]")
    assert three.error("export", "--all", "--to", "preset", "-o", "theirs.ini", code=2)["cause"] == "exists"
    for _ in range(2):
        three.run("export", "--all", "--to", "preset", "-o", "ours.ini")


@pytest.mark.parametrize(
    "words", [["--tags", "a;b"], ["--tags", "a\n[b]"], ["--lora", "a", "--lora", "b"], ["-x", "1", "2"]]
)
def test_what_a_preset_cannot_say_is_refused(words):
    with pytest.raises(BadInput, match="preset cannot"):
        section("m", words, [])


def test_every_flag_of_the_real_server_is_spelled_and_typed_as_its_help_says(tiny):
    text = subprocess.check_output([Path(tiny.bin_dir, "llama-server"), "--help"], text=True, stderr=subprocess.DEVNULL)
    lines = re.findall(r"^((?:-[\w-]+,\s+)*-[\w-]+)( \S)?", text.replace("-----", ""), re.MULTILINE)
    assert len(lines) > 150
    exits = r"-h|--(?:help|usage|version|license|cache-list|completion-bash|list-devices|.*-default|fim-.*)|-cl"
    for spellings, value in lines:
        for flag in (flag for flag in re.split(r",\s+", spellings) if not re.fullmatch(exits, flag)):
            assert flag_for_setting(flag.lstrip("-")) in re.split(r",\s+", spellings)
            assert words_for_setting(flag.lstrip("-"), "1")[1:] == ["1"] * bool(value), flag


def test_the_real_router_serves_a_preset_and_passes_the_gate(puppet):
    puppet.model("tiny-nothink", aliases=["acme/Quick"])
    puppet.run("export", "--to", "preset", "--all", "--output", "models.ini")
    start = re.search(r"^;   (.*)", (puppet.path / "models.ini").read_text(), re.MULTILINE)[1]
    argv = [
        "env",
        *shlex.split(start.replace("THIS_FILE", str(puppet.path / "models.ini"))),
        "--port",
        str(puppet.port),
    ]
    with started(puppet, argv, {"LLAMA_CACHE": str(puppet.path / "empty")}, puppet.port) as url:
        for name, reasoning in (("tiny", "on"), ("acme/Quick", "off")):
            assert gate_at(puppet, url, name, reasoning)["passed"]


@pytest.mark.parametrize("guard", ["--guard", "--no-guard"])
def test_llama_swaps_command_starts_the_real_server_and_its_twin_does_not_think(puppet, guard):
    model = yaml.safe_load(puppet.run("export", "--to", "llama-swap", "--all", guard).stdout)["models"]["tiny"]
    port = free_port()
    argv, env = shlex.split(model["cmd"].replace("${PORT}", str(port))), dict(one.split("=", 1) for one in model["env"])
    request = {"model": model["useModelName"], "messages": [{"role": "user", "content": "Hello"}], "max_tokens": 24}
    with started(puppet, argv, env, port) as url:
        twins = ({}, model["filters"]["setParamsByID"]["tiny-nothink"])
        replies = [httpx.post(f"{url}/chat/completions", json=request | more, timeout=120).json() for more in twins]
        assert len(puppet.json("status")["servers"]) == (guard == "--guard")
    assert [bool(reply["choices"][0]["message"].get("reasoning_content")) for reply in replies] == [True, False]
    assert wait_until(lambda: not puppet.processes(), 20)


@pytest.mark.thorough
def test_a_twin_and_an_alias_pass_the_gate_behind_llama_swap(puppet):
    puppet.model("tiny", aliases=["acme/Old"])
    table = yaml.safe_load(puppet.run("export", "--to", "llama-swap", "--all", "--no-guard").stdout)["models"]["tiny"]
    argv = shlex.split(table["cmd"].replace("${PORT}", str(puppet.port)))
    with started(puppet, argv, {}, puppet.port) as url, closing(LlamaSwap("tiny", table, url)) as router:
        assert gate_at(puppet, router.url, "tiny-nothink", "off")["passed"]
        assert gate_at(puppet, router.url, "acme/Old", "on")["passed"]
        router.parameters.clear()  # the twin's name now reaches the model that thinks
        assert "reasoning" in failing(gate_at(puppet, router.url, "tiny-nothink", "off", code=1))
