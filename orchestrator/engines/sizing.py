"""How much memory a server needs, part by part."""

from typing import Literal

from msgspec import Struct

SizingMethod = Literal["engine", "formula"]
DEFAULT_PROMPT_CACHE_MIB = 8192  # llama-server's, which a what-if also assumes


class Sizing(Struct, frozen=True, kw_only=True):
    """Memory in MiB. With `unknowns` the sum is only a lower bound."""

    method: SizingMethod
    weights_mib: float
    kv_mib: float | None = None
    state_mib: float | None = None
    compute_mib: float | None = None
    draft_mib: float = 0
    projector_mib: float = 0
    unknowns: tuple[str, ...] = ()

    # These grow after the load, in host memory.
    prompt_cache_mib: float = 0
    checkpoints_mib: float = 0

    host_mib: float = 0  # the part that stays in host memory beside a discrete card
    card_mib: tuple[float, ...] = ()  # each card's part, where the engine has said
    ctx_size: int | None = None
    native_ctx: int | None = None
    active_bytes: int | None = None  # read for each token
    reread_tokens: int | None = None  # of a cached prompt, by a model that can only go back to a checkpoint

    @property
    def need_mib(self) -> float:
        parts = (self.weights_mib, self.kv_mib, self.state_mib, self.compute_mib, self.draft_mib, self.projector_mib)
        return sum(part or 0 for part in parts)

    @property
    def on_cards_mib(self) -> float:
        """The part that goes to discrete cards, on a box that has them."""
        return self.need_mib - self.host_mib

    @property
    def growth_mib(self) -> float:
        return self.prompt_cache_mib + self.checkpoints_mib


class Allowance(Struct, frozen=True):
    """What the fit grants an engine that would otherwise take all it sees."""

    sizing: Sizing
    pool_total_mib: float
