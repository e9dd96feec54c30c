"""The newest llama.cpp that Debian has, from its flags to a whole gate."""

import json
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest

from orchestrator.engines.llama_cpp.build import Build, flag_for_setting, words_for_setting
from orchestrator.engines.llama_cpp.flag_table import is_classed, row_of
from orchestrator.host.processes import wait_until
from orchestrator.serving import health
from tests.support.mesa import ONE, on_devices, variables_for
from tests.support.models import dense_model
from tests.support.project import CURRENT_BIN_DIR, ROOT, statuses
from tests.support.puppet import REPLY, use_puppet

pytestmark = pytest.mark.current


@pytest.fixture(scope="module")
def help_text():
    return subprocess.check_output([CURRENT_BIN_DIR / "llama-server", "--help"], text=True, stderr=subprocess.DEVNULL)


@pytest.fixture(scope="module")
def spellings(help_text):
    """Read apart from the product's own parser: the words that open each line that is not indented."""
    starts = re.findall(r"^(?:--?\w[^\s,]*,? *)+", help_text, re.MULTILINE)
    found = [word for start in starts for word in re.findall(r"[^\s,]+", start)]
    assert len(found) > 400
    return found


def test_each_of_its_flags_is_classed_by_what_it_does_to_memory(spellings):
    """When this fails, read what the new flags do, and add each to flag_table.py."""
    assert [flag for flag in spellings if not is_classed(flag)] == []


def test_the_table_alone_reads_each_setting_as_the_build_does(help_text, spellings):
    build = Build(help_text)
    for key in [flag.lstrip("-") for flag in spellings if flag != "-h"] + re.findall(r"\(env: (\w+)\)", help_text):
        flag = flag_for_setting(key, build)
        listed = build.listed_row(flag)
        assert flag_for_setting(key) in listed.synonyms_of(flag), key
        if listed.takes_value or row_of(flag):  # a switch that has no row is known by a value such as true
            assert len(words_for_setting(key, "0")) == len(words_for_setting(key, "0", build)), key


def test_it_is_pinned_by_its_release_or_its_build_number(current):
    said = subprocess.run([CURRENT_BIN_DIR / "llama-server", "--version"], capture_output=True, text=True).stderr
    release, number = re.search(r"version: (\S+) \(build (\d+)", said).groups()
    for version in (f"v{release}", release, f"b{number}"):
        current.engine("cpu", bin_dir=CURRENT_BIN_DIR, version=version)
        assert current.target("tiny").installation.pinned
    current.engine("cpu", bin_dir=CURRENT_BIN_DIR, version=f"v{release[:-2]}")
    assert current.error("fit", "tiny", code=3)["cause"] == "pin_mismatch"


@pytest.fixture
def single(current):
    """Upstream's one `llama` program, which Debian does not ship: a script passes each subcommand to the real one."""
    program = current.path / "single/llama"
    program.parent.mkdir()
    program.write_text(
        f'#!/bin/sh\necho "$@" >>{current.path}/calls\ncommand=$1; shift\ncase $command in\n'
        f'serve) exec {CURRENT_BIN_DIR}/llama-server "$@";;\n'
        f'fit-params) exec {CURRENT_BIN_DIR}/llama-fit-params "$@";;\n'
        "esac\nexit 1\n"
    )
    program.chmod(0o755)
    current.engine("cpu", bin_dir=program.parent)
    return current


def dry_runs(project):
    """A run that is repeated because a busy machine cut its log short counts once."""
    return len(
        {call for call in (project.path / "calls").read_text().splitlines() if call.startswith("fit-params -m ")}
    )


@pytest.mark.parametrize("keys", [{"extra_args": "--log-jsonl"}, {"env": {"LLAMA_ARG_LOG_JSONL": "1"}}])
def test_a_verdict_takes_two_dry_runs_however_it_logs(single, keys):
    single.model("tiny", **keys)
    served = single.json("serve", "tiny-nothink")
    assert dry_runs(single) == 2
    launch = json.loads(next(single.state.rglob("launch.json")).read_text())
    assert launch["sizing"]["method"] == "engine"
    assert {audit["part"] for audit in launch["audits"] if audit["within_tolerance"]} == {"weights", "kv", "compute"}
    assert served["kv_mib"] == 47.81


def test_a_dry_run_that_fails_with_fewer_tokens_leaves_the_larger_figure(single):
    exact = single.json("fit", "tiny")["compute_mib"]
    program = single.path / "single/llama"
    program.write_text(
        program.read_text().replace("command=", 'case "$*" in *no_vocab*) echo no; exit 1;; esac\ncommand=')
    )
    assert single.json("fit", "tiny")["compute_mib"] > 3 * exact


def test_a_preset_for_the_single_program_starts_it_with_its_subcommand(single):
    text = single.run("export", "tiny-nothink", "--all", "--to", "preset").stdout
    assert "single/llama serve " in text
    assert not re.search(r"^serve\b", text, re.MULTILINE)


def test_the_default_pair_passes(current):
    current.shorten_gate()
    found = current.json("smoke", "tiny")
    assert [statuses(model["gate"])["recall"] for model in found["models"]] == ["pass", "pass"]


def test_a_puppet_passes_on_vulkan(current):
    use_puppet(current)
    current.shorten_gate()
    on_devices(current, ONE, n_gpu_layers=1, extra_args="--no-warmup --no-op-offload")  # its attention is slow
    found = statuses(current.json("gate", "tiny-nothink"))
    assert found["gpu_offload"] == "pass"
    assert found["prompt_cache"] == "pass"


def test_a_server_that_is_busy_with_one_long_answer_is_not_called_frozen(current, monkeypatch):
    monkeypatch.setattr(health, "PATIENCE_S", 8)  # it logs its progress every three seconds
    served = current.json("serve", "tiny-nothink")
    request = {"prompt": "Once", "max_tokens": 4000, "ignore_eos": True}
    with ThreadPoolExecutor() as pool:
        pool.submit(httpx.post, f"{served['base_url']}/completions", json=request, timeout=600)
        assert wait_until(lambda: re.search(r"n_(gen|decoded) =", Path(served["log"]).read_text()), 120)
        checked = current.json("status", "--check", code=(0, 3))
        current.run("stop")
    assert checked["servers"][0]["problem"] is None


def test_its_refusals_are_named(current):
    current.model("tiny", file=dense_model(current.path, architecture="novel")[0])
    assert current.error("fit", "tiny", code=3)["cause"] == "unknown_architecture"
    error = current.error("serve", "tiny", "--set", "extra_args=--no-mmap", code=2)
    assert "--load-mode none" in error["hint"]


def test_its_router_serves_an_exported_preset(current):
    use_puppet(current)
    current.model("tiny", extra_args="--lazy-mode on -cms 512")
    current.run("export", "tiny-nothink", "--all", "--to", "preset", "--output", "presets.ini")
    argv = [
        CURRENT_BIN_DIR / "llama-server",
        "--port",
        str(current.port),
        "--models-preset",
        "presets.ini",
        "--offline",
    ]
    with subprocess.Popen(argv, cwd=current.path) as router:
        try:
            assert wait_until(lambda: current.run("gate", *flags_for(current), code=(0, 3)).returncode == 0, 60, 0.5)
        finally:
            router.terminate()
    imported = current.json("import", "presets.ini", "--prefix", "back-", "--engine", "cpu")["imported"]
    assert " ".join(current.entry(imported[0]).extra_args).count("-mode on") == 1
    assert current.json("fit", imported[0])["verdict"] == "fits"


def flags_for(project):
    flags = ["--url", f"http://127.0.0.1:{project.port}", "--model", "tiny-nothink", "--max-tokens", "32"]
    return [*flags, "--prompt-tokens", "1500", "--advisory", "accuracy,recall,multi_turn"]


@pytest.mark.thorough
def test_the_hardware_check_passes_on_mesas_device_and_reports_nothing_personal(tmp_path, monkeypatch):
    for name, value in variables_for(ONE).items():
        monkeypatch.setenv(name, value)
    argv = [sys.executable, "-m", "scripts.check_hardware", CURRENT_BIN_DIR, "--report", tmp_path / "report.json"]
    done = subprocess.run(argv, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    text = (tmp_path / "report.json").read_text()
    results = {check["name"]: check["result"] for check in json.loads(text)["checks"]}
    assert results["all layers: the fit against the log"] == results["all layers: the reply"] == "pass"
    assert results["all layers: the fit against the driver"] == "not observed"
    assert results["a model that is too large"] == "pass"
    assert REPLY in text
    assert not re.search(r"/\w+/", text)
