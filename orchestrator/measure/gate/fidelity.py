"""The server's token probabilities, against those that a trusted one gave."""

from functools import partial
from pathlib import Path

from orchestrator.errors import Failure, Refused
from orchestrator.measure.fidelity.baseline import Baseline, read_baseline
from orchestrator.measure.fidelity.comparing import compare
from orchestrator.measure.fidelity.result import Fidelity
from orchestrator.measure.gate.asker import Asker
from orchestrator.measure.gate.evidence import Finding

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
