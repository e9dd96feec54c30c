"""The cost of four clients' verdicts on a 97 GB model with a 130K vocabulary, from a hub, beside that of its fit."""

import json
import shutil
from pathlib import Path
from typing import Any
from unittest import mock

import gguf

from scripts.measuring import Cost, orchestrator, report, scratch_project
from tests.support.hub import Hub
from tests.support.models import huge_model
from tests.support.project import ROOT, TEST_CACHE

_TURNS = 5
_VOCABULARY = 130_000


class _WithRealWords(gguf.GGUFWriter):
    """This writer starts a made-up vocabulary with the default model's own, so that it can tokenize text."""

    def add_token_list(self, tokens: Any) -> None:
        words = _default_tokenizer()["vocab"]
        super().add_token_list([*words, *tokens[len(words) :]])

    def add_token_merges(self, merges: Any) -> None:
        real = _default_tokenizer()["merges"]
        super().add_token_merges([*real, *merges[len(real) :]])


def _default_tokenizer() -> Any:
    (path,) = TEST_CACHE.glob("models/HuggingFaceTB/SmolLM2-135M-Instruct/*/tokenizer.json")
    return json.loads(path.read_bytes())["model"]


def _first_time(project: Any, *arguments: str) -> Cost:
    """Run a command that finds no header in the cache."""
    shutil.rmtree(Path(project.env["LOCAL_LLM_CACHE_DIR"], "headers"), ignore_errors=True)
    return orchestrator(project, *arguments, "--json")


def main() -> None:
    with scratch_project() as project:
        hub = Hub()
        with mock.patch.object(gguf, "GGUFWriter", _WithRealWords):
            shards = huge_model(project.path / "weights", vocabulary=_VOCABULARY)
        hub.publish("org/huge", {shard.name: shard for shard in shards})
        project.env |= {"HF_ENDPOINT": hub.url, "HF_HUB_OFFLINE": "0", "HF_TOKEN": "none"}
        project.model("huge", engine="cpu", repo="org/huge", quant="UD-Q2_K_XL", ctx_size=131072, n_parallel=1)
        project.model("huge", chat_template_file=ROOT / "tests/support/chatml-tools.jinja")

        turns = []
        for _ in range(_TURNS):  # in turns, so that a machine whose speed drifts slows both
            fit = _first_time(project, "fit", "huge", "--memory", "113GiB")
            hub.sent_bytes = 0
            turns.append((fit, _first_time(project, "clients", "huge")))
        hub.close()
        turns.sort(key=lambda turn: turn[1].wall_s / turn[0].wall_s)
        fit, clients = turns[len(turns) // 2]

        verdicts = [client["verdict"] for client in json.loads(clients.stdout)["clients"]]
        if len(verdicts) != 4 or not set(verdicts) <= {"works", "degraded"}:
            raise SystemExit(f"not every question was asked: {clients.stdout}")
        report("fit: time", fit.wall_s, "s")
        report("clients: time", clients.wall_s, "s")
        report("clients: against fit", clients.wall_s / fit.wall_s, "x", 10)
        report("clients: memory with the stand-in's", clients.peak_mb + clients.child_peak_mb, "MB", 300)
        report("clients: transferred", hub.sent_bytes / 1e6, "MB", 20)


if __name__ == "__main__":
    main()
