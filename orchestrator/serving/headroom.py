"""The memory that is left beside a running server."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from orchestrator.host.box import available_now_mib
from orchestrator.host.memory import host_pool
from orchestrator.host.nvidia import nvml
from orchestrator.serving.launch import Launch

_SAMPLE_S = 0.2


def headroom_mib(launch: Launch) -> float:
    """What is available now, in the fullest pool that the server uses and that a driver reports."""
    on_host = host_pool().available_mib - launch.mapped_mib
    on_cards = [available_now_mib(card) for card in launch.box.cards if launch.held_mib(card)]
    return round(min([on_host, *(mib for mib in on_cards if mib is not None)]))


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
