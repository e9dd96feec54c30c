"""The verb `clients`, on the real engine."""

import json
import re
import signal
from pathlib import Path

import pytest

from orchestrator.app.clients import stand_in
from orchestrator.endpoint.client import Client
from orchestrator.endpoint.reply import Endpoint
from orchestrator.host.processes import wait_until
from tests.support.builds import ON_BOTH_BUILDS, use_build
from tests.support.models import dense_model
from tests.support.project import ROOT
from tests.support.puppet import write_puppet

TEMPLATE = ROOT / "tests/support/chatml-tools.jinja"
PI = ("--client", "pi")


def stand_in_folders(project):
    return list((project.path / "cache").glob("stand-in-*"))


def test_a_broken_client_gives_exit_1_and_nothing_is_left_or_recorded(real):
    real.model("tiny", chat_template_file=TEMPLATE, ctx_size=8192, n_parallel=1)
    shown = real.run("clients", "tiny", "--client", "claude-code,pi", code=1).stdout
    assert re.search(r"claude-code .* broken +1\d,\d\d\d\npi .* works", shown)
    assert "but a slot has 8,192" in shown
    assert "Not tested: " in shown
    assert not real.processes()
    assert not stand_in_folders(real)
    assert not (real.path / "cards").exists()
    assert not (real.state / "runs").exists()


def test_weights_on_a_hub_give_their_template_and_vocabulary_and_are_not_downloaded(real, hub, tiny):
    real.tables["defaults"] = {"engine": "cpu"}
    real.model("tiny")
    hub.publish("org/small", {"small-Q8_0.gguf": Path(tiny.weights)})
    answer = real.json("clients", "org/small:Q8_0", *PI, code=1)
    (pi,) = answer["clients"]
    assert "dropped_tool" in [problem["kind"] for problem in pi["problems"]]  # SmolLM2's own template has no tools
    assert 500 < pi["opening_tokens"] < 700
    assert hub.sent_bytes < 10e6


@pytest.mark.parametrize(
    ("keys", "slot_tokens"),
    [
        ({"ctx_size": 8192, "n_parallel": 2}, 4096),
        ({"ctx_size": 8192, "n_parallel": 2, "extra_args": ["--kv-unified"]}, 8192),
        ({"ctx_size": 65536, "n_parallel": 1}, 8192),  # the model's own limit
        ({"ctx_size": None, "n_parallel": 1, "env": {"LLAMA_ARG_CTX_SIZE": "2048"}}, 2048),
    ],
)
def test_a_slot_is_what_the_engine_would_make_it(real, keys, slot_tokens):
    real.model("tiny", **keys)
    with stand_in(real.target("tiny")) as standing:
        assert standing.slot_tokens == slot_tokens


def test_the_stand_in_has_the_entrys_template_and_nothing_that_loads_or_opens(real):
    drafter = write_puppet(real.path / "drafter.gguf")
    real.model("tiny", host="0.0.0.0", api_key_env="UNSET_KEY", n_gpu_layers=99, cache_type_k="q8_0")
    real.model("tiny", speculative={"method": "draft", "draft": drafter}, extra_args=["--log-file", "own.log"])
    real.model("tiny", chat_template_file=None, env={"LLAMA_ARG_CHAT_TEMPLATE_FILE": TEMPLATE})
    with stand_in(real.target("tiny")) as standing:
        assert "get_weather" in standing.facts.chat_template
        (server,) = [process for process in real.processes() if process.has("-m")]
        words = " ".join(server.cmdline)
    assert "--host 127.0.0.1" in words
    assert "-ngl 0" in words
    assert not re.search(rf"drafter|q8_0|--port {real.port}", words)
    assert not (real.path / "own.log").exists()


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_no_ending_leaves_a_process_or_a_file(real, ending):
    command = real.start("clients", "tiny")
    assert wait_until(lambda: any(process.has("--no-warmup") for process in real.processes()), 60)
    assert stand_in_folders(real)
    command.send_signal(ending)
    command.wait()
    assert wait_until(lambda: not real.processes() and not stand_in_folders(real), 20), real.processes()


def test_what_can_have_no_stand_in_is_unknown_with_the_way_to_settle_it(real):
    real.engine("other", kind="vllm", bin_dir=real.path)
    real.model("v", engine="other", repo="org/model")
    real.model("bare", engine="cpu", file=dense_model(real.path)[0])
    for name, fix in (("v", "orchestrator gate v --client pi"), ("bare", "the right file")):
        (pi,) = real.json("clients", name, *PI)["clients"]
        assert (pi["verdict"], pi["opening_tokens"]) == ("unknown", None)
        assert fix in pi["problems"][0]["fix"]


def test_a_template_that_the_engine_cannot_parse_is_an_error(real):
    (real.path / "bad.jinja").write_text("{% for %}")
    assert real.error("clients", "tiny", "--set", "chat_template_file=bad.jinja", code=3)["cause"] == "bad_template"


@ON_BOTH_BUILDS
def test_a_running_server_computes_nothing_and_keeps_its_conversation(puppet, build):
    use_build(puppet, build)
    puppet.model("tiny", chat_template_file=TEMPLATE, ctx_size=16384, n_parallel=1, cache_ram_mib=0)
    puppet.model("tiny", extra_args=["--metrics", "--context-shift"])
    url = puppet.json("serve", "tiny-nothink")["base_url"]
    (puppet.path / "mcp.json").write_text(json.dumps({"tools": [{"name": "find", "inputSchema": {"type": "object"}}]}))
    with Client(Endpoint(url, "tiny-nothink")) as client:

        def computed():
            return re.findall(
                r"^llamacpp:(?:prompt_tokens|tokens_predicted)_total.*", client.ask_text("/metrics"), re.M
            )

        client.chat("Remember this. " * 20)
        before = computed()
        answer = puppet.json("clients", "--url", url, "--tools", "mcp.json", code=1)
        assert len(before) == 2
        assert computed() == before
        assert client.chat("Remember this. " * 20).cached_share > 0.9
    # The puppet's tokens are bytes, so only the shortest opening fits.
    assert [client["verdict"] for client in answer["clients"]] == ["broken", "broken", "broken", "works"]
    assert "web_search and find" in answer["clients"][1]["problems"][1]["detail"]
    assert "does not list" in puppet.error("clients", "--url", url, "--model", "other", code=2)["message"]


@pytest.mark.parametrize(
    "arguments", [[], ["tiny", "--url", "http://127.0.0.1:1"], ["--url", "http://127.0.0.1:1", "--set", "ctx_size=1"]]
)
def test_it_needs_one_server(project, arguments):
    assert project.error("clients", *arguments, code=2)["cause"] == "usage"


@pytest.mark.containers
def test_the_stand_in_runs_in_the_entrys_container(podman, real, tiny):
    real.engine("box", **podman.llama_cpp("localhost/llama", tiny.bin_dir))
    real.model("tiny", engine="box", chat_template_file=TEMPLATE, ctx_size=4096, n_parallel=1)
    answer = real.json("clients", "tiny", *PI)
    assert (answer["slot_tokens"], answer["clients"][0]["verdict"]) == (4096, "works")
    assert len(podman.containers()) == 1  # the bystander
