"""A verdict is stored as it is reached, ordered by its sequence, and given only by the entry's own settings."""

import json
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest

from orchestrator.app.run import steps
from orchestrator.causes import Blame, Cause
from orchestrator.errors import Failure
from orchestrator.host.processes import wait_until
from orchestrator.reports.cards import regions, verdict_log
from tests.support import fake_engine

pytestmark = pytest.mark.usefixtures("short_fidelity")

EASY_CASE = {"prompt": "What is 81 / 9?", "expect": {"contains": "9"}}
HARD_CASE = {"prompt": "What is 81 / 9?", "expect": {"contains": "never said"}}


@pytest.fixture
def fake(project):
    """An entry that passes, unless `fail` is called."""
    fake_engine.install(project, "instant")
    return project


def fail(project, *arguments):
    """The server goes wrong while the entry stays as it is."""
    fake_engine.behave(project, {"--alias": {"forgets": True}})
    try:
        return project.json(*arguments or ("gate", "fake"), code=1)
    finally:
        fake_engine.behave(project, {})


def answers(project):
    """Whether `list`, the card, the index and `export` each take the entry to have passed."""
    listed = project.json("list")["models"][0]["last_gate"]
    exported = project.json("export", "--to", "llama-swap", code=(0, 1))["exported"]
    project.run("card", "fake")
    status = regions.bodies((project.path / "cards/fake.md").read_text())["status"]
    index = (project.path / "cards/README.md").read_text().splitlines()
    rows = [row for row in index if row.startswith("| [fake]")]
    print(listed, exported, status, rows, sep="\n")  # shown if a test fails
    return {bool(listed and listed["passed"]), "fake" in exported, "passed" in status, "passed" in "".join(rows)}


def log_of(project):
    return project.path / "cards/fake.verdicts.jsonl"


def suite(project, name, case):
    (project.path / name).write_text(json.dumps(case) + "\n")
    return name


def set_gate(project, **keys):
    project.model("fake", gate=project.tables["models"]["fake"]["gate"] | keys)


def test_an_easier_gate_does_not_pass_an_entry_that_fails_its_own(fake):
    set_gate(fake, suites=[suite(fake, "hard.jsonl", HARD_CASE)])
    fake.run("gate", "fake", code=1)
    easier = fake.run("gate", "fake", "--suite", suite(fake, "easy.jsonl", EASY_CASE))
    fake.run("gate", "fake", "--advisory", "suite,chat_template")
    assert "gate.suites is not the entry's own" in easier.stderr
    assert answers(fake) == {False}
    assert "passed" not in (fake.path / "cards/fake.md").read_text()


@pytest.mark.parametrize("flags", [["--suite", "hard.jsonl"], ["--require", "thinking_switch"]])
def test_a_harder_gate_does_not_fail_an_entry_that_passes_its_own(fake, flags):
    suite(fake, "hard.jsonl", HARD_CASE)
    fake.run("gate", "fake")
    fake.run("gate", "fake", *flags, code=1)
    assert answers(fake) == {True}


def test_flags_that_repeat_the_entrys_settings_are_its_own(fake):
    set_gate(fake, suites=[suite(fake, "easy.jsonl", EASY_CASE)])
    fake.run("gate", "fake", "--suite", "easy.jsonl", "--corpus", "builtin", "--prompt-tokens", "900", "--keep-going")
    assert answers(fake) == {True}


def test_a_baseline_that_is_recorded_elsewhere_does_not_pass_an_entry_that_fails_its_own(fake):
    fake.run("baseline", "fake")
    fake_engine.behave(fake, {"--alias": {"vocabulary": 1}})
    fake.run("gate", "fake", code=1)
    fake.run("baseline", "fake", "--out", "elsewhere.json")
    assert answers(fake) == {False}


def test_a_failure_counts_though_its_run_is_cut_off_in_the_next_step(project):
    fake_engine.install(project)
    project.run("smoke", "fake")
    set_gate(project, require=["thinking_switch"], keep_going=True)
    with fake_engine.hold(project, "fake", after_items=25):
        cut_off = project.start("smoke", "fake", "--full", "--ignore-gate")
        assert wait_until(lambda: list(project.state.glob("runs/*/fake/eval-rows.jsonl")), 60)
        cut_off.send_signal(signal.SIGINT)
        assert cut_off.wait(60) == 130
    assert answers(project) == {False}
    assert project.json("list")["models"][0]["last_gate"]["verdict"] == "gate FAILED (thinking_switch)"


def test_a_pass_from_a_clock_that_was_a_day_ahead_gives_way_to_the_next_failure(fake):
    run = Path(fake.json("smoke", "fake")["run_dir"])
    today, tomorrow = (time.strftime("%Y-%m-%d", time.gmtime(time.time() + days * 86400)) for days in (0, 1))
    for card in fake.path.glob("cards/*.md"):
        card.unlink()
    for path in [*run.rglob("*.json"), log_of(fake)]:
        text = path.read_text().replace(today, tomorrow)
        path.write_text(text.replace(f"{today.replace('-', '')}T", f"{tomorrow.replace('-', '')}T"))
    run.rename(run.with_name(tomorrow.replace("-", "") + run.name[8:]))
    assert answers(fake) == {True}
    fail(fake)
    assert answers(fake) == {False}


@pytest.mark.parametrize("lost", ["run", "log", "run and log"])
def test_a_failure_outlives_any_one_copy_of_itself(fake, lost):
    fake.run("smoke", "fake")
    log_with_the_pass = log_of(fake).read_bytes()
    failed = fail(fake, "smoke", "fake") if lost == "run and log" else fail(fake)
    if "run" in lost:
        shutil.rmtree(failed["run_dir"])
    if "log" in lost:
        log_of(fake).write_bytes(log_with_the_pass)
    assert answers(fake) == {False}
    assert [verdict.passed for verdict in verdict_log.read_log(fake.path / "cards/fake.md")] == [True, False]


def test_no_wording_decides_a_verdict(fake, monkeypatch):
    fake.run("smoke", "fake")
    card = fake.path / "cards/fake.md"
    card.write_text(card.read_text().replace("gate passed", "gate went well"))
    assert fake.json("export", "--to", "llama-swap")["exported"] == ["fake"]

    monkeypatch.setattr(verdict_log.GateVerdict, "in_words", "passed")
    fail(fake, "smoke", "fake")
    assert "gate passed" in regions.bodies(card.read_text())["status"]
    assert fake.json("export", "--to", "llama-swap", code=1)["exported"] == []


def test_a_damaged_log_lets_no_pass_stand_and_names_its_line(fake):
    fake.run("smoke", "fake")
    log_of(fake).write_text(log_of(fake).read_text() + '{"entry": "fa\n')
    assert fake.json("list")["models"][0]["last_gate"]["verdict"] == "unknown, since its records are damaged"
    last_line = len(log_of(fake).read_text().splitlines())
    assert f"fake.verdicts.jsonl:{last_line}" in fake.error("card", code=2)["message"]
    assert "not beside its card" in fake.run("gate", "fake").stderr
    assert fake.json("list")["models"][0]["last_gate"]["passed"]


@pytest.mark.parametrize("has_the_merge_rule", [True, False])
def test_git_merges_the_logs_of_two_boxes(fake, has_the_merge_rule):
    def git(*arguments, check=True):
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
        subprocess.run(["git", "-C", fake.path / "cards", *identity, *arguments], check=check, capture_output=True)

    def commit():
        if not has_the_merge_rule:
            (fake.path / "cards/.gitattributes").unlink()
        for page in fake.path.glob("cards/*.md"):  # `card` draws them again from the log
            page.unlink()
        git("add", ".")
        git("commit", "-m", "gate")
        shutil.rmtree(fake.state)  # as another box has none of these runs

    fake.run("gate", "fake")
    git("init", "-b", "first")
    commit()
    git("branch", "second")
    fake.run("gate", "fake")
    fake.run("gate", "fake")
    commit()
    git("switch", "second")
    time.sleep(1)  # so that the runs have different ids
    fail(fake)
    commit()
    git("merge", "first", "--no-edit", check=False)  # the cards conflict, which `card` mends
    assert ("<<<<<<<" not in log_of(fake).read_text()) == has_the_merge_rule
    assert len(verdict_log.read_log(fake.path / "cards/fake.md")) == 4
    assert answers(fake) == {False}


def test_a_failure_stands_when_a_damaged_log_is_restored(fake):
    for _ in range(2):
        fake.run("gate", "fake")
    sound_log = log_of(fake).read_bytes()
    shutil.rmtree(fake.state)
    log_of(fake).write_text("{\n")
    time.sleep(1)  # so that the runs have different ids
    fail(fake)
    log_of(fake).write_bytes(sound_log)
    assert answers(fake) == {False}


def test_another_registrys_entry_of_the_same_name_does_not_pass_this_one(fake):
    fail(fake)
    shutil.copy(fake.registry_path, fake.path / "other.toml")
    fake.run("gate", "fake", "--registry", "other.toml")
    assert not fake.json("list")["models"][0]["last_gate"]["passed"]
    assert fake.json("list", "--registry", "other.toml")["models"][0]["last_gate"]["passed"]


def test_a_baselines_gate_does_not_pass_an_entry_that_requires_fidelity_and_has_no_baseline(fake):
    set_gate(fake, require=["fidelity"])
    fake.run("gate", "fake", code=1)
    fake.run("baseline", "fake", "--out", "elsewhere.json")
    assert answers(fake) == {False}


def test_a_suite_that_is_swapped_during_the_load_passes_neither_of_the_two(fake):
    set_gate(fake, suites=[suite(fake, "cases.jsonl", HARD_CASE)])
    fake_engine.behave(fake, {"--alias": {"waits_for": "go"}})
    gating = fake.start("gate", "fake")
    assert wait_until(lambda: list(fake.state.rglob("server.log")), 60)
    suite(fake, "cases.jsonl", EASY_CASE)
    (fake.path / "go").touch()
    assert gating.wait(60) == 0
    suite(fake, "cases.jsonl", HARD_CASE)
    assert fake.json("list")["models"][0]["last_gate"]["outdated"]


def test_a_stored_pass_with_a_waiver_that_the_entry_lacks_is_outdated(fake):
    fake.run("gate", "fake")
    shutil.rmtree(fake.state)
    log_of(fake).write_text(log_of(fake).read_text().replace('"waived":[]', '"waived":["recall"]'))
    assert fake.json("list")["models"][0]["last_gate"]["outdated"]


def test_a_twin_with_no_table_is_listed_and_named_by_export_once_it_has_failed(fake):
    fail(fake, "gate", "fake-nothink")
    assert [(entry["name"], bool(entry["last_gate"])) for entry in fake.json("list")["models"]] == [
        ("fake", False),
        ("fake-nothink", True),
    ]
    skipped = fake.json("export", "--to", "llama-swap", code=1)["skipped"]
    assert [entry["name"] for entry in skipped] == ["fake", "fake-nothink"]


def test_a_load_that_was_given_less_time_than_its_entry_has_is_no_verdict(fake):
    fake.run("gate", "fake")
    fake_engine.behave(fake, {"--alias": {"waits_for": "never"}})
    fake.env["LOCAL_LLM_HEALTH_TIMEOUT_S"] = "0.5"
    assert fake.error("gate", "fake", code=3)["cause"] == "health_timeout"
    assert answers(fake) == {True}


def test_a_conflict_in_a_cards_regions_is_mended_by_card(fake):
    card = fake.path / "cards/fake.md"
    fake.run("smoke", "fake")
    passed = regions.bodies(card.read_text())["status"]
    fail(fake, "smoke", "fake")
    mended = card.read_text()
    failed = regions.bodies(mended)["status"]
    card.write_text(mended.replace(failed, f"<<<<<<< HEAD\n{passed}\n=======\n{failed}\n>>>>>>> other"))
    fake.run("card")
    assert card.read_text() == mended


@pytest.mark.parametrize("position", [0, 1])
def test_a_run_that_has_lost_its_launch_is_not_taken_for_another_box(fake, position):
    runs = [fake.json("gate", "fake"), fail(fake)]
    Path(runs[position]["run_dir"], "fake/launch.json").unlink()
    assert answers(fake) == {False}


def test_the_log_names_no_path_of_this_machine(fake):
    fake.run("gate", "fake")
    assert str(fake.path) not in log_of(fake).read_text()


@pytest.mark.parametrize(
    ("cause", "stands"),
    [(Cause.NO_LOGPROBS, True), (Cause.DEVICE_LOST, False)],
)
def test_a_card_and_a_trial_agree_on_whose_fault_an_error_is(fake, monkeypatch, cause, stands):
    def run_gate(endpoint, claims, *arguments, **options):
        if "-ub" in claims.configuration or not is_the_entry_sound:
            raise Failure(cause, "It went wrong.")
        return real_gate(endpoint, claims, *arguments, **options)

    fake.run("gate", "fake")
    real_gate = steps.run_gate
    is_the_entry_sound = False
    monkeypatch.setattr(steps, "run_gate", run_gate)
    fake.run("gate", "fake", code=3)
    assert answers(fake) == {stands}

    is_the_entry_sound = True  # so that only the variant fails
    trial = fake.json("trial", "fake", "--vary", "ubatch_size=64", "--lengths", "256", code=3 if stands else 1)
    assert ("error" in trial) == stands == (cause.blame is Blame.OUTSIDE)


@pytest.mark.parametrize("model_id", ["m" * 300, "模" * 100, "run.json", "console.log"])
def test_any_model_id_gets_a_folder_of_its_own(project, scripted, model_id):
    gate = project.json("gate", "--url", scripted(name=model_id).url)
    assert gate["model"] == model_id
    assert project.json("runs")["runs"][0]["models"][0]["passed"]


def test_the_tool_of_a_run_that_is_killed_ends_with_its_children(fake):
    running = fake.start("run", "fake", "--", "sh", "-c", "sleep 600 & touch started; wait")
    assert wait_until((fake.path / "started").exists, 60)
    running.kill()
    assert wait_until(lambda: not fake.processes(), 30), fake.processes()
