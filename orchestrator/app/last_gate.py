"""A running server's last gate, which later commands take in place of a new one if it passed."""

from msgspec import Struct
from msgspec.structs import replace

from orchestrator.app.session import Session
from orchestrator.measure.gate.checks import NAMES
from orchestrator.measure.gate.result import GateResult
from orchestrator.registry.fingerprint import baseline_of, suites_of
from orchestrator.runs.records import fingerprint, read_if_sound, write_record
from orchestrator.serving.server import Server


class LastGate(Struct, frozen=True):
    about: str  # see `_about`
    run: str
    result: GateResult


def passed(session: Session) -> GateResult | None:
    """Never for a server at a URL, whose process we cannot see."""
    server = session.server
    last = server and read_if_sound(server.folder.last_gate, LastGate)
    if server and last and last.result.passed and last.about == _about(session, server):
        return replace(last.result, reused_from=last.run)
    return None


def forget(session: Session) -> None:
    """So that a gate that breaks off does not leave an older one standing."""
    if session.server:
        session.server.folder.last_gate.unlink(missing_ok=True)


def remember(session: Session, result: GateResult) -> None:
    if server := session.server:
        run_id = session.folder.run.id
        write_record(server.folder.last_gate, LastGate(_about(session, server), run_id, result))


def _about(session: Session, server: Server) -> str:
    """All that a verdict rests on. Weights are mapped, so a file that is written to changes under its server."""
    files = [path.stat() for path in server.launch.weights.paths if path.exists()]
    weights = [(file.st_ino, file.st_size, file.st_mtime_ns) for file in files]
    settings = replace(session.settings, keep_going=False)
    held_to = settings, suites_of(settings), baseline_of(settings), NAMES
    return fingerprint(server.supervisor, server.process.engine, weights, held_to)
