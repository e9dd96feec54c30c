"""`serve --replace` over a real server. Whatever `status` then says must be true, and `stop` must leave nothing."""

import json
import random
import shutil
import signal
import time
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

from orchestrator.host.ports import refuses_connections
from orchestrator.host.processes import wait_until
from scripts.faults.common import SIGNALS, STARTED_S, ending, orphans, timed

FAULTS = ["a broken template", "kill -9 of the new engine", "kill -9", "Ctrl-C", "kill -9 while it is brought back"]
_BROKEN = ("--set", "chat_template_file=broken.jinja")


def set_up(project: Any, undo: ExitStack) -> float:
    (project.path / "broken.jinja").write_text("{% broken")
    project.run("serve", "tiny")
    takes_s = timed(project, "serve", "tiny-nothink", "--replace")
    project.run("stop")
    return takes_s


def _serving(project: Any) -> list[str]:
    """Once every load has ended, one way or the other."""

    def own() -> list[dict[str, Any]]:
        listed = json.loads(project.start("status", "--json", "--check").communicate()[0])["servers"]
        return [server for server in listed if server["own"]]

    wait_until(lambda: all(server["state"] == "ready" and not server["problem"] for server in own()), 20)
    return [server["name"] for server in own()]


def play(project: Any, fault: str, takes_s: float, chance: random.Random) -> Iterator[str]:
    shutil.rmtree(project.state, ignore_errors=True)
    project.run_apart("serve", "tiny")
    is_broken = fault in ("a broken template", "kill -9 while it is brought back")
    swap = project.start("serve", "tiny-nothink", "--replace", *(_BROKEN if is_broken else ()))

    def kill_new_engine() -> bool:
        engines = (one for one in project.processes() if one.has("--alias") and one.has("tiny-nothink"))
        return any(one.send(signal.SIGKILL) for one in engines) or swap.poll() is not None

    if fault == "kill -9 of the new engine":
        wait_until(kill_new_engine, 60)
    elif fault == "kill -9 while it is brought back":
        wait_until(lambda: len(list(project.state.glob("runs/*"))) == 3, 60)
        time.sleep(chance.uniform(0, takes_s / 2))
        swap.kill()
    elif fault in SIGNALS:
        time.sleep(chance.uniform(STARTED_S, takes_s))
        swap.send_signal(SIGNALS[fault])
    yield from ending(swap)

    serving = _serving(project)
    if swap.returncode == 3 and serving != ["tiny"]:
        yield f"the old server was not brought back: {serving}"
    if swap.returncode == 0 and (is_broken or serving != ["tiny-nothink"]):
        yield f"it succeeded, and {serving} is served"
    if bool(serving) == refuses_connections("127.0.0.1", project.port):
        yield f"status says {serving}, and the port says otherwise"
    yield from ending(project.start("stop"), 0)
    yield from orphans(project)
