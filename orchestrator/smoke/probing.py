"""The probe's one step that relaunches: the same entry again, with speculation off."""

from orchestrator.bench.handover import Handover
from orchestrator.engines import engine_for
from orchestrator.probe import speculation
from orchestrator.probe.arm import Arm, measure_arm
from orchestrator.probe.run import probe_decoding
from orchestrator.probe.values import GROUPS, NEED_A_CONTROL, Dimension, no_claim, scorecard
from orchestrator.registry.values import Model
from orchestrator.runs.folders import StateFolder
from orchestrator.runs.records import write_record
from orchestrator.serving.start import served
from orchestrator.smoke.plan import Plan
from orchestrator.smoke.session import Session


class Probing:
    """`measure` runs on the entry's server, and `finish` once that has been stopped."""

    def __init__(self, session: Session, model: Model | None, plan: Plan) -> None:
        self._session, self._model, self._plan = session, model, plan
        self._found: list[Dimension] = []
        self._speculating: Arm | None = None

    def _why_no_control(self) -> str | None:
        server = self._session.server
        if server is None:
            return "it takes a relaunch with speculation off, which --url cannot do"
        if self._session.remote.speculative == "off":
            return "this entry does not speculate"
        return "it takes a relaunch, and this server is in use: add --replace" if server.shared else None

    def measure(self) -> None:
        session, selected, reason = self._session, self._plan.probe, self._why_no_control()
        paired = reason is None and any(name in selected for name in NEED_A_CONTROL)
        handover = session.hand_over(session.gate() if paired else None)
        if session.remote.claims.kind in ("embedding", "rerank"):
            self._found = [no_claim(name, "this model generates no text") for name in selected]
            return
        self._found += [no_claim(name, reason) for name in GROUPS["speculation"] if reason]
        self._found.append(speculation.methods(self._supported_methods(), handover.speculative))
        with session.watched(), session.client() as client:
            if paired or ("spec_acceptance" in selected and handover.speculative != "off"):
                arm = self._arm(session, handover, paired=paired)
                self._found.append(speculation.acceptance(arm))
                self._speculating = arm if paired else None
            self._found += probe_decoding(client, handover, session.settings, selected, session.progress)

    def finish(self, state: StateFolder) -> None:
        session, folder = self._session, self._session.folder.control
        if self._speculating and self._model:
            plain = engine_for(self._model).varied(plain=True)
            with served(plain, state, folder, self._plan.start, session.progress) as server:
                control = Session.on(server, plain, session.settings, folder, session.progress)
                arm = self._arm(control, control.hand_over(control.gate()), paired=True)
            self._found += speculation.paired(self._speculating, arm)
        write_record(session.folder.probe, scorecard(session.endpoint.model, self._found, self._plan.probe))

    def _arm(self, session: Session, handover: Handover, paired: bool) -> Arm:
        under_load = any(name in self._plan.probe for name in ("spec_concurrency", "spec_break_even"))
        with session.watched(), session.client() as client:
            is_control = session is not self._session
            return measure_arm(
                client, handover, session.progress, paired=paired, is_control=is_control, concurrency=under_load
            )

    def _supported_methods(self) -> list[str] | None:
        engine = engine_for(self._model) if self._model else None
        installation = engine.installed() if engine else None
        return engine.speculation_methods(installation) if engine and installation else None
