"""Text sized in the server's own tokens."""

from collections.abc import Callable

from orchestrator.endpoint.client import Client
from orchestrator.endpoint.facts import tokenize

_CHARACTERS_PER_TOKEN = 3  # low for prose, so that an estimated prompt rarely overflows


class TokenCounter:
    """Counts tokens with the server's tokenizer. Without one it estimates, and `exact` is false."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self.exact = tokenize(client, "Is there a tokenizer?") is not None

    def count(self, text: str) -> int:
        tokens = tokenize(self._client, text) if self.exact else None
        return len(tokens) if tokens else len(text) // _CHARACTERS_PER_TOKEN

    def longest_within(self, make_text: Callable[[int], str], limit_tokens: int) -> int:
        """How many characters of filler `make_text` can take and stay within the limit, to about 1%."""
        base = self.count(make_text(0))
        best, characters = 0, (limit_tokens - base) * _CHARACTERS_PER_TOKEN
        for _ in range(8):
            if characters <= 0:
                break
            tokens = self.count(make_text(characters))
            if tokens <= limit_tokens:
                best = max(best, characters)
                if tokens >= limit_tokens * 0.99:
                    break
            characters = int(characters * (limit_tokens * 0.996 - base) / max(tokens - base, 1))
        return best
