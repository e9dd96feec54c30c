"""A log names the first cause of a failure, and the step that cures it."""

import re

import pytest

from orchestrator.engines.target import read_log
from orchestrator.host.processes import wait_until
from tests.support import fake_engine
from tests.support.project import reference

# Each reference log's cause, and the words that its summary and its fix must hold.
REPORTED = {
    "cuda-watchdog.log": ("device_lost", "watchdog", "GGML_CUDA_DISABLE_GRAPHS"),
    "kernel-xid.log": ("device_lost", "Xid 8.*llama-server", "GGML_CUDA_DISABLE_GRAPHS"),
    "missing-mtp-tensor.log": ("bad_model", "blk.40.*MTP layer", "^Pin a newer build"),
    "read-bad-address.log": ("read_failed", "no fault of the file", "another build.*mmap = true"),
    "segfault-at-load.log": ("engine_died", "crashed while loading", "another build.*bisect"),
    "vllm-mamba-blocks.log": ("not_enough_kv_memory", "939", "^Lower n_parallel to 939 or less.$"),
    "vllm-unknown-architecture.log": ("unknown_architecture", "Spark2_5ForCausalLM", "newer vLLM.*plug-in"),
    "vllm-unknown-weight.log": ("unknown_weight", "MTP layer", "newer vLLM.*older revision.*speculation"),
    "vllm-worker-uva.log": ("no_pinned_memory", "pinned memory", "WSL2.*VLLM_WSL2_ENABLE_PIN_MEMORY"),
}
LOADING = "srv    load_model: loading model 'm.gguf'"
LOAD_ERROR = "llama_model_load: error loading model: "
HEADER_ERROR = "gguf_init_from_file_impl: "


def facts_of(tmp_path, lines):
    (tmp_path / "log").write_text("\n".join(lines) + "\n")
    return read_log(tmp_path / "log")


def engine_that_prints(project, text, then, **keys):
    """Scripted, since no real engine here can be made to crash or to lose a GPU."""
    fake_engine.install(project, **keys)
    (project.path / "printed").write_text(text)
    server = project.path / "fake-bin" / "llama-server"
    server.write_text(server.read_text().partition("exec ")[0] + f'cat "{project.path}/printed"; ulimit -c 0; {then}\n')


def test_every_reference_failure_is_listed():
    assert {path.name for path in reference("failures").glob("*.log")} == set(REPORTED)


@pytest.mark.parametrize("name", REPORTED)
def test_a_reference_failure_gives_its_cause_and_its_cure(project, name):
    cause, summary, fix = REPORTED[name]
    found = project.json("log", reference("failures") / name)
    assert (found["outcome"], found["cause"]) == ("fatal", cause)
    assert re.search(summary, found["summary"])
    assert re.search(fix, found["fix"])
    assert "download" not in found["fix"].lower()


@pytest.mark.parametrize("name", [name for name in REPORTED if not name.startswith(("vllm", "kernel"))])
def test_a_reference_failure_gives_the_same_through_a_failed_load(project, name):
    engine_that_prints(project, (reference("failures") / name).read_text(), "exit 1")
    error = project.error("serve", "fake", code=3)
    cause, summary, fix = REPORTED[name]
    assert error["cause"] == cause
    assert re.search(summary, error["message"])
    assert re.search(fix, error["hint"])


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        ([f"{LOAD_ERROR}tensor 'a' data is not within the file bounds, model is corrupted or incomplete"], "bad_gguf"),
        ([f"{HEADER_ERROR}invalid magic characters: '<!DO', expected 'GGUF'", f"{LOAD_ERROR}failed"], "bad_gguf"),
        ([f"{HEADER_ERROR}failed to read key-value pairs", f"{LOAD_ERROR}failed"], "bad_gguf"),
        (
            [f"{HEADER_ERROR}tensor name 3 is too long: 70 >= 64", f"{HEADER_ERROR}failed to read tensor info"],
            "bad_model",
        ),
        ([f"{HEADER_ERROR}failed to read magic", "clip_init: failed to load model 'p.gguf'"], "bad_projector"),
        (["gguf_init_from_file: failed to open GGUF file 'm.gguf' (Permission denied)", LOAD_ERROR], "missing_file"),
        ([f"{LOAD_ERROR}done_getting_tensors: wrong number of tensors; expected 9, got 7"], "bad_model"),
        ([f"{LOAD_ERROR}error loading model vocabulary: unknown pre-tokenizer type: 'new'"], "bad_model"),
        ([f"{LOAD_ERROR}missing tensor 'blk.9.attn_q.weight'"], "bad_model"),
        ([f"{LOAD_ERROR}read error: Bad address"], "read_failed"),
        ([f"{LOAD_ERROR}read error: Input/output error"], "os_error"),
        ([f"{LOAD_ERROR}unable to allocate ROCm0 buffer"], "out_of_memory"),
        ([f"{LOAD_ERROR}mmap failed: Cannot allocate memory"], "out_of_memory"),
        (["SafetensorError: Error while deserializing header: incomplete metadata"], "bad_safetensors"),
        (["SafetensorError: Error while deserializing header: unknown variant `F4`"], "engine_died"),
    ],
)
def test_a_download_is_advised_only_for_a_file_that_is_shown_to_be_bad(tmp_path, lines, cause):
    facts = facts_of(tmp_path, lines)
    assert (facts.cause, facts.said) == (cause, lines[0])
    assert ("download" in facts.fix.lower()) == (cause in ("bad_gguf", "bad_safetensors"))


@pytest.mark.parametrize("error", ["missing tensor 'blk.9.a'", "check_tensor_dims: tensor 'blk.9.a' not found"])
def test_a_missing_tensor_is_named_in_either_wording(tmp_path, error):
    assert "no tensor blk.9.a" in facts_of(tmp_path, [LOAD_ERROR + error]).summary


def test_a_drafters_fault_is_not_taken_for_the_models(tmp_path):
    echo = "srv load_model: failed to load draft model, 'd.gguf'"
    facts = facts_of(tmp_path, [f"{HEADER_ERROR}failed to read magic", echo, echo])
    assert facts.summary.count("draft model") == 1


@pytest.mark.parametrize(
    ("line", "summary"),
    [
        ("Segmentation fault (core dumped)", "crashed while loading"),
        ("./run.sh: line 3:  70 Segmentation fault      llama-server -m m.gguf", "crashed while loading"),
        ("llama-1 exited with code 139", "crashed while loading"),
        ("Illegal instruction (core dumped)", "this processor"),
        (".........Killed", "something killed it while loading"),
        ("0.01.2 D request: why does it say Segmentation fault, or Killed", None),
    ],
)
def test_an_ending_that_only_the_shell_reports(tmp_path, line, summary):
    facts = facts_of(tmp_path, [LOADING, line])
    assert (facts.outcome == "fatal") == (summary is not None)
    assert (summary or "") in (facts.summary or "")


def logged(process, level, *messages):
    return [f"({process} pid=7) {level} 12-01 10:00:00 [file.py:1] {message}" for message in messages]


def traceback(package, exception, source="run()"):
    frame = f'  File "/venv/lib/python3.12/site-packages/{package}/a.py", line 1, in f'
    return ["Traceback (most recent call last):", frame, f"    {source}", exception]


def worker_fails(*lines):
    return [
        *logged("Worker", "ERROR", "WorkerProc failed to start.", *lines),
        *logged("EngineCore", "ERROR", "EngineCore failed to start."),
        *logged(
            "EngineCore", "ERROR", *traceback("vllm", "Exception: WorkerProc initialization failed due to an error")
        ),
        *traceback("vllm", "RuntimeError: Engine core initialization failed. See root cause above."),
    ]


SURVIVED = logged("Worker", "ERROR", *traceback("triton", "ImportError: no kernels"))
VLLM_READY = "(APIServer pid=1) INFO:     Application startup complete."
DIED = "Worker proc VllmWorker-0 died unexpectedly (exit code: -9), shutting down executor."
NO_UVA = "RuntimeError: UVA is not available"
CHAIN = "The above exception was the direct cause of the following exception:"
HEADING = "pydantic_core._pydantic_core.ValidationError: 1 validation error for ModelConfig"


@pytest.mark.parametrize(
    ("lines", "cause", "said"),
    [
        (worker_fails(*traceback("vllm", "TypeError: odd")), "engine_died", "TypeError: odd"),
        (SURVIVED + worker_fails(*traceback("vllm", "AssertionError")), "engine_died", "AssertionError"),
        (
            worker_fails(*traceback("vllm", NO_UVA, 'raise RuntimeError("UVA is not available")')),
            "no_pinned_memory",
            NO_UVA,
        ),
        (worker_fails("OSError: first", CHAIN, "RuntimeError: second"), "engine_died", "OSError: first"),
        (worker_fails("triton.errors.OutOfResources: shared"), "engine_died", "triton.errors.OutOfResources: shared"),
        (worker_fails("KeyError: 'layers.0.w2_weight'"), "unknown_weight", "KeyError: 'layers.0.w2_weight'"),
        ([*worker_fails("TypeError: odd"), "OSError: Address already in use"], "engine_died", "TypeError: odd"),
        (
            [
                *logged("Worker", "WARNING", "CUDA out of memory, so a tactic is skipped"),
                *worker_fails("TypeError: odd"),
            ],
            "engine_died",
            "TypeError: odd",
        ),
        (
            [VLLM_READY, *SURVIVED, *logged("EngineCore", "ERROR", DIED, "EngineCore encountered a", "OSError: gone")],
            "engine_died",
            DIED,
        ),
        (
            [VLLM_READY, *logged("EngineCore", "ERROR", "EngineCore encountered a", "RuntimeError: CUDA error: x")],
            "device_lost",
            "RuntimeError: CUDA error: x",
        ),
        (
            [*traceback("pydantic", HEADING), "  Value error, no such dtype", "    For further information visit x"],
            "engine_died",
            "Value error, no such dtype",
        ),
        (
            [*SURVIVED, *traceback("pydantic", HEADING), "  Value error, ['A'] failed to be inspected."],
            "engine_broken",
            "ImportError: no kernels",
        ),
        (SURVIVED + logged("Worker", "INFO", "Using another back end"), None, None),
        (logged("Worker", "WARNING", *traceback("torch", "OSError: optional")), None, None),
        ([VLLM_READY, *traceback("jinja2", "jinja2.exceptions.TemplateError: one request's")], None, None),
        (worker_fails("TypeError: odd") + logged("APIServer", "INFO", "non-default args: {}"), None, None),
    ],
)
def test_vllm_names_the_first_error_that_it_did_not_survive(tmp_path, lines, cause, said):
    facts = facts_of(tmp_path, logged("APIServer", "INFO", "version 0.33.0") + lines)
    assert (facts.engine, facts.cause, facts.said) == ("vllm", cause, said)


def test_a_traceback_from_a_library_names_it_whatever_follows(tmp_path):
    error = "tokenizers.errors.BadMerge: no such token"
    ending = [
        "and more of its message",
        "[rank0]:[W1201 10:00:00 ProcessGroupNCCL.cpp:1] Warning: it was not destroyed",
    ]
    facts = facts_of(tmp_path, ['  File "/venv/vllm/a.py", line 1, in main', *traceback("tokenizers", error), *ending])
    assert (facts.engine, facts.outcome, facts.said) == ("vllm", "fatal", error)
    assert "the library tokenizers" in facts.summary


def test_a_file_that_just_stops_gets_a_next_step_and_is_not_called_a_crash(project):
    (project.path / "x.log").write_text(f"{LOADING}\n")
    found = project.json("log", "x.log")
    assert (found["outcome"], found["cause"], found["said"]) == ("fragment", None, LOADING)
    assert "loading weights" in found["summary"]
    assert "journalctl -k" in found["fix"]


@pytest.mark.parametrize(
    ("then", "cause", "message", "hint"),
    [
        ("kill -SEGV $$", "engine_died", "crashed while loading", "bisect"),
        ("kill -ILL $$", "engine_broken", "this processor", "Build"),
        ("kill -KILL $$", "engine_died", "killed by signal 9", "journalctl -k"),
        ("exit 1", "engine_died", "exited with code 1", "another build"),
    ],
)
def test_a_load_whose_log_just_stops_is_explained_by_how_it_ended(project, then, cause, message, hint):
    engine_that_prints(project, f"{LOADING}\n", then)
    error = project.error("serve", "fake", code=3)
    assert (error["cause"], error["said"]) == (cause, LOADING)
    assert message in error["message"]
    assert hint in error["hint"]
    for source in ("fake", error["log"]):
        found = project.json("log", source)
        assert (found["outcome"], found["cause"], found["fix"]) == ("fatal", cause, error["hint"])


@pytest.mark.parametrize(
    ("closing", "then", "stops_short"),
    [
        ("", "exit 1", True),
        ("", "kill -SEGV $$", True),
        ("", "kill -KILL $$", False),
        ("0.1.2 E new: no such thing\n0.1.3 I srv: cleaning up\n", "exit 1", False),
        ("main: server is listening on http://127.0.0.1:1\n", "kill -SEGV $$", False),
    ],
)
def test_a_load_that_may_have_lost_its_reason_says_so(project, closing, then, stops_short):
    engine_that_prints(project, f"{LOADING}\n{closing}", then)
    assert ("stops short" in project.error("serve", "fake", code=3)["hint"]) == stops_short


@pytest.mark.parametrize("then", ["exit 1", "exec sleep 60"], ids=["it exits", "it hangs"])
def test_a_failed_load_names_the_cause_in_its_log(project, then):
    engine_that_prints(project, f"{LOADING}\n{LOAD_ERROR}read error: Bad address\n", then, stall_timeout_s=1)
    assert project.error("serve", "fake", code=3)["cause"] == "read_failed"


def test_a_load_that_still_runs_is_not_called_a_crash(project):
    engine_that_prints(project, f"{LOADING}\n", "exec sleep 60")
    project.start("serve", "fake")
    assert wait_until(lambda: any(log.stat().st_size for log in project.state.rglob("server.log")), 60)
    found = project.json("log", "fake")
    assert (found["cause"], found["summary"], found["fix"]) == (None, "it is still loading weights", None)
