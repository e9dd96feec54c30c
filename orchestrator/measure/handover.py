"""The record that travels with a served endpoint: all that another tool needs to use it, and to cite it."""

from msgspec import Struct
from msgspec.structs import replace

from orchestrator.endpoint.address import Endpoint
from orchestrator.errors import BadInput
from orchestrator.host.ports import is_private
from orchestrator.measure.gate.result import GateResult
from orchestrator.runs.records import fingerprint
from orchestrator.units import listed

PARITY_SHARE = 0.1  # of the gate's items: two of 22, about what one configuration differs from itself by


class GateSummary(Struct, frozen=True, kw_only=True, omit_defaults=True):
    passed: bool
    corpus: str
    items: int
    correct: int
    waived: list[str] = []

    @classmethod
    def of(cls, gate: GateResult) -> "GateSummary":
        return cls(passed=gate.passed, corpus=gate.corpus, items=gate.items, correct=gate.correct, waived=gate.waived)

    def __str__(self) -> str:
        score = f"{self.correct}/{self.items} right"
        return f"{score}, with {listed(self.waived)} waived" if self.waived else score


class Handover(Endpoint, frozen=True, kw_only=True):
    """An endpoint, with what is known of its server. `configuration` names each part of the launch, for `compare`."""

    hosted: bool = False
    ctx_per_slot: int | None = None
    slots: int | None = None
    kv_pool_tokens: int | None = None
    engine_pin: str | None = None
    weights: str | None = None
    flags: list[str] = []
    speculative: str | None = None
    configuration: dict[str, str] = {}
    gate: GateSummary | None = None
    fingerprint: str = ""

    def sealed(self) -> "Handover":
        return replace(self, fingerprint=fingerprint(replace(self, fingerprint="")))


def parity_problem(first: GateSummary | None, second: GateSummary | None) -> str | None:
    """Why two configurations cannot be taken to answer equally well. None if they can."""
    if first is None or second is None:
        return "no gate result"
    if not (first.passed and second.passed):
        return "a gate failed"
    if (first.corpus, first.items) != (second.corpus, second.items):
        return "the gates asked different questions"
    if abs(first.correct - second.correct) > PARITY_SHARE * first.items:
        return f"the gates got {first.correct} and {second.correct} of {first.items} right"
    return None


def is_hosted(endpoint: Endpoint, *, spend: bool, self_hosted: bool) -> bool:
    """Whether it is a paid API, which is refused without consent. Only the URL is read, so nothing is sent first."""
    hosted = not (self_hosted or is_private(endpoint.host))
    if hosted and not (spend and endpoint.api_key_env):
        hint = "Give both --api-key-env NAME and --spend; or --self-hosted if the server is your own."
        raise BadInput("hosted_refused", f"{endpoint.host} looks like a hosted API, where this run costs money.", hint)
    return hosted
