"""No text that a person wrote is lost."""

import os
import stat
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from orchestrator.errors import BadInput, Failure
from orchestrator.files import TextFile
from orchestrator.reports.cards import regions
from orchestrator.reports.cards.card import blank_card, regenerate
from orchestrator.reports.cards.material import CardEntry, Contribution, History, ResultRow
from orchestrator.reports.cards.regions import read_card
from orchestrator.reports.cards.verdict_log import GateVerdict, Standing, Verdict
from tests.support import fake_engine

OPEN, CLOSE = "<!-- orchestrator:results -->", "<!-- /orchestrator:results -->"
QUOTED = [
    f"Put `{OPEN}` before mine and `{CLOSE}` after it.",
    f"`` a ` {OPEN} mine {CLOSE} ``",
    f"```markdown\n{OPEN}\n\nmine\n\n{CLOSE}\n```",
    f"~~~~\n```\n{OPEN}\nmine\n{CLOSE}\n~~~~",
    f"Indented:\n\n    {OPEN}\n    mine\n    {CLOSE}",
    f"- In a list:\n\n  ```\n  {OPEN}\n  mine\n  {CLOSE}\n  ```",
    f"> {OPEN}\n> mine\n> {CLOSE}",
    f"<pre>\n{OPEN}\n\nmine\n{CLOSE}\n</pre>",
]
ODD = [
    "| mine | table |\n| --- | --- |\n| a | b |",
    "- m: my note",
    "  - my note",
    "## Changelog",
    "`",
    "```",
    OPEN,
    CLOSE,
]
WRITING = st.sampled_from(QUOTED) | st.sampled_from(ODD) | st.text(min_size=1)


def history(*numbers):
    entries = []
    standings = []
    for number in numbers:
        step = Contribution(f"summary {number}", ResultRow("gate (x)", f"result {number}"), f"event {number}")
        run_id = f"2026120{number}T000000Z-smoke"
        ended = f"2026-12-0{number}T00:00:01"
        entries.append(CardEntry(name="m", run=run_id, ended=ended, contributions=[step]))
        gate = GateVerdict(False, [f"check{number}"])
        verdict = Verdict(entry="m", run=run_id, time=ended, configuration="a:b", gate=gate, findings={"Pin": "p"})
        standings = [Standing(verdict)]
    return History(entries, standings)


def updated(text, *numbers, log=None):
    """`log` is the set of hashes that a card's log holds. Without one, the log is missing."""
    log = set() if log is None else log
    update = regenerate(TextFile(Path("m.md"), text), history(*numbers), log)
    log.update(update.new_hashes)
    return update.text


@settings(max_examples=150)
@given(
    st.lists(st.tuples(st.integers(0, 60), WRITING, st.booleans()), max_size=4),
    st.sampled_from(["\n", "\r\n"]),
    st.booleans(),
)
def test_whatever_is_written_anywhere_is_still_there_after_any_runs(edits, newline, has_its_log):
    log = set()
    lines, written = updated(blank_card("m"), 1, log=log).split("\n"), []
    if not has_its_log:
        log.clear()
    for at, text, at_the_end_of_a_line in sorted(edits, key=lambda edit: -edit[0]):
        at = min(at, len(lines) - 1)
        if at_the_end_of_a_line:
            lines[at] += f" {text}"
        else:
            lines.insert(at, text)
        written += text.replace("\r", "\n").split("\n")
    text = "\n".join(lines).replace("\n", newline)
    try:
        for runs in ([1], [1, 2], [3]):
            text = updated(text, *runs, log=log)
    except BadInput:  # it is refused whole, and nothing is written
        return
    assert [line for line in written if line.strip() not in text] == []
    assert updated(text, 3, log=log) == text


@pytest.mark.parametrize("quoted", QUOTED)
def test_quoted_markers_are_text_and_the_real_ones_still_work(quoted):
    assert updated(quoted, 1).startswith(quoted)
    text = updated(f"{quoted}\n\n{blank_card('m')}", 1)
    assert text.startswith(quoted)
    assert "gate (x)" in regions.bodies(text)["results"]


def test_a_note_in_a_region_moves_below_it_once_and_a_formatters_padding_is_no_note():
    log = set()
    card = updated(blank_card("m"), 1, log=log)
    noted = updated(card.replace("- m: gate", "My doubts.\n\n- m: gate"), 1, 2, log=log)
    assert "of the section above:*\n\nMy doubts.\n" in noted.partition("<!-- /orchestrator:status -->")[2]
    assert "check1" not in noted
    padded = card.replace(" | ", "   |  ").replace("---", "------")
    assert updated(padded, 1, 2, log=log) == updated(card, 1, 2, log=log)


@pytest.fixture
def card(project):
    fake_engine.install(project)
    project.run("card", "fake")
    path = project.path / "cards/fake.md"
    planned = path.read_text()
    project.run("gate", "fake")
    path.write_text(planned)
    return path


def test_a_broken_card_is_named_and_blocks_no_other(project, card):
    card.with_name("other.md").write_text(OPEN)
    assert "other.md: The markers of the results region do not pair" in project.run("card", "fake").stderr
    assert "gate passed" in card.read_text()
    card.write_text(f"```\n{card.read_text()}")
    assert "fake.md: A code fence is never closed" in project.error("card", "fake", code=2)["message"]


def test_a_read_only_card_is_left_and_a_card_keeps_its_owner(project, card):
    before = card.read_text()
    card.chmod(0o444)
    assert project.error("card", "fake", code=2)["cause"] == "read_only"
    assert card.read_text() == before
    card.chmod(0o640)
    owner = (4242, 4343) if os.getuid() == 0 else (os.getuid(), os.getgid())
    os.chown(card, *owner)
    project.run("card", "fake")
    assert (card.stat().st_uid, card.stat().st_gid) == owner
    assert stat.S_IMODE(card.stat().st_mode) == 0o640


def test_an_edit_between_our_reading_and_our_writing_is_not_overwritten(tmp_path):
    path = tmp_path / "m.md"
    path.write_text("mine")
    update = regenerate(read_card(path), history(1), set())
    path.write_text("mine, saved again")
    with pytest.raises(Failure, match="was edited"):
        update.save()
    assert path.read_text() == "mine, saved again"
