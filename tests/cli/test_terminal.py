import json
import os
import pty
import re
import subprocess
import sys
from contextlib import suppress

import pytest

from orchestrator.cli.main import _VERBS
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
        ("fit --kv-size 1GB", "--weights-size"),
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
    starter = project.registry_path.read_text()
    added = project.json("add", "new-7b", "--repo", "org/New-7B-GGUF:Q4_K_M")
    assert project.registry_path.read_text().startswith(starter)
    listed = project.json("list")["models"]
    assert [model["name"] for model in listed if model["port"] == added["port"]] == ["new-7b", "new-7b-nothink"]
    assert (project.path / "cards/new-7b.md").read_text().startswith("# new-7b")


def in_a_terminal(project, *arguments, program=COMMAND, **env):
    reader, terminal = pty.openpty()
    plain = {name: value for name, value in os.environ.items() if "COLOR" not in name}
    with subprocess.Popen(
        [*program, *arguments],
        cwd=project.path,
        env=plain | {"TERM": "xterm", "COLUMNS": "80"} | env,
        stdout=terminal,
        stderr=terminal,
    ):
        os.close(terminal)
        output = b""
        with suppress(OSError):
            while data := os.read(reader, 4096):
                output += data
    os.close(reader)
    return output.decode()


def test_colour_only_in_a_terminal_and_never_with_no_color(project):
    what_if = ["fit", "--box", "gb10", "--weights-size", "90GB", "--kv-size", "1GiB", "--compute-size", "1GiB"]
    assert "\x1b[32m" in in_a_terminal(project, *what_if)
    assert "\x1b[3" not in in_a_terminal(project, *what_if, NO_COLOR="1")
    assert "\x1b" not in project.run(*what_if).stdout


def test_a_note_clears_the_live_line_before_it_prints(project):
    fake_engine.install(project)
    assert "\x1b[2Kfake: ready in" in in_a_terminal(project, "serve", "fake")


SHOW_PROGRESS = """
import time
from orchestrator.cli.output import show_progress

with show_progress() as progress:
    progress.working("fetching [red]weights", 1, 4)
    time.sleep(1.5)
    progress.working("waiting for it")
    time.sleep(1)
"""


def test_progress_is_a_bar_in_a_terminal_and_plain_lines_in_a_log(project):
    program = [sys.executable, "-c", SHOW_PROGRESS]
    drawn = in_a_terminal(project, program=program, NO_COLOR="1", PYTHONPATH=str(ROOT))
    assert re.search(r"0:00:01 ━━━ +fetching \[red\]weights", drawn)  # a quarter of twelve cells
    assert re.search(r"0:00:00 \S.* waiting for it", drawn)  # the clock starts again
    logged = subprocess.run(program, capture_output=True, text=True, cwd=ROOT).stderr
    assert re.fullmatch(r"  fetching \[red\]weights \[25%, \d\.\d s\]", logged.splitlines()[0])


def test_add_refuses_any_kind_beside_a_command(project):
    project.run("init")
    refused = project.run("add", "x", "--kind", "chat", "--", "llama-server", "-hf", "o/r", code=2)
    assert "Give only --engine before --." in refused.stderr


def test_smoke_says_its_figures_in_plain_words(project):
    fake_engine.install(project)
    printed = project.run("smoke", "fake").stdout
    assert "Not tested: " in printed
    assert re.search(r"Proven: recall at [\d,]+ tokens, an answer of [\d,]+ tokens", printed)
    assert re.search(r"Longest prompt proven +Cache reuse +Answered.*\nfake +PASS +[\d,]+ +9\d% +22/22", printed)


def test_the_help_gives_each_verb_one_line(project):
    project.env["COLUMNS"] = "80"
    sections = project.run("--help").stdout.partition("The four jobs:\n")[2]
    assert re.findall(r"^  +(\S+)", sections, re.MULTILINE) == list(_VERBS)
    options = re.findall(r"^  (--[\w-]+)", project.run("gate", "--help").stdout, re.MULTILINE)
    assert options[-2:] == ["--spend", "--self-hosted"]


@pytest.mark.parametrize(
    "line", ["--help", "gate --help", "list", "fit --box gb10 --weights-size 9GB --kv-size 1GB --compute-size 1GB"]
)
def test_a_quick_command_imports_no_slow_library(project, line):
    project.env["PYTHONPROFILEIMPORTTIME"] = "1"
    imported = set(re.findall(r"\| +(\w+)$", project.run_apart(*line.split()).stderr, re.MULTILINE))
    assert "typer" in imported
    assert imported & {"httpx", "numpy", "gguf", "yaml", "lxml", "jsonschema", "huggingface_hub", "tenacity"} == set()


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
