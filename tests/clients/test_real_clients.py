"""The four real clients, with our exported settings, on the real llama-server. Run by scripts/check --clients."""

import itertools
import json
import string
from contextlib import closing
from pathlib import Path

import pytest

from orchestrator.measure.clients.profile import client_names, load_profile
from tests.support.drift import drift
from tests.support.project import reference
from tests.support.puppet import tool_call, use_puppet
from tests.support.real_clients import RealClient, Recorder, require_isolation

pytestmark = pytest.mark.clients

CODE = "7391824"
ANSWER = "The note has the code."
KEY = {"BOX_KEY": "only-for-this-test"}
PLAIN_TEMPLATE = Path(__file__).parents[1] / "support/chatml-agent.jinja"
QWEN_TEMPLATE = "templates/Qwen3.5-4B.jinja"
MINISTRAL_TEMPLATE = "templates/mistralai-Ministral-3-14B-Reasoning-2512.jinja"
CONTEXT = 98304
# With these in its vocabulary, the puppet reads an opening in a few seconds.
LETTERS = string.ascii_lowercase
PIECES = ["".join(piece) for n in (0, 1, 2) for piece in itertools.product("▁" + LETTERS, *[LETTERS] * n)]


@pytest.fixture(autouse=True, scope="session")
def isolated():
    require_isolation()


def qwen_call(name, **arguments):
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


def prepare(project, name, template, call):
    """The client, and an entry whose model asks it to read a note, and answers once it has seen the note's code."""
    client = RealClient(name, project.path / "client")
    (client.work / "note.txt").write_text(f"The code is {CODE}.\n")
    tool = load_profile(name).reading_tool
    arguments = {key: value.replace("/project", str(client.work)) for key, value in tool.arguments.items()}
    use_puppet(project, reply=[call(tool.name, **arguments)], cue=CODE, answer=ANSWER, pieces=PIECES, context=CONTEXT)
    keys = {"ctx_size": CONTEXT, "n_parallel": 1, "reasoning": "on", "reasoning_budget": None, "system_prompt": None}
    project.model("tiny", chat_template_file=template, **keys)
    return client


def examined(project, name, *flags, code=0):
    (examination,) = project.json("clients", "tiny", "--client", name, *flags, code=code)["clients"]
    return examination


def run(project, client):
    project.run("serve", "tiny")
    with closing(Recorder(f"http://127.0.0.1:{project.port}")) as recorder:
        client.take_settings(project, "tiny", "--all", "--url", recorder.url)
        done = client.do_task(project.env)
    return done, recorder.exchanges


def assert_said_to_be_refused(project, name):
    assert [problem["kind"] for problem in examined(project, name, code=1)["problems"]] == ["refused"]


def assert_finished(done, exchanges):
    assert done.returncode == 0 and ANSWER in done.stdout, done.stdout + done.stderr
    assert {exchange.status for exchange in exchanges} == {200}
    assert any(CODE in json.dumps(exchange.body) for exchange in exchanges)


@pytest.mark.parametrize("name", client_names())
def test_a_client_finishes_with_a_key_and_asks_as_its_profile_says(real, name):
    client = prepare(real, name, PLAIN_TEMPLATE, tool_call)
    real.model("tiny", api_key_env="BOX_KEY")
    real.env |= KEY
    assert examined(real, name)["verdict"] in ("works", "degraded")

    done, exchanges = run(real, client)
    assert_finished(done, exchanges)
    bodies = [exchange.body for exchange in exchanges]
    for body in bodies:
        assert body["model"] == "tiny"
        assert "x-anthropic-billing-header" not in json.dumps(body)
        if name != "codex":
            assert body.get("max_tokens", body.get("max_completion_tokens")) == CONTEXT // 4
    differences = drift(load_profile(name), bodies)
    assert not differences, "\n".join([f"The profile of {name} has drifted:", *differences])


def test_claude_code_finishes_in_a_context_that_it_would_compact_at_every_turn(real):
    client = prepare(real, "claude-code", PLAIN_TEMPLATE, tool_call)
    real.model("tiny", ctx_size=45056)
    done, exchanges = run(real, client)
    assert_finished(done, exchanges)
    assert len(exchanges) == 2


@pytest.mark.parametrize("name", ["opencode", "pi"])
def test_a_client_that_qwens_template_takes_finishes(real, name):
    client = prepare(real, name, reference(QWEN_TEMPLATE), qwen_call)
    assert examined(real, name)["verdict"] == "works"
    assert_finished(*run(real, client))


@pytest.mark.parametrize(
    ("name", "template", "status"), [("claude-code", MINISTRAL_TEMPLATE, 500), ("codex", QWEN_TEMPLATE, 400)]
)
def test_a_client_that_is_refused_fails(real, name, template, status):
    client = prepare(real, name, reference(template), qwen_call)
    assert_said_to_be_refused(real, name)
    done, exchanges = run(real, client)
    assert done.returncode != 0 and ANSWER not in done.stdout
    assert {exchange.status for exchange in exchanges} == {status}


def test_claude_code_answers_a_400_by_asking_without_its_late_system_message(real):
    """This is the one case in which a client finishes although it is refused. Newer builds refuse it with a 500."""
    client = prepare(real, "claude-code", reference(QWEN_TEMPLATE), qwen_call)
    assert_said_to_be_refused(real, "claude-code")
    done, exchanges = run(real, client)
    assert exchanges[0].status == 400
    assert [message["role"] for message in exchanges[-2].body["messages"]] == ["user"]
    assert_finished(done, exchanges[-2:])


@pytest.mark.parametrize("name", ["claude-code", "codex"])
def test_a_client_finishes_once_qwens_template_is_mended(real, name):
    client = prepare(real, name, reference(QWEN_TEMPLATE), qwen_call)
    assert examined(real, name, "--apply")["verdict"] in ("works", "degraded")
    assert_finished(*run(real, client))
