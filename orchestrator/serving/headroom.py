"""The memory that is left beside a running server."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from orchestrator.host.box import this_box
from orchestrator.host.memory import host_pool
from orchestrator.host.nvidia import nvml
from orchestrator.serving.launch import Launch

_SAMPLE_S = 0.2


def headroom_mib(launch: Launch) -> float:
    """What is available now, in the fullest pool that the server uses."""
    box = this_box()
    available = [(box.host or host_pool()).available_mib - launch.mapped_mib]
    if launch.sizing.on_cards_mib >= 1:
        available += [card.available_mib for card in box.cards]
    return round(min(available))


@contextmanager
def lowest_headroom(launch: Launch) -> Iterator[Callable[[], float]]:
    """Yields a function that gives the lowest headroom so far. A thread samples it, since it dips inside a prefill."""
    finished = threading.Event()
    with nvml():  # held open, so that a sample does not start it again
        lowest = headroom_mib(launch)

        def sample() -> None:
            nonlocal lowest
            while not finished.wait(_SAMPLE_S):
                lowest = min(lowest, headroom_mib(launch))

        sampler = threading.Thread(target=sample, daemon=True)
        sampler.start()
        try:
            yield lambda: min(lowest, headroom_mib(launch))
        finally:
            finished.set()
            sampler.join()
