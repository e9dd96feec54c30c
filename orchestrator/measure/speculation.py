"""Was each speculated token the plain server's choice, or within its noise of it?

Comparing texts cannot tell. On a GPU, verifying drafts in a batch tips close tokens, and all that follows then differs.

One side of the paired speculation run. The sides are measured one after the other, since only one fits the box.

Two arms, judged. No speed ratio is given unless the two answer alike.

Do two sets of short texts come from one distribution? Seeded, so the same texts always give the same answer.
"""

import math
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from os.path import commonprefix
from typing import Any

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from orchestrator.endpoint.client import Client
from orchestrator.endpoint.facts import detokenize, read_facts, render_prompt
from orchestrator.endpoint.predictions import Predictor, predictor_for
from orchestrator.endpoint.reply import Reply
from orchestrator.errors import Failure, Refused
from orchestrator.measure.bench import body
from orchestrator.measure.bench_rows import Batch, fixed_length, run_batch, total_drafts
from orchestrator.measure.fidelity import LEAST_FLOOR, floor_of, record
from orchestrator.measure.fidelity_script import tokens_of
from orchestrator.measure.handover import Handover, parity_problem
from orchestrator.measure.probe import NEED_A_CONTROL, Dimension, measured, no_claim
from orchestrator.measure.statistics import Ratio, median, not_comparable, ratio
from orchestrator.progress import Progress
from orchestrator.units import counted

_STRETCH_TOKENS = 16  # that the plain server writes at a time
_SHARE_BEYOND_NOISE = 0.01  # that is allowed, since noise has a long tail
_FAR_BEYOND = 4  # times the tolerance, which is never allowed


class Continuation(Struct, frozen=True):
    prompt: list[int]
    tokens: list[int]


class Departure(Struct, frozen=True):
    """A speculated token that the plain server would not have chosen."""

    speculated: str
    plain: str
    gap: float  # in nats, between the two; at least this, if the speculated one's figure is not known


class Choices(Struct, frozen=True):
    tokens: int
    departures: list[Departure]
    floor: float

    @property
    def tolerance(self) -> float:
        """Noise moves the gap between two tokens by about twice the root of its KL. This is five times as much."""
        return 10 * math.sqrt(self.floor)

    @property
    def beyond_noise(self) -> list[Departure]:
        """The widest first."""
        return sorted((one for one in self.departures if one.gap > self.tolerance), key=lambda one: -one.gap)

    @property
    def is_lossy(self) -> bool:
        too_many = len(self.beyond_noise) > _SHARE_BEYOND_NOISE * self.tokens
        return too_many or any(one.gap > _FAR_BEYOND * self.tolerance for one in self.departures)


def continuations(client: Client, prompts: tuple[str, ...], count: int) -> list[Continuation]:
    """Greedy replies as token ids. Raises `no_logprobs` if the server does not give them."""
    predictor, found = predictor_for(client, read_facts(client).software), []
    for prompt in prompts:
        rendered = render_prompt(client, client.endpoint.messages(prompt)) or prompt
        tokens = tokens_of(client, rendered, opens_prompt=True)
        found.append(Continuation(tokens, predictor.generate(tokens, count)))
    return found


def examine(plain: Client, speculated: list[Continuation], progress: Progress) -> Choices:
    facts = read_facts(plain)
    predictor, departures = predictor_for(plain, facts.software), []
    on_step = partial(progress.working, f"{plain.endpoint.model}: probe, each speculated token")
    for done, continuation in enumerate(speculated):
        on_step(done, len(speculated))
        departures += _departures(plain, predictor, continuation)
    choices = Choices(sum(len(one.tokens) for one in speculated), departures, LEAST_FLOOR)
    if not choices.is_lossy:
        return choices
    # Only now is it worth the time to learn whether this box is noisier than that.
    return Choices(choices.tokens, departures, floor_of(record(plain, facts, 0, {}, progress).noise))


def _departures(client: Client, predictor: Predictor, continuation: Continuation) -> list[Departure]:
    """The plain server writes on from the speculated text, and is set back on it wherever the two part."""
    before, due, found = list(continuation.prompt), list(continuation.tokens), []
    while due:
        for own in predictor.generate(before, min(_STRETCH_TOKENS, len(due)))[: len(due)]:
            token = due.pop(0)
            if own != token:
                found.append(_departure(client, predictor, before, token, own))
            before.append(token)
            if own != token:
                break
    return found


def _departure(client: Client, predictor: Predictor, before: list[int], token: int, own: int) -> Departure:
    prediction = predictor.predict(before, token)
    least = min(prediction.top.values())
    gap = prediction.top.get(own, least) - (least if prediction.logprob is None else prediction.logprob)
    return Departure(detokenize(client, [token]) or "", detokenize(client, [own]) or "", round(gap, 3))


OUTPUT_TOKENS = 64
SAMPLES = 48
_SAMPLE_TOKENS = 8
_STREAMS = (1, 2, 4, 8, 16)
_SAMPLED_PROMPT = "Here are some digits: 3 1 4 1 5 9 2 6 5 3 5 8. Write twelve more random digits in the same way."

FREE_PROMPTS = tuple(
    f"Write a long, detailed essay on {topic}."
    for topic in ("how rivers shape cities", "the history of bread", "why bridges fail", "learning a language")
)
GROUNDED_PROMPTS = tuple(
    f"{body(content, seed, 420).rpartition(chr(10) * 2)[0]}\n\n{task}"
    for seed, (content, task) in enumerate(
        [
            ("prose", "Copy the text above exactly, word for word."),
            ("json", "Copy the records above exactly."),
            ("code", "Rewrite the code above, changing only the name limit to bound."),
            ("reasoning", "Repeat the text above, changing only the word crates to boxes."),
        ]
    )
)


class Arm(Struct, kw_only=True):
    handover: Handover
    free: list[Batch] = []
    grounded: list[Batch] = []
    greedy_again: list[Reply] = []  # the same prompts batched together: how much the server differs from itself
    by_streams: dict[int, list[Batch]] = {}
    sampled: list[Reply] = []
    most_likely: Reply | None = None
    continuations: list[Continuation] = []  # of the speculating side, if it gives token ids
    choices: Choices | None = None  # what the plain side makes of those

    @property
    def greedy(self) -> list[Reply]:
        return [batch.replies[0] for batch in self.free + self.grounded]

    @property
    def first_error(self) -> str | None:
        batched = (reply for batches in self.by_streams.values() for batch in batches for reply in batch.replies)
        replies = (*self.greedy, *self.greedy_again, *batched, *self.sampled)
        return next((reply.error for reply in replies if reply.error), None)


def measure_arm(
    client: Client,
    handover: Handover,
    progress: Progress,
    *,
    paired: bool,
    control_of: Arm | None = None,
    concurrency: bool = True,
) -> Arm:
    """Measure one side. If it is not `paired` with another, only what the acceptance rate needs is gathered."""
    is_control = control_of is not None
    label = f"{handover.model}: probe, speculation {'off' if is_control else 'on'}"
    greedy: dict[str, Any] = fixed_length(OUTPUT_TOKENS, handover.hosted) | {"temperature": 0, "seed": 42}
    prompts = FREE_PROMPTS + GROUNDED_PROMPTS
    client.chat("Say hello.", max_tokens=8)
    batches = []
    for index, prompt in enumerate(prompts):
        progress.working(f"{label}, greedy", index, len(prompts))
        batches.append(run_batch(client, [(prompt, greedy)]))
    arm = Arm(handover=handover, free=batches[: len(FREE_PROMPTS)], grounded=batches[len(FREE_PROMPTS) :])
    if not paired:
        return arm

    if is_control:
        progress.working(f"{label}, greedy again")
        arm.greedy_again = run_batch(client, [(prompt, greedy) for prompt in prompts]).replies
    progress.working(f"{label}, token by token")
    with suppress(Failure, Refused):  # the texts are then compared
        if control_of is None:
            arm.continuations = continuations(client, prompts, OUTPUT_TOKENS)
        elif control_of.continuations:
            arm.choices = examine(client, control_of.continuations, progress)
    slots = handover.slots or 1
    stream_counts = [count for count in _STREAMS if count <= slots] if concurrency and slots > 1 else []
    for streams in stream_counts:
        progress.working(f"{label}, {streams} streams")
        arm.by_streams[streams] = [
            run_batch(client, [(f"{streams}.{n}\n{kind[n % len(kind)]}", greedy) for n in range(streams)])
            for kind in (FREE_PROMPTS, GROUNDED_PROMPTS)
        ]
    short = fixed_length(_SAMPLE_TOKENS, handover.hosted)
    arm.most_likely = client.chat(_SAMPLED_PROMPT, **short, temperature=0)
    for index in range(SAMPLES):
        progress.working(f"{label}, sampling", index, SAMPLES)
        # A two-sample test needs independent samples, so here alone the sides have different seeds.
        arm.sampled.append(client.chat(_SAMPLED_PROMPT, **short, temperature=1, seed=index + SAMPLES * is_control))
    return arm


_DIVERGENCE_ALPHA = 0.05


def methods(supported: list[str] | None, declared: str | None) -> Dimension:
    if supported is None:
        return no_claim("spec_methods", "the engine's build is not here to be asked")
    lacking = declared not in (None, "off", *supported)
    detail = f"this pin takes {', '.join(supported) or 'none'}"
    if lacking:
        detail += f", but not {declared}"
    return measured("spec_methods", detail, 1, lacking or not supported, methods=supported)


def acceptance(arm: Arm) -> Dimension:
    batches = arm.free + arm.grounded
    drafts = total_drafts([batch.drafts for batch in batches])
    tokens = sum(reply.completion_tokens or 0 for reply in arm.greedy)
    if arm.first_error:
        return no_claim("spec_acceptance", f"a request failed: {arm.first_error}")
    if drafts is None or not drafts.drafted:
        return no_claim("spec_acceptance", "unknown: the server reported no drafted tokens")
    if drafts.accepted > drafts.drafted or drafts.accepted >= tokens:
        counts = f"{drafts.accepted} of {drafts.drafted} accepted in {tokens} tokens"
        return no_claim("spec_acceptance", f"impossible counters: {counts}")
    # Each pass of the model yields one token of its own, and the drafts that it accepts.
    rate, length = drafts.accepted / drafts.drafted, tokens / (tokens - drafts.accepted)
    detail = f"{rate:.1%} of {drafts.drafted} drafted tokens accepted; {length:.2f} tokens per pass of the model"
    figures = {"acceptance_rate": round(rate, 4), "mean_accepted_length": round(length, 3)}
    return measured("spec_acceptance", detail, len(batches), rate == 0, **figures)


def paired(on: Arm, off: Arm) -> list[Dimension]:
    if error := on.first_error or off.first_error:
        return [no_claim(name, f"a request failed: {error}") for name in NEED_A_CONTROL]
    lossless = _lossless(on, off)
    problem = parity_problem(on.handover.gate, off.handover.gate)
    if lossless.problem:
        problem = "speculation changes the output"
    if problem or not all(reply.tpot_ms for reply in on.greedy + off.greedy):
        refusal = not_comparable(f"quality parity not verified: {problem}" if problem else "replies could not be timed")
        return [lossless, *(no_claim(name, refusal) for name in NEED_A_CONTROL if name != lossless.name)]
    return [lossless, *_single_stream(on, off), _grounded(on, off), *_under_load(on, off)]


def _text(reply: Reply) -> str:
    return reply.reasoning + reply.content


def _lossless(on: Arm, off: Arm) -> Dimension:

    changed = [(_text(a), _text(b)) for a, b in zip(off.greedy, on.greedy, strict=True) if _text(a) != _text(b)]
    control = sum(_text(a) != _text(b) for a, b in zip(off.greedy, off.greedy_again, strict=True))
    prompts = len(on.greedy)
    figures: dict[str, Any] = {"diverged": len(changed), "control_diverged": control}
    if choices := off.choices:
        greedy_fails, detail = choices.is_lossy, _by_tokens(choices)
        figures |= {"tokens": choices.tokens, "departures": len(choices.departures)}
        figures |= {"beyond_noise": len(choices.beyond_noise), "tolerance": round(choices.tolerance, 3)}
    else:
        greedy_fails = more_often(len(changed), control, prompts) < _DIVERGENCE_ALPHA
        detail = _by_texts(changed, control, prompts)
    greedy = _text(off.most_likely or Reply())
    p_value, power = same_distribution(list(map(_text, off.sampled)), list(map(_text, on.sampled)), greedy)
    detail += (
        f". Sampled: p = {p_value:.3f} on {len(on.sampled)} a side, with power {power:.0%} at {ALPHA} "
        f"against a server that turns greedy {SHIFT:.0%} of the time"
    )
    lossy = greedy_fails or p_value <= ALPHA
    figures |= {"p_value": p_value, "power": power}
    verdict = "NOT lossless" if lossy else "no loss found"
    return measured("spec_lossless", f"{verdict}; greedy: {detail}", prompts + len(on.sampled), lossy, **figures)


def _by_tokens(choices: Choices) -> str:
    beyond = choices.beyond_noise
    within = len(choices.departures) - len(beyond)
    detail = (
        f"of {choices.tokens} tokens, {choices.tokens - len(choices.departures)} are the plain server's choice, "
        f"{within} are within its noise of {choices.tolerance:.2f} nats, and {len(beyond)} are not"
    )
    if beyond:
        detail += f"; the worst is {beyond[0].speculated!r} for {beyond[0].plain!r}, by {beyond[0].gap:.2f}"
    return detail


def _by_texts(changed: list[tuple[str, str]], control: int, prompts: int) -> str:
    detail = f"by texts alone, {len(changed)} of {prompts} outputs differ, against {control} for plain versus plain"
    if changed:
        plain, speculated = changed[0]
        at = len(commonprefix([plain, speculated]))  # noqa: RUF071 - texts, not paths
        detail += f"; first at character {at}: {plain[at : at + 16]!r} became {speculated[at : at + 16]!r}"
    return detail


def _speedup(on: Sequence[Batch], off: Sequence[Batch]) -> Ratio:
    """How much faster decoding is with speculation. Every prompt makes the same number of tokens."""
    on_ms, off_ms = (sum(batch.replies[0].tpot_ms or 0 for batch in side) for side in (on, off))
    return ratio(off_ms, on_ms) or Ratio(1, True)


def _mode(arm: Arm, batches: Sequence[Batch]) -> str:
    drafts = total_drafts([batch.drafts for batch in batches])
    accepted = f"{drafts.accepted / drafts.drafted:.0%}" if drafts and drafts.drafted else "unknown"
    return f"{arm.handover.speculative}, acceptance {accepted}"


def _shown(found: Ratio) -> str:
    return f"{found}, a slowdown" if found.is_a_loss else str(found)


def _single_stream(on: Arm, off: Arm) -> list[Dimension]:
    speedup = _speedup(on.free + on.grounded, off.free + off.grounded)
    mode = _mode(on, on.free + on.grounded)
    count, slower = len(on.greedy), speedup.is_a_loss
    on_ms, off_ms = (sum(reply.tpot_ms or 0 for reply in arm.greedy) / count for arm in (on, off))
    inter_token = f"{on_ms:.1f} ms a token, against {off_ms:.1f} without ({mode})"
    return [
        measured("spec_speedup", f"{_shown(speedup)} at one stream ({mode})", count, slower, ratio=speedup.value),
        measured("spec_inter_token", inter_token, count, slower, on_ms=round(on_ms, 2), off_ms=round(off_ms, 2)),
    ]


def _grounded(on: Arm, off: Arm) -> Dimension:
    grounded, free = _speedup(on.grounded, off.grounded), _speedup(on.free, off.free)
    detail = f"copy and edit: {_shown(grounded)} ({_mode(on, on.grounded)})"
    detail += f"; free: {_shown(free)} ({_mode(on, on.free)})"
    figures = {"grounded": grounded.value, "free": free.value}
    return measured("spec_grounded", detail, len(on.greedy), grounded.is_a_loss, **figures)


def _under_load(on: Arm, off: Arm) -> list[Dimension]:
    def throughput(arm: Arm, streams: int) -> float | None:
        return median(batch.aggregate_tps for batch in arm.by_streams.get(streams, []))

    attempted = {streams: ratio(throughput(on, streams), throughput(off, streams)) for streams in on.by_streams}
    ratios = {streams: found for streams, found in attempted.items() if found}
    if not ratios:
        reason = "the server has one slot: raise n_parallel"
        return [no_claim("spec_concurrency", reason), no_claim("spec_break_even", reason)]
    batches = [batch for group in on.by_streams.values() for batch in group]
    requests, mode = sum(len(batch.replies) for batch in batches), _mode(on, batches)
    each = "; ".join(f"{streams} at once: {_shown(found)}" for streams, found in ratios.items())
    slower = any(found.is_a_loss for found in ratios.values())
    values = {str(streams): found.value for streams, found in ratios.items()}
    even = next((streams for streams, found in ratios.items() if found.level or found.value < 1), None)
    gone = f"no gain at {counted(even, 'stream')}" if even else f"not reached by {max(ratios)} streams"
    return [
        measured("spec_concurrency", f"{each} ({mode})", requests, slower, ratios=values),
        measured("spec_break_even", f"{gone} ({mode})", requests, even == 1, streams=even),
    ]


ALPHA = 0.01
SHIFT = 0.5  # power is stated against a server that returns the greedy text this often
_SHUFFLES, _TRIALS = 999, 100

Counts = NDArray[np.float64]


def _character_counts(texts: list[str]) -> Counts:
    alphabet = sorted(set("".join(texts))) or [""]
    return np.array([[text.count(character) for character in alphabet] for text in texts], dtype=np.float64)


def _p_value(first: Counts, second: Counts, chance: np.random.Generator) -> float:
    """A permutation test. Whole texts are shuffled, because the characters within one are not independent."""
    pooled = np.vstack([first, second])
    sides = np.array([1 / len(first)] * len(first) + [-1 / len(second)] * len(second))
    shuffled = chance.permuted(np.tile(sides, (_SHUFFLES, 1)), axis=1)
    distances = ((np.vstack([sides, shuffled]) @ pooled) ** 2 / (pooled.mean(axis=0) + 1e-9)).sum(axis=1)
    return float(np.mean(distances >= distances[0] - 1e-12))


def same_distribution(plain: list[str], other: list[str], greedy: str) -> tuple[float, float]:
    """The p-value, and the test's power at ALPHA, simulated from the plain samples."""
    chance, counts = np.random.default_rng(42), _character_counts([*plain, *other, greedy])
    plain_counts = counts[: len(plain)]

    def detects_the_shift() -> bool:
        first, second = (plain_counts[chance.integers(len(plain), size=len(plain))] for _ in range(2))
        second[chance.random(len(second)) < SHIFT] = counts[-1]
        return _p_value(first, second, chance) <= ALPHA

    p_value = _p_value(plain_counts, counts[len(plain) : -1], chance)
    return p_value, sum(detects_the_shift() for _ in range(_TRIALS)) / _TRIALS


def more_often(count: int, control_count: int, trials: int) -> float:
    """Fisher's one-sided p-value for `count` of `trials` being more than `control_count` of as many."""
    total = count + control_count
    as_extreme = sum(math.comb(trials, k) * math.comb(trials, total - k) for k in range(count, min(trials, total) + 1))
    return as_extreme / math.comb(2 * trials, total)
