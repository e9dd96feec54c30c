import json
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec
import pytest

from orchestrator.endpoint.reply import Reply, ToolCall
from orchestrator.errors import BadInput
from orchestrator.measure import matching
from orchestrator.measure.gate.evidence import Claims
from orchestrator.measure.gate.interview import run_gate
from orchestrator.measure.gate.result import Scope
from orchestrator.measure.schemas import is_valid
from orchestrator.measure.suites.own_cases import Expect, read_cases
from orchestrator.registry.schema import GateSettings
from tests.support import fake_engine
from tests.support.project import ROOT, detail, statuses
from tests.support.scripted import prompt_of, when

CITY = {"type": "object", "required": ["city"], "properties": {"city": {"$ref": "#/$defs/t"}}}
CITY["$defs"] = {"t": {"type": "string"}}
TREE = {"type": "array", "items": {"$ref": "#"}}
SLOW_REGEX = r"^(\w+\s?)+$"
CASES = [
    {"id": "münchen", "prompt": "Capital of France?", "expect": {"contains": "Paris"}},
    {
        "messages": [{"role": "user", "content": "Capital of Peru?"}],
        "expect": {"equals": "Lima"},
        "request": {"top_k": 1},
    },
]
LINES = [json.dumps(case, ensure_ascii=False) for case in CASES]


def meets(expect, **reply):
    scorer, reply = msgspec.convert(expect, Expect), Reply(**reply)
    return scorer.read(reply) is not None and scorer.score(reply, None) == "correct"


@pytest.mark.parametrize(
    ("expect", "right", "wrong"),
    [
        ({"contains": "Paris"}, "It is Paris.", "paris"),
        ({"contains": ["a", "b"]}, "b a", "a"),
        ({"not_contains": ["x", "y"]}, "z", "y"),
        ({"not_contains": "x"}, "z", " "),
        ({"equals": "Lima"}, " Lima\n", "Lima."),
        ({"equals": {"a": 1}}, '{ "a": 1.0 }', '{"a": 2}'),
        ({"equals": 1}, "1", "true"),
        ({"regex": r"^\d{3}$"}, "123", "1234"),
        ({"equals": {"a": True}}, '{"a": true}', '{"a": 1}'),
        ({"json_schema": {"type": "number"}}, "1", "NaN"),
        ({"number": 4}, "2 plus 2 is 4", "4 or 5"),
        ({"number": 0.5}, "It is .5 m long.", "5"),
        ({"number": 0}, "0", "none"),
        ({"number": 4}, "(4)", "1/4"),
        ({"number": 1e-15}, "1e-15", "2e-15"),
        ({"json_schema": TREE}, "[[], [[]]]", "[[1]]"),
        ({"json_schema": {"const": {"$ref": "text"}}}, '{"$ref": "text"}', "{}"),
        ({"number": 42}, "About 42%.", "42.1"),
        ({"number": 3.14, "tolerance": 0.01}, "3.15", "3.16"),
        ({"number": 1e6, "tolerance": "1%"}, "$1.01 million", "1,020,000"),
        ({"json_schema": CITY}, '{"city": "Oslo"}', '{"city": 3}'),
        ({"contains": "a", "not_contains": "b"}, "a", "ab"),
    ],
    ids=str,
)
def test_each_expectation_can_be_met_and_missed(expect, right, wrong):
    assert meets(expect, content=right)
    assert not meets(expect, content=wrong)


@pytest.mark.parametrize(
    ("expect", "reply", "words"),
    [
        ({"regex": SLOW_REGEX}, "a" * 60 + "!", "the regex took over 0.2 s"),
        ({"json_schema": {"not": {"pattern": SLOW_REGEX}}}, f'"{"a" * 60}!"', "the json_schema took over 0.2 s"),
        ({"json_schema": {"uniqueItems": True}}, json.dumps([{"a": n} for n in range(20_000)]), "took over"),
        ({"json_schema": {"not": {"multipleOf": 0.5}}}, "1e400", "could not be applied to this reply ("),
        ({"json_schema": {"multipleOf": 0.5}}, "[" * 100_000, "could not be applied to this reply (RecursionError"),
    ],
    ids=["regex", "pattern", "unique", "overflow", "deep"],
)
def test_a_reply_that_cannot_be_judged_is_a_miss_that_says_so(monkeypatch, expect, reply, words):
    if "took over" in words:  # the others must end by their own error, however slow the machine is
        monkeypatch.setattr(matching, "_LIMIT_S", 0.2)
    with ThreadPoolExecutor() as other_thread:
        assert not other_thread.submit(meets, expect, content=reply).result()
    assert words in msgspec.convert(expect, Expect).read(Reply(content=reply))


@pytest.mark.parametrize("reply", ["[" * 100_000, "9" * 100_000, "1e400"], ids=["deep", "long", "large"])
def test_json_that_python_cannot_hold_equals_nothing(reply):
    assert not meets({"equals": 1}, content=reply)
    assert not meets({"tool_call": "f"}, tool_calls=[ToolCall("f", reply)])


def doubling(levels):
    parts = {str(level): {"allOf": [{"$ref": f"#/$defs/{level + 1}"}] * 2} for level in range(levels)}
    return {"$ref": "#/$defs/0", "$defs": parts | {str(levels): {"type": "number"}}}


@pytest.mark.parametrize(
    ("expect", "words"),
    [
        ({"json_schema": doubling(30)}, "against over 10,000 schemas"),
        ({"json_schema": {"not": {"$ref": "#"}}}, "round in a circle"),
        ({"json_schema": {"items": {"$dynamicRef": "http://127.0.0.1:9/s"}}}, "is not in it"),
        ({"json_schema": {"items": {"$recursiveRef": "http://127.0.0.1:9/s"}}}, "not a usable schema"),
        ({"json_schema": {"pattern": "a{99999999999}"}}, "too large"),
        ({"json_schema": json.loads('{"not":' * 400 + "{}" + "}" * 400)}, "nested too deeply"),
        ({"regex": "(" * 2000 + ")" * 2000}, "regex is not valid"),
    ],
    ids=["doubling", "circle", "dynamic", "recursive", "repeat", "deep", "deep regex"],
)
def test_what_could_never_be_judged_is_refused_when_the_file_is_read(tmp_path, expect, words):
    (tmp_path / "cases.jsonl").write_text(json.dumps({"prompt": "a", "expect": expect}))
    with pytest.raises(BadInput, match=words):
        read_cases((tmp_path / "cases.jsonl",))


@pytest.mark.parametrize("draft", ["04", "07"])
def test_a_schema_of_an_older_draft_is_used(draft):
    schema = {
        "$schema": f"http://json-schema.org/draft-{draft}/schema#",
        "definitions": {"text": {"type": "string"}},
        "properties": {"city": {"anyOf": [{"$id": "#city", "allOf": [{"$ref": "#/definitions/text"}]}]}},
        "additionalProperties": False,
    }
    assert meets({"json_schema": schema}, content='{"city": "Oslo"}')
    assert not meets({"json_schema": schema}, content='{"city": 3}')


def test_reasoning_is_no_answer_and_a_cut_reply_proves_no_absence():
    assert not meets({"contains": "Paris"}, reasoning="Paris")
    assert meets({"contains": "Paris"}, content="Paris, which", finish_reason="length")
    assert not meets({"not_contains": "Lyon"}, content="Paris, or", finish_reason="length")


@pytest.mark.parametrize(
    ("made", "is_met"),
    [
        (ToolCall("weather", '{"city": "Oslo", "unit": "C"}'), True),
        (ToolCall("weather", '{"city": "Lima"}'), False),
        (ToolCall("climate", '{"city": "Oslo"}'), False),
        (ToolCall("weather", '{"city": "Oslo"'), False),
        (ToolCall("weather", '{"city": "Oslo"}', arguments_were_text=False), False),
    ],
)
def test_an_expected_call(made, is_met):
    assert meets({"tool_call": {"name": "weather", "arguments": {"city": "Oslo"}}}, tool_calls=[made]) == is_met


@pytest.mark.parametrize(
    "saved",
    [
        "\r\n".join(LINES).encode("utf-8-sig"),
        ("\n\n" + "\n \n".join(LINES) + "\n\n").encode(),
        "\r".join(LINES).encode("utf-16"),
        "\n".join(LINES).encode("cp1252"),
        json.dumps(CASES).encode(),
        json.dumps(CASES, indent=2).encode("utf-8-sig"),
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, saved):
    (plain := tmp_path / "plain.jsonl").write_text("\n".join(LINES))
    (other := tmp_path / "other.jsonl").write_bytes(saved)
    assert list(read_cases((other,)).values()) == list(read_cases((plain,)).values())


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ('{"prompt": "a", "expect": {"contains": "b"}', "not JSON"),
        ('{"prompt": "a", "expect": {"contain": "b"}}', "Did you mean contains?"),
        ('{"promt": "a", "expect": {"contains": "b"}}', "Did you mean prompt?"),
        ('{"prompt": "a"}', "expect"),
        ('{"prompt": "a", "expect": {}}', "could not fail"),
        ('{"prompt": "a", "expect": {"contains": ""}}', "expect.contains"),
        ('{"prompt": "a", "expect": {"contains": []}}', "expect.contains"),
        ('{"expect": {"contains": "b"}}', "either prompt or messages"),
        ('{"messages": [{"content": "a"}], "expect": {"contains": "b"}}', "role"),
        ('{"prompt": "a", "expect": {"regex": "("}}', "regex is not valid"),
        ('{"prompt": "a", "expect": {"number": NaN}}', "not JSON"),
        ('{"prompt": "a", "expect": {"tolerance": 1}}', "needs a number"),
        ('{"prompt": "a", "expect": {"json_schema": {"type": "text"}}}', "not a usable schema"),
        ('{"prompt": "a", "expect": {"json_schema": {"$ref": "http://127.0.0.1:9/s"}}}', "is not in it"),
        ('{"prompt": "a", "expect": {"tool_call": "f"}}', "offers no tools"),
        ('{"prompt": "a", "expect": {"contains": "b"}, "request": {"model": "c"}}', "cannot set model"),
        ('{"prompt": "a", "expect": {"json_schema": {"name": "s", "schema": {}}}}', "is no keyword"),
        ('{"prompt": "a", "expect": {"contains": "a", "contains": "b"}}', "given twice"),
        (r'{"prompt": "a", "expect": {"regex": "\bcat"}}', "backspace"),
        (LINES[0], "is taken"),
        ("7", "object"),
    ],
)
def test_a_bad_line_is_named_before_any_load(project, line, words):
    fake_engine.install(project)
    (project.path / "cases.jsonl").write_text("\n".join([LINES[0], "", line, LINES[1]]))
    error = project.error("gate", "fake", "--suite", "cases.jsonl", code=2)
    assert "cases.jsonl:3: " in error["message"]
    assert words in error["message"] + error["hint"]
    assert not project.state.exists()


@pytest.mark.parametrize("verb", ["gate", "eval"])
def test_a_pipe_is_refused_before_any_load(project, verb):
    fake_engine.install(project)
    os.mkfifo(project.path / "cases.jsonl")  # nothing writes to it, so opening it would hang
    error = project.error(verb, "fake", "--suite", "cases.jsonl", code=2)
    assert error["cause"] == "bad_suite"
    assert "cases.jsonl is a pipe or a device, not a regular file" in error["message"]
    assert error["hint"] == "Save the cases to a file, and name that file."
    assert not project.state.exists()


def test_a_link_to_a_suite_is_read_and_a_folder_or_a_missing_file_is_named(tmp_path):
    (tmp_path / "cases.jsonl").write_text(LINES[0])
    (tmp_path / "link.jsonl").symlink_to("cases.jsonl")
    assert list(read_cases((tmp_path / "link.jsonl",))) == ["münchen"]
    with pytest.raises(BadInput, match="is a folder"):
        read_cases((tmp_path,))
    with pytest.raises(BadInput, match=r"Cannot read the suite .*absent"):
        read_cases((tmp_path / "absent",))


@pytest.fixture
def parisian(project, scripted):
    (project.path / "cases.jsonl").write_text("\n".join(LINES))
    return scripted(answer=when(lambda body: "Capital" in prompt_of(body), content="Paris", finish_reason="stop"))


def test_a_failure_shows_the_case_what_was_expected_and_what_came(project, parisian):
    gate = project.json("gate", *parisian.flags, "--suite", "cases.jsonl", "--advisory", "accuracy", code=1)
    assert detail(gate, "suite").splitlines() == [
        "1 of 2 cases of cases.jsonl are met (score: 50%, floor: 100%)",
        "cases.jsonl:2: 'Capital of Peru?'",
        '  expected {"equals": "Lima"}',
        "  got 'Paris'",
    ]
    assert gate["items"] == 0
    assert parisian.bodies[-1]["top_k"] == 1


def gate_with_floor(server, folder, floor, *, with_suite=True):
    suites = (folder / "cases.jsonl",) if with_suite else ()
    settings = GateSettings(suites=suites, min_suite_score=floor, request_timeout_s=2)
    gate = run_gate(server.endpoint, Claims(), settings, scope=Scope(exercises=("suite",), documents="none"))
    return gate, next(check for check in gate.checks if check.name == "suite")


@pytest.mark.parametrize(("floor", "status"), [(0, "pass"), (0.5, "pass"), (0.51, "fail")])
def test_a_floor_makes_the_suite_a_score(project, parisian, floor, status):
    gate, check = gate_with_floor(parisian, project.path, floor)
    assert check.status == status
    assert f"(score: 50%, floor: {floor:.0%})" in check.detail
    assert gate.suite_cases == {"münchen": True, "cases.jsonl:2": False}
    assert ("suite" in gate.waived) == (floor == 0)


def test_a_floor_of_zero_waives_nothing_when_there_is_no_suite(project, parisian):
    gate, check = gate_with_floor(parisian, project.path, 0, with_suite=False)
    assert check.status == "skipped"
    assert "suite" not in gate.waived


@pytest.mark.parametrize(("fault", "words"), [(400, "requests that failed: 1"), ("hang", "stopped answering: 1")])
def test_no_floor_excuses_a_request_that_fails(project, scripted, fault, words):
    (project.path / "cases.jsonl").write_text("\n".join(LINES))
    server = scripted(answer=when(lambda body: "France" in prompt_of(body), content="Paris", fault=fault))
    gate, check = gate_with_floor(server, project.path, 0)
    assert check.status == "fail"
    assert words in check.detail
    assert gate.suite_cases == {"münchen": False, "cases.jsonl:2": False}


@pytest.mark.parametrize("shows_tools", [False, True])
def test_a_template_that_drops_tools_is_named_before_any_case_is_asked(puppet, shows_tools):
    tools = [{"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}]
    case = {"id": "call", "prompt": "Call f.", "tools": tools, "expect": {"tool_call": "f"}}
    (puppet.path / "cases.jsonl").write_text(f"{LINES[0]}\n{json.dumps(case)}")
    template = "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}assistant:"
    if shows_tools:
        template = (ROOT / "tests/support/chatml-tools.jinja").read_text()
    (puppet.path / "t.jinja").write_text(template)
    flags = ["tiny-nothink", "--suite", "cases.jsonl", "--set", "chat_template_file=t.jinja"]
    if shows_tools:
        assert puppet.json("eval", *flags)["items"] == 2
        return

    error = puppet.error("eval", *flags, code=1)
    assert "does not show tools" in error["message"]
    assert "1 of 2; the first is call" in error["message"]
    assert "chat_template_file" in error["hint"]
    gate = puppet.json("gate", *flags, "--set", "gate.min_suite_score=0", code=1)
    assert (statuses(gate)["suite"], detail(gate, "suite")) == ("fail", error["message"])
    assert gate["suite_failures"] == []


def test_eval_scores_them_and_will_not_resume_on_a_changed_file(project, parisian):
    flags = [*parisian.flags, "--suite", "cases.jsonl"]
    found = project.json("eval", *flags)
    assert [found[key] for key in ("suite", "items", "correct")] == ["own cases", 2, 1]
    assert [failure["id"] for failure in found["failures"]] == ["cases.jsonl:2"]
    assert "got 'Paris'" in project.run("eval", *flags).stdout
    (project.path / "cases.jsonl").write_text(LINES[0])
    assert project.error("eval", *flags, "--resume", code=2)["cause"] == "configuration_changed"


def test_an_entrys_suites_lie_beside_its_registry(project):
    gate = {"prompt_tokens": 900, "advisory": ["chat_template"], "suites": ["sums.jsonl"]}
    fake_engine.install(project, gate=gate, system_prompt="Be exact.")
    (project.path / "sums.jsonl").write_text('{"prompt": "What is 2 + 2?", "expect": {"number": 4}}')
    assert project.entry("fake").gate.suites == (project.path / "sums.jsonl",)
    (model,) = project.json("smoke", "fake", "--full")["models"]
    assert statuses(model["gate"])["suite"] == "pass"
    assert model["eval"]["suite"] == "extract-full"
    evaluated = project.json("eval", "fake")
    assert evaluated["correct"] == evaluated["items"] == 1
    assert Path(evaluated["run_dir"], "fake/eval-rows.jsonl").exists()


def test_a_price_is_a_multiple_of_a_cent():
    assert is_valid("0.07", {"multipleOf": 0.01})
    assert not is_valid("0.075", {"multipleOf": 0.01})
