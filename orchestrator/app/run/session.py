"""A launch, put in the terms of the layer that measures it and that knows no engine.

One live endpoint, and all that a step needs to work on it.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from msgspec import structs

from orchestrator.app.run.plan import Plan, Remote
from orchestrator.endpoint.client import Client
from orchestrator.endpoint.facts import read_facts, require_reachable
from orchestrator.engines.logs import LogFacts
from orchestrator.engines.target import KINDS, Target
from orchestrator.errors import OrchestratorError
from orchestrator.host.system import processor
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
from orchestrator.units import format_mib


def claims_of(target: Target, launch: Launch) -> Claims:
    knobs, seen = launch.knobs, launch.observed or LogFacts(engine=launch.engine)
    template = target.entry.folder / (knobs.template_file or "")
    return Claims(
        kind=target.entry.kind,
        reasoning=knobs.reasoning,
        reasoning_budget=knobs.reasoning_budget,
        ctx_per_slot=target.engine.promised_context(knobs, launch.sizing),
        slots=knobs.slots,
        model_path=str(launch.weights.main.path),
        template_file=knobs.template_file,
        template_text=template.read_text(encoding="utf-8", errors="replace") if template.is_file() else None,
        gpu_layers=knobs.gpu_layers,
        expects_gpu=launch.expects_gpu,
        layers_offloaded=seen.layers_offloaded,
        layers_total=seen.layers_total,
        uses_gpu=target.engine.uses_gpu(seen),
        reread_tokens=launch.sizing.reread_tokens,
        memory_floor_mib=target.entry.memory_floor_mib,
        span_tokens=launch.sizing.span_tokens,
        configuration=launch.parts,
    )


def setup_of(launch: Launch) -> Description:
    """The hardware is that of the machine that asks, so this is called where the launch was made."""
    box, meanings = launch.box, KINDS[launch.engine].flag_words
    hardware = [processor(), *(f"{format_mib(pool.total_mib)} of {pool.name}" for pool in box.pools)]
    if box.gpu:
        hardware.insert(0, box.gpu)
    settings = [meanings.get(flag, "{1}").format(_value_in(words), words) for flag, words in launch.tuning.items()]
    return Description(
        hardware=", ".join(hardware),
        pin=launch.pin,
        weights=launch.identity.checkpoint,
        settings=list(filter(None, settings)),
        flags=" ".join(launch.tuning.values()),
    )


def _value_in(words: str) -> str:
    return re.sub(r"^[^ =]*[ =]?", "", words)


@dataclass
class Session:
    """What a step is given. `target` and `server` are None for a server at a URL."""

    plan: Plan
    settings: GateSettings
    state: StateFolder
    folder: EntryFolder
    progress: Progress
    remote: Remote
    target: Target | None = None
    server: Server | None = None
    handover: Handover = field(init=False)  # set by `hand_over`, which runs before every step but a gate

    def client(self) -> Client:
        return Client(self.remote.endpoint, self.settings.request_timeout_s)

    def require_alive(self, patience_s: float = 0) -> None:
        if self.server:
            self.server.require_alive(patience_s)

    @contextmanager
    def watched(self) -> Iterator[None]:
        """If the server dies meanwhile, its death is raised in place of whatever the step concluded from it."""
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
        endpoint, gate = self.remote.endpoint, read_record(self.folder.result("gate"), GateResult)
        handover = Handover(
            **structs.asdict(endpoint),
            hosted=self.remote.hosted,
            ctx_per_slot=facts.ctx_per_slot,
            slots=facts.slots,
            # At most this, for a server whose slots may share one cache.
            kv_pool_tokens=facts.kv_pool_tokens or (facts.ctx_per_slot or 0) * (facts.slots or 0) or None,
            speculative=self.remote.speculative,
            configuration={"url": endpoint.base_url, "model": endpoint.model},
            gate=GateSummary.of(gate) if gate else None,
        )
        if self.server:
            launch = self.server.launch
            handover = structs.replace(
                handover,
                slots=facts.slots or launch.knobs.slots,
                kv_pool_tokens=(launch.observed and launch.observed.kv_tokens) or handover.kv_pool_tokens,
                engine_pin=launch.pin,
                weights=launch.identity.checkpoint,
                flags=launch.argv[1:],
                configuration=self.remote.claims.configuration,
            )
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
            yield replace(self, remote=remote_of(target, server), folder=folder, target=target, server=server)


def remote_of(target: Target, server: Server) -> Remote:
    launch = server.launch
    return Remote(endpoint=launch.endpoint, claims=claims_of(target, launch), speculative=launch.knobs.speculative)
