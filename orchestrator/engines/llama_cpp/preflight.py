"""The pinned binary checks its own command line: with --version at the end it parses everything and loads nothing."""

import re
import socket
from pathlib import Path

from msgspec.structs import replace

from orchestrator.causes import Cause
from orchestrator.engines.flags import Flags
from orchestrator.engines.launchers.placement import answer_of
from orchestrator.engines.llama_cpp.build import Build
from orchestrator.engines.llama_cpp.install import asking, build_of, does_not_run
from orchestrator.engines.logs import clean
from orchestrator.engines.pins.store import Installation
from orchestrator.errors import BadInput, Failure
from orchestrator.registry.schema import Model

_REPLACEMENTS = {
    "--no-mmap": "--load-mode none",
    "--mmap": "--load-mode mmap",
    "--mlock": "--load-mode mlock",
    "--direct-io": "--load-mode dio",
    "-dio": "--load-mode dio",
    "--draft": "--spec-draft-n-max",
    "--draft-max": "--spec-draft-n-max",
    "--draft-n": "--spec-draft-n-max",
    "--draft-min": "--spec-draft-n-min",
    "--load-mode": "--no-mmap",
    "--reasoning": "--reasoning-budget 0",
}


def check_flags(model: Model, flags: Flags, named_files: list[Path], installation: Installation) -> None:
    check = asking(*flags.words, "--version", model=model)
    output = answer_of(replace(check, named_files=named_files), installation)
    if output.exit_code == 0:
        return
    lines = [clean(line) for line in output.text.splitlines()]
    said = next((line for line in lines if line.startswith("error")), output.last_line)
    if not said.startswith("error") and answer_of(asking("--version", model=model), installation).exit_code:
        raise does_not_run(installation, said)
    check_rpc_workers(model, flags)  # some builds connect to them as they parse
    problem, hint = _explain(said, model, flags, build_of(installation))
    message = f'{model.name} cannot start: engine "{model.engine_spec.name}" {problem}.'
    raise BadInput(Cause.BAD_ARGUMENT, message, hint, said=said)


def _explain(said: str, model: Model, flags: Flags, build: Build) -> tuple[str, str]:
    named = re.search(r'argument:? "?([^\s"]+)', said)
    flag = named[1] if named else "its command line"
    if kv_type := re.search(r"Unsupported cache type: (\S+)", said):
        hint = f"Give it an engine that has that type ({model.where}), or use one of f16, q8_0, q4_0."
        return f"does not know the KV type {kv_type[1]}", hint
    if device := re.search(r"invalid device: (\w+)", said):
        return f"has no device {device[1]}", "Check the driver; llama-server --list-devices names those that it sees."
    if variable := re.search(r'environment variable "(\w+)"', said):
        return f"does not accept the value of {variable[1]}", f"Correct it in env ({model.where})."
    if any(given.words == (flag,) for given in flags.items) and build.takes(flag):
        return f"needs a value after {flag}", f"Give it one at {model.where}; llama-server --help lists them."
    if flag == "--reasoning-budget":
        hint = f"Remove reasoning_budget ({model.where}), or pin a newer build."
        return "takes only -1 or 0 as a reasoning budget", hint
    if (instead := _REPLACEMENTS.get(flag)) and not build.takes(flag) and build.takes(instead.split()[0]):
        return f"does not have {flag}", f"Replace it with {instead} in extra_args ({model.where})."
    return f"does not accept {flag}", f"Correct it at {model.where}; llama-server --help lists what this build takes."


def check_rpc_workers(model: Model, flags: Flags) -> None:
    for worker in filter(None, (flags.get("--rpc") or "").split(",")):
        host, _, port = worker.rpartition(":")
        if not (host and port.isdecimal() and int(port) < 2**16):
            raise BadInput(
                Cause.BAD_VALUE, f"{model.where}: {worker} is not an RPC worker's address.", "Write HOST:PORT."
            )
        try:
            socket.create_connection((host, int(port)), timeout=5).close()
        except OSError as error:
            hint = f"Start ggml-rpc-server (rpc-server in older builds) there with --host {host} --port {port}."
            message = f"The RPC worker {worker} does not answer."
            raise Failure(Cause.NODE_UNREACHABLE, message, hint, said=str(error)) from None
