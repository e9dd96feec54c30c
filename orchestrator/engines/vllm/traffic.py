"""Read the requests that vLLM has had from its counters. It keeps only totals, so each reading gives one sum."""

import math
import re
from collections import defaultdict

from orchestrator.engines.logs import clean_log_line, quotable
from orchestrator.engines.traffic import (
    COUNTERS_TIMEOUT_S,
    RECENT_REQUESTS,
    Reread,
    Running,
    Served,
    Traffic,
    scan_log,
)

_RUNNING = "vllm:num_requests_running"
_WAITING = "vllm:num_requests_waiting"
_POOL_IN_USE = "vllm:kv_cache_usage_perc"
_SLEEP_STATE = "vllm:engine_sleep_state"
_STEPS = "vllm:iteration_tokens_total_count"
_PROMPT_TOKENS = "vllm:prompt_tokens_total"
_QUERIED_TOKENS = "vllm:prefix_cache_queries_total"
_CACHED_TOKENS = "vllm:prefix_cache_hits_total"
_GENERATED_TOKENS = "vllm:generation_tokens_total"
_DRAFTED_TOKENS = "vllm:spec_decode_num_draft_tokens_total"
_ACCEPTED_TOKENS = "vllm:spec_decode_num_accepted_tokens_total"
_PREEMPTIONS = "vllm:num_preemptions_total"
# These count a request only once it has ended.
_ENDED = "vllm:request_prompt_tokens_count"
_ENDED_PROMPT_TOKENS = "vllm:request_prompt_tokens_sum"
_ENDED_UP_TO = "vllm:request_prompt_tokens_bucket"
_WRITTEN_TOKENS = "vllm:request_generation_tokens_sum"
_WRITING_S = "vllm:request_decode_time_seconds_sum"
_ANSWERS = "http_requests_total"
_METRICS = (
    *(_RUNNING, _WAITING, _POOL_IN_USE, _SLEEP_STATE, _STEPS, _PREEMPTIONS, _ANSWERS),
    *(_PROMPT_TOKENS, _QUERIED_TOKENS, _CACHED_TOKENS, _GENERATED_TOKENS, _DRAFTED_TOKENS, _ACCEPTED_TOKENS),
    *(_ENDED, _ENDED_PROMPT_TOKENS, _ENDED_UP_TO, _WRITTEN_TOKENS, _WRITING_S),
)
# These are totals of our own, made from the labels of those above.
_REFUSED = "refused"
_ASLEEP = "asleep"

_KEYWORDS = ("throughput: ", " error: ")
_WORK = re.compile(r"Avg \w+ throughput: (?!0\.0 )")
# A client's text can be quoted in the log, but not at this level.
_LOST_DEVICE = re.compile(r"(?:\([^)]*\) )?ERROR [^\]]*\] [\w.]+Error: (?:CUDA|HIP) error: (?!out of memory)")
_NO_REASON = "vLLM does not log why; the client was told"
_USUAL_BLOCK_TOKENS = 128
_TOKENS_PER_STEP_ALONE = 1.1


def read(running: Running) -> Traffic:
    """Return a server's traffic."""
    last_work, error = _read_log(running)
    response = running.client.ask("/metrics", timeout_s=COUNTERS_TIMEOUT_S)
    now = _totals_in(response.text if response else "")
    before = running.before
    if _ENDED not in now:  # it did not answer, or its statistics are switched off
        return Traffic(
            is_answering=response is not None,
            marks={"log": last_work},
            recent=before.recent,
            totals=before.totals,
            error=error,
            has_lost_device=error is not None,
        )

    served = _served_between(defaultdict(float, before.totals), now)
    # During a long read no token is counted, and only the pool's use moves.
    moving = [now[name] for name in (_STEPS, _GENERATED_TOKENS, _QUERIED_TOKENS, _POOL_IN_USE)]
    return Traffic(
        requests=round(now[_ENDED] + now[_REFUSED]),
        refused=round(now[_REFUSED]),
        in_flight=0 if now[_ASLEEP] else round(now[_RUNNING] + now[_WAITING]),
        may_miss_requests=not now[_ASLEEP],
        is_answering=True,
        marks={"counters": str(moving)},
        recent=(before.recent + served)[-RECENT_REQUESTS:],
        totals=dict(now) if served else before.totals,
        error=error,
        has_lost_device=error is not None,
        may_be_probed=not now[_ASLEEP] and _has_room(running, now),
    )


def _read_log(running: Running) -> tuple[str, str | None]:
    """Return the last line that shows work, and the line after it that shows a lost device, if there is one."""
    last_work = ""
    error = None
    for line in map(clean_log_line, scan_log(running.log, _KEYWORDS, signs=_KEYWORDS).lines):
        if _LOST_DEVICE.match(line):
            error = error or quotable(line)
        elif _WORK.search(line):
            last_work = line
    return last_work, error


def _totals_in(page: str) -> defaultdict[str, float]:
    """Return each metric's sum over the server's engines."""
    from orchestrator.endpoint.facts import samples_in  # which imports the HTTP client, and `list` has no use for it

    totals: defaultdict[str, float] = defaultdict(float)
    for sample in samples_in(page, *_METRICS):
        labels = defaultdict(str, sample.labels)
        if not math.isfinite(sample.value):
            continue
        if sample.name == _ENDED_UP_TO:
            totals[f"{_ENDED_UP_TO} {labels['le']}"] += sample.value
        elif sample.name == _SLEEP_STATE:
            if labels["sleep_state"] != "awake":
                totals[_ASLEEP] += sample.value
        elif sample.name == _ANSWERS:
            if labels["method"] == "POST" and labels["handler"].startswith("/v1/") and labels["status"] != "2xx":
                totals[_REFUSED] += sample.value
        else:
            totals[sample.name] += sample.value
    return totals


def _served_between(before: defaultdict[str, float], now: defaultdict[str, float]) -> list[Served]:
    """Return the sum of the requests that ended between two readings, and that of those which were refused."""
    added = defaultdict(float, {name: total - before[name] for name, total in now.items()})
    served = []
    if added[_ENDED] > 0:
        served.append(
            Served(
                requests=round(added[_ENDED]),
                prompt_tokens=round(added[_QUERIED_TOKENS] or added[_PROMPT_TOKENS]),
                cached_tokens=round(added[_CACHED_TOKENS]),
                depth_tokens=_longest_prompt_tokens(added),
                written_tokens=round(added[_WRITTEN_TOKENS]),
                writing_s=added[_WRITING_S],
                drafted_tokens=round(added[_DRAFTED_TOKENS]),
                accepted_tokens=round(added[_ACCEPTED_TOKENS]),
                was_alone=added[_GENERATED_TOKENS] - added[_ACCEPTED_TOKENS] <= _TOKENS_PER_STEP_ALONE * added[_STEPS],
                reread=_why_read_again(added, now),
            )
        )
    if added[_REFUSED] > 0:
        served.append(Served(requests=round(added[_REFUSED]), refusal=_NO_REASON))
    return served


def _longest_prompt_tokens(added: defaultdict[str, float]) -> int:
    """Return a length that none of the prompts exceeded: their sum, or the edge of the bucket that holds them all."""
    bounds = [added[_ENDED_PROMPT_TOKENS]]
    for name, count in added.items():
        if name.startswith(_ENDED_UP_TO) and count >= added[_ENDED]:
            bounds.append(float(name.partition(" ")[2]))
    return round(min(bounds))


def _why_read_again(added: defaultdict[str, float], now: defaultdict[str, float]) -> Reread | None:
    if added[_PREEMPTIONS] > 0:
        return Reread.PREEMPTED
    if not now[_QUERIED_TOKENS] and added[_GENERATED_TOKENS] > added[_ENDED]:
        return Reread.CACHE_OFF
    return None


def _has_room(running: Running, now: defaultdict[str, float]) -> bool:
    """Return True if nothing is cached, or if all that the server has ever computed fills under half of its pool."""
    if not now[_QUERIED_TOKENS]:
        return True
    block_tokens = running.observed.block_tokens or _USUAL_BLOCK_TOKENS
    computed_tokens = now[_PROMPT_TOKENS] - now[_CACHED_TOKENS] + now[_GENERATED_TOKENS]
    return 2 * (computed_tokens + now[_ENDED] * block_tokens) < (running.observed.kv_tokens or 0)
