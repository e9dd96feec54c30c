"""Trials of the default model on the real llama-server: against itself, by --auto, and over a full grid."""

import argparse
import json
import statistics
from typing import Any

from scripts.measuring import report, scratch_project
from tests.support.first_passages import write_short_baseline

_F16 = {"cache_type_k": "f16", "cache_type_v": "f16", "flash_attn": "on"}
_GRID = ("cache_type_k=f16,q8_0", "cache_type_v=f16,q8_0", "flash_attn=on,off", "speculative=off,ngram")


def _trial(project: Any, *flags: object) -> Any:
    done = project.run_apart("trial", "tiny-nothink", "--json", *flags, code=(0, 1), timeout_s=7200)
    return json.loads(done.stdout)


def _brief(project: Any) -> list[object]:
    """Short replies, and 20 positions of fidelity."""
    return ["--output-tokens", 64, "--baseline", write_short_baseline(project.path / "short.json")]


def against_itself(project: Any, trials: int) -> None:
    found = []
    for _ in range(trials):
        (variant,) = _trial(project, "--vary", "ubatch_size=512", "--lengths", 256, *_brief(project))["variants"]
        print(variant["verdict"], variant["contrast"] or variant["reason"], flush=True)
        found.append(variant)
    for verdict in ("level", "inconclusive"):
        report(f"trials in which it is {verdict}", sum(one["verdict"] == verdict for one in found), f"of {trials}")
    noises = [one["contrast"]["noise"] for one in found if one["contrast"]]
    report("median noise", 100 * statistics.median(noises), "%")


def from_f16(project: Any, *flags: object) -> None:
    project.model("tiny", **_F16)
    found = _trial(project, "--goal", "decode", *flags)
    for variant in [found["control"], *found["variants"]]:
        print({key: variant.get(key) for key in ("set", "verdict", "decode_tps", "kl", "loads", "contrast", "reason")})
    print("best:", found["best"] and found["best"]["set"])
    report("loads", found["loads"], "")
    report("time", found["wall_s"], "s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["itself", "auto", "grid"])
    parser.add_argument("--trials", type=int, default=10)
    arguments = parser.parse_args()
    with scratch_project() as project:
        if arguments.what == "itself":
            against_itself(project, arguments.trials)
        elif arguments.what == "auto":
            from_f16(project, "--auto")
        else:
            from_f16(project, *(word for axis in _GRID for word in ("--vary", axis)), "--repeats", 2, *_brief(project))


if __name__ == "__main__":
    main()
