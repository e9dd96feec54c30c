"""Break real work at seeded random moments, then look for orphans, lost text, wrong files and wrong verdicts."""

import argparse
import random
import sys
from contextlib import ExitStack
from typing import Any

from scripts.faults import card, container, download, prune, records, replace, smoke
from scripts.measuring import scratch_project
from tests.support.puppet import use_puppet

KINDS: dict[str, Any] = {
    kind.__name__.rpartition(".")[2]: kind for kind in (smoke, download, card, replace, prune, records, container)
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=300, help="shared evenly between the kinds")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", nargs="+", choices=KINDS, default=list(KINDS))
    parser.add_argument("--puppet", action="store_true", help="serve a puppet, which is quicker than the tiny model")
    options = parser.parse_args()
    if options.rounds < len(options.only):
        parser.error(f"{len(options.only)} kinds need at least as many rounds")
    played = bad_rounds = 0
    for name in options.only:
        kind, chance = KINDS[name], random.Random(f"{name} {options.seed}")
        faults = chance.sample(kind.FAULTS, len(kind.FAULTS))
        with scratch_project() as project, ExitStack() as undo:
            if options.puppet:
                use_puppet(project)
            elif kind is smoke:
                project.shorten_gate()  # which keeps a round to seconds
            takes_s = kind.set_up(project, undo)
            for number in range(options.rounds // len(options.only)):
                fault = faults[number % len(faults)]
                problems = list(kind.play(project, fault, takes_s, chance))
                played, bad_rounds = played + 1, bad_rounds + bool(problems)
                print(f"{played:3}. {name}, {fault}: {'; '.join(problems) or 'clean'}", flush=True)
    print(f"{played} rounds, {bad_rounds} with a problem")
    return int(bad_rounds > 0)


if __name__ == "__main__":
    sys.exit(main())
