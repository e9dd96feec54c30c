"""The real llama-server in real containers, on podman."""

import json
import os
import shutil
import signal
import socket
import subprocess
from pathlib import Path
from unittest import mock

import httpx
import psutil
import pytest

from orchestrator.host import ports
from orchestrator.host.containers import Container
from orchestrator.host.processes import wait_until
from tests.support.models import dense_model, huge_model
from tests.support.podman import SETS_UP

pytestmark = pytest.mark.containers

IMAGE = "localhost/llama:latest"


@pytest.fixture
def boxed(puppet, tiny, podman):
    puppet.engine("box", **podman.llama_cpp(IMAGE, tiny.bin_dir))
    puppet.model("tiny", engine="box")
    return puppet


def ours(podman):
    return [name for name in podman.containers() if name != "orchestrator-8080-rank0"]


def inside(project):
    (server,) = project.state.glob("servers/*.json")
    record = Path(json.loads(server.read_text())["path"], "process.json")
    assert wait_until(lambda: json.loads(record.read_text())["first_inside"], 60)  # a tiny model can be ready sooner
    return psutil.Process(json.loads(record.read_text())["first_inside"]["pid"])


def sizes(fit):
    return {key: fit[key] for key in ("method", "weights_mib", "kv_mib", "compute_mib", "need_mib")}


def test_a_twin_passes_with_the_fit_of_the_native_engine(boxed, podman):
    native = boxed.json("fit", "tiny-nothink", "--set", "engine=cpu")
    assert sizes(boxed.json("fit", "tiny-nothink")) == sizes(native)
    assert native["method"] == "engine"
    found = boxed.json("smoke", "tiny-nothink")
    assert [model["passed"] for model in found["models"]] == [True]
    launch = json.loads(Path(found["run_dir"], "tiny-nothink/launch.json").read_text())
    assert launch["pin"].startswith(f"image {IMAGE} sha256:")
    assert {audit["within_tolerance"] for audit in launch["audits"]} == {True}
    assert ours(podman) == []


def test_97_gb_on_the_hub_are_sized_inside_and_a_wrong_flag_is_refused_there(boxed, hub):
    hub.publish("org/huge", {path.name: path for path in huge_model(boxed.path / "huge")})
    boxed.model("huge", engine="box", repo="org/huge", ctx_size=4096)
    found = boxed.json("fit", "huge", "--box", "gb10", "--method", "engine")
    assert found["method"] == "engine"
    assert found["weights_mib"] == pytest.approx(97e9 / 2**20, rel=0.05)
    error = boxed.error("serve", "tiny", "--set", "cache_type_k=tq3_0", code=2)
    assert "does not know the KV type tq3_0" in error["message"]


def test_an_entrypoint_sets_up_files_are_read_only_and_the_key_is_on_no_command_line(boxed, tiny, podman):
    podman.image("localhost/set-up", entrypoint=["/set-up"], env={"ENGINE": tiny.bin_dir}, scripts={"/set-up": SETS_UP})
    (boxed.path / "a,b:c").mkdir()
    template = boxed.path / "a,b:c/t.jinja"
    template.write_text(boxed.entry("tiny").chat_template_file.read_text())
    (boxed.path / "any.gbnf").write_text("root ::= .+")
    boxed.model("tiny", image="localhost/set-up", api_key_env="MY_KEY", env={"HOME": "/tmp", "A_TOKEN": "t0ken"})
    boxed.model("tiny", chat_template_file=template, extra_args=["--grammar-file", "any.gbnf"])
    boxed.env["MY_KEY"] = "s3cret"
    served = boxed.json("serve", "tiny-nothink")
    engine = inside(boxed)
    assert engine.environ().items() >= {"SET_UP": "yes", "HOME": "/tmp", "A_TOKEN": "t0ken"}.items()
    assert httpx.post(f"{served['base_url']}/completions", json={"prompt": "a"}).status_code == 401
    command_lines = str([process.info for process in psutil.process_iter(["cmdline"])])
    assert "s3cret" not in command_lines
    assert "t0ken" not in command_lines
    (name,) = ours(podman)
    writes = 'for file; do (: >>"$file") 2>/dev/null && echo "$file"; done; echo kept >/root/.nv/kernel'
    assert podman("exec", name, "sh", "-c", writes, "sh", boxed.entry("tiny").file, template) == ""

    error = boxed.error("serve", "tiny", "--replace", "--set", "health_timeout_s=0.01", code=3)
    assert "is serving again" in error["message"]
    (brought_back,) = ours(podman)
    assert brought_back != name
    assert podman("exec", brought_back, "cat", "/root/.nv/kernel") == "kept"


@pytest.mark.parametrize(
    ("script", "is_bypassed"),
    [
        (None, False),
        ('export A=1; exec llama-server "$@"', False),
        ('echo "Unknown command: $@"', True),
    ],
    ids=["no entrypoint", "a wrapper", "a dispatcher"],
)
def test_the_server_is_found_whatever_the_entrypoint(boxed, tiny, podman, script, is_bypassed):
    entry = {"entrypoint": ["/start"], "scripts": {"/start": f"#!/bin/sh\n{script}\n"}} if script else {}
    found_by = {"links": {"/app": tiny.bin_dir}} if is_bypassed else {"env": {"PATH": f"{tiny.bin_dir}:/bin"}}
    podman.image("localhost/other", **entry, **found_by)
    boxed.model("tiny", image="localhost/other")
    shown = boxed.json("show", "tiny")
    assert ("--entrypoint" in shown["argv"]) is is_bypassed
    assert any("bypassed" in note for note in shown["notes"]) is is_bypassed
    assert boxed.json("fit", "tiny")["method"] == "engine"


def test_a_variable_in_the_image_counts_in_the_fit(boxed, tiny, podman):
    podman.llama_cpp("localhost/long", tiny.bin_dir, env={"LLAMA_ARG_CTX_SIZE": "8192"})
    boxed.model("dense", engine="box", image="localhost/long", file=dense_model(boxed.path)[0])
    assert boxed.json("fit", "dense")["kv_mib"] == boxed.json("fit", "dense", "--set", "ctx_size=8192")["kv_mib"]


def test_a_moved_tag_is_named_and_not_followed_until_pull(boxed, tiny, podman):
    first = boxed.json("pull", "tiny")["models"][0]["pin"].split()[-1]
    podman.llama_cpp(IMAGE, tiny.bin_dir, env={"REBUILT": "1"})
    shown = boxed.json("show", "tiny")
    assert first in shown["argv"]
    assert "has moved" in shown["notes"][0]
    assert "has moved" in boxed.run("fit", "tiny").stdout
    assert "has moved" in boxed.run("doctor", code=(0, 1)).stdout
    podman("rmi", first)
    assert boxed.error("serve", "tiny", code=3)["cause"] == "pin_mismatch"
    second = boxed.json("pull", "tiny")["models"][0]["pin"].split()[-1]
    assert second != first
    assert boxed.json("show", "tiny")["notes"] == []
    assert boxed.json("show", "tiny", "--set", f"image={second}")["pin"] == f"image {second}"
    digest = podman("image", "inspect", "--format", "{{index .RepoDigests 0}}", IMAGE)
    assert boxed.json("show", "tiny", "--set", f"image={digest}")["pin"] == f"image {digest}"


def test_what_cannot_run_is_named(boxed, podman):
    assert boxed.error("serve", "tiny", "--set", "image=localhost/absent", code=3)["cause"] == "install_failed"
    assert boxed.error("serve", "tiny", "--set", "image=localhost/bystander:1", code=3)["cause"] == "engine_broken"
    box = boxed.tables["engines"]["box"]
    boxed.engine("box", **box | {"container_args": ["--no-such-flag"]})
    assert "--no-such-flag" in boxed.error("serve", "tiny", code=3)["said"]
    boxed.engine("box", **box | {"mounts": ["./absent:/data"]})
    assert boxed.error("serve", "tiny", code=2)["cause"] == "missing_file"


@pytest.mark.parametrize("victim", ["supervisor", "client", "engine"])
def test_whatever_is_killed_the_container_goes_with_no_further_command(boxed, podman, victim):
    served = boxed.json("serve", "tiny-nothink")
    engine = inside(boxed)
    if victim == "supervisor":
        engine.suspend()  # so that it does not leave at its client's SIGTERM
    os.kill({"supervisor": served["supervisor_pid"], "client": served["pid"], "engine": engine.pid}[victim], 9)
    assert wait_until(lambda: not ours(podman) and not boxed.processes(), 20)
    assert ports.refuses_connections("127.0.0.1", boxed.port)
    cause = "supervisor_died" if victim == "supervisor" else "engine_died"
    assert boxed.json("status")["ended"][0]["cause"] == cause


def test_a_killed_command_takes_its_container_with_it(boxed, podman):
    gating = boxed.start("gate", "tiny-nothink")
    assert wait_until(lambda: not ports.refuses_connections("127.0.0.1", boxed.port), 60)
    gating.kill()
    assert wait_until(lambda: not ours(podman) and not boxed.processes(), 20)


def test_with_all_of_ours_killed_and_no_records_the_next_load_clears_the_container(boxed, podman):
    boxed.json("serve", "tiny-nothink")
    victims = [one for one in boxed.processes() if one.name != "conmon"]
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for victim in sorted(victims, key=lambda one: one.name != "podman"):
            victim.send(number)
    (orphan,) = ours(podman)
    subprocess.run(["rm", "-r", boxed.state], check=True)
    boxed.json("serve", "tiny-nothink")
    assert len(ours(podman)) == 1
    assert orphan not in ours(podman)


def test_a_frozen_engine_is_seen_and_stop_returns_only_when_it_is_gone(boxed, podman):
    boxed.json("serve", "tiny-nothink")
    engine = inside(boxed)
    engine.suspend()
    assert "suspended" in boxed.json("status", "--check", code=3)["servers"][0]["problem"]
    boxed.run("stop")
    assert ours(podman) == []
    assert not engine.is_running()


def test_the_guard_removes_it(boxed, podman):
    floor = f"memory_floor_mib={psutil.virtual_memory().total // 2**20}"
    assert boxed.error("serve", "tiny", "--force", "--set", floor, code=3)["cause"] == "memory_guard"
    assert ours(podman) == []


def test_where_its_processes_are_another_users_the_container_says_which_sockets_it_holds(boxed, podman):
    """As under Docker. Root sees every process, so that is scripted."""
    with mock.patch.object(ports, "listeners", lambda host, port: {None}):
        boxed.json("serve", "tiny-nothink")
    held = Container("podman", *ours(podman)).sockets()
    assert ports.listening_sockets("127.0.0.1", boxed.port) <= held
    with socket.create_server(("127.0.0.1", 0)) as stranger:
        assert not ports.listening_sockets("127.0.0.1", stranger.getsockname()[1]) <= held


def test_a_trial_and_a_bisection_take_images(boxed, tiny, podman):
    for number in (1, 2, 3, 4):
        planted = {"LLAMA_ARG_FLASH_ATTN": "never"} if number > 2 else {}
        podman.llama_cpp(f"localhost/llama:{number}", tiny.bin_dir, env={"BUILD": number} | planted)
    among = [word for number in (2, 3) for word in ("--among", f"localhost/llama:{number}")]
    found = boxed.json("bisect", "tiny-nothink", "--good", "localhost/llama:1", "--bad", "localhost/llama:4", *among)
    assert (found["last_good"], found["first_bad"]) == ("localhost/llama:2", "localhost/llama:3")
    planned = boxed.json("trial", "tiny-nothink", "--vary", "image=localhost/llama:2,localhost/llama:3", "--dry-run")
    assert [load["set"] for load in planned["loads"] if load["set"]] == [{"image": "localhost/llama:2"}]
    assert list(planned["not_loaded"]) == ["image=localhost/llama:3"]


def test_a_client_that_dies_while_it_creates_its_container_leaves_no_process(project, podman):
    slow = project.path / "slow-runc"
    pause = 'case " $* " in *" create "*) : >"$0.created"; sleep 1;; esac'
    slow.write_text(f'#!/bin/sh\n{shutil.which("runc")} "$@" || exit\n{pause}\n')
    slow.chmod(0o755)
    settings = Path(podman.env["CONTAINERS_CONF"])
    settings.write_text(f'{settings.read_text()}[engine.runtimes]\nrunc = ["{slow}"]\n')
    container = Container.new("podman")
    argv = ["podman", "run", "--rm", "--network=none", "localhost/bystander:1", "sleep", "9"]
    with subprocess.Popen(container.claim(argv), cwd=project.path) as client:
        assert wait_until(Path(f"{slow}.created").exists, 30)
        client.kill()
    assert container.remove()
    assert wait_until(lambda: not project.processes(), 10), project.processes()
