"""`fit` of several names, the context of one request, and the line that registers what was sized."""

import shlex

import pytest

from orchestrator.app import fit
from tests.engines.test_vllm_argv import QWEN3_8B
from tests.support.models import dense_model, safetensors_model


@pytest.fixture
def three(project):
    """Entries of about 4, 8 and 15 GiB."""
    project.engine("cpu", conda="llama.cpp ==9222 cpu*")
    for name, layers in (("small", 4), ("medium", 8), ("large", 16)):
        file = dense_model(project.path, name, layers=layers, width=8192)[0]
        project.model(name, engine="cpu", file=file, ctx_size=4096, n_parallel=1, cache_ram_mib=0)
    return project


def verdicts(answer):
    return {model["name"]: model["verdict"] for model in answer["models"]}


def test_each_entry_is_judged_alone_and_a_broken_one_stops_no_other(three):
    assert set(verdicts(three.json("fit", "--memory", "22GiB")).values()) == {"fits"}
    three.model("small", file="gone.gguf")
    answer = three.json("fit", "--memory", "14GiB", code=1)
    assert verdicts(answer) == {"small": "unknown", "medium": "fits", "large": "no"}
    assert answer["models"][0]["error"]["cause"] == "missing_file"
    assert "small could not be sized" in three.run("fit", "--memory", "14GiB", code=1).stdout
    chosen = three.json("fit", "--each", "large", "medium", "--ctx", "2K", "--box", "gb10")["models"]
    assert [(model["name"], model["request_ctx"]) for model in chosen] == [("large", 2048), ("medium", 2048)]


@pytest.mark.parametrize("arguments", ["--each small typo", "--set typo=1", "--apply", "--each small --quants"])
def test_a_mistake_in_the_question_is_no_row(three, arguments):
    three.run("fit", *arguments.split(), code=2)


@pytest.mark.parametrize(
    ("memory", "drop"),
    [("60GiB", []), ("24GiB", ["small"]), ("20GiB", ["medium"]), ("18GiB", ["large"]), ("11GiB", ["large", "small"])],
)
def test_several_names_show_their_shares_and_the_least_to_drop(three, memory, drop):
    names = ["small", "medium", "large"]
    answer = three.json("fit", *names, "--memory", memory, code=int(bool(drop)))
    assert answer["drop"] == drop
    assert sum(model["need_mib"] for model in answer["models"]) == pytest.approx(answer["need_mib"], abs=0.1)
    three.run("fit", *(name for name in names if name not in drop), "--memory", memory)


def test_several_names_get_no_advice_that_is_about_the_first(three):
    printed = three.run("fit", "small", "large", "--box", "gb10").stdout
    assert [words for words in ("--apply", "Largest context", "limits decoding") if words in printed] == []
    assert "--apply" in three.run("fit", "small", "--box", "gb10").stdout


@pytest.mark.parametrize(
    ("keys", "tokens", "words"),
    [
        ({"n_parallel": 4}, 32768, "32K: 4 slots divide 128K."),
        ({"extra_args": "-np 2"}, 65536, "64K: 2 slots divide 128K."),
        ({"n_parallel": 4, "extra_args": "-kvu"}, 131072, "128K at most: requests that run at once share 128K."),
        ({"n_parallel": 4, "extra_args": "-kvu --kv-unified-per-slot 8192"}, 8192, "8K"),
        ({"ctx_size": 0, "n_parallel": 2}, 65536, "64K: 2 slots"),
        ({"ctx_size": "256K"}, 131072, "128K."),
    ],
)
def test_fit_says_how_much_context_one_request_gets(three, keys, tokens, words):
    three.model("small", **{"ctx_size": "128K"} | keys)
    assert three.json("fit", "small", "--box", "gb10")["request_ctx"] == tokens
    assert f"One request gets a context of {words}" in three.run("fit", "small", "--box", "gb10").stdout


@pytest.mark.parametrize(
    ("weights", "options"),
    [
        ("my weights/dense-Q8_0.gguf", "--ctx 128K --set n_parallel=4 --set cache_type_k=q8_0"),
        ("my weights", """--set 'extra_args=-ot "a b=CPU" -np 8 -c 512' --set n_parallel=2 --set env.A='$x y'"""),
        ("my weights", "--set 'extra_args=-c 512' --ctx 32K"),
        ("my weights", "--set ctx_size= --set ubatch_size= --set sampling.temp= --set engine=spark"),
        ("my weights", "--set kind=embedding --set ctx_size=8K --ctx 4K"),
        ("o/r", "--set chat_template_file=packaged:chatml-think.jinja"),
        ("https://huggingface.co/o/r/resolve/main/m-Q8_0.gguf", ""),
        ("qwen", "--set n_parallel=2"),
    ],
)
def test_the_next_line_registers_exactly_what_was_sized(project, hub, monkeypatch, weights, options):
    hub.publish("o/r", {"m-Q8_0.gguf": dense_model(project.path / "my weights")[0]})
    safetensors_model(project.path / "qwen", QWEN3_8B)
    project.run("init")
    defaults = "[defaults]\nubatch_size = 256\nmmap = false\nsampling = { temp = 0.5, top_k = 7 }\n"
    project.registry_path.write_text(project.registry_path.read_text().replace("[defaults]\n", defaults))
    sized = []
    options_of_add = fit.options_of_add
    monkeypatch.setattr(fit, "options_of_add", lambda *given: sized.append(given[1]) or options_of_add(*given))

    question = [weights, "--box", "gb10", *shlex.split(options)]
    before = project.json("fit", *question)
    printed = project.run("fit", *question).stdout
    project.run(*shlex.split(printed.partition("Next: orchestrator ")[2]))
    after = project.json("fit", "NAME", "--box", "gb10")
    assert (after["pools"], after["request_ctx"]) == (before["pools"], before["request_ctx"])

    (target,) = sized
    added = project.target("NAME")
    expected = target.varied(name="NAME", port=added.knobs.port)
    assert added.entry.engine == target.entry.engine
    assert added.entry.env == target.entry.env
    assert added.command(added.weights).argv == expected.command(expected.weights).argv


def test_a_secret_reaches_neither_the_next_line_nor_the_registry(three):
    for command in (["fit", "small.gguf", "--box", "gb10"], ["add", "m", "--file", "small.gguf"]):
        done = three.run(*command, "--set", "extra_args=--api-key hunter2", code=2)
        assert "hunter2" not in done.stdout + done.stderr + three.registry_path.read_text()
