"""Where everything is stored. No other module spells these file names."""

import re
from datetime import UTC, datetime
from pathlib import Path

from msgspec import Struct


class EntryFolder:
    """What one registry entry did in one run."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.launch = path / "launch.json"
        self.process = path / "process.json"
        self.server_log = path / "server.log"
        self.supervisor_log = path / "supervisor.log"
        self.gate_rows = path / "gate-rows.jsonl"
        self.gate_replies = path / "gate-replies.jsonl"
        self.last_gate = path / "last-gate.json"
        self.probe_replies = path / "probe-replies.jsonl"
        self.endpoint = path / "endpoint.json"
        self.eval_rows = path / "eval-rows.jsonl"
        self.bench_rows = path / "bench.jsonl"
        self.bench_requests = path / "bench-requests.jsonl"
        self.bench_markdown = path / "bench.md"
        self.bench_page = path / "bench.html"
        self.outcome = path / "outcome.json"

    def result(self, step_name: str) -> Path:
        return self.path / f"{step_name}.json"

    def rank_log(self, rank: int) -> Path:
        return self.path / f"rank-{rank}.log" if rank else self.server_log

    @property
    def control(self) -> "EntryFolder":
        """The paired launch of a probe, with speculation off."""
        return EntryFolder(self.path / "control")


class RunFolder(Struct, frozen=True):
    path: Path

    @property
    def id(self) -> str:
        return self.path.name

    @property
    def record(self) -> Path:
        return self.path / "run.json"

    @property
    def console_log(self) -> Path:
        return self.path / "console.log"

    def entry(self, name: str) -> EntryFolder:
        # A model id behind --url may hold slashes or dots.
        safe_name = re.sub(r"[^\w.+-]", "_", name).strip(".")
        return EntryFolder(self.path / (safe_name or "_"))

    def entries(self) -> list[EntryFolder]:
        return [EntryFolder(path) for path in sorted(self.path.iterdir()) if path.is_dir()]


class StateFolder(Struct, frozen=True):
    path: Path

    def new_run(self, verb: str) -> RunFolder:
        runs = self.path / "runs"
        runs.mkdir(parents=True, exist_ok=True)
        name = f"{datetime.now(UTC):%Y%m%dT%H%M%SZ}-{verb}"
        path, attempt = runs / name, 1
        while True:
            try:
                path.mkdir()
                return RunFolder(path)
            except FileExistsError:  # another run began in the same second
                attempt += 1
                path = runs / f"{name}-{attempt}"

    def runs(self) -> list[RunFolder]:
        """Every run that has a record, oldest first."""
        return [RunFolder(record.parent) for record in sorted((self.path / "runs").glob("*/run.json"))]

    def server(self, name: str) -> Path:
        return self.path / "servers" / f"{name}.json"

    def servers(self) -> list[Path]:
        return sorted((self.path / "servers").glob("*.json"))
