"""Recording, finding and reading baselines, on a scripted engine."""

import json

import pytest

from orchestrator.errors import BadInput
from orchestrator.measure.fidelity import read_baseline
from tests.support import fake_engine
from tests.support.project import BASELINE, detail, statuses

pytestmark = pytest.mark.usefixtures("short_fidelity")

GRID = ["--lengths", "512", "--streams", "1", "--repeats", "1", "--output-tokens", "8"]


@pytest.fixture
def fake(project):
    fake_engine.install(project, "instant", n_parallel=1, reasoning="on")
    project.model("fake-nothink", extends="fake", reasoning="off")
    return project


def test_a_baseline_serves_both_twins_and_is_kept_until_replace(fake):
    recorded = fake.json("baseline", "fake-nothink", "--depth", "4K")
    file = fake.path / "baselines/fake-nothink.json"
    assert (recorded["file"], recorded["floor"]) == (str(file), 0.0025)
    assert 4000 < recorded["deepest"] < 4096
    gate = fake.json("gate", "fake", "--set", "ubatch_size=64")
    assert gate["fidelity"]["positions"] == recorded["positions"]
    assert "with -ub 64" in detail(gate, "fidelity")

    kept = file.read_bytes()
    fake.model("fake", env={"FAULT": "instant", "NOISE": "0.3"})
    assert fake.error("baseline", "fake-nothink", code=2)["cause"] == "baseline_exists"
    assert (
        "So no baseline"
        in fake.run("baseline", "fake-nothink", "--replace", "--set", "gate.min_decode_tps=1e12", code=1).stdout
    )
    assert file.read_bytes() == kept
    fake.run("smoke", "fake", code=1)
    assert "  - Failed: fidelity (KL 0.0" in (fake.path / "cards/fake.md").read_text()
    assert "So no baseline" in fake.run("baseline", "fake", code=1).stdout  # it would displace its twin's
    assert "only gross faults" in fake.run("baseline", "fake-nothink", "--replace").stderr
    assert statuses(fake.json("gate", "fake"))["fidelity"] == "pass"


def test_a_server_at_a_url_needs_out_and_its_file_judges_an_entry(fake):
    url = ["--url", fake.json("serve", "fake-nothink")["base_url"], "--prompt-tokens", "900"]
    assert "--out" in fake.error("baseline", *url, code=2)["hint"]
    fake.run("baseline", *url, "--out", "shared/trusted.json")
    assert fake.json("gate", *url, "--baseline", "shared/trusted.json")["fidelity"]["mean_kl"] == 0
    fake.model("fake", gate=fake.tables["models"]["fake"]["gate"] | {"baseline": "shared/trusted.json"})
    assert fake.json("gate", "fake-nothink")["fidelity"]["differences"] is None


def test_a_gate_from_before_the_baseline_is_not_reused_and_parity_says_what_it_rests_on(fake):
    fake.run("serve", "fake-nothink")
    fake.run("bench", "fake-nothink", *GRID, "--out", "before.jsonl")
    fake.run("baseline", "fake-nothink")
    fake.run("bench", "fake-nothink", *GRID, "--out", "after.jsonl")
    assert fake.json("compare", "after.jsonl", "after.jsonl")["parity"] == "fidelity"
    assert "Parity rests on the gates' 22 items alone" in fake.run("compare", "before.jsonl", "after.jsonl").stdout
    fake.run("stop")
    fake.run("bench", "fake-nothink", *GRID, "--out", "doubtful.jsonl", "--set", "env.NOISE=0.165")
    doubtful = fake.json("compare", "after.jsonl", "doubtful.jsonl")
    assert doubtful["parity"] == "items"
    assert "B's fidelity check warned, at KL 0.0" in doubtful["warnings"][0]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["gate", "fake", "--baseline", "other"], "no_baseline"),
        (["gate", "fake", "--baseline", "gone.json"], "unreadable_file"),
        (["gate", "fake", "--baseline", "./models.toml"], "bad_baseline"),
        (["gate", "fake", "--baseline", ""], "usage"),
        (["gate", "fake", "--set", "gate.max_kl=0.1"], "no_baseline"),
        (["baseline", "fake", "--out", "notes.json", "--replace"], "exists"),
        (["baseline", "other"], "unknown_model"),
        (["baseline", "fake", "--out", "."], "usage"),
        (["baseline", "fake", "--out", "models.toml", "--replace"], "usage"),
        (["baseline", "fake", "--out", "models.toml/b.json"], "usage"),
        (["baseline", "fake", "--depth", "deep"], "usage"),
    ],
)
def test_a_mistake_costs_no_load(fake, arguments, cause):
    (fake.path / "notes.json").write_text('{"precious": 1}')
    assert fake.error(*arguments, code=2)["cause"] == cause
    assert not list(fake.state.rglob("server.log"))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_that_an_editor_has_saved_reads_the_same(tmp_path, encoding):
    saved = json.dumps(json.loads(BASELINE.read_bytes()), indent=4, sort_keys=True).replace("\n", "\r\n")
    (tmp_path / "b.json").write_bytes(saved.encode(encoding))
    assert read_baseline(tmp_path / "b.json").id == read_baseline(BASELINE).id


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda file: file["predictions"].popitem(), "bad_baseline"),
        (lambda file: file["script"].update(tokens=[1]), "bad_baseline"),
        (lambda file: file["script"].update(passages=[]), "bad_baseline"),
        (lambda file: next(iter(file["predictions"].values())).update(top={}), "bad_baseline"),
        (lambda file: file["noise"].update(edited=5), "bad_baseline"),
        (lambda file: file.update(format=99), "newer_format"),
    ],
)
def test_a_damaged_file_is_refused(tmp_path, damage, cause):
    content = json.loads(BASELINE.read_bytes())
    damage(content)
    (tmp_path / "b.json").write_text(json.dumps(content))
    with pytest.raises(BadInput) as raised:
        read_baseline(tmp_path / "b.json")
    assert raised.value.cause == cause
