"""add, remove, and fit with no entry."""

import json
import shlex

import pytest

from orchestrator.weights.files import hub_keys
from tests.engines.test_vllm_argv import QWEN3_8B
from tests.support import fake_engine
from tests.support.flags import meaning, shown
from tests.support.models import dense_model, safetensors_model


@pytest.fixture
def file(project):
    project.engine("cpu", conda="llama.cpp ==9222 cpu*")
    return dense_model(project.path / "weights")[0]


def test_a_command_becomes_typed_keys_and_keeps_the_rest(project, file):
    fake_engine.install(project)
    flags = "-c 8192 -ngl 99 --flash-attn -ctk q8_0 --top_k 20 --no-mmap -ot exps=CPU --port 9123 --rope-scale 2"
    project.run(
        "add", "m", "--", "OMP_X=1", "fake-bin/llama-server", "-m", file.relative_to(project.path), *flags.split()
    )
    entry = project.entry("m")
    assert (entry.file, entry.ctx_size, entry.flash_attn, entry.sampling.top_k) == (
        "weights/dense-Q8_0.gguf",
        8192,
        "on",
        20,
    )
    assert (entry.port, entry.mmap, entry.env) == (9123, False, {"OMP_X": "1"})
    assert entry.extra_args == ("-ot", "exps=CPU", "--rope-scale", "2")
    assert entry.engine_spec.bin_dir == project.path / "fake-bin"
    assert (project.path / "cards/m.md").exists()


@pytest.mark.parametrize(
    ("command", "keys"),
    [
        ("llama-server -hf o/r", {"repo": "o/r", "quant": "latest", "mmproj": "auto"}),
        ("llama-server -hf o/r:Q8_0 --no-mmproj --embedding", {"quant": "Q8_0", "mmproj": None, "kind": "embedding"}),
        ("vllm serve o/r --max-model-len 32K --port=9001", {"repo": "o/r", "ctx_size": 32768, "port": 9001}),
        (
            "sudo docker run -d -p9002:8000 vllm/vllm-openai:v1 --model o/r --host 0.0.0.0",
            {"port": 9002, "host": "127.0.0.1"},
        ),
        ("podman run --entrypoint vllm img serve o/r --host 0.0.0.0", {"repo": "o/r", "host": "127.0.0.1"}),
        (
            "docker run --mount type=bind,src=./weights,dst=/w img bash -c 'llama-server -m /w/dense-Q8_0.gguf -c 9'",
            {"ctx_size": 9},
        ),
    ],
)
@pytest.mark.parametrize("split", [shlex.split, lambda text: [text]], ids=["words", "pasted in quotes"])
def test_commands_as_people_write_them(project, file, command, keys, split):
    project.run("add", "m", "--", *split(command))
    assert {key: getattr(project.entry("m"), key) for key in keys} == keys


def test_hf_loads_the_projector_that_the_engine_would(project, hub, file):
    hub.publish("o/r", dict.fromkeys(("m-Q8_0.gguf", "m-Q4_K_M.gguf", "mmproj-F16.gguf", "mmproj-F32.gguf"), file))
    project.run("add", "m", "--", "llama-server", "-hf", "o/r")
    flags = meaning(project.json("show", "m")["argv"])
    assert (flags["-m"].split("/")[-1], flags["--mmproj"].split("/")[-1]) == ("m-Q4_K_M.gguf", "mmproj-F16.gguf")


def test_a_folder_with_one_gguf_and_its_projector(project, file):
    assert project.error("add", "m", "--file", "weights", "--kind", "multimodal", code=2)["cause"] == "no_weights"
    dense_model(file.parent, "mmproj-F16")
    project.run("add", "m", "--file", "weights", "--kind", "multimodal")
    bundle = project.target("m").weights
    assert (bundle.main.path, bundle.projector.path.name) == (file, "mmproj-F16.gguf")
    assert meaning(shown(project, "m-nothink"))["--reasoning"] == "off"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--repo no-owner", "bad_repo"),
        ("--repo https://example.org/o/r", "bad_repo"),
        ("--repo o/r --file Q4_K_M", "bad_gguf"),
        ("--file nowhere.gguf", "missing_file"),
        ("--file models.toml", "bad_gguf"),
        ("-- llama-server -m nowhere.gguf", "missing_file"),
        ("-- ollama serve", "not_importable"),
        ("--ctx 8K -- llama-server -hf o/r", "usage"),
    ],
)
def test_what_cannot_be_right_is_not_added(project, file, arguments, cause):
    before = project.registry_path.read_bytes()
    assert project.error("add", "m", *arguments.split(), code=2)["cause"] == cause
    assert project.registry_path.read_bytes() == before


def test_an_entry_is_added_though_its_card_cannot_be_written(project, file):
    (project.path / "cards").write_text("a file, which stops even root")
    added = project.json("add", "m", "--file", file)
    assert added["card"] is None
    assert "orchestrator card m" in added["notes"][0]
    assert project.entry("m").file == "weights/dense-Q8_0.gguf"


def test_a_kind_of_engine_that_the_registry_lacks_is_added_with_the_entry(project, file):
    project.run("add", "m", "--repo", "o/r", "--engine", "vllm")
    assert project.entry("m").engine_spec.kind == "vllm"


def test_remove_undoes_add_and_leaves_weights_and_cards(project, file):
    before = project.registry_path.read_bytes() + b"# my last word\n"
    project.registry_path.write_bytes(before)
    project.run("add", "m.1", "--file", file)
    project.run("add", "boxed", "--", "docker", "run", "vllm/vllm-openai", "o/r")
    assert project.json("remove", "m.1", "boxed")["removed"] == ["m.1", "m.1-nothink", "boxed"]
    assert project.registry_path.read_bytes() == before
    assert file.exists() and (project.path / "cards/m.1.md").exists()


def test_remove_leaves_a_namesake_that_is_no_twin(project, file):
    project.model("m", file=file)
    project.model("m-nothink", file="other.gguf", port=9001, reasoning="off")
    assert project.json("remove", "m")["removed"] == ["m"]


def test_paths_mean_the_same_after_an_add_and_after_an_export(project, file):
    fake_engine.install(project)
    flags = "--lora {0}{1},{0}{1} --lora-scaled {0}{1}:0.5 --slot-save-path {0}slots --log-file {0}new.log --tags {1}"
    relative, whole = (flags.format(start, "weights/dense-Q8_0.gguf").split() for start in ("", f"{project.path}/"))
    project.model("by-hand", file=file, engine="fake", extra_args=relative, api_key_env="MY_KEY")
    project.run("add", "m", "--", "llama-server", "-m", file, *whole)
    assert list(project.entry("m").extra_args) == relative
    exported = project.run("export", "by-hand", "--all", "--to=llama-swap", "--no-guard").stdout
    assert " ".join(whole) in " ".join(exported.split())


def test_a_password_in_an_address_is_not_copied_set_or_shown(project, file):
    proxy = "http://me:hunter2@127.0.0.1:9"
    added = project.json("add", "m", "--", f"HTTPS_PROXY={proxy}", "llama-server", "-m", file)
    assert "HTTPS_PROXY is not copied: export it if it is needed" in added["notes"]
    assert "hunter2" not in project.registry_path.read_text()
    assert "secret" in project.error("show", "m", "--set", f"env.HTTPS_PROXY={proxy}", code=2)["message"]
    project.model("by-hand", file=file, env={"HTTPS_PROXY": proxy})
    assert "hunter2" not in project.run("show", "by-hand").stdout


def test_remove_keeps_what_another_entry_extends(project, file):
    project.model("base", file=file)
    project.model("child", extends="base")
    assert "child extends base" in project.error("remove", "base", code=2)["message"]
    assert project.error("remove", "typo", code=2)["cause"] == "unknown_model"


def test_found_lists_four_caches_and_one_is_used_where_it_lies(project, file):
    home = project.path / "home"
    project.env |= {"HOME": str(home), "XDG_CACHE_HOME": str(home / ".cache"), "HF_HUB_CACHE": str(home / "hf/hub")}
    project.env["LLAMA_CACHE"] = str(home / ".cache/llama.cpp")
    dense_model(home / "hf/hub/models--o--r/snapshots/abc")
    dense_model(home / "hf/hub/models--o--half/snapshots/abc", shards=2)[1].unlink()
    dense_model(home / ".cache/llama.cpp", "o_r_flat")
    dense_model(home / ".lmstudio/models/o/r")
    blob = dense_model(home / ".ollama/models/blobs")[0].rename(home / ".ollama/models/blobs/sha256-1f")
    manifest = home / ".ollama/models/manifests/registry/library/tiny/latest"
    manifest.parent.mkdir(parents=True)
    manifest.write_text(
        json.dumps({"layers": [{"mediaType": "application/vnd.ollama.image.model", "digest": "sha256:1f"}]})
    )
    project.run("add", "m", "--file", blob)
    found = [(one["source"], one["entries"]) for one in project.json("add", "--found")["found"]]
    assert found == [("Hugging Face", []), ("llama.cpp", []), ("LM Studio", []), ("Ollama", ["m", "m-nothink"])]
    assert project.json("fit", "m", "--box", "gb10")["verdict"] == "fits"


@pytest.mark.parametrize(
    ("text", "keys"),
    [
        ("hf.co/o/r:Q4_K_M", {"quant": "Q4_K_M"}),
        ("https://huggingface.co/o/r/tree/main/UD-Q2_K_XL", {"quant": "UD-Q2_K_XL"}),
        ("https://huggingface.co/o/r?show_file_info=Q8%2Fm-00002-of-00003.gguf", {"file": "Q8/m-00001-of-00003.gguf"}),
        ("https://huggingface.co/o/r/resolve/v2/m.gguf?download=true", {"file": "m.gguf", "revision": "v2"}),
        ("https://huggingface.co/o/r/blob/main/README.md#top", {}),
    ],
)
def test_addresses_as_they_are_pasted(text, keys):
    assert hub_keys(text) == {"repo": "o/r", **keys}


def test_fit_recommends_the_largest_quant_that_fits(project, hub, file):
    layers = {"Q2_K": 4, "Q4_K_M": 8, "Q8_0": 16, "BF16": 32}  # 0.9 GB each
    hub.publish(
        "o/r", {f"m-{q}.gguf": dense_model(project.path, q, layers=n, width=8192)[0] for q, n in layers.items()}
    )
    for memory, recommended in (("100GiB", "Q8_0"), ("20GiB", "Q4_K_M"), ("2GiB", None)):
        done = project.json("fit", "o/r", "--memory", memory, code=int(not recommended))
        assert ([one["name"] for one in done["quants"]], done["recommended"]) == (list(layers), recommended)
    printed = project.run("fit", "https://huggingface.co/o/r", "--memory", "20GiB").stdout
    project.run(*shlex.split(printed.partition("Next: orchestrator ")[2]))
    as_added, before = (project.json("fit", name, "--memory", "20GiB") for name in ("NAME", "o/r:q4_k_m"))
    assert as_added["need_mib"] == before["need_mib"]


def test_fit_of_a_file_or_a_folder_stays_within_its_context(project, file):
    short = dense_model(project.path / "short", ctx=4096)[0]
    kv = [project.json("fit", path, "--box", "gb10")["kv_mib"] for path in (file, "weights", short)]
    assert kv[0] == kv[1] == 8 * kv[2]
    assert "engine vllm" in project.run("fit", safetensors_model(project.path / "st", QWEN3_8B), "--box", "gb10").stdout
    assert project.error("fit", file, "--apply", code=2)["cause"] == "usage"


def test_a_no_break_space_parts_words_and_a_word_that_holds_flags_is_no_program(project, file):
    project.run("add", "m", "--", "llama-server\xa0-c\xa0512 -hf o/r")
    assert project.entry("m").ctx_size == 512
    assert project.error("add", "n", "--", "llama-server -c 512", "-hf", "o/r", code=2)["cause"] == "not_importable"
