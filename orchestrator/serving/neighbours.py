"""This user's other servers: which of them are in a target's way, and how much memory they leave it."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import psutil
from msgspec.structs import replace

from orchestrator.engines.target import Target
from orchestrator.errors import OrchestratorError
from orchestrator.host.box import Box
from orchestrator.host.memory import HOST, Pool
from orchestrator.runs.folders import EntryFolder, StateFolder
from orchestrator.runs.records import read_record
from orchestrator.serving.launch import Launch
from orchestrator.serving.owner import SUPERVISOR
from orchestrator.serving.server import Server, running_servers


def in_the_way(target: Target, running: Sequence[Server]) -> list[Server]:
    return [server for server in running if server.port == target.knobs.port or server.name == target.name]


def box_for(target: Target, state: StateFolder) -> Box:
    """This machine as it would be with the target served in place of the twin that now holds its port."""
    return beside_servers(target.read_box(), in_the_way(target, running_servers(state)))


def beside_servers(box: Box, leaving: Sequence[Server] = ()) -> Box:
    """A reading of this machine, corrected for the servers that run on it, whichever registry they came from."""
    folders_leaving = {server.path.resolve() for server in leaving}
    staying: list[Launch] = []
    going: list[Launch] = []
    for folder, launch in _launches():
        (going if folder.resolve() in folders_leaving else staying).append(launch)
    host = box.host and _corrected(box.host, staying, going)
    cards = tuple(_corrected(card, staying, going) for card in box.cards)
    floor_mib = max((launch.sizing.floor_mib for launch in staying), default=0)
    return replace(box, host=host, cards=cards, floor_mib=floor_mib)


def _corrected(pool: Pool, staying: list[Launch], going: list[Launch]) -> Pool:
    freed_mib = sum(launch.held_mib(pool) for launch in going if launch.observed)
    available = pool.available_mib + freed_mib
    if pool.name == HOST:  # the kernel counts mapped weights as available
        available -= sum(launch.mapped_mib for launch in staying + going)
    else:  # some drivers report only the asking process's own use
        available = min(available, pool.total_mib - sum(launch.held_mib(pool) for launch in staying))
    for launch in staying:
        planned = launch.fit_in(pool)
        if planned and not launch.observed:  # it is still loading, and has not yet taken all that it will
            available = min(available, planned.headroom_mib)
    pool = replace(pool, available_mib=min(max(available, 0), pool.total_mib))
    if pool.own_mib:  # a carve-out fills first, so it is freed by what the host did not give
        from_host_mib = sum(launch.shared_mib for launch in going if launch.observed)
        pool = replace(pool, own_mib=pool.own_mib + max(freed_mib - from_host_mib, 0))
    return pool


def _launches() -> Iterator[tuple[Path, Launch]]:
    """The launch of every supervisor of this user. Each has its log open, in the folder that holds its records."""
    user = psutil.Process().username()
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError, OrchestratorError):  # it has just ended, or its records are gone
            if SUPERVISOR in process.cmdline() and process.username() == user:
                paths = {Path(file.path) for file in process.open_files()}
                for folder in {path.parent for path in paths if path == EntryFolder(path.parent).supervisor_log}:
                    if launch := read_record(EntryFolder(folder).launch, Launch):
                        yield folder, launch
