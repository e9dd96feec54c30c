"""An adapter or a projector that cannot go with the weights is refused by its header, and the engine agrees."""

import pytest

from tests.support import fake_engine
from tests.support.builds import ON_BOTH_BUILDS, use_build
from tests.support.models import adapter, dense_model, write_sparse

WRONG_FILES = [
    ({"mmproj": "other.gguf"}, "bad_projector", "other.gguf is not a projector"),
    ({"extra_args": "--lora other.gguf"}, "bad_adapter", "other.gguf is not an adapter"),
    ({"extra_args": "--lora peft.safetensors"}, "bad_adapter", "peft.safetensors is not a GGUF file"),
    ({"extra_args": "--lora-scaled right.gguf:1,qwen.gguf:0.5"}, "bad_adapter", "for qwen3, and the weights are llama"),
    ({"extra_args": "--lora wide.gguf"}, "bad_adapter", "a model of another size"),
]
KEYED = {"api_key_env": "MY_KEY"}  # an old build may reach into a folder only behind a key
MISSING_PATHS = [
    ({"extra_args": "--path pub", **KEYED}, "missing_file", "pub, which --path names, is not there"),
    ({"extra_args": "--slot-save-path other.gguf", **KEYED}, "missing_file", "the folder"),
    ({"chat_template_file": "no.jinja"}, "missing_file", "no.jinja, which --chat-template-file names"),
    ({"env": {"LLAMA_ARG_UI_CONFIG_FILE": "no.json"}}, "missing_file", "no.json, which --ui-config-file names"),
]


def write_files(folder):
    dense_model(folder, "other")
    (folder / "peft.safetensors").write_bytes(bytes(64))
    adapter(folder / "right.gguf")
    adapter(folder / "qwen.gguf", architecture="qwen3")
    adapter(folder / "wide.gguf", width=512)
    write_sparse(folder / "projector.gguf", "clip", {}, {"mm.0.weight": (32, 32)})
    write_sparse(folder / "both.gguf", "llama", {}, {"v.patch_embd.weight": (32, 32)})


def use_real_engine(real, build, **keys):
    write_files(real.path)
    use_build(real, build)
    real.model("m", engine="cpu", file=dense_model(real.path, vocabulary=1024)[0], ctx_size=256, port=real.port, **keys)


@pytest.mark.parametrize(("keys", "cause", "words"), WRONG_FILES + MISSING_PATHS)
def test_a_wrong_file_is_refused_before_any_load(project, monkeypatch, keys, cause, words):
    monkeypatch.setenv("MY_KEY", "a-long-enough-key")
    write_files(project.path)
    fake_engine.install(project, **keys)
    error = project.error("serve", "fake", code=2)
    assert error["cause"] == cause
    assert words in error["message"]
    assert not list(project.state.rglob("server.log"))
    assert project.error("fit", "fake", code=2) == error
    assert project.error("fit", "fake", "--box", "gb10", code=2) == error


@pytest.mark.parametrize(
    ("keys", "options"),
    [
        ({"mmproj": "projector.gguf", "extra_args": "--lora right.gguf"}, []),
        ({"mmproj": "both.gguf"}, []),
        ({"extra_args": "--log-file new.log -lcd new.bin"}, []),
        ({"mmproj": "other.gguf", "extra_args": "--no-mmproj"}, []),
        ({"extra_args": "--control-vector other.gguf"}, []),
        ({"extra_args": "--lora other.gguf"}, ["--force"]),
    ],
)
def test_what_an_engine_may_take_is_left_to_it(project, keys, options):
    write_files(project.path)
    fake_engine.install(project, **keys)
    project.run("serve", "fake", *options)


@ON_BOTH_BUILDS
def test_the_real_server_loads_an_adapter_that_passes(real, build):
    use_real_engine(real, build, extra_args="--lora right.gguf")
    assert "answers /health" in real.error("serve", "m", code=3)["message"]  # it loads, but can spell no prompt


@pytest.mark.current
@pytest.mark.parametrize(("keys", "cause", "words"), WRONG_FILES)
def test_the_real_server_refuses_the_same_files(real, keys, cause, words):
    """Its logger may not have written the reason when it ends, and the error must then say that."""
    use_real_engine(real, "current", **keys)
    error = real.error("serve", "m", "--force", code=3)
    assert error["cause"] == cause or "stops short" in error["hint"]


def test_a_crash_on_an_adapter_is_named_or_said_to_have_lost_its_reason(real):
    """b9222 crashes here, and on a busy machine before its logger has written anything about the adapter."""
    use_real_engine(real, "b9222", extra_args="--lora wide.gguf")
    error = real.error("serve", "m", "--force", code=3)
    assert error["cause"] == "bad_adapter" or "stops short" in error["hint"]
