"""One live endpoint and the steps that can be run on it. Each step records its result, and is not done twice."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from msgspec.structs import asdict, replace

from orchestrator.bench import report
from orchestrator.bench.grid import Grid
from orchestrator.bench.handover import GateSummary, Handover
from orchestrator.bench.page import as_page
from orchestrator.bench.run import BenchResult, run_grid
from orchestrator.endpoint.client import Client
from orchestrator.endpoint.facts import read_facts, require_reachable
from orchestrator.errors import OrchestratorError
from orchestrator.extraction.suite import EvalResult, run_suite
from orchestrator.gate.run import run_gate
from orchestrator.gate.values import Claims, GateResult
from orchestrator.progress import Progress
from orchestrator.registry.values import GateSettings, Model
from orchestrator.runs.folders import EntryFolder
from orchestrator.runs.records import read_record, write_record, write_rows
from orchestrator.serving.launch import Launch
from orchestrator.serving.server import Server
from orchestrator.smoke.plan import Remote
from orchestrator.textfile import write_atomically
from orchestrator.units import figure

# Flags that make up one setting, which a comparison counts as one difference.
_FLAG_GROUPS = {"speculative": r"spec|draft|^-md$", "reasoning": r"reasoning(?:-budget)?$|template-kwargs"}


class Session:
    def __init__(
        self,
        remote: Remote,
        settings: GateSettings,
        folder: EntryFolder,
        progress: Progress,
        server: Server | None = None,
    ) -> None:
        self.remote, self.settings, self.folder, self.progress, self.server = remote, settings, folder, progress, server
        self.endpoint = remote.endpoint

    @classmethod
    def on(
        cls, server: Server, model: Model, settings: GateSettings, folder: EntryFolder, progress: Progress
    ) -> "Session":
        launch = server.launch
        if server.folder.path != folder.path:  # a borrowed server: this run must stand on its own
            write_record(folder.launch, launch)
        remote = Remote(endpoint=launch.endpoint, claims=claims_of(model, launch), speculative=launch.knobs.speculative)
        return cls(remote, settings, folder, progress, server)

    def client(self) -> Client:
        return Client(self.endpoint, self.settings.request_timeout_s)

    @contextmanager
    def watched(self) -> Iterator[None]:
        """If the server died meanwhile, that is the result, and not whatever its death made the step conclude."""
        try:
            yield
        except OrchestratorError:
            if self.server:
                self.server.require_alive(patience_s=1)
            raise
        if self.server:
            self.server.require_alive()

    def gate(self) -> GateResult:
        result = read_record(self.folder.gate, GateResult)
        if result is None:
            with self.watched():
                result = run_gate(
                    self.endpoint,
                    self.remote.claims,
                    self.settings,
                    rows_path=self.folder.gate_rows,
                    headroom_mib=self.server.headroom_mib if self.server else None,
                    progress=self.progress,
                )
                if self.server and "all_answered" in result.blockers:
                    self.server.require_alive(patience_s=1)
            write_record(self.folder.gate, result)
        verdict = "passed" if result.passed else f"FAILED ({', '.join(result.blockers)})"
        self.progress.note(
            f"{self.endpoint.model}: gate {verdict}, warm cache ratio {figure(result.warm_cache_ratio, '.2f')}"
        )
        return result

    def eval(self) -> EvalResult:
        with self.watched(), self.client() as client:
            require_reachable(client)
            result = run_suite(client, self.settings, self.folder.eval_rows, self.progress)
        write_record(self.folder.eval, result)
        return result

    def bench(self, handover: Handover, grid: Grid) -> BenchResult:
        with self.watched():
            result = run_grid(
                handover, grid, self.folder.bench_requests, self.progress, self.settings.request_timeout_s
            )
        write_rows(self.folder.bench_rows, result.rows)
        write_atomically(self.folder.bench_markdown, report.as_markdown(result).encode())
        write_atomically(self.folder.bench_page, as_page(result).encode())
        write_record(self.folder.bench, result)
        return result

    def hand_over(self, gate: GateResult | None) -> Handover:
        with self.watched(), self.client() as client:
            require_reachable(client)
            facts = read_facts(client)
        handover = Handover(
            **asdict(self.endpoint),
            hosted=self.remote.hosted,
            ctx_per_slot=facts.ctx_per_slot,
            slots=facts.slots,
            # At most this, for a server whose slots may share one cache.
            kv_pool_tokens=facts.kv_pool_tokens or (facts.ctx_per_slot or 0) * (facts.slots or 0) or None,
            speculative=self.remote.speculative,
            configuration={"url": self.endpoint.base_url, "model": self.endpoint.model},
            gate=GateSummary.of(gate) if gate else None,
        )
        if self.server:
            launch = self.server.launch
            handover = replace(
                handover,
                slots=facts.slots or launch.knobs.slots,
                kv_pool_tokens=(launch.observed and launch.observed.kv_tokens) or handover.kv_pool_tokens,
                engine_pin=launch.pin,
                weights=launch.identity.checkpoint,
                flags=launch.argv[1:],
                configuration=_configuration(launch),
            )
        handover = handover.sealed()
        write_record(self.folder.endpoint, handover)
        return handover


def claims_of(model: Model, launch: Launch) -> Claims:
    knobs, seen = launch.knobs, launch.observed
    template = model.folder / knobs.template_file if knobs.template_file else None
    devices = seen.by_device.get("weights", {}) if seen else {}
    on_gpu = any(not re.search("CPU|Host|BLAS|AMX", device) for device in devices) if devices else None
    return Claims(
        kind=model.kind,
        reasoning=knobs.reasoning,
        reasoning_budget=knobs.reasoning_budget,
        ctx_per_slot=_promised_context(model, launch),
        model_path=str(launch.weights.main.path),
        template_file=knobs.template_file,
        template_text=template.read_text(encoding="utf-8", errors="replace")
        if template and template.is_file()
        else None,
        gpu_layers=knobs.gpu_layers,
        layers_offloaded=seen.layers_offloaded if seen else None,
        layers_total=seen.layers_total if seen else None,
        uses_gpu=False if seen and seen.cause == "cpu_fallback" else on_gpu,
        reread_tokens=launch.sizing.reread_tokens,
        memory_floor_mib=model.memory_floor_mib,
    )


def _promised_context(model: Model, launch: Launch) -> int | None:
    knobs = launch.knobs
    if knobs.ctx_size is None:  # the model's own
        return launch.sizing.native_ctx and launch.sizing.native_ctx // (knobs.slots or 1)
    # Slots that only extra_args asks for divide a context that the card promised whole.
    declared = knobs.ctx_size // (model.n_parallel or 1) if knobs.ctx_size == model.ctx_size else 0
    return max(knobs.ctx_per_slot or 0, declared)


def _configuration(launch: Launch) -> dict[str, str]:
    parts = {
        "box": launch.box.name,
        "engine": launch.pin,
        "weights": launch.identity.checkpoint,
        "reasoning": launch.knobs.thinking,
        "speculative": launch.knobs.speculative,
    }
    for name, words in launch.tuning.items():
        group = next((group for group, pattern in _FLAG_GROUPS.items() if re.search(pattern, name)), None)
        parts[group or name] = f"{parts[group]}; {words}" if group else words
    return parts
