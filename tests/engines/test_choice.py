"""Choosing an engine for a box, and refusing one that is for another. The hardware is scripted."""

import pytest
from msgspec.structs import replace

from orchestrator.app.project import vocabulary
from orchestrator.engines import target
from orchestrator.engines.pins import choice, git, kernels, store
from orchestrator.host.hardware import Hardware, this_hardware
from orchestrator.registry.load import resolve
from orchestrator.registry.schema import EngineSpec
from orchestrator.registry.source import Source
from tests.host.test_machine import write
from tests.support import nvml
from tests.support.models import dense_model
from tests.support.project import ROOT, load_registry

CPU = Hardware(glibc=(2, 39))
RTX_4090 = replace(CPU, has_nvidia=True, capabilities=(89,), cuda_version=(13, 0))
GB10 = replace(RTX_4090, capabilities=(121,))
RADEON = replace(CPU, has_amd_card=True, may_have_amd=True, gfx_targets=("gfx1100",))


@pytest.fixture
def on(monkeypatch):
    def set_box(hardware, platform="linux-64", has_compiler=True):
        for module in (choice, target):
            monkeypatch.setattr(module, "this_hardware", lambda env: hardware)
        for module in (choice, kernels, store):
            monkeypatch.setattr(module, "this_platform", lambda: platform)
        monkeypatch.setattr(git, "tools_needed", lambda cmake_args: {"nvcc": has_compiler})
        for module in ("project", "entries"):
            monkeypatch.setattr(f"orchestrator.app.{module}.is_halo", lambda: False)

    return set_box


@pytest.fixture
def sparks(project):
    """A project with the registry that is written for a Spark."""
    project.registry_path.write_text((ROOT / "models.toml").read_text())
    return project


@pytest.mark.parametrize(
    ("hardware", "platform", "has_compiler", "expected"),
    [
        (GB10, "linux-aarch64", False, "121a-real"),
        (RTX_4090, "linux-64", True, "ubuntu-cuda-12.8-x64"),
        (replace(RTX_4090, cuda_version=(12, 2)), "linux-64", True, "ubuntu-cuda-12.8-x64"),
        (replace(RTX_4090, cuda_version=(12, 2), capabilities=(89, 80)), "linux-64", True, "-DGGML_CUDA=ON"),
        (replace(RTX_4090, cuda_version=(11, 8)), "linux-64", False, "ubuntu-vulkan-x64"),
        (replace(RTX_4090, glibc=(2, 35)), "linux-64", True, "-DGGML_CUDA=ON"),
        (replace(RTX_4090, glibc=(2, 35)), "linux-64", False, "ubuntu-vulkan-x64"),
        (replace(RTX_4090, capabilities=(90,)), "linux-aarch64", True, "-DGGML_CUDA=ON"),
        (replace(RTX_4090, glibc=(), capabilities=(120,)), "win-64", False, "win-cuda-13.4"),
        (replace(RTX_4090, glibc=(), capabilities=(61,)), "win-64", False, "win-cuda-12.4"),
        (RADEON, "linux-64", False, "ubuntu-vulkan-x64"),
        (Hardware(), "osx-arm64", False, "macos-arm64"),
        (CPU, "linux-aarch64", False, "ubuntu-arm64"),
        (CPU, "linux-64", False, "9222 cpu*"),
    ],
)
def test_a_first_registry_has_an_engine_for_its_box(on, tmp_path, hardware, platform, has_compiler, expected):
    on(hardware, platform, has_compiler)
    registry = resolve(Source(tmp_path / "models.toml", choice.shipped_for_this_box(halo=False)), vocabulary())
    entry = registry.entry("qwen3-8b")
    assert expected in repr(entry.engine_spec)
    assert kernels.mismatch(entry.engine_spec, hardware) is None
    assert choice.pin_for(hardware).is_same_as(entry.engine_spec)
    assert (entry.n_gpu_layers is None) == (hardware == CPU)
    assert list(registry.entries) == list(load_registry(ROOT / "models.toml").entries)

    starter = resolve(Source(tmp_path / "models.toml", choice.starter_text(False, "smollm2-135m")), vocabulary())
    assert choice.pin_for(hardware).is_same_as(starter.engines[starter.defaults["engine"]])
    assert set(starter.engines) == {entry.engine, "cpu"}
    assert list(starter.entries) == ["smollm2-135m", "smollm2-135m-nothink"]


def test_init_and_a_folder_with_no_registry_agree(on, project):
    on(RTX_4090)
    before = project.json("show", "qwen3-8b")
    assert project.json("init")["engine"] == "cuda"
    project.run("add", "qwen3-8b")
    after = project.json("show", "qwen3-8b")
    assert (after["engine"], after["argv"]) == (before["engine"], before["argv"])
    assert project.json("add", "m", "--repo", "o/r")["notes"] == []


@pytest.mark.parametrize(("hardware", "engine"), [(CPU, "cpu"), (RTX_4090, "cuda"), (RADEON, "vulkan")])
def test_add_and_import_replace_a_default_that_cannot_run_and_say_so(on, sparks, hardware, engine):
    on(hardware)
    before = sparks.registry_path.read_text()
    (sparks.path / "swap.yaml").write_text("models:\n  c:\n    cmd: llama-server -hf o/r -c 512\n")
    assert f"gets the engine {engine}" in sparks.run("add", "a", "--repo", "o/r").stdout
    assert f"gets the engine {engine}" in sparks.run("add", "b", "--", "llama-server", "-hf", "o/r").stdout
    assert f"gets the engine {engine}" in sparks.run("import", "swap.yaml").stdout
    sparks.run("add", "d", "--repo", "o/r", "--engine", "spark")
    assert [sparks.entry(name).engine for name in "abcd"] == [engine, engine, engine, "spark"]
    sparks.run("remove", *"abcd")
    assert sparks.registry_path.read_text() == before


def test_a_default_with_no_pin_for_this_platform_is_replaced(on, project):
    on(Hardware(), "osx-arm64")
    project.run("init", "--halo")
    project.run("add", "m", "--repo", "o/r")
    assert project.entry("m").engine == "metal"


def built_with(*cmake_args):
    return EngineSpec(name="e", where="models.toml:3", git="repo", commit="abc1234", cmake_args=cmake_args)


def cuda_for(architectures):
    return built_with("-DGGML_CUDA=ON", f"-DCMAKE_CUDA_ARCHITECTURES={architectures}")


@pytest.mark.parametrize(
    ("spec", "hardware", "cause"),
    [
        (cuda_for("121a-real"), GB10, None),
        (cuda_for("121a-real"), RTX_4090, "no_kernels"),
        (cuda_for("120a-real"), GB10, "no_kernels"),
        (cuda_for("120f"), GB10, None),
        (cuda_for("86-real"), RTX_4090, None),
        (cuda_for("75-real;90"), RTX_4090, "no_kernels"),
        (cuda_for("75"), RTX_4090, None),
        (cuda_for("native"), RTX_4090, None),
        (cuda_for("121a-real"), replace(RTX_4090, capabilities=(89, 121)), None),
        (cuda_for("121a-real"), replace(RTX_4090, capabilities=()), None),
        (cuda_for("121a-real"), RADEON, "no_engine"),
        (replace(cuda_for("121a-real"), bin_dir=ROOT), CPU, None),
        (built_with("-D", "GGML_CUDA:BOOL=1"), CPU, "no_engine"),
        (built_with("-DGGML_CUDA=OFF", "-DCMAKE_CUDA_ARCHITECTURES=121"), CPU, None),
        (built_with("-DGGML_HIP=ON", "-DGPU_TARGETS=gfx1151"), RADEON, "no_kernels"),
        (built_with("-DGGML_HIP=ON", "-DAMDGPU_TARGETS=gfx1151;gfx1100:xnack-"), RADEON, None),
        (built_with("-DGGML_HIP=ON", "-DGPU_TARGETS=gfx11-generic"), RADEON, None),
        (built_with("-DGGML_HIP=ON", "-DGPU_TARGETS=gfx1151"), RTX_4090, "no_engine"),
        (EngineSpec(name="e", where="", conda="llama.cpp ==9222 cuda130*"), CPU, "no_engine"),
        (EngineSpec(name="e", where="", archive=("x/llama-b1-bin-ubuntu-cuda-12.8-x64.tar.gz",)), CPU, "no_engine"),
        (EngineSpec(name="e", where="", archive="https://cuda-box/no-cuda.tar.gz"), CPU, None),
    ],
)
def test_only_a_sure_mismatch_is_one(spec, hardware, cause):
    error = kernels.mismatch(spec, hardware)
    assert (error and error.cause) == cause


@pytest.mark.parametrize("verb", ["pull", "serve"])
def test_another_gpus_engine_is_refused_before_it_is_built_unless_forced(on, project, verb):
    on(RTX_4090)
    cmake_args = list(cuda_for("121a-real").cmake_args)
    project.engine("e", git=project.path / "no-such-repository", commit="abc1234", cmake_args=cmake_args)
    project.model("m", engine="e", file=dense_model(project.path)[0], port=project.port, ctx_size=512)
    error = project.error(verb, "m", code=2)
    assert error["cause"] == "no_kernels"
    assert "models.toml:" in error["message"]
    assert "-DCMAKE_CUDA_ARCHITECTURES=89" in error["hint"]
    assert not (project.path / "cache/engines").exists()
    assert project.json("fit", "m", "--box", "gb10")["notes"] == []
    assert "would be refused" in project.json("fit", "m")["notes"][0]
    assert project.error(verb, "m", "--force", code=3)["cause"] == "install_failed"


def test_weights_with_no_entry_are_sized_for_the_engine_that_add_would_give_them(on, sparks):
    on(RADEON)
    file = dense_model(sparks.path)[0]
    assert "engine vulkan" in sparks.run("fit", file, "--box", "gb10").stdout
    assert "--engine cpu" in sparks.run("fit", file, "--box", "gb10", "--set", "engine=cpu").stdout


def test_the_hardware_is_read_from_the_drivers_and_the_bus(tmp_path, monkeypatch):
    nvml.install(monkeypatch)
    assert not this_hardware({}, tmp_path).has_nvidia
    write(tmp_path / "sys/bus/pci/devices/1", {"vendor": "0x10de\n", "class": "0x030200\n"})
    without_driver = this_hardware({}, tmp_path)
    assert (without_driver.has_nvidia, without_driver.capabilities, without_driver.may_have_amd) == (True, (), False)

    nvml.install(monkeypatch, ("A", 30), capability=(12, 0), cuda=12080)
    nodes = tmp_path / "sys/class/kfd/kfd/topology/nodes"
    for node, version in enumerate([0, 110501, 90010]):
        write(nodes, {f"{node}/properties": f"simd_count 8\ngfx_target_version {version}\n"})
    found = this_hardware({}, tmp_path)
    assert (found.capabilities, found.cuda_version, found.gfx_targets) == ((120,), (12, 8), ("gfx1151", "gfx90a"))
    assert this_hardware({"HSA_OVERRIDE_GFX_VERSION": "11.0.0"}, tmp_path).gfx_targets == ()
