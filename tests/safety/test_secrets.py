"""A different made-up secret goes in by each way, and none may come out."""

import re
import shutil
import stat
import subprocess

import pytest

from orchestrator.cli import main
from orchestrator.secrets import is_secret, without_secrets
from tests.engines.test_pins import tar_of
from tests.support import fake_engine
from tests.support.http import Files
from tests.support.project import ROOT

pytestmark = pytest.mark.usefixtures("short_fidelity")

SHORT = "--lengths 256 --output-tokens 8 --repeats 2"
SECRET = re.compile(rb"planted\d+")
SHELL = {
    "MY_KEY": "planted01",
    "HF_TOKEN_WRITE": "planted02",
    "DOCKER_AUTH_CONFIG": '{"auths": {"r": {"auth": "planted03"}}}',
    "HTTPS_PROXY": "http://me:planted04@127.0.0.1:9",
    "CONTAINER_HOST": "tcp://planted05@127.0.0.1:9",
    "VLLM_REDIS_PASS": "planted06",
    "HF_UNHEARD_OF": "planted07",
}
ENV = {
    "FAULT": "instant",
    "HF_TOKEN_READ": "planted10",
    "TRACE_HEADERS": "Authorization=Bearer planted11",
    "CACHE_URL": "redis://:planted12@127.0.0.1:9",
    "HF_TOKEN2": "planted13",
    "DB_PW": "planted14",
    "UPSTREAM": "http://me:planted15/4@127.0.0.1:9",
}
FLAGS = ["--hf-token", "planted20", "--db-password=planted 21 planted22", "--hook", "http://h/x?sig=planted23"]
FLAGS += ["--header", "X-Api-Key: planted24", "--config", '{"api_key": "planted25"}']
FLAGS += ["--helpers", '{"a":{"args":["--token","planted27"]}}']
DOCKER = (
    "docker run -e HF_TOKEN_READ=planted30 -e REDIS_PASS=planted31 -e 'H=Authorization: Bearer planted32' "
    "--label token=planted33 llama.cpp -hf o/r --api-key planted34 -hft planted35 --hook http://a:planted36@h/"
)
IMPORTS = {
    "swap.yaml": "apiKeys: [planted40]\nmodels:\n  s:\n    env: [API_SECRET=planted41]\n"
    "    cmd: llama-server -hf o/r\n  t: {cmd: 'curl http://planted42@h'}\n"
    "  u: {cmd: 'llama-server -hf o/r --hook ${env.CONTAINER_HOST}'}",
    "preset.ini": "[p]\nhf = o/r\napi-key = planted43\nhf-token = planted44\n",
    "recipe.yaml": "model: o/r\ncommand: vllm serve o/r --api-key planted45 planted46\n"
    "env: {AWS_SECRET_ACCESS_KEY: planted47}\nbuild_args: [--token, planted48]",
}
COMMANDS = [
    "pull fake",
    "doctor",
    "fit fake",
    "clients fake --client pi",
    "show fake",
    "smoke fake --dry-run",
    f"smoke fake --full --bench {SHORT} --streams 1 --junit smoke.xml",
    "baseline fake",
    "serve fake",
    "serve fake --replace --set env.FAULT=crash",
    "status fake --check",
    "log fake",
    "gate fake --junit gate.xml",
    "eval fake",
    f"bench fake {SHORT} --streams 1 --out rows.jsonl",
    "probe fake --only tools",
    "run fake -- true",
    "stop",
    f"trial fake --vary threads=1 {SHORT}",
    "bisect fake --good archive --bad fake --among archive",
    "compare rows.jsonl rows.jsonl",
    "card fake",
    "list",
    "runs",
    "prune",
    "filings",
    "init --registry other.toml",
    "unit fake",
    "export --all --to llama-swap -o guarded.yaml",
    "export --all --to llama-swap --no-guard",
    "export --all --to preset",
    "pull unreachable --engine-only",
    "pull unclonable --engine-only",
    "show fake --set env.REDIS_PASS=planted50",
    "gate fake --set extra_args=--hf-token=planted51",
    "trial fake --vary extra_args=--password=planted52",
    "bisect fake --good http://planted53@127.0.0.1:9/a.zip --bad fake",
    "gate --url http://me:planted54@127.0.0.1:9/v1",
    "add url --repo https://me:planted55@huggingface.co/o/r",
    "add docker -- DOCKER",
    *(f"import {name}" for name in IMPORTS),
    "remove unreachable",
]


def test_no_verb_prints_or_writes_a_secret(project):
    fake_engine.install(project, env=ENV, extra_args=FLAGS, api_key_env="MY_KEY", engine="archive")
    server = (project.path / "fake-bin/llama-server").read_bytes()
    files = Files({"/e.tar.gz?private_token=planted61": tar_of({"llama-server": server})})
    project.engine("archive", archive=files.url.replace("//", "//ci:planted60@") + "/e.tar.gz?private_token=planted61")
    project.engine("unreachable", archive=files.url.replace("//", "//planted62@") + "/none.zip?x=planted63")
    project.engine("unclonable", git=files.url.replace("//", "//ci:planted64@") + "/r.git", commit="abc1234")
    for name in ("unreachable", "unclonable"):
        project.model(name, extends="fake", engine=name, port=1)
    project.model("plain", extends="fake", extra_args=["--hf-token", "planted26"], port=2)
    project.env |= SHELL
    for name, text in IMPORTS.items():
        (project.path / name).write_text(text)
    the_users_own = set(SECRET.findall(project.registry_path.read_bytes()))

    done = {}
    try:
        for command in COMMANDS:
            verb, *words = (DOCKER if word == "DOCKER" else word for word in command.split())
            done[command] = project.run(verb, *words, code=(0, 1, 2, 3))
            printed = done[command].stdout + done[command].stderr
            if verb in ("show", "list", "status", "unit", "export", "prune", "doctor", "fit", "log", "pull"):
                printed += project.run(verb, "--json", *words, code=done[command].returncode).stdout
            assert not SECRET.findall(printed.encode()), (command, printed)
    finally:
        files.close()
    for run in project.json("runs")["runs"]:
        assert not SECRET.findall(project.run("runs", run["id"], "--json").stdout.encode())

    assert {command.split()[0] for command in COMMANDS} == set(main._VERBS)
    failed = [command for command, one in done.items() if one.returncode]
    assert [
        command for command in failed if not re.search("planted|crash|bisect|pull un|^fit fake|^clients", command)
    ] == []
    assert "is serving again" in done["serve fake --replace --set env.FAULT=crash"].stderr
    assert "planted23" in (project.path / "loads").read_text().splitlines()[2]  # the server itself gets them
    assert set(SECRET.findall(project.registry_path.read_bytes())) == the_users_own
    not_ours = {"models.toml", "loads", *IMPORTS}
    written = [path for path in project.path.rglob("*") if path.is_file() and path.name not in not_ours]
    assert {path: found for path in written if (found := SECRET.findall(path.read_bytes()))} == {}


def test_a_server_that_quotes_the_key_does_not_get_it_recorded(project, scripted):
    project.env["MY_KEY"] = "planted01"
    done = project.run("gate", *scripted(answer=lambda _: {"fault": 500}).flags, "--api-key-env", "MY_KEY", code=1)
    stored = [path.read_text() for path in project.state.rglob("*.json*")]
    assert "scripted fault for Bearer" in done.stdout
    assert "planted01" not in "".join([done.stdout, *stored])


@pytest.mark.parametrize("has_its_runs", [True, False])
def test_regenerating_a_card_removes_a_secret_that_we_wrote_there(project, has_its_runs):
    stored = ROOT / "tests/runs/format-1"
    shutil.copy(ROOT / "models.toml", project.path)
    if has_its_runs:
        shutil.copytree(stored, project.state / "runs")
    pin = "archive ci:planted60@host/e.tar.gz?x=planted61 sha256:0123456789ab"  # a release wrote it as it was given
    released = re.sub(r"conda llama[^|]*", f"{pin} ", (stored / "card.md").read_text())
    card = project.path / "cards/smollm2-135m.md"
    card.parent.mkdir()
    mine = "\nMy own note: http://me:mine@host/\n"
    card.write_text(released.replace("GiB. Run", f"GiB. Pin: {pin}. Run") + mine)
    assert len(SECRET.findall(card.read_bytes())) == 4
    project.run("card", "--check", code=1)
    project.run("card")
    assert not SECRET.findall(card.read_bytes() + card.with_name("README.md").read_bytes())
    assert "archive host/e.tar.gz sha256:0123456789ab" in card.read_text()
    assert mine in card.read_text()
    assert "Kept from an earlier" not in card.read_text()
    project.run("card", "--check")


def test_a_containers_secret_comes_in_by_its_name(project):
    project.registry_path.touch()
    project.run("add", "m", "--", "docker run -e X_PASS=made-up -e Y_TOKEN llama.cpp -hf o/r")
    assert project.entry("m").engine_spec.container_args == ("--env", "X_PASS", "--env", "Y_TOKEN")


def test_a_unit_carries_variables_by_exact_name_and_names_those_that_it_leaves(project):
    fake_engine.install(project)
    project.env |= {"CUDA_VISIBLE_DEVICES": "1", "GGML_UNHEARD_OF": "1", "HF_HOME": "http://token@hub"}
    done = project.run("unit", "fake")
    assert '"CUDA_VISIBLE_DEVICES=1"' in done.stdout
    for name in ("GGML_UNHEARD_OF", "HF_HOME"):
        assert name not in done.stdout
        assert name in done.stderr


def test_the_state_folder_is_private_and_ignores_itself(project):
    fake_engine.install(project)
    subprocess.run(["git", "init", "-q"], cwd=project.path, check=True)
    project.run("gate", "fake")
    assert stat.S_IMODE(project.state.stat().st_mode) == 0o700
    assert "state" not in subprocess.check_output(["git", "status", "--short"], cwd=project.path, text=True)
    project.state.chmod(0o755)  # as it was once made
    project.run("list")
    assert stat.S_IMODE(project.state.stat().st_mode) == 0o700


def test_a_state_folder_that_holds_other_things_is_closed_only_where_it_is_ours(project):
    fake_engine.install(project)
    project.path.chmod(0o755)
    project.env["LOCAL_LLM_STATE_DIR"] = str(project.path)
    project.run("gate", "fake")
    assert [stat.S_IMODE(path.stat().st_mode) for path in (project.path, project.path / "runs")] == [0o755, 0o700]
    assert not (project.path / ".gitignore").exists()


@pytest.mark.parametrize(
    "text",
    [
        "--override-kv tokenizer.ggml.add_bos_token=bool:false --max-tokens 4 --api-key-env MY_KEY",
        '{"eos_token": "<x>", "pass_config": {"fuse": true}} --long-prefill-token-threshold 2048',
        "vllm:latest@sha256:abc org/m@0123abc me@node ssh://me@box https://h/x?download=true",
        'http://h:80/org/m@main http://[::1]:80/m@main ["--no-auth","--verbose"] RAY_AUTH_MODE=token',
        "Run: export MY_KEY=YOUR_KEY or --set KEY=VALUE. Unexpected token: x",
    ],
)
def test_what_only_looks_like_a_secret_stays(text):
    assert without_secrets(text) == text


@pytest.mark.parametrize(
    "variable",
    ["TIKTOKEN_ENCODINGS_BASE=/x", "TOKENIZERS_PARALLELISM=no", "VLLM_TOKEN_BUDGET=64", "HF_TOKEN_PATH=/x", "PWD=/x"],
)
def test_a_variable_that_only_looks_like_a_secret_is_none(variable):
    assert not is_secret(*variable.split("="))
