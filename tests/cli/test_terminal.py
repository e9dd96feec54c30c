import json
import os
import pty
import subprocess
from contextlib import suppress

import pytest

from tests.support import fake_engine
from tests.support.project import COMMAND, ROOT


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("smok", "smoke"),
        ("show", "NAME"),
        ("show qwen3-8", "Did you mean qwen3-8b?"),
        ("stop qwen3-8", "Did you mean qwen3-8b?"),
        ("fit --box gb1 --weights-size 1GB", "Did you mean gb10?"),
        ("fit", "--weights-size"),
        ("gate --url 127.0.0.1:1 --model m", "http://"),
        ("gate qwen3-8b --reasoning off", "registry"),
        ("bench qwen3-8b --lengths 1K,big", "128K"),
        ("bench qwen3-8b --streams 0", "1 to 256"),
        ("probe qwen3-8b --only sampler", "samplers?"),
        ("compare a b", "Cannot read"),
        ("log absent.log", "Cannot read"),
        ("smoke --resume", "no such smoke run"),
        ("list --registry absent.toml", "Cannot read"),
        ("add x --repo o/r", "orchestrator init"),
    ],
)
def test_an_ordinary_mistake_is_explained_in_text_and_in_json(project, line, expected):
    assert expected in project.run(*line.split(), code=2).stderr
    assert {"cause", "message", "hint"} <= json.loads(project.run(*line.split(), "--json", code=2).stdout)[
        "error"
    ].keys()


def test_init_then_add_gives_an_entry_a_twin_a_port_and_a_card(project):
    project.run("init")
    project.run("init", code=2)
    added = project.json("add", "new-7b", "--repo", "org/New-7B-GGUF:Q4_K_M")
    assert project.registry_path.read_text().startswith((ROOT / "models.toml").read_text())
    listed = project.json("list")["models"]
    assert [model["name"] for model in listed if model["port"] == added["port"]] == ["new-7b", "new-7b-nothink"]
    assert (project.path / "cards/new-7b.md").read_text().startswith("# new-7b")


def in_a_terminal(project, *arguments, **env):
    ours, theirs = pty.openpty()
    plain = {name: value for name, value in os.environ.items() if "COLOR" not in name}
    with subprocess.Popen(
        [*COMMAND, *arguments],
        cwd=project.path,
        env=plain | {"TERM": "xterm", "COLUMNS": "80"} | env,
        stdout=theirs,
        stderr=theirs,
    ):
        os.close(theirs)
        output = b""
        with suppress(OSError):
            while data := os.read(ours, 4096):
                output += data
    os.close(ours)
    return output.decode()


def test_colour_only_in_a_terminal_and_never_with_no_color(project):
    what_if = ["fit", "--box", "gb10", "--weights-size", "90GB", "--kv-size", "1GiB", "--compute-size", "1GiB"]
    assert "\x1b[32m" in in_a_terminal(project, *what_if)
    assert "\x1b[3" not in in_a_terminal(project, *what_if, NO_COLOR="1")
    assert "\x1b" not in project.run(*what_if).stdout


def test_a_note_clears_the_live_line_before_it_prints(project):
    fake_engine.install(project)
    assert "\x1b[2Kfake: ready in" in in_a_terminal(project, "serve", "fake")


def test_the_shell_completes_verbs_and_model_names(project):
    def complete(words):
        project.env |= {
            "_ORCHESTRATOR_COMPLETE": "complete_bash",
            "COMP_WORDS": words,
            "COMP_CWORD": str(words.count(" ")),
        }
        return project.run_apart().stdout.split()

    assert complete("orchestrator sm") == ["smoke"]
    assert complete("orchestrator serve gpt") == ["gpt-oss-120b", "gpt-oss-20b"]


@pytest.mark.parametrize("code_page", ["cp1252", "cp437", "ascii"])
def test_a_legacy_code_page_gets_a_bar_and_no_question_marks(project, code_page):
    project.env["PYTHONIOENCODING"] = code_page
    sizes = ["--box", "gb10", "--weights-size", "60GB", "--kv-size", "9GiB", "--compute-size", "9GiB"]
    printed = project.start("fit", *sizes, text=False).communicate()[0].decode(code_page)
    assert "?" not in printed
    assert len(set(printed.splitlines()[2])) == 6  # four parts, what is free, and the limit
