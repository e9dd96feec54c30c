"""Bisections over a real git repository and CMake, and over lists, of a scripted engine."""

import io
import shutil
import subprocess
import tarfile
from pathlib import Path

import pytest

from orchestrator.engines.pins.git import series_of
from orchestrator.progress import SILENT
from orchestrator.registry.schema import EngineSpec
from tests.support import fake_engine
from tests.support.http import Loopback

pytestmark = pytest.mark.usefixtures("short_fidelity")

CMAKE = """cmake_minimum_required(VERSION 3.14)
project(scripted NONE)
add_custom_target(llama-server
    COMMAND sh ${CMAKE_SOURCE_DIR}/compile.sh
    COMMAND ${CMAKE_COMMAND} -E copy ${CMAKE_SOURCE_DIR}/server.sh ${CMAKE_BINARY_DIR}/bin/llama-server)
"""


@pytest.fixture
def history(project):
    """Makes commits, each a build with the given mark. The mark "unbuildable" does not compile."""
    if not shutil.which("cmake"):
        pytest.skip("needs cmake")
    fake_engine.install(project, "instant")
    source = project.path / "my fork"
    source.mkdir()
    git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.com"]
    subprocess.run([*git, "init", "-q"], check=True)
    (source / "CMakeLists.txt").write_text(CMAKE)

    def make(marks):
        for number, mark in enumerate(marks):
            fake_engine.write_server(source / "server.sh", mark)
            compiling = f'echo {number} $PWD >>"{project.path}/built"; [ {mark} != unbuildable ]'
            (source / "compile.sh").write_text(compiling)
            subprocess.run([*git, "add", "."], check=True)
            subprocess.run([*git, "commit", "-qm", "change"], check=True)
        commits = subprocess.check_output([*git, "rev-list", "--reverse", "HEAD"], text=True).split()
        project.engine("fake", git=source, commit=commits[0])
        return [commit[:10] for commit in commits]

    return make


def bisect(project, good, bad, *flags, code=0):
    return project.json("bisect", "fake", "--good", good, "--bad", bad, *flags, code=code)


def test_a_planted_drift_among_32_commits_is_found_in_7_builds_of_one_tree(project, history):
    commits = history(["sound"] * 19 + ["drifting"] * 13)
    fake_engine.behave(project, {"drifting": {"noise": 1}})
    found = bisect(project, commits[0], "HEAD")
    assert [found["last_good"], found["first_bad"]] == commits[18:20]
    built = [line.split(" ", 1) for line in (project.path / "built").read_text().splitlines()]
    assert len(built) == 7
    assert len({folder for _, folder in built}) == 1
    assert found["test"] == "the gate's fidelity"
    assert len(list(project.state.rglob("gate-rows.jsonl"))) == 1
    report = Path(found["report"]).read_text()
    assert f"It broke between {commits[18]} and {commits[19]}." in report
    assert "llama-server -m dense-Q8_0.gguf" in report
    assert project.path.name not in report
    assert project.json("bisect", "--resume")["steps"] == found["steps"]
    assert len((project.path / "built").read_text().splitlines()) == 7


def test_a_fix_is_found_backwards_past_a_commit_that_does_not_build(project, history):
    commits = history(["crashing"] * 3 + ["unbuildable", "sound", "sound"])
    fake_engine.behave(project, {"crashing": {"crashes": True}})
    found = bisect(project, commits[5], commits[0])
    assert [found["last_good"], *found["untested"], found["first_bad"]] == commits[4:1:-1]
    assert found["test"] == "whether it loads"
    assert "cudaMalloc failed" in Path(found["report"]).read_text()


@pytest.fixture
def engines(project):
    fake_engine.install(project, "instant")
    for name in "abcd":
        fake_engine.write_server(project.path / name / "llama-server", f"build-{name}")
        project.engine(name, bin_dir=project.path / name, commit="abc1234")
    return project


def test_slower_is_measured_with_no_gate_between_the_ends(engines):
    fake_engine.behave(engines, {"build-b": {"decode": [4.8]}, "build-c": {"decode": [3]}, "build-d": {"decode": [3]}})
    flags = ["--among", "b,c", "--goal", "decode", "--lengths", "256", "--output-tokens", "8"]
    found = bisect(engines, "a", "d", *flags, "--slower", "10%")
    assert [found["last_good"], found["first_bad"]] == ["b", "c"]
    assert "40% slower" in found["steps"][1]["reason"]
    assert found["notes"] == []
    assert len(list(engines.state.rglob("gate.json"))) == 2


@pytest.mark.parametrize(("forgetful", "said"), [("build-a", "The good end, a, is bad: recall"), ("none", "passes")])
def test_ends_that_are_not_what_they_are_said_to_be(engines, forgetful, said):
    fake_engine.behave(engines, {forgetful: {"forgets": True}})
    assert said in bisect(engines, "a", "d", "--among", "b,c", code=1)["error"]["message"]


def test_another_fault_on_the_way_is_bad_and_is_named_as_another(engines):
    fake_engine.behave(engines, {"build-c": {"crashes": True}, "build-d": {"forgets": True}})
    found = bisect(engines, "a", "d", "--among", "a,b,c,d")
    assert found["first_bad"] == "c"
    assert "there may be two faults: recall" in found["notes"][0]


class Archives(Loopback):
    def __init__(self, folder):
        self.folder = folder
        super().__init__()

    def handle(self, request):
        server = self.folder / Path(request.path).stem / "llama-server"
        if not server.exists():
            return request.reply({}, 404)
        data = io.BytesIO()
        with tarfile.open(fileobj=data, mode="w") as archive:
            archive.add(server, "llama-server")
        request.begin(200, {"Content-Length": str(data.tell())})
        return request.wfile.write(data.getvalue())


def test_a_file_lists_archives_and_one_that_is_gone_is_skipped(engines):
    fake_engine.behave(engines, {"build-d": {"crashes": True}})
    served = Archives(engines.path)
    urls = [f"{served.url}/{name}.tar" for name in ("a", "gone", "c", "d")]
    (engines.path / "list.txt").write_bytes("\r\n".join(["# nightly", *urls, ""]).encode("utf-8-sig"))
    try:
        found = bisect(engines, urls[0], urls[-1], "--among", "list.txt")
    finally:
        served.close()
    assert [found["last_good"], found["first_bad"]] == urls[2:]
    assert [step["verdict"] for step in found["steps"] if step["build"] == urls[1]] == ["skipped"]


@pytest.mark.parametrize("arguments", ["a a --among b", "a d", "a d --among nonsense"])
def test_a_range_that_cannot_be_searched(engines, arguments):
    assert bisect(engines, *arguments.split(), code=2)["error"]["cause"] == "bad_range"


@pytest.mark.parametrize(("good", "bad", "order"), [("1", "4", "1234"), ("4", "1", "4321"), ("3", "1", "321")])
def test_a_list_is_turned_to_run_from_the_good_end(good, bad, order):
    own = EngineSpec(name="e", where="here", pip="vllm==1")
    among = ["1", "2", "3"] if good == "3" else ["2", "3"]
    with series_of(own, {}, good, bad, among, SILENT) as series:
        assert "".join(series.specs) == order
