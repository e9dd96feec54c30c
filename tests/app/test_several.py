"""Verbs on several entries at once. The engine is scripted, since these need many gates that pass, and quickly."""

import sys
from xml.etree import ElementTree

import pytest

from orchestrator.engines.target import Target
from orchestrator.fit.sized import with_main_pool
from tests.support import fake_engine
from tests.support.project import free_port, statuses

pytestmark = pytest.mark.usefixtures("short_fidelity")


@pytest.fixture
def two(project):
    fake_engine.install(project, "instant", n_parallel=1)
    project.model("other", extends="fake", port=free_port())
    return project


def set_gate(project, name, **keys):
    project.model(name, gate=project.tables["models"]["fake"]["gate"] | keys)


def loads(project):
    return len(list(project.state.rglob("server.log")))


def passed(found):
    return {model["name"]: model["passed"] for model in found["models"]}


def test_gate_goes_on_past_a_mistake_and_resumes_with_no_names(two):
    set_gate(two, "other", max_kl=0.05)
    found = two.json("gate", "other", "fake", "--junit", "gate.xml", code=2)
    assert passed(found) == {"other": False, "fake": True}
    assert found["cards"] == [str(two.path / "cards/fake.md")]
    suites = ElementTree.parse(two.path / "gate.xml").getroot()
    assert [(suite.get("name"), suite.get("errors")) for suite in suites] == [("other", "1"), ("fake", "0")]

    two.model("other", gate=None)
    shown = two.run("gate", "--resume").stdout
    assert shown.count("PASS") == 2
    assert loads(two) == 2
    assert two.json("smoke", "--stale")["models"] == []


@pytest.mark.parametrize(
    "arguments",
    [
        ["gate", "fake", "absent"],
        ["gate", "--all", "--require", "recal"],
        ["gate", "--resume"],
        ["baseline", "fake", "other", "--out", "b.json"],
        ["smoke", "--all", "fake"],
        ["smoke", "--stale", "--resume"],
        ["serve", "fake", "other", "--foreground"],
        ["serve", "fake", "fake-nothink"],
        ["serve", "fake", "other", "--set", "port=1234"],
    ],
)
def test_a_mistake_in_the_command_costs_no_run(two, arguments):
    assert two.error(*arguments, code=2)["hint"]
    assert not list(two.state.glob("runs/*"))


def test_baseline_keeps_one_that_is_there_and_records_the_rest(two):
    two.run("baseline", "fake")
    kept = (two.path / "baselines/fake.json").read_bytes()
    found = two.json("baseline", "--all", code=2)
    assert found["models"][0]["error"]["cause"] == "baseline_exists"
    assert found["models"][1]["file"] == str(two.path / "baselines/other.json")
    shown = two.run("baseline", "--resume", code=2).stdout
    assert "has one" in shown
    assert "baselines/other.json" in shown
    assert (two.path / "baselines/fake.json").read_bytes() == kept
    assert loads(two) == 2


def test_a_baseline_does_not_undo_the_gate_of_its_process(two):
    two.run("serve", "fake")
    two.run("baseline", "fake")
    bench = two.json("bench", "fake", "--lengths", "256", "--streams", "1", "--repeats", "1", "--output-tokens", "4")
    assert len(list(two.state.rglob("gate-rows.jsonl"))) == 1
    assert bench["cards"] == [str(two.path / "cards/fake.md")]
    assert statuses(two.json("runs", bench["run_dir"])["models"][0]["gate"])["fidelity"] == "pass"


def test_smoke_records_baselines_and_leaves_nothing_stale(two):
    two.model("fake-nothink", extends="fake", reasoning="off")
    set_gate(two, "other", max_kl=0.05)
    found = two.json("smoke", "--all", "--baseline")
    assert [bool(model["baseline"]) for model in found["models"]] == [True] * 3
    assert statuses(found["models"][1]["gate"])["fidelity"] == "pass"  # held to what its twin has just recorded
    assert "Nothing to do" in two.run("smoke", "--stale").stdout
    two.run("smoke", "--resume")
    assert loads(two) == 3

    kept = (two.path / "baselines/other.json").stat().st_mtime_ns
    assert "keeps the baseline" in two.run("smoke", "other", "--baseline").stderr
    assert (two.path / "baselines/other.json").stat().st_mtime_ns == kept
    for name in ("fake", "fake-nothink"):
        (two.path / f"baselines/{name}.json").unlink()
    assert list(two.json("smoke", "--stale", "--dry-run")["stale"]) == ["fake", "fake-nothink"]


def test_stale_gates_what_changed_and_does_not_forget_a_failure(two):
    two.model("shipped", extends="fake", repo="someone/large-GGUF", file="large.gguf", port=free_port())
    set_gate(two, "other", min_decode_tps=1e12)
    found = two.json("smoke", "--stale", "--baseline", "--ignore-gate", code=1)
    assert passed(found) == {"fake": True, "other": False}
    assert found["not_downloaded"] == ["shipped"]
    assert not (two.path / "baselines/other.json").exists()

    shown = two.run("smoke", "--stale", "--junit", "night.xml", code=1).stdout
    assert "other is unchanged" in shown
    assert 'errors="1"' in (two.path / "night.xml").read_text()
    assert loads(two) == 2
    assert "Nothing to do" in two.run("smoke", "--stale", "fake").stdout

    two.model("other", gate=None)
    assert passed(two.json("smoke", "--stale")) == {"other": True}


def test_a_card_is_left_alone_by_set_and_never_changes_the_exit_code(two):
    assert two.json("gate", "fake", "--set", "ubatch_size=64")["cards"] == []
    assert not (two.path / "cards/fake.md").exists()
    (two.path / "cards/fake.md").mkdir(parents=True)
    assert "the card was not updated" in two.run("run", "fake", "--", sys.executable, "-c", "pass").stderr


def test_serve_starts_several_and_says_what_is_left(two):
    two.model("broken", extends="fake", port=free_port(), env={"FAULT": "crash"})
    found = two.json("serve", "fake", "broken", "other", code=3)
    assert [model["error"] is None for model in found["models"]] == [True, False, True]
    assert sorted(server["name"] for server in two.json("status")["servers"]) == ["fake", "other"]
    assert "orchestrator stop fake other" in two.run("serve", "fake", "other").stdout
    assert loads(two) == 3


def test_serve_refuses_two_that_fit_only_alone(two, monkeypatch):
    fit = two.json("fit", "fake")
    room_bytes = int((fit["pools"][0]["floor_mib"] + 1.3 * fit["need_mib"]) * 2**20)
    small_box = with_main_pool(two.target("fake").read_box(), room_bytes)
    monkeypatch.setattr(Target, "read_box", lambda _: small_box)
    assert "fit together" in two.error("serve", "fake", "other", code=1)["message"]
    assert loads(two) == 0


def test_a_name_means_its_twins_and_a_nothink_name_only_itself(two):
    two.run("serve", "fake-nothink")
    assert [server["name"] for server in two.json("status", "fake", "--check")["servers"]] == ["fake-nothink"]
    assert two.json("stop", "other")["stopped"] == []
    assert two.json("stop", "fake")["stopped"] == ["fake-nothink"]

    two.run("serve", "fake")
    assert "Its twin fake is running" in two.run("status", "fake-nothink", "--check", code=3).stdout
    assert "Still running: its twin fake" in two.run("stop", "fake-nothink").stdout
    assert two.json("stop", "fake")["stopped"] == ["fake"]
