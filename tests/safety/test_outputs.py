"""A file that the user names for our output is replaced only if it is ours, and as we left it."""

import os
import stat
from xml.etree import ElementTree

import pytest

from orchestrator.errors import BadInput
from orchestrator.files import Output, write_atomically
from tests.support import fake_engine

pytestmark = pytest.mark.usefixtures("short_fidelity")

GRID = ["--lengths", "256", "--streams", "1", "--repeats", "1", "--output-tokens", "4"]
WRITERS = {
    "gate": ["gate", "fake", "--junit"],
    "smoke": ["smoke", "fake", "--junit"],
    "detached smoke": ["smoke", "fake", "--detach", "--junit"],
    "bench": ["bench", "fake", *GRID, "--out"],
    "placeholders": ["bench", "--dry-run", "--out"],
    "llama-swap": ["export", "--all", "--to", "llama-swap", "-o"],
    "preset": ["export", "--all", "--to", "preset", "-o"],
    "baseline": ["baseline", "fake", "--replace", "--out"],
}


@pytest.fixture
def fake(project):
    fake_engine.install(project, "instant")
    return project


@pytest.mark.parametrize("writer", WRITERS)
def test_a_file_of_the_users_or_a_pipe_is_refused_before_any_load(fake, writer):
    (fake.path / "notes.json").write_text('{"mine": 1}\n')
    os.mkfifo(fake.path / "pipe.json")
    before = fake.registry_path.read_bytes()
    for name in ("models.toml", "notes.json", "pipe.json", "fake-bin", "notes.json/below.json"):
        fake.run(*WRITERS[writer], name, code=2)
    assert fake.registry_path.read_bytes() == before
    assert (fake.path / "notes.json").read_text() == '{"mine": 1}\n'
    assert (fake.path / "pipe.json").is_fifo()
    assert not fake.state.exists()


@pytest.mark.parametrize("writer", ["gate", "bench", "placeholders", "llama-swap", "preset"])
def test_our_own_file_is_replaced_until_the_user_edits_it(fake, writer):
    path = fake.path / "out"
    path.touch()  # as mktemp leaves it
    for _ in range(2):
        fake.run(*WRITERS[writer], path)
    ours = path.read_text()
    for edited in (f"{ours}# mine\n", f"\n{ours}", ours.replace("f", "F", 1)):
        path.write_text(edited)
        assert fake.error(*WRITERS[writer], path, code=2)["cause"] == "exists"
        assert path.read_text() == edited


def test_one_kind_of_output_does_not_replace_another(fake):
    fake.run(*WRITERS["bench"], "measured.jsonl")
    fake.run(*WRITERS["preset"], "models.ini")
    fake.run(*WRITERS["placeholders"], "measured.jsonl", code=2)
    fake.run(*WRITERS["gate"], "models.ini", code=2)


def test_a_file_that_is_edited_during_the_run_stays(tmp_path):
    output = Output(tmp_path / "out", "report", lambda _: False)
    (tmp_path / "out").write_text("mine")
    with pytest.raises(BadInput):
        output.write(b"ours")
    assert (tmp_path / "out").read_text() == "mine"


def test_no_write_replaces_what_is_not_a_plain_file(tmp_path):
    os.mkfifo(tmp_path / "node")
    with pytest.raises(BadInput):
        write_atomically(tmp_path / "node", b"text")
    assert (tmp_path / "node").is_fifo()


@pytest.mark.parametrize("verb", ["gate", "smoke"])
def test_last_nights_passing_report_does_not_outlive_a_typo(fake, verb):
    def errors():
        return [error.get("message") for error in ElementTree.parse(fake.path / "gate.xml").iter("error")]

    fake.run(verb, "fake", "--junit", "gate.xml")
    assert errors() == []
    for typo in ("--requier", "--prompt-tokens"):
        fake.run(verb, "fake", typo, "recall", "--junit", "gate.xml", code=2)
        assert typo in errors()[0]
    fake.registry_path.write_text("[models")
    fake.run(verb, "fake", "--junit", "gate.xml", code=2)
    assert "not valid TOML" in errors()[0]


def test_a_report_that_was_stored_with_no_seal_is_replaced(fake):
    fake.run("gate", "fake", "--junit", "gate.xml")
    path = fake.path / "gate.xml"
    path.write_text(path.read_text().partition("\n<!--")[0])
    fake.run("gate", "fake", "--junit", "gate.xml")


def test_no_entry_takes_the_place_of_the_cards_index(fake):
    before = fake.registry_path.read_bytes()
    assert fake.error("add", "README", "--repo", "o/r", code=2)["cause"] == "bad_name"
    (fake.path / "in.ini").write_text("[ReadMe]\nhf = o/r\n")
    assert fake.json("import", "in.ini", code=1)["imported"] == []
    assert fake.registry_path.read_bytes() == before
    fake.model("README", extends="fake")
    assert fake.error("card", "README", code=2)["cause"] == "bad_name"


def test_an_export_is_no_more_readable_than_its_registry(fake):
    fake.model("fake", system_prompt="private")
    fake.registry_path.chmod(0o600)
    fake.run(*WRITERS["llama-swap"], "swap.yaml")
    assert stat.S_IMODE((fake.path / "swap.yaml").stat().st_mode) == 0o600
