import shutil
import subprocess
from pathlib import Path

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from orchestrator.errors import BadInput
from orchestrator.reports import markdown
from orchestrator.reports.cards import regions
from orchestrator.reports.cards.regions import ends_in_open_fence
from tests.support import fake_engine
from tests.support.project import ROOT

NEW = [("2026-12-01", "first"), ("2026-12-02", "second")]


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (
            "Changelog\n\n• 2026-09-20 — b\n• 2026-09-19 — a",
            "Changelog\n\n• 2026-12-02 — second\n• 2026-12-01 — first\n• 2026-09-20 — b\n• 2026-09-19 — a",
        ),
        (
            "## Change log\n* **2026-01-01**: a\n* **2026-02-01**: b\n  more\n\n## Notes\n- x\n",
            "## Change log\n* **2026-01-01**: a\n* **2026-02-01**: b\n  more\n"
            "* **2026-12-01**: first\n* **2026-12-02**: second\n\n## Notes\n- x\n",
        ),
        (
            "```\n# Changelog\n```",
            "```\n# Changelog\n```\n\n## Changelog\n\n- 2026-12-02 — second\n- 2026-12-01 — first\n",
        ),
        ("CHANGELOG\n---\nNone.\n", "CHANGELOG\n---\n\n- 2026-12-02 — second\n- 2026-12-01 — first\n\nNone.\n"),
    ],
)
def test_entries_follow_the_authors_heading_bullets_and_order(before, after):
    assert regions.add_to_changelog(before, NEW, "\n") == after


LINES = st.sampled_from(["# Changelog", "Changelog", "- 2026-01-01 — a", "* 2026-03-01: b", "```", "", "## x", "---"])


@given(st.lists(LINES | st.text()), st.sampled_from(["\n", "\r\n"]))
def test_an_entry_is_one_insertion_whatever_the_card_holds(lines, newline):
    before = newline.join(lines)
    assume(not ends_in_open_fence(before))  # such a card is refused
    after = regions.add_to_changelog(before, [("2026-12-25", "Run 20261225T000000Z-smoke.")], newline)
    assert any(after.startswith(before[:at]) and after.endswith(before[at:]) for at in range(len(before) + 1))
    assert "20261225T000000Z-smoke" in regions.cited_runs(after)


@given(st.lists(st.text() | st.sampled_from(["a|b", "\\", "<!-- /orchestrator:results -->", "x\n# y"]), min_size=1))
def test_any_text_stays_in_its_table_cell(cells):
    row = markdown.table_row(cells)
    assert len(markdown.cells_of(row)) == len(cells)
    assert "\n" not in row
    assert "<" not in row


def test_markers_that_do_not_pair_are_refused():
    with pytest.raises(BadInput, match="do not pair"):
        regions.bodies(regions.marked("status", f"mine\n{regions.marked('results', '')}"))


@pytest.fixture
def ran(project):
    fake_engine.install(project)
    project.run("gate", "fake")
    return project


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_persons_card_gains_one_line_and_keeps_every_byte(ran, encoding):
    card, head, tail = ran.path / "cards/fake.md", "Modèle  \r\n\r\nChangelog\r\n\r\n", "• 2026-09-19 — registered."
    card.write_bytes((head + tail).encode(encoding))
    ran.run("card", "fake", "--check", code=1)
    assert "+• 20" in ran.run("card", "fake", "--diff").stdout
    assert card.read_bytes() == (head + tail).encode(encoding)
    ran.run("card", "fake")
    written = card.read_bytes()
    line = written.decode(encoding).split("\r\n")[4]
    assert written == f"{head}{line}\r\n{tail}".encode(encoding)
    assert "gate passed (22/22 right)" in line
    ran.run("card", "fake-nothink")
    ran.run("card", "--check")
    assert card.read_bytes() == written


def test_each_run_adds_one_entry_a_failure_is_one_too_and_old_rows_outlive_their_runs(ran):
    card = ran.path / "cards/fake.md"
    ran.run("card", "fake")
    card.write_text(card.read_text().replace("## Strengths", "## Strengths\n\nMy own words."))
    shutil.rmtree(ran.state)
    ran.model("fake", reasoning="on")
    ran.run("smoke", "fake", code=1)
    text = card.read_text()
    newest, oldest = text.partition("## Changelog\n\n")[2].splitlines()
    assert "gate FAILED (reasoning)" in newest
    assert "gate passed" in oldest
    assert "My own words." in text
    assert regions.bodies(text)["results"].count("| gate (builtin)") == 2
    assert "gate FAILED" in regions.bodies(text)["status"]
    assert "| Architecture | llama |" in text
    assert str(ran.path) not in text


def test_the_index_lists_only_cards_that_are_kept_in_git(ran):
    ran.run("add", "secret", "--repo", "org/secret:Q4_K_M")
    subprocess.run(["git", "init", "-q", ran.path], check=True)
    (ran.path / ".gitignore").write_text("/cards/secret.md\n")
    ran.run("card", "fake")
    index = (ran.path / "cards/README.md").read_text()
    assert "[fake](fake.md) | fake | " in index
    assert "secret" not in index


def test_the_shipped_cards_are_up_to_date_and_a_run_makes_its_card_stale(project):
    shutil.copytree(ROOT / "cards", project.path / "cards", ignore=shutil.ignore_patterns("smollm2-135m.*"))
    shutil.copy(ROOT / "models.toml", project.path)

    def stale_by_name(*names, code):
        return {
            Path(card["path"]).name: card["stale"]
            for card in project.json("card", *names, "--check", code=code)["cards"]
        }

    assert stale_by_name(code=0) == {"deepseek-v4-flash.md": False, "README.md": False}
    project.run("card", "smollm2-135m")
    shutil.copytree(ROOT / "tests/runs/format-1", project.state / "runs")
    assert stale_by_name(code=1) == {"smollm2-135m.md": True, "deepseek-v4-flash.md": False, "README.md": True}
