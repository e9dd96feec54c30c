"""Whatever a file holds, it is imported, skipped or refused: never a crash, and never a registry that will not load."""

import shlex
from contextlib import suppress

import yaml
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from orchestrator.app.entries import parse_config
from orchestrator.configs import llama_swap
from orchestrator.configs.drafts import Drafts
from orchestrator.configs.original import Original, entry_name, shell_words
from orchestrator.errors import BadInput
from tests.configs.test_import import PRESET, SWAP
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


def draft_all(project, originals):
    drafts = Drafts(load_registry(project.registry_path), project.path)
    for number, original in enumerate(originals):
        with suppress(BadInput):
            drafts.add(replace(original, name=entry_name(f"{number}{original.name}")))
    assert drafts.write(save=False).entries.keys() == drafts.entries.keys()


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
        entries = parse_config(text, "recipe").entries
    except BadInput as error:
        assert error.hint or error.cause == "not_importable"
    else:
        draft_all(project, [entry for entry in entries if isinstance(entry, Original)])


@FUZZ
@given(st.sampled_from(STARTS), st.lists(st.sampled_from(WORDS) | st.text(max_size=4), max_size=8))
def test_any_command(project, start, words):
    project.engine("cpu")
    draft_all(project, [Original(name="m", words=[*start.split(), *words])])


@FUZZ
@given(
    st.lists(st.lists(PIECES | st.sampled_from(["${PORT}", "${env.HOME}", "é"]), max_size=6).map("".join), max_size=12)
)
def test_text_stays_text_on_its_way_through_llama_swap(words):
    argv = ["llama-server", *words, "--port", "0"]
    model = {"name": "m", "model_id": "m", "host": "::", "guard": None, "twin": None, "system_prompt": None}
    table = llama_swap.table_of(
        llama_swap.Swappable(server=llama_swap.Start(argv, {}), remarks=words, api_key_env=None, **model)
    )
    text = llama_swap.file_text([], {"m": table}, 1)
    assert parse_config(text, "").entries[0].words == argv
    assert str(yaml.safe_load(text)).count("${") == 2  # the port, in the command and in the proxy


@FUZZ
@given(st.lists(st.text("ab $`;#'\"", max_size=5), min_size=1, max_size=4))
def test_a_quoted_shell_command_is_its_words(words):
    assert shell_words(shlex.join(words)) == words
