"""The record of one load: exactly what was started, what was predicted, and what was seen."""

from msgspec import Struct

from orchestrator.endpoint.address import Endpoint
from orchestrator.engines.knobs import Knobs
from orchestrator.engines.logs import LogFacts
from orchestrator.engines.sizing import Sizing
from orchestrator.fit.audit import Audit
from orchestrator.fit.verdict import Fit
from orchestrator.host.box import Box
from orchestrator.registry.overrides import Overrides
from orchestrator.weights.files import Bundle
from orchestrator.weights.identity import Identity


class Launch(Struct, frozen=True, kw_only=True):
    name: str
    kind: str
    configuration: str  # see `configuration_of`
    overrides: Overrides = {}
    engine: str  # its kind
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

    @property
    def kv_mib(self) -> float | None:
        return self.observed.kv_mib if self.observed else None

    @property
    def mapped_mib(self) -> float:
        return self.observed.mapped_mib if self.observed else 0
