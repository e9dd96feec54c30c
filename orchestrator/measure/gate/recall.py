"""Does the server read the whole of a long prompt? Any working model can find a code in it."""

from orchestrator.measure.gate.evidence import Evidence, Finding
from orchestrator.measure.suites.recall import DEPTHS


def recall(evidence: Evidence) -> Finding:
    readings = evidence.readings
    losses = [f"{reading.label} lost the {_listed(reading.lost_depths)}" for reading in readings if reading.lost_depths]
    recalled = [reading.label for reading in readings if reading.was_recalled]
    proof = f"the {_listed(list(DEPTHS))} of {_listed(recalled)}"
    lost, allowed = sum(len(reading.lost_depths) for reading in readings), evidence.settings.max_lost_codes
    detail = "; ".join(losses + [f"found {proof}"] * bool(recalled))
    if lost > allowed:
        fix = "Suspect RoPE or YaRN flags, a quantised KV cache, or a cut prompt. gate-replies.jsonl has the replies."
        return Finding("fail", detail, fix)
    if any(len(reading.found_at) < len(DEPTHS) for reading in readings):  # all_answered says why
        return Finding("skipped", "the gate stopped before every code was asked for")
    if lost:
        return Finding("pass", f"{detail} (lost codes allowed: {allowed})")
    return Finding("pass", f"found the codes at {proof}")


def _listed(words: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))
