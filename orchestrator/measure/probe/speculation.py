"""Two arms, judged. No speed ratio is given unless the two answer alike."""

from collections.abc import Sequence
from os.path import commonprefix
from typing import Any

from orchestrator.endpoint.reply import Reply
from orchestrator.measure.bench.batch import Batch, total_drafts
from orchestrator.measure.handover import parity_problem
from orchestrator.measure.probe.arm import Arm
from orchestrator.measure.probe.choices import Choices
from orchestrator.measure.probe.dimensions import NEED_A_CONTROL, Dimension, measured, no_claim
from orchestrator.measure.statistics import Ratio, median, not_comparable, ratio
from orchestrator.units import counted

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
    from orchestrator.measure.probe import two_sample  # numpy, which no other verb should have to load

    changed = [(_text(a), _text(b)) for a, b in zip(off.greedy, on.greedy, strict=True) if _text(a) != _text(b)]
    control = sum(_text(a) != _text(b) for a, b in zip(off.greedy, off.greedy_again, strict=True))
    prompts = len(on.greedy)
    figures: dict[str, Any] = {"diverged": len(changed), "control_diverged": control}
    if choices := off.choices:
        greedy_fails, detail = choices.is_lossy, _by_tokens(choices)
        figures |= {"tokens": choices.tokens, "departures": len(choices.departures)}
        figures |= {"beyond_noise": len(choices.beyond_noise), "tolerance": round(choices.tolerance, 3)}
    else:
        greedy_fails = two_sample.more_often(len(changed), control, prompts) < _DIVERGENCE_ALPHA
        detail = _by_texts(changed, control, prompts)
    greedy = _text(off.most_likely or Reply())
    p_value, power = two_sample.same_distribution(list(map(_text, off.sampled)), list(map(_text, on.sampled)), greedy)
    detail += (
        f". Sampled: p = {p_value:.3f} on {len(on.sampled)} a side, with power {power:.0%} at {two_sample.ALPHA} "
        f"against a server that turns greedy {two_sample.SHIFT:.0%} of the time"
    )
    lossy = greedy_fails or p_value <= two_sample.ALPHA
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
