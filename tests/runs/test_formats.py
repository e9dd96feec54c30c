import json
import shutil
from pathlib import Path

import pytest

from orchestrator.cards.history import read_entry
from orchestrator.runs import records
from orchestrator.runs.folders import StateFolder
from orchestrator.runs.run import Outcome
from orchestrator.smoke import runs
from tests.support.project import ROOT

# Written by the first release. Never regenerate it: every later release must open it as it is.
SAMPLE = Path(__file__).parent / "format-1"


@pytest.fixture
def stored(project):
    shutil.copytree(SAMPLE, project.state / "runs")
    shutil.copy(ROOT / "models.toml", project.path)
    return StateFolder(project.state).runs()


def test_a_format_1_run_opens_whole(project, stored):
    from orchestrator.bench.handover import Handover
    from orchestrator.bench.run import Measured
    from orchestrator.extraction.asking import Row

    (run,) = stored
    (folder,) = run.entries()
    entry = read_entry(folder)
    assert (entry.gate.passed, entry.gate.items, entry.eval.items, entry.launch.observed.kv_mib) == (
        True,
        22,
        21,
        47.81,
    )
    assert runs.plan_of(runs.read_run(run)).grid == entry.bench.grid
    assert [len(records.read_rows(path, Row)) for path in (folder.gate_rows, folder.eval_rows)] == [22, 21]
    assert len(records.read_rows(folder.bench_requests, Measured)) == 2
    assert records.read_record(folder.endpoint, Handover).fingerprint == entry.bench.rows[0].fingerprint
    assert project.json("compare", run.path, run.path)["comparable"]
    assert project.json("status")["runs"][0]["passed"]
    project.run("card", "smollm2-135m")
    assert "extract-full (builtin)" in (project.path / "cards/smollm2-135m.md").read_text()


def test_a_newer_format_is_refused_clearly(project, stored):
    stored[0].record.write_text(json.dumps({"format": records.FORMAT + 1}))
    error = project.error("card", "smollm2-135m", code=2)
    assert (error["cause"], "Upgrade" in error["hint"]) == ("newer_format", True)


def test_a_line_torn_by_a_power_cut_was_never_recorded(tmp_path):
    path = tmp_path / "rows.jsonl"
    records.append_row(path, Outcome(name="whole", exit_code=0))
    path.write_bytes(path.read_bytes() + b'{"format":1,"name":"to')
    assert [row.name for row in records.read_rows(path, Outcome)] == ["whole"]


def test_a_format_1_card_is_up_to_date_with_its_run_and_whole_without_it(project, stored):
    card = project.path / "cards/smollm2-135m.md"
    card.parent.mkdir()
    shutil.copy(SAMPLE / "card.md", card)
    project.run("card")
    assert card.read_bytes() == (SAMPLE / "card.md").read_bytes()
    shutil.rmtree(project.state)
    project.run("card")
    assert card.read_bytes() == (SAMPLE / "card.md").read_bytes()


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
