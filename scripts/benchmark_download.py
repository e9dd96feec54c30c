"""Time `pull` from a loopback hub, against one plain httpx stream and against the hub's own client."""

import argparse
import hashlib
import os
import shutil
import statistics
import sys
from collections.abc import Sequence
from typing import Any

from orchestrator.units import MIB
from scripts.measuring import Cost, cost_of, report, scratch_project
from tests.support.hub import Hub
from tests.support.models import dense_model
from tests.support.project import COMMAND

REPO = "org/m"
FILE_NAME = "m-Q8_0.gguf"
CAP_BYTES_PER_S = 20e6

# The baseline: one request, written to a file. It checks the sha256 as it goes, since a pull does too.
ONE_STREAM_PROGRAM = """
import hashlib
import sys

import httpx

url, path, sha256 = sys.argv[1:]
digest = hashlib.sha256()
with httpx.stream("GET", url) as response, open(path, "wb") as file:
    response.raise_for_status()
    for data in response.iter_bytes():
        file.write(data)
        digest.update(data)
if digest.hexdigest() != sha256:
    print("the file came with another sha256")
    sys.exit(1)
"""
ONE_STREAM_OUTPUT = "one-stream.gguf"

PULL = [*COMMAND, "pull", "m"]
HUB_CLIENT = [sys.executable, "-c", f"import huggingface_hub; huggingface_hub.hf_hub_download('{REPO}', '{FILE_NAME}')"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=32, help="the model's layers, of about 57 MB each")
    parser.add_argument("--turns", type=int, default=5, help="how many times to download with no cap on the speed")
    options = parser.parse_args()

    hub = Hub()
    with scratch_project() as project:
        size_bytes = _publish_model(project, hub, options.layers)
        project.env |= {"HF_ENDPOINT": hub.url, "HF_HUB_OFFLINE": "0", "HF_HOME": str(project.path / "hf")}
        project.model("m", engine="cpu", repo=REPO, ctx_size=512)
        print(f"{size_bytes / 1e6:,.0f} MB; each time is a whole command, and a pull includes its fit.")

        pulls = _time_without_a_cap(project, hub, options.turns)
        pulls.append(_time_with_a_cap(project, hub))
        report("peak memory", max(pull.peak_mb for pull in pulls), "MB", goal=120)
        _time_a_new_commit(project, hub)
    hub.close()


def _publish_model(project: Any, hub: Any, layers: int) -> int:
    """Put a model of random weights on the hub, and return its size in bytes."""
    (path,) = dense_model(project.path / "remote", layers=layers, width=2048)
    size_bytes = int(path.stat().st_size)
    with path.open("r+b") as file:  # real blocks, so that nothing reads or writes holes
        for offset in range(MIB, size_bytes - MIB, MIB):
            file.seek(offset)
            file.write(os.urandom(MIB))
        file.seek(0)
        hub.hashes[FILE_NAME] = hashlib.file_digest(file, "sha256").hexdigest()
    hub.publish(REPO, {FILE_NAME: path})
    return size_bytes


def _time_without_a_cap(project: Any, hub: Any, turns: int) -> list[Cost]:
    """Report the median times at the hub's full speed, and return the cost of each pull."""
    pulls = []
    streams = []
    for _ in range(turns):
        pulls.append(_cost_from_nothing(project, PULL))
        streams.append(_cost_from_nothing(project, _one_stream_command(hub)))
    pull_s = statistics.median(pull.wall_s for pull in pulls)
    stream_s = statistics.median(stream.wall_s for stream in streams)
    report("no cap: pull", pull_s, "s")
    report("  against one stream", pull_s / stream_s, "x", goal=1)
    return pulls


def _time_with_a_cap(project: Any, hub: Any) -> Cost:
    """Report the times when the hub caps each connection's speed, and return the cost of the pull."""
    hub.bytes_per_s = CAP_BYTES_PER_S
    stream = _cost_from_nothing(project, _one_stream_command(hub))
    hub_client = _cost_from_nothing(project, HUB_CLIENT)
    pull = _cost_from_nothing(project, PULL)
    speed_up = stream.wall_s / pull.wall_s
    report("20 MB/s a connection: pull", pull.wall_s, "s")
    report(f"  against one stream ({speed_up:.1f} times)", pull.wall_s / stream.wall_s, "x", goal=0.166)
    report("  against huggingface_hub's client", pull.wall_s / hub_client.wall_s, "x", goal=1)
    return pull


def _time_a_new_commit(project: Any, hub: Any) -> None:
    """Report a pull of a new commit whose weights have already been pulled."""
    hub.publish(REPO, hub.repos[REPO] | {"README.md": project.registry_path})
    hub.sent_bytes = 0
    report("a new commit with the same weights: pull", cost_of(PULL, project).wall_s, "s")
    report("  transferred", hub.sent_bytes, "B", goal=0)


def _one_stream_command(hub: Any) -> list[str]:
    url = f"{hub.url}/{REPO}/resolve/main/{FILE_NAME}"
    return [sys.executable, "-c", ONE_STREAM_PROGRAM, url, ONE_STREAM_OUTPUT, hub.hashes[FILE_NAME]]


def _cost_from_nothing(project: Any, argv: Sequence[object]) -> Cost:
    """Delete all that has been downloaded, then run a command and return its cost."""
    for folder in ("cache/models", "hf"):
        shutil.rmtree(project.path / folder, ignore_errors=True)
    (project.path / ONE_STREAM_OUTPUT).unlink(missing_ok=True)
    os.sync()  # so that no turn pays for the writes of the one before
    cost = cost_of(argv, project, sample_s=0.1)
    if cost.exit_code:
        raise SystemExit(f"{argv} failed: {cost.stdout}")
    return cost


if __name__ == "__main__":
    main()
