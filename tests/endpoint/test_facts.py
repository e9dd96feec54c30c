"""Metrics and token counts, from servers that give them well and from servers that give nonsense."""

import pytest

from orchestrator.endpoint.client import Client
from orchestrator.endpoint.facts import DraftCounters, TokenCounter, draft_counters, read_facts, tokenize

METRICS = """\
# HELP vllm:cache_config_info The settings of the cache
# TYPE vllm:cache_config_info gauge
vllm:cache_config_info{note="a \\"}\\", and more",block_size="16",kv_cache_size_tokens="40960"} 1.0
a line of another metric, which is malformed {
# TYPE vllm:spec_decode_num_draft_tokens_total counter
vllm:spec_decode_num_draft_tokens_total{engine="0",model_name="a b"} 1.2e+03
vllm:spec_decode_num_draft_tokens_total{engine="1",model_name="a b"} 34.0 1700000000000
vllm:spec_decode_num_accepted_tokens_total{engine="0"} 900.0
vllm:spec_decode_num_accepted_tokens_per_pos_total{position="0"} 500.0
"""


def test_vllms_metrics_are_read(scripted):
    with Client(scripted(extra={"/metrics": METRICS.encode()}).endpoint) as client:
        facts = read_facts(client)
        assert facts.block_tokens == 16
        assert facts.kv_pool_tokens == 40960
        assert draft_counters(client) == DraftCounters(drafted=1234, accepted=900)


@pytest.mark.parametrize(
    "rest",
    [
        "",
        " many",
        " NaN",
        " +Inf",
        " -1",
        f" {10**400}",
        f" 1 {10**400}",
        '{block_size="16} 1',
        '{ ="16"} 1',
        f'{{block_size="{10**400}"}} -1',
        f'{{block_size="16",note="{"x" * 9000}"}} 1',
    ],
    ids=lambda rest: rest[:24],
)
def test_a_malformed_metric_is_unknown(scripted, rest):
    page = f"vllm:cache_config_info{rest}\nvllm:spec_decode_num_draft_tokens_total{rest}\n"
    with Client(scripted(extra={"/metrics": page.encode()}).endpoint) as client:
        assert read_facts(client).block_tokens is None
        assert draft_counters(client) is None


@pytest.mark.parametrize(
    "count",
    [lambda text: 1, lambda text: 500, lambda text: min(len(text) // 4, 100)],
    ids=["always one", "always 500", "at most 100"],
)
def test_a_tokenizer_whose_count_does_not_grow_is_not_believed(scripted, count):
    def make_text(characters):
        assert characters <= 16 * 10_000
        return "x" * characters

    server = scripted(extra={"/tokenize": lambda body: {"tokens": [0] * count(body["content"])}})
    with Client(server.endpoint) as client:
        counter = TokenCounter(client)
        assert counter.longest_within(make_text, 10_000) == 30_000
        assert not counter.exact


@pytest.mark.parametrize("token", [10**400, -1, 1.5, float("nan"), "a", None], ids=lambda token: str(token)[:8])
def test_tokens_that_are_not_ids_are_unknown(scripted, token):
    with Client(scripted(extra={"/tokenize": {"tokens": [1, token]}}).endpoint) as client:
        assert tokenize(client, "Hello") is None
