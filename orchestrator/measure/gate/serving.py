"""Checks that the server is serving what was asked for.

They cover its model, context, GPU, memory and speed, and how close its token probabilities are to a baseline's.
An embedding or rerank model generates no text, so it is asked instead to tell related texts from unrelated ones.
"""

import math
from functools import partial
from pathlib import Path, PurePath

from msgspec import Struct

from orchestrator.endpoint.client import Client
from orchestrator.endpoint.facts import is_same_model
from orchestrator.endpoint.predictions import embed, rerank
from orchestrator.errors import Failure, Refused
from orchestrator.measure.fidelity import Baseline, Fidelity, measure_fidelity, read_baseline
from orchestrator.measure.gate.evidence import Asker, Claims, Evidence, Finding, Reading, Trouble, pass_if
from orchestrator.measure.gate.result import Status
from orchestrator.units import format_figure, format_mib

_CHANGES_SHOWN = 6
_SLOW_SHARE = 0.45  # in public figures, sound servers reach from half to over four fifths of the bandwidth's limit
_BANDWIDTH_BOUND_TPS = 100  # above this, the fixed cost of each step counts for more than the bandwidth

# Each is a query, a text that answers it, and a text that does not.
_RELEVANCE_CASES = (
    (
        "How much revenue did the company report?",
        "The company reported revenue of $4 billion.",
        "Knead the dough well.",
    ),
    (
        "What is the capital of France?",
        "Paris is the capital of France.",
        "Tighten each bolt with a torque wrench.",
    ),
    (
        "How do bees make honey?",
        "Bees make honey from the nectar of flowers.",
        "The bond matures in ten years.",
    ),
    (
        "Why does the server run out of memory?",
        "The server's cache uses all of its memory.",
        "She sang two folk songs.",
    ),
)


class RelevanceScores(Struct, frozen=True):
    """This holds an embedding or rerank model's scores for the relevance cases. A failed request gives None."""

    pairs: list[list[float] | None]  # for each case, the score of the related text and then of the unrelated one
    first_pair_swapped: list[float] | None  # the first case again, with its texts in the other order

    @property
    def usable_pairs(self) -> list[list[float]]:
        """Return each case's scores for its related and its unrelated text, if both came back as finite numbers."""
        return [pair for pair in self.pairs if pair and all(map(math.isfinite, pair))]

    @property
    def correct(self) -> int:
        """Return how often the related text scored higher."""
        return sum(related > unrelated for related, unrelated in self.usable_pairs)


def model_identity(evidence: Evidence) -> Finding:
    """Check that the server lists, answers as and has loaded the model that was asked for."""
    model = evidence.model
    facts = evidence.facts
    fix = "Another server may hold the port; check the model's name."

    is_listed = any(is_same_model(model, name) for name in facts.model_ids + facts.other_names)
    if facts.model_ids and not is_listed:
        return Finding("fail", f"asked for {model}, but the server lists {', '.join(facts.model_ids[:3])}", fix)

    names_in_replies = {reply.model for reply in evidence.all_replies if reply.model}
    for name in sorted(names_in_replies):
        if not is_same_model(model, name) and name not in facts.other_names:
            return Finding("fail", f"asked for {model}, but {name} answered", fix)

    launched_path = evidence.claims.model_path
    if launched_path and facts.model_path and PurePath(facts.model_path) != PurePath(launched_path):
        return Finding("fail", f"launched {launched_path}, but the server has loaded {facts.model_path}", fix)
    if not facts.model_ids and not names_in_replies:
        return Finding("unknown", "the server names no model")
    return Finding("pass", model)


def context(evidence: Evidence) -> Finding:
    """Check that each slot has as much context as the entry asked for."""
    asked_tokens = evidence.claims.ctx_per_slot
    served_tokens = evidence.facts.ctx_per_slot
    detail = f"{format_figure(served_tokens, ',')} tokens a slot"
    if proven_tokens := evidence.longest_proven_tokens:
        detail += f"; longest prompt proven: {proven_tokens:,}"

    if asked_tokens is None:
        return Finding("skipped", f"no context size was asked for; {detail}")
    if served_tokens is None:
        return Finding("unknown", f"asked for {asked_tokens:,} tokens, but the server does not report its context")
    if served_tokens < asked_tokens:
        fix = "n_parallel divides ctx_size between the slots, and the model's own limit caps it; check extra_args too."
        return Finding("fail", f"asked for {asked_tokens:,}, got {detail}", fix)
    return Finding("pass", detail)


def gpu_offload(evidence: Evidence) -> Finding:
    """Check that as many layers are on the GPU as the entry asked for."""
    claims = evidence.claims
    fix = "Check that the engine is a GPU build and the driver works (`orchestrator doctor`), or set n_gpu_layers = 0."
    if not (claims.gpu_layers or claims.expects_gpu):
        return Finding("skipped", "no GPU layers were asked for")
    if claims.uses_gpu is False:
        return Finding("fail", "the model was meant for a GPU, but it runs on the CPU", fix)
    if claims.layers_offloaded is None or claims.layers_total is None:
        return Finding("unknown", "the log does not say where the layers are", "Remove any -lv from extra_args.")
    wanted_layers = min(claims.gpu_layers or 1, claims.layers_total)
    detail = f"{claims.layers_offloaded} of {claims.layers_total} layers are on the GPU"
    return pass_if(claims.layers_offloaded >= wanted_layers, detail, fix)


def headroom(evidence: Evidence) -> Finding:
    """Check that the box's available memory stayed above its floor throughout the gate."""
    lowest_mib = evidence.lowest_headroom_mib
    floor_mib = evidence.claims.memory_floor_mib
    if lowest_mib is None or floor_mib is None:
        return Finding("skipped", "this server's memory cannot be measured from here")
    detail = f"{format_mib(lowest_mib)} at its lowest, the longest prompt included (floor: {format_mib(floor_mib)})"
    return pass_if(lowest_mib >= floor_mib, detail, "Lower ctx_size or cache_ram_mib.")


def decode_speed(evidence: Evidence) -> Finding:
    """Check the speed of decoding after each document: against the settings, the box and the other documents."""
    floor = evidence.settings.min_decode_tps
    speeds = [(reading, reading.decode_tps) for reading in evidence.readings if reading.decode_tps]
    if not speeds:
        status: Status = "skipped" if floor is None else "unknown"
        return Finding(status, "no reply was long enough to time", "Measure its speed with `orchestrator bench`.")

    detail = ", ".join(f"{format_figure(tps)} tokens/s after {reading.label}" for reading, tps in speeds)
    if floor is not None:
        detail += f" (floor: {floor:g})"
        if any(tps < floor for _, tps in speeds):
            return Finding("fail", detail, Trouble.SLOW)
        if len(speeds) < len(evidence.readings):
            return Finding("unknown", f"{detail}; after another document, no reply was long enough to time")
    for reading, tps in speeds:
        if slowness := _slow_for_the_box(reading, tps, evidence.claims) or _slow_for_its_depth(reading, tps, speeds):
            return Finding("warn", f"{detail}; {slowness}", Trouble.SLOW)
    if floor is None:
        return Finding("skipped", f"{detail}; set gate.min_decode_tps to require a speed")
    return Finding("pass", detail)


def fidelity(asker: Asker) -> Finding:
    """Check that the server's token probabilities are close to those that a trusted server gave."""
    baseline_path = asker.evidence.settings.baseline
    if not baseline_path:
        return Finding("skipped", "there is no baseline", "Record one with `orchestrator baseline`.")
    baseline = read_baseline(Path(baseline_path))
    try:
        return _judge_against(baseline, asker)
    except (Failure, Refused) as error:
        return Finding("unknown", error.message, error.hint)


def score_relevance(client: Client, kind: str) -> RelevanceScores:
    """Have an embedding or rerank model score the texts of each relevance case."""
    pairs = []
    for query, related, unrelated in _RELEVANCE_CASES:
        pairs.append(_score_texts(client, kind, query, [related, unrelated]))
    query, related, unrelated = _RELEVANCE_CASES[0]
    return RelevanceScores(pairs, _score_texts(client, kind, query, [unrelated, related]))


def judge_relevance(scores: RelevanceScores, floor: float) -> dict[str, Finding]:
    """Return the findings about an embedding or rerank model's scores, by the name of each check.

    The related text must score higher than the unrelated one in more than `floor` of the cases.
    """
    findings = {}
    cases = len(scores.pairs)
    usable = len(scores.usable_pairs)
    detail = f"{usable} of {cases} requests gave usable results (finite, not zero, and all of one size)"
    findings["all_answered"] = pass_if(usable == cases, detail)

    is_accurate = scores.correct > floor * cases or scores.correct == cases
    detail = f"the related text scored higher {scores.correct} of {cases} times (must be over {floor:.0%})"
    findings["accuracy"] = pass_if(is_accurate, detail, "Check --pooling, and the entry's kind.")

    first_pair = scores.pairs[0]
    if first_pair and scores.first_pair_swapped:
        both_times = zip(first_pair, reversed(scores.first_pair_swapped), strict=True)
        if all(math.isclose(first, again, rel_tol=0.05, abs_tol=0.01) for first, again in both_times):
            findings["repeatable"] = Finding("pass", "the scores stay the same when the texts change places")
        else:
            findings["repeatable"] = Finding("fail", "the scores change when the texts change places")
    return findings


def _slow_for_the_box(reading: Reading, tps: float, claims: Claims) -> str | None:
    """Describe a speed that is far below what the memory's bandwidth allows at this document's depth."""
    if not claims.decode_ceiling_tps:
        return None
    ceiling_tps = 1 / (1 / claims.decode_ceiling_tps + claims.cached_token_s * (reading.prompt_tokens or 0))
    if tps >= _SLOW_SHARE * min(ceiling_tps, _BANDWIDTH_BOUND_TPS):
        return None
    return f"after {reading.name}, that is {tps / ceiling_tps:.0%} of the {ceiling_tps:,.0f} that the bandwidth allows"


def _slow_for_its_depth(reading: Reading, tps: float, speeds: list[tuple[Reading, float]]) -> str | None:
    """Describe a speed that is far below another document's. Depth slows a step at most in proportion."""
    for other, other_tps in speeds:
        depth_ratio = max(len(reading.text) / len(other.text), 1)
        if tps < _SLOW_SHARE * min(other_tps / depth_ratio, _BANDWIDTH_BOUND_TPS):
            return f"{reading.name} is {other_tps / tps:.1f} times as slow as {other.name}, more than depth explains"
    return None


def _judge_against(baseline: Baseline, asker: Asker) -> Finding:
    """Compare the server with a baseline, and keep the figures in the evidence."""
    evidence = asker.evidence
    configuration = evidence.claims.configuration
    if difference := baseline.tokenisation.difference(asker.client):
        weights = configuration.get("weights") or evidence.facts.weights_name or evidence.model
        baseline_weights = baseline.weights or baseline.model
        detail = f"{weights} has another tokenizer than the baseline's {baseline_weights}: {difference}"
        fix = "Use a baseline that was recorded from this model. If this one was, the tokenizer has been broken."
        return Finding("fail", detail, fix)

    on_step = partial(asker.working, "fidelity")
    measured = measure_fidelity(
        baseline, asker.client, evidence.facts, configuration, evidence.settings.max_kl, on_step
    )
    evidence.fidelity = measured
    lines = [
        _describe_divergence(measured),
        ", ".join(f"{part}: {kl:.4f}" for part, kl in measured.parts.items()),
        _describe_agreement(measured),
        _describe_differences(measured),
        *measured.template_diff,
    ]
    detail = "\n".join(lines)

    if measured.status != "pass":
        fix = "Undo the changes one at a time. For a loss that you accept, set gate.max_kl."
        if measured.differences == {}:
            fix = "Look for a damaged weights file, another driver, or a change in the entry's env."
        return Finding(measured.status, detail, fix)
    if measured.template_diff:
        return Finding("warn", detail, "If the new template is the one that you want, record the baseline again.")
    if not measured.reached_decoding:
        return Finding("warn", detail, "Switch the server's prompt cache on, and send it nothing else meanwhile.")
    return Finding("pass", detail)


def _describe_divergence(measured: Fidelity) -> str:
    """Return the first line of a fidelity finding, which is all that a card shows of it."""
    low, high = measured.interval
    line = f"KL {measured.mean_kl:.4f} ({low:.4f} to {high:.4f}) from the baseline {measured.baseline}"
    if measured.max_kl is None:
        line += f", {measured.mean_kl / measured.floor:.1f} times the floor of {measured.floor:.4f}"
    else:
        line += f", where max_kl is {measured.max_kl:g}"
    if part := measured.worst_part:
        line += f", but {measured.parts[part]:.4f} at {part}"
    if measured.positions_left_out:
        line += f"; {measured.positions_left_out} positions lie beyond this context"
    if not measured.reached_decoding:
        line += "; decoding was not tested, since the server did not go on from its cache"
    if measured.template_diff:
        line += "; the template differs"
    return line


def _describe_agreement(measured: Fidelity) -> str:
    line = f"the same top token at {measured.top_token_agreement:.0%} of {measured.positions} positions"
    if measured.perplexity and measured.baseline_perplexity:
        change_percent = 100 * (measured.perplexity / measured.baseline_perplexity - 1)
        line += f"; perplexity {measured.baseline_perplexity:.4g} to {measured.perplexity:.4g} ({change_percent:+.3g}%)"
    return line


def _describe_differences(measured: Fidelity) -> str:
    """Say how the server's set-up differs from the baseline's."""
    if measured.differences is None:
        return "the set-ups cannot be compared, since a server at a URL does not report its own"
    changes = [_describe_change(old, new) for old, new in measured.differences.values()]
    if not changes:
        return "the box, pin, flags and name of the weights are the same"
    if len(changes) > _CHANGES_SHOWN:  # between two engines, every flag differs
        shown = changes[: _CHANGES_SHOWN - 1]
        changes = [*shown, f"and {len(changes) - len(shown)} more, which --json lists"]
    return f"changed: {', '.join(changes)}"


def _describe_change(old: str | None, new: str | None) -> str:
    if old and new:
        return f"{old} to {new}"
    if old:
        return f"without {old}"
    return f"with {new}"


def _score_texts(client: Client, kind: str, query: str, texts: list[str]) -> list[float] | None:
    """Return how relevant each text is to the query, or None if the server gave no usable answer."""
    if kind == "rerank":
        return rerank(client, query, texts)
    vectors = embed(client, [query, *texts])
    if vectors is None:
        return None
    query_vector, *text_vectors = vectors
    if any(len(vector) != len(query_vector) for vector in text_vectors):
        return None
    return [_cosine(query_vector, vector) for vector in text_vectors]


def _cosine(first: list[float], second: list[float]) -> float:
    """Return the cosine of the angle between two vectors, or NaN if either is zero or too large to measure."""
    lengths = math.hypot(*first) * math.hypot(*second)
    if not 0 < lengths < math.inf:
        return math.nan
    return sum(a * b for a, b in zip(first, second, strict=True)) / lengths
