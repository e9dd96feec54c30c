"""The user's own flags for `docker run`. They pass through, apart from those that would take a container from us."""

import re
from collections.abc import Sequence
from pathlib import Path

from orchestrator.causes import Cause
from orchestrator.engines.flags import Flags
from orchestrator.errors import BadInput
from orchestrator.registry.schema import EngineSpec
from orchestrator.secrets import is_secret

_SPELLINGS = {"-e": "--env", "-v": "--volume", "--net": "--network", "-w": "--workdir", "-u": "--user"}
_REFUSED = {
    r"--detach|--restart|-[dit]*d[dit]*": "the supervisor stays attached to its container, and removes it",
    r"--tty|-i?ti?": "the server has no terminal",
    r"--name|--cidfile|--replace": "each container gets a name of ours, by which it is found again",
    r"--entrypoint": "the engine's program is found in the image, and started through the entrypoint that it has",
}


def flags_in(arguments: Sequence[str]) -> Flags:
    words = [part for word in arguments for part in re.split(r"(?<=^-[evwu])(?=[^=])", word)]  # -eNAME=VALUE
    return Flags(words, lambda flag: _SPELLINGS.get(flag, flag), "container_args")


def variables_in(arguments: Sequence[str]) -> dict[str, str]:
    assignments = (flag.value.partition("=") for flag in flags_in(arguments).items if flag.name == "--env")
    return {name: value for name, equals, value in assignments if equals}


def variables_in_files(arguments: Sequence[str], folder: Path) -> dict[str, str]:
    """Those of --env-file. The runtime itself reports a file that is missing."""
    paths = (folder / flag.value for flag in flags_in(arguments).items if flag.name == "--env-file")
    texts = (path.read_text(errors="replace") for path in paths if path.is_file())
    return dict(found for text in texts for found in re.findall(r"^\s*(\w+)=(.*)$", text, re.MULTILINE))


def require_usable(spec: EngineSpec) -> None:
    def error(problem: str, hint: str) -> BadInput:
        return BadInput(Cause.BAD_ENGINE, f'Engine "{spec.name}" ({spec.where}): container_args {problem}.', hint)

    for flag in flags_in(spec.container_args).items:
        if not flag.name.startswith("-") or len(flag.words) > 2:
            raise error(f"has {flag.words[-1]!r}, which belongs to no flag", "The engine's flags go in extra_args.")
        for pattern, reason in _REFUSED.items():
            if re.fullmatch(pattern, flag.name):
                raise error(f"cannot have {flag.name}", f"Remove it: {reason}.")
        if flag.name == "--rm" and flag.value not in ("", "true"):
            raise error("would keep its containers", "Remove --rm: each container goes when its program ends.")
        if flag.name == "--network" and flag.value != "host":
            raise error(f"asks for the network {flag.value}", "Remove it: the server listens on the host's own port.")
    for name, value in variables_in(spec.container_args).items():
        if is_secret(name, value):
            hint = f'Export it in your shell, and pass only its name: "--env", "{name}".'
            raise error(f"would put {name} on a command line", hint)
