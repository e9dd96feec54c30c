"""The key `aliases`: what each engine is given, what an import keeps, and who inherits it."""

import httpx
import pytest

from orchestrator.engines.llama_cpp.argv import server_flags
from orchestrator.engines.llama_cpp.build import Build
from orchestrator.errors import BadInput
from orchestrator.registry.schema import entry_fingerprint, portable_fingerprint
from tests.support.builds import ON_BOTH_BUILDS, use_build
from tests.support.flags import shown
from tests.support.project import load_registry, reference, statuses

SWAP = """
models:
  org/coder:
    cmd: llama-server --port ${PORT} -m a.gguf -a inner
    aliases: [gpt-4o, "a,b"]
    filters:
      setParamsByID:
        "${MODEL_ID}-nothink": &quiet {chat_template_kwargs: {enable_thinking: false}}
        quick: *quiet
"""


@pytest.fixture
def engines(project):
    project.engine("cpu", conda="llama.cpp ==9222 cpu*")
    project.engine("vllm", kind="vllm", pip="vllm==0.32.0")
    return project


@pytest.mark.parametrize(
    ("command", "aliases"),
    [
        ("vllm serve acme/tiny", ["acme/tiny"]),
        ("vllm serve --model acme/tiny --served-model-name m", []),
        ("vllm serve acme/tiny --served_model_name=old", ["old"]),
        ("vllm serve acme/tiny --served-model-name old m older --port 9", ["old", "older"]),
        ("llama-server -hf acme/tiny", []),
        ("llama-server -hf acme/tiny -a old,m --alias older", ["old", "older"]),
        ("LLAMA_ARG_ALIAS=old llama-server -hf acme/tiny", ["old"]),
    ],
)
def test_an_added_command_keeps_the_names_that_it_answered_to(engines, command, aliases):
    engines.run("add", "m", "--", *command.split())
    entry = engines.entry("m")
    assert list(entry.aliases) == aliases
    assert not entry.extra_args
    assert engines.target("m").knobs.model_id == "m"
    if command.startswith("vllm"):
        assert " ".join(["--served-model-name", "m", *aliases, "--"]) in " ".join(shown(engines, "m"))


def test_a_routers_names_are_kept_and_one_that_cannot_be_is_noted(engines):
    (engines.path / "swap.yaml").write_text(SWAP)
    (engines.path / "models.ini").write_text("[org/repo:Q4]\nalias = small\n")
    (imported,) = engines.json("import", "swap.yaml")["entries"]
    assert engines.entry("org-coder").aliases == ("org/coder", "gpt-4o", "inner")
    assert engines.entry("org-coder-nothink").aliases == ("org/coder-nothink", "quick")
    assert any("'a,b' cannot be an alias" in note for note in imported["notes"])
    (name,) = engines.json("import", "models.ini")["imported"]
    assert engines.entry(name).aliases == ("org/repo:Q4", "small")


def test_the_reference_recipe_keeps_its_name(engines):
    (name,) = engines.json("import", reference("imports/01-served-name.yaml"))["imported"]
    assert f"--served-model-name {name} acme/tiny-8b --" in " ".join(shown(engines, name))


def test_aliases_outlast_an_override_and_pass_to_no_other_entry(project):
    project.model("m", file="m.gguf", aliases=["old"])
    project.model("child", extends="m")
    assert project.target("m", port=9).entry.aliases == ("old",)
    assert project.entry("child").aliases == project.entry("m-nothink").aliases == ()
    (project.path / "other.toml").write_text('[defaults]\naliases = ["old"]\n')
    with pytest.raises(BadInput, match="cannot be a default"):
        load_registry(project.path / "other.toml")


def test_a_new_alias_needs_a_new_server_and_no_new_verdict(project):
    project.model("m", file="m.gguf")
    before = project.entry("m")
    project.model("m", aliases=["old"])
    assert entry_fingerprint(project.entry("m")) != entry_fingerprint(before)
    assert portable_fingerprint(project.entry("m")) == portable_fingerprint(before)


@pytest.mark.parametrize("alias", ["", "a,b", "--port", " a", "a\nb"])
def test_a_name_that_an_engine_would_misread_is_refused(project, alias):
    project.model("m", file="m.gguf", aliases=[alias])
    with pytest.raises(BadInput, match="cannot be an alias"):
        project.entry("m")


def test_a_build_that_takes_one_name_gets_the_entrys_own(project):
    project.model("m", file="m.gguf", aliases=["old"])
    older = Build("-a,    --alias STRING                   set alias for model name (to be used by REST API)")
    assert server_flags(project.entry("m"), None, older).get("--alias") == "m"


@ON_BOTH_BUILDS
def test_a_real_server_that_reports_an_alias_is_still_known_as_the_entry(puppet, build):
    use_build(puppet, build)
    puppet.model("tiny", aliases=["acme/Old", "zeta"])
    puppet.run("serve", "tiny")
    (listed,) = httpx.get(f"http://127.0.0.1:{puppet.port}/v1/models").json()["data"]
    assert (listed["id"], listed["aliases"]) == ("acme/Old", ["acme/Old", "tiny", "zeta"])
    assert statuses(puppet.json("gate", "tiny"))["model_identity"] == "pass"
    puppet.run("status", "tiny", "--check")
