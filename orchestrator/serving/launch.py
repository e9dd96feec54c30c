"""The record of one load: exactly what was started, what was predicted, and what was seen."""

from msgspec import Struct

from orchestrator.endpoint.values import Endpoint
from orchestrator.engines.logs import LogFacts
from orchestrator.engines.values import Knobs, Sizing
from orchestrator.fit.audit import Audit
from orchestrator.fit.verdict import Fit
from orchestrator.host.box import Box
from orchestrator.registry.values import Model
from orchestrator.runs.records import fingerprint, to_plain
from orchestrator.weights.identity import Identity
from orchestrator.weights.values import Bundle


class Launch(Struct, frozen=True, kw_only=True):
    name: str
    kind: str
    configuration: str  # see `configuration_of`
    engine: str
    pin: str
    pinned: bool
    argv: list[str]
    tuning: dict[str, str]
    env: dict[str, str]
    knobs: Knobs
    weights: Bundle
    identity: Identity
    box: Box
    endpoint: Endpoint
    sizing: Sizing
    fit: Fit
    # Known once it is ready.
    load_s: float | None = None
    observed: LogFacts | None = None
    audits: list[Audit] = []
    headroom_mib: float | None = None


def configuration_of(model: Model, *, with_gate: bool = False) -> str:
    """A fingerprint of what the registry says, which moving an entry or editing a comment does not change."""
    fields = to_plain(model)
    del fields["where"], fields["engine_spec"]["where"], fields["primary"]
    if not with_gate:
        del fields["gate"]
    template = model.chat_template_file
    # Unset keys are left out, so that a release which adds a key does not change every fingerprint.
    given = {key: value for key, value in fields.items() if value not in (None, (), [], {})}
    return fingerprint(given, template.read_bytes() if template and template.is_file() else None)
