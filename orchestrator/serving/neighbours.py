"""Our other servers: which of them are in a target's way, and how much memory they leave it."""

from collections.abc import Sequence

from msgspec.structs import replace

from orchestrator.engines.target import Target
from orchestrator.host.box import Box, this_box
from orchestrator.host.memory import Pool
from orchestrator.runs.folders import StateFolder
from orchestrator.serving.server import Server, ServerState, running_servers


def in_the_way(target: Target, running: Sequence[Server]) -> list[Server]:
    return [server for server in running if server.port == target.knobs.port or server.name == target.name]


def box_for(targets: Sequence[Target], state: StateFolder) -> Box:
    """This machine as it would be with these targets served in place of the twins that now hold their ports."""
    running = running_servers(state)
    return box_beside(running, [server for target in targets for server in in_the_way(target, running)])


def box_beside(running: Sequence[Server], leaving: Sequence[Server] = ()) -> Box:
    """This machine, with the memory of the servers that are about to stop given back."""
    box = this_box()
    host_mib = cards_mib = 0.0
    for server in running:
        if server.state is ServerState.READY:
            launch = server.launch
            host_mib -= launch.mapped_mib  # the kernel counts mapped weights as available
            if server in leaving:
                on_cards_mib = launch.sizing.on_cards_mib if box.cards else 0
                host_mib += launch.sizing.need_mib - on_cards_mib
                cards_mib += on_cards_mib
    cards = tuple(_with_more(card, cards_mib / len(box.cards)) for card in box.cards)
    return replace(box, host=_with_more(box.host or box.main_pool, host_mib), cards=cards)


def _with_more(pool: Pool, mib: float) -> Pool:
    return replace(pool, available_mib=min(max(pool.available_mib + mib, 0), pool.total_mib))
