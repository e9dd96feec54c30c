"""`prune --yes` beside named weights, served weights, a person's files and spare ones."""

import random
import shutil
import time
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from scripts.faults.common import SIGNALS, STARTED_S, damage_some, ending, orphans, timed
from tests.support import fake_engine
from tests.support.hub import Hub
from tests.support.models import dense_model, filled

FAULTS = [*SIGNALS, "damaged records", "a typo in the registry"]
_QUANTS = ("Q8_0", "Q5_0", "Q4_0")  # named, served and spare
_PRUNE = ("prune", "--yes", "--keep-days", "0")


def set_up(project: Any, undo: ExitStack) -> float:
    hub = Hub()
    undo.callback(hub.close)
    hub.publish("org/m", {f"m-{quant}.gguf": filled(dense_model(project.path / quant)[0], quant) for quant in _QUANTS})
    project.env |= {"HF_ENDPOINT": hub.url, "HF_HUB_OFFLINE": "0", "HF_HOME": str(project.path / "hf")}
    fake_engine.install(project, file=None, repo="org/m", quant=_QUANTS[0])
    for quant in _QUANTS:
        project.run("gate", "fake", *(["--set", f"quant={quant}"] if quant != _QUANTS[0] else []))
    (folder,) = project.path.glob("cache/models/org/m/[!.]*")
    (folder / "mine.gguf").write_text("mine")
    for name in ("state", "cache"):
        shutil.copytree(project.path / name, project.path / f"saved-{name}")
    return timed(project, *_PRUNE)


def play(project: Any, fault: str, takes_s: float, chance: random.Random) -> Iterator[str]:
    for name in ("state", "cache"):
        shutil.rmtree(project.path / name)
        shutil.copytree(project.path / f"saved-{name}", project.path / name)
    (folder,) = project.path.glob("cache/models/org/m/[!.]*")
    log = Path(project.json("serve", "fake", "--set", f"quant={_QUANTS[1]}")["log"])
    must_stay = [log, *(folder / name for name in ("mine.gguf", f"m-{_QUANTS[0]}.gguf", f"m-{_QUANTS[1]}.gguf"))]
    registry = project.registry_path.read_text()
    if fault == "damaged records":
        damage_some([*project.path.glob("cache/**/*.json"), *project.state.rglob("*.json")], chance)
    elif fault == "a typo in the registry":
        project.registry_path.write_text(f"{registry}[oops")
    pruning = project.start(*_PRUNE)
    if fault in SIGNALS:
        time.sleep(chance.uniform(max(STARTED_S, takes_s * 0.7), takes_s))
        pruning.send_signal(SIGNALS[fault])
    yield from ending(pruning)
    yield from ending(project.start(*_PRUNE), 0)
    yield from (f"removed: {path}" for path in must_stay if not path.exists())
    if fault in SIGNALS and (folder / f"m-{_QUANTS[2]}.gguf").exists():
        yield "the next prune did not finish it"
    project.registry_path.write_text(registry)
    yield from ending(project.start("stop"), 0)
    yield from orphans(project)
