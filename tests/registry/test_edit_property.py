"""Registries in every spelling that TOML has, edited through the verbs: nothing else may change."""

import json
import tempfile
import tomllib
from pathlib import Path

import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from orchestrator.errors import BadInput
from orchestrator.registry import edit
from orchestrator.registry.source import Source
from tests.support.models import dense_model
from tests.support.project import Project, load_registry

NAMES = ["a", "b", "qwen3", "qwen3.5-27b", "m-1", "a_b"]
PIECES = ['"', '"""', "'", "'''", "#", "\\", "\n", " ", "[models.z]", "\n[models.a]\n", "\nport = 1\n", "é", "x"]
texts = st.lists(st.sampled_from(PIECES), max_size=6).map("".join)


@st.composite
def strings(draw):
    """One text in any of the four forms that can hold it."""
    text = draw(texts)
    long_basic = text.replace("\\", "\\\\").replace('"""', '""\\"')
    forms = [json.dumps(text), f'"""\n{long_basic}"""', f'"""\\\n   {long_basic.lstrip()}"""']
    if "'''" not in text:
        forms.append(f"'''\n{text}'''")
    if "'" not in text and "\n" not in text:
        forms.append(f"'{text}'")
    return draw(st.sampled_from(forms))


@st.composite
def registries(draw):
    """Its text with WEIGHTS for each file, and the comments inside each entry. Those under None are in none."""
    comments = {None: []}

    def comment(owner):
        if not draw(st.booleans()):
            return ""
        text = f"# {sum(map(len, comments.values()))}: {draw(texts)}".replace("\n", " ").strip()
        comments.setdefault(owner, []).append(text)
        return f" {text}"

    names = draw(st.lists(st.sampled_from(NAMES), min_size=2, max_size=5, unique=True))
    blocks, later = [], []
    for name in names:
        key = draw(st.sampled_from([name, f'"{name}"', f"'{name}'"]))
        lines = [f"[models.{key}]{comment(name)}", f"system_prompt = {draw(strings())}{comment(name)}", comment(name)]
        if draw(st.booleans()):
            lines.append(f"ctx_size = 4096{comment(name)}")
        if draw(st.booleans()):
            lines.append(f'extra_args = [{comment(name)}\n  "--tags", {draw(strings())},{comment(name)}\n]')
        lines.append(f"file = 'WEIGHTS'{comment(name)}")
        gate = draw(st.sampled_from(["none", "dotted", "inline", "below", "at the end"]))
        lines += {"dotted": ["gate.max_tokens = 9"], "inline": ["gate = { max_tokens = 9 }"]}.get(gate, [])
        blocks.append("\n".join(lines))
        if gate in ("below", "at the end"):
            (blocks if gate == "below" else later).append(f"[models.{key}.gate]\nmax_tokens = 9{comment(name)}")
        if draw(st.booleans()):
            blocks.append(f"[engines.e{len(blocks)}]\nversion = '1'{comment(None)}")
    gaps = st.sampled_from(["\n", "\n\n"])
    text = "".join(f"{comment(None)}{draw(gaps)}{block}{draw(gaps)}" for block in blocks + later) + comment(None)
    return text, names, comments


def entries(path):
    return {
        name: (model.system_prompt, model.ctx_size, model.extra_args, model.gate)
        for name, model in load_registry(path).entries.items()
    }


@settings(max_examples=50, phases=[Phase.generate], suppress_health_check=list(HealthCheck))
@given(registries(), st.sampled_from(["\n", "\r\n"]), st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]), st.data())
def test_add_apply_and_remove_lose_no_other_entry_and_no_comment(tmp_path, registry, newline, encoding, data):
    text, names, comments = registry
    project = Project(Path(tempfile.mkdtemp(dir=tmp_path)))
    path, weights = project.registry_path, tmp_path / "dense-Q8_0.gguf"
    if not weights.exists():
        dense_model(tmp_path)
    text = text.replace("WEIGHTS", str(weights))
    tomllib.loads(text)
    path.write_bytes(text.replace("\n", newline).encode(encoding))
    expected = entries(path)
    assert sorted(expected) == sorted(names)

    def assert_all_else_is_kept():
        assert entries(path) == expected
        saved = path.read_bytes().decode(encoding)
        assert "\n" not in saved.replace(newline, "")
        assert [one for group in comments.values() for one in group if one.lstrip("# ") not in saved] == []

    project.run("add", "new", "--file", weights, "--no-twin")
    expected["new"] = entries(path)["new"]
    assert_all_else_is_kept()

    changed = data.draw(st.sampled_from(names))
    project.run("fit", changed, "--ctx", "2048", "--memory", "16GiB", "--apply")
    edit.set_values(load_registry(path), changed, {"extra_args": ["-v"], "sampling": {"temp": 0.5}})  # as `trial` does
    expected[changed] = (expected[changed][0], 2048, ("-v",), expected[changed][3])
    assert_all_else_is_kept()

    removed = data.draw(st.sampled_from(names))
    printed = project.json("remove", removed)["toml"]
    del expected[removed]
    own = comments.pop(removed, [])
    assert_all_else_is_kept()
    assert [one for one in own if one.lstrip("# ") not in printed + path.read_bytes().decode(encoding)] == []


def test_nothing_is_added_to_models_that_are_one_inline_table(project):
    project.registry_path.write_text('models = { a = { repo = "o/r" } }\n')
    assert "inline table" in project.error("add", "b", "--", "llama-server -hf o/r", code=2)["message"]


def test_a_quote_in_a_prompt_does_not_take_the_later_entries_with_it(project):
    later = '# [models.old]\n# file = "old.gguf"\n\n[models.b]\nfile = "b"\n'
    prompt = """system_prompt = 'Docstrings open with \"\"\" on a line.'"""
    project.registry_path.write_text(f'# [models.older]\n[models.a]\nfile = "a"\n{prompt}\n\n{later}')
    project.run("remove", "a")
    assert project.registry_path.read_text() == f"# [models.older]\n\n{later}"
    assert load_registry(project.registry_path).entry("b").where == "models.toml:6"


@pytest.mark.parametrize("entry", ['a = { file = "a" }', 'a.file = "a"\na.port = 1'])
def test_an_entry_with_no_header_of_its_own_is_removed(project, entry):
    project.registry_path.write_text(f'[models]\n{entry}\n# about b\nb.file = "b"\n')
    project.run("remove", "a")
    assert project.registry_path.read_text() == '[models]\n# about b\nb.file = "b"\n'


@pytest.mark.parametrize(("old", "new"), [('"b"', '"c"'), ("# mine\n", ""), ('[models.b]\nfile = "b"\n', "")])
def test_an_edit_that_does_more_than_it_meant_is_not_saved(project, old, new):
    text = '# mine\n[models.a]\nfile = "a"\n[models.b]\nfile = "b"\n'
    project.registry_path.write_text(text)

    def change(_, source: Source):
        return edit.Change(source.text.replace(old, new), [("models", "a")])

    with pytest.raises(BadInput, match="is left as it is"):
        edit.edit(load_registry(project.registry_path), change)
    assert project.registry_path.read_text() == text


def test_an_entry_whose_gate_table_stands_apart_is_edited(project):
    apart = '[models.b]\nfile = "b"\n[models.a.gate]\nmax_tokens = 9\n'
    project.registry_path.write_text(f'[models.a]\nrepo = "o/r"\nfile = "a"\nextra_args = ["-x"]\n{apart}')
    edit.set_values(load_registry(project.registry_path), "a", {"extra_args": ["-v"], "file": None, "quant": "Q8_0"})
    assert (
        project.registry_path.read_text() == f'[models.a]\nrepo = "o/r"\nextra_args = ["-v"]\nquant = "Q8_0"\n{apart}'
    )
