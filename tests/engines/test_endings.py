"""Why a server ended, or landed where it should not, in the engine's own words."""

import pytest

from orchestrator.engines.llama_cpp import log
from orchestrator.engines.target import read_log
from tests.support import fake_engine, nvml
from tests.support.builds import ON_BOTH_BUILDS, use_build
from tests.support.project import reference

READY = "main: server is listening on http://127.0.0.1:1"
REPORTS = {
    "cuda-oom-recovered.log": None,
    "rocm-invalid-device-function.log": "no_kernels",
    "spark-no-kernel-image.log": "no_kernels",
    "windows-mmproj-unknown-projector.log": "bad_projector",
}
PREFIXES = [
    "llama-1  | ",
    "Dec  5 09:10:11 spark llama-server[812]: ",
    "2026-12-05T09:10:11+01:00 spark llama-server[812]: ",
    "2026-12-05T09:10:11.123456789Z ",
    "\x1b[36mllama-1  |\x1b[0m 2026-12-05T09:10:11.123456789Z \x1b[1;31m",
    "[qwen3-8b] ",
    "[INFO] <qwen3-8b> ",
]


@pytest.mark.parametrize(("name", "cause"), REPORTS.items())
@pytest.mark.parametrize("before", ["", f"{READY}\n"])
def test_logs_from_public_reports(tmp_path, name, cause, before):
    (tmp_path / "log").write_text(before + reference(f"reports/{name}").read_text())
    facts = read_log(tmp_path / "log")
    assert facts.cause == cause
    assert (facts.outcome == "fatal") == (cause is not None)
    assert "reboot" not in (facts.fix or "")


@pytest.mark.parametrize("prefix", PREFIXES)
def test_a_prefix_makes_no_difference(tmp_path, prefix):
    lines = ["llama_context: n_ctx         = 512", "llama_kv_cache: size = 8.00 MiB", "error: invalid argument: --x"]
    (tmp_path / "log").write_text("".join(f"{prefix}{line}\x1b[m\n" for line in lines))
    assert read_log(tmp_path / "log") == log.parse(lines)


@pytest.mark.parametrize(
    ("lines", "cause", "said"),
    [
        (
            ["0.01.2 E new: no such thing", "srv: failed to load model, 'm'", "main: exiting due to error"],
            "engine_died",
            0,
        ),
        ([READY, "ggml.c:12: GGML_ASSERT(a == b) failed"], "engine_died", 1),
        ([READY, "terminate called after throwing an instance of 'x'", "what():  it broke"], "engine_died", 2),
        (["init: failed to tune", READY, "srv send_error: error: too long", "Segmentation fault"], "engine_died", 3),
        (["llama_init: quantized V cache requires flash_attn to be enabled"], "v_cache_needs_flash_attn", 0),
        (["0.1.2 E bad main_gpu", "terminate called after x", "what():  failed to load model"], "engine_died", 0),
        (["/src/ggml-backend.cpp:9: a tensor is in the wrong buffer", "wait4.c: No such file"], "engine_died", 0),
        (['error while handling argument "-dev": invalid device: CUDA0'], "no_device", 0),
        ([READY, "ROCm error: unspecified launch failure"], "device_lost", 1),
        (["ggml_vulkan: ErrorOutOfDeviceMemory", "WARNING: failed to allocate pinned memory"], None, None),
        (["failed to allocate CUDA0 buffer of size 9", READY], None, None),
        (
            ["failed to allocate compute buffers", "retrying without it", "CUDA error: out of memory"],
            "out_of_memory",
            2,
        ),
        ([READY, "srv send_error: task id = 0, error: the request is too long"], None, None),
        (["KeyError: 'w'", "RuntimeError: Engine core initialization failed."], "engine_died", 0),
        (["OSError: survived", "TypeError: not this one"], "engine_died", 1),
    ],
)
def test_the_last_unrecovered_error(tmp_path, lines, cause, said):
    (tmp_path / "log").write_text("\n".join(lines))
    facts = read_log(tmp_path / "log")
    assert facts.cause == cause
    assert facts.said == (None if said is None else lines[said])


@ON_BOTH_BUILDS
def test_a_broken_template_on_the_real_server(puppet, build):
    """The engine prints this refusal itself, and not through its logger, so the line is never lost."""
    use_build(puppet, build)
    (puppet.path / "broken.jinja").write_text("{% if %}{{")
    puppet.model("tiny", chat_template_file="broken.jinja")
    assert puppet.error("serve", "tiny", code=3)["cause"] == "bad_template"


def test_a_bare_switch_needs_a_value(real):
    real.model("tiny", extra_args="-fa")
    assert "needs a value after -fa" in real.error("fit", "tiny", code=2)["message"]


def test_a_missing_library_and_a_dead_worker_are_not_the_registrys_fault(project):
    fake_engine.install(project, rpc=[f"127.0.0.1:{project.port}"])
    server = project.path / "fake-bin" / "llama-server"
    server.write_text('#!/bin/sh\n[ $# = 1 ] && echo "version: 7 (abc1234)" || { echo "Failed to connect"; exit 1; }\n')
    assert "ggml-rpc-server" in project.error("fit", "fake", code=3)["hint"]
    server.write_text('#!/bin/sh\necho "error while loading shared libraries: libgomp.so.1: no such file"; exit 127\n')
    assert "libgomp.so.1" in project.error("fit", "fake", code=3)["hint"]


@pytest.mark.parametrize(
    ("library", "keys", "fails"),
    [
        (b"ggml_backend_cuda_reg", {}, True),
        (b"ggml_backend_cpu_reg", {}, False),
        (b"ggml_backend_cpu_reg", {"env": {"CUDA_VISIBLE_DEVICES": "0", "MAPPED_MIB": 1}}, False),
        (b"ggml_backend_cuda_reg", {"n_gpu_layers": 0}, False),
        (b"ggml_backend_cuda_reg", {"extra_args": "--device none"}, False),
        (b"ggml_backend_cuda_reg", {"env": {"CUDA_VISIBLE_DEVICES": "", "MAPPED_MIB": 1}}, False),
    ],
)
def test_a_load_on_the_cpu_of_a_gpu_box_is_known_by_its_buffers(project, monkeypatch, library, keys, fails):
    """Scripted, as a build with RPC behaves: it prints no warning."""
    nvml.install(monkeypatch, ("A", 30))
    fake_engine.install(project, **{"env": {"MAPPED_MIB": 1}} | keys)
    (project.path / "fake-bin/libggml.so").write_bytes(library)
    assert ("runs on the CPU" in project.run("serve", "fake", code=3 if fails else 0).stderr) == fails
