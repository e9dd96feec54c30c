"""A session is one live server, and all that a step needs to work on it."""

import math
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from msgspec import structs

from orchestrator.app.run.plan import Plan, Remote
from orchestrator.endpoint.client import Client
from orchestrator.endpoint.facts import read_facts, require_reachable
from orchestrator.engines.logs import LogFacts
from orchestrator.engines.target import KINDS, Target
from orchestrator.errors import OrchestratorError
from orchestrator.fit.advice import decode_ceiling
from orchestrator.host.system import describe_processor
from orchestrator.measure.configuration import Description
from orchestrator.measure.gate.evidence import Claims
from orchestrator.measure.gate.result import GateResult
from orchestrator.measure.handover import GateSummary, Handover
from orchestrator.progress import Progress
from orchestrator.registry.schema import GateSettings
from orchestrator.runs.folders import EntryFolder, StateFolder
from orchestrator.runs.records import read_record, write_record
from orchestrator.serving.launch import Launch
from orchestrator.serving.server import Server
from orchestrator.serving.start import served
from orchestrator.units import MIB, format_mib


@dataclass(kw_only=True)
class Session:
    """A Session is what a step is given. `target` and `server` are None for a server at a URL."""

    plan: Plan
    settings: GateSettings
    state: StateFolder
    folder: EntryFolder
    progress: Progress
    remote: Remote
    target: Target | None = None
    server: Server | None = None
    store_gate: Callable[[GateResult], None] | None = None  # None where a gate is no verdict on the entry
    handover: Handover = field(init=False)  # set by `hand_over`, which runs before every step but a gate

    def client(self) -> Client:
        return Client(self.remote.endpoint, self.settings.request_timeout_s)

    def require_alive(self, patience_s: float = 0) -> None:
        """Raise if the server has died, or dies within this time."""
        if self.server:
            self.server.require_alive(patience_s)

    @contextmanager
    def watched(self) -> Iterator[None]:
        """Raise the server's death, if it dies in this block, in place of whatever a step concluded from it."""
        try:
            yield
        except OrchestratorError:
            self.require_alive(patience_s=1)
            raise
        self.require_alive()

    def hand_over(self) -> None:
        """Write the record of the endpoint that later steps, and other tools, go by."""
        with self.watched(), self.client() as client:
            require_reachable(client)
            facts = read_facts(client)
        pool_tokens = facts.kv_pool_tokens
        if not pool_tokens and facts.ctx_per_slot and facts.slots:
            pool_tokens = facts.ctx_per_slot * facts.slots  # at most this, since the slots may share one cache
        endpoint = self.remote.endpoint
        gate = read_record(self.folder.result("gate"), GateResult)
        handover = Handover(
            **structs.asdict(endpoint),
            hosted=self.remote.hosted,
            ctx_per_slot=facts.ctx_per_slot,
            slots=facts.slots,
            kv_pool_tokens=pool_tokens or None,
            speculative=self.remote.speculative,
            configuration={"url": endpoint.base_url, "model": endpoint.model},
            gate=GateSummary.of(gate) if gate else None,
        )
        if self.server:
            handover = _with_launch(handover, self.server.launch)
        self.handover = handover.sealed()
        write_record(self.folder.endpoint, self.handover)

    @contextmanager
    def relaunched(self, target: Target, folder: EntryFolder) -> Iterator["Session"]:
        """Stop this server for good and serve another target, since only one of them may fit the box."""
        self.require_alive()
        if self.server:
            self.server.dismiss()
            self.server = None
        with served(target, self.state, folder, self.plan.start, self.progress) as server:
            remote = remote_of(target, server)
            yield replace(self, remote=remote, folder=folder, target=target, server=server, store_gate=None)


def remote_of(target: Target, server: Server) -> Remote:
    """Return one of our own servers in the terms of the layer that measures it, which knows no engine."""
    launch = server.launch
    return Remote(endpoint=launch.endpoint, claims=_claims_of(target, launch), speculative=launch.knobs.speculative)


def description_of(launch: Launch) -> Description:
    """Return a load's set-up in words. Call it on the machine that made the load, whose processor it names."""
    hardware = [describe_processor()]
    hardware += [f"{format_mib(pool.total_mib)} of {pool.name}" for pool in launch.box.pools]
    if launch.box.gpu:
        hardware.insert(0, launch.box.gpu)

    settings = []
    for flag, words in launch.tuning.items():
        template = KINDS[launch.engine].flag_words.get(flag, "{1}")
        value = re.sub(r"^[^ =]*[ =]?", "", words)
        if setting := template.format(value, words):
            settings.append(setting)
    return Description(
        hardware=", ".join(hardware),
        pin=launch.pin,
        weights=launch.identity.checkpoint,
        settings=settings,
        flags=" ".join(launch.tuning.values()),
    )


def _claims_of(target: Target, launch: Launch) -> Claims:
    """Return what the launch promises of its server, which the gate holds the server to."""
    knobs = launch.knobs
    observed = launch.observed or LogFacts(engine=launch.engine)
    template = target.entry.folder / (knobs.template_file or "")
    # The engine reads these bytes as UTF-8 too, whatever they were saved as.
    template_text = template.read_text(encoding="utf-8", errors="replace") if template.is_file() else None
    spec = target.entry.engine_spec
    claims = Claims(
        kind=target.entry.kind,
        reasoning=knobs.reasoning,
        reasoning_budget=knobs.reasoning_budget,
        ctx_per_slot=target.engine.promised_context(knobs, launch.sizing),
        slots=knobs.slots,
        model_path=str(launch.weights.main.path),
        template_file=knobs.template_file,
        template_text=template_text,
        gpu_layers=knobs.gpu_layers,
        expects_gpu=launch.expects_gpu,
        layers_offloaded=observed.layers_offloaded,
        layers_total=observed.layers_total,
        uses_gpu=target.engine.uses_gpu(observed),
        reread_tokens=launch.sizing.reread_tokens,
        memory_floor_mib=target.entry.memory_floor_mib,
        span_tokens=launch.sizing.span_tokens,
        configuration=launch.parts,
        entry=target.name,
        engine=spec.name,
        engine_lists_builds=bool(spec.conda or spec.git) and not spec.bin_dir,
        flags=list(launch.tuning.values()),
        kv_types=knobs.kv_types,
        is_overridden=bool(launch.overrides),
        quant=launch.identity.quant,
        speculates=knobs.speculative != "off",
    )
    return _with_speed_limit(claims, launch)


def _with_speed_limit(claims: Claims, launch: Launch) -> Claims:
    """Return the claims with the limit that bandwidth sets on decoding, if all that is read lies in one known GPU."""
    sizing = launch.sizing
    bandwidth_gb_s = launch.box.bandwidth_gb_s
    ceiling = decode_ceiling(sizing, launch.box)
    is_spread = ceiling.assumed_host_gb_s or launch.remote_ranks or sizing.uses_workers
    if not bandwidth_gb_s or not claims.uses_gpu or is_spread:
        return claims
    cached_token_bytes = (sizing.kv_mib or 0) * MIB / (sizing.ctx_size or math.inf)
    cached_token_s = cached_token_bytes / (bandwidth_gb_s * 1e9)
    return structs.replace(claims, decode_ceiling_tps=ceiling.decode_ceiling_tps, cached_token_s=cached_token_s)


def _with_launch(handover: Handover, launch: Launch) -> Handover:
    """Return the handover with what we know of a server that we started ourselves."""
    logged_tokens = launch.observed.kv_tokens if launch.observed else None
    return structs.replace(
        handover,
        slots=handover.slots or launch.knobs.slots,
        kv_pool_tokens=logged_tokens or handover.kv_pool_tokens,
        engine_pin=launch.pin,
        weights=launch.identity.checkpoint,
        flags=launch.argv[1:],
        configuration=launch.parts,
    )
