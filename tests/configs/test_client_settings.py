"""A client's settings, read as its shell or its parser would. tests/clients runs the real clients on them."""

import json
import re
import shutil
import subprocess
import tomllib

import pytest

from orchestrator.measure.clients.profile import client_names
from tests.support.puppet import use_puppet

HOUR_MS = 3_600_000


def read(client, text, **variables):
    if client == "codex":
        return tomllib.loads(text)
    if client != "claude-code":
        return json.loads(re.sub(r"(?m)^//.*", "", text))
    shown = subprocess.run(["sh", "-c", f"{text}\nenv -0"], env=variables, capture_output=True, text=True, check=True)
    return dict(line.split("=", 1) for line in shown.stdout.split("\0") if line)


def settings(project, client, *flags, **variables):
    return read(client, project.run("export", "--to", client, "tiny", *flags).stdout, **variables)


@pytest.fixture
def ungated(project):
    """An entry whose engine is not here, and whose model was trained on 32,768 tokens."""
    project.engine("cpu", conda="llama.cpp=9222")
    project.model("tiny", engine="cpu", port=8123, ctx_size=32768, n_parallel=2)
    use_puppet(project)
    return project


def test_each_client_gets_the_address_one_slots_context_and_a_long_timeout(ungated):
    claude = settings(ungated, "claude-code", "--all")
    assert claude["ANTHROPIC_BASE_URL"] == "http://127.0.0.1:8123"
    assert {value for name, value in claude.items() if name.endswith("_MODEL")} == {"tiny"}
    assert (claude["CLAUDE_CODE_MAX_CONTEXT_TOKENS"], claude["CLAUDE_CODE_MAX_OUTPUT_TOKENS"]) == ("16384", "4096")
    assert claude["API_TIMEOUT_MS"] == claude["CLAUDE_STREAM_IDLE_TIMEOUT_MS"] == str(4 * HOUR_MS)
    assert (claude["CLAUDE_CODE_ATTRIBUTION_HEADER"], claude["CLAUDE_CODE_TOTAL_TOKENS_REMINDER"]) == ("0", "off")
    assert claude["ANTHROPIC_AUTH_TOKEN"]  # or the user's own login would be sent

    codex = settings(ungated, "codex", "--all")
    provider = codex["model_providers"][codex["model_provider"]]
    assert (provider["base_url"], provider["stream_idle_timeout_ms"]) == ("http://127.0.0.1:8123/v1", 4 * HOUR_MS)
    assert (codex["model_context_window"], codex["model_auto_compact_token_limit"]) == (16384, 12288)
    assert "env_key" not in provider

    opencode = json.loads(ungated.run("export", "--to", "opencode", "tiny", "--all").stdout)
    assert opencode["model"] == opencode["small_model"] == "local-tiny/tiny"
    assert opencode["provider"]["local-tiny"]["models"]["tiny"]["limit"] == {"context": 16384, "output": 4096}

    done = ungated.run("export", "--to", "pi", "tiny-nothink", "--all")
    (model,) = json.loads(done.stdout)["providers"]["local-tiny-nothink"]["models"]
    assert (model["contextWindow"], model["maxTokens"], model["reasoning"]) == (16384, 4096, False)
    for said in ("NOT GATED", "not measured", "~/.pi/agent/models.json", f'"timeoutMs": {4 * HOUR_MS}'):
        assert said in done.stderr


def test_the_context_is_never_more_than_the_engine_would_give_and_is_never_guessed(ungated):
    ungated.model("tiny", ctx_size=262144)
    assert settings(ungated, "codex", "--all")["model_context_window"] == 32768
    ungated.model("tiny", ctx_size=0)
    assert "ctx_size" in ungated.error("export", "--to", "codex", "tiny", "--all", code=2)["hint"]


@pytest.mark.parametrize(("context", "is_small"), [(32768, True), (262144, False)])
def test_claude_code_compacts_by_itself_only_where_it_has_room(ungated, context, is_small):
    use_puppet(ungated, context=context)
    ungated.model("tiny", ctx_size=context, n_parallel=1)
    done = ungated.json("export", "--to", "claude-code", "tiny", "--all")
    assert ("DISABLE_AUTO_COMPACT" in done["text"]) == bool(done["warnings"]) == is_small
    assert done["output_tokens"] == (8192 if is_small else 32000)


def test_a_slot_that_is_smaller_than_the_clients_opening_is_warned_of(ungated):
    ungated.model("tiny", ctx_size=16384)
    (warning,) = ungated.json("export", "--to", "codex", "tiny", "--all")["warnings"]
    assert "slot of 8,192 tokens is too small" in warning and "estimate" in warning
    assert not ungated.json("export", "--to", "pi", "tiny", "--all")["warnings"]


def test_a_login_in_the_address_is_refused_with_a_fix_that_export_has(ungated):
    error = ungated.error("export", "--to", "pi", "tiny", "--all", "--url", "http://me:hunter2@127.0.0.1:9", code=2)
    assert "api_key_env" in error["hint"] and "hunter2" not in str(error)


def test_the_context_and_the_timeout_come_from_a_gate_only_while_it_is_about_the_entry(puppet):
    assert puppet.json("export", "--to", "pi", "tiny", code=1)["missing"] == ["tiny"]
    puppet.shorten_gate()
    puppet.model("tiny", ctx_size=0, n_parallel=1)
    puppet.run("gate", "tiny")
    done = puppet.json("export", "--to", "pi", "tiny")
    assert (done["context_tokens"], done["timeout_is_measured"], done["not_gated"]) == (32768, True, [])

    # No test can wait for a slow server, so the record is made to tell of one.
    (record,) = puppet.state.glob("runs/*/tiny/gate.json")
    record.write_text(json.dumps(json.loads(record.read_text()) | {"cold_prefill_tps": 64, "decode_tps": 8}))
    assert puppet.json("export", "--to", "pi", "tiny")["timeout_s"] == 103 * 60  # four times 512 s and 1,024 s
    record.write_text(
        json.dumps(json.loads(record.read_text()) | {"clients": [{"name": "pi", "opening_tokens": 32000}]})
    )
    assert "32,000, as its gate counted" in puppet.json("export", "--to", "pi", "tiny")["warnings"][0]

    puppet.model("tiny", ctx_size=4096)
    assert "has changed" in puppet.run("export", "--to", "pi", "tiny", code=1).stderr
    done = puppet.json("export", "--to", "pi", "tiny", "--all")
    assert (done["context_tokens"], done["timeout_is_measured"], done["not_gated"]) == (4096, False, ["tiny"])

    puppet.run("gate", "tiny")
    shutil.rmtree(puppet.state / "runs")
    done = puppet.json("export", "--to", "pi", "tiny")
    assert (done["context_tokens"], done["timeout_is_measured"], done["not_gated"]) == (4096, False, [])


@pytest.mark.parametrize("client", client_names())
def test_a_key_is_named_and_never_written(ungated, client):
    ungated.env["BOX_KEY"] = "sesame-sesame"
    ungated.model("tiny", api_key_env="BOX_KEY")
    done = ungated.run("export", "--to", client, "tiny", "--all")
    assert "BOX_KEY" in done.stdout and "sesame" not in done.stdout + done.stderr

    ungated.model("tiny", api_key_env=None, env={"LLAMA_API_KEY": "sesame-sesame"})
    done = ungated.run("export", "--to", client, "tiny", "--all")
    assert "LLAMA_API_KEY" in done.stdout and "sesame" not in done.stdout + done.stderr


def test_the_shell_takes_the_key_from_its_variable_or_stops(ungated):
    ungated.model("tiny", api_key_env="BOX_KEY")
    assert settings(ungated, "claude-code", "--all", BOX_KEY="a b")["ANTHROPIC_AUTH_TOKEN"] == "a b"
    with pytest.raises(subprocess.CalledProcessError):
        settings(ungated, "claude-code", "--all")
    ungated.model("tiny", api_key_env="not a name")
    assert not ungated.run("export", "--to", "claude-code", "tiny", "--all", code=2).stdout


def test_an_odd_model_id_stays_text(ungated):
    odd = 'it\'s "$(echo 1)" `echo 2` \\ ${key} {env:HOME} é'
    ungated.model("tiny", extra_args=["--alias", odd])
    assert settings(ungated, "claude-code", "--all")["ANTHROPIC_MODEL"] == odd
    assert settings(ungated, "codex", "--all")["model"] == odd
    done = ungated.json("export", "--to", "opencode", "tiny", "--all")
    assert list(read("opencode", done["text"])["provider"]["local-tiny"]["models"]) == [odd]
    assert "{env:" not in done["text"]
    start = ungated.json("export", "--to", "pi", "tiny", "--all")["start"]
    assert subprocess.check_output(["sh", "-c", f'pi() {{ printf %s "$4"; }}; {start}'], text=True) == odd


def test_the_address_is_one_that_a_client_can_reach(ungated):
    ungated.model("tiny", host="0.0.0.0", allow_keyless=True)
    done = ungated.run("export", "--to", "pi", "tiny", "--all")
    assert "http://127.0.0.1:8123/v1" in done.stdout and "--url" in done.stderr
    claude = settings(ungated, "claude-code", "--all", "--url", "http://127.0.0.1:9292/v1/")
    assert claude["ANTHROPIC_BASE_URL"] == "http://127.0.0.1:9292"


@pytest.mark.parametrize("client", client_names())
def test_output_replaces_only_our_own_unedited_settings(ungated, client):
    file = ungated.path / "settings"
    arguments = ["export", "--to", client, "tiny", "--output", file]
    ungated.run(*arguments, code=1)
    assert not file.exists()
    ungated.run(*arguments, "--all")
    ungated.model("tiny", port=8124)
    ungated.run(*arguments, "--all")
    assert "8124" in str(read(client, file.read_text())) and "NOT GATED" in file.read_text()

    for users_own in (file.read_text().replace("8124", "8125"), '{"providers": {}}'):
        file.write_text(users_own)
        assert ungated.error(*arguments, "--all", code=2)["cause"] == "exists"
        assert file.read_text() == users_own


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ("--to claude tiny", "claude-code"),
        ("--to pi", "one entry"),
        ("--to pi tiny tiny-nothink", "one entry"),
        ("--to pi tiny --no-guard", "router"),
        ("--to preset tiny --url http://127.0.0.1:1", "client"),
        ("--to pi tiny --url 127.0.0.1", "HTTP address"),
        ("--to pi vectors", "no text"),
    ],
)
def test_what_makes_no_sense_is_refused(ungated, arguments, said):
    ungated.model("vectors", extends="tiny", kind="embedding")
    assert said in ungated.run("export", *arguments.split(), "--all", code=2).stderr
