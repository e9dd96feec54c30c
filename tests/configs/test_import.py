"""Files of each format, imported."""

import re
import shlex

import pytest
import yaml

from tests.support.flags import meaning, shown
from tests.support.project import load_registry, reference

SWAP = r"""
macros:
  server: /nowhere/llama-server --port ${PORT}
  ctx: 4096
  common: -c ${ctx} --temp 0.10
apiKeys: [top-secret]
hooks: {on_startup: {preload: [coder]}}
shared: &shared {ttl: 60}
models:
  coder:
    <<: *shared
    macros: {ctx: 8192}
    cmd: |
      # it's ${not_a_macro} here
      ${server} ${common} \
      -m weights/${MODEL_ID}.gguf --api-key hunter2
      --chat-template-kwargs '{"effort": "a # b"}' -ot "blk\.1=CPU"
    env: ["CUDA_VISIBLE_DEVICES=1", "HF_TOKEN=hunter2"]
    cmd_stop: touch ran
    filters:
      strip_params: temperature
      setParamsByID:
        "${MODEL_ID}-nothink": {chat_template_kwargs: {enable_thinking: false}}
  "org/boxed:Q4":
    cmd: >
      docker run --rm -it --name x --gpus all -p 127.0.0.1:${PORT}:8080 -v ${env.WEIGHTS}:/models:ro
      -e LLAMA_API_KEY=${env.MINE} ghcr.io/ggml-org/llama.cpp:server-cuda -m /models/a.gguf --host 0.0.0.0 --port 8080
  painter: {cmd: sd-server --steps 8}
  unset: {cmd: "${server} -m ${env.NOT_SET_ANYWHERE}"}
  chained: {cmd: "sh -c 'touch ran; llama-server -m a.gguf'"}
"""
PRESET = """
version = 1
[*]
c = 1024
mmap = off
warmup = false ; a comment
[gone]
model = /w/first.gguf
threads = 3
[gone]
LLAMA_ARG_MODEL = w/second.gguf
ctx-size = 2048 # beats c
chat-template-kwargs = {"enable_thinking": false}
load-on-startup = true
[org/repo:q4_k_m]
no-mmap = false
mlock = 0
[in-a-folder]
c = 1
"""


@pytest.fixture
def imported(project):
    project.engine("cpu", conda="llama.cpp ==9222 cpu*")

    def run(text, *options, code=0, encoding="utf-8"):
        (project.path / "theirs.txt").write_bytes(text.encode(encoding))
        return project.json("import", "theirs.txt", *options, code=code)

    return run


def reasons(done):
    return {one["name"]: one["reason"] for one in done["skipped"]}


def test_a_llama_swap_file(project, imported):
    project.env |= {"WEIGHTS": "/data/w", "MINE": "hunter2"}
    done = imported(SWAP)
    assert done["imported"] == ["coder", "coder-nothink", "org-boxed-Q4"]
    assert meaning(shown(project, "coder")) == {
        "-m": "<weights/coder.gguf>",
        "-c": 8192,
        "--temp": 0.1,
        "--chat-template-kwargs": {"effort": "a # b"},
        "-ot": r"blk\.1=CPU",
    }
    coder, boxed = project.entry("coder"), project.entry("org-boxed-Q4")
    assert (coder.env, coder.api_key_env) == ({"CUDA_VISIBLE_DEVICES": "1"}, "KEY_OF_CODER")
    assert project.target("coder-nothink").knobs.reasoning == "off"
    assert (boxed.file, boxed.host, boxed.api_key_env) == ("/data/w/a.gguf", "127.0.0.1", "MINE")
    assert (boxed.engine_spec.container_args, boxed.engine_spec.mounts) == (("--gpus", "all"), ("/data/w:/models:ro",))
    assert boxed.port != coder.port
    assert done["left_out"] == ["hooks", "shared"]
    assert done["entries"][0]["left_out"] == ["cmd_stop", "ttl", "filters.strip_params"]
    assert list(reasons(done)) == ["painter", "unset", "chained"]
    assert "NOT_SET_ANYWHERE" in reasons(done)["unset"]
    assert not re.search("hunter2|top-secret", project.registry_path.read_text() + str(done))
    assert not (project.path / "ran").exists()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_preset_as_the_engine_reads_it(project, imported, encoding):
    done = imported(PRESET.replace("\n", "\r\n"), encoding=encoding)
    assert meaning(shown(project, "gone")) == {
        "-m": "<w/second.gguf>",
        "-c": 2048,
        "--load-mode": "none",
        "--no-warmup": True,
        "--chat-template-kwargs": {"enable_thinking": False},
    }
    from_the_hub = {"-m": "<org/repo:q4_k_m>", "-c": 1024, "--load-mode": "mmap", "--no-warmup": True}
    assert meaning(shown(project, "org-repo-q4_k_m")) == from_the_hub
    assert list(reasons(done)) == ["in-a-folder"]


def test_a_dry_run_writes_nothing_and_a_second_import_adds_nothing(project, imported):
    project.model("gone", file="mine.gguf")
    before = project.registry_path.read_text()
    planned = imported(PRESET, "--dry-run")
    assert project.registry_path.read_text() == before
    assert imported(PRESET)["existing"] == ["gone"]
    after = project.registry_path.read_text()
    assert after == f"{before}\n{planned['toml']}"
    assert imported(PRESET)["imported"] == []
    assert project.registry_path.read_text() == after
    assert imported(PRESET, "--prefix", "p-")["imported"][0] == "p-gone"


def test_our_defaults_add_no_flag_to_an_import(project, imported):
    project.tables["defaults"] = {
        "flash_attn": "on",
        "sampling": {"top_k": 5},
        "extra_args": "--mlock",
        "engine": "cpu",
    }
    project.engine("cpu")
    imported("[m]\nmodel = /a.gguf\ntemp = 1")
    assert meaning(shown(project, "m")) == {"-m": "</a.gguf>", "--temp": 1}


def test_a_name_does_not_turn_thinking_off(project, imported):
    done = imported("[a-nothink]\nmodel = /a.gguf\n[b-nothink]\nmodel = /a.gguf\nreasoning = off")
    assert done["imported"] == ["a-no-think", "b-nothink"]
    assert "--reasoning" not in shown(project, "a-no-think")


@pytest.mark.parametrize(
    "recipe",
    [
        'recipe_version: "1"\ncommand: |\n  vllm serve o/m \\\n  -tp {tp} --hf-overrides \'{{"a":{{"b":{tp}}}}}\'',
        "model: o/m\nruntime: vllm\ncommand: vllm serve {model} -tp {tp} --hf-overrides '{json}'  # note",
    ],
)
def test_recipes_of_both_versions(project, imported, recipe):
    common = """\ncontainer: img\nmods: [mods/fix]\npost_commands: [touch ran]\nenv: {A: 1}
defaults: {tp: 2, json: '{"a":{"b":{tp}}}'}"""
    done = imported(recipe + common)
    flags = meaning(shown(project, "theirs"), "vllm")
    assert (flags["--tensor-parallel-size"], flags["--hf-overrides"]) == (2, {"a": {"b": 2}})
    assert (project.entry("theirs").engine_spec.image, project.entry("theirs").env) == ("img", {"A": "1"})
    assert done["entries"][0]["left_out"][:2] == ["post_commands", "mods (mods/fix)"]


@pytest.mark.parametrize(
    ("words", "more"),
    [
        ("--spec-method dflash --spec-model o/d --spec-tokens 7", {}),
        (
            """-sc '{"method": "dflash", "model": "o/d", "num-speculative-tokens": 7, "revision": "12", "a": [1]}'""",
            {"revision": "12", "a": [1]},
        ),
    ],
)
def test_a_drafter_becomes_keys_and_the_other_fields_are_kept(project, words, more):
    project.engine("v", kind="vllm")
    project.run("add", "m", "--", "vllm", "serve", "o/m", *shlex.split(words))
    speculative = project.entry("m").speculative
    assert (speculative.method, speculative.draft, speculative.tokens) == ("dflash", "o/d", 7)
    given = meaning(shown(project, "m"), "vllm")["--speculative-config"]
    assert given == {"method": "dflash", "model": "o/d", "num_speculative_tokens": 7} | more


def test_the_drafter_of_a_published_recipe_becomes_keys(project):
    project.engine("v", kind="vllm")
    (name,) = project.json("import", reference("imports/05-dflash-drafter.yaml"))["imported"]
    speculative = project.entry(name).speculative
    assert (speculative.method, speculative.draft, speculative.tokens) == ("dflash", "acme/tiny-draft", 7)


def test_a_recipe_with_no_command_goes_by_its_defaults(project, imported):
    imported("model: o/m\nmodel_revision: abc\ndefaults: {max_model_len: 64K, enforce_eager: true, port: 9001}")
    entry = project.entry("theirs")
    assert (entry.ctx_size, entry.extra_args, entry.port, entry.revision) == (65536, ("--enforce-eager",), 9001, "abc")


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("model: o/m\nruntime: sglang", "sglang"),
        ("model: o/m\ncommand: vllm serve $(touch ran)", "only a shell"),
        ('model: o/m\ncommand: vllm serve o/m --x "`touch ran`"', "only a shell"),
        ("model: o/m\ncommand: |\n  pip install x\n  vllm serve o/m", "several commands"),
        ("model: o/m\ncommand: vllm serve o/m --port {port}", "{port}"),
        ("model: o/m\ndefaults: {a: '{a}{a}{a}{a}{a}{a}'}\ncommand: vllm serve {a}", "65,536"),
        ("macros: {a: '${a}'}\nmodels: {m: {cmd: '${a}'}}", "circle"),
        ("macros: {a: '${a}${a}'}\nmodels: {m: {cmd: '${a}'}}", "65,536"),
        ("models: {m: {cmd: 'llama-server -m a.gguf --tags ${env.MY_TOKEN}'}}", "may be a secret"),
        ("models: {m: {cmd: 'docker run ghcr.io/ggml-org/llama.cpp:server -m /in/a.gguf'}}", "inside the container"),
        ("models: {m: {cmd: 'llama-server -m a.gguf -c many'}}", "whole number"),
        ("models: {m: {cmd: 'llama-server -m a.gguf --api-prefix /x'}}", "plain HTTP at its root"),
        ("models: {m: {cmd: 'vllm serve o/m --ssl_certfile c.pem'}}", "plain HTTP at its root"),
        ("models: {m: {cmd: 'llama-server -m a.gguf -c 600 # small'}}", "# after -c"),
    ],
)
def test_what_cannot_be_imported_says_why(imported, text, reason):
    assert reason in imported(text, code=1)["skipped"][0]["reason"]


@pytest.mark.parametrize(
    "text",
    [
        "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(12)) + "models: {}",
        "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(2000)) + "models: {}",
        "models: " + "[" * 5000,
        "models: &a [*a]",
        "models: {a: {cmd: x}, a: {cmd: y}}",
        "models: [1]",
        "!!python/object/apply:os.system [touch ran]",
        "[m]\nnot a setting",
        "",
    ],
    ids=range(9),
)
def test_a_bad_or_unbounded_file_is_refused_whole(project, imported, text):
    assert imported(text, code=2)["error"]["cause"] == "bad_config"
    assert not (project.path / "ran").exists()


def test_the_real_recipes_keep_their_flags(project, imported):
    for path in reference("configs/recipes").glob("*.yaml"):
        recipe = yaml.safe_load(path.read_text())
        command = recipe["command"].format(model=recipe["model"], **recipe["defaults"]).replace("\\\n", " ")
        assert project.json("import", path)["imported"] == [path.stem]
        assert meaning(shown(project, path.stem), "vllm") == meaning(shlex.split(command)[3:], "vllm")
        entry = project.entry(path.stem)
        assert (entry.repo, entry.host, entry.port) == (recipe["model"], "127.0.0.1", 8000)
        assert (entry.engine_spec.image, entry.env) == (recipe["container"], recipe.get("env", {}))


def test_the_real_preset_and_llama_swap_files_keep_their_flags(project, imported):
    folder = reference("configs")
    assert not project.json("import", folder / "preset/models.ini", "--prefix", "p-")["skipped"]
    assert len(load_registry(project.registry_path).entries) == 7
    expected = """-t 12 -fa on --load-mode none --no-warmup -b 4096 -ub 256 -ctk q4_0 -ctv q4_0 --direct-io
        --cache-prompt --cache-reuse 0 --cache-ram 32768 -ngl 999 -c 128000 --temp 0.6 --top-p 0.95 --top-k 20 --min-p 0
        -m </path/to/models/unsloth-Qwen3.5-397B-A17B/Qwen3.5-397B-A17B-UD-TQ1_0.gguf>
        --mmproj /path/to/models/unsloth-Qwen3.5-397B-A17B/mmproj-BF16.gguf
        --chat-template-kwargs '{"enable_thinking": true}'"""
    assert meaning(shown(project, "p-unsloth-Qwen3.5-397B-A17B")) == meaning(shlex.split(expected))
    skipped = [reasons(project.json("import", path)) for path in sorted(folder.glob("llama-swap/*.yaml"))]
    assert list(map(list, skipped)) == [["unlisted-model"], ["z-image"]]
    for name, flags in {
        "gpt-oss-120b": f"-m <{folder}/llama-swap/path/to/gpt-oss-120B.gguf> -c 16384 --temp 0.7",
        "docker-llama": "-m </mnt/nvme/models/Qwen2.5-Coder-0.5B-Instruct-Q4_K_M.gguf>",
        "smollm2": "-m <bartowski/SmolLM2-135M-Instruct-GGUF:Q4_K_M>",
    }.items():
        assert meaning(shown(project, name)) == meaning(flags.split())
