"""A folder with a registry, and the command line run in it as a user would."""

import json
import os
import random
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest
import tomlkit

from orchestrator.host.ports import is_taken
from orchestrator.registry.load import load_registry

ROOT = Path(__file__).parents[2]
TEST_CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "llm-orchestrator-tests"
COMMAND = [sys.executable, "-P", "-m", "orchestrator"]


def reference(name):
    """Real logs, headers and filings that are kept beside the repository, not in it."""
    path = ROOT.parent / "shared" / "data" / name
    if not path.exists():
        pytest.skip("the reference data is not here")
    return path


def free_port():
    """Below the range that outgoing connections use, any of which could take it before the server does."""
    return next(port for port in random.sample(range(20000, 30000), 100) if not is_taken("127.0.0.1", port))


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
        self.model("tiny-nothink", extends="tiny", reasoning="off", primary=True)

    def entry(self, name):
        return load_registry(self.registry_path).model(name)

    def start(self, *arguments, **popen):
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "stdin": subprocess.DEVNULL, "text": True}
        argv = [*COMMAND, *map(str, arguments)]
        options["env"] = os.environ | self.env
        self._children.append(subprocess.Popen(argv, cwd=self.path, **options | popen))
        return self._children[-1]

    def run(self, *arguments, code=0, timeout=900):
        child = self.start(*arguments)
        stdout, stderr = child.communicate(timeout=timeout)
        assert "Traceback" not in stderr, stderr
        assert child.returncode == code, f"{stdout}\n{stderr}"
        return subprocess.CompletedProcess(arguments, code, stdout, stderr)

    def json(self, verb, *arguments, code=0):
        return json.loads(self.run(verb, "--json", *arguments, code=code).stdout)

    def error(self, verb, *arguments, code):
        return self.json(verb, *arguments, code=code)["error"]

    def processes(self):
        """All that this project started: each works in its folder, however it was orphaned or renamed."""
        found = psutil.process_iter(["cwd", "status"])
        return [
            p
            for p in found
            if p.info["cwd"] == str(self.path) and p.pid != os.getpid() and p.info["status"] != "zombie"
        ]

    def close(self):
        for child in self._children:
            child.kill()
            child.wait()
        if (self.state / "servers").exists():
            self.start("stop").communicate()
        for process in self.processes():
            process.kill()


def statuses(gate):
    return {check["name"]: check["status"] for check in gate["checks"]}


def detail(gate, name):
    return next(check["detail"] for check in gate["checks"] if check["name"] == name)
