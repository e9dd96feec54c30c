"""`bench` beside llama-benchy, on a loopback server whose timing is known. It installs the peer with pip."""

import json
import statistics
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from scripts.measuring import Cost, cost_of, orchestrator, report, scratch_project
from tests.support.project import ROOT, TEST_CACHE

PEER = "llama-benchy==0.4.0"
FIRST_TOKEN_MS, TOKEN_MS, REPEATS = 200, 5, 5


@dataclass(frozen=True)
class Seen:
    ttft_error_ms: float
    tpot_error_percent: float
    tokens: int
    cost: Cost


def _seen(ttft_ms: float, tpot_ms: float, tokens: int, cost: Cost) -> Seen:
    return Seen(abs(ttft_ms - FIRST_TOKEN_MS), abs(tpot_ms / TOKEN_MS - 1) * 100, tokens, cost)


def _target(project: Any, per_chunk: int) -> tuple[str, str]:
    return f"http://127.0.0.1:{project.port}/v1", f"timed/{FIRST_TOKEN_MS}-{TOKEN_MS}-{per_chunk}"


def ours(project: Any, streams: int, tokens: int, per_chunk: int = 1) -> Seen:
    url, model = _target(project, per_chunk)
    grid = ("--lengths", "1K", "--streams", streams, "--repeats", REPEATS, "--output-tokens", tokens)
    cost = orchestrator(project, "bench", "--url", url, "--model", model, *grid, "--json", sample_s=0.2)
    (row,) = json.loads(cost.stdout)["rows"]
    return _seen(
        row["ttft_ms"], row["tpot_ms"], 2 * REPEATS * streams * tokens, cost
    )  # the drift check repeats the cell


def peer(project: Any, streams: int, tokens: int, per_chunk: int = 1) -> Seen:
    (url, model), result = _target(project, per_chunk), project.path / "peer.json"
    tokenizer = next((TEST_CACHE / "models/HuggingFaceTB").rglob("tokenizer.json"))
    argv = ["env", f"HOME={project.path}", "HF_HUB_OFFLINE=1", _installed_peer(), "--base-url", url, "--model", model]
    argv += ["--tokenizer", tokenizer, "--book-url", url.replace("/v1", "/book"), "--latency-mode", "none"]
    argv += [
        "--pp",
        1024,
        "--tg",
        tokens,
        "--concurrency",
        streams,
        "--runs",
        2 * REPEATS,
        "--no-warmup",
        "--skip-coherence",
    ]
    cost = cost_of([*argv, "--no-adapt-prompt", "--format", "json", "--save-result", result], project, sample_s=0.2)
    (found,) = json.loads(result.read_text())["benchmarks"]
    ttft_ms, speed = (statistics.median(found[name]["values"]) for name in ("e2e_ttft", "tg_req_throughput"))
    return _seen(ttft_ms, 1000 / speed, 2 * REPEATS * streams * tokens, cost)


def _installed_peer() -> Path:
    environment = Path(TEST_CACHE, PEER.replace("==", "-"))
    if not (environment / "bin/llama-benchy").exists():
        subprocess.run([sys.executable, "-m", "venv", environment], check=True)
        subprocess.run([environment / "bin/pip", "install", PEER], check=True, capture_output=True)
    return environment / "bin/llama-benchy"


def _cpu_us_per_token(short: Seen, long: Seen) -> float:
    """The slope between two lengths, which leaves start-up out."""
    return (long.cost.cpu_s - short.cost.cpu_s) / (long.tokens - short.tokens) * 1e6


def main() -> None:
    with scratch_project() as project:
        argv = [sys.executable, "-m", "scripts.timed_server", str(project.port)]
        with subprocess.Popen(argv, cwd=ROOT, stdout=subprocess.PIPE) as server:
            try:
                server.stdout and server.stdout.readline()
                cases = ((1, 128, 1), (1, 128, 4), (16, 128, 1), (16, 768, 1), (64, 128, 1))
                single, chunked, short, long, many = ([tool(project, *case) for tool in (ours, peer)] for case in cases)
            finally:
                server.terminate()
    cpu = [_cpu_us_per_token(*pair) for pair in zip(short, long, strict=True)]
    for what, unit, (our, their), goal in (
        ("first-token error, 1 stream", "ms", [seen.ttft_error_ms for seen in single], 2),
        ("first-token error, 16 streams", "ms", [seen.ttft_error_ms for seen in short], short[1].ttft_error_ms / 2),
        ("first-token error, 64 streams", "ms", [seen.ttft_error_ms for seen in many], many[1].ttft_error_ms / 10),
        ("time-per-token error, 1 token a chunk", "%", [seen.tpot_error_percent for seen in single], 1),
        ("time-per-token error, 4 tokens a chunk", "%", [seen.tpot_error_percent for seen in chunked], 1),
        ("peak memory, 16 streams", "MB", [seen.cost.peak_mb for seen in long], long[1].cost.peak_mb * 0.7),
        ("CPU per token, 16 streams", "µs", cpu, cpu[1]),
    ):
        report(what, our, unit, round(goal, 2))
        report("  llama-benchy", their, unit)


if __name__ == "__main__":
    main()
