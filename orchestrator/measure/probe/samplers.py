"""Do the sampling fields act? Engines accept unknown fields with HTTP 200, so only behaviour can tell."""

from typing import Any

from orchestrator.endpoint.client import Client
from orchestrator.measure.bench.batch import fixed_length
from orchestrator.measure.probe.dimensions import Dimension, measured, no_claim
from orchestrator.progress import Progress

_PROMPT = "Invent a strange story about the sea."
_DRAWS = 5
_SHORT, _LONG = 12, 64  # a penalty needs room for words to come round again
_HOT: dict[str, Any] = {"temperature": 1.8, "top_p": 1, "top_k": 1000, "min_p": 0}
_ONLY_THE_BEST: dict[str, Any] = {"top_k": {"top_k": 1}, "top_p": {"top_p": 0.001}, "min_p": {"min_p": 1}}
_MUST_CHANGE_GREEDY: dict[str, Any] = {"frequency_penalty": 2, "presence_penalty": 2, "logit_bias": {"1000": 100}}


class _Rejected(Exception):
    pass


class _Draws:
    def __init__(self, client: Client, hosted: bool, progress: Progress) -> None:
        self._client = client
        self._hosted = hosted
        self._progress = progress
        self.count = 0

    def text(self, tokens: int, **fields: Any) -> str:
        self.count += 1
        self._progress.working(f"{self._client.endpoint.model}: probe, samplers ({self.count} requests)")
        reply = self._client.chat(_PROMPT, **fixed_length(tokens, self._hosted), **fields)
        if reply.error:
            raise _Rejected(reply.error)
        if refused := self._client.refused_fields & fields.keys():
            raise _Rejected(f"the server refuses {', '.join(sorted(refused))}")
        return reply.reasoning + reply.content

    def varies(self, seed: int | None = None, **fields: Any) -> bool:
        """Whether several draws differ. Rounding alone can give two texts, so it takes three."""
        return len({self.text(_SHORT, seed=seed or draw + 1, **fields) for draw in range(_DRAWS)}) > 2


def samplers(client: Client, hosted: bool, progress: Progress) -> Dimension:
    draws = _Draws(client, hosted, progress)
    hot = {key: value for key, value in _HOT.items() if not hosted or key in ("temperature", "top_p")}
    try:
        hot_varies, cold_varies = draws.varies(**hot), draws.varies(**hot | {"temperature": 0})
        greedy = {draws.text(_LONG, temperature=0, seed=1) for _ in range(2)}
    except _Rejected as error:
        return no_claim("samplers", f"a plain request failed: {error}")

    def verdict(name: str) -> str:
        if name in _MUST_CHANGE_GREEDY:
            if len(greedy) > 1:
                return "cannot tell"
            acts = draws.text(_LONG, temperature=0, seed=1, **{name: _MUST_CHANGE_GREEDY[name]}) not in greedy
        elif not hot_varies:
            return "cannot tell"
        elif name == "seed":
            acts = not draws.varies(seed=7, **hot)
        else:
            acts = not draws.varies(**hot | _ONLY_THE_BEST[name])
        return "acts" if acts else "ignored"

    verdicts = {"temperature": "acts" if hot_varies and not cold_varies else "ignored"}
    for name in (*_ONLY_THE_BEST, "seed", *_MUST_CHANGE_GREEDY):
        try:
            verdicts[name] = verdict(name)
        except _Rejected:
            verdicts[name] = "rejected"
    groups = {kind: [name for name in verdicts if verdicts[name] == kind] for kind in dict.fromkeys(verdicts.values())}
    detail = "; ".join(f"{kind}: {', '.join(names)}" for kind, names in groups.items())
    return measured("samplers", detail, draws.count, "ignored" in groups, **verdicts)
