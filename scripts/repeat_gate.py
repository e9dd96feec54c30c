"""Gate the default pair over many seeds on the real server: each twin must always pass, and wrong RoPE never."""

import argparse
import sys
from collections import Counter
from pathlib import Path

from orchestrator.app import servers
from orchestrator.app.project import Project
from orchestrator.app.run.session import remote_of
from orchestrator.measure.gate.interview import run_gate
from orchestrator.progress import SILENT
from orchestrator.serving.start import StartOptions
from scripts.measuring import scratch_project

_WRONG_ROPE = "--rope-scaling linear --rope-scale 2"
# Each case's entry, its overrides, and the checks that must block its gate.
CASES: dict[str, tuple[str, dict[str, object], list[str]]] = {
    "nothink": ("tiny-nothink", {}, []),
    "think": ("tiny", {}, []),
    # On some processors a conversation fails first, and the gate must still go on to the documents.
    "rope": ("tiny-nothink", {"extra_args": _WRONG_ROPE, "gate.keep_going": True}, ["recall"]),
}


def wrong_verdicts(registry: Path, case: str, seeds: range) -> int:
    name, overrides, due = CASES[case]
    project = Project(registry)
    target = project.target(name, overrides)
    wrong, warnings = 0, Counter[str]()
    with servers.serve(project, target, StartOptions(), SILENT) as server:
        remote = remote_of(target, server)
        for seed in seeds:
            gate = run_gate(remote.endpoint, remote.claims, target.entry.gate, seed=seed)
            lost = sum(not found for document in gate.documents for found in document.recalled.values())
            wrong += gate.passed == bool(due) or not set(due) <= set(gate.blockers)
            warnings.update(check.name for check in gate.checks if check.status == "warn")
            print(f"{case}, seed {seed}: {', '.join(gate.blockers) or 'passed'}; {lost} codes lost", flush=True)
    print(f"{case}: {len(seeds) - wrong} of {len(seeds)} verdicts are right; warnings: {dict(warnings)}", flush=True)
    return wrong


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--case", choices=list(CASES), action="append")
    parser.add_argument("--short", action="store_true", help="three items in place of 22")
    parser.add_argument("--bin-dir", help="a llama.cpp build to use in place of b9222")
    options = parser.parse_args()
    seeds = range(options.first_seed, options.first_seed + options.seeds)
    with scratch_project() as project:
        if options.bin_dir:
            project.engine("cpu", bin_dir=options.bin_dir)
        if options.short:
            project.shorten_gate()
        wrong = sum(wrong_verdicts(project.registry_path, case, seeds) for case in options.case or CASES)
    return int(wrong > 0)


if __name__ == "__main__":
    sys.exit(main())
