"""Where everything is stored. No other module spells the names of these files."""

import hashlib
import os
import re
import time
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

from msgspec import Struct

from orchestrator.units import MIB

RUN_ID = r"\d{8}T\d{6}Z-[a-z]+(?:-\d+)?"

KEPT_LOG_BYTES = 4 * MIB  # a log that grows too long keeps only these, which tell of the load

_STATE_NAMES = ("runs", "servers", "cards", "baselines", ".gitignore")
_RUN_RECORD = "run.json"
_CONSOLE_LOG = "console.log"
_LONGEST_NAME_BYTES = 255
_SHORTENED_NAME_LENGTH = 50


def iso_time(timestamp: float) -> str:
    """Return a time in the form that records hold: ISO 8601, in UTC and to the millisecond."""
    return datetime.fromtimestamp(timestamp, UTC).isoformat(timespec="milliseconds")


def now() -> str:
    return iso_time(time.time())


def started_at(run_id: str) -> str:
    """Return the time in a run's id as ISO 8601, in UTC and to the second."""
    return re.sub(r"(....)(..)(..)T(..)(..)(..).*", r"\1-\2-\3T\4:\5:\6", run_id)


def older_part(log: Path) -> Path:
    """Return the file to which a log's lines go when it has grown too long."""
    return log.with_name(f"{log.name}.1")


class EntryFolder:
    """An EntryFolder holds what one entry did in one run."""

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
        self.last_look = path / "last-look.json"
        self.measuring_lock = path / "measuring.lock"
        self.verdict = path / "verdict.json"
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
        """Return the folder of a probe's second load, which has speculation off."""
        return EntryFolder(self.path / "control")

    def inner(self, label: str) -> "EntryFolder":
        """Return the folder of one load in an experiment."""
        return EntryFolder(self.path / re.sub(r"[^\w.+=-]+", "_", label))

    @property
    def run(self) -> "RunFolder":
        for parent in self.path.parents:
            if re.fullmatch(RUN_ID, parent.name):
                return RunFolder(parent)
        return RunFolder(self.path.parent)

    @property
    def logs(self) -> list[Path]:
        logs = [self.server_log, self.supervisor_log, *self.path.glob("rank-*.log")]
        return [*logs, *map(older_part, logs)]

    @property
    def records(self) -> list[Path]:
        """Return every file that we may write here, apart from the steps' results."""
        named = [path for path in vars(self).values() if path != self.path]
        return [*named, *self.logs, *self.borrowers()]

    def earlier_loads(self) -> list["EntryFolder"]:
        return [EntryFolder(path) for path in sorted(self.path.glob("load-*"))]

    def set_load_aside(self) -> None:
        """Move a load's records, its log and its gate to load-N, so that none of them speaks for the next load."""
        gate = [self.result("gate"), self.gate_rows, self.gate_replies, self.last_gate, self.endpoint]
        # The gate goes first and the launch last, so that a kill in between leaves no gate without its launch.
        in_order = [*gate, *self.logs, self.last_look, self.template, self.process, self.launch]
        present = [path for path in in_order if path.exists()]
        if not present:
            return
        number = 1
        while (self.path / f"load-{number}").exists():
            number += 1
        earlier = self.path / f"load-{number}"
        earlier.mkdir()
        for path in present:
            path.rename(earlier / path.name)


class RunFolder(Struct, frozen=True):
    """A RunFolder holds one run: its record, and a folder for each entry."""

    path: Path

    @property
    def id(self) -> str:
        return self.path.name

    def citation(self, earlier_endings: int) -> str:
        """Return how a card cites this run. One that failed, was resumed and ended again is a second event."""
        return f"{self.id}+{earlier_endings}" if earlier_endings else self.id

    @property
    def state(self) -> "StateFolder":
        return StateFolder(self.path.parent.parent.resolve())

    @property
    def record(self) -> Path:
        return self.path / _RUN_RECORD

    @property
    def console_log(self) -> Path:
        return self.path / _CONSOLE_LOG

    def entry(self, name: str) -> EntryFolder:
        """Return an entry's folder. The name may also be the id of a model behind --url, which can be any text."""
        safe_name = re.sub(r"[^\w.+-]", "_", name).strip(".") or "_"
        if len(safe_name.encode()) > _LONGEST_NAME_BYTES or safe_name.lower() in (_RUN_RECORD, _CONSOLE_LOG):
            digest = hashlib.sha256(safe_name.encode()).hexdigest()[:8]
            safe_name = f"{safe_name[:_SHORTENED_NAME_LENGTH]}-{digest}"
        return EntryFolder(self.path / safe_name)

    def entry_folder_names(self) -> list[str]:
        with os.scandir(self.path) as children:
            return sorted(child.name for child in children if child.is_dir())

    def entries(self) -> list[EntryFolder]:
        return [EntryFolder(self.path / name) for name in self.entry_folder_names()]


class StateFolder(Struct, frozen=True):
    """A StateFolder holds a project's runs, and the records of its servers."""

    path: Path
    registry: Path | None = None  # whose runs these are, if that is known and is not the packaged registry

    def make_private(self) -> None:
        """Create the folder, closed to other users and ignored by git, since runs hold prompts and command lines."""
        self.path.mkdir(0o700, parents=True, exist_ok=True)
        if all(path.name in _STATE_NAMES for path in self.path.iterdir()):
            folders = [self.path]
        else:  # LOCAL_LLM_STATE_DIR names a folder that holds other things, which must stay as they are
            folders = [self.path / "runs", self.path / "servers"]
        for folder in folders:
            folder.mkdir(0o700, exist_ok=True)
            with suppress(PermissionError):  # it is another user's
                folder.chmod(0o700)
                if not (folder / ".gitignore").exists():
                    (folder / ".gitignore").write_text("*\n")

    def new_run(self, verb: str) -> RunFolder:
        """Create the folder of a new run, named for the time and the verb."""
        self.make_private()
        runs = self.path / "runs"
        runs.mkdir(exist_ok=True)
        name = f"{datetime.now(UTC):%Y%m%dT%H%M%SZ}-{verb}"
        path = runs / name
        attempt = 1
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
        """Return every run that has a record, oldest first."""
        records = (self.path / "runs").glob(f"*/{_RUN_RECORD}")
        return [RunFolder(record.parent) for record in sorted(records)]

    def run_folders(self) -> list[RunFolder]:
        """Return every run's folder, and also the folders of `serve`, which have no record."""
        paths = sorted((self.path / "runs").glob("*"))
        return [RunFolder(path) for path in paths if re.fullmatch(RUN_ID, path.name) and path.is_dir()]

    def server(self, name: str) -> Path:
        return self.path / "servers" / f"{name}.json"

    def servers(self) -> list[Path]:
        return sorted((self.path / "servers").glob("*.json"))
