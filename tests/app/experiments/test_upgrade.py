"""Trials of several entries, and upgrades. A scripted engine gives the speeds that no real one would give on demand."""

import signal

import pytest

from orchestrator.host.processes import wait_until
from orchestrator.registry import edit
from orchestrator.serving.server import running_servers
from tests.support import fake_engine
from tests.support.project import CURRENT_BIN_DIR, load_registry
from tests.support.puppet import use_puppet

pytestmark = pytest.mark.usefixtures("short_fidelity")

SHORT = ["--lengths", "256", "--output-tokens", "8", "--repeats", "2"]
UPGRADE = ["trial", "--all", "--vary", "engine=next", *SHORT]


def by_name(found, key):
    return {model["name"]: model[key] for model in found["models"]}


def engines(project):
    return {name: entry.engine for name, entry in load_registry(project.registry_path).entries.items()}


def loads(project):
    return len(list(project.state.rglob("process.json")))


@pytest.fixture
def week(project):
    """A registry whose defaults hold all that a scripted entry needs, with a second engine."""
    fake_engine.install(project, "instant")
    project.tables["defaults"] = project.tables["models"].pop("fake")
    fake_engine.write_server(project.path / "next-bin/llama-server")
    project.engine("next", bin_dir=project.path / "next-bin", commit="abc1234")
    project.model("a", ubatch_size=64)
    return project


def test_an_upgrade_holds_what_slowed_or_was_not_tried_and_a_later_one_lets_it_go(week):
    week.model("a-nothink", extends="a", reasoning="off")
    week.model("slow", ubatch_size=128)
    week.model("heir", extends="slow", ubatch_size=256)
    week.model("absent", repo="o/m", file="m.gguf")
    week.model("pinned", engine="fake")
    before = week.registry_path.read_text()
    fake_engine.behave(week, {"-ub 128": {"decode": [5, 1, 5, 1]}})  # every second load is on the new engine
    forecast = week.json(*UPGRADE, "--apply", "--dry-run")
    assert (forecast["loads"], list(forecast["not_tried"]), loads(week)) == (13, ["absent", "pinned"], 0)

    found = week.json(*UPGRADE, "--goal", "decode", "--apply", code=1)
    moved = dict.fromkeys(["a", "a-nothink", "heir"], "moved")
    assert by_name(found, "action") == moved | {"slow": "held", "absent": "held", "pinned": None}
    assert found["loads"] == loads(week) == 13
    assert engines(week) == dict.fromkeys(moved, "next") | dict.fromkeys(["slow", "absent", "pinned"], "fake")
    assert "worse: decode speed went from" in week.registry_path.read_text()
    assert "Held back from next" in (week.path / "cards/slow.md").read_text()
    assert "engine=next" in (week.path / "cards/a.md").read_text()

    fake_engine.behave(week, {})
    assert by_name(week.json(*UPGRADE, "--apply"), "action")["slow"] == "moved"
    lines = week.registry_path.read_text().splitlines(keepends=True)
    (held,) = [line for line in lines if "#" in line]
    assert held.endswith("its weights are not on this machine\n")
    lines.remove(held)
    assert "".join(lines) == before.replace('[defaults]\nengine = "fake"', '[defaults]\nengine = "next"')


@pytest.mark.parametrize(("speeds", "action"), [([5, 8, 8, 5], "moved"), ([5, 3, 8, 5], None)])
def test_noise_alone_holds_no_entry_back(week, speeds, action):
    fake_engine.behave(week, {"-ub 64": {"decode": speeds}})  # every second load is on the new engine
    found = week.json(*UPGRADE, "--goal", "decode", "--apply", code=int(action is None))
    assert (by_name(found, "verdict"), by_name(found, "action")) == ({"a": "inconclusive"}, {"a": action})
    assert engines(week) == {"a": "next" if action else "fake"}


def test_a_failed_control_stops_no_other_entry_and_a_resume_repeats_no_load(week):
    week.tables["models"] = {"bad": {"ubatch_size": 13}} | week.tables["models"]
    week.model("a")
    found = week.json("trial", "bad", "a", "--vary", "threads=1", *SHORT, code=2)
    assert by_name(found, "verdict") == {"bad": "error", "a": "level"}
    assert by_name(week.json("trial", "--resume", "--apply", code=2), "action") == {"bad": None, "a": "applied"}
    assert loads(week) == 5
    assert (week.entry("a").threads, week.entry("bad").threads) == (1, None)


def test_a_winner_is_not_written_where_an_entry_that_failed_would_inherit_it(week):
    week.model("heir", extends="a", ubatch_size=13)
    found = week.json("trial", "a", "heir", "--vary", "threads=1", "--goal", "memory", "--apply", *SHORT, code=2)
    assert by_name(found, "reason")["a"].startswith("that would also change heir")
    assert week.entry("heir").threads is None


def test_the_stopped_server_comes_back_as_it_was_after_ctrl_c_and_on_the_new_pin_after_the_upgrade(week):
    def served_from():
        (server,) = running_servers()
        return server.launch.argv[0]

    week.run("serve", "a-nothink")
    assert week.error(*UPGRADE, "--apply", code=3)["cause"] == "port_taken"
    child = week.start(*UPGRADE, "--goal", "memory", "--apply", "--replace")
    assert wait_until(lambda: loads(week) > 1, 60)
    child.send_signal(signal.SIGINT)
    child.communicate(timeout=60)
    assert (child.returncode, engines(week)) == (130, {"a": "fake"})
    assert "fake-bin" in served_from()

    week.run("trial", "--all", "--resume", "--replace")
    assert "next-bin" in served_from()


def test_a_twin_with_no_table_is_gated_if_it_is_in_use_and_holds_its_entry_back(week):
    week.model("b")
    week.run("gate", "a-nothink")
    fake_engine.behave(week, {"a-nothink": {"crashes": True}})
    found = week.json(*UPGRADE, "--goal", "memory", "--apply", code=1)
    assert by_name(found, "action") == {"a": "held", "a-nothink": "held", "b": "moved"}


def test_an_upgrade_that_proves_nothing_writes_nothing_and_a_misspelt_engine_is_named(week):
    before = week.registry_path.read_bytes()
    assert week.error("trial", "--all", "--vary", "engine=nxt", code=2)["cause"] == "unknown_engine"
    assert week.error("trial", "a", "--all", "--vary", "engine=next", code=2)["cause"] == "usage"
    fake_engine.behave(week, {"-ub 64": {"crashes": True}})
    assert by_name(week.json(*UPGRADE, "--apply", code=(1, 3)), "verdict") == {"a": "error"}
    assert week.registry_path.read_bytes() == before


def test_a_detached_upgrade_moves_the_default(week):
    week.run(*UPGRADE, "--goal", "memory", "--apply", "--detach")
    assert wait_until(lambda: (week.path / "cards/a.md").exists(), 60)
    assert engines(week) == {"a": "next"}


def test_an_embedding_entry_gets_one_load_in_an_upgrade_and_none_in_another_trial(week):
    week.model("vectors", kind="embedding")
    assert "vectors" in week.json("trial", "--all", "--vary", "threads=1", "--dry-run")["not_tried"]
    assert [len(planned) for planned in by_name(week.json(*UPGRADE, "--dry-run"), "loads").values()] == [4, 1]


def test_a_reason_stays_one_comment_and_goes_without_a_trace(project):
    text = (
        '[defaults]\r\nengine = "old"  # ours\r\nfile = "m.gguf"\r\n[engines.old]\r\n[engines.new]\r\n\r\n'
        "[models.q3.5]\r\nport = 1 # one\r\n\r\n# about its gate\r\n[models.q3.5.gate]\r\nmax_tokens = 9\r\n"
    )
    project.registry_path.write_bytes(text.encode())
    line = edit.EngineLine("old", 'it said "\nport = 2\r\x1b[0m\x7f\u2028\u4e2d' + "x" * 999)
    held = edit.move_default_engine(load_registry(project.registry_path), "new", {"q3.5": line}, lambda _: None)
    assert (held.entry("q3.5").engine, held.entry("q3.5").port) == ("old", 1)
    (added,) = [line for line in project.registry_path.read_text().splitlines() if "it said" in line]
    assert added.isprintable()
    assert len(added) < 250
    edit.move_default_engine(held, "new", {}, lambda _: None)
    assert project.registry_path.read_bytes() == text.replace('"old"', '"new"').encode()


@pytest.mark.current
def test_one_command_upgrades_three_entries_and_holds_back_the_one_that_the_new_build_refuses(real, monkeypatch):
    """The goal is memory, which a load's log gives, so that no verdict here depends on the clock."""
    monkeypatch.setenv("COLUMNS", "80")
    use_puppet(real)
    real.tables["defaults"] = real.tables["models"]["tiny"] | {"engine": "cpu"}
    real.tables["models"] = {"a": {}, "a-nothink": {"extends": "a", "reasoning": "off"}, "b": {"ubatch_size": 256}}
    real.model("locked", extra_args=["--no-mmap"])
    real.engine("next", bin_dir=CURRENT_BIN_DIR)
    real.run("smoke", "a")

    shown = real.run(*UPGRADE, "--goal", "memory", "--apply", code=1).stdout
    assert "The default engine is next: 3 moved, 1 held back." in shown
    assert engines(real) == {"a": "next", "a-nothink": "next", "b": "next", "locked": "cpu"}
    (held,) = [line for line in real.registry_path.read_text().splitlines() if "held back" in line]
    assert "--no-mmap" in held
    loads_before = loads(real)
    real.run("smoke", "--stale")
    assert loads(real) == loads_before
