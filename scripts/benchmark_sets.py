"""How long `export` takes over the sets of twenty models, once they are sized."""

import random
import time

from orchestrator.configs.llama_swap_export import matrix_text
from orchestrator.engines.sizing import Sizing
from orchestrator.fit.sets import largest_sets
from orchestrator.host.box import Box
from orchestrator.host.memory import HOST, Pool

_BOX = Box("gb10", Pool(HOST, 122_000, 116_000))
_MODELS = 20


def main() -> None:
    chance = random.Random(0)
    cases = {
        "mixed sizes, 2 to 100 GB": [2000 * 50 ** chance.random() for _ in range(_MODELS)],
        "the worst case, where any ten fit": [11_000.0] * _MODELS,
    }
    for name, sizes in cases.items():
        sizings = [Sizing(method="formula", weights_mib=mib, kv_mib=0, state_mib=0, compute_mib=0) for mib in sizes]
        started = time.perf_counter()
        sets = largest_sets(sizings, _BOX, tight=True)
        matrix_text([f"model-{number}" for number in range(_MODELS)], sets)
        print(f"{name}: {len(sets):,} sets in {time.perf_counter() - started:.2f} s")


if __name__ == "__main__":
    main()
