"""The registry that `init` writes, the shipped entries that `add` copies into it, and the paths that it is given."""

import tomllib

import gguf
import pytest
from msgspec.structs import replace

from orchestrator.engines.pins import choice
from orchestrator.host.hardware import Hardware
from orchestrator.registry.shipped import shipped_text, tables_in
from tests.engines.test_choice import GB10
from tests.engines.test_vllm_argv import QWEN3_8B
from tests.support import fake_engine
from tests.support.models import dense_model, safetensors_model, write_sparse
from tests.support.project import ROOT, load_registry


@pytest.fixture
def on(monkeypatch):
    return lambda hardware: monkeypatch.setattr(choice, "this_hardware", lambda _: hardware)


def written(project):
    return tomllib.loads(project.registry_path.read_text())


def test_a_first_registry_has_the_tiny_pair_and_nothing_for_doctor_to_warn_of(project, on):
    on(Hardware())
    project.run("init")
    assert list(written(project)["models"]) == ["smollm2-135m", "smollm2-135m-nothink"]
    checks = project.json("doctor", code=(0, 1))["checks"]
    assert [(one["name"], one["status"]) for one in checks if "engine" in one["name"]] == [("engine cpu", "pass")]
    assert "orchestrator add deepseek-v4-flash`" in project.error("smoke", "deepseek-v4-flash-nothink", code=2)["hint"]
    assert "Did you mean qwen3-8b?" in project.error("add", "qwen3-8", code=2)["hint"]
    assert "deepseek-v4-flash," in project.error("add", "zzz", code=2)["hint"]


@pytest.mark.parametrize(("file", "options"), [("models.toml", []), ("models.halo.toml", ["--halo"])])
def test_adding_every_shipped_name_gives_the_shipped_entries_with_their_comments(project, on, file, options):
    on(replace(Hardware(), has_amd_card=True) if options else GB10)
    project.run("init", *options)
    starter = project.registry_path.read_text()
    shipped = load_registry(ROOT / file).entries
    names = [name for name in shipped if not name.endswith("-nothink") and name != "smollm2-135m"]
    for name in reversed(names):
        project.run("add", name)
    assert written(project) == tomllib.loads((ROOT / file).read_text())
    for table in tables_in(shipped_text(bool(options)), "models").values():
        assert table.strip() in project.registry_path.read_text()
    assert project.error("add", names[0], code=2)["cause"] == "duplicate"
    project.run("remove", *names)
    assert project.registry_path.read_text() == starter


def test_a_shipped_entry_is_suited_to_the_box_the_registry_and_the_options(project, on):
    on(Hardware())
    project.run("init")
    project.run("add", "mine", "--repo", "o/r", "--port", "8081")
    project.run("add", "qwen3-8b", "--ctx", "8K", "--set", "sampling.temp=0.1", "--set", "sampling.top_p=")
    entry = project.entry("qwen3-8b-nothink")
    assert (entry.engine, entry.n_gpu_layers, entry.ctx_size) == ("cpu", None, 8192)
    assert (entry.sampling.temp, entry.sampling.top_k, entry.primary) == (0.1, 20, True)
    assert entry.sampling.top_p is None
    assert entry.port != 8081
    assert project.json("add", "gemma-4-31b", "--quant", "Q8_0", "--no-twin")["added"] == ["gemma-4-31b"]
    assert (project.entry("gemma-4-31b").quant, project.entry("gemma-4-31b").file) == ("Q8_0", None)
    project.run("add", "deepseek-v4-flash-tq3")
    assert "# The TurboQuant fork." in project.registry_path.read_text()


def test_paths_inside_the_project_stay_relative_so_that_it_can_move(project):
    inner = project.path / "inner"
    inside = dense_model(inner / "w")[0]
    outside = dense_model(project.path / "m")[0]
    write_sparse(inner / "w/proj.gguf", "clip", {}, {"mm.0.weight": (32, 32)})
    (inner / "t.jinja").write_text("think")
    (inner / "swap.yaml").write_text(f"models:\n  d:\n    cmd: llama-server -m w/{inside.name} -c 512\n")
    registry = ["--registry", "inner/../inner/models.toml"]
    project.run("init", *registry)
    project.run("add", "a", *registry, "--file", inside, "--mmproj", "inner/w/proj.gguf")
    project.run("add", "b", *registry, "--file", f"inner/../m/{outside.name}")
    project.run("add", "c", *registry, "--", "llama-server", "-m", inside, "--chat-template-file", "inner/t.jinja")
    project.run("import", "inner/swap.yaml", *registry)
    project.run("add", "e", *registry, "--file", f"../m/{outside.name}")

    models = tomllib.loads((inner / "models.toml").read_text())["models"]
    relative = f"w/{inside.name}"
    assert [models[name]["file"] for name in "abcde"] == [relative, str(outside), relative, relative, str(outside)]
    assert (models["a"]["mmproj"], models["c"]["chat_template_file"]) == ("w/proj.gguf", "t.jinja")
    inner.rename(project.path / "moved")
    project.run("fit", "--each", *"abcde", "--box", "gb10", "--registry", "moved/models.toml")


def test_a_path_that_climbs_out_of_a_link_keeps_its_meaning(project):
    file = dense_model(project.path / "real")[0]
    (project.path / "real/deep").mkdir()
    (project.path / "link").symlink_to("real/deep")
    project.run("init")
    project.run("add", "m", "--file", f"link/../{file.name}")
    assert project.entry("m").file == f"real/{file.name}"


def test_a_command_gets_a_twin_only_when_asked_and_one_engine_for_its_program(project):
    fake_engine.install(project)
    command = ["--", "fake-bin/llama-server", "-hf", "o/r"]
    assert project.json("add", "a", "--no-twin", *command)["added"] == ["a"]
    assert project.json("add", "b", "--twin", *command)["added"] == ["b", "b-nothink"]
    assert project.entry("a").engine == project.entry("b").engine


def test_safetensors_that_cannot_be_converted_get_vllm(project):
    project.run("init")
    safetensors_model(project.path / "qwen", QWEN3_8B)
    safetensors_model(
        project.path / "llama", QWEN3_8B | {"model_type": "llama", "vocab_size": 64, "rms_norm_eps": 1e-5}
    )
    for name in ("qwen", "llama"):
        project.run("add", name, "--file", name)
    assert [project.entry(name).engine_spec.kind for name in ("qwen", "llama")] == ["vllm", "llama.cpp"]


@pytest.mark.parametrize(
    ("template", "options", "is_noted"),
    [("{{ messages }}", [], True), ("{{ messages }}<think>", [], False), ("{{ messages }}", ["--no-twin"], False)],
)
def test_add_says_when_a_template_has_no_thinking(project, template, options, is_noted):
    file = project.path / "m.gguf"
    writer = gguf.GGUFWriter(file, "llama")
    writer.add_chat_template(template)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    project.run("init")
    notes = project.json("add", "m", "--file", file, *options)["notes"]
    assert any("--no-twin" in note for note in notes) == is_noted
