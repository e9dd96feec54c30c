"""The cost of a verdict on a 97 GB model in three shards with a 130K vocabulary, from disk and from a hub."""

import json
from pathlib import Path

from scripts.measuring import Cost, cost_of, orchestrator, report, scratch_project
from tests.support.hub import Hub
from tests.support.models import huge_model


def _report(where: str, cost: Cost, bare_s: float, goal: float | None) -> None:
    if json.loads(cost.stdout)["method"] != "engine":
        raise SystemExit("the engine was not asked")
    report(f"{where}: time", cost.wall_s, "s")
    report(f"{where}: against one bare call", cost.wall_s / bare_s, "x", goal)
    report(f"{where}: memory with the dry run's", cost.peak_mb + cost.child_peak_mb, "MB", 150)


def main() -> None:
    with scratch_project() as project:
        shards, hub = huge_model(project.path / "weights", vocabulary=130_000), Hub()
        hub.publish("org/huge", {shard.name: shard for shard in shards})
        project.env |= {"HF_ENDPOINT": hub.url, "HF_HUB_OFFLINE": "0", "HF_TOKEN": "none"}
        project.model("local", engine="cpu", file=shards[0], ctx_size=131072, n_parallel=1)
        project.model("remote", extends="local", repo="org/huge", quant="UD-Q2_K_XL")
        tool = Path(project.tables["engines"]["cpu"]["bin_dir"], "llama-fit-params")
        bare = [tool, "-m", shards[0], "-c", 131072, "-np", 1, "-fitp", "on"]
        # With this much memory there is a largest context to find, which takes a second dry run.
        asked = ("--memory", "113GiB", "--json")
        # In turns, so that a machine whose speed drifts slows both.
        turns = [(cost_of(bare, project), orchestrator(project, "fit", "local", *asked)) for _ in range(9)]
        turns.sort(key=lambda turn: turn[1].wall_s / turn[0].wall_s)
        bare_cost, local_cost = turns[len(turns) // 2]
        report("one bare llama-fit-params call", bare_cost.wall_s, "s")
        report("its memory", bare_cost.peak_mb, "MB")
        _report("on disk", local_cost, bare_cost.wall_s, 3)
        _report("on a hub, first time", orchestrator(project, "fit", "remote", *asked), bare_cost.wall_s, None)
        report("on a loopback hub: transferred", hub.sent_bytes / 1e6, "MB", 20)
        hub.close()


if __name__ == "__main__":
    main()
