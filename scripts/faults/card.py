"""`card` after a pass and then a failure, on a card that a person has written all over."""

import random
import shutil
import time
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

from scripts.faults.common import SIGNALS, STARTED_S, damage_some, ending, limit_files, timed
from tests.support import fake_engine

FAULTS = [*SIGNALS, "a full disk", "damaged records", "deleted runs"]
_QUOTED = "`<!-- orchestrator:status -->` {} `<!-- /orchestrator:status -->`"


def set_up(project: Any, undo: ExitStack) -> float:
    """The runs are of a scripted server, since only their records matter here."""
    fake_engine.install(project)
    project.run("smoke", "fake")
    project.model("fake", gate=project.tables["models"]["fake"]["gate"] | {"require": ["thinking_switch"]})
    project.run("smoke", "fake", code=1)
    stale = (project.path / "cards/fake.md").read_text()
    project.run("gate", "fake", code=1)
    (project.path / "cards/fake.md").write_text(stale)
    for name in ("state", "cards"):
        shutil.copytree(project.path / name, project.path / f"saved-{name}")
    return timed(project, "card")


def play(project: Any, fault: str, takes_s: float, chance: random.Random) -> Iterator[str]:
    for name in ("state", "cards"):
        shutil.rmtree(project.path / name, ignore_errors=True)
        shutil.copytree(project.path / f"saved-{name}", project.path / name)
    card = project.path / "cards/fake.md"
    lines = card.read_text().split("\n")
    notes = [chance.choice(["{}", _QUOTED]).format(f"my note {number}") for number in range(6)]
    for note in notes:
        lines.insert(chance.randrange(len(lines)), note)
    card.write_text("\n".join(lines))

    if fault == "damaged records":
        damage_some(list(project.state.rglob("*.json")), chance)
    elif fault == "deleted runs":
        for run in sorted(project.state.glob("runs/*"))[chance.randint(0, 2) :]:
            shutil.rmtree(run)
    updating = project.start("card")
    if fault == "a full disk":
        limit_files(updating.pid, chance.randrange(card.stat().st_size))
    elif fault in SIGNALS:
        time.sleep(chance.uniform(max(STARTED_S, takes_s * 0.7), takes_s))
        updating.send_signal(SIGNALS[fault])
    yield from ending(updating)
    yield from ending(project.start("card"), 0)
    text = card.read_text()
    yield from (f"lost: {note}" for note in notes if note not in text)
    if "- fake: gate passed" in text or "passed" in card.with_name("README.md").read_text():
        yield "the older pass is shown as the newest verdict"
