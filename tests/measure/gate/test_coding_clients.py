"""The check `clients`, on the real server with a puppet that calls a client's tool and then answers."""

import msgspec
import pytest
from msgspec.structs import replace

from orchestrator.measure.clients.profile import load_profile
from orchestrator.measure.gate import coding_clients
from orchestrator.measure.gate.result import GateResult
from tests.support.gating import check, gate
from tests.support.project import ROOT, detail, statuses
from tests.support.puppet import tool_call, use_puppet

CUE = "The code is"
ANSWER = "5820417, and 81 / 9 = 9"
# With the cue in every prompt but a client's, the puppet calls a tool for the clients alone.
TEMPLATE = f"{{%- if not tools or 'get_weather' in tools | tojson %}}{CUE}{{% endif -%}}" + (
    (ROOT / "tests/support/chatml-tools.jinja").read_text()
)
NO_LATE_SYSTEM = "{%- if messages[-1].role == 'system' %}{{ raise_exception('Too late.') }}{% endif -%}"


@pytest.fixture
def profiles(monkeypatch):
    """Each profile with short texts, since the puppet's tokens are bytes. A test may add changes to the result."""
    changes = {}

    def load_short(names):
        return [replace(load_profile(name).shortened(), **changes) for name in names]

    monkeypatch.setattr(coding_clients, "load_profiles", load_short)
    return changes


def set_up(project, client, template=TEMPLATE, **manner):
    tool = load_profile(client).reading_tool
    use_puppet(project, **{"reply": [tool_call(tool.name, **tool.arguments)], "cue": CUE, "answer": ANSWER} | manner)
    (project.path / "own.jinja").write_text(template)
    project.model("tiny", chat_template_file="own.jinja", ctx_size=16384)


def gate_as(project, client, *flags, code=0):
    """Return the gate's result, and the verdict and kinds of problem of its one client."""
    result = project.json("gate", "tiny-nothink", "--client", client, *flags, code=code)
    (found,) = result["clients"]
    assert found["name"] == client
    return result, found["verdict"], [problem["kind"] for problem in found["problems"]]


def test_a_client_of_the_entry_is_proven_with_its_whole_opening_and_is_on_the_card(real):
    set_up(real, "pi")
    real.model("tiny", gate=real.tables["models"]["tiny"]["gate"] | {"clients": ["pi"]})
    result = real.json("gate", "tiny-nothink")
    assert statuses(result)["clients"] == "pass"
    (pi,) = result["clients"]
    assert (pi["verdict"], pi["problems"]) == ("works", [])
    assert pi["opening_tokens"] > 5000
    assert "the client pi" in (real.path / "cards/tiny.md").read_text()


@pytest.mark.parametrize(
    ("client", "status", "verdict", "kinds", "proof"),
    [
        ("claude-code", "pass", "works", [], "the client claude-code"),
        ("codex", "warn", "degraded", ["dropped_tool"], "the client codex without its optional tools"),
    ],
)
def test_a_call_and_its_result_get_through_the_other_dialects(real, profiles, client, status, verdict, kinds, proof):
    set_up(real, client)
    result, *found = gate_as(real, client)
    assert found == [verdict, kinds]
    assert statuses(result)["clients"] == status
    assert msgspec.convert(result, GateResult, dec_hook=lambda kind, text: kind(text)).proven[-1] == proof


def test_a_call_that_is_not_parsed_fails(real, profiles):
    set_up(real, "claude-code", reply=["<function=Read>"])
    result, *found = gate_as(real, "claude-code", code=1)
    assert found == ["broken", ["unparsed_call"]]
    assert statuses(result)["clients"] == "fail"
    assert "--set chat_template_file=" in result["clients"][0]["problems"][0]["fix"]


def test_a_refused_client_fails_before_any_document(real, profiles):
    set_up(real, "claude-code", template=NO_LATE_SYSTEM + TEMPLATE)
    result, *found = gate_as(real, "claude-code", code=1)
    assert found == ["broken", ["refused"]]
    assert result["documents"] == []


def test_a_lost_cache_degrades_a_client_and_names_its_flag(real, profiles):
    set_up(real, "opencode")
    real.model("tiny", extra_args=["--no-cache-prompt"])
    result, *found = gate_as(real, "opencode", "--require", "clients", code=1)
    assert found == ["degraded", ["lost_cache"]]
    assert detail(result, "clients").startswith("required, but opencode is degraded")
    assert "Remove --no-cache-prompt" in result["clients"][0]["problems"][0]["fix"]


def test_a_read_that_outlasts_the_clients_timeout_warns(real, profiles):
    set_up(real, "pi")
    profiles["timeout_s"] = 0.001
    result, *found = gate_as(real, "pi")
    assert found == ["degraded", ["slow_read"]]
    assert statuses(result)["clients"] == "warn"


@pytest.mark.parametrize(
    ("manner", "words"), [({"reply": ["I would rather not."]}, "made no call"), ({"answer": "9"}, "ignores its result")]
)
def test_a_model_that_does_not_use_its_tool_fails_nothing_and_proves_nothing(real, profiles, manner, words):
    set_up(real, "pi", **manner)
    real.model("tiny", gate=real.tables["models"]["tiny"]["gate"] | {"clients": ["pi"]})
    result, *found = gate_as(real, "pi")
    assert found == ["unknown", ["tool_not_used"]]
    assert statuses(result)["clients"] == "warn"
    assert words in detail(result, "clients")
    assert "the client pi" not in (real.path / "cards/tiny.md").read_text()


def test_a_server_that_counts_no_cache_is_unknown(scripted):
    """No flag makes llama.cpp leave out its counts."""
    result = gate(scripted(cached=lambda shared, total: None), clients=("opencode",))
    assert check(result, "clients").status == "unknown"
    assert "how much of the second turn was cached" in check(result, "clients").detail
    assert not result.passed


def test_no_two_openings_share_their_first_text_or_their_first_tool():
    profile = load_profile("claude-code")
    one, other = (profile.fresh_opening(mark, "Which code?").fields for mark in ("11111111", "22222222"))
    assert one["system"][1] != other["system"][1]
    assert one["tools"][0] != other["tools"][0]
    assert one["messages"][0]["content"][-1]["text"] == "Which code?"


@pytest.mark.parametrize(("names", "hint"), [("pi,codx", "codex"), (",", "")])
def test_an_unknown_client_is_refused_before_any_load(puppet, names, hint):
    error = puppet.error("gate", "tiny", "--client", names, code=2)
    assert "There is no client named" in error["message"]
    assert hint in error["hint"]
    assert not list(puppet.state.rglob("launch.json"))
