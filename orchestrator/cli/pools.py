"""Draw the pools of a fit: a bar for each, and the sizes of its parts."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple

from orchestrator.cli.output import Styled, coloured, say, show_table, terminal_width
from orchestrator.units import format_mib, format_range

if TYPE_CHECKING:
    from orchestrator.fit.verdict import Fit, PoolFit


class _Part(NamedTuple):
    """A Part says how one use of memory is drawn. Its character tells it apart where there is no colour."""

    label: str
    mark: tuple[str, str]  # the character and its colour


_PARTS = {
    "weights": _Part("weights", ("█", "blue")),
    "kv": _Part("KV cache", ("▓", "cyan")),
    "state": _Part("recurrent state", ("▓", "green")),
    "compute": _Part("compute buffers", ("▒", "magenta")),
    "draft": _Part("draft model", ("▞", "blue")),
    "projector": _Part("projector", ("▒", "cyan")),
    "adapters": _Part("adapters", ("▒", "green")),
    "expert_cache": _Part("expert cache", ("▞", "cyan")),
    "margin": _Part("margin of the estimate", ("▒", "yellow")),
    "shared": _Part("shared with the GPU", ("▚", "blue")),
}
_GROWTH_MARK = ("░", "yellow")
_FREE_MARK = ("·", "dim")
_WIDEST_BAR = 72
_NARROWEST_BAR = 8


def show_pools(judged: "Fit") -> None:
    """Print a bar and a column of sizes for each pool: the GPUs in order, and then the host."""
    from orchestrator.host.memory import HOST

    pools = sorted(judged.pools, key=lambda pool: (pool.name == HOST, pool.name))
    names = [pool.name for pool in pools]
    rows = _size_rows(judged, pools)
    width = min(terminal_width() - 4, _WIDEST_BAR)
    if names == [HOST]:  # a single pool needs no name
        say(*_bar(pools[0], width))
        say()
        show_table(None, rows)
        return

    label_width = max(map(len, names)) + 2
    for pool in pools:
        say(pool.name.ljust(label_width), *_bar(pool, width - label_width))
    say()
    rows.append(["", "", *(coloured(pool.verdict) for pool in pools)])
    show_table(("", "", *names), rows)


def _bar(pool: "PoolFit", width: int) -> list[Styled]:
    """Return the pool's parts drawn end to end, with a line where the available memory ends."""
    width = max(width, _NARROWEST_BAR)
    mib_per_cell = max(pool.available_mib, pool.need_mib + pool.growth_mib, 1) / width
    pieces = [(pool.parts.get(name, 0), part.mark) for name, part in _PARTS.items()]
    pieces.append((pool.growth_mib, _GROWTH_MARK))

    cells: list[Styled] = []
    drawn_mib = 0.0
    for mib, mark in pieces:
        drawn_mib += mib
        cells += [mark] * (round(drawn_mib / mib_per_cell) - len(cells))
    cells += [_FREE_MARK] * (width - len(cells))
    cells.insert(round(pool.available_mib / mib_per_cell), ("|", "bold"))
    return cells


def _size_rows(judged: "Fit", pools: list["PoolFit"]) -> list[list[Styled]]:
    """Return the rows beneath the bars: each has its mark in the bar, its label, and a size for each pool."""
    rows: list[list[Styled]] = []

    def add_row(mark: Styled, label: Styled, sizes: Iterable[float | None]) -> None:
        rows.append([mark, label, *map(format_mib, sizes)])

    for name, part in _PARTS.items():
        is_unknown = getattr(judged, f"{name}_mib", 0) is None
        if is_unknown:
            add_row(part.mark, part.label, [None] * len(pools))
        elif any(name in pool.parts for pool in pools):
            add_row(part.mark, part.label, [pool.parts.get(name, 0) for pool in pools])

    need = "needed to load"
    if judged.unknowns:
        need += ", at least"
    rows.append(["", (need, "bold"), *(format_range(pool.least_need_mib, pool.need_mib) for pool in pools)])
    add_row("|", "available", [pool.available_mib for pool in pools])
    add_row("", "headroom after loading", [pool.headroom_mib for pool in pools])

    growth = {
        "prompt cache": judged.prompt_cache_mib,
        "checkpoints": judged.checkpoints_mib,
        "images and audio": judged.media_cache_mib,
    }
    for label, mib in growth.items():
        sizes = [mib if pool.growth_mib else 0 for pool in pools]
        if any(sizes):
            add_row(_GROWTH_MARK, f"grows later: {label}", sizes)
    add_row("", "reserve to keep free", [pool.reserve_mib for pool in pools])
    return rows
