"""Trials on a scripted engine, whose speeds and faults are what each test says."""

import json
import signal
from pathlib import Path

import pytest

from orchestrator.host.processes import wait_until
from tests.support import fake_engine
from tests.support.models import dense_model

pytestmark = pytest.mark.usefixtures("short_fidelity")

SHORT = ["--lengths", "256", "--output-tokens", "8", "--repeats", "2"]


@pytest.fixture
def fake(project):
    fake_engine.install(project, "instant")
    return project


def trial(project, *arguments, code=0):
    return project.json("trial", "fake", *SHORT, *arguments, code=code)


def verdicts(found):
    return [variant["verdict"] for variant in found["variants"]]


def loads(project):
    return len(list(project.state.rglob("server.log")))


def test_the_fastest_variant_that_is_right_wins_and_refused_ones_cost_no_load(fake):
    traits = {"-ub 64": {"decode": [9]}, "-ub 128": {"decode": [50], "noise": 1}, "-ub 256": {"decode": [2]}}
    fake_engine.behave(fake, traits | {"-ub 32": {"crashes": True}})
    found = trial(fake, "--vary", "ubatch_size=64,128,256,1K,32,13", "--goal", "decode")
    assert verdicts(found) == ["better", "broken", "worse", "level", "no_fit", "broken"]
    assert found["best"]["set"] == {"ubatch_size": "64"}
    assert found["best"]["contrast"]["gain"] == 1.8
    assert found["variants"][1]["reason"].startswith("fidelity: KL")
    assert [variant["loads"] for variant in found["variants"]] == [2, 1, 1, 1, 1, 0]
    assert found["control"]["loads"] == 2
    assert found["loads"] == loads(fake) == 8
    assert fake.processes() == []
    fake.run("card", "fake")
    assert "trial" not in (fake.path / "cards/fake.md").read_text()
    assert "ubatch_size=64 is better" in fake.run("runs", Path(found["run_dir"]).name).stdout
    assert all(item["kept"] != "it holds a file that is not ours" for item in fake.json("prune")["items"])


def test_what_cannot_fit_is_not_downloaded_and_then_not_even_the_control_is_loaded(fake, hub):
    (small,), (huge,) = dense_model(fake.path), dense_model(fake.path, "huge", layers=416, width=8192)
    hub.publish("o/m", {"m-Q4_0.gguf": small, "m-Q8_0.gguf": huge})
    fake.model("fake", file=None, repo="o/m", quant="Q4_0")
    assert verdicts(trial(fake, "--vary", "quant=Q8_0", code=1)) == ["no_fit"]
    assert loads(fake) == 0
    assert not list(fake.path.glob("cache/**/*.gguf"))


@pytest.mark.parametrize(
    ("control", "variant", "verdict"),
    [([5], [9, 5], "inconclusive"), ([5], [3, 5], "inconclusive"), ([5], [4], "worse")],
    ids=["one lucky load", "one unlucky load", "a real loss"],
)
def test_a_difference_must_outlast_drift_and_a_second_load(fake, control, variant, verdict):
    fake_engine.behave(fake, {"--alias": {"decode": control}, "-ub 64": {"decode": variant}})
    found = trial(fake, "--vary", "ubatch_size=64", "--goal", "decode", code=1)
    assert verdicts(found) == [verdict]
    assert found["best"] is None


def test_a_leader_that_fails_its_second_load_gives_way(fake):
    fake_engine.behave(fake, {"-ub 64": {"decode": [20, 0]}, "-ub 128": {"decode": [9], "prefill": 5}})
    found = trial(fake, "--vary", "ubatch_size=64,128", "--goal", "decode")
    assert verdicts(found) == ["broken", "better"]
    assert found["best"]["loads"] == 2
    assert found["best"]["warnings"][0] == "its prefill speed is 0.25 times the control's"


def test_a_quants_kl_is_a_cost_that_hides_no_other_fault_and_is_held_to_max_kl(fake):
    dense_model(fake.path, "other")
    fake_engine.behave(fake, {"other.gguf": {"noise": 0.4, "decode": [9]}, "-ub 64": {"noise": 1.5, "decode": [20]}})
    found = trial(fake, "--vary", "file=other.gguf", "--vary", "ubatch_size=64,128")
    assert verdicts(found) == ["broken", "better"]
    assert 0.03 < found["best"]["kl"] < 0.2
    assert verdicts(trial(fake, "--vary", "file=other.gguf", "--set", "gate.max_kl=0.02", code=1)) == ["broken"]


def test_a_flag_that_breaks_the_controls_weights_is_not_excused_by_another_quant(fake):
    dense_model(fake.path, "other")
    fake_engine.behave(fake, {"-ub 64": {"noise": 1.5, "decode": [20]}})
    found = trial(fake, "--vary", "file=dense-Q8_0.gguf,other.gguf", "--vary", "ubatch_size=64", code=1)
    assert verdicts(found) == ["broken", "broken"]


def test_what_no_variant_could_change_is_refused(fake):
    fake.model("fake", ubatch_size=13)
    assert fake.error("trial", "fake", "--vary", "threads=1", code=2)["cause"] == "bad_argument"
    fake.env["LOCAL_LLM_LLAMA_BIN_DIR"] = str(fake.path / "fake-bin")
    assert fake.error("trial", "fake", "--vary", "engine=fake", code=2)["cause"] == "bad_setting"


def test_a_waiver_of_fidelity_does_not_cover_the_control_and_memory_takes_one_load_each(fake):
    fake.model("fake", gate=fake.tables["models"]["fake"]["gate"] | {"advisory": ["chat_template", "fidelity"]})
    fake_engine.behave(fake, {"-c 2048": {"noise": 1}})
    found = trial(fake, "--vary", "ctx_size=2K,4K,8K", "--goal", "memory")
    assert verdicts(found) == ["broken", "better", "level"]
    assert found["variants"][2]["is_the_control"]
    assert loads(fake) == 3


def test_a_broken_control_is_no_reference(fake):
    fake_engine.behave(fake, {"--alias": {"forgets": True}})
    error = fake.error("trial", "fake", "--vary", "ubatch_size=64", code=1)
    assert error["cause"] == "bad_control"
    assert "recall" in error["message"]


def test_apply_gates_in_full_then_writes_the_registry_and_the_card(fake):
    fake.model("fake", extra_args=["-ub", "512", "--swa-full"], ubatch_size=512)
    fake.model("child", extends="fake")
    text = fake.registry_path.read_text().replace("ubatch_size = 512", "# why\nubatch_size = 512  # measured in May")
    fake.registry_path.write_text(text)
    fake_engine.behave(fake, {"-ub 1024": {"decode": [9]}})
    trial(fake, "--vary", "ubatch_size=1K")
    assert fake.registry_path.read_text() == text
    found = fake.json("trial", "--resume", "--apply")
    assert found["applied"]
    assert found["loads"] == 5
    assert "This also changed child" in found["notes"][0]
    assert fake.registry_path.read_text() == text.replace("= 512 ", "= 1024 ").replace('"-ub", "512", ', "")
    status, _, changelog = (fake.path / "cards/fake.md").read_text().partition("## Changelog")
    assert "- fake: gate passed" in status
    assert "not gated since" not in status
    assert "ubatch_size=1K applied after a trial found it better" in changelog
    assert "22/22 right" in changelog


def test_a_winner_that_fails_the_full_gate_is_not_written(fake):
    before = fake.registry_path.read_text()
    fake_engine.behave(fake, {"-ub 64": {"decode": [9], "miscounts": True}})
    found = trial(fake, "--vary", "ubatch_size=64", "--apply", code=1)
    assert verdicts(found) == ["broken"]
    assert found["best"] is None
    assert fake.registry_path.read_text() == before
    assert not (fake.path / "cards").exists()


def test_a_loss_that_only_drift_excuses_is_not_written(fake):
    before = fake.registry_path.read_text()
    fake_engine.behave(fake, {"--alias": {"decode": [7, 5]}, "-ub 64": {"decode": [6, 4]}})
    found = trial(fake, "--vary", "ubatch_size=64", "--goal", "decode", "--apply", code=1)
    assert verdicts(found) == ["inconclusive"]
    assert fake.registry_path.read_text() == before


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--vary ubatch=1", "unknown_key"),
        ("--vary ubatch_size=64,many", "wrong_type"),
        ("--vary engine=none", "unknown_engine"),
        ("--vary gate.max_kl=1", "usage"),
        ("--vary threads=1 --auto", "usage"),
        ("--auto --budget 2", "usage"),
        ("--auto --budget soon", "usage"),
        ("--vary threads=1 --set ctx_size=4K --apply", "usage"),
        ("--vary ctx_size= --apply", "cannot_apply"),
    ],
)
def test_a_mistake_is_refused_before_any_run(fake, arguments, cause):
    fake.model("child", extends="fake")
    assert fake.error("trial", "child", *arguments.split(), code=2)["cause"] == cause
    assert not list(fake.state.glob("runs/*"))


def test_a_running_server_is_left_alone(fake):
    served = fake.json("serve", "fake")
    assert fake.error("trial", "fake", "--vary", "threads=1", code=3)["cause"] == "port_taken"
    assert fake.json("status")["servers"][0]["pid"] == served["pid"]


def test_auto_builds_on_each_gain_skips_a_loss_of_fidelity_and_keeps_to_its_budget(fake):
    fake.model("fake", flash_attn="on", threads=1000)
    traits = {"-ctk q8_0": {"prefill": 60, "noise": 0.16}, "-fa off": {"prefill": 30}}
    fake_engine.behave(fake, traits | {"-fa off -ub 2048": {"prefill": 40}})
    found = trial(fake, "--auto", "--goal", "prefill", "--budget", "6")
    assert found["variants"][0]["warnings"][0].startswith("fidelity warned")
    assert found["best"]["set"] == {"flash_attn": "off", "ubatch_size": 2048}
    assert loads(fake) == 6
    assert "threads" in found["notes"][0]


def test_a_dry_run_starts_nothing_and_has_a_time_once_the_entry_is_gated(fake):
    planned = fake.json("trial", "fake", "--vary", "ubatch_size=64,13", "--dry-run", "--apply")
    assert len(planned["loads"]) == 5
    assert list(planned["not_loaded"]) == ["ubatch_size=13"]
    assert planned["expected_s"] is None
    assert not list(fake.state.glob("runs/*"))
    fake_engine.behave(fake, {"--alias": {"times_every_reply": True}})
    fake.run("gate", "fake")
    planned = fake.json("trial", "fake", "--auto", "--budget", "5", "--dry-run")
    assert len(planned["loads"]) == 5
    assert planned["expected_s"] > 5 * 3 * 2 * 128 / 5


def test_a_detached_trial_that_is_stopped_resumes_without_loading_anything_twice(fake):
    fake_engine.behave(fake, {"-ub 128": {"waits_for": "go"}})
    run = Path(trial(fake, "--vary", "ubatch_size=64,128", "--detach")["run_dir"])
    assert wait_until(lambda: list(run.glob("fake/ubatch_size=128*/process.json")), 120)
    assert fake.json("status")["runs"][0]["state"] == "running"
    fake.run("stop")
    assert fake.json("status")["runs"][0]["state"] == "interrupted"
    (fake.path / "go").touch()
    assert fake.error("trial", "fake", "--resume", "--vary", "threads=1", code=2)["cause"] == "configuration_changed"
    assert verdicts(fake.json("trial", "--resume")) == ["level", "level"]
    assert loads(fake) == 5 + 1


def waiting_variant(project, *arguments):
    """Start a trial, and return once the load of its variant is waiting for the file `go`."""
    running = project.start(
        "trial", "fake", *SHORT, "--goal", "decode", "--vary", "ubatch_size=64", *arguments, "--json"
    )
    assert wait_until(lambda: engines_of_the_variant(project), 60)
    return running


def engines_of_the_variant(project):
    return [
        process for process in project.processes() if process.has("tests.support.fake_server") and process.has("64")
    ]


def test_a_gate_that_is_edited_during_the_trial_keeps_the_winner_from_being_applied(fake):
    fake_engine.behave(fake, {"-ub 64": {"decode": [9], "waits_for": "go"}})
    running = waiting_variant(fake, "--apply")
    (fake.path / "hard.jsonl").write_text('{"prompt": "Hello", "expect": {"contains": "never said"}}\n')
    fake.model("fake", gate=fake.tables["models"]["fake"]["gate"] | {"suites": ["hard.jsonl"]})
    (fake.path / "go").touch()
    found = json.loads(running.communicate(timeout=120)[0])
    assert not found["applied"]
    assert "edited while the trial ran" in found["not_applied"]
    assert fake.entry("fake").ubatch_size is None
    assert fake.json("list")["models"][0]["last_gate"] is None


@pytest.mark.parametrize("kills", [1, 2])
def test_an_engine_that_is_killed_from_outside_is_not_found_broken(fake, kills):
    fake_engine.behave(fake, {"-ub 64": {"decode": [9], "waits_for": "go"}})
    running = waiting_variant(fake)
    killed = set()
    for _ in range(kills):
        assert wait_until(lambda: {engine.pid for engine in engines_of_the_variant(fake)} - killed, 60)
        (engine,) = engines_of_the_variant(fake)
        engine.send(signal.SIGKILL)
        killed.add(engine.pid)
    (fake.path / "go").touch()
    found = json.loads(running.communicate(timeout=120)[0])
    if kills == 2:
        assert (running.returncode, found["error"]["cause"]) == (3, "engine_died")
        found = fake.json("trial", "--resume")
    assert verdicts(found) == ["better"]


@pytest.mark.parametrize(("control", "code"), [({}, 0), ({"forgets": True}, 1)])
def test_the_server_that_a_trial_replaced_comes_back_however_it_ends(fake, control, code):
    fake.run("serve", "fake")
    fake_engine.behave(fake, {"--alias": control, "-ub 64": {"decode": [9]}})
    trial(fake, "--vary", "ubatch_size=64", "--goal", "decode", "--replace", code=code)
    assert [server["name"] for server in fake.json("status")["servers"]] == ["fake"]
    assert not engines_of_the_variant(fake)
