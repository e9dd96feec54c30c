"""Whatever a file or a command holds, it becomes an entry that keeps its flags, or is refused with a reason."""

import os
import re
import shlex
from pathlib import Path

import pytest
import yaml
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from orchestrator.configs import llama_swap_export
from orchestrator.configs.commands import server_command_of
from orchestrator.configs.drafts import Drafts
from orchestrator.configs.formats import parse_config
from orchestrator.configs.original import Original, entry_name
from orchestrator.configs.shell import shell_words
from orchestrator.engines.target import Target
from orchestrator.errors import BadInput
from tests.configs.test_import import PRESET, SWAP
from tests.support.flags import meaning
from tests.support.project import load_registry

FUZZ = settings(max_examples=200, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
RECIPE = """model: o/m
container: img
defaults: {n: 2, c: {a: [1, true]}}
env: {A: $HOME}
command: vllm serve {model} -tp {n} --speculative-config '{c}' --x.y=1 --max-model-len 1k"""
PIECES = st.sampled_from([*"\n'\"\\{}[]:#;$*&-= \0", "${", "<<: ", "- ", "\\ud800", "~x/", "1e999", "-1", "[]", "{}"])
WORDS = [
    "-m",
    "-hf",
    "-md",
    "-hfd",
    "--mmproj",
    "-c",
    "-np",
    "-ngl",
    "-fa",
    "--port",
    "--temp",
    "--rpc",
    "--spec-type",
    "--api-key",
    "--chat-template-file",
    "--chat-template-kwargs",
    "--model",
    "--speculative-config",
    "--speculative-config.model",
    "-tp",
    "--max-model-len",
    "--kv-cache-dtype",
    "-p",
    "-v",
    "-e",
    "--mount",
    "--entrypoint",
    "--network",
    "o/r",
    "o/r:q",
    "a.gguf",
    "/a:/b",
    "/b/c",
    "~no",
    "0",
    "-1",
    "inf",
    "nan",
    "1.5",
    "{}",
    "[]",
    '{"method":[]}',
    ":",
    "=",
    ",",
    "llama.cpp",
    "vllm/vllm",
    "serve",
    "type=bind,src=/a,dst=/b",
    "draft-mtp",
]
STARTS = ["llama-server -m a.gguf", "llama-server", "vllm serve o/m", "vllm serve", "docker run", "sh -c"]
SOUND_FLAGS = {
    "llama-server -m a.gguf": [
        "-c 512",
        "--ctx-size=64",
        "-np 2",
        "-ngl 9",
        "-fa on",
        "--temp 0.5",
        "-ot a=CPU",
        "--mlock",
    ],
    "vllm serve o/m": [
        "-tp 2",
        "--max-model-len 4096",
        "--kv-cache-dtype fp8",
        "--enforce-eager",
        "--seed=1",
        "--x.y=1",
    ],
}
# These name weights, which a launch spells in its own way, or hold a secret, which is never copied.
RESPELLED = {"-m", "--model", "--hf-repo", "-md", "--hf-repo-draft", "--mmproj", "--api-key", "--hf-token"}
# These values are launched as others that mean the same. `meaning` gives a flag with no value as True or False.
SAME_VALUES = {
    ("-fa", "False"): "on",
    ("--load-mode", "True"): "none",
    ("--load-mode", "False"): "mmap",
    ("--rpc", "False"): None,
    ("--max-model-len", "1k"): 1000,
}


def assert_is_a_reason(text):
    assert re.match(r"\S+ .*\w", text, re.DOTALL), text
    assert "models.toml:" not in text  # no line of the registry was written


def assert_keeps_the_flags(project, original, entry):
    command = server_command_of(original, project.path)
    given = meaning(command.arguments, command.kind)
    launched = meaning(Target(entry).engine.invocation(None, None, None).ranks[0].arguments, command.kind)
    for flag in given.keys() - RESPELLED:
        if not re.match(r"--?\w", flag):  # it is no flag, and so is kept as a word after another
            continue
        value = SAME_VALUES.get((flag, str(given[flag])), given[flag])
        as_a_path = os.path.normpath(project.path / str(value))
        assert launched.get(flag) in (value, as_a_path), flag


def draft_all(project, originals):
    """Return the entries that the originals became, having checked each entry and each refusal."""
    drafts = Drafts(load_registry(project.registry_path), project.path)
    drafted = []
    names = set()
    for number, original in enumerate(originals):
        original = replace(original, name=entry_name(f"{number}{original.name}"))
        try:
            names.update(drafts.add(original).models)
        except BadInput as error:
            assert_is_a_reason(error.message)
        else:
            drafted.append(original)
    entries = drafts.write(save=False).entries
    assert entries.keys() == names
    for original in drafted:
        assert_keeps_the_flags(project, original, entries[original.name])
    return entries


@FUZZ
@given(
    st.sampled_from([SWAP, PRESET, RECIPE]),
    st.lists(st.tuples(st.floats(0, 1), st.integers(0, 12), PIECES | st.text(max_size=3)), max_size=3),
)
def test_a_damaged_file(project, text, edits):
    project.engine("cpu")
    for where, length, piece in edits:
        at = int(where * len(text))
        text = text[:at] + piece + text[at + length :]
    try:
        entries = parse_config(text, project.path / "recipe.yaml").entries
    except BadInput as error:
        assert_is_a_reason(error.message)
        assert error.hint or error.cause == "not_importable"
        return
    for entry in entries:
        if not isinstance(entry, Original):
            assert_is_a_reason(entry.reason)
    draft_all(project, [entry for entry in entries if isinstance(entry, Original)])


@FUZZ
@given(st.sampled_from(STARTS), st.lists(st.sampled_from(WORDS) | st.text(max_size=4), max_size=8))
def test_any_command(project, start, words):
    project.engine("cpu")
    draft_all(project, [Original(name="m", words=[*start.split(), *words])])


@pytest.mark.parametrize("start", SOUND_FLAGS)
@settings(FUZZ, max_examples=50)
@given(data=st.data())
def test_a_sound_command_is_never_refused(project, start, data):
    project.engine("cpu")
    flags = data.draw(st.lists(st.sampled_from(SOUND_FLAGS[start]), max_size=6))
    assert list(draft_all(project, [Original(name="m", words=" ".join([start, *flags]).split())])) == ["0m"]


@FUZZ
@given(
    st.lists(st.lists(PIECES | st.sampled_from(["${PORT}", "${env.HOME}", "é"]), max_size=6).map("".join), max_size=12)
)
def test_text_stays_text_on_its_way_through_llama_swap(words):
    argv = ["llama-server", *words, "--port", "0"]
    model = {"name": "m", "model_id": "m", "host": "::", "guard": None, "system_prompt": None}
    table = llama_swap_export.table_of(
        llama_swap_export.Swappable(server=llama_swap_export.Start(argv, {}), remarks=words, api_key_env=None, **model)
    )
    text = llama_swap_export.file_text([], {"m": table})
    assert parse_config(text, Path("swap.yaml")).entries[0].words == argv
    assert str(yaml.safe_load(text)).count("${") == 2  # the port, in the command and in the proxy


@FUZZ
@given(st.lists(st.text("ab $`;#'\"", max_size=5), min_size=1, max_size=4))
def test_a_quoted_shell_command_is_its_words(words):
    assert shell_words(shlex.join(words)) == words
