"""A card can be published as it is: planned at first, with one speed to quote, and no longer for a year of repeats."""

import json
import re
import shutil
import subprocess
from datetime import date, timedelta
from pathlib import Path

import pytest

from orchestrator.app import card_history
from orchestrator.host.hardware import processor_name
from orchestrator.reports import markdown
from orchestrator.reports.cards import changelog, regions
from orchestrator.reports.cards.material import CardEntry, Contribution, Serving
from orchestrator.serving.setup import Setup
from tests.support import fake_engine
from tests.support.models import dense_model

SMALL_GRID = ("--lengths", "256,512", "--streams", "1", "--repeats", "1", "--output-tokens", "4")


@pytest.fixture
def fake(project):
    fake_engine.install(project, "instant")
    return project


def card_of(project, name="fake"):
    return project.path / f"cards/{name}.md"


def log_of(project):
    return card_of(project).with_suffix(".verdicts.jsonl")


def changelog_of(project):
    return card_of(project).read_text().partition("## Changelog\n\n")[2].splitlines()


def test_a_planned_card_is_sized_once_fit_has_fetched_the_header_and_never_asks_the_hub(project, hub):
    (weights,) = dense_model(project.path / "remote")
    hub.publish("org/m", {weights.name: weights})
    fake_engine.install(project, file=None, repo="org/m", ctx_size=2048)
    project.run("card", "fake")
    text = card_of(project).read_text()
    assert text.count("not sized yet") == text.count("`orchestrator fit fake`") == 1
    assert "| Checkpoint | org/m |" in text
    assert "-c 2048" in text
    assert re.findall(r"^## (.*)", text, re.MULTILINE) == [
        *("Identity", "Serving configuration", "Strengths", "Weaknesses"),
        *("When to use / when not to", "Open questions", "Changelog"),
    ]
    assert hub.sent_bytes == 0

    project.run("fit", "fake")
    hub.sent_bytes = 0
    project.run("card", "--check", code=1)
    project.run("card")
    text = card_of(project).read_text()
    assert "the prediction is that it fits on" in text
    assert "| Memory (predicted) |" in text
    assert "| Architecture | llama |" in text
    assert "not sized" not in text
    assert "Kept from" not in text
    assert hub.sent_bytes == 0
    project.run("card", "--check")


def test_a_plan_follows_its_entry_and_gives_way_to_the_first_run(fake):
    fake.run("card", "fake")
    fake.model("fake", ubatch_size=128)
    fake.run("card")
    assert "-ub 128" in card_of(fake).read_text()
    fake.run("smoke", "fake")
    assert not re.search("planned|predict|Kept from", card_of(fake).read_text(), re.IGNORECASE)


def test_one_speed_is_quoted_with_its_drift_its_depths_and_a_report_that_travels_with_the_card(project):
    fake_engine.install(project)
    bench = project.json("smoke", "fake", "--full", "--bench", *SMALL_GRID)["models"][0]["bench"]
    text = card_of(project).read_text()
    speed = f"{bench['rows'][0]['output_toks_per_s']:,.1f} tokens a second"
    assert f"and it writes {speed}." in regions.bodies(text)["status"]
    assert f"**Speed: {speed}" in text
    assert f"at the end, it was {abs(bench['drift']):.0%}" in text
    assert all(f"\n| {row['prompt_tokens']:,} | " in text for row in bench["rows"])
    assert f" on {processor_name() or 'a CPU'} with " in text
    assert len(markdown.cells_of(re.search(r"\| Entry \| Task .*", text)[0])) <= 10
    assert all(comment.count("orchestrator:") == 1 for comment in re.findall("<!--.*?-->", text))

    report = card_of(project).parent / re.search(r"\[The full report\]\((.*?)\)", text)[1]
    assert str(project.path) not in text + report.read_text()
    shutil.rmtree(project.state)
    project.run("card", "--check")
    report.write_text("My own report.")
    project.run("smoke", "fake", "--bench", *SMALL_GRID)
    assert report.read_text() == "My own report."
    assert "The full report" not in card_of(project).read_text()


def test_a_miss_is_named(fake):
    cases = [{"id": name, "prompt": "What is 81 / 9?", "expect": {"contains": name}} for name in ("9", "never-said")]
    (fake.path / "cases.jsonl").write_text("\n".join(map(json.dumps, cases)))
    fake.model("fake", gate=fake.tables["models"]["fake"]["gate"] | {"suites": ["cases.jsonl"]})
    fake.run("smoke", "fake", code=1)
    assert re.search(r"Misses: \S*never-said\.", card_of(fake).read_text())


def test_a_year_of_nightly_passes_adds_a_count_and_a_date_and_reads_no_run_twice(fake, monkeypatch):
    run = Path(fake.json("smoke", "fake")["run_dir"])
    after_one = card_of(fake).read_text()
    first = date.fromisoformat(run.name[:8])
    stored = {path.relative_to(run): path.read_text() for path in run.rglob("*.json")}
    for nights in range(1, 365):
        night = first + timedelta(nights)
        run_id = f"{night:%Y%m%d}{run.name[8:]}"
        for name, text in stored.items():
            copy = run.with_name(run_id) / name
            copy.parent.mkdir(parents=True, exist_ok=True)
            text = text.replace(run.name, run_id).replace(str(first), str(night))
            copy.write_text(re.sub(r'"sequence": \d+', '"sequence": 0', text))
    shutil.copy(run / "fake/gate-rows.jsonl", run.with_name(run_id) / "fake")  # the newest run gives the speed at depth
    fake.run("card")
    after_a_year = card_of(fake).read_text()
    assert len(after_a_year.splitlines()) == len(after_one.splitlines())
    assert len(after_a_year) < len(after_one) + 50
    assert "last of 365 |" in after_a_year
    assert changelog_of(fake)[0].endswith(f"Run {run.name}. Repeats: 364, latest {night}.")

    monkeypatch.setattr(card_history, "read_run", None)
    fake.run("card", "--check")
    shutil.rmtree(fake.state)
    fake.run("card", "--check")


def test_a_repeat_after_a_prune_is_counted_but_a_recovery_is_news(fake):
    fake.run("smoke", "fake")
    (first,) = fake.state.glob("runs/*")
    (first / "run.json").unlink()  # its folder stays, so that the next run gets another id
    fake.run("smoke", "fake")
    assert ["Repeats: 1," in line for line in changelog_of(fake)] == [True]
    fake_engine.behave(fake, {"--alias": {"forgets": True}})
    fake.run("smoke", "fake", code=1)
    fake_engine.behave(fake, {})
    fake.run("smoke", "fake")
    assert [re.search(r"gate \w+", line)[0] for line in changelog_of(fake)] == [
        *("gate passed", "gate FAILED", "gate passed")
    ]
    assert card_of(fake).read_text().count("| gate (builtin) |") == 2


@pytest.mark.parametrize("flags", [1, 30])
def test_a_line_has_at_most_30_words_and_says_what_changed(flags):
    steps = [Contribution(event=f"task{number} recorded", figures=["1/2", "16 t/s", "51 min"]) for number in range(6)]
    entries = []
    for day, value in ((1, "old"), (2, "new"), (3, "new")):
        setup = Setup(flags={f"--f{number}": f"--f{number} {value}" for number in range(flags)})
        for name, own_steps in (("m", steps), ("m-nothink", steps[1:])):
            about = {"run": f"2026120{day}T000000Z-smoke", "ended": f"2026-12-0{day}", "contributions": own_steps}
            entries.append(CardEntry(name=name, serving=Serving(machine="x", engine="e", setup=setup), **about))
    newest, oldest = changelog.brought_up_to_date("", entries, "\n").splitlines()[2:]
    assert max(len(newest.split()), len(oldest.split())) <= 30
    assert "— flags changed;" in newest
    assert newest.endswith("Repeats: 1, latest 2026-12-03.")


def test_a_card_without_its_log_and_its_runs_keeps_its_text_and_its_waiver(fake):
    fake_engine.install(fake)  # whose gate waives a check
    fake.run("smoke", "fake")
    card = card_of(fake)
    card.write_text(card.read_text().replace("| Setting |", "My note.\n\n| Setting |"))
    before = card.read_text()
    shutil.rmtree(fake.state)
    log_of(fake).unlink()
    assert fake.json("list")["models"][0]["last_gate"]["verdict"] == "gate passed with chat_template waived"
    fake.run("card")
    assert card.read_text() == before
    fake.run("smoke", "fake")
    assert "My note." in card.read_text()
    fake.run("card", "--check")


def test_after_a_merge_of_two_boxes_only_the_owners_lines_are_moved(fake):
    def git(*arguments):
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
        return subprocess.run(["git", "-C", fake.path / "cards", *identity, *arguments], capture_output=True)

    def run_and_commit(note):
        fake.run("smoke", "fake")
        card = card_of(fake)
        card.write_text(card.read_text().replace("- fake: gate", f"{note}- fake: gate"))
        git("init", "-b", "first")
        git("add", ".")
        git("commit", "-m", "gate")
        for record in fake.state.glob("runs/*/*/verdict.json"):  # as another box has none of these runs
            (record.parent.parent / "run.json").unlink(missing_ok=True)

    run_and_commit("")
    git("branch", "second")
    run_and_commit("The first box's note.\n")
    git("switch", "second")
    run_and_commit("The second box's note.\n")
    assert git("merge", "first", "--no-edit").returncode == 1
    fake.run("card")
    text = card_of(fake).read_text()
    moved = text.partition("<!-- /orchestrator:status -->")[2].partition("<!-- orchestrator:identity")[0]
    assert re.findall(r"The (\w+) box's note", moved) == ["second", "first"]
    assert text.count("Kept from") == 1
    assert "gate" not in moved
    assert "last of 3 |" in text
    assert "<<<<" not in text
    fake.run("card", "--check")


@pytest.mark.parametrize(
    ("cpuinfo", "name"),
    [
        ("model\t: 85\nmodel name\t: Intel(R) Xeon(R) Gold 6230 CPU @ 2.10GHz\n", "Intel Xeon Gold 6230"),
        ("processor\t: 0\nCPU part\t: 0xd85\n", None),
    ],
)
def test_a_processor_is_named_if_the_system_names_it(tmp_path, monkeypatch, cpuinfo, name):
    monkeypatch.setattr("sys.platform", "linux")
    (tmp_path / "proc").mkdir()
    (tmp_path / "proc/cpuinfo").write_text(cpuinfo)
    assert processor_name(tmp_path) == name
