"""The gate, called directly on a scripted server."""

from orchestrator.measure.gate.evidence import Claims
from orchestrator.measure.gate.interview import run_gate
from orchestrator.registry.schema import GateSettings


def gate(server, claims=None, headroom=lambda: None, **settings):
    settings = GateSettings(**{"prompt_tokens": 2000, "request_timeout_s": 10} | settings)
    return run_gate(server.endpoint, claims or Claims(), settings, lowest_headroom_mib=headroom)


def check(result, name):
    return next(found for found in result.checks if found.name == name)
