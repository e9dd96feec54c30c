"""What a long history costs `list` and `export`, and what start-up costs, each as a ratio within this run."""

import argparse
import json
import shutil
import statistics
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from orchestrator.registry.schema import portable_fingerprint
from orchestrator.runs.folders import RunFolder
from scripts.measuring import cost_of, report, scratch_project
from tests.support.project import COMMAND, ROOT, load_registry
from tests.support.puppet import use_puppet

_READ_EACH_RUN = """
from orchestrator.app.past_runs import results_of
from orchestrator.app.project import Project
for folder in Project().state.runs():
    results_of(folder)
"""


def _code_at(revision: str, folder: Path) -> list[str]:
    """Return the command line of the code at a git revision."""
    folder.mkdir()
    archive = subprocess.check_output(["git", "archive", revision], cwd=ROOT)
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    subprocess.run([sys.executable, "-m", "compileall", "-q", folder / "orchestrator"], check=True)
    return ["env", f"PYTHONPATH={folder}", *COMMAND]


def _fill_history(project: Any, command: Sequence[str], entries: int, runs: int) -> None:
    """Give the project so many entries and their cards, and so many copies of one real gate shared between them."""
    for folder in (project.state, project.path / "cards"):
        shutil.rmtree(folder, ignore_errors=True)
    table = project.tables["models"].pop("entry0", None) or project.tables["models"]["tiny"] | {"reasoning": "off"}
    project.tables["models"] = {f"entry{number}": table for number in range(entries)}
    project.model("entry0")
    gated = RunFolder(Path(json.loads(cost_of([*command, "gate", "entry0", "--json"], project).stdout)["run_dir"]))
    records = {path.relative_to(gated.path): path.read_text() for path in gated.path.rglob("*.json")}
    shutil.rmtree(project.path / "cards", ignore_errors=True)
    # Each copy gets its own entry's fingerprint, so that its verdict is current. A verdict holds the first half.
    own = {name: portable_fingerprint(entry) for name, entry in load_registry(project.registry_path).entries.items()}
    for number in range(1, runs):
        name = f"entry{number % entries}"
        run_id = f"{gated.id}-{number + 1}"
        for path, text in records.items():
            copy = gated.path.with_name(run_id) / str(path).replace("entry0", name)
            copy.parent.mkdir(parents=True, exist_ok=True)
            text = text.replace(own["entry0"], own[name]).replace(own["entry0"][:8], own[name][:8])
            copy.write_text(text.replace("entry0", name).replace(gated.id, run_id))
    cost_of([*command, "card", *project.tables["models"]], project)


def _median_times(project: Any, commands: Sequence[Sequence[str]], turns: int) -> list[float]:
    """Run the commands in turns, so that a machine whose speed drifts slows them all."""
    times: list[list[float]] = [[] for _ in commands]
    for _ in range(turns):
        for command, seconds in zip(commands, times, strict=True):
            cost = cost_of(command, project, sample_s=9)
            if cost.exit_code:
                raise SystemExit(f"{command} failed: {cost.stdout}")
            seconds.append(cost.wall_s)
    return [statistics.median(seconds) for seconds in times]


def _compare(project: Any, other: Sequence[str], arguments: Sequence[str], turns: int) -> None:
    ours, theirs = _median_times(project, [[*COMMAND, *arguments], [*other, *arguments]], turns)
    report(" ".join(arguments), ours, "s")
    report("  against the other revision", ours / theirs, "x")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", metavar="REVISION", help="also time the code at this git revision")
    options = parser.parse_args()
    with scratch_project() as project:
        other = _code_at(options.against, project.path / "other") if options.against else None
        if other:
            _compare(project, other, ["--help"], turns=15)
            _compare(project, other, ["fit", "tiny"], turns=15)
        use_puppet(project)
        if other:  # it makes the history, since this code reads older records and older code may not read ours
            _fill_history(project, other, entries=30, runs=200)
            _compare(project, other, ["export", "--to", "llama-swap", "--all"], turns=1)

        for maker, command in {"this code": COMMAND, "the other revision": other}.items():
            if command:
                _fill_history(project, command, entries=300, runs=2000)
                listing, reading = _median_times(
                    project, [[*COMMAND, "list"], [sys.executable, "-c", _READ_EACH_RUN]], 3
                )
                report(f"list of 300 entries and 2,000 runs by {maker}", listing, "s")
                report("  against reading each run once", listing / reading, "x")


if __name__ == "__main__":
    main()
