"""Compose files and systemd units, imported, and what every format says that it left out."""

import getpass
from pathlib import Path

import httpx
import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from orchestrator.configs.formats import parse_config
from orchestrator.configs.original import Original
from orchestrator.engines.target import Target
from orchestrator.errors import BadInput
from tests.configs.test_fuzzed import FUZZ, PIECES, assert_is_a_reason, draft_all
from tests.support.flags import meaning, shown
from tests.support.project import free_port, reference

COMPOSE = r"""
name: stack
x-gpu: &gpu
  ipc: host
  shm_size: 2g
  ulimits: {memlock: -1, nofile: {soft: 1, hard: 2}}
  deploy:
    replicas: 2
    resources:
      limits: {memory: 9G}
      reservations:
        devices: [{driver: nvidia, device_ids: ["0", "1"], capabilities: [gpu]}]
services:
  chat:
    <<: *gpu
    image: example.org/llama.cpp:${TAG:-server}
    restart: always
    healthcheck: {test: "curl $NOT_SET_ANYWHERE"}
    ports: ["9001:9000", "127.0.0.1:${OUTER:-1}:8080"]
    volumes: ["./w:/models:ro", "cache:/cache"]
    env_file: [chat.env, {path: absent.env, required: false}]
    environment: {B: own, PRICE: $$5, FROM_SHELL: null, NOT_SET_ANYWHERE: null}
    command: >
      -m /models/a.gguf -c ${CTX} --alias old
      --chat-template-kwargs '{"a": "b c"}'
  big:
    build: .
    entrypoint: [bash, -c]
    command:
      - |
        exec vllm serve /w/big \
          --max-model-len $$LENGTH
    environment: [LENGTH=512]
    gpus: all
    devices: [/dev/kfd]
    ports: [{target: 8000, published: "9003", host_ip: 127.0.0.1}]
    volumes: [{type: bind, source: w, target: /w, read_only: true}, {type: volume, source: kept, target: /k}]
  web: {image: example.org/open-webui}
volumes: {cache: null, kept: {external: true}}
networks: {default: {}}
"""
UNIT = r"""
# a comment
[Unit]
Description=A server
Requires=models.mount

[Service]
WorkingDirectory=/srv/%N
Environment="ARGS=-np 2 -ot 'a b'" CTX=1
Environment=MODEL="my model.gguf"
ExecStartPre=/bin/touch ran
ExecStart=-/nowhere/llama-server -m ${MODEL} \
# a comment between the lines
    -c ${CTX} $ARGS $NOT_SET \
    --chat-template-kwargs '{"a": "100%% $$5\x21"}' --override-kv blk\.1
Restart=always
"""


@pytest.fixture
def imported(project):
    """Write files into a folder beside the registry, and import the first."""
    project.engine("cpu", conda="llama.cpp ==9222 cpu*")

    def run(files, *options, code=0):
        for name, text in files.items():
            path = project.path / "theirs" / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)
        return project.json("import", f"theirs/{next(iter(files))}", *options, code=code)

    return run


def read_unit(lines, name="a.service"):
    return parse_config(f"[Service]\n{lines}", Path("/nowhere", name)).entries[0]


# Compose


def test_a_compose_file(project, imported):
    project.env |= {"FROM_SHELL": "yes", "OUTER": "9002"}
    dotenv = 'OUTER=7\nexport HALF=20 # a comment\nCTX="${HALF}48"\n'
    done = imported({"compose.yaml": COMPOSE, ".env": dotenv, "chat.env": "A='$x # y'\nB=file\n"})
    theirs = project.path / "theirs"

    chat = project.entry("chat")
    assert meaning(shown(project, "chat")) == {
        "-m": "<theirs/w/a.gguf>",
        "-c": 2048,
        "--chat-template-kwargs": {"a": "b c"},
    }
    assert (chat.host, chat.port, chat.aliases) == ("127.0.0.1", 9002, ("old",))
    assert chat.env == {"A": "$x # y", "B": "own", "PRICE": "$5", "FROM_SHELL": "yes"}
    assert (chat.engine_spec.image, chat.engine_spec.runtime) == ("example.org/llama.cpp:server", None)
    assert chat.engine_spec.mounts == (f"{theirs}/w:/models:ro", "stack_cache:/cache")
    options = '--ipc host --shm-size 2g --ulimit memlock=-1 --ulimit nofile=1:2 --memory 9G --gpus "device=0,1"'
    assert " ".join(chat.engine_spec.container_args) == options

    big = project.entry("big")
    assert (big.file, big.ctx_size, big.port) == ("theirs/w/big", 512, 9003)
    assert big.engine_spec.mounts == (f"{theirs}/w:/w:ro", "kept:/k")
    assert big.engine_spec.container_args == ("--device", "/dev/kfd", "--gpus", "all")
    assert (big.needs.image, big.engine_spec.image) == ("stack-big", "stack-big")
    refusal = project.error("fit", "big", code=2)
    assert (refusal["cause"], "compose.yaml build big" in refusal["hint"]) == ("not_ready", True)

    assert [entry["left_out"] for entry in done["entries"]] == [["restart", "healthcheck", "deploy.replicas"], []]
    assert done["left_out"] == ["networks"]
    assert [(one["name"], "open-webui" in one["reason"]) for one in done["skipped"]] == [("web", True)]


@pytest.mark.parametrize(
    ("keys", "reason"),
    [
        ({"command": "-hf o/m -c ${NOT_SET_ANYWHERE}"}, "NOT_SET_ANYWHERE"),
        ({"command": "-hf o/m --tags ${MY_TOKEN}"}, "may be a secret"),
        ({"command": "-m /w/a.gguf", "volumes": ["named:/w"]}, "inside the container"),
        ({"entrypoint": "/start.sh"}, "not known to be"),
        ({"image": "vllm", "command": "/w/start.sh", "volumes": [".:/w"]}, "not known to be"),
        ({"env_file": "absent.env"}, "absent.env"),
        ({"extends": {"service": "other"}}, "docker compose config"),
        ({"ports": ["8080-8081:8080-8081"]}, "range of ports"),
        ({"environment": {"A": [1]}}, "other than text"),
        ({"image": "example.org/llama-cpp-python"}, "not known to be"),
    ],
)
def test_a_service_that_cannot_be_carried_says_why(imported, keys, reason):
    service = {"image": "llama.cpp", "command": "-hf o/m"} | keys
    assert reason in imported({"c.yaml": yaml.dump({"services": {"m": service}})}, code=1)["skipped"][0]["reason"]


def test_a_service_is_not_imported_without_what_its_override_file_says(imported):
    service = "{image: llama.cpp, command: -hf o/m, ports: ['9001:8080']}"
    files = {"compose.yaml": f"services: {{a: {service}, b: {service}}}", "compose.override.yml": "services: {a: {}}"}
    done = imported(files)
    assert (done["imported"], "override" in done["skipped"][0]["reason"]) == (["b"], True)
    assert any("published to other machines" in note for note in done["entries"][0]["notes"])


@pytest.mark.parametrize(
    ("text", "hint"),
    [
        ("```yaml\nservices: {}\n```", "backticks"),
        ("services:\n  a:\xa0b\n  c: d", "no-break"),
        ("services:\n  a:\xa0b", "no-break"),
        ("services:\n\ta: b", "tabs"),
    ],
)
def test_pasted_yaml_is_refused_with_its_cause(imported, text, hint):
    assert hint in imported({"c.yaml": text}, code=2)["error"]["hint"]


# Units


def test_a_unit_with_its_drop_ins_and_its_file_of_variables(project, imported):
    files = {
        "my-chat.service": UNIT,
        "my-chat.service.d/2.conf": f"[Service]\nRestart=\nEnvironmentFile={project.path}/theirs/env\nEnvironment=A=2",
        "my-.service.d/1.conf": "[Service]\nEnvironment=A=1 B=1\nEnvironmentFile=-/nowhere/env",
        "env": '; a comment\nCTX="40\\\n96"\nC=$A # stays\nexport D=ignored\n',
    }
    (entry,) = imported(files)["entries"]
    assert meaning(shown(project, "my-chat")) == {
        "-m": "</srv/my-chat/my model.gguf>",
        "-c": 4096,
        "-np": 2,
        "-ot": "a b",
        "--chat-template-kwargs": {"a": "100% $5!"},
        "--override-kv": r"blk\.1",
    }
    env = project.entry("my-chat").env
    assert [env.get(name) for name in "ABCD"] == ["2", "1", "$A # stays", None]
    assert entry["left_out"] == ["Requires", "ExecStartPre"]
    assert all(word in str(entry["notes"]) for word in ("NOT_SET", "/nowhere/env"))
    assert not list(project.path.rglob("ran"))


@pytest.mark.parametrize(
    ("lines", "words"),
    [
        ("ExecStart=old\nExecStart=\nExecStart=new", ["new"]),
        ("ExecStart=+@/bin/a shown b", ["/bin/a", "b"]),
        ("Environment=A=1\nExecStart=:a $A ${A}", ["a", "$A", "${A}"]),
        ("Environment=A=1\nExecStart=a x$A ${A:-2} \\; ''", ["a", "x$A", "${A:-2}", ";", ""]),
        ("User=someone\nExecStart=%h/a $USER", ["/root/a", "someone"]),
    ],
)
def test_exec_start_as_systemd_reads_it(lines, words):
    assert read_unit(lines).words[2:] == words


def test_a_unit_of_the_user_starts_in_the_home_folder():
    home = str(Path.home())
    words = read_unit("ExecStart=%h/a %u ${HOME}").words
    assert words == ["env", f"--chdir={home}", f"{home}/a", getpass.getuser(), home]


def test_an_instance_of_a_template():
    assert read_unit("ExecStart=a %p %i %I", "t@x-y.service").words[2:] == ["a", "t", "x-y", "x/y"]


@pytest.mark.parametrize(
    ("lines", "reason"),
    [
        ("Type=simple", "no ExecStart"),
        ("ExecStart=a\nExecStart=b", "several commands"),
        ("ExecStart=a ; b", "several commands"),
        ("ExecStart=a 'b", "never closed"),
        ("ExecStart=a %i", "template"),
        ("ExecStart=a %m", "%m"),
        ("ExecStart=a $HOME/b", "${NAME}"),
        ("User=no-such-user\nExecStart=a ${HOME}/b", "HOME"),
        ("EnvironmentFile=/nowhere/env\nExecStart=a", "/nowhere/env"),
        ('WorkingDirectory="/srv"\nExecStart=a', "no quotes"),
        ("RootDirectory=/jail\nExecStart=a", "RootDirectory"),
        ("[Container]\nImage=llama.cpp", "systemctl cat"),
    ],
)
def test_a_unit_that_cannot_be_carried_says_why(lines, reason):
    assert reason in read_unit(lines).reason


def test_a_unit_that_runs_a_container(project, imported):
    run = "podman run --cidfile=%t/%n.id --sdnotify=conmon -d -e N -v ./w:/w -p 127.0.0.1:9001:80 llama.cpp"
    lines = f"WorkingDirectory=/srv\nEnvironment=N=1 OTHER=2\nExecStart=/usr/bin/{run} -m /w/a.gguf --port 80"
    imported({"m.service": f"[Service]\n{lines}"})
    entry = project.entry("m")
    assert (entry.file, entry.port, entry.env) == ("/srv/w/a.gguf", 9001, {"N": "1"})
    assert (entry.engine_spec.runtime, entry.engine_spec.container_args) == ("podman", ())


def test_the_servers_own_variables_in_an_env_file_of_docker_are_seen(project, imported):
    variables = "LLAMA_ARG_HF_REPO=o/m\nLLAMA_ARG_PORT=9001\nLLAMA_API_KEY=hunter2\nOTHER=1"
    unit = f"[Service]\nWorkingDirectory={project.path}/theirs\nExecStart=docker run --env-file env llama.cpp"
    imported({"m.service": unit, "env": variables})
    entry = project.entry("m")
    assert (entry.repo, entry.port, entry.api_key_env, entry.env) == ("o/m", 9001, "KEY_OF_M", {})
    assert entry.engine_spec.container_args == ("--env-file", f"{project.path}/theirs/env")


# Both


@pytest.mark.parametrize(
    ("variables", "flags", "key_variable"),
    [
        ("LLAMA_API_KEY=hunter2\nDB_PASSWORD=hunter2$x", "", "KEY_OF_M"),
        ("PLAIN=hunter2", "--api-key ${PLAIN}", "PLAIN"),
        ("PLAIN=hunter2\nLLAMA_API_KEY=hunter2", "", "KEY_OF_M"),
        ("PLAIN=hunter2\nHF_TOKEN=hunter2", "", None),
        ("PLAIN=hunter2", "--hf-token ${PLAIN}", None),
        ("ARGS=-c 9 --api-key hunter2", "$ARGS", "KEY_OF_M"),
    ],
)
@pytest.mark.parametrize("name", ["m.service", "compose.yaml"])
def test_no_secret_is_copied_from_a_file_of_variables(project, imported, name, variables, flags, key_variable):
    texts = {
        "m.service": f"[Service]\nEnvironmentFile={project.path}/theirs/.env\nExecStart=llama-server -hf o/m {flags}",
        "compose.yaml": f"services: {{m: {{image: llama.cpp, env_file: .env, command: '-hf o/m {flags}'}}}}",
    }
    done = imported({name: texts[name], ".env": variables})
    assert project.entry("m").api_key_env == key_variable
    assert "hunter2" not in project.registry_path.read_text() + str(done)
    assert "is not copied" in str(done["entries"][0]["notes"])


@pytest.mark.parametrize("name", ["m.service", "compose.yaml"])
def test_what_is_copied_from_a_shared_file_of_variables_is_named(project, imported, name):
    variables = f"Environment=OWN=1\nEnvironmentFile={project.path}/theirs/e"
    texts = {
        "m.service": f"[Service]\n{variables}\nExecStart=llama-server -hf o/m",
        "compose.yaml": "services: {m: {image: llama.cpp, env_file: e, environment: [OWN=1], command: -hf o/m}}",
    }
    secrets = ["CHAT_WEBHOOK_URL=https://h/hunter2", "OTLP_HEADERS=team=hunter2", "SENTRY_DSN=hunter2"]
    secrets += ["ALERTS=https://hooks.example.org/T0/hunter2", "NEWS=https://example.org/api/webhooks/1/hunter2"]
    done = imported({name: texts[name], "e": "\n".join([*secrets, "TZ=UTC", "CORS_HEADERS=a"])})
    assert project.entry("m").env == {"OWN": "1", "TZ": "UTC", "CORS_HEADERS": "a"}
    assert "hunter2" not in project.registry_path.read_text() + str(done)
    assert any(note.startswith("TZ, CORS_HEADERS came from an env file") for note in done["entries"][0]["notes"])


@pytest.mark.parametrize(
    ("fence", "is_open"),
    [
        ("IPAddressDeny=any\nIPAddressAllow=localhost", False),
        ("PrivateNetwork=yes", False),
        ("PrivateNetwork=no", True),
    ],
)
def test_a_unit_that_systemd_kept_from_the_network_stays_on_loopback(project, imported, fence, is_open):
    done = imported({"m.service": f"[Service]\n{fence}\nExecStart=llama-server -hf o/m --host 0.0.0.0 --api-key k"})
    assert (project.entry("m").host == "0.0.0.0") == is_open
    assert ("on this machine only" not in str(done["entries"][0]["notes"])) == is_open


VLLM_CONFIG = """
model: o/file
port: 9001
api-key: hunter2
max_model_len: 4096
served-model-name: [old, older]
enforce-eager: true
trust-remote-code: true
enable-prefix-caching: false
disable-log-stats: false
hf-overrides: {a: 1, b: false}
compilation-config: {mode: 3}
"""


def test_the_config_file_of_vllm_is_read_and_the_command_line_wins(project, imported):
    project.engine("vllm", kind="vllm", pip="vllm==0.32.0")
    own = "--max-model-len 512 --no-trust-remote-code -cc.backend=eager"
    service = f"{{image: vllm, volumes: ['./v.yaml:/c.yaml'], command: o/own --config /c.yaml {own}}}"
    done = imported({"compose.yaml": f"services: {{m: {service}}}", "v.yaml": VLLM_CONFIG})
    entry = project.entry("m")
    assert (entry.repo, entry.ctx_size, entry.aliases) == ("o/own", 512, ("old", "older"))
    assert entry.api_key_env == "KEY_OF_M"
    from_the_file = ["--enforce-eager", "--no-enable-prefix-caching", "--hf-overrides", '{"a": 1, "b": false}']
    assert list(entry.extra_args) == [*own.split()[2:], *from_the_file]
    assert "hunter2" not in project.registry_path.read_text() + str(done)

    project.run("add", "plain", "--", "vllm serve --config theirs/v.yaml")
    assert (project.entry("plain").repo, project.entry("plain").port) == ("o/file", 9001)
    error = project.error("add", "x", "--", "vllm serve o/m --config absent.yaml", code=2)
    assert "absent.yaml, which is not a file" in error["message"]


FILTERED = """
apiKeys: [hunter2]
models:
  a:
    cmd: llama-server -hf o/m
    aliases: [fast, warm]
    filters:
      setParamsByID:
        fast: &quiet {chat_template_kwargs: {enable_thinking: false}}
        "${MODEL_ID}:instruct": *quiet
        "${MODEL_ID}:high": {top_k: 9}
        warm: {temperature: 2}
  b:
    cmd: llama-server -hf o/m --reasoning on --chat-template-kwargs '{"enable_thinking":true}'
    filters: {setParams: *quiet}
  c:
    cmd: llama-server -hf o/m
    filters: {setParamsByID: {"${MODEL_ID}": *quiet}}
"""


def test_each_filtered_id_of_llama_swap_is_carried_or_named(project, imported):
    a, b, c = imported({"swap.yaml": FILTERED})["entries"]
    assert (project.entry("a").aliases, project.entry("a-nothink").aliases) == (("warm",), ("fast", "a:instruct"))
    assert "a:high is gone" in str(a["notes"]) and "warm still answers" in str(a["notes"])
    assert [Target(project.entry(name)).knobs.reasoning for name in "abc"] == ["auto", "off", "off"]
    assert b["left_out"] == c["left_out"] == []


def test_the_models_of_one_router_share_its_key(project, imported):
    entries = imported({"swap.yaml": FILTERED})["entries"]
    assert {project.entry(name).api_key_env for name in "abc"} == {"ROUTER_API_KEY"}
    assert all("the router's API key" in " ".join(entry["notes"]) for entry in entries)


@settings(FUZZ, max_examples=60)
@given(st.sampled_from([COMPOSE, UNIT]), st.floats(0, 1), st.integers(0, 12), PIECES | st.just("%"))
def test_a_damaged_file_gives_entries_or_reasons(project, text, where, length, piece):
    project.engine("cpu")
    (project.path / "chat.env").write_text("")
    (project.path / ".env").write_text("CTX=9")
    at = int(where * len(text))
    try:
        entries = parse_config(text[:at] + piece + text[at + length :], project.path / "m.txt").entries
    except BadInput as error:
        assert_is_a_reason(error.message)
        return
    draft_all(project, [entry for entry in entries if isinstance(entry, Original)])


def assert_serves_as_old_name(project, name, port):
    project.run("serve", name)
    (model,) = httpx.get(f"http://127.0.0.1:{port}/v1/models").json()["data"]
    assert "old-name" in [model["id"], *model["aliases"]]
    assert httpx.get(f"http://127.0.0.1:{port}/props").json()["default_generation_settings"]["n_ctx"] == 768
    request = {"model": "old-name", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 4}
    assert httpx.post(f"http://127.0.0.1:{port}/v1/chat/completions", json=request).json()["choices"]
    project.run("stop", name)


def test_an_imported_unit_serves_under_its_old_name(puppet, tiny):
    port = free_port()
    command = f"{tiny.bin_dir}/llama-server -m puppet-F32.gguf --alias old-name --port {port} \\\n  $ARGS"
    lines = f'WorkingDirectory={puppet.path}\nEnvironment="ARGS=-c 768 -np 1 -t 1"\nExecStart={command}'
    (puppet.path / "llama.service").write_text(f"[Service]\n{lines}\n")
    puppet.run("import", "llama.service")
    assert_serves_as_old_name(puppet, "llama", port)


@pytest.mark.containers
def test_an_imported_compose_service_serves_under_its_old_name(puppet, tiny, podman):
    port = free_port()
    engine = podman.llama_cpp("localhost/llama.cpp:server", tiny.bin_dir)
    service = {
        "image": engine["image"],
        "ports": [f"{port}:8080"],
        "volumes": [".:/models:ro", *(f"{folder}:{folder}:ro" for folder in engine["mounts"])],
        "environment": {"LLAMA_ARG_CTX_SIZE": "${CTX:-768}", "LLAMA_ARG_ALIAS": "old-name"},
        "command": "-m /models/puppet-F32.gguf -np 1 -t 1 --host 0.0.0.0",
    }
    (puppet.path / "compose.yaml").write_text(yaml.dump({"services": {"chat": service}}))
    puppet.run("import", "compose.yaml")
    # A compose file names no runtime, and docker would be chosen on a box that has both.
    registry = puppet.registry_path.read_text()
    puppet.registry_path.write_text(registry.replace("\nmounts =", '\nruntime = "podman"\nmounts ='))
    assert_serves_as_old_name(puppet, "chat", port)


# llama-swap and presets


def test_every_llama_swap_key_that_is_not_carried_is_listed(imported):
    model = "{cmd: llama-server -hf o/m, useModelName: x, invented: 1, metadata: {a: 1}, unlisted: null}"
    done = imported({"swap.yaml": f"globalTTL: 9\napiKeys: [a, b]\nmodels: {{m: {model}}}"})
    assert done["entries"][0]["left_out"] == ["invented", "useModelName", "metadata.a"]
    assert done["left_out"] == ["globalTTL", "apiKeys after the first"]


def test_the_flags_of_a_router_win_over_its_preset(project, imported):
    files = {"p.ini": "[m]\nmodel = /a.gguf\nc = 1\ntemp = 2"}
    assert "--router-flags" in imported(files, "--dry-run")["left_out"][0]
    router = "llama-server --models-preset p.ini --port 9 --ctx-size 3 -ub 4 --api-key hunter2"
    assert imported(files, "--router-flags", router)["left_out"] == ["--models-preset", "--port"]
    assert meaning(shown(project, "m")) == {"-m": "</a.gguf>", "-c": 3, "--temp": 2, "-ub": 4}
    assert project.entry("m").api_key_env == "ROUTER_API_KEY"
    assert imported({"u.service": UNIT}, "--router-flags", "-c 1", code=2)["error"]["cause"] == "usage"


def test_a_key_of_a_preset_in_the_wrong_case_is_named(imported):
    done = imported({"p.ini": "[a]\nmodel = /a.gguf\nNGL = 9\n[b]\nLLAMA_ARG_MODEL = /a.gguf\nCr = 0-3"})
    assert (done["imported"], "Write ngl" in done["skipped"][0]["reason"]) == (["b"], True)


def test_the_reference_files(project, imported):
    done = project.json("import", reference("imports/10-task-embed.yaml"))
    assert (project.entry("vectors").kind, done["entries"][0]["left_out"]) == ("embedding", ["useModelName"])
    project.run("import", reference("imports/15-compose.yaml"))
    chat = project.entry("chat")
    assert (chat.engine_spec.image.endswith("llama.cpp:server-cuda"), chat.repo, chat.quant) == (
        True,
        "acme/tiny-GGUF",
        "Q4_K_M",
    )
    preset = reference("imports/16-router-flags.ini")
    assert "router's own command line" in project.run("import", preset, "--dry-run", "--prefix", "p-").stdout
    project.run("import", preset, "--prefix", "p-", "--router-flags", "-ngl all -ub 4096")
    assert (project.entry("p-chat").n_gpu_layers, project.entry("p-chat").ubatch_size) == ("all", 4096)
