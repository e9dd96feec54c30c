"""What fidelity costs beside the 22 items, and how its KL compares with llama-perplexity's on a ladder of quants."""

import json
import re
import statistics
import subprocess
import time
from pathlib import Path
from typing import Any

from orchestrator.endpoint.client import Client
from orchestrator.endpoint.facts import read_facts
from orchestrator.endpoint.predictions import Prediction, predictor_for
from orchestrator.measure.fidelity import read_baseline
from orchestrator.measure.fidelity_script import kl, tokens_of, whole_text
from scripts.calibrate_fidelity import REFERENCE, fidelity_of, quantise, serving, tool
from scripts.measuring import report, scratch_project
from tests.support.project import BASELINE

LADDER = ("Q6_K", "Q5_K_M", "Q4_K_M", "Q4_0")
_CHUNK_TOKENS, _CHUNKS = 384, 2  # llama-perplexity scores the second half of each chunk


def on_its_positions(client: Client) -> list[Prediction]:
    tokens, found = tokens_of(client, whole_text()), []
    for start in range(0, _CHUNKS * _CHUNK_TOKENS, _CHUNK_TOKENS):
        chunk, predictor = tokens[start : start + _CHUNK_TOKENS], predictor_for(client, read_facts(client).software)
        found += [predictor.predict(chunk[:at], chunk[at]) for at in range(_CHUNK_TOKENS // 2 + 1, _CHUNK_TOKENS)]
    return found


def llama_perplexity(project: Any, weights: Path, *more: str) -> tuple[str, float]:
    """What it printed, and the seconds that it took."""
    (project.path / "text.txt").write_text(whole_text(), encoding="utf-8")
    argv = [tool(project, "llama-perplexity"), "-m", str(weights), "-f", "text.txt"]
    argv += ["--kl-divergence-base", "logits.bin"]
    argv += ["-c", str(_CHUNK_TOKENS), "-b", str(_CHUNK_TOKENS), "--chunks", str(_CHUNKS), "-fa", "off", *more]
    started = time.perf_counter()
    done = subprocess.run(argv, cwd=project.path, check=True, capture_output=True, text=True)
    return done.stdout + done.stderr, time.perf_counter() - started


def cost(project: Any) -> None:
    with serving(project) as client:
        project.run("gate", "tiny-nothink")
        rows = next(project.state.rglob("gate-rows.jsonl")).read_text().splitlines()
        items_s = sum(json.loads(row)["reply"]["e2e_ms"] for row in rows) / 1000
        started = time.perf_counter()
        recorded = project.json("baseline", "tiny-nothink", "--out", "default.json")
        recording_s, started = time.perf_counter() - started, time.perf_counter()
        fidelity_of(client, read_baseline(Path(recorded["file"])))
        check_s = time.perf_counter() - started
    report(f"the {len(rows)} items", items_s, "s")
    report("the check", check_s, "s")
    report("the check, against the items", check_s / items_s, "x", 1)
    report("recording a baseline", recording_s, "s")
    report("its file", recorded["size_bytes"] / 1000, "KB", 500)
    report("loads", len(list(project.state.rglob("server.log"))), "", 1)


def ladder(project: Any) -> None:
    project.model("tiny", **REFERENCE)
    baseline = read_baseline(BASELINE)
    with serving(project) as client:
        trusted = on_its_positions(client)
    report("llama-perplexity, recording", llama_perplexity(project, project.entry("tiny").file)[1], "s")
    report(f"its file, for {len(trusted)} positions", (project.path / "logits.bin").stat().st_size / 1000, "KB")
    for quant in LADDER:
        weights = quantise(project, quant)
        with serving(project, f"file={weights}") as client:
            gate = fidelity_of(client, baseline).mean_kl
            ours = statistics.fmean(map(kl, trusted, on_its_positions(client)))
        said, seconds = llama_perplexity(project, weights, "--kl-divergence")
        theirs = float(re.findall(r"Mean\s+KLD:\s+([\d.]+)", said)[0])
        print(f"{quant}: the gate's KL {gate:.4f}; llama-perplexity's {theirs:.4f} in {seconds:.0f} s", end="")
        print(f"; ours on its positions {ours:.4f}, which is {ours / theirs:.2f} of it", flush=True)


def main() -> None:
    for benchmark in (cost, ladder):
        with scratch_project() as project:
            benchmark(project)


if __name__ == "__main__":
    main()
