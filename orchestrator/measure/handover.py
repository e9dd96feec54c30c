"""The record that travels with a served endpoint: all that another tool needs to use it, and to cite it."""

from msgspec import Struct
from msgspec.structs import replace

from orchestrator.causes import Cause
from orchestrator.endpoint.reply import Endpoint
from orchestrator.errors import BadInput
from orchestrator.host.ports import is_private
from orchestrator.measure.gate.result import GateResult
from orchestrator.runs.records import fingerprint
from orchestrator.units import listed

PARITY_SHARE = 0.1  # of the gate's items: two of 22, about what one configuration differs from itself by


class Distance(Struct, frozen=True, kw_only=True):
    """What a gate's `fidelity` found."""

    baseline: str
    baseline_id: str
    mean_kl: float
    max_kl: float | None
    deepest: int
    passed: bool

    def __str__(self) -> str:
        limit = f" against a max_kl of {self.max_kl:g}" if self.max_kl else ""
        return f"KL {self.mean_kl:.4f} to {self.deepest:,} tokens{limit}"


class GateSummary(Struct, frozen=True, kw_only=True, omit_defaults=True):
    passed: bool
    corpus: str
    items: int
    correct: int
    waived: list[str] = []
    fidelity: Distance | None = None

    @classmethod
    def of(cls, gate: GateResult) -> "GateSummary":
        distance = None
        if found := gate.fidelity:
            distance = Distance(
                baseline=found.baseline,
                baseline_id=found.baseline_id,
                mean_kl=found.mean_kl,
                max_kl=found.max_kl,
                deepest=found.deepest,
                passed="fidelity" in gate.passed_checks,
            )
        return cls(
            passed=gate.passed,
            corpus=gate.corpus,
            items=gate.items,
            correct=gate.correct,
            waived=gate.waived,
            fidelity=distance,
        )

    def __str__(self) -> str:
        score = f"{self.correct}/{self.items} right"
        if self.fidelity:
            score += f", {self.fidelity}"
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
    if rests_on_fidelity(first, second):  # the items' score moves more than that between two runs of one server
        return None
    if (first.corpus, first.items) != (second.corpus, second.items):
        return "the gates asked different questions"
    if abs(first.correct - second.correct) > PARITY_SHARE * first.items:
        return f"the gates got {first.correct} and {second.correct} of {first.items} right"
    return None


def rests_on_fidelity(first: GateSummary, second: GateSummary) -> bool:
    a, b = first.fidelity, second.fidelity
    return bool(a and b and a.passed and b.passed and a.baseline_id == b.baseline_id)


def parity_basis(first: GateSummary, second: GateSummary) -> str:
    """What the parity of two gates that have it rests on."""
    if first.fidelity and rests_on_fidelity(first, second):
        return f"fidelity to the baseline {first.fidelity.baseline}: {first.fidelity} and {second.fidelity}"
    return f"the gates' {first.items} items alone, since the two did not pass fidelity against one baseline"


def is_hosted(endpoint: Endpoint, *, spend: bool, self_hosted: bool) -> bool:
    """Whether it is a paid API, which is refused without consent. Only the URL is read, so nothing is sent first."""
    hosted = not (self_hosted or is_private(endpoint.host))
    if hosted and not (spend and endpoint.api_key_env):
        hint = "Give both --api-key-env NAME and --spend; or --self-hosted if the server is your own."
        raise BadInput(
            Cause.HOSTED_REFUSED, f"{endpoint.host} looks like a hosted API, where this run costs money.", hint
        )
    return hosted
