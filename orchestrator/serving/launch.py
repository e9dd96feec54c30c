"""The record of one load: exactly what was started, what was predicted, and what was seen."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from msgspec import Struct
from msgspec.structs import force_setattr

from orchestrator.endpoint.reply import Endpoint
from orchestrator.engines.base import Knobs
from orchestrator.engines.command import RemoteRank
from orchestrator.engines.logs import ON_THE_CPU, LogFacts
from orchestrator.engines.sizing import PARTS, Sizing
from orchestrator.engines.target import KINDS, read_log
from orchestrator.fit.verdict import Audit, Fit, PoolFit
from orchestrator.host.box import Box, available_now_mib
from orchestrator.host.memory import HOST, Pool, host_pool
from orchestrator.host.nvidia import nvml
from orchestrator.host.sensors import read_gpus
from orchestrator.registry.overrides import Overrides
from orchestrator.registry.schema import STALL_TIMEOUT_S
from orchestrator.secrets import variables_without_secrets, with_bare_urls, without_secrets, words_without_secrets
from orchestrator.weights.files import Bundle
from orchestrator.weights.read import Identity

_SAMPLE_S = 0.2


class Launch(Struct, frozen=True, kw_only=True):
    """A Launch is the record in launch.json."""

    name: str
    kind: str
    configuration: str  # the entry's fingerprint
    overrides: Overrides = {}
    engine: str  # the engine's kind
    pin: str
    pinned: bool
    argv: list[str]
    tuning: dict[str, str]
    env: dict[str, str]
    knobs: Knobs
    weights: Bundle
    identity: Identity
    box: Box
    processor: str | None = None
    endpoint: Endpoint
    sizing: Sizing
    fit: Fit
    expects_gpu: bool = False
    remote_ranks: list[RemoteRank] = []
    files: dict[str, str] = {}  # each file that it read, with its stamp from `stamps_of`
    stall_timeout_s: float = STALL_TIMEOUT_S
    # These are known once the server is ready.
    load_s: float | None = None
    observed: LogFacts | None = None
    audits: list[Audit] = []
    headroom_mib: float | None = None
    private_mib: float | None = None  # what its processes held of the host's memory, apart from mapped files

    def __post_init__(self) -> None:
        """Take out secrets, also from a stored record, since baselines, rows, reports and cards are made from this."""
        force_setattr(self, "pin", with_bare_urls(self.pin))
        force_setattr(self, "argv", words_without_secrets(self.argv))
        force_setattr(self, "tuning", {flag: without_secrets(words) for flag, words in self.tuning.items()})
        force_setattr(self, "env", variables_without_secrets(self.env))
        force_setattr(self, "remote_ranks", [rank.without_secrets() for rank in self.remote_ranks])

    @property
    def parts(self) -> dict[str, str]:
        """Return the launch in named parts, each of which `compare` counts as one difference."""
        parts = {
            "box": self.box.name,
            "engine": self.pin,
            "weights": self.identity.checkpoint,
            "reasoning": self.knobs.thinking,
            "speculative": self.knobs.speculative,
        }
        for flag, words in self.tuning.items():
            if group := KINDS[self.engine].group_of(flag):
                parts[group] += f"; {words}"
            else:
                parts[flag] = words
        return parts

    @property
    def kv_mib(self) -> float | None:
        return self.observed.kv_mib if self.observed else None

    @property
    def memory_mib(self) -> float:
        """Return what it holds in all pools: the fit, corrected wherever the log gave a size."""
        logged = [audit for audit in self.audits if audit.part in (*PARTS, "total")]
        return round(self.fit.need_mib + sum(audit.observed_mib - audit.predicted_mib for audit in logged), 2)

    @property
    def mapped_mib(self) -> float:
        """Return the host memory that its mapped weights take, which the kernel still counts as available."""
        mapped_mib = self.observed.mapped_mib if self.observed else 0
        mapped_mib = max(mapped_mib - self.sizing.on_disk_mib, 0)
        if len(self.sizing.places) < 2:
            return mapped_mib
        on_host = self.sizing.places.get(HOST, {})  # the mapped span also covers weights that went to a card
        return min(mapped_mib, on_host.get("weights", 0) + on_host.get("draft", 0))

    @property
    def shared_mib(self) -> float:
        """Return what its devices took of the host's memory."""
        return sum(pool.parts.get("shared", 0) for pool in self.fit.pools)

    def fit_in(self, pool: Pool) -> PoolFit | None:
        """Return its fit in a pool, which it may know by another name."""
        names = [own.name for own in self.box.pools if own.is_same_as(pool)]
        for fit in self.fit.pools:
            if fit.name in names:
                return fit
        return None

    def held_mib(self, pool: Pool) -> float:
        fit = self.fit_in(pool)
        return fit.need_mib if fit else 0

    def surely_held_mib(self, pool: Pool) -> float:
        """Return the low end of what it holds in a pool, which is all that stopping it is sure to free."""
        fit = self.fit_in(pool)
        return fit.least_need_mib if fit else 0

    def read_log(self, path: Path) -> LogFacts:
        """Read its log, in which a load on the CPU is a fault only if a GPU was expected."""
        facts = read_log(path, self.engine)
        landed_on_cpu = KINDS[self.engine].uses_gpu(facts) is False
        is_fault = landed_on_cpu and self.expects_gpu
        if is_fault and facts.cause is None:  # builds with RPC print no warning
            facts.set_cause(ON_THE_CPU, None)
        elif facts.cause == ON_THE_CPU.name and not is_fault:
            facts.forget_cause()
        return facts


def headroom_mib(launch: Launch) -> float:
    """Return what is available now, in the fullest pool that the server uses and that a driver reports."""
    on_host = host_pool().available_mib - launch.mapped_mib
    on_cards = [available_now_mib(card) for card in launch.box.cards if launch.held_mib(card)]
    reported = [mib for mib in on_cards if mib is not None]
    return round(min([on_host, *reported]))


class Extremes:
    """This holds a server's lowest headroom so far, and the highest clock of its GPUs."""

    def __init__(self, launch: Launch) -> None:
        self._launch = launch
        self._lowest_mib = headroom_mib(launch)
        self.highest_clock_mhz: float | None = None

    def lowest_headroom_mib(self) -> float:
        """Take a sample, and return the lowest headroom of all."""
        self._lowest_mib = min(self._lowest_mib, headroom_mib(self._launch))
        for gpu in read_gpus(self._launch.box):
            if gpu.clock_mhz:
                self.highest_clock_mhz = max(gpu.clock_mhz, self.highest_clock_mhz or 0)
        return self._lowest_mib


@contextmanager
def sampled_extremes(launch: Launch) -> Iterator[Extremes]:
    """Yield a server's extremes, which a thread keeps sampling, since its headroom dips inside a prefill."""
    finished = threading.Event()
    with nvml():  # held open, so that a sample does not start it again
        extremes = Extremes(launch)

        def sample() -> None:
            while not finished.wait(_SAMPLE_S):
                extremes.lowest_headroom_mib()

        sampler = threading.Thread(target=sample, daemon=True)
        sampler.start()
        try:
            yield extremes
        finally:
            finished.set()
            sampler.join()
