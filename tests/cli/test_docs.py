"""The manual, held to the code."""

import json
import re
import shlex
import shutil
import subprocess
import sys

import msgspec
import pytest

from orchestrator.causes import Cause
from orchestrator.measure.bench_rows import BenchRow
from orchestrator.measure.probe import DIMENSIONS
from orchestrator.registry.schema import EngineSettings, EntrySettings, GateSettings
from tests.engines.test_vllm_argv import QWEN3_8B
from tests.support import fake_engine
from tests.support.filings import annual_report
from tests.support.models import dense_model
from tests.support.project import ROOT, load_registry

pytestmark = pytest.mark.usefixtures("short_fidelity")

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SOURCE = "".join(path.read_text() for path in (ROOT / "orchestrator").rglob("*.py"))
VARIABLES = set(re.findall(r"LOCAL_LLM_\w+", SOURCE)) - {"LOCAL_LLM_ENDPOINT_RECORD"}  # we set that one, for `run`


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.mark.parametrize(
    ("heading", "table"),
    [("Model keys", EntrySettings), ("The gate table", GateSettings), ("Engine keys", EngineSettings)],
)
def test_the_registry_reference_has_every_key_with_its_default(heading, table):
    section = (ROOT / "docs/registry.md").read_text().partition(f"## {heading}")[2].partition("\n## ")[0]
    documented = dict(re.findall(r"^\| `(\w+)` \| (?:`(.*?)`|unset) \|", section, re.MULTILINE))
    documented = {key: default for key, default in documented.items() if key not in ("extends", "unset")}
    defaults = {field.name: field.default for field in msgspec.structs.fields(table)}
    assert documented == {key: json.dumps(v) if isinstance(v, str | int | float) else "" for key, v in defaults.items()}


def test_every_cause_has_one_row_in_troubleshooting_and_no_row_has_another():
    first_cells = re.findall(r"^\| (`.*?) \|", (ROOT / "docs/troubleshooting.md").read_text(), re.MULTILINE)
    documented = re.findall(r"`(.*?)`", " ".join(first_cells))
    assert "does_not_fit" in documented
    assert sorted(documented) == sorted(cause.value for cause in Cause)


@pytest.mark.parametrize(
    ("page", "names", "known_name"),
    [
        ("registry", VARIABLES, "LOCAL_LLM_CACHE_DIR"),
        ("benchmark", BenchRow.__struct_fields__, "ttft_ms"),
        ("probe", DIMENSIONS, "spec_speedup"),
    ],
    ids=["variables", "fields", "dimensions"],
)
def test_every_variable_field_and_dimension_is_documented(page, names, known_name):
    assert known_name in names
    text = (ROOT / f"docs/{page}.md").read_text()
    assert [name for name in names if f"`{name}`" not in text] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere_and_registries_load(page, tmp_path):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        headings = re.findall(r"^#+ (.*)", (page.parent / (target or page.name)).read_text(), re.MULTILINE)
        assert anchor in ["", *(heading.lower().replace(" ", "-").rstrip("?") for heading in headings)]
    assert not re.findall(r"^.*\| \|.*\n(?!\| ---)", page.read_text(), re.MULTILINE), "an empty cell"
    for example in blocks(page, "toml"):
        (tmp_path / "example.toml").write_text(example)
        registry = load_registry(tmp_path / "example.toml")
        assert registry.entries or registry.boxes


@pytest.fixture
def stand_ins(project, hub):
    """The shipped registries, with a scripted engine and small files behind the names of the large models."""
    fake_engine.install(project)
    project.env |= {"LOCAL_LLM_LLAMA_BIN_DIR": str(project.path / "fake-bin"), "FAULT": "instant"}
    for name in ("models.toml", "models.halo.toml"):
        text = (ROOT / name).read_text().replace("drop_page_cache = true\n", "")
        (project.path / name).write_text(text)
    (weights,), config = dense_model(project.path), project.path / "config.json"
    for model in load_registry(project.registry_path).entries.values():
        hub.publish(model.repo, {model.file or f"m-{model.quant}.gguf": weights})
    config.write_text(json.dumps(QWEN3_8B))
    hub.publish("Qwen/Qwen3-8B", {"config.json": config, "model.safetensors": weights})
    hub.publish("unsloth/Qwen3-14B-GGUF", {"m-Q4_K_M.gguf": weights})
    (project.path / "report.htm").write_bytes(annual_report())
    (project.path / "cases.jsonl").write_text(blocks(ROOT / "docs/suites.md", "json")[0])
    (project.path / "config.yaml").write_text(blocks(ROOT / "docs/moving-in.md", "yaml")[0])
    shutil.copytree(ROOT / "cards", project.path / "cards")
    return project


@pytest.mark.slow
@pytest.mark.xdist_group("the shipped ports")
@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if "\norchestrator " in "\n" + "".join(blocks(page, "sh"))],
    ids=lambda page: page.name,
)
def test_the_commands_on_a_page_run_in_order(stand_ins, page):
    for line in "".join(blocks(page, "sh")).splitlines():
        if line.startswith("orchestrator "):
            stand_ins.run(*shlex.split(line, comments=True)[1:])


@pytest.mark.slow
@pytest.mark.xdist_group("the shipped ports")
def test_the_python_example_runs(stand_ins, monkeypatch):
    for name, value in stand_ins.env.items():
        monkeypatch.setenv(name, value)
    (example,) = blocks(ROOT / "docs/api.md", "python")
    assert " True 0.9" in subprocess.check_output([sys.executable, "-c", example], cwd=stand_ins.path, text=True)
