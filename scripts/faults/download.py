"""A pull from a loopback hub. It must never leave a wrong file under a weight's name, and the next must finish it."""

import json
import random
import shutil
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from orchestrator.host.processes import wait_until
from scripts.faults.common import SIGNALS, damage_some, ending, limit_files, timed
from tests.support.hub import Hub
from tests.support.models import dense_model, filled

FAULTS = [*SIGNALS, "a full disk", "dropped connections", "a flipped bit", "a new commit", "damaged records"]


def set_up(project: Any, undo: ExitStack) -> float:
    project.hub = Hub()
    undo.callback(project.hub.close)
    shards = dense_model(project.path / "remote", layers=10, width=512, shards=2)
    project.hub.publish("org/m", {shard.name: filled(shard, seed=1) for shard in shards})
    project.hub.bytes_per_s = 5e6
    project.env |= {"HF_ENDPOINT": project.hub.url, "HF_HUB_OFFLINE": "0", "HF_HOME": str(project.path / "hf")}
    project.model("remote", engine="cpu", repo="org/m", ctx_size=512)
    return timed(project, "pull", "remote")


def _wrong_files(project: Any) -> Iterator[str]:
    for path in project.path.glob("cache/models/org/m/*/*.gguf"):
        if path.read_bytes() != project.hub.repos["org/m"][path.name].read_bytes():
            yield f"wrong bytes in {path}"


def play(project: Any, fault: str, takes_s: float, chance: random.Random) -> Iterator[str]:
    hub, cache = project.hub, project.path / "cache"
    shutil.rmtree(cache / "models", ignore_errors=True)
    size_bytes = sum(path.stat().st_size for path in hub.repos["org/m"].values())
    hub.sent_bytes, at_bytes = 0, chance.uniform(0.05, 1) * size_bytes
    pull = project.start("pull", "remote")
    wait_until(lambda: hub.sent_bytes >= at_bytes or pull.poll() is not None, 10 * takes_s, 0.002)
    if fault == "a full disk":
        limit_files(pull.pid, chance.randrange(2**20))
    elif fault == "dropped connections":
        hub.faults = [chance.choice([("cut", chance.randrange(2**19)), "busy"]) for _ in range(12)]
    elif fault == "a flipped bit":
        hub.faults = ["flip"]
    else:
        pull.send_signal(SIGNALS.get(fault, SIGNALS["kill -9"]))
    yield from ending(pull, 0) if fault == "dropped connections" else ending(pull)
    yield from _wrong_files(project)

    hub.faults = []
    if fault == "a new commit":
        hub.publish("org/m", dict(hub.repos["org/m"]))
    if fault == "damaged records":
        damage_some([*cache.glob("listings/*"), *cache.glob("models/**/*.json")], chance)
    printed = json.loads(project.start("pull", "remote", "--json").communicate()[0])
    if "error" in printed or len(list(Path(printed["models"][0]["weights"]).parent.glob("*.gguf"))) != 2:
        yield f"the next pull did not finish it: {printed}"
    yield from _wrong_files(project)
