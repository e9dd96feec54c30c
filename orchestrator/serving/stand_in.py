"""Run a stand-in for a target's server.

It is no load: it takes no lock, leaves no record, and has a port of its own.
"""

import secrets
import socket
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from orchestrator.causes import Cause
from orchestrator.endpoint.client import Client
from orchestrator.endpoint.reply import Endpoint
from orchestrator.engines.base import StandInPlan
from orchestrator.engines.launchers import command_for
from orchestrator.engines.logs import stops_short
from orchestrator.engines.pins.store import Installation
from orchestrator.engines.target import Target
from orchestrator.errors import Failure
from orchestrator.host import processes
from orchestrator.host.containers import Container
from orchestrator.host.tether import tethered

_HOST = "127.0.0.1"
_START_TIMEOUT_S = 120
_ANSWER_TIMEOUT_S = 60


@contextmanager
def serve_stand_in(
    target: Target, installation: Installation, folder: Path, *, has_own_context: bool
) -> Iterator[Client]:
    """Yield a client of a stand-in that keeps its files in `folder`. The stand-in ends with this block."""
    plan = StandInPlan(folder, _HOST, _free_port(), f"stand-in-{secrets.token_hex(4)}", has_own_context)
    invocation = target.engine.stand_in(target.weights, installation, plan)
    command = command_for(invocation, target.entry, installation)
    endpoint = Endpoint(f"http://{_HOST}:{plan.port}/v1", plan.model_id)
    log = folder / "server.log"
    with ExitStack() as stack:
        argv = command.argv
        if command.runtime:
            container = Container.new(command.runtime)
            argv = container.claim(argv)
            stack.callback(container.remove)
        process = subprocess.Popen(
            argv,
            cwd=invocation.folder,
            env=command.environment(),
            stdin=subprocess.DEVNULL,
            stdout=stack.enter_context(log.open("wb")),
            stderr=subprocess.STDOUT,
            **processes.detached_popen_options(),
        )
        stack.callback(process.wait)
        stack.callback(process.kill)  # if we are interrupted before it is tethered
        if program := processes.identify(process.pid):
            stack.enter_context(tethered(program, outlives=False))
        client = stack.enter_context(Client(endpoint, _ANSWER_TIMEOUT_S, retries=0))

        def has_settled() -> bool:
            return process.poll() is not None or _is_ready(client)

        if not processes.wait_until(has_settled, _START_TIMEOUT_S):
            message = f"The stand-in for {target.name} was not ready in {_START_TIMEOUT_S} s."
            raise Failure(Cause.HEALTH_TIMEOUT, message, "Ask again when the box is less busy.")
        if process.poll() is not None:
            raise _why_it_ended(target, log)
        yield client


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind((_HOST, 0))
        return int(probe.getsockname()[1])


def _is_ready(client: Client) -> bool:
    """Return True once our own server answers. Its id tells it from any other that has taken the port since."""
    return bool(client.ask_json("/health")) and client.endpoint.model in client.ask_text("/v1/models")


def _why_it_ended(target: Target, log: Path) -> Failure:
    facts = target.engine.read_log(log)
    last_lines = log.read_text(errors="replace").splitlines()[-1:]
    message = f"The stand-in for {target.name} did not start: {facts.summary or 'the engine ended'}."
    hint = facts.fix or f"Ask the real server: orchestrator gate {target.name} --client NAME"
    if facts.cause is None and stops_short(log):
        message += " Its log stops short of a reason, which a second try may show."
    return Failure(facts.cause or Cause.ENGINE_DIED, message, hint, said=facts.said or "".join(last_lines))
