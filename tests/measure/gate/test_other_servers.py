"""Servers that we did not start. Each is scripted after its own documentation or source."""

import gzip
import json
import time

import pytest

from orchestrator.endpoint.client import Client
from orchestrator.endpoint.facts import read_facts
from orchestrator.endpoint.reply import Endpoint
from orchestrator.measure.gate.evidence import Claims
from tests.support.gating import check, gate
from tests.support.http import Loopback
from tests.support.project import statuses
from tests.support.scripted import changing, right_answer

PROPS = {"default_generation_settings": {"n_ctx": 4096}, "total_slots": 1}
NO_COUNTS = {"cached": lambda shared, total: None}


def listing(*models):
    return {"/v1/models": {"data": list(models)}, "/props": None}


OLLAMA = listing({"id": "scripted:latest", "owned_by": "library"})
OLLAMA["/api/ps"] = {"models": [{"name": "scripted:latest", "context_length": 4096}]}
LM_STUDIO = listing({"id": "scripted", "owned_by": "organization_owner"})
LM_STUDIO["/api/v0/models"] = {"data": [{"id": "scripted", "max_context_length": 10**5, "loaded_context_length": 4096}]}
SGLANG = listing({"id": "scripted", "owned_by": "sglang", "max_model_len": 4096})
VLLM = listing(*({"id": name, "root": "/m", "owned_by": "vllm", "max_model_len": 4096} for name in ("a", "scripted")))
LLAMA_SWAP = listing({"id": "other", "owned_by": "llama-swap"}, {"id": "scripted", "owned_by": "llama-swap"})
LLAMA_SWAP["/props?model=scripted"] = PROPS | {"model_alias": "m.gguf"}
TWIN_IN_LLAMA_SWAP = listing({"id": "a", "owned_by": "llama-swap", "meta": {"llamaswap": {"aliases": ["scripted"]}}})
TWIN_IN_LLAMA_SWAP["/props?model=scripted"] = PROPS
OLDER_LLAMA_SWAP = listing({"id": "scripted", "owned_by": "llama-swap"}) | {
    "/upstream/scripted/props": PROPS,
    "/upstream/scripted/v1/models": {"data": [{"id": "m.gguf", "owned_by": "llamacpp"}]},
}


@pytest.mark.parametrize(
    ("extra", "answers_as"),
    [
        (OLLAMA, "scripted:latest"),
        (LM_STUDIO, "scripted"),
        (VLLM, "a"),
        (LLAMA_SWAP, "m.gguf"),
        (TWIN_IN_LLAMA_SWAP, "a"),
        (OLDER_LLAMA_SWAP, "m.gguf"),
    ],
)
def test_a_healthy_one_passes_with_its_context_known(scripted, extra, answers_as):
    result = gate(scripted(extra=extra, name=answers_as))
    assert result.passed
    assert "4,096 tokens a slot" in check(result, "context").detail


@pytest.mark.parametrize("reasons", [False, True])
def test_behind_llama_swap_the_replies_tell_whether_a_filter_stops_thinking(scripted, reasons):
    def unfiltered(body):
        thinks = body.get("chat_template_kwargs", {}).get("enable_thinking", True)
        return {"prompt": f"{body['messages']}{'<think>' * thinks}"}

    extra = TWIN_IN_LLAMA_SWAP | {"/upstream/scripted/apply-template": unfiltered}
    server = scripted(extra=extra, name="a", answer=changing(reasoning="hm") if reasons else right_answer)
    result = gate(server, Claims(reasoning="off"))
    assert check(result, "thinking_switch").status == "skipped"
    assert result.blockers == ["reasoning"] * reasons


@pytest.mark.parametrize(
    ("name", "passes"), [("scripted-2026-07-31", True), ("scripted-20b", False), ("scripted:8b", False)]
)
def test_only_a_date_may_follow_the_name(scripted, name, passes):
    assert gate(scripted(answer=changing(model=name))).passed == passes


@pytest.mark.parametrize(
    ("extra", "claims", "words"),
    [
        (SGLANG, Claims(), "--enable-cache-report"),
        (VLLM, Claims(), "--enable-prompt-tokens-details"),
        (LM_STUDIO, Claims(), "LM Studio"),
        (OLLAMA, Claims(), "Ollama"),
        (SGLANG, Claims(hosted=True), "--advisory prompt_cache"),
    ],
)
def test_each_gets_its_own_advice(scripted, extra, claims, words):
    assert words in check(gate(scripted(extra=extra, **NO_COUNTS), claims, prompt_tokens=900), "prompt_cache").fix


@pytest.mark.alone
def test_without_counts_the_cache_is_judged_by_the_clock(scripted):
    """A cold prompt waits 2 s, which leaves a warm one 400 ms for all that a slow machine adds."""
    result = gate(scripted(extra=LM_STUDIO | {"/props": PROPS}, prefill_token_s=0.001, **NO_COUNTS))
    assert result.passed
    assert result.warm_cache_ratio is None


@pytest.mark.parametrize("status", [429, 503])
def test_a_busy_server_is_asked_again_but_not_for_ever(scripted, status):
    busy = {"fault": status, "headers": {"Retry-After": "0"}}
    server = scripted(answer=lambda body: busy if len(server.bodies) % 9 == 1 else right_answer(body), slots=1)
    assert gate(server).passed
    assert "all_answered" in gate(scripted(answer=changing(**busy))).blockers


def test_fields_that_an_api_refuses_are_learnt_once_and_named(scripted):
    def strict(body):
        if "max_tokens" in body:
            return {"fault": 400, "error": "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead."}
        if "temperature" in body:
            return {"fault": 400, "error": "Unsupported value: 'temperature' does not support 0 with this model."}
        return right_answer(body)

    server = scripted(answer=strict)
    result = gate(server)
    assert result.passed
    assert result.refused_fields == ["max_tokens", "temperature"]
    assert sum("temperature" in body for body in server.bodies) == 2
    assert server.bodies[-1]["max_completion_tokens"] == 4096


@pytest.mark.parametrize("verb", ["gate", "eval"])
def test_a_key_that_only_completions_ask_for_is_bad_input(project, scripted, verb):
    assert project.error(verb, *scripted(answer=changing(fault=401)).flags, code=2)["cause"] == "unauthorized"


@pytest.mark.parametrize("verb", ["gate", "eval", "bench", "probe"])
def test_a_hosted_api_is_sent_nothing_without_consent(project, verb):
    assert project.error(verb, "--url", "https://api.hosted.invalid/v1", code=2)["cause"] == "hosted_refused"
    assert not project.state.exists()


def test_the_model_may_be_left_out_if_the_server_lists_one(project, scripted):
    assert project.json("gate", "--url", scripted().url)["model"] == "scripted"
    assert "a, scripted" in project.error("gate", "--url", scripted(extra=VLLM).url, code=2)["hint"]


@pytest.mark.parametrize(
    "odd", [[], 7, "text", {"default": 3}, {"n_ctx": "lots"}, {"n_ctx": 10**400}, "\ud800", True], ids=ascii
)
def test_odd_props_are_no_facts(project, scripted, odd):
    keys = ("default_generation_settings", "chat_template", "total_slots", "model_path")
    server = scripted(extra={"/props": dict.fromkeys(keys, odd)})
    assert statuses(project.json("gate", *server.flags, "--prompt-tokens", "900"))["recall"] == "pass"


def event(delta, finish=None):
    return b"data: %s\n\n" % json.dumps({"choices": [{"delta": delta, "finish_reason": finish}]}).encode()


class Endless(Loopback):
    """Sends an opening, and then one piece for ever."""

    def __init__(self, piece, opening=b"HTTP/1.0 200 OK\r\n\r\n", pause_s=0.02):
        self.piece, self.opening, self.pause_s = piece, opening, pause_s
        super().__init__()

    def handle(self, request):
        request.body()
        request.wfile.write(self.opening)
        while not self.closing.is_set():
            request.wfile.write(self.piece)
            time.sleep(self.pause_s)


@pytest.fixture
def endless():
    servers = []

    def client(*arguments, timeout_s=0.3, **options):
        servers.append(Endless(*arguments, **options))
        return Client(Endpoint(f"{servers[-1].url}/v1", "m"), timeout_s)

    yield client
    for server in servers:
        server.close()


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize(
    "piece", [event({}), event({"content": "\n"}), event({"content": "on"}), b"\n", b": ping\n"], ids=str
)
def test_a_reply_that_never_ends_times_out(endless, piece, stream):
    assert endless(piece).chat("Hello", stream=stream).error_kind == "timeout"


def test_so_do_headers_and_facts_that_never_end(endless):
    assert endless(b"a", opening=b"HTTP/1.0 200 OK\r\nX: ").chat("Hello").error_kind == "timeout"
    assert read_facts(endless(b"\n", timeout_s=0.1)).ctx_per_slot is None


def test_a_flood_is_cut_at_its_size(endless):
    client = endless(event({"content": "on" * 2**15}), pause_s=0, timeout_s=60)
    assert client.chat("Hello", max_tokens=8).error_kind == "too_large"
    assert client.chat("Hello", stream=False).error_kind == "too_large"
    assert client.ask("/metrics") is None


WHOLE = event({"content": "9"}) + event({}, "stop") + b"data: [DONE]\n\n"


@pytest.mark.parametrize(
    "opening",
    [b"HTTP/1.0 200 OK\r\n\r\n" + WHOLE, b"HTTP/1.0 200 OK\r\nContent-Encoding: gzip\r\n\r\n" + gzip.compress(WHOLE)],
    ids=["kept open", "gzipped"],
)
def test_a_whole_reply_is_taken_however_it_is_wrapped(endless, opening):
    reply = endless(b"", opening, timeout_s=20).chat("Hello")
    assert reply.error is None
    assert reply.content == "9"
