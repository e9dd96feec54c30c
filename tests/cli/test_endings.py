"""Exit code 1 means no. Nothing else may produce it."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from tests.support.project import COMMAND, detail
from tests.support.scripted import changing

WHAT_IF = ["fit", "--box", "gb10", "--kv-size", "1GiB", "--compute-size", "1GiB", "--weights-size"]


@pytest.mark.parametrize(
    "raised", [KeyError("slot"), MemoryError(), EOFError(), ValueError("bad \udcff byte")], ids=repr
)
def test_an_unexpected_exception_is_exit_3_with_json_and_a_saved_traceback(project, monkeypatch, raised):
    def breaking(*_, **__):
        raise raised

    monkeypatch.setattr("orchestrator.app.status.read_status", breaking)
    done = project.call("status", "--json")
    error = json.loads(done.stdout)["error"]
    assert done.returncode == 3
    assert error["cause"] == "internal_error"
    assert "in breaking" in Path(error["log"]).read_text()
    in_words = project.call("status")
    assert in_words.returncode == 3
    assert "not a verdict" in in_words.stderr
    assert "Traceback" not in in_words.stderr


def test_a_count_that_no_float_holds_is_the_servers_fault(project, scripted):
    server = scripted(answer=changing(content="several chunks", tokens=10**400))
    assert "completion_tokens" in detail(project.json("gate", *server.flags, code=1), "all_answered")


@pytest.mark.parametrize(
    ("arguments", "code"),
    [
        ([*WHAT_IF, "9GB"], 0),
        ([*WHAT_IF, "9GB", "--json"], 0),
        ([*WHAT_IF, "900GB"], 1),
        (["--help"], 0),
        (["nope"], 2),
    ],
)
def test_the_answer_stands_when_nobody_reads_it(project, arguments, code):
    reading, writing = os.pipe()
    os.close(reading)
    assert project.start(*arguments, stdout=writing, stderr=writing).wait() == code
    os.close(writing)
    assert subprocess.run(["sh", "-c", '"$@" >&- 2>&-', "sh", *COMMAND, *arguments]).returncode == code


@pytest.mark.parametrize("form", [[], ["--json"]])
def test_output_that_cannot_be_stored_is_a_failure(project, form):
    with Path("/dev/full").open("w") as full:
        assert project.start(*WHAT_IF, "9GB", *form, stdout=full).wait() == 3
