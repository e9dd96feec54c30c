import json

import httpx
import pytest
from msgspec.structs import replace

from orchestrator import api
from orchestrator.errors import BadInput, Failure, Refused
from orchestrator.host.processes import wait_until
from tests.support import fake_engine
from tests.support.scripted import is_item, when

GRID = api.Grid(lengths=(256,), contents=("prose",), streams=(1,), repeats=1, output_tokens=4)


@pytest.fixture
def fake(project, monkeypatch):
    fake_engine.install(project)
    monkeypatch.setenv("LOCAL_LLM_MODELS_TOML", str(project.registry_path))
    return project


def recorded_verbs(project):
    return sorted(json.loads(path.read_text())["verb"] for path in project.state.glob("runs/*/run.json"))


def test_one_real_load_is_fitted_gated_measured_recorded_and_cleaned_up(puppet):
    assert api.fit("tiny", registry=puppet.registry_path).passed
    with api.serve("tiny-nothink", registry=puppet.registry_path) as served:
        assert api.gate(served).passed
        assert api.bench(served, GRID).rows[0].quality_parity == "verified"
        assert (
            api.gate(served, settings=api.GateSettings(max_tokens=8, prompt_tokens=1500, min_cache_ratio=1)).passed
            is False
        )
    with pytest.raises(httpx.ConnectError):
        httpx.get(served.base_url)
    assert len(list(puppet.state.rglob("server.log"))) == 1
    assert recorded_verbs(puppet) == ["bench", "gate", "gate"]
    card, _index = api.card("tiny", registry=puppet.registry_path)
    assert card.path.read_text().partition("## Changelog")[2].count("gate passed") == 1  # bench took that one
    assert "FAILED" not in card.text  # that gate had other settings than the entry


def test_smoke_is_the_command_lines_smoke(fake):
    run = api.smoke("fake", full=True, grid=GRID)
    assert run.passed
    assert list(run.entries[0].steps) == ["gate", "eval", "bench"]
    assert run.cards == [fake.path / "cards/fake.md"]
    assert fake.json("smoke", "--resume")["run_dir"] == str(run.run_dir)
    assert not any(update.stale for update in api.card(write=False))
    crashed = api.smoke("fake", overrides={"env": {"FAULT": "crash"}})
    assert crashed.entries[0].outcome.error.cause == "out_of_memory"


def test_what_is_served_with_overrides_stays_off_the_card(fake):
    with api.serve("fake", overrides={"ctx_size": 4096}) as served:
        assert api.gate(served).passed
    assert "gate passed" not in api.card("fake")[0].text


def test_an_endpoint_is_recorded_and_needs_no_readable_registry(fake, scripted):
    fake.registry_path.write_text("not TOML")
    assert api.gate(scripted().endpoint).passed
    wrong = scripted(answer=when(is_item, content="12")).endpoint
    with pytest.raises(Refused, match="accuracy"):
        api.bench(wrong, GRID)
    assert api.bench(wrong, GRID, ignore_gate=True).rows[0].quality_parity == "gate-failed"
    assert recorded_verbs(fake) == ["bench", "bench", "gate"]


def test_errors_keep_their_classes(fake):
    with pytest.raises(BadInput, match="nothing to fit"):
        api.fit()
    with pytest.raises(Failure, match="Nothing answers"):
        api.gate(api.Endpoint(f"http://127.0.0.1:{fake.port}/v1", "m"))
    with pytest.raises(BadInput, match="hosted"):
        api.bench(api.Endpoint("https://api.hosted.invalid/v1", "m"))


@pytest.mark.parametrize(
    "call",
    [
        lambda endpoint: api.gate(endpoint, reasoning="OFF"),
        lambda endpoint: api.gate(endpoint, settings=api.GateSettings(min_accuracy=50)),
        lambda endpoint: api.bench(endpoint, replace(GRID, repeats=0)),
        lambda endpoint: api.bench(endpoint, replace(GRID, streams=())),
        lambda endpoint: api.bench(endpoint, replace(GRID, contents=("poetry",))),
    ],
)
def test_a_bad_argument_is_refused_before_anything_is_recorded(fake, scripted, call):
    with pytest.raises(BadInput):
        call(scripted().endpoint)
    assert not fake.state.exists()


def test_a_server_that_dies_in_the_gate_is_an_error_not_a_verdict(fake):
    class Killer(api.Progress):
        def working(self, text, done=None, total=None):
            if done == 21:  # before the last item, so that no later request can notice
                next(process for process in fake.processes() if process.has("--alias")).send(9)

    with api.serve("fake") as served, pytest.raises(Failure) as raised:
        api.gate(served, progress=Killer())
    assert raised.value.cause == "engine_died"


def test_a_run_that_the_caller_breaks_off_can_be_resumed(fake):
    class Impatient(api.Progress):
        def working(self, text, done=None, total=None):
            if done == 3:
                raise LookupError

    with pytest.raises(LookupError):
        api.smoke("fake", progress=Impatient())
    assert wait_until(lambda: not fake.processes(), 20)
    assert fake.json("status")["runs"][0]["state"] == "interrupted"
    assert api.smoke(resume=True).passed
