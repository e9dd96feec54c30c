"""A server is closed unless its entry opens it. Nothing here listens beyond loopback."""

import asyncio
import re
import subprocess

import httpx
import pytest
import yaml

from orchestrator.data.vllm.orchestrator_key_guard import KeyGuard
from orchestrator.engines.flags import Flags
from orchestrator.errors import Failure
from orchestrator.runs.records import read_record
from orchestrator.serving.launch import Launch
from orchestrator.serving.load import require_key_is_checked
from tests.support import fake_engine
from tests.support.project import reference

ELSEWHERE = "192.0.2.5"  # reserved for documentation, so no machine can listen there


@pytest.fixture
def fake(project):
    fake_engine.install(project, "instant")
    return project


def limits_origins(project):
    """Make the scripted engine a build that has --cors-origins."""
    server = project.path / "fake-bin/llama-server"
    server.write_text(server.read_text().replace('echo "version', 'echo "--cors-origins ORIGINS"; echo "version'))


def flags_of(project, name):
    return Flags(project.json("show", name)["argv"], str, name)


@pytest.mark.parametrize(
    "keys",
    [
        {"host": ELSEWHERE},
        {"host": ELSEWHERE, "env": {"LLAMA_API_KEY": ","}},
        {"extra_args": ["--host", ELSEWHERE]},
        {"extra_args": [f"--host=127.0.0.1,{ELSEWHERE}"]},
        {"extra_args": ["--host", ELSEWHERE, "--host", "127.0.0.1"]},
    ],
)
def test_another_host_with_no_key_is_refused_by_every_verb_that_would_start_it(fake, keys):
    fake.model("fake", **keys)
    for verb in ("serve", "smoke", "gate", "bench", "show", "unit", "smoke --dry-run", "trial --vary threads=1"):
        assert fake.error(*verb.split(), "fake", code=2)["cause"] == "keyless", verb
    assert "allow_keyless" in fake.run("doctor", code=1).stdout
    fake.run("list")
    assert not list(fake.state.rglob("server.log"))


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "spark.lan"])
def test_a_key_or_the_entrys_own_word_opens_it(fake, host):
    fake.model("fake", host=host)
    fake.run("show", "fake", code=2)
    for key in ("api_key_env=MY_KEY", "allow_keyless=true"):
        assert host in fake.json("show", "fake", "--set", key)["argv"]


def test_a_key_in_the_shell_guards_the_real_server_and_its_loss_is_not_overlooked(real):
    real.run("serve", "tiny")
    real.env["LLAMA_API_KEY"] = "made-up-key"
    assert "no API key" in real.error("serve", "tiny", code=3)["message"]
    served = real.json("serve", "tiny", "--replace")
    assert httpx.post(f"{served['base_url']}/chat/completions", json={}).status_code == 401
    require_key_is_checked(read_record(real.path / served["log"].replace("server.log", "launch.json"), Launch))
    real.run("status", "tiny", "--check")
    assert "api_key_env=LLAMA_API_KEY" in real.run("unit", "tiny").stdout

    del real.env["LLAMA_API_KEY"]
    assert "LLAMA_API_KEY" in real.json("status", "tiny", "--check", code=3)["servers"][0]["problem"]


def test_a_server_that_ignores_its_key_is_found_out(fake):
    log = fake.json("serve", "fake", "--set", "api_key_env=HOME")["log"]
    with pytest.raises(Failure, match="had no key"):
        require_key_is_checked(read_record(fake.path / log.replace("server.log", "launch.json"), Launch))


def test_a_key_file_in_the_shell_is_not_dropped_in_silence(fake):
    fake.env["LLAMA_ARG_API_KEY_FILE"] = "keys.txt"
    assert fake.error("serve", "fake", code=2)["cause"] == "keyless"


def test_only_local_pages_may_read_a_server_unless_the_entry_names_another(fake):
    limits_origins(fake)
    assert flags_of(fake, "fake").get("--cors-origins") == "localhost"
    fake.model("fake", allowed_origins=["https://Chat.example/"])
    assert flags_of(fake, "fake").get("--cors-origins") == "https://chat.example"
    assert "--cors-origins https://chat.example --models" in fake.run("export", "--all", "--to", "preset").stdout
    assert fake.error("show", "fake", "--set", "allowed_origins=chat.example", code=2)["cause"] == "bad_value"


@pytest.mark.parametrize(
    "keys",
    [
        {"extra_args": "--tools all"},
        {"extra_args": "--slot-save-path slots"},
        {"extra_args": "--media_path ."},
        {"extra_args": "--path ."},
        {"extra_args": "--webui-mcp-proxy"},
        {"env": {"LLAMA_ARG_TOOLS": "all"}},
        {"env": {"LLAMA_ARG_STATIC_PATH": "."}},
    ],
)
def test_flags_that_reach_files_or_tools_need_a_key_where_any_page_can_read(fake, keys):
    fake.model("fake", allow_keyless=True, **keys)
    assert "any web page" in fake.error("serve", "fake", code=2)["message"]
    fake.run("show", "fake", "--set", "api_key_env=MY_KEY")


def test_a_build_that_limits_origins_needs_no_key_for_those_flags_until_it_lets_every_page_in(fake):
    limits_origins(fake)
    fake.model("fake", extra_args="--tools all")
    fake.run("show", "fake")
    fake.run("show", "fake", "--set", "allowed_origins=*", code=2)


def test_vllm_gets_its_origins_and_with_a_key_our_guard(project):
    project.engine("vllm", kind="vllm")
    project.model("v", engine="vllm", repo="o/r", extra_args="--middleware mine.Own", env={"PYTHONPATH": "/mine"})
    assert flags_of(project, "v").get("--allowed-origins") == "[]"
    project.run("show", "v", "--set", f"extra_args=--hos {ELSEWHERE}", code=2)
    project.run("show", "v", "--set", "extra_args=--allowed-local-media-path /")
    project.run("show", "v", "--set", "extra_args=--allowed-local-media-path /", "--set", "allowed_origins=*", code=2)
    project.model("v", host=ELSEWHERE, api_key_env="MY_KEY", allowed_origins=["https://a.example"])
    shown = project.json("show", "v")
    flags = Flags(shown["argv"], str, "v")
    assert [flag.value for flag in flags.items if flag.name == "--middleware"] == [
        "mine.Own",
        "orchestrator_key_guard.KeyGuard",
    ]
    assert flags.get("--allowed-origins") == '["https://a.example"]'
    assert shown["env"]["PYTHONPATH"].endswith("/data/vllm:/mine")


def test_several_nodes_need_the_entrys_word_whatever_its_key(project):
    project.engine("vllm", kind="vllm")
    project.model("v", engine="vllm", repo="o/r", nodes=[ELSEWHERE, "192.0.2.6"], api_key_env="HOME")
    for verb in ("serve", "unit"):
        assert "every interface" in project.error(verb, "v", code=2)["message"]
    project.run("unit", "v", "--set", "allow_keyless=true")


@pytest.mark.parametrize(
    ("path", "authorization", "status"),
    [
        ("/invocations", "", 401),
        ("/health/../pooling", "", 401),
        ("/invocations", "Bearer wrong", 401),
        ("/invocations", "Bearer right", 200),
        ("/health", "", 200),
    ],
)
def test_the_guard_lets_through_only_the_key_and_monitors(monkeypatch, path, authorization, status):
    sent = []

    async def send(event):
        sent.append(event)

    async def app(scope, receive, send):
        await send({"status": 200})

    monkeypatch.setenv("VLLM_API_KEY", "right")
    scope = {"type": "http", "method": "POST", "path": path, "headers": [(b"authorization", authorization.encode())]}
    asyncio.run(KeyGuard(app)(scope, None, send))
    assert sent[0]["status"] == status


@pytest.mark.parametrize(
    ("command", "host", "is_keyed"),
    [
        ("llama-server -hf o/r --host 0.0.0.0", "127.0.0.1", False),
        ("llama-server -hf o/r --host 0.0.0.0 --api-key k", "0.0.0.0", True),
        ("LLAMA_ARG_API_KEY_FILE=keys llama-server -hf o/r --host 0.0.0.0", "0.0.0.0", True),
        (f"docker run -p {ELSEWHERE}:9:8080 llama.cpp -hf o/r --host 0.0.0.0", "127.0.0.1", False),
        (f"docker run -p {ELSEWHERE}:9:8080 -e LLAMA_API_KEY llama.cpp -hf o/r --host 0.0.0.0", ELSEWHERE, True),
        ("docker run -p 127.0.0.1:9:8080 llama.cpp -hf o/r --host 0.0.0.0 --api-key k", "127.0.0.1", True),
    ],
)
def test_add_never_widens_access(project, command, host, is_keyed):
    project.registry_path.write_text(
        f'[defaults]\nhost = "{ELSEWHERE}"\nallow_keyless = true\nallowed_origins = ["*"]\n'
    )
    notes = project.json("add", "m", "--", command)["notes"]
    entry = project.entry("m")
    assert (entry.host, bool(entry.api_key_env)) == (host, is_keyed)
    assert not (entry.allow_keyless or entry.allowed_origins)
    assert sum("allow_keyless" in note for note in notes) == int(not is_keyed)


def test_a_key_from_the_shell_a_router_or_a_preset_is_kept(project):
    project.registry_path.touch()
    (project.path / "swap.yaml").write_text('apiKeys: ["${env.SWAP_KEY}"]\nmodels: {a: {cmd: llama-server -hf o/r}}')
    (project.path / "models.ini").write_text("[*]\napi-key = made-up\n[b]\nhf = o/r\n")
    project.run("import", "swap.yaml")
    project.run("import", "models.ini")
    project.env["LLAMA_API_KEY"] = "made-up-too"
    project.run("add", "c", "--", "llama-server", "-hf", "o/r")
    assert [project.entry(name).api_key_env for name in "abc"] == ["SWAP_KEY", "KEY_OF_B", "LLAMA_API_KEY"]


def test_published_recipes_come_in_on_loopback(project):
    project.registry_path.touch()
    hosts = []
    for path in reference("configs").rglob("*.yaml"):
        if "0.0.0.0" in path.read_text():
            imported = project.json("import", path, "--dry-run", code=(0, 1))
            hosts += re.findall(r"^host = .*", imported["toml"], re.MULTILINE) or ["none"]
    assert set(hosts) == {"none"}


@pytest.mark.parametrize("guard", ["--guard", "--no-guard"])
def test_a_routers_back_ends_are_on_loopback_and_keep_their_key(fake, guard):
    fake.model("fake", extra_args=["--host", ELSEWHERE], api_key_env="MY_KEY")
    fake.run("export", "--all", "--to", "llama-swap", guard, "-o", "swap.yaml")
    text = (fake.path / "swap.yaml").read_text()
    assert ELSEWHERE not in text
    assert re.search(r"host[ =]127\.0\.0\.1", yaml.safe_load(text)["models"]["fake"]["cmd"])
    fake.run("import", "swap.yaml", "--prefix", "back-")
    assert fake.entry("back-fake").api_key_env == "MY_KEY"


@pytest.mark.parametrize("keys", [{"api_key_env": "LLAMA_API_KEY"}, {"env": {"LLAMA_API_KEY": "made-up"}}])
def test_a_presets_router_does_not_start_without_the_key(fake, keys):
    fake.model("fake", **keys)
    start = re.search(r"^;   (.*)", fake.run("export", "--all", "--to", "preset").stdout, re.MULTILINE)[1]
    assert " --host 127.0.0.1 " in start
    refused = subprocess.run(["sh", "-c", f"{start} --version"], capture_output=True, text=True)
    assert refused.returncode != 0
    assert "LLAMA_API_KEY" in refused.stderr


def test_a_list_of_no_keys_is_no_key(fake):
    fake.model("fake", api_key_env="MY_KEYS")
    fake.env["MY_KEYS"] = ","
    assert fake.error("serve", "fake", code=2)["cause"] == "api_key_missing"
