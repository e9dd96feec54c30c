"""vLLM's one pool of pages, which holds attention's keys and values and recurrent layers' states alike."""

from collections import Counter

from msgspec import Struct

from orchestrator.engines.vllm.layers import Layer
from orchestrator.units import round_up

_NEARLY_EQUAL = 1.5  # kinds whose counts are closer than this share the larger count as their group's size


class Share(Struct, frozen=True):
    kv_bytes: float
    state_bytes: float

    @property
    def total_bytes(self) -> float:
        return self.kv_bytes + self.state_bytes


class Paging(Struct, frozen=True, kw_only=True):
    layers: Counter[Layer]
    least_block_tokens: int
    states: int  # pages that each request holds for a recurrent layer
    context_ranks: int = 1  # which divide a context between them

    @property
    def block_tokens(self) -> int:
        """A block grows until one layer's page would hold a recurrent state."""
        state_bytes = max(layer.state_bytes for layer in self.layers)
        needed = -(-state_bytes // self._widest_token_bytes) if self._widest_token_bytes else 0
        return round_up(max(needed, 1), self.least_block_tokens)

    @property
    def spare_bytes(self) -> int:
        """A page for every layer: vLLM keeps one block for itself, and another back end may round otherwise."""
        return self._page_bytes * sum(self._padded_counts().values())

    def request(self, ctx_size: int, in_flight_tokens: int) -> Share:
        """What one request of this length holds. A window is freed only behind the batch that is being read."""
        kv_bytes = state_bytes = 0
        for layer, count in self._padded_counts().items():
            if layer.state_bytes:
                state_bytes += count * self.states * self._page_bytes
            else:
                kv_bytes += count * self._attention_bytes(layer, ctx_size, in_flight_tokens)
        return Share(kv_bytes, state_bytes)

    def _attention_bytes(self, layer: Layer, ctx_size: int, in_flight_tokens: int) -> int:
        block, token_bytes = self.block_tokens, layer.token_bytes
        if not self._is_uniform:  # all pages are one size, by a longer block or else by padding
            times, left_over = divmod(self._widest_token_bytes, token_bytes)
            block, token_bytes = (block, self._widest_token_bytes) if left_over else (block * times, token_bytes)
        if layer.window:
            return token_bytes * (round_up(min(layer.window - 1 + in_flight_tokens, ctx_size), block) + block)
        return token_bytes * round_up(-(-ctx_size // self.context_ranks), block)

    @property
    def _is_uniform(self) -> bool:
        return len({(layer.window, layer.state_bytes) for layer in self.layers}) == 1

    @property
    def _widest_token_bytes(self) -> int:
        return max(layer.token_bytes for layer in self.layers)

    @property
    def _page_bytes(self) -> int:
        return max(self.block_tokens * self._widest_token_bytes, *(layer.state_bytes for layer in self.layers))

    def _padded_counts(self) -> dict[Layer, int]:
        """Every group has the same number of layers, and a short one is padded."""
        if self._is_uniform:
            return self.layers
        fewest, most = min(self.layers.values()), max(self.layers.values())
        group_size = most if most < _NEARLY_EQUAL * fewest else fewest
        return {layer: round_up(count, group_size) for layer, count in self.layers.items()}
