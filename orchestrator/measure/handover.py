"""The record that travels with a served endpoint, and the rule for when two servers answer equally well.

The record holds all that another tool needs to use the endpoint and to cite it. Two servers have *parity* if their
gates show that they answer equally well. Only then is it fair to compare their speeds.
"""

from msgspec import Struct
from msgspec.structs import replace

from orchestrator.causes import Cause
from orchestrator.endpoint.reply import Endpoint
from orchestrator.errors import BadInput
from orchestrator.host.ports import is_private
from orchestrator.measure.gate.result import GateResult
from orchestrator.runs.records import fingerprint
from orchestrator.units import format_list

# Two scores have parity within this share of the items. That is two of 22, about what a set-up differs from itself by.
PARITY_SHARE = 0.1


class FidelitySummary(Struct, frozen=True, kw_only=True):
    """This holds how far the gate's `fidelity` check found a server to be from its baseline."""

    baseline: str
    baseline_id: str
    mean_kl: float
    max_kl: float | None
    deepest: int
    passed: bool

    @classmethod
    def of(cls, gate: GateResult) -> "FidelitySummary | None":
        """Return the summary of a gate's fidelity, or None if the gate did not measure it."""
        fidelity = gate.fidelity
        if fidelity is None:
            return None
        return cls(
            baseline=fidelity.baseline,
            baseline_id=fidelity.baseline_id,
            mean_kl=fidelity.mean_kl,
            max_kl=fidelity.max_kl,
            deepest=fidelity.deepest,
            passed="fidelity" in gate.passed_checks,
        )

    def __str__(self) -> str:
        text = f"KL {self.mean_kl:.4f} to {self.deepest:,} tokens"
        if self.max_kl:
            text += f" against a max_kl of {self.max_kl:g}"
        return text


class GateSummary(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """This holds the part of a gate's result that decides parity."""

    passed: bool
    corpus: str
    items: int
    correct: int
    waived: list[str] = []
    fidelity: FidelitySummary | None = None

    @classmethod
    def of(cls, gate: GateResult) -> "GateSummary":
        return cls(
            passed=gate.passed,
            corpus=gate.corpus,
            items=gate.items,
            correct=gate.correct,
            waived=gate.waived,
            fidelity=FidelitySummary.of(gate),
        )

    def __str__(self) -> str:
        text = f"{self.correct}/{self.items} right"
        if self.fidelity:
            text += f", {self.fidelity}"
        if self.waived:
            text += f", with {format_list(self.waived)} waived"
        return text


class Handover(Endpoint, frozen=True, kw_only=True):
    """A Handover is an endpoint together with what is known of its server."""

    hosted: bool = False
    ctx_per_slot: int | None = None
    slots: int | None = None
    kv_pool_tokens: int | None = None
    engine_pin: str | None = None
    weights: str | None = None
    flags: list[str] = []
    speculative: str | None = None
    configuration: dict[str, str] = {}  # the launch in named parts, for `compare`
    gate: GateSummary | None = None
    fingerprint: str = ""

    def sealed(self) -> "Handover":
        """Return a copy whose `fingerprint` covers all of its other fields."""
        unsealed = replace(self, fingerprint="")
        return replace(self, fingerprint=fingerprint(unsealed))


def parity_problem(first: GateSummary | None, second: GateSummary | None) -> str | None:
    """Return the reason why two servers cannot be taken to answer equally well, or None if they can."""
    if first is None or second is None:
        return "no gate result"
    if not (first.passed and second.passed):
        return "a gate failed"
    if rests_on_fidelity(first, second):  # finer evidence than the score, which moves between two runs of one server
        return None
    if first.corpus != second.corpus or first.items != second.items:
        return "the gates asked different questions"
    if abs(first.correct - second.correct) > PARITY_SHARE * first.items:
        return f"the gates got {first.correct} and {second.correct} of {first.items} right"
    return None


def rests_on_fidelity(first: GateSummary, second: GateSummary) -> bool:
    """Return True if both gates passed the fidelity check against the same baseline."""
    if first.fidelity is None or second.fidelity is None:
        return False
    both_passed = first.fidelity.passed and second.fidelity.passed
    return both_passed and first.fidelity.baseline_id == second.fidelity.baseline_id


def parity_basis(first: GateSummary, second: GateSummary) -> str:
    """Return, in words, the evidence for the parity of two gates that have it."""
    if first.fidelity and rests_on_fidelity(first, second):
        return f"fidelity to the baseline {first.fidelity.baseline}: {first.fidelity} and {second.fidelity}"
    return f"the gates' {first.items} items alone, since the two did not pass fidelity against one baseline"


def is_hosted(endpoint: Endpoint, *, spend: bool, self_hosted: bool) -> bool:
    """Return True if the endpoint looks like a paid API. Raise if it does and the user has not agreed to pay.

    Only the URL is read, so nothing is sent before the refusal.
    """
    if self_hosted or is_private(endpoint.host):
        return False
    if not (spend and endpoint.api_key_env):
        message = f"{endpoint.host} looks like a hosted API, where this run costs money."
        hint = "Give both --api-key-env NAME and --spend; or --self-hosted if the server is your own."
        raise BadInput(Cause.HOSTED_REFUSED, message, hint)
    return True
