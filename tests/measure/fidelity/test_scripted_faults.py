"""The check against a made-up model, for faults that no flag of a real server causes."""

from contextlib import closing

import pytest

from orchestrator.endpoint.client import Client
from orchestrator.endpoint.facts import read_facts
from orchestrator.errors import Refused
from orchestrator.measure.fidelity import measure_baseline, write_baseline
from orchestrator.measure.gate.evidence import Claims
from orchestrator.progress import SILENT
from tests.support.gating import check, gate
from tests.support.scripted import ScriptedServer
from tests.support.scripted_model import ScriptedModel, chat_format


@pytest.fixture
def serve(scripted):
    def start(routes=None, ctx=8192, **model):
        return scripted(extra=ScriptedModel(**model).routes | (routes or {}), slots=1, ctx=ctx)

    return start


def recorded(server, folder):
    configuration = {"weights": "old.gguf", "ctk": "-ctk f16"}
    with Client(server.endpoint) as client:
        write_baseline(folder / "b.json", measure_baseline(client, read_facts(client), 6000, configuration, SILENT))
    return str(folder / "b.json")


@pytest.fixture(scope="module")
def baseline(tmp_path_factory):
    with closing(ScriptedServer(extra=ScriptedModel().routes)) as server:
        return recorded(server, tmp_path_factory.mktemp("baseline"))


@pytest.mark.parametrize(
    ("noise", "status", "said"),
    [
        (lambda step: 0.05, "pass", "times the floor of 0.0025"),
        (lambda step: 0.165, "warn", "the same top token at"),
        (lambda step: 0.5, "fail", "perplexity"),
        (lambda step: 0.33 * (step.depth > 4000), "fail", "depth 5,"),
        (lambda step: 0.5 * step.is_decoding, "fail", "prefill: 0.0000"),
        (lambda step: 0.5 * (not step.is_decoding), "fail", "decode: 0.0000"),
    ],
    ids=["sound", "doubtful", "broken", "deep only", "decoding only", "prefill only"],
)
def test_the_verdict_follows_the_noise(serve, baseline, noise, status, said):
    result = gate(serve(noise=noise), baseline=baseline)
    assert check(result, "fidelity").status == status
    assert said in check(result, "fidelity").detail
    assert result.passed is (status != "fail")
    assert ("fidelity to 5," in " ".join(result.proven)) is (status == "pass")
    assert result.items == (0 if status == "fail" else 22)


def test_a_noisy_box_raises_its_own_floor_and_one_that_is_all_noise_is_no_baseline(serve, tmp_path):
    baseline = recorded(serve(noise=lambda step: 0.2, seed=1), tmp_path)
    sound = gate(serve(noise=lambda step: 0.2), baseline=baseline)
    assert sound.fidelity.mean_kl > 0.02
    assert check(sound, "fidelity").status == "pass"
    assert gate(serve(noise=lambda step: 1), baseline=baseline).blockers == ["fidelity"]
    with pytest.raises(Refused, match="differs from itself"):
        recorded(serve(noise=lambda step: 1), tmp_path)


def test_max_kl_takes_the_place_of_the_floor_and_the_changes_are_named(serve, baseline):
    lossy = serve(noise=lambda step: 0.3)
    claims = Claims(configuration={"weights": "old.gguf", "ctk": "-ctk q4_0"})
    allowed, too_far = (check(gate(lossy, claims, baseline=baseline, max_kl=kl), "fidelity") for kl in (0.1, 0.02))
    assert (allowed.status, too_far.status) == ("pass", "fail")
    assert "changed: -ctk f16 to -ctk q4_0" in too_far.detail
    many = Claims(configuration={"weights": "old.gguf"} | {flag: f"-{flag} 1" for flag in "abcdefg"})
    said = check(gate(lossy, many, baseline=baseline), "fidelity").detail
    assert "without -ctk f16, with -a 1, with -b 1, with -c 1, with -d 1, and 3 more" in said


def test_another_tokenizer_is_refused_by_name(serve, baseline):
    claims = Claims(configuration={"weights": "new.gguf"})
    result = gate(serve(vocabulary=1), claims, baseline=baseline, max_kl=10)
    assert result.blockers == ["fidelity"]
    assert "new.gguf has another tokenizer than the baseline's old.gguf" in check(result, "fidelity").detail


def test_a_changed_template_is_a_diff_and_a_changed_date_is_none(serve, tmp_path):
    def dated(day):
        return serve(template=lambda body: f"Today is {day}.\n{chat_format(body)}")

    baseline = recorded(dated("25 Dec 2026"), tmp_path)
    assert check(gate(dated("3 Jan 2027"), baseline=baseline), "fidelity").status == "pass"
    changed = check(gate(serve(), baseline=baseline), "fidelity")
    assert changed.status == "warn"
    assert "\n-Today is [date].\\n\n <user>" in changed.detail


def test_a_server_that_never_decodes_one_token_proves_nothing_about_decoding(serve, baseline):
    complete = ScriptedModel().routes["/completion"]
    result = gate(serve({"/completion": lambda body: complete(body) | {"timings": {"prompt_n": 5}}}), baseline=baseline)
    assert check(result, "fidelity").status == "warn"
    assert "decoding was not tested" in check(result, "fidelity").detail
    assert "decode:" not in check(result, "fidelity").detail


def listing(*first, rest=-9, count=20):
    top = [{"id": id_, "logprob": logprob} for id_, logprob in enumerate([*first, *[rest] * (count - len(first))])]
    return {"completion_probabilities": [top[0] | {"top_logprobs": top}]}


@pytest.mark.parametrize(
    "routes",
    [
        {"/completion": None},
        {"/tokenize": None},
        {"/completion": {"content": "text alone"}},
        {"/completion": listing(None, None)},
        {"/completion": listing(0, rest=-1e30)},
        {"/completion": listing(21.5, 19.0)},
        {"/completion": listing(-0.1, -0.1)},
        {"/completion": listing(-1, -2, count=10)},
        {"/completion": listing(-1, -2) | {"timings": {"prompt_n": 6000}}},
    ],
    ids=["no route", "no tokenizer", "none", "NaN", "after sampling", "logits", "over one", "too few", "no cache"],
)
def test_a_server_without_usable_probabilities_is_unknown(serve, baseline, routes):
    result = gate(serve(routes), baseline=baseline, max_kl=10)
    assert check(result, "fidelity").status == "unknown"
    assert not result.passed


def test_a_shorter_context_is_judged_on_what_it_holds_and_says_so(serve, baseline):
    result = gate(serve(ctx=4096), baseline=baseline)
    assert result.fidelity.positions + result.fidelity.positions_left_out > result.fidelity.positions > 100
    assert "positions lie beyond this context" in check(result, "fidelity").detail


def test_with_no_baseline_it_is_skipped_unless_required(serve):
    assert "fidelity" in gate(serve()).untested
    assert gate(serve(), require=("fidelity",)).blockers == ["fidelity"]
