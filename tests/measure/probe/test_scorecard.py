"""For each dimension, a scripted server gets it wrong and the probe says so."""

import json
import random
import subprocess
import sys
import time

import pytest
from msgspec.structs import replace

from orchestrator.endpoint.client import Client
from orchestrator.measure import speculation
from orchestrator.measure.handover import GateSummary, Handover
from orchestrator.measure.probe import DIMENSIONS, GROUPS, ProbeResult, probe_decoding
from orchestrator.measure.speculation import observe_load
from orchestrator.progress import SILENT
from orchestrator.registry.schema import GateSettings
from orchestrator.runs.records import read_record
from tests.support.scripted import prompt_of, right_answer
from tests.support.scripted_model import ScriptedModel

TOWN = {"name": "Harbourside on the Water", "population": 1200}


def handover(server, speculative="off", correct=22):
    gate = GateSummary(passed=True, corpus="builtin", items=22, correct=correct)
    return Handover(base_url=server.endpoint.base_url, model="scripted", slots=2, speculative=speculative, gate=gate)


def digits(body, alphabet="0123456789"):
    chance = random.Random(body.get("seed") if body.get("temperature") else prompt_of(body)[:9])
    return {"content": "".join(chance.choices(alphabet, k=4 * min(body["max_tokens"], 8))), "token_s": 0}


def decoder(token_s, accepted=None, change=lambda body: {}):
    def answer(body):
        timings = {"predicted_per_second": token_s and 1 / token_s}
        if accepted is not None:
            timings |= {"draft_n": 8, "draft_n_accepted": accepted}
        return digits(body) | {"timings": timings} | change(body)

    return answer


def by_the_servers_clock(batches):
    """Return these batches with the times that the server claimed, so that no stall of this machine is among them."""
    for batch in batches:
        for reply in batch.replies:
            reply.tpot_ms = 1000 / reply.server_decode_tps
    return [replace(one, wall_s=one.replies[0].completion_tokens * one.replies[0].tpot_ms / 1000) for one in batches]


def paired(scripted, on_answer, correct=22, models=(None, None)):
    arms = []
    for answer, label, model in zip((on_answer, decoder(0.006)), ("ngram", "off"), models, strict=True):
        server = scripted(answer=answer, extra=model.routes if model else {})
        with Client(server.endpoint) as client:
            record = handover(server, label, correct if label == "ngram" else 22)
            arm = observe_load(client, record, SILENT, paired=True, control_of=next(iter(arms), None))
        arm.free = by_the_servers_clock(arm.free)
        arm.grounded = by_the_servers_clock(arm.grounded)
        arm.by_streams = {streams: by_the_servers_clock(batches) for streams, batches in arm.by_streams.items()}
        arms.append(arm)
    return {
        found.name: found
        for found in (speculation.acceptance_dimension(arms[0]), *speculation.paired_dimensions(*arms))
    }


def test_good_speculation_has_no_problem(scripted):
    found = paired(scripted, decoder(0.0005, accepted=6))
    assert [(dimension.status, dimension.problem) for dimension in found.values()] == [("measured", False)] * 7
    assert found["spec_acceptance"].figures == {"acceptance_rate": 0.75, "mean_accepted_length": 4}
    assert "ngram, acceptance 75%" in found["spec_speedup"].detail
    assert found["spec_lossless"].figures["power"] > 0.5


def test_useless_speculation_is_reported_as_a_slowdown_in_every_speed_dimension(scripted):
    found = paired(scripted, decoder(0.02, accepted=0))
    assert [name for name, dimension in found.items() if not dimension.problem] == ["spec_lossless"]
    assert "a slowdown" in found["spec_speedup"].detail


@pytest.mark.parametrize(
    ("change", "correct", "lossy"),
    [
        (lambda body: {} if body.get("temperature") else {"content": "other text, in every reply"}, 22, True),
        (lambda body: digits(body, "0123") if body.get("temperature") else {}, 22, True),
        (lambda body: {}, 12, False),
    ],
    ids=["greedy", "sampled", "accuracy"],
)
def test_no_speedup_prints_without_parity(scripted, change, correct, lossy):
    found = paired(scripted, decoder(0.0005, 6, change), correct)
    assert found["spec_lossless"].problem is lossy
    assert found["spec_speedup"].status == "no-claim"
    assert found["spec_speedup"].detail[:15] == "[NOT COMPARABLE"
    assert ("first at character 0" in found["spec_lossless"].detail) == bool(found["spec_lossless"].figures["diverged"])


@pytest.mark.parametrize(
    ("speculating", "plain", "lossy"),
    [
        ({"noise": lambda step: 0.08}, {}, False),
        ({"noise": lambda step: 0.3}, {"noise": lambda step: 0.3}, False),
        ({"noise": lambda step: 1}, {}, True),
        ({"rank": lambda step: int(step.depth % 10 == 0)}, {}, True),
        ({"rank": lambda step: 25 * (step.depth == 50)}, {}, True),
    ],
    ids=["a GPU's batching", "a noisy box", "a broken kernel", "a lenient verifier", "a rare wild token"],
)
def test_greedy_replies_that_all_differ_are_judged_token_by_token(scripted, speculating, plain, lossy):
    differing = decoder(
        0.0005, 6, lambda body: {} if body.get("temperature") else {"content": "another text, each time"}
    )
    found = paired(scripted, differing, models=(ScriptedModel(**speculating), ScriptedModel(**plain, seed=1)))
    assert found["spec_lossless"].figures["diverged"] == 8
    assert found["spec_lossless"].figures["departures"] > 0
    assert found["spec_lossless"].problem is lossy
    assert found["spec_speedup"].status == ("no-claim" if lossy else "measured")


def test_a_pin_without_the_declared_method():
    assert [speculation.methods_dimension(["draft"], declared).problem for declared in ("draft", "dspark")] == [
        False,
        True,
    ]


def probe(server, name):
    with Client(server.endpoint) as client:
        return probe_decoding(client, handover(server), GateSettings(prompt_tokens=800), [name], SILENT)[0]


def town(body):
    schema = body.get("response_format", {}).get("json_schema", {}).get("schema", {"required": ["coastal"]})
    return {"content": json.dumps(TOWN | {schema["required"][-1]: True})}


def test_a_slow_grammar(scripted):
    def answer(body):
        # Where the server's own figure is the slower it counts, so only a stall of seconds could outweigh this one.
        return town(body) | {"timings": {"predicted_per_second": 2 if "response_format" in body else 1000}}

    assert probe(scripted(answer=answer), "structured_overhead").problem


@pytest.mark.alone
def test_a_slow_first_use_of_a_schema(scripted):
    seen = set()

    def compiling(body):
        time.sleep(0 if str(body) in seen else 0.3)
        seen.add(str(body))
        return town(body)

    assert probe(scripted(answer=compiling), "structured_first_use").problem
    assert not probe(scripted(answer=town), "structured_first_use").problem


def test_a_schema_that_is_ignored_or_costs_accuracy(scripted):
    ignoring = scripted(answer=lambda body: {"content": "416161000000"})
    assert probe(ignoring, "structured_quality").figures["valid"] == 0
    assert "does not enforce" in probe(ignoring, "structured_overhead").detail
    taxed = scripted(
        answer=lambda body: {"content": '{"answer": "1"}'} if "response_format" in body else right_answer(body)
    )
    found = probe(taxed, "structured_quality")
    assert found.problem
    assert found.figures == {"valid": 22, "correct_with": 0, "correct_without": 22}
    assert not probe(scripted(), "structured_quality").problem


def calling(body, arguments=json.dumps):
    prompt = prompt_of(body)
    calls = [("get_weather", {"city": city}) for city in ("Oslo", "Lima") if city in prompt]
    calls += [("book_room", {"guest": {"name": "G", "email": "e"}, "nights": 2})] * ("Book" in prompt)
    return {"tool_calls": [{"function": {"name": name, "arguments": arguments(values)}} for name, values in calls]}


@pytest.mark.parametrize(
    ("answer", "counts"),
    [
        (calling, (5, 0, 0)),
        (lambda body: calling(body, str), (1, 4, 0)),
        (lambda body: {"content": '<tool_call>{"name": "get_weather"'} if body["stream"] else calling(body), (4, 0, 1)),
    ],
)
def test_tool_calls(scripted, answer, counts):
    found = probe(scripted(answer=answer), "tool_calls")
    assert tuple(found.figures[kind] for kind in ("parsed", "malformed", "leaked")) == counts
    assert found.problem == (counts[0] < 5)


SAMPLERS = ("temperature", "top_k", "top_p", "min_p", "seed", "frequency_penalty", "presence_penalty", "logit_bias")


@pytest.mark.parametrize("ignored", [None, *SAMPLERS])
def test_a_sampler_that_is_accepted_and_ignored(scripted, ignored):
    def sampling(body):
        heard = {key: value for key, value in body.items() if key != ignored}
        greedy = (
            not heard.get("temperature")
            or 1 in (heard.get("top_k"), heard.get("min_p"))
            or heard.get("top_p", 1) < 0.01
        )
        return {
            "content": str(
                [heard.get(name) for name in SAMPLERS[5:]] if greedy else heard.get("seed", len(server.bodies))
            )
        }

    server = scripted(answer=sampling)
    verdicts = probe(server, "samplers").figures
    assert [name for name in SAMPLERS if verdicts[name] == "ignored"] == [ignored] * bool(ignored)


def test_a_url_shows_the_selected_dimensions_each_measured_or_with_its_reason(project, scripted):
    server = scripted(answer=decoder(0, accepted=4))
    found = project.json("probe", *server.flags, "--only", "speculation,tools")["dimensions"]
    assert [dimension["name"] for dimension in found] == [*GROUPS["speculation"], "tool_calls"]
    assert [d["name"] for d in found if d["status"] == "measured"] == ["spec_acceptance", "tool_calls"]
    assert "relaunch" in found[0]["detail"]
    drawn = project.run("probe", *server.flags, "--only", "tools").stdout
    assert [name for name in DIMENSIONS if name in drawn] == ["tool_calls"]


def test_with_no_selection_all_thirteen_are_shown(project, scripted):
    found = project.json("probe", *scripted(answer=decoder(0, accepted=4)).flags)["dimensions"]
    assert len(found) == 13
    assert [dimension["name"] for dimension in found] == list(DIMENSIONS)


def test_a_stored_scorecard_with_placeholders_opens_without_them(tmp_path):
    dimensions = [
        {"name": "tool_calls", "status": "measured", "detail": "5 parsed", "samples": 5},
        {"name": "samplers", "status": "no-claim", "detail": "not selected"},
    ]
    (tmp_path / "probe.json").write_text(json.dumps({"format": 1, "model": "m", "dimensions": dimensions}))
    stored = read_record(tmp_path / "probe.json", ProbeResult)
    assert [dimension.name for dimension in stored.selected] == ["tool_calls"]


def test_importing_the_probe_and_the_reports_loads_no_slow_library():
    modules = "orchestrator.measure.speculation, orchestrator.measure.suites.filings, orchestrator.reports.page"
    code = f"import sys, {modules}; print(sorted({{'numpy', 'lxml', 'markdown_it'}} & sys.modules.keys()))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "[]\n"
