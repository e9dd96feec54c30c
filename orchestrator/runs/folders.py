"""Where everything is stored. No other module spells these file names."""

import re
from contextlib import suppress
from datetime import UTC, datetime
from itertools import count
from pathlib import Path

from msgspec import Struct

RUN_ID = r"\d{8}T\d{6}Z-[a-z]+(?:-\d+)?"
_STATE_NAMES = ("runs", "servers", "cards", "baselines", ".gitignore")


def started_at(run_id: str) -> str:
    """As ISO 8601, in UTC and to the second."""
    return re.sub(r"(....)(..)(..)T(..)(..)(..).*", r"\1-\2-\3T\4:\5:\6", run_id)


def older_part(log: Path) -> Path:
    """Where a log's lines go when it has grown too long."""
    return log.with_name(f"{log.name}.1")


class EntryFolder:
    """What one registry entry did in one run."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.launch = path / "launch.json"
        self.process = path / "process.json"
        self.server_log = path / "server.log"
        self.supervisor_log = path / "supervisor.log"
        self.template = path / "chat-template.jinja"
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
        self.reference = path / "reference.json"
        self.report_markdown = path / "report.md"
        self.report_page = path / "report.html"
        self.outcome = path / "outcome.json"

    def result(self, step_name: str) -> Path:
        return self.path / f"{step_name}.json"

    def borrower(self, pid: int) -> Path:
        return self.path / f"borrower-{pid}.json"

    def borrowers(self) -> list[Path]:
        return list(self.path.glob("borrower-*.json"))

    def rank_log(self, rank: int) -> Path:
        return self.path / f"rank-{rank}.log" if rank else self.server_log

    @property
    def control(self) -> "EntryFolder":
        """The paired launch of a probe, with speculation off."""
        return EntryFolder(self.path / "control")

    def inner(self, label: str) -> "EntryFolder":
        """One load of a trial or a bisection."""
        return EntryFolder(self.path / re.sub(r"[^\w.+=-]+", "_", label))

    @property
    def run(self) -> "RunFolder":
        runs = (path for path in self.path.parents if re.fullmatch(RUN_ID, path.name))
        return RunFolder(next(runs, self.path.parent))

    @property
    def logs(self) -> list[Path]:
        logs = [self.server_log, self.supervisor_log, *self.path.glob("rank-*.log")]
        return [*logs, *map(older_part, logs)]

    @property
    def records(self) -> list[Path]:
        """Every file that we may write here, apart from the steps' results."""
        named = [path for path in vars(self).values() if path != self.path]
        return [*named, *self.logs, *self.borrowers()]

    def earlier_loads(self) -> list["EntryFolder"]:
        return [EntryFolder(path) for path in sorted(self.path.glob("load-*"))]

    def set_load_aside(self) -> None:
        """Move a load's records, its log and its gate to load-N, so that none of them speaks for the next load."""
        gate = [self.result("gate"), self.gate_rows, self.gate_replies, self.last_gate, self.endpoint]
        # The gate goes first and the launch last, so that a kill in between leaves no gate without its launch.
        present = [path for path in (*gate, *self.logs, self.template, self.process, self.launch) if path.exists()]
        if present:
            earlier = next(path for number in count(1) if not (path := self.path / f"load-{number}").exists())
            earlier.mkdir()
            for path in present:
                path.rename(earlier / path.name)


class RunFolder(Struct, frozen=True):
    path: Path

    @property
    def id(self) -> str:
        return self.path.name

    @property
    def state(self) -> "StateFolder":
        return StateFolder(self.path.parent.parent.resolve())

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
    registry: Path | None = None  # whose runs these are, if that is known and is not the packaged one

    def make_private(self) -> None:
        """Create it, closed to other users and ignored by git, since runs hold prompts, replies and command lines."""
        self.path.mkdir(0o700, parents=True, exist_ok=True)
        is_all_ours = all(path.name in _STATE_NAMES for path in self.path.iterdir())
        # LOCAL_LLM_STATE_DIR may name a folder that holds other things, which must stay as they are.
        for folder in [self.path] if is_all_ours else [self.path / "runs", self.path / "servers"]:
            folder.mkdir(0o700, exist_ok=True)
            with suppress(PermissionError):  # another user's
                folder.chmod(0o700)
                if not (folder / ".gitignore").exists():
                    (folder / ".gitignore").write_text("*\n")

    def new_run(self, verb: str) -> RunFolder:
        self.make_private()
        runs = self.path / "runs"
        runs.mkdir(exist_ok=True)
        name = f"{datetime.now(UTC):%Y%m%dT%H%M%SZ}-{verb}"
        path, attempt = runs / name, 1
        while True:
            try:
                path.mkdir()
                return RunFolder(path)
            except FileExistsError:  # another run began in the same second
                attempt += 1
                path = runs / f"{name}-{attempt}"

    def run(self, run_id: str) -> RunFolder:
        return RunFolder(self.path / "runs" / run_id)

    def runs(self) -> list[RunFolder]:
        """Every run that has a record, oldest first."""
        return [RunFolder(record.parent) for record in sorted((self.path / "runs").glob("*/run.json"))]

    def run_folders(self) -> list[RunFolder]:
        """Those of `serve` too, which have no record."""
        paths = sorted((self.path / "runs").glob("*"))
        return [RunFolder(path) for path in paths if re.fullmatch(RUN_ID, path.name) and path.is_dir()]

    def server(self, name: str) -> Path:
        return self.path / "servers" / f"{name}.json"

    def servers(self) -> list[Path]:
        return sorted((self.path / "servers").glob("*.json"))
