"""How an image starts its server. An entrypoint may be that server, wrap it, or set things up and run any command."""

import posixpath
import re
from collections.abc import Sequence
from functools import cache

from msgspec import Struct

from orchestrator.engines.launchers.container import bare_argv, run_to_its_end
from orchestrator.host.images import Image

# llama.cpp's own images keep their programs in /app, which is not on PATH.
_FIND = 'for p in "$1" "/app/$1" "$PWD/$1"; do command -v "$p" >/dev/null && break; p=; done; echo "found:$((6*7)):$p"'
_FOUND = re.compile(r"^found:42:(.*)", re.MULTILINE)  # which an entrypoint that only echoes its arguments cannot print
_A_VERSION = re.compile(r"^version: \d|^\d+\.\d+\.\d+\S*$", re.MULTILINE)


class Entrance(Struct, frozen=True):
    server: str  # its path in the image, or its name on PATH
    before: tuple[str, ...] = ()  # what sets up the environment
    wrapper: tuple[str, ...] = ()  # what starts the server by itself, given only its arguments
    bypassed: tuple[str, ...] = ()

    def start_of(self, program: str) -> list[str]:
        """Any other program lies beside the server."""
        if self.wrapper and program == posixpath.basename(self.server):
            return list(self.wrapper)
        return [*self.before, posixpath.join(posixpath.dirname(self.server), program)]


@cache
def entrance_of(image: Image, server: str) -> Entrance:
    """Where the image's record does not show it, the image is asked."""
    entrypoint = image.entrypoint
    if image.id is None:
        return Entrance(server)
    for index, word in enumerate(entrypoint):
        if posixpath.basename(word) == server:
            return Entrance(word, before=entrypoint[:index])
    is_a_fixed_command = "-c" in entrypoint and "$@" not in " ".join(entrypoint)
    may_take_arguments = bool(entrypoint) and not is_a_fixed_command
    if may_take_arguments and (path := _path_of(server, image, entrypoint)):
        return Entrance(path, before=entrypoint)
    path = _path_of(server, image, ()) or _as_its_command_has_it(server, image)
    if may_take_arguments and _says_a_version(image):
        return Entrance(path, wrapper=entrypoint)
    return Entrance(path, bypassed=entrypoint)


def _path_of(server: str, image: Image, before: Sequence[str]) -> str | None:
    """None if no shell ran."""
    output = run_to_its_end(bare_argv(image, [*before, "sh", "-c", _FIND, "sh", server]))
    found = _FOUND.search(output.stdout)
    if found is None:
        return None
    return found[1].strip() or _as_its_command_has_it(server, image)


def _as_its_command_has_it(server: str, image: Image) -> str:
    return next((word for word in image.command if posixpath.basename(word) == server), server)


def _says_a_version(image: Image) -> bool:
    output = run_to_its_end(bare_argv(image, [*image.entrypoint, "--version"]))
    return output.exit_code == 0 and _A_VERSION.search(output.text) is not None
