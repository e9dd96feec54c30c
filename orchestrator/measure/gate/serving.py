"""Checks that the server is the one that was asked for.

The short gate for embedding and rerank models: can it tell a related text from an unrelated one?

The server's token probabilities, against those that a trusted one gave.
"""

import math
from functools import partial
from pathlib import Path, PurePath

from orchestrator.endpoint.client import Client
from orchestrator.endpoint.facts import is_same_model
from orchestrator.endpoint.predictions import embed, rerank
from orchestrator.errors import Failure, Refused
from orchestrator.measure.fidelity import Baseline, Fidelity, compare, read_baseline
from orchestrator.measure.gate.evidence import Asker, Evidence, Finding, pass_if
from orchestrator.measure.suites.suite import speeds
from orchestrator.units import figure, format_mib


def model_identity(evidence: Evidence) -> Finding:
    model, facts, launched = evidence.model, evidence.facts, evidence.claims.model_path
    fix = "Another server may hold the port; check the model's name."
    named = {reply.model for reply in evidence.replies + evidence.replies_for() if reply.model}
    strangers = sorted(name for name in named if not is_same_model(model, name) and name not in facts.other_names)
    if facts.model_ids and not any(is_same_model(model, name) for name in facts.model_ids + facts.other_names):
        return Finding("fail", f"asked for {model}, but the server lists {', '.join(facts.model_ids[:3])}", fix)
    if strangers:
        return Finding("fail", f"asked for {model}, but {strangers[0]} answered", fix)
    if launched and facts.model_path and PurePath(facts.model_path) != PurePath(launched):
        return Finding("fail", f"launched {launched}, but the server has loaded {facts.model_path}", fix)
    return Finding("pass", model) if facts.model_ids or named else Finding("unknown", "the server names no model")


def context(evidence: Evidence) -> Finding:
    asked, served = evidence.claims.ctx_per_slot, evidence.facts.ctx_per_slot
    longest = evidence.longest_proven_tokens
    detail = f"{figure(served, ',')} tokens a slot"
    if longest:
        detail += f"; longest prompt proven: {longest:,}"
    if asked is None:
        return Finding("skipped", f"none was asked for; {detail}")
    if served is None:
        return Finding("unknown", f"asked for {asked:,}, and the server does not say")
    if served < asked:
        fix = "n_parallel divides ctx_size between the slots, and the model's own limit caps it; check extra_args too."
        return Finding("fail", f"asked for {asked:,}, got {detail}", fix)
    return Finding("pass", detail)


def gpu_offload(evidence: Evidence) -> Finding:
    claims = evidence.claims
    fix = "Check that the engine is a GPU build and the driver works (`orchestrator doctor`), or set n_gpu_layers = 0."
    if not (claims.gpu_layers or claims.expects_gpu):
        return Finding("skipped", "no GPU layers were asked for")
    if claims.uses_gpu is False:
        return Finding("fail", "it was meant for a GPU, and the model runs on the CPU", fix)
    if claims.layers_offloaded is None or claims.layers_total is None:
        return Finding("unknown", "the log does not say where the layers are", "Take any -lv out of extra_args.")
    detail = f"{claims.layers_offloaded} of {claims.layers_total} layers are on the GPU"
    return pass_if(claims.layers_offloaded >= min(claims.gpu_layers or 1, claims.layers_total), detail, fix)


def headroom(evidence: Evidence) -> Finding:
    lowest, floor = evidence.lowest_headroom_mib, evidence.claims.memory_floor_mib
    if lowest is None or floor is None:
        return Finding("skipped", "this server's memory is not ours to see")
    detail = f"{format_mib(lowest)} at its lowest, the longest prompt included (floor: {format_mib(floor)})"
    return pass_if(lowest >= floor, detail, "Lower ctx_size or cache_ram_mib.")


def decode_speed(evidence: Evidence) -> Finding:
    speed, floor = speeds(evidence.rows).decode_tps, evidence.settings.min_decode_tps
    detail = f"{figure(speed)} tokens/s"
    if floor is None:
        return Finding("skipped", f"{detail}; gate.min_decode_tps sets a floor")
    if speed is None:
        return Finding("unknown", "no reply was long enough to time")
    fix = "Look for a CPU fallback or low GPU clocks; a GB10 stuck near 800 MHz needs its power cord pulled."
    return pass_if(speed >= floor, f"{detail} (floor: {floor:g})", fix)


# A query, a text that answers it, and one that does not.
TRIPLES = (
    (
        "How much revenue did the company report?",
        "The company reported revenue of $4 billion.",
        "Knead the dough well.",
    ),
    ("What is the capital of France?", "Paris is the capital of France.", "Tighten each bolt with a torque wrench."),
    ("How do bees make honey?", "Bees make honey from the nectar of flowers.", "The bond matures in ten years."),
    (
        "Why does the server run out of memory?",
        "The server's cache uses all of its memory.",
        "She sang two folk songs.",
    ),
)
_SAME = 0.99


def cosine(first: list[float], second: list[float]) -> float:
    lengths = math.hypot(*first) * math.hypot(*second)
    return sum(a * b for a, b in zip(first, second, strict=False)) / lengths if lengths else math.nan


def gather(client: Client, kind: str) -> tuple[list[list[float] | None], list[float] | None]:
    """For each triple the scores of its two texts, and the first triple's again in the other order."""

    def scores(query: str, texts: list[str]) -> list[float] | None:
        if kind == "rerank":
            return rerank(client, query, texts)
        vectors = embed(client, [query, *texts])
        if vectors is None or len(set(map(len, vectors))) > 1:
            return None
        return [cosine(vectors[0], vector) for vector in vectors[1:]]

    first_query, related, unrelated = TRIPLES[0]
    return [scores(query, texts) for query, *texts in TRIPLES], scores(first_query, [unrelated, related])


def usable(scores: list[list[float] | None]) -> list[list[float]]:
    return [pair for pair in scores if pair and all(map(math.isfinite, pair))]


def judge(scores: list[list[float] | None], reversed_first: list[float] | None, floor: float) -> dict[str, Finding]:
    good = usable(scores)
    count = f"{len(good)} of {len(scores)} requests gave finite, non-zero results of one size"
    findings = {"all_answered": pass_if(len(good) == len(scores), count)}
    right = sum(related > unrelated for related, unrelated in good)
    enough = right > floor * len(scores) or right == len(scores)
    detail = f"the related text won {right} of {len(scores)} times (must be over {floor:.0%})"
    findings["accuracy"] = pass_if(enough, detail, "Check --pooling, and the kind.")
    if scores[0] and reversed_first:
        twice = zip(scores[0], reversed(reversed_first), strict=True)
        steady = all(math.isclose(first, again, rel_tol=0.05, abs_tol=1 - _SAME) for first, again in twice)
        findings["repeatable"] = pass_if(steady, f"scores {'hold' if steady else 'change'} when the order does")
    return findings


_CHANGES_SHOWN = 6


def fidelity(asker: Asker) -> Finding:
    if not asker.evidence.settings.baseline:
        return Finding("skipped", "there is no baseline", "Record one with `orchestrator baseline`.")
    baseline = read_baseline(Path(asker.evidence.settings.baseline))
    try:
        return _against(baseline, asker)
    except (Failure, Refused) as error:
        return Finding("unknown", error.message, error.hint)


def _against(baseline: Baseline, asker: Asker) -> Finding:
    client, evidence = asker.client, asker.evidence
    configuration = evidence.claims.configuration
    if difference := baseline.tokenisation.difference(client):
        ours = configuration.get("weights") or evidence.facts.weights_name or evidence.model
        detail = f"{ours} has another tokenizer than the baseline's {baseline.weights or baseline.model}: {difference}"
        return Finding("fail", detail, "Use this model's own baseline. If this is it, the tokenizer has been broken.")
    on_step = partial(asker.working, "fidelity")
    found = compare(baseline, client, evidence.facts, configuration, evidence.settings.max_kl, on_step)
    evidence.fidelity = found
    detail = "\n".join([_headline(found), *_figures(found), _what_differs(found), *found.template_diff])
    if found.status == "pass" and found.template_diff:
        return Finding("warn", detail, "If the new template is the one that you want, record the baseline again.")
    if found.status == "pass" and not found.reached_decoding:
        return Finding("warn", detail, "Switch the server's prompt cache on, and leave the server to itself.")
    return Finding(found.status, detail, _fix(found) if found.status != "pass" else None)


def _headline(found: Fidelity) -> str:
    low, high = found.interval
    limit = f"{found.mean_kl / found.floor:.1f} times the floor of {found.floor:.4f}"
    if found.max_kl is not None:
        limit = f"where max_kl is {found.max_kl:g}"
    text = f"KL {found.mean_kl:.4f} ({low:.4f} to {high:.4f}) from the baseline {found.baseline}, {limit}"
    if part := found.worst_part:
        text += f", but {found.parts[part]:.4f} at {part}"
    if found.positions_left_out:
        text += f"; {found.positions_left_out} positions lie beyond this context"
    if not found.reached_decoding:
        text += "; decoding was not tested, since the server did not go on from its cache"
    if found.template_diff:
        text += "; the template differs"
    return text


def _figures(found: Fidelity) -> list[str]:
    agreement = f"the same top token at {found.top_token_agreement:.0%} of {found.positions} positions"
    if found.perplexity and found.baseline_perplexity:
        change = found.perplexity / found.baseline_perplexity - 1
        agreement += f"; perplexity {found.baseline_perplexity:.4g} to {found.perplexity:.4g} ({100 * change:+.3g}%)"
    return [", ".join(f"{part}: {kl:.4f}" for part, kl in found.parts.items()), agreement]


def _what_differs(found: Fidelity) -> str:
    if found.differences is None:
        return "a server at a URL does not say what differs in its set-up"
    changes = [_change(old, new) for old, new in found.differences.values()]
    if len(changes) > _CHANGES_SHOWN:  # between two engines, every flag differs
        changes[_CHANGES_SHOWN - 1 :] = [f"and {len(changes) - _CHANGES_SHOWN + 1} more, which --json lists"]
    return f"changed: {', '.join(changes)}" if changes else "the box, pin, flags and name of the weights are the same"


def _change(old: str | None, new: str | None) -> str:
    if old and new:
        return f"{old} to {new}"
    return f"without {old}" if old else f"with {new}"


def _fix(found: Fidelity) -> str:
    if found.differences == {}:
        return "Look for a damaged weights file, another driver, or a change in the entry's env."
    return "Undo the changes one at a time. For a loss that you accept, set gate.max_kl."
