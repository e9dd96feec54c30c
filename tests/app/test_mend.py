"""`clients --apply`, on the real llama-server."""

import json

import pytest

from orchestrator.app import template_wrapper as wrapper
from orchestrator.app.clients import stand_in
from orchestrator.endpoint.client import Client
from orchestrator.endpoint.facts import render_prompt
from orchestrator.endpoint.reply import Endpoint
from orchestrator.measure.clients.profile import load_profile
from tests.support.builds import ON_BOTH_BUILDS, use_template
from tests.support.project import detail, reference
from tests.support.puppet import THOUGHT, tool_call, use_puppet

MENDED = "tiny.mended.jinja"
REFUSES_LATER = "{% if message.role == 'system' and not loop.first %}{{ raise_exception('Too late.') }}{% endif %}"
ALTERNATES = REFUSES_LATER + (
    "{% if message.role == 'user' and not loop.first and (loop.previtem.role in ['user', 'tool']"
    " or loop.previtem.tool_calls) %}{{ raise_exception('Alternate.') }}{% endif %}"
)
KEEPS_A_PAIR = "{% if message.role == 'system' and loop.index > 2 or message.role == 'system' and loop.previtem and "
KEEPS_A_PAIR += "loop.previtem.role != 'system' %}{% continue %}{% endif %}"


def template(rule="", end="assistant\n"):
    """ChatML with tools and reasoning, which applies `rule` to each message."""
    return (
        "{% for tool in tools or [] %}{{ tool | tojson }}\n{% endfor %}{% for message in messages %}"
        + rule
        + "<|im_start|>{{ message.role }}\n"
        "{% if message.reasoning_content %}<think>\n{{ message.reasoning_content }}</think>{% endif %}"
        "{{ message.content or '' }}{% for call in message.tool_calls or [] %}<tool_call>\n"
        '{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}\n'
        "</tool_call>{% endfor %}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>" + end + "{% endif %}"
    )


def problems(answer):
    return {client["name"]: [problem["kind"] for problem in client["problems"]] for client in answer["clients"]}


def rendered(project, conversations):
    """Return the prompt of each conversation, which is written as `role:text` words."""
    prompts = []
    with stand_in(project.target("tiny")) as standing:
        for conversation in conversations:
            pairs = [word.split(":") for word in conversation.split()]
            prompts.append(render_prompt(standing.client, [{"role": role, "content": text} for role, text in pairs]))
    return prompts


def chatml(conversation):
    turns = [word.replace(":", "\n").replace("+", "\n\n") for word in conversation.split()]
    return "".join(f"<|im_start|>{turn}<|im_end|>\n" for turn in turns) + "<|im_start|>assistant\n"


ALL_TAKEN = {"claude-code": [], "codex": ["dropped_tool"], "opencode": [], "pi": []}


def test_both_twins_get_a_template_that_takes_every_client_and_a_second_apply_changes_nothing(real):
    use_template(real, template(ALTERNATES))
    answer = real.json("clients", "tiny-nothink", "--apply")
    assert problems(answer) == ALL_TAKEN
    assert answer["applied_to"] == ["tiny", "tiny-nothink"]
    assert real.registry_path.read_text().count(f'chat_template_file = "{MENDED}"') == 1
    assert (real.path / "own.jinja").read_text() == template(ALTERNATES)
    assert rendered(real, ["system:a developer:b user:c user:d assistant:e system:f", "user:a system: user:b"]) == [
        chatml("system:a user:b+c+d assistant:e user:f"),
        chatml("user:a+b"),
    ]

    written = [real.registry_path.read_bytes(), (real.path / MENDED).read_bytes()]
    assert "Nothing was written: no request is refused" in real.run("clients", "tiny", "--apply").stdout
    assert [real.registry_path.read_bytes(), (real.path / MENDED).read_bytes()] == written


@ON_BOTH_BUILDS
def test_what_the_original_kept_is_left_alone_to_its_last_line_end(real, build):
    use_template(real, "\n" + template(KEEPS_A_PAIR) + "end\n\n", build)
    whole = ["system:a developer:b user:c", "user:a user:b", "system:a user:b system: user:c"]
    before = rendered(real, whole)
    assert before[0].endswith(chatml("system:a system:b user:c") + "end\n")
    real.run("clients", "tiny", "--apply")
    *after, mended = rendered(real, [*whole, "system:a user:b system:c"])
    assert after == before
    assert chatml("system:a user:b user:c") in mended


def test_a_wrapper_with_too_few_rules_is_replaced_and_not_wrapped_again(real):
    use_template(real, template(ALTERNATES))
    (real.path / MENDED).write_text(wrapper.wrap(template(ALTERNATES), wrapper.Rules(moves_later=True)))
    real.model("tiny", chat_template_file=MENDED)
    assert problems(real.json("clients", "tiny", "--apply")) == ALL_TAKEN
    assert wrapper.unwrap((real.path / MENDED).read_text()) == template(ALTERNATES)


@pytest.mark.parametrize(
    ("rule", "reason"),
    [
        ("{% if message.content | length > 80 %}{{ raise_exception('Too long.') }}{% endif %}", "is not the cause"),
        ("{% if message.role == 'tool' %}{% continue %}{% endif %}", "mends no client"),
        ("{% if tools %}" + REFUSES_LATER + "{% endif %}", "would change a conversation that is taken whole"),
    ],
)
def test_nothing_is_written_unless_it_is_proven(real, rule, reason):
    use_template(real, template(rule))
    registry = real.registry_path.read_bytes()
    answer = real.json("clients", "tiny", "--apply", code=1)
    assert reason in answer["not_applied"]
    assert real.registry_path.read_bytes() == registry
    assert not (real.path / MENDED).exists()


@pytest.mark.current
def test_parts_are_joined_for_a_template_that_reads_only_the_first(real):
    """By these tags, llama.cpp knows to pass an answer's reasoning as its first part."""
    tags = "{# [SYSTEM_PROMPT] [TOOL_CALLS] [ARGS] #}"
    first_part = "message.content if message.content is string else (message.content or [{}])[0].text"
    every_part = "{% for part in message.content %}{{ part.text }}{% endfor %}"
    content = f"{{% if message.role == 'user' and message.content is not string %}}{every_part}"
    content += f"{{% else %}}{{{{ {first_part} }}}}{{% endif %}}"
    use_template(real, tags + template().replace("{{ message.content or '' }}", content), "current")
    before = real.json("clients", "tiny", "--client", "codex", code=1)
    assert "developer message 2" in before["clients"][0]["problems"][0]["detail"]
    assert problems(real.json("clients", "tiny", "--apply")) == ALL_TAKEN


def test_a_file_that_the_user_edited_is_not_replaced(real):
    use_template(real, template(REFUSES_LATER))
    edited = wrapper.wrap(template(), wrapper.Rules()).replace("<think>", "<thought>")
    (real.path / MENDED).write_text(edited)
    assert real.error("clients", "tiny", "--apply", "--client", "codex", code=2)["cause"] == "exists"
    assert (real.path / MENDED).read_text() == edited
    assert real.entry("tiny").chat_template_file.name == "own.jinja"


def test_the_models_own_template_is_wrapped_and_other_weights_do_not_inherit_it(real):
    use_puppet(real, template=template(REFUSES_LATER))
    real.model("tiny", chat_template_file=None, ctx_size=32768, n_parallel=1)
    real.model("other", extends="tiny", file="other.gguf", unset=["threads"])
    real.model("other-nothink", extends="other", reasoning="off")
    answer = real.json("clients", "tiny", "--apply", "--client", "codex", code=(0, 1))
    assert answer["applied_to"] == ["tiny", "tiny-nothink"]
    assert wrapper.unwrap((real.path / MENDED).read_text()) == template(REFUSES_LATER)
    assert 'unset = ["threads", "chat_template_file"]' in real.registry_path.read_text()
    assert MENDED in detail(real.json("gate", "tiny-nothink"), "chat_template")


@pytest.mark.parametrize("arguments", [["tiny", "--set", "ctx_size=4096"], ["--url", "URL"], ["FILE"]])
def test_apply_needs_an_entry_as_it_is_written(real, tiny, arguments):
    values = {"FILE": tiny.weights, "URL": f"http://127.0.0.1:{real.port}"}
    arguments = [values.get(word, word) for word in arguments]
    assert "--apply" in real.error("clients", *arguments, "--apply", code=2)["message"]


QWEN_CALL = "<tool_call>\n<function=Read>\n<parameter=file_path>\n/a\n</parameter>\n</function>\n</tool_call>"
HARMONY_THOUGHT = f"<|channel|>analysis<|message|>{THOUGHT}<|end|>"
HARMONY_CALL = '<|start|>assistant to=functions.Read<|channel|>commentary json<|message|>{"file_path": "/a"}'
# What a puppet says to think and then call a tool. It thinks by itself where the template opens a thought.
REPLIES = {
    "own": [tool_call("Read", file_path="/a")],
    "Qwen3.5-4B": ["\n\n", QWEN_CALL],
    "mistralai-Ministral-3-14B-Reasoning-2512": [
        f"[THINK]{THOUGHT}[/THINK]",
        '[TOOL_CALLS]Read[ARGS]{"file_path": "/a"}',
    ],
    "openai-gpt-oss-120b": [HARMONY_THOUGHT, HARMONY_CALL],
}


@pytest.mark.thorough
@ON_BOTH_BUILDS
@pytest.mark.parametrize("name", ["own", *(pytest.param(name, marks=pytest.mark.slow) for name in list(REPLIES)[1:])])
def test_a_mended_template_takes_every_client_and_its_calls_and_reasoning_are_parsed(real, name, build):
    text = template(REFUSES_LATER, end="assistant\n<think>\n")
    if name != "own":
        text = reference(f"templates/{name}.jinja").read_text()
    use_template(real, text, build)
    answer = real.json("clients", "tiny", "--apply")
    assert answer["not_applied"] is None
    assert problems(answer) == ALL_TAKEN

    use_puppet(real, reply=REPLIES[name])
    real.model("tiny", chat_template_file=MENDED)
    served = real.json("serve", "tiny")
    opening = load_profile("claude-code").shortened().with_reading_tool_only().requests()[0]
    with Client(Endpoint(served["base_url"], "tiny")) as client:
        reply = client.send(opening.limited_to(16).with_fields(temperature=0))
    assert (reply.error, reply.content.strip(), reply.reasoning.strip()) == (None, "", THOUGHT)
    assert [(call.name, json.loads(call.arguments)) for call in reply.tool_calls] == [("Read", {"file_path": "/a"})]
