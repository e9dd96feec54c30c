from pathlib import Path

import msgspec
import pytest
from msgspec.structs import asdict, replace

from orchestrator.app.project import vocabulary
from orchestrator.registry.load import resolve
from orchestrator.registry.schema import entry_fingerprint
from orchestrator.registry.source import Source

TEXT = """
[engines.pinned]
git = "https://example.com/llama.cpp"
commit = "abc1234"
cmake_args = ["-DGGML_CUDA=ON"]

[models.bare]
file = "bare.gguf"

[models.full]
engine = "pinned"
repo = "org/model"
quant = "Q4_K_M"
port = 8081
ctx_size = 0
mmap = false
reasoning = "on"
env = { GGML_CUDA_NO_PINNED = "1" }
extra_args = "--keep 4"
sampling = { temp = 0.6 }
speculative = { method = "ngram" }
gate = { min_accuracy = 0.9, advisory = ["accuracy"] }
"""


def entry(name, text=TEXT):
    return resolve(Source(Path("/srv/llm/models.toml"), text), vocabulary()).entry(name)


@pytest.mark.parametrize(
    ("name", "of_a_server", "of_a_run"),
    [
        ("bare", "b14623af330102eb", "88086ae0ed72cf0c"),
        ("full", "ddc154b247553036", "560f41e5cbe829c7"),
        ("full-nothink", "5aaeee82723dd062", "39a3a5ab5530837b"),
    ],
)
def test_fingerprints_are_those_of_release_e939082(name, of_a_server, of_a_run):
    assert entry_fingerprint(entry(name)) == of_a_server
    assert entry_fingerprint(entry(name), with_gate=True) == of_a_run


def with_a_new_key(table, default, value):
    kind = type(table)
    wider = msgspec.defstruct(kind.__name__, [("new", object, default)], bases=(kind,), frozen=True, kw_only=True)
    return wider(**asdict(table), new=value)


@pytest.mark.parametrize("default", [None, 0, True, 2.5, "auto", ("a",)])
@pytest.mark.parametrize("inner_table", [None, "gate", "sampling", "speculative", "engine_spec"])
def test_a_new_key_counts_only_once_it_is_set(default, inner_table):
    model = entry("full")

    def fingerprint(value):
        if inner_table is None:
            return entry_fingerprint(with_a_new_key(model, default, value), with_gate=True)
        inner = with_a_new_key(getattr(model, inner_table), default, value)
        return entry_fingerprint(replace(model, **{inner_table: inner}), with_gate=True)

    assert fingerprint(default) == entry_fingerprint(model, with_gate=True)
    assert fingerprint("something else") != fingerprint(default)


def test_moving_an_entry_changes_nothing():
    assert entry_fingerprint(entry("full", "# moved\n" + TEXT)) == entry_fingerprint(entry("full"))
