"""Checks that the server is the one that was asked for."""

from pathlib import PurePath

from orchestrator.endpoint.listing import is_same_model
from orchestrator.measure.gate.evidence import Evidence, Finding, pass_if
from orchestrator.measure.suites.speeds import speeds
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
