"""What the real llama-server does with coding agents' requests, on small templates that each have one fault."""

import json

import pytest

from orchestrator.app.clients import stand_in
from orchestrator.endpoint.client import Client
from orchestrator.endpoint.facts import ServerFacts
from orchestrator.endpoint.reply import Endpoint
from orchestrator.errors import BadInput
from orchestrator.measure.clients.examine import examine
from orchestrator.measure.clients.own_tools import OwnTool, read_tools, with_own_tools
from orchestrator.measure.clients.profile import client_names, load_profile, load_profiles, tool_name
from tests.support.builds import ON_BOTH_BUILDS, use_template
from tests.support.project import reference
from tests.support.puppet import use_puppet

TOOLS = "{% for tool in tools or [] %}{{ tool | tojson }}\n{% endfor %}"
CALLS = """{% for call in message.tool_calls or [] %}<tool_call>
{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}
</tool_call>{% endfor %}"""
SCHEMA = {"type": "object", "properties": {"key": {"type": "string"}}}
UNANCHORED = {"type": "object", "properties": {"key": {"type": "string", "pattern": "[a-z]+"}}}


def template(keeps="true", start=TOOLS, each="", end=""):
    """ChatML that writes the messages for which `keeps` holds."""
    turn = "<|im_start|>{{ message.role }}\n" + each + "{{ message.content or '' }}" + CALLS + "<|im_end|>\n"
    turns = "{% for message in messages %}{% if " + keeps + " %}" + turn + "{% endif %}{% endfor %}"
    return start + turns + end + "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"


def standing_in(project, text, build="b9222"):
    use_template(project, text, build)
    return stand_in(project.target("tiny"))


def examined(project, text, *names):
    with standing_in(project, text) as standing:
        return [standing.examine(load_profile(name)) for name in names]


def kinds(examination):
    return [problem.kind for problem in examination.problems]


@pytest.mark.parametrize("name", client_names())
def test_a_profile_goes_through_a_call_of_its_reading_tool_and_every_text_is_filled(name):
    profile = load_profile(name)
    opening, with_result, with_user = (request.fields[profile.dialect.turns_field] for request in profile.requests())
    assert with_user[: len(with_result)] == with_result
    assert with_result[: len(opening)] == opening
    assert f'"name": "{profile.reading_tool.name}"' in json.dumps(with_result[len(opening) :])
    assert {profile.reading_tool.name, *profile.optional_tools} <= set(map(tool_name, profile.tools))
    assert "<" not in json.dumps([request.fields for request in profile.requests() + profile.requests_aside()])
    assert {"the tool call", "the tool's result", "assistant message 1"} <= {part.label for part in profile.parts()}


def test_a_misspelt_client_is_refused():
    with pytest.raises(BadInput, match="Did you mean codex"):
        load_profiles(["codx"])


def test_a_sound_template_takes_all_four_and_their_openings_are_near_the_real_ones(real):
    real_tokens = {"claude-code": 12_700, "codex": 6_100, "opencode": 7_800, "pi": 1_500}
    for examination in examined(real, template(), *real_tokens):
        assert examination.opening_tokens == pytest.approx(real_tokens[examination.name], rel=0.12)
        if examination.name == "codex":
            assert (examination.verdict, kinds(examination)) == ("degraded", ["dropped_tool"])
            assert "message_user, multi_agent_v1, goals and web_search" in examination.problems[0].detail
        else:
            assert (examination.verdict, examination.problems) == ("works", [])


def test_a_template_that_raises_is_quoted_and_spares_the_clients_that_do_not_trip_it(real):
    strict = "{% if message.role == 'system' and not loop.first %}{{ raise_exception('Too late.') }}{% endif %}"
    claude, codex, pi = examined(real, template(each=strict), "claude-code", "codex", "pi")
    for examination in (claude, codex):
        assert (examination.verdict, kinds(examination)) == ("broken", ["refused"])
        assert examination.problems[0].detail.endswith("first request: HTTP 400, from the template: Too late.")
    assert pi.verdict == "works"


@pytest.mark.parametrize(
    ("keeps", "name", "lost"),
    [
        ("loop.first or message.role != 'system'", "claude-code", "system message 1"),
        ("loop.first or message.role != 'system'", "codex", "developer message 2"),
        ("not message.tool_calls", "claude-code", "the tool call"),
        ("message.role != 'tool'", "pi", "the tool's result"),
        ("message.role != 'tool' or loop.last", "opencode", "the tool's result"),
        ("message.role != 'tool' or not loop.last", "opencode", "the tool's result"),
    ],
)
def test_a_message_that_is_dropped_in_any_turn_is_named(real, keeps, name, lost):
    (examination,) = examined(real, template(keeps), name)
    assert examination.verdict == "broken"
    assert examination.problems[0].kind == "dropped_message"
    assert examination.problems[0].detail.endswith(f"lacks {lost}.")


def test_a_refused_title_only_degrades_a_client(real):
    twice = "message.role == 'user' and loop.index0 and messages[loop.index0 - 1].role == 'user'"
    strict = "{% if " + twice + " %}{{ raise_exception('Take turns.') }}{% endif %}"
    (examination,) = examined(real, template(each=strict), "opencode")
    assert (examination.verdict, kinds(examination)) == ("degraded", ["refused_side_request"])


def test_a_template_that_shows_no_tools_or_only_some_breaks_a_client(real):
    (examination,) = examined(real, template(start=""), "pi")
    assert (examination.verdict, kinds(examination)) == ("broken", ["dropped_tool"])
    picky = TOOLS.replace("or []", "or [] if tool.function.name != 'bash'")
    (examination,) = examined(real, template(start=picky), "pi")
    assert (examination.verdict, examination.problems[0].detail) == ("broken", "The prompt lacks these tools: bash.")


@pytest.mark.parametrize(
    ("sound", "sly", "words"),
    [
        ("tools or []", "(tools or [])[:3]", "lacks these tools: write."),
        ("tools or []", "tools or [] if tool.function.name != 'read'", "lacks these tools: read."),
        ("tool | tojson", "tool.function.name ~ tool.function.description", "not show a tool's parameters."),
        ("tool | tojson", "tool.function.parameters | tojson", "or not what they do."),
        (
            "message.content or ''",
            "(message.content or '')[:2000]",
            "piece of developer message 1 and the tool's result.",
        ),
        ("message.content or ''", "(message.content or '').split('\\n')[0]", "only a piece of the tool's result."),
        ("{% for tool", "{{ strftime_now('%H:%M') }}{% for tool", "read again as that changes."),
    ],
    ids=["three tools", "no read", "no parameters", "no descriptions", "cut", "first line", "clock"],
)
def test_a_template_that_keeps_only_a_part_does_not_work(real, sound, sly, words):
    (examination,) = examined(real, template().replace(sound, sly), "pi")
    assert examination.verdict != "works"
    assert any(problem.detail.endswith(words) for problem in examination.problems)


@pytest.mark.parametrize(
    "fault",
    [
        {"start": "{{ messages | length }}" + TOOLS},
        {"start": "{{ messages | selectattr('role', 'eq', 'user') | list | length }}" + TOOLS},
        {"start": "", "end": TOOLS},
    ],
)
def test_a_prefix_that_changes_is_found_in_each_dialect(real, fault):
    for examination in examined(real, template(**fault), "claude-code", "codex", "pi"):
        assert examination.verdict == "degraded"
        assert "unstable_prefix" in kinds(examination)


def test_reasoning_that_is_left_out_after_a_user_turn_is_no_problem(real):
    thought = "{% if messages[-1].role == 'tool' %}{{ message.reasoning_content or '' }}{% endif %}"
    assert [one.verdict for one in examined(real, template(each=thought), "claude-code", "pi")] == ["works"] * 2


def test_the_opening_must_leave_room_to_answer(real):
    with standing_in(real, template()) as standing:
        tokens = standing.examine(load_profile("pi")).opening_tokens
        for spare, found in ((1024, []), (1023, ["context_too_small"])):
            assert kinds(examine(standing.client, load_profile("pi"), standing.facts, tokens + spare)) == found


def test_a_refused_set_of_tools_is_narrowed_to_those_that_cause_it(real):
    tools = [OwnTool(f"tool{index}", "", UNANCHORED if index in (3, 17) else SCHEMA) for index in range(20)]
    with standing_in(real, template()) as standing:
        for name in ("claude-code", "pi"):
            (problem,) = standing.examine(with_own_tools(load_profile(name), tools)).problems
            assert problem.detail.startswith("The server refuses the tool tool3 and the tool tool17: HTTP 400")
        codex = standing.examine(with_own_tools(load_profile("codex"), tools))
    assert codex.verdict == "degraded"
    assert "tool0, tool1, tool2, tool3 and 16 more" in codex.problems[0].detail


def test_a_server_that_is_gone_is_unknown(real):
    with standing_in(real, template()) as standing:
        endpoint = standing.client.endpoint
    with Client(endpoint) as client:
        examination = examine(client, load_profile("pi"), standing.facts)
    assert (examination.verdict, kinds(examination)) == ("unknown", ["unobserved"])


def test_a_server_with_only_chat_lacks_two_dialects(scripted):
    """No engine that we run lacks these paths, so the server is scripted."""
    with Client(scripted().endpoint) as client:
        found = {profile.name: examine(client, profile) for profile in load_profiles()}
    assert kinds(found["claude-code"]) == kinds(found["codex"]) == ["missing_dialect"]
    assert "missing_dialect" not in kinds(found["pi"])
    assert "Responses" in found["codex"].problems[0].detail


def test_an_opening_that_is_refused_for_its_length_and_never_counted_does_not_fit(real):
    """As on vLLM. The real llama-server does the same when we do not know it for what it is."""
    real.model("tiny", ctx_size=4096, n_parallel=1)
    use_puppet(real)
    with Client(Endpoint(real.json("serve", "tiny-nothink")["base_url"], "tiny-nothink")) as client:
        examination = examine(client, load_profile("codex").with_reading_tool_only(), ServerFacts(ctx_per_slot=4096))
    assert (examination.verdict, examination.opening_tokens) == ("broken", None)
    assert kinds(examination)[0] == "context_too_small"


def test_a_server_that_counts_nothing_is_unknown(scripted):
    """Every engine that we run counts tokens, so the server is scripted."""
    server = scripted(answer=lambda _: {"content": "Yes", "usage": {"prompt_tokens": None}})
    with Client(server.endpoint) as client:
        examination = examine(client, load_profile("pi"))
    assert (examination.verdict, examination.opening_tokens) == ("unknown", None)


FUNCTION = {"name": "find", "description": "Find it.", "parameters": SCHEMA}


@pytest.mark.parametrize(
    "content",
    [
        [{"type": "function", "function": FUNCTION}],
        {"model": "m", "tools": [{"name": "find", "description": "Find it.", "input_schema": SCHEMA}]},
        [{"type": "namespace", "name": "mine", "tools": [{"type": "function", **FUNCTION}]}, {"type": "web_search"}],
        {"jsonrpc": "2.0", "result": {"tools": [{"name": "find", "description": "Find it.", "inputSchema": SCHEMA}]}},
        FUNCTION,
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_tools_are_read_in_every_form(tmp_path, content, encoding):
    (tmp_path / "tools.json").write_text(json.dumps(content), encoding=encoding)
    assert read_tools(tmp_path / "tools.json") == [OwnTool("find", "Find it.", SCHEMA)]


@pytest.mark.parametrize(
    "text",
    [
        "",
        "[]",
        "[1]",
        json.dumps(SCHEMA),
        '[{"name": 3}]',
        '[{"name": "a", "parameters": []}]',
        '[{"name": "\\ud800"}]',
    ],
)
def test_a_file_with_no_usable_tools_is_refused(tmp_path, text):
    (tmp_path / "tools.json").write_text(text)
    with pytest.raises(BadInput, match=r"tools\.json"):
        read_tools(tmp_path / "tools.json")


def test_an_own_tool_never_takes_the_name_of_a_clients():
    profile = with_own_tools(load_profile("pi"), [OwnTool("read", "", SCHEMA)] * 2)
    assert [tool_name(tool) for tool in profile.tools[-2:]] == profile.optional_tools == ["read_", "read__"]


LATE_SYSTEM_REFUSED = {"claude-code": "refused", "codex": "refused"}
# The first problem of each client that is broken. All else is kept, with a stable prefix.
REAL_TEMPLATES = {
    "Qwen3.5-4B": LATE_SYSTEM_REFUSED,
    "mistralai-Ministral-3-14B-Reasoning-2512": LATE_SYSTEM_REFUSED,
    "openai-gpt-oss-120b": {"claude-code": "dropped_message", "codex": "dropped_message"},
    "unsloth-mistral-Devstral-Small-2507": {},
    "deepseek-ai-DeepSeek-V3.2": {},
    "deepseek-ai-DeepSeek-V4": {},
    "google-gemma-4-31B-it": {},
    "GLM-4.7-Flash": {},
    "meta-llama-Llama-3.3-70B-Instruct": {},
    "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16": {},
    "Qwen-Qwen3-0.6B": {},
    "Qwen3-Coder": {},
}
ON_ONE_BUILD = {
    ("unsloth-mistral-Devstral-Small-2507", "current"): {"codex": "dropped_message"},
    ("deepseek-ai-DeepSeek-V3.2", "b9222"): dict.fromkeys(client_names(), "refused"),
}


@pytest.mark.thorough
@ON_BOTH_BUILDS
@pytest.mark.parametrize("name", REAL_TEMPLATES)
def test_real_templates(real, name, build):
    with standing_in(real, reference(f"templates/{name}.jinja").read_text(), build) as standing:
        found = [standing.examine(profile) for profile in load_profiles()]
    broken = {one.name: one.problems[0].kind for one in found if one.verdict == "broken"}
    assert broken == ON_ONE_BUILD.get((name, build), REAL_TEMPLATES[name]), found
    for one in found:
        if one.name not in broken:
            expected = ["dropped_tool"] if one.name == "codex" else []
            if one.name == "opencode" and "Ministral" in name:
                expected = ["refused_side_request"]
            assert kinds(one) == expected, one
