"""Exit code 0, and the word "passed", say no more than was shown."""

import pytest

from tests.support import fake_engine
from tests.support.gating import check, gate
from tests.support.project import free_port
from tests.support.scripted import changing, is_item, is_recall, prompt_of, when

pytestmark = pytest.mark.usefixtures("short_fidelity")


@pytest.fixture
def fake(project):
    fake_engine.install(project, "instant")
    return project


def test_a_model_that_says_9_to_everything_fails_though_accuracy_is_waived(scripted):
    for waiver in ({"advisory": ("accuracy",)}, {"min_accuracy": 0}):
        result = gate(scripted(answer=changing(content="9")), keep_going=True, **waiver)
        assert {"recall", "multi_turn"} <= set(result.blockers)
        assert result.waived == ["accuracy"]
        assert "accuracy" not in result.proven


def test_each_waiver_covers_the_check_that_it_names(scripted):
    server = scripted(answer=when(is_recall, content="9"))
    assert gate(server, advisory=("accuracy", "prompt_cache")).blockers == ["recall"]
    assert gate(server, advisory=("recall",)).waived == ["recall"]


def test_a_document_whose_answers_are_cut_off_does_not_drop_out_of_accuracy(scripted):
    def is_about_apple(body):
        return is_item(body) and "Apple" in prompt_of(body)

    result = gate(scripted(answer=when(is_about_apple, content="", finish_reason="length")), max_truncated=11)
    assert result.blockers == ["accuracy"]
    assert "11 answers were cut off" in check(result, "accuracy").detail


def test_a_waiver_travels_into_the_list_and_the_exports(fake):
    fake_engine.behave(fake, {"--alias": {"miscounts": True}})
    fake.model("fake", gate={"prompt_tokens": 900, "advisory": ["accuracy"]})
    fake.run("smoke", "fake")
    assert fake.json("list")["models"][0]["last_gate"]["waived"] == ["accuracy"]
    for command in ("list", "export --to preset", "export --to llama-swap"):
        assert "with accuracy waived" in fake.run(*command.split()).stdout


def test_gpu_layers_with_no_gpu_do_not_fit_and_a_forced_load_fails_the_check(real):
    real.model("tiny", n_gpu_layers=999, env={"GGML_VK_VISIBLE_DEVICES": ""})
    fit = real.json("fit", "tiny", "--set", "cache_type_k=f16", code=1)
    assert "no GPU" in fit["shortfall"]
    assert {option["verdict"] for option in fit["kv_types"]} == {"no"}
    assert "n_gpu_layers = 0" in real.error("serve", "tiny", code=1)["hint"]
    real.run("serve", "tiny", "--force")
    assert "on the CPU" in real.json("status", "--check", code=3)["servers"][0]["problem"]


def test_a_load_that_misses_its_gpu_is_stopped(real, tiny):
    """The real server with no dry run beside it. Where no layers are asked for, only its log can tell."""
    (real.path / "llama-server").symlink_to(f"{tiny.bin_dir}/llama-server")
    real.engine("cpu", bin_dir=real.path)
    real.model("tiny", n_gpu_layers=999, env={"GGML_VK_VISIBLE_DEVICES": ""})
    real.run("fit", "tiny", code=1)
    real.model("tiny", n_gpu_layers=None, env={"VK_ICD_FILENAMES": "/nowhere"})
    assert real.error("serve", "tiny", code=3)["cause"] == "cpu_fallback"
    assert real.processes() == []


def test_a_check_that_could_not_be_made_is_not_exit_0(fake, elsewhere):
    fake.run("status", "--check", code=3)
    fake.model("fake", api_key_env="MY_KEY")
    fake.env["MY_KEY"] = "made-up"
    fake.run("serve", "fake")
    fake.run("status", "--check")
    fake_engine.install(elsewhere)
    assert "none was checked" in elsewhere.run("status", "--check", code=3).stdout
    del fake.env["MY_KEY"]
    assert "MY_KEY" in fake.json("status", "fake", "--check", code=3)["servers"][0]["problem"]


@pytest.mark.parametrize("names", [["fake", "b"], []])
def test_an_export_that_would_lose_a_model_leaves_the_old_file_alone(fake, names):
    fake.model("b", extends="fake", port=free_port())
    fake.run("smoke", "fake", "b")
    export = ["export", *names, "--to", "llama-swap", "-o", "live.yaml"]
    fake.run(*export)
    before = (fake.path / "live.yaml").read_text()
    fake.model("b", ubatch_size=64)
    done = fake.json(*export, code=1)
    assert (done["exported"], done["missing"]) == ([], ["b"])
    assert (fake.path / "live.yaml").read_text() == before
    assert fake.json("export", "fake", "--to", "llama-swap", "-o", "live.yaml")["exported"] == ["fake"]


@pytest.mark.parametrize("values", ["64", "64,"], ids=["alone", "beside the control's own value"])
def test_a_trial_that_is_too_noisy_to_tell_is_inconclusive(fake, values):
    fake_engine.behave(fake, {"-ub 64": {"decode": [6, 3]}})
    before = fake.registry_path.read_text()
    short = ["--lengths", "256", "--output-tokens", "8", "--repeats", "2", "--goal", "decode"]
    found = fake.json("trial", "fake", "--vary", f"ubatch_size={values}", *short, "--apply", code=1)
    assert found["variants"][0]["verdict"] == "inconclusive"
    assert fake.registry_path.read_text() == before


def test_a_run_that_judged_nothing_or_overlooked_its_gate_is_no_pass(fake):
    fake_engine.behave(fake, {"--alias": {"miscounts": True}})
    fake.run("eval", "fake")
    assert fake.json("status")["runs"][0]["passed"] is None
    assert "eval: finished" in fake.run("status").stdout
    assert fake.json("runs")["runs"][0]["models"][0]["passed"] is None
    fake.run("run", "fake", "--ignore-gate", "--", "true")
    assert [run["passed"] for run in fake.json("status")["runs"]] == [False]


def test_stop_reaches_another_projects_server_only_with_all(fake, elsewhere):
    fake.run("serve", "fake")
    assert elsewhere.json("stop")["stopped"] == []
    assert "--all" in elsewhere.error("stop", "fake", code=2)["hint"]
    fake_engine.install(elsewhere)
    assert "Still running: fake" in elsewhere.run("stop", "fake").stdout
    fake.run("status", "fake", "--check")
    assert elsewhere.json("stop", "fake", "--all")["stopped"] == ["fake"]
