"""Our own time and memory: at start-up, beside the engine's in a smoke run, and at ten times the usual input."""

import json
import shutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from orchestrator.runs.folders import RunFolder
from scripts.measuring import Cost, orchestrator, report, scratch_project
from tests.support.project import ROOT

_LOG_LINE = (
    b"0.07.328.631 I slot update_slots: id  0 | task 4 | prompt processing progress, n_tokens = 2048, batch = 9\n"
)


def _smoke(project: Any) -> RunFolder:
    cost = orchestrator(project, "smoke", "tiny", "--json", sample_s=0.25)
    run, engine_s = RunFolder(Path(json.loads(cost.stdout)["run_dir"])), 0.0
    for entry in run.entries():
        # By the engine's own clock: the time stamp of its ready line, then the total that it logs for each request.
        for line in entry.server_log.read_text(errors="replace").splitlines():
            if "server is listening" in line:
                minutes, seconds, milliseconds, _ = line.split()[0].split(".")
                engine_s += int(minutes) * 60 + int(seconds) + int(milliseconds) / 1000
            elif "total time =" in line:
                engine_s += float(line.partition("total time =")[2].split()[0]) / 1000
    report("smoke on the default pair: time", cost.wall_s, "s")
    report("  beyond the engine's loading and answering", (cost.wall_s / engine_s - 1) * 100, "%", 5)
    report("  peak memory", cost.peak_mb, "MB", 80)
    return run


def _growth(what: str, usual: int, measure: Callable[[int], Cost]) -> None:
    small, large = measure(usual), measure(10 * usual)
    report(f"{what.format(10 * usual)}: time", large.wall_s, "s")
    report(f"  time against {usual:,}", large.wall_s / small.wall_s, "x", 10)
    report(f"  memory against {usual:,}", large.peak_mb / small.peak_mb, "x", 10)


def main() -> None:
    with scratch_project() as project:
        report("--help", orchestrator(project, "--help", runs=11, sample_s=9).wall_s, "s", 0.25)
        report(
            "list",
            orchestrator(project, "list", "--registry", ROOT / "models.toml", runs=11, sample_s=9).wall_s,
            "s",
            0.25,
        )
        run = _smoke(project)

        def models(count: int) -> Cost:
            entries = (
                f'[models.m{n}]\nrepo = "o/r{n}"\nquant = "Q8_0"\nctx_size = 4096\nport = {9000 + n}\n'
                for n in range(count)
            )
            (project.path / "many.toml").write_text("\n".join(entries))
            return orchestrator(project, "list", "--registry", "many.toml", runs=3)

        def log(megabytes: int) -> Cost:
            with (project.path / "big.log").open("wb") as file:
                file.write(run.entries()[0].server_log.read_bytes())
                file.writelines(_LOG_LINE * (10**6 // len(_LOG_LINE)) for _ in range(megabytes))
            return orchestrator(project, "log", "big.log")

        def runs(count: int) -> Cost:
            for n in range(1, count):
                copy = run.path.with_name(f"{run.id}-{n}")
                shutil.copytree(run.path, copy, ignore=shutil.ignore_patterns("*.log", "*.jsonl"), dirs_exist_ok=True)
            return orchestrator(project, "card", "tiny", "--check")

        _growth("list of {:,} models", 20, models)
        _growth("log of {:,} MB", 100, log)
        _growth("card from {:,} stored runs", 100, runs)
        for filing in map(Path, sys.argv[1:]):
            report(
                f"import of {filing.name}", orchestrator(project, "filings", "import", filing.absolute()).wall_s, "s", 2
            )


if __name__ == "__main__":
    main()
