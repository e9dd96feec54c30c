"""A folder with a registry, and the command line run in it as a user would."""

import importlib
import itertools
import json
import os
import random
import re
import signal
import subprocess
import sys
import tempfile
from contextlib import ExitStack, chdir, redirect_stderr, redirect_stdout, suppress
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import psutil
import pytest
import tomlkit
from huggingface_hub import constants as hub_settings

from orchestrator.app.project import Project as Opened
from orchestrator.cli import main, output
from orchestrator.host.ports import is_taken
from tests.support.filings import annual_report

ROOT = Path(__file__).parents[2]
BASELINE = ROOT / "tests/runs/format-1/baseline.json"  # the default model, on b9222 with an f16 cache
TEST_CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "llm-orchestrator-tests"
CURRENT_BIN_DIR = TEST_CACHE / "llama-current/bin"
_PORT_OFFSETS = itertools.cycle(random.sample(range(1000), 1000))  # in turn, so that no test gets one twice
COMMAND = [sys.executable, "-P", "-m", "orchestrator"]


def reference(name):
    """Real logs, headers and filings that are kept beside the repository, not in it."""
    path = ROOT.parent / "shared" / "data" / name
    if not path.exists():
        pytest.skip("the reference data is not here")
    return path


def free_port():
    """From a range of this worker's own, below those that outgoing connections could take before the server does."""
    first = 20000 + 1000 * int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
    return next(port for port in _PORT_OFFSETS if not is_taken("127.0.0.1", first + port)) + first


def reread_hub_settings():
    """The hub's client reads its variables only as it is imported."""
    importlib.reload(hub_settings)


def load_registry(path):
    return Opened(path).registry


@dataclass
class Tiny:
    bin_dir: str
    weights: str


def pull_default_model(cache):
    env = {name: value for name, value in os.environ.items() if name != "HF_HUB_OFFLINE"}
    argv = [*COMMAND, "pull", "smollm2-135m", "--json", "--registry", ROOT / "models.toml"]
    done = subprocess.run(argv, env=env | {"LOCAL_LLM_CACHE_DIR": str(cache)}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    pulled = json.loads(done.stdout)["models"][0]
    return Tiny(pulled["bin_dir"], pulled["weights"])


class Project:
    def __init__(self, path):
        self.path, self.registry_path, self.state = path, path / "models.toml", path / "state"
        self.port = free_port()
        self.tables = {"engines": {}, "models": {}}
        self.env = {}
        self.counts_requests = False  # then a command that may ask the hub must not share this process's memory
        self._children = []

    def engine(self, name, **keys):
        self.tables["engines"][name] = keys
        self._save()

    def model(self, name, **keys):
        """Add an entry or change one. None removes a key."""
        merged = self.tables["models"].get(name, {}) | keys
        self.tables["models"][name] = {key: value for key, value in merged.items() if value is not None}
        self._save()

    def _save(self):
        self.registry_path.write_text(tomlkit.dumps(json.loads(json.dumps(self.tables, default=str))))

    def use(self, tiny):
        default = tomlkit.parse((ROOT / "models.toml").read_text()).unwrap()["models"]["smollm2-135m"]
        self.engine("cpu", bin_dir=tiny.bin_dir, version="1")
        self.model("tiny", **default | {"repo": None, "revision": None, "file": tiny.weights, "port": self.port})
        if "PYTEST_XDIST_WORKER" in os.environ:  # its threads spin while they wait, so servers must not share a core
            self.model("tiny", threads=1)
        self.model("tiny-nothink", extends="tiny", reasoning="off", primary=True)

    def shorten_gate(self):
        """Three questions on one short filing, for what shows as well on those as on all 22."""
        (self.path / "short.htm").write_bytes(annual_report(filler_paragraphs=4))
        self.run("filings", "import", "short.htm")
        self.model("tiny", gate=self.tables["models"]["tiny"]["gate"] | {"corpus": "imported", "min_cache_ratio": 0.5})

    def entry(self, name):
        return load_registry(self.registry_path).entry(name)

    def target(self, name, **overrides):
        return Opened(self.registry_path).target(name, overrides)

    def start(self, *arguments, **popen):
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "stdin": subprocess.DEVNULL, "text": True}
        argv = [*COMMAND, *map(str, arguments)]
        options["env"] = os.environ | self.env
        self._children.append(subprocess.Popen(argv, cwd=self.path, **options | popen))
        return self._children[-1]

    def run(self, *arguments, code=0):
        if self.counts_requests and arguments[0] not in ("status", "stop", "list", "prune", "card"):
            return self.run_apart(*arguments, code=code)
        return _expected(self.call(*arguments), code)

    def call(self, *arguments):
        """In this process, which saves starting Python for each command."""
        with ExitStack() as stack:
            stdout, stderr = (stack.enter_context(tempfile.TemporaryFile("w+", encoding="utf-8")) for _ in range(2))
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
                stack.callback(signal.signal, number, signal.getsignal(number))
            stack.callback(output._console.cache_clear)
            with (
                chdir(self.path),
                mock.patch.dict(os.environ, self.env),
                redirect_stdout(stdout),
                redirect_stderr(stderr),
            ):
                stack.callback(reread_hub_settings)
                reread_hub_settings()
                exit_code = main.run(list(map(str, arguments)))
            stdout.seek(0)
            stderr.seek(0)
            return subprocess.CompletedProcess(arguments, exit_code, stdout.read(), stderr.read())

    def run_apart(self, *arguments, code=0, timeout_s=900):
        """In a process of its own."""
        child = self.start(*arguments)
        stdout, stderr = child.communicate(timeout=timeout_s)
        return _expected(subprocess.CompletedProcess(arguments, child.returncode, stdout, stderr), code)

    def json(self, verb, *arguments, code=0):
        return json.loads(self.run(verb, "--json", *arguments, code=code).stdout)

    def error(self, verb, *arguments, code):
        return self.json(verb, *arguments, code=code)["error"]

    def processes(self):
        """All that this project started: each works in its folder, however it was orphaned or renamed."""
        # Read in one go, as plain values: asking a process that has just ended would raise.
        found = [Seen(**process.info) for process in psutil.process_iter(["pid", "name", "cmdline", "cwd", "status"])]
        return [one for one in found if one.cwd == str(self.path) and one.pid != os.getpid() and one.status != "zombie"]

    def close(self):
        for child in self._children:
            child.kill()
            child.wait()
        if self.processes():
            self.start("stop", "--registry", self.registry_path).communicate()
        for process in self.processes():
            process.send(signal.SIGKILL)


@dataclass
class Seen:
    """A process as it was when it was listed."""

    pid: int
    name: str
    cmdline: list[str] | None
    cwd: str
    status: str

    def has(self, word):
        return word in (self.cmdline or [])

    def send(self, number):
        """Returns whether it was still there."""
        with suppress(ProcessLookupError):
            os.kill(self.pid, number)
            return True
        return False


def _expected(done, code):
    printed = done.stdout + done.stderr
    assert "Traceback" not in done.stderr, printed
    crash = re.search(r"/\S*orchestrator-traceback-\w+\.txt", printed)
    assert not crash, Path(crash[0]).read_text()
    assert done.returncode in (code if isinstance(code, tuple) else [code]), printed
    return done


def statuses(gate):
    return {check["name"]: check["status"] for check in gate["checks"]}


def detail(gate, name):
    return next(check["detail"] for check in gate["checks"] if check["name"] == name)


def failing(gate):
    return [name for name, status in statuses(gate).items() if status in ("fail", "unknown")]
