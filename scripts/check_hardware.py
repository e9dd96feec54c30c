"""Hold our readings of this box's GPU, and the fit, to real loads. It needs no network and no weights.

The report names the GPU, the engine's version and sizes in MiB. It has no path, host name, user or serial number.

It makes three small loads with generated weights, and checks that a model which is too large is refused.
"""

import argparse
import json
import os
import platform
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import httpx
import tomlkit

from orchestrator.app.project import Project
from orchestrator.engines.llama_cpp.devices import pool_of
from orchestrator.engines.target import read_log
from orchestrator.fit.verdict import LEAST_FLOOR_MIB
from orchestrator.host.box import Box, available_now_mib
from orchestrator.host.memory import HOST, host_pool
from tests.support.models import dense_model
from tests.support.puppet import REPLY, write_puppet

LOADS: dict[str, dict[str, Any]] = {
    "all layers": {"n_gpu_layers": 99},
    "half of the layers": {"n_gpu_layers": 8},
    "a q8_0 cache": {"n_gpu_layers": 99, "cache_type_k": "q8_0", "cache_type_v": "q8_0", "flash_attn": "on"},
}
_LARGE_LAYER_MIB = 850  # the least that one layer of the model that is too large takes
_SETTLE_S = 2  # a driver's counters lag behind an allocation


class Check(NamedTuple):
    """A Check is one comparison and its figures. It has neither passed nor failed if nothing could be observed."""

    name: str
    passed: bool | None
    figures: dict[str, Any]

    @property
    def result(self) -> str:
        return {True: "pass", False: "FAIL", None: "not observed"}[self.passed]


class Bench:
    """A Bench is a scratch project with one entry, on the given build."""

    def __init__(self, folder: Path, bin_dir: Path) -> None:
        self.folder = folder
        self.registry = folder / "models.toml"
        self.bin_dir = bin_dir
        self.puppet = write_puppet(folder / "puppet.gguf", layers=16, inner=16384)

    def register(self, **keys: Any) -> None:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        entry = {"engine": "given", "file": str(self.puppet), "port": port, "ctx_size": 32768, "n_parallel": 1}
        entry |= {"extra_args": "--no-warmup", "cache_ram_mib": 0, "mmap": False}  # mapped bytes would count as free
        tables = {"engines": {"given": {"bin_dir": str(self.bin_dir)}}, "models": {"m": entry | keys}}
        self.registry.write_text(tomlkit.dumps(tables))

    def run(self, verb: str) -> Any:
        argv = [sys.executable, "-m", "orchestrator", verb, "m", "--json", "--registry", str(self.registry)]
        return json.loads(subprocess.run(argv, capture_output=True, text=True).stdout)

    def box(self) -> Box:
        return Project(self.registry).target("m").read_box()


def readings(box: Box) -> dict[str, float | None]:
    """Return the MiB that a driver says are available in each pool that the weights go to."""
    if any(available_now_mib(card) is None for card in box.cards):
        return {}
    time.sleep(_SETTLE_S)
    if not box.cards:
        return {HOST: host_pool().available_mib}
    return {card.name: available_now_mib(card) for card in box.cards}


def check_load(bench: Bench, name: str) -> Iterator[Check]:
    """Load the entry, and set the fit beside the engine's log and beside the driver's readings."""
    box = bench.box()
    fit = bench.run("fit")
    before = readings(box)
    served = bench.run("serve")
    if "error" in served:
        yield Check(f"{name}: the load", False, {"cause": served["error"]["cause"]})
        return
    try:
        request = {"messages": [{"role": "user", "content": "Hello"}], "temperature": 0, "max_tokens": 8}
        answer = httpx.post(f"{served['base_url']}/chat/completions", json=request, timeout=300, trust_env=False)
        reply = answer.json()["choices"][0]["message"]["content"]
        during = readings(box)
    finally:
        bench.run("stop")
    yield Check(f"{name}: the reply", reply == REPLY, {"reply": reply})

    predicted = {pool["name"]: round(pool["need_mib"] - pool["parts"].get("shared", 0), 1) for pool in fit["pools"]}
    logged = _logged_mib(Path(served["log"]), box)
    agrees = all(abs(predicted.get(pool, 0) - mib) <= max(mib / 100, 1) for pool, mib in logged.items())
    yield Check(f"{name}: the fit against the log", bool(logged) and agrees, {"fit": predicted, "log": logged})

    taken = {}
    for pool, mib_before in before.items():
        mib_during = during[pool]
        if mib_before is not None and mib_during is not None and pool in predicted:
            taken[pool] = round(mib_before - mib_during)
    # A reading must show the load, and what a driver takes beyond the fit must be under the floor that is left for it.
    holds = all(predicted[pool] / 2 <= mib <= predicted[pool] + LEAST_FLOOR_MIB for pool, mib in taken.items())
    yield Check(f"{name}: the fit against the driver", holds if taken else None, {"fit": predicted, "taken": taken})


def check_refusal(bench: Bench, box: Box) -> Check:
    """Offer a model that is larger than all pools together. Its file is sparse, and `serve` gets it only after a no."""
    layers = int(sum(pool.total_mib for pool in box.pools) / _LARGE_LAYER_MIB) + 1
    (weights,) = dense_model(bench.folder, layers=layers, width=8192)
    bench.register(file=str(weights), ctx_size=1024)
    verdict = bench.run("fit").get("verdict")
    cause = None
    if verdict == "no":
        cause = bench.run("serve").get("error", {}).get("cause")
        bench.run("stop")
    return Check("a model that is too large", cause == "does_not_fit", {"verdict": verdict, "cause": cause})


def _logged_mib(log: Path, box: Box) -> dict[str, float]:
    """Return the sum of the buffers that a load logged in each of the box's pools."""
    totals: dict[str, float] = {}
    by_device = read_log(log).by_device
    for kind in ("weights", "kv", "compute"):
        for buffer, mib in by_device.get(kind, {}).items():
            pool = pool_of(buffer) if box.cards else HOST
            totals[pool] = round(totals.get(pool, 0) + mib, 1)
    return totals


def all_checks(bench: Bench, box: Box) -> Iterator[Check]:
    for name, keys in LOADS.items():
        bench.register(**keys)
        yield from check_load(bench, name)
    yield check_refusal(bench, box)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bin_dir", type=Path, help="the folder of a llama.cpp build for this GPU")
    parser.add_argument("--report", type=Path, default=Path("hardware-report.json"))
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.environ |= {"LOCAL_LLM_CACHE_DIR": folder, "LOCAL_LLM_STATE_DIR": f"{folder}/state"}
        os.environ.pop("LOCAL_LLM_LLAMA_BIN_DIR", None)
        bench = Bench(Path(folder), options.bin_dir.absolute())
        bench.register()
        target = Project(bench.registry).target("m")
        if target.installation is None or not target.engine.devices(target.installation):
            parser.error(f"{options.bin_dir} holds no llama.cpp that lists a GPU: try its llama-server --list-devices")
        box = target.read_box()
        checks = []
        for check in all_checks(bench, box):
            print(f"{check.result:<14}{check.name}  {check.figures}", flush=True)
            checks.append(check)

    report = {
        "system": f"{platform.system()} {platform.machine()}",
        "gpu": box.gpu,
        "engine": target.installation.pin,
        "pools_mib": {pool.name: round(pool.total_mib) for pool in box.pools},
        "checks": [{"name": check.name, "result": check.result, **check.figures} for check in checks],
    }
    options.report.write_text(json.dumps(report, indent=1) + "\n")
    print(f"The report is {options.report}.")
    return int(any(check.passed is False for check in checks))


if __name__ == "__main__":
    sys.exit(main())
