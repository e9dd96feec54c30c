import json
import os
import shutil
import signal
import subprocess
import sys

import httpx
import psutil
import pytest

from orchestrator.host.memory import host_pool
from orchestrator.host.processes import wait_until


def test_serve_status_log_swap_and_stop(real):
    real.env["LLAMA_ARG_N_PREDICT"] = "1"
    started = real.run("serve", "tiny", "--json")
    served = json.loads(started.stdout)
    assert "ignoring LLAMA_ARG_N_PREDICT" in started.stderr
    assert "LLAMA_ARG_N_PREDICT" not in psutil.Process(served["pid"]).environ()
    assert served["kv_mib"] == real.json("log", "tiny")["kv_mib"] == real.json("fit", "tiny")["kv_mib"] > 0
    assert [audit["within_tolerance"] for audit in served["audits"]] == [True] * 3
    assert real.json("serve", "tiny")["pid"] == served["pid"]
    assert "tiny is ready on port" in real.error("serve", "tiny-nothink", code=3)["message"]

    twin = real.json("serve", "tiny-nothink", "--replace")
    question = {
        "messages": [{"role": "user", "content": "What is the capital of France?"}],
        "temperature": 0,
        "max_tokens": 16,
    }
    assert "Paris" in httpx.post(f"{twin['base_url']}/chat/completions", json=question).text
    assert [(s["name"], s["problem"]) for s in real.json("status", "--check")["servers"]] == [("tiny-nothink", None)]
    assert real.json("stop")["stopped"] == ["tiny-nothink"]
    assert real.processes() == []
    assert real.json("status")["servers"] == []
    assert real.json("stop", "tiny")["stopped"] == []


def test_concurrent_serves_start_one_server(real):
    racers = [real.start("serve", "tiny", "--json") for _ in range(3)]
    outputs = [json.loads(racer.communicate()[0]) for racer in racers]
    assert len({output["pid"] for output in outputs if "pid" in output}) == 1
    assert [process.name for process in real.processes()].count("llama-server") == 1


def test_a_stranger_on_the_port_is_named_and_left_alone(real, scripted):
    stranger = scripted(port=real.port)
    error = real.error("serve", "tiny", "--replace", code=3)
    assert error["cause"] == "port_taken"
    assert f"pid {os.getpid()}" in error["message"]
    assert httpx.get(f"{stranger.url}/health").is_success


@pytest.mark.parametrize(("number", "code"), [(signal.SIGKILL, -9), (signal.SIGINT, 130), (signal.SIGHUP, 130)])
def test_a_gates_server_dies_with_its_owner(real, number, code):
    owner = real.start("gate", "tiny")
    assert wait_until(lambda: list(real.state.rglob("server.log")), 60)
    owner.send_signal(number)
    assert owner.wait(60) == code
    assert wait_until(lambda: not real.processes(), 20)


def test_a_served_model_survives_its_terminal_but_not_its_supervisor(real):
    serving = real.start("serve", "tiny", "--json", start_new_session=True)
    assert wait_until(lambda: list(real.state.rglob("server.log")), 60)
    os.killpg(serving.pid, signal.SIGHUP)
    served = json.loads(serving.communicate()[0])
    assert httpx.get(f"{served['base_url']}/models").is_success
    os.kill(served["supervisor_pid"], signal.SIGKILL)
    assert wait_until(lambda: not real.processes(), 10)
    assert real.json("status")["ended"][0]["cause"] == "supervisor_died"


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_an_engine_killed_in_the_gate_is_an_error_not_a_verdict(real, number):
    owner = real.start("gate", "tiny", "--json")
    assert wait_until(lambda: list(real.state.rglob("gate-replies.jsonl")), 90)
    next(process for process in real.processes() if process.name == "llama-server").send(number)
    assert json.loads(owner.communicate(timeout=60)[0])["error"]["cause"] == "engine_died"
    assert owner.returncode == 3
    assert list(real.state.rglob("gate.json")) == []


@pytest.mark.alone
def test_the_guard_stops_a_server_when_a_real_process_eats_the_memory(real):
    floor_mib = int(host_pool().available_mib) - 1500
    real.model("tiny", memory_floor_mib=floor_mib)
    served = real.json("serve", "tiny")
    assert psutil.pid_exists(served["pid"])
    # It eats until the floor is well passed, since other programs may give memory back meanwhile.
    eat = "eaten = []\nfor _ in zip(range(24), open(0)): eaten.append(b'x' * 250 * 2**20); print(flush=True)"
    with subprocess.Popen(
        [sys.executable, "-c", eat], bufsize=0, stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as eater:

        def is_stopped():
            if host_pool().available_mib > floor_mib - 600:
                eater.stdin.write(b"\n")
                eater.stdout.readline()
            return not real.processes()

        assert wait_until(is_stopped, 120)
        assert eater.poll() is None
    assert real.json("status")["ended"][0]["cause"] == real.json("log", "tiny")["cause"] == "memory_guard"


def test_a_key_is_enforced_and_never_recorded(real):
    real.model("tiny", api_key_env="MY_KEY")
    assert real.error("serve", "tiny", code=2)["cause"] == "api_key_missing"
    real.env["MY_KEY"] = "very-secret-key"
    served = real.json("serve", "tiny")
    assert httpx.post(f"{served['base_url']}/chat/completions", json={}).status_code == 401
    assert "very-secret" not in str([process.cmdline for process in real.processes()])
    assert not [path for path in real.state.rglob("*") if path.is_file() and b"very-secret" in path.read_bytes()]
    assert "very-secret" not in real.run("show", "tiny", "--json").stdout + real.run("unit", "tiny").stdout


def test_a_host_that_is_not_this_machine_is_refused(real):
    real.model("tiny", host="192.0.2.1", allow_keyless=True)  # reserved for documentation, so the bind fails
    assert real.error("serve", "tiny", code=2)["cause"] == "bad_value"


def test_the_unit_carries_what_the_engine_and_the_hub_read_and_no_secret(project):
    project.model("m", file="m.gguf")
    carried = {"HF_HUB_CACHE": "/hub", "CUDA_VISIBLE_DEVICES": "1", "LD_LIBRARY_PATH": "/lib", "HSA_ENABLE_SDMA": "0"}
    project.env |= carried | {"HF_TOKEN": "s3cret", "https_proxy": "http://me:s3cret@127.0.0.1:1", "EDITOR": "vi"}
    unit = project.run("unit", "m").stdout
    assert {f'Environment="{name}={value}"' for name, value in carried.items()} <= set(unit.splitlines())
    assert "s3cret" not in unit
    assert "EDITOR" not in unit


def test_the_unit_is_valid_and_its_command_serves_until_terminated(real):
    folder = real.path / 'my "models" 100%'
    folder.mkdir()
    registry = shutil.copy(real.registry_path, folder)
    unit = real.run("unit", "tiny", "--registry", registry).stdout
    assert r'my \"models\" 100%%/models.toml"' in unit
    assert unit.partition("ExecStart=")[2].partition("\n")[0].endswith('"serve" "tiny" "--foreground"')
    if shutil.which("systemd-analyze"):
        (real.path / "tiny.service").write_text(unit)
        verified = subprocess.run(
            ["systemd-analyze", "verify", real.path / "tiny.service"], capture_output=True, text=True
        )
        assert "tiny.service" not in verified.stderr
    service = real.start("serve", "tiny", "--foreground")
    assert "is serving at" in service.stdout.readline()
    assert "already served" in real.run("serve", "tiny").stderr
    service.terminate()
    assert service.wait(30) == 0
    assert real.processes() == []


def test_doctor_finds_a_taken_port_and_changes_nothing(real, scripted):
    scripted(port=real.port)
    before = set(real.path.rglob("*"))
    checks = {check["name"]: check for check in real.json("doctor")["checks"]}
    assert {"gpu", "memory", "disk", "engine cpu", "swap", "earlyoom", "logout"} <= checks.keys()
    assert checks["ports"]["status"] == "warn"
    assert all(check["fix"] for check in checks.values() if check["status"] != "pass")
    assert set(real.path.rglob("*")) == before
