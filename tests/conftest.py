"""The fixtures that all tests share.

A test uses the least of these servers that can show what it is about:

- the real engine with a puppet, for all that is not about a model's answers;
- the real engine with SmolLM2-135M, mostly asked three questions, for answers, recall, fidelity and speed;
- a scripted server, for a fault or a timing that a real one cannot produce.

Tests call the command line in their own process, unless the process is what they test. They run in parallel, with one
thread for each real server. Tests on large third-party logs, headers and filings skip when those are not beside the
repository, and small inputs of our own cover the same code.
"""

import os
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from hypothesis import settings as hypothesis_settings

from orchestrator.host import processes
from orchestrator.measure import fidelity_script, speculation
from orchestrator.measure.gate import isolation
from tests.support.hub import Hub
from tests.support.podman import Podman
from tests.support.project import CURRENT_BIN_DIR, TEST_CACHE, Project, pull_default_model, reread_hub_settings
from tests.support.puppet import use_puppet
from tests.support.scripted import ScriptedServer

hypothesis_settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis_settings.load_profile("seeded")

for name in [name for name in os.environ if name.startswith(("LOCAL_LLM_", "LLAMA_", "OPENAI_", "VLLM_API_KEY"))]:
    del os.environ[name]

if "PYTEST_XDIST_WORKER" in os.environ:  # or the threads of a server's BLAS would spin against the tests beside it
    os.environ["OMP_THREAD_LIMIT"] = "1"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "tiny" in item.fixturenames:
            item.add_marker(pytest.mark.engine)
    # The longest go first, so that no core is idle while the last one ends.
    items.sort(key=lambda item: item.get_closest_marker("slow") is None)


@pytest.fixture(autouse=True)
def private_cache(tmp_path, monkeypatch):
    """No test sees the user's cache or another test's, and none reaches the real hub by accident."""
    monkeypatch.setenv("LOCAL_LLM_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("LOCAL_LLM_STATE_DIR", str(tmp_path / "state"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hf/hub"))
    monkeypatch.setenv("LLAMA_CACHE", str(tmp_path / "llama-cache"))
    reread_hub_settings()


@pytest.fixture(autouse=True)
def private_home(tmp_path_factory, monkeypatch):
    """The load lock lies in the home folder, and no test may wait for the user's or for another test's."""
    # These stay where they are: the engines that tests share, and the settings of pip and the like.
    for variable, default in (("XDG_CACHE_HOME", ".cache"), ("XDG_CONFIG_HOME", ".config")):
        monkeypatch.setenv(variable, os.environ.get(variable, str(Path.home() / default)))
    monkeypatch.setenv("HOME", str(tmp_path_factory.mktemp("home")))


@pytest.fixture(autouse=True)
def own_processes_only(tmp_path_factory, monkeypatch):
    """Commands find all of the user's servers. In a test they must never meet, let alone stop, another's."""
    running_with, ours = processes.running_with, tmp_path_factory.getbasetemp()

    def is_ours(found):
        with suppress(psutil.Error):
            return Path(psutil.Process(found.pid).cwd()).is_relative_to(ours) or started_here(found)
        return False

    def started_here(found):
        return psutil.Process(found.pid).ppid() == os.getpid()

    def among_ours(*words):
        return {found: arguments for found, arguments in running_with(*words).items() if is_ours(found)}

    monkeypatch.setattr(processes, "running_with", among_ours)


@pytest.fixture(scope="session")
def tiny():
    """The real llama-server b9222 and the real default model, kept between test runs."""
    return pull_default_model(TEST_CACHE)


@pytest.fixture
def project(tmp_path):
    made = Project(tmp_path)
    yield made
    made.close()


@pytest.fixture
def elsewhere(tmp_path_factory):
    """A folder with no registry, from which commands know neither the project's state nor its cache."""
    made = Project(tmp_path_factory.mktemp("elsewhere"))
    made.env |= {"LOCAL_LLM_STATE_DIR": "", "XDG_STATE_HOME": str(made.state), "LOCAL_LLM_CACHE_DIR": f"{made.path}/c"}
    yield made
    made.close()


@pytest.fixture
def real(project, tiny):
    """A project whose `tiny` and `tiny-nothink` are the default pair."""
    project.use(tiny)
    return project


@pytest.fixture
def puppet(real):
    """A project whose `tiny` pair has a puppet's weights, for all that is not about a model's answers."""
    use_puppet(real)
    return real


@pytest.fixture
def current(real):
    """A project whose default pair runs on the newest llama.cpp, which scripts/install-test-llama.sh unpacks."""
    real.engine("cpu", bin_dir=CURRENT_BIN_DIR)
    return real


@pytest.fixture
def short_fidelity(monkeypatch):
    """A fifth of a baseline's positions, each of which takes two requests."""
    monkeypatch.setattr(fidelity_script, "_PAIRS_PER_PASSAGE", 1)


@pytest.fixture
def short_probe(monkeypatch):
    """Shorter replies and fewer samples, since a real engine on one core writes some ten tokens a second."""
    monkeypatch.setattr(speculation, "OUTPUT_TOKENS", 32)
    monkeypatch.setattr(speculation, "SAMPLES", 8)


@pytest.fixture
def short_isolation(monkeypatch):
    """Each length of request four times, in place of twelve."""
    monkeypatch.setattr(isolation, "_REQUESTS", 20)


@pytest.fixture
def podman(project, monkeypatch):
    """With a bystander, which must be the one container that is left."""
    made = Podman()
    for name, value in made.env.items():
        monkeypatch.setenv(name, value)
    try:
        bystander = made.start_bystander()
        yield made
        project.run("stop")
        assert processes.wait_until(lambda: len(made.containers()) == 1, 20), made.containers()
        assert made.is_running(bystander)
    finally:
        made.close()


@pytest.fixture
def scripted():
    servers = []

    def start(**script):
        servers.append(ScriptedServer(**script))
        return servers[-1]

    yield start
    for server in servers:
        server.close()


@pytest.fixture
def hub(project, request):
    served = Hub()
    project.counts_requests = request.path.parent.name == "weights"
    project.env |= {
        "HF_ENDPOINT": served.url,
        "HF_HUB_OFFLINE": "0",
        "HF_HOME": str(project.path / "hf"),
        "HF_TOKEN": "",
    }
    yield served
    served.close()
