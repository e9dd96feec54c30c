"""`pull` from a loopback hub, against one stream, the hub's own client and the first release."""

import argparse
import hashlib
import os
import shutil
import statistics
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from scripts.measuring import Cost, cost_of, report, scratch_project
from tests.support.hub import Hub
from tests.support.models import dense_model
from tests.support.project import COMMAND, ROOT

RELEASE = "e939082"
CAP_BYTES_PER_S = 20e6
NAME = "m-Q8_0.gguf"
HUB_CLIENT = f"from huggingface_hub import hf_hub_download; hf_hub_download('org/m', '{NAME}')"


def _publish(project: Any, hub: Any, layers: int) -> int:
    (path,) = dense_model(project.path / "remote", layers=layers, width=2048)
    with path.open("r+b") as file:  # real blocks, so that neither side reads or writes holes
        for offset in range(2**20, path.stat().st_size - 2**20, 2**20):
            file.seek(offset)
            file.write(os.urandom(2**20))
        file.seek(0)
        hub.hashes[NAME] = hashlib.file_digest(file, "sha256").hexdigest()
    hub.publish("org/m", {NAME: path})
    return int(path.stat().st_size)


def _released(folder: Path) -> list[str]:
    folder.mkdir()
    archive = subprocess.run(["git", "archive", RELEASE], cwd=ROOT, capture_output=True, check=True)
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return ["env", f"PYTHONPATH={folder}", *COMMAND, "pull", "m"]


def _from_nothing(project: Any, argv: Sequence[object]) -> Cost:
    for folder in ("cache/models", "hf"):
        shutil.rmtree(project.path / folder, ignore_errors=True)
    os.sync()  # so that no turn pays for the writes of the one before
    cost = cost_of(argv, project, sample_s=0.1)
    if cost.exit_code:
        raise SystemExit(f"{argv} failed: {cost.stdout}")
    return cost


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=32, help="of about 57 MB each")
    parser.add_argument("--turns", type=int, default=5, help="with no cap")
    options = parser.parse_args()
    hub = Hub()
    with scratch_project() as project:
        size_bytes = _publish(project, hub, options.layers)
        project.env |= {"HF_ENDPOINT": hub.url, "HF_HUB_OFFLINE": "0", "HF_HOME": str(project.path / "hf")}
        project.tables["models"].clear()  # the default pair has keys that the first release refuses
        project.model("m", engine="cpu", repo="org/m", ctx_size=512)
        ours, one_stream = [*COMMAND, "pull", "m"], _released(project.path / "release")
        print(f"{size_bytes / 1e6:,.0f} MB; each time is a whole command, and a pull includes its fit.")

        turns = [(_from_nothing(project, ours), _from_nothing(project, one_stream)) for _ in range(options.turns)]
        free_s, released_s = (statistics.median(cost.wall_s for cost in costs) for costs in zip(*turns, strict=True))
        report("no cap: pull", free_s, "s")
        report("  against the first release's", free_s / released_s, "x", 1)

        hub.bytes_per_s = CAP_BYTES_PER_S
        single, client = (_from_nothing(project, argv) for argv in (one_stream, [sys.executable, "-c", HUB_CLIENT]))
        capped = _from_nothing(project, ours)
        report("20 MB/s a connection: pull", capped.wall_s, "s")
        report(
            f"  against one stream ({single.wall_s / capped.wall_s:.1f} times)",
            capped.wall_s / single.wall_s,
            "x",
            0.166,
        )
        report("  against huggingface_hub's client", capped.wall_s / client.wall_s, "x", 1)
        report("peak memory", max(capped.peak_mb, *(cost.peak_mb for cost, _ in turns)), "MB", 120)

        hub.publish("org/m", hub.repos["org/m"] | {"README.md": project.registry_path})
        hub.sent_bytes = 0
        report("a new commit with the same weights: pull", cost_of(ours, project).wall_s, "s")
        report("  transferred", hub.sent_bytes, "B", 0)
    hub.close()


if __name__ == "__main__":
    main()
