"""Hold the default model on the real server to a baseline, after changes that are sound and changes that are not."""

import argparse
import itertools
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from orchestrator.endpoint.client import Client
from orchestrator.endpoint.facts import read_facts
from orchestrator.endpoint.reply import Endpoint
from orchestrator.measure.fidelity import Baseline, Fidelity, measure_fidelity, read_baseline
from scripts.measuring import scratch_project
from tests.support.project import TEST_CACHE

REFERENCE = {"flash_attn": "off", "cache_type_k": "f16", "cache_type_v": "f16"}
_Q8_CACHE = ["flash_attn=on", "cache_type_k=q8_0", "cache_type_v=q8_0"]
_PASS, _FAIL = ["pass"], ["fail"]

# What each change sets, and the statuses that are right for it.
CHANGES: dict[str, tuple[list[str], list[str]]] = {
    "repeat": ([], _PASS),
    "ubatch": (["ubatch_size=16"], _PASS),
    "threads": (["threads=1"], _PASS),
    "q8_0-cache": (_Q8_CACHE, _PASS),
    "b8646": (["engine=older"], _PASS),
    "q4_0-cache": (["flash_attn=on", "cache_type_k=q4_0", "cache_type_v=q4_0"], _FAIL),
    "rope-base-50000": (["extra_args=--rope-freq-base 50000"], ["warn", "fail"]),
    "rope-base-10000": (["extra_args=--rope-freq-base 10000"], _FAIL),
    "rope-scale-2": (["extra_args=--rope-scaling linear --rope-scale 2"], _FAIL),
    "Q4_0-weights": (["file=Q4_0.gguf"], _FAIL),
    "zeroed-MiB": (["file=zeroed.gguf"], _FAIL),
}
# Every run on a CPU repeats exactly, so sound runs must differ to be worth repeating.
SOUND = [
    [f"ubatch_size={ubatch}", *attention]
    for ubatch, attention in itertools.product((512, 256, 128, 100, 48, 24, 8), (_Q8_CACHE, ["flash_attn=on"], []))
]


def tool(project: Any, name: str) -> str:
    return str(Path(project.tables["engines"]["cpu"]["bin_dir"], name))


def quantise(project: Any, quant: str) -> Path:
    path = Path(project.path, f"{quant}.gguf")
    argv = [tool(project, "llama-quantize"), "--allow-requantize", project.entry("tiny").file, str(path), quant]
    subprocess.run(argv, check=True, capture_output=True)
    return path


def _zero_one_mib(project: Any) -> None:
    path = Path(shutil.copy(project.entry("tiny").file, project.path / "zeroed.gguf"))
    with path.open("r+b") as file:
        file.seek(path.stat().st_size * 6 // 10)
        file.write(bytes(2**20))


@contextmanager
def serving(project: Any, *assignments: str) -> Iterator[Client]:
    served = project.json("serve", "tiny-nothink", *(f"--set={assignment}" for assignment in assignments))
    with Client(Endpoint(served["base_url"], "tiny-nothink")) as client:
        yield client
    project.run("stop")


def fidelity_of(client: Client, baseline: Baseline) -> Fidelity:
    """The gate's check, without the time of its other ones."""
    return measure_fidelity(baseline, client, read_facts(client), {}, None, lambda *_: None)


def is_right(project: Any, baseline: Baseline, name: str, assignments: list[str], due: list[str]) -> bool:
    with serving(project, *assignments) as client:
        found = fidelity_of(client, baseline)
    verdict = found.status if found.status in due else f"{found.status} (WRONG)"
    parts = ", ".join(f"{part} {kl:.4f}" for part, kl in found.parts.items())
    print(f"{name}: {verdict}, KL {found.mean_kl:.4f} ({parts}), perplexity {found.perplexity}", flush=True)
    return found.status in due


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--change", choices=list(CHANGES), action="append")
    parser.add_argument("--sound", type=int, default=20, help="how many further sound set-ups")
    parser.add_argument("--baseline", type=Path, help="one that was recorded before, in place of a new one")
    options = parser.parse_args()
    with scratch_project() as project:
        project.env["LOCAL_LLM_CACHE_DIR"] = str(TEST_CACHE)
        project.engine("older", conda="llama.cpp ==8646 cpu*")
        project.model("tiny", **REFERENCE)
        project.shorten_gate()
        quantise(project, "Q4_0")
        _zero_one_mib(project)
        baseline = read_baseline(options.baseline or Path(project.json("baseline", "tiny-nothink")["file"]))
        print(f"the floor is {baseline.floor:.4f}", flush=True)
        right = [is_right(project, baseline, name, *CHANGES[name]) for name in options.change or CHANGES]
        right += [is_right(project, baseline, " ".join(sound), sound, _PASS) for sound in SOUND[: options.sound]]
    print(f"{sum(right)} of {len(right)} verdicts are right")
    return int(not all(right))


if __name__ == "__main__":
    sys.exit(main())
