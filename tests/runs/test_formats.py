import json
import re
import shutil
from pathlib import Path

import pytest

from orchestrator.app.run.record import Outcome, read_entries, read_run
from orchestrator.measure.bench import StoredBatch
from orchestrator.measure.handover import Handover
from orchestrator.measure.suites.suite import Row
from orchestrator.reports.cards import regions
from orchestrator.runs import records
from orchestrator.runs.folders import StateFolder
from tests.support.project import ROOT

# Written by the first release. Never regenerate it: every later release must open it as it is.
SAMPLE = Path(__file__).parent / "format-1"


@pytest.fixture
def stored(project):
    shutil.copytree(SAMPLE, project.state / "runs")
    shutil.copy(ROOT / "models.toml", project.path)
    return StateFolder(project.state).runs()


def test_a_format_1_run_opens_whole(project, stored):
    (run,) = stored
    (folder,) = run.entries()
    (entry,) = read_entries(run, ["smollm2-135m-nothink"])
    bench = entry.steps["bench"]
    assert entry.gate.passed
    assert entry.gate.items == 22
    assert entry.steps["eval"].items == 21
    assert entry.launch.observed.kv_mib == 47.81
    assert read_run(run).plan.grid == bench.grid
    assert [len(records.read_rows(path, Row)) for path in (folder.gate_rows, folder.eval_rows)] == [22, 21]
    assert len(records.read_rows(folder.bench_requests, StoredBatch)) == 2
    assert records.read_record(folder.endpoint, Handover).fingerprint == bench.rows[0].fingerprint
    assert project.json("compare", run.path, run.path)["comparable"]
    assert project.json("status")["runs"][0]["passed"]
    project.run("card", "smollm2-135m")
    assert "extract-full (builtin)" in (project.path / "cards/smollm2-135m.md").read_text()


def test_a_newer_format_is_refused_clearly(project, stored):
    stored[0].record.write_text(json.dumps({"format": records.current_format() + 1}))
    error = project.error("card", "smollm2-135m", code=2)
    assert error["cause"] == "newer_format"
    assert "Upgrade" in error["hint"]


def test_a_line_torn_by_a_power_cut_was_never_recorded(tmp_path):
    path = tmp_path / "rows.jsonl"
    records.append_row(path, Outcome(name="whole", exit_code=0))
    path.write_bytes(path.read_bytes() + b'{"format":1,"name":"to')
    assert [row.name for row in records.read_rows(path, Outcome)] == ["whole"]


@pytest.mark.parametrize("has_its_run", [True, False])
def test_a_format_1_card_keeps_every_word_with_its_run_and_without_it(project, stored, has_its_run):
    card, released = project.path / "cards/smollm2-135m.md", (SAMPLE / "card.md").read_text()
    card.parent.mkdir()
    card.write_text(released)
    if not has_its_run:
        shutil.rmtree(project.state)
    project.run("card")
    text = card.read_text()
    assert regions.outside(text) == regions.outside(released)
    rows = re.findall(r"^\| (?:2026|cpu|Checkpoint).*", released, re.MULTILINE)
    assert len(rows) == 5
    assert [row for row in rows if text.count(row) != 1] == []
    assert "Kept from an earlier version" not in text
    assert "smollm2-135m-nothink: gate passed, 2026-12-25" in text
    assert bool(re.search("Checks waived: .*accuracy", text)) == has_its_run
    project.run("card", "--check")


def test_what_a_person_added_to_a_format_1_table_is_kept(project, stored):
    card = project.path / "cards/smollm2-135m.md"
    card.parent.mkdir()
    edited = (SAMPLE / "card.md").read_text().replace("| 61.3 |", "| 61.3 (fan was off) |")
    card.write_text(edited.replace("| Layers | 30 |", "| Layers | 30 |\n| Licence | Apache 2.0 |"))
    project.run("card")
    assert "61.3 (fan was off)" in card.read_text()
    assert "| Licence | Apache 2.0 |" in regions.bodies(card.read_text())["identity"]


def test_a_format_1_server_record_is_read_by_status_log_and_stop(project, stored):
    record = project.state / "servers/smollm2-135m-nothink.json"
    record.parent.mkdir()
    record.write_text((SAMPLE / "server.json").read_text().replace("/srv/llm/state", str(project.state)))
    (folder,) = stored[0].entries()
    folder.server_log.write_text("main: server is listening on http://127.0.0.1:8099\n")
    folder.process.unlink()  # as after a power cut
    (ended,) = project.json("status")["ended"]
    assert ended.keys() == {"name", "cause", "message", "hint", "said", "log"}
    assert ended["name"] == "smollm2-135m-nothink"
    assert project.json("log", "smollm2-135m-nothink")["cause"] == "supervisor_died"
    project.run("stop")
    assert project.json("status")["ended"] == []


def test_migrations_run_in_order_from_a_records_own_format(tmp_path, monkeypatch):
    def appending(letter):
        return lambda kind, fields: fields.update(name=fields["name"] + letter * (kind is Outcome))

    paths = []
    for letter in "abc":
        paths.append(tmp_path / f"before-{letter}.json")
        records.write_record(paths[-1], Outcome(name="", exit_code=0))
        monkeypatch.setattr(records, "MIGRATIONS", [*records.MIGRATIONS, appending(letter)])
    stored = [path.read_bytes() for path in paths]
    assert [records.read_record(path, Outcome).name for path in paths] == ["abc", "bc", "c"]
    assert [path.read_bytes() for path in paths] == stored
