"""The scorecard's thirteen dimensions.

Do the sampling fields act? Engines accept unknown fields with HTTP 200, so only behaviour can tell.

What a JSON schema costs in time and in accuracy, and whether replies really keep to it.

Do tool calls arrive as calls?

The dimensions that need only the server as it stands.
"""

import re
import secrets
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from orchestrator.causes import Cause
from orchestrator.endpoint.client import Client
from orchestrator.endpoint.reply import Exchange, Reply, ToolCall
from orchestrator.errors import BadInput, did_you_mean
from orchestrator.measure.bench_rows import fixed_length
from orchestrator.measure.handover import PARITY_SHARE, Handover
from orchestrator.measure.leaks import TOOL_MARKUP
from orchestrator.measure.schemas import is_valid
from orchestrator.measure.statistics import median, ratio
from orchestrator.measure.suites import suite_for
from orchestrator.measure.suites.suite import Row, ask, json_schema, short_reply_tokens
from orchestrator.progress import Progress
from orchestrator.registry.schema import GateSettings
from orchestrator.runs.records import write_rows

GROUPS = {
    "speculation": (
        "spec_speedup",
        "spec_inter_token",
        "spec_acceptance",
        "spec_concurrency",
        "spec_break_even",
        "spec_grounded",
        "spec_lossless",
        "spec_methods",
    ),
    "structured": ("structured_overhead", "structured_first_use", "structured_quality"),
    "tools": ("tool_calls",),
    "samplers": ("samplers",),
}
DIMENSIONS = tuple(name for names in GROUPS.values() for name in names)
NEED_A_CONTROL = tuple(name for name in GROUPS["speculation"] if name not in ("spec_acceptance", "spec_methods"))
NOT_SELECTED = "not selected"


class Dimension(Struct, frozen=True):
    """One line of the scorecard. `problem` means that the server got something wrong, or slower."""

    name: str
    status: Literal["measured", "no-claim"]
    detail: str
    samples: int = 0
    problem: bool = False
    figures: dict[str, Any] = {}


class ProbeResult(Struct, frozen=True):
    model: str
    dimensions: list[Dimension]

    @property
    def selected(self) -> list[Dimension]:
        return [found for found in self.dimensions if found.detail != NOT_SELECTED]


def measured(name: str, detail: str, samples: int, problem: bool = False, **figures: Any) -> Dimension:
    return Dimension(name, "measured", detail, samples, problem, figures)


def no_claim(name: str, reason: str) -> Dimension:
    return Dimension(name, "no-claim", reason)


def select(words: list[str]) -> list[str]:
    """The dimensions that these words name, alone or by group. No word means all of them."""
    for word in words:
        if word not in GROUPS and word not in DIMENSIONS:
            hint = did_you_mean(word, [*GROUPS, *DIMENSIONS])
            raise BadInput(Cause.UNKNOWN_DIMENSION, f"There is no dimension {word}.", hint)
    chosen = {name for word in words for name in GROUPS.get(word, [word])}
    return [name for name in DIMENSIONS if name in chosen or not words]


def scorecard(model: str, found: list[Dimension], selected: list[str]) -> ProbeResult:
    by_name = {dimension.name: dimension for dimension in found if dimension.name in selected}
    return ProbeResult(model, [by_name.get(name, no_claim(name, NOT_SELECTED)) for name in DIMENSIONS])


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


_REPEATS = 5
_STRUCTURED_PROMPT = "Describe a small town as JSON, with its name, its population and whether it is on the coast."
_NOTICEABLE_MS = 100


def _town_schema(extra_field: str = "coastal") -> dict[str, Any]:
    properties = {
        "name": {"type": "string", "maxLength": 24},
        "population": {"type": "integer", "minimum": 0, "maximum": 99999},
        extra_field: {"type": "boolean"},
    }
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def _town(client: Client, handover: Handover, schema: dict[str, Any] | None) -> Reply:
    fields = json_schema(schema) if schema else {}
    if not handover.hosted:  # a grammar constrains only the answer, so thinking would dilute what is being timed
        fields["chat_template_kwargs"] = {"enable_thinking": False}
    return client.chat(_STRUCTURED_PROMPT, max_tokens=64, temperature=0, **fields)


def _unusable(replies: list[Reply], schemas: list[dict[str, Any]]) -> str | None:
    for reply, schema in zip(replies, schemas, strict=True):
        if reply.error:
            return f"a request with a schema failed: {reply.error}"
        if reply.finish_reason == "stop" and not is_valid(reply.content, schema):
            return "the server does not enforce the schema, so there is nothing to time"
    return None


def overhead(client: Client, handover: Handover) -> Dimension:
    schema = _town_schema()
    _town(client, handover, schema)
    pairs = [(_town(client, handover, schema), _town(client, handover, None)) for _ in range(_REPEATS)]
    held_ms = median(held.tpot_ms for held, _ in pairs if not held.error)
    free_ms = median(free.tpot_ms for _, free in pairs if not free.error)
    problem = _unusable([held for held, _ in pairs], [schema] * _REPEATS)
    cost = ratio(held_ms, free_ms)
    if problem or not (cost and held_ms and free_ms):
        return no_claim("structured_overhead", problem or "the replies could not be timed")
    detail = f"{held_ms:.1f} ms a token with a schema, {free_ms:.1f} without: {cost}"
    is_slow = cost.value > 1 and not cost.level
    return measured("structured_overhead", detail, _REPEATS, is_slow, overhead_ms=round(held_ms - free_ms, 3))


def first_use(client: Client, handover: Handover) -> Dimension:
    _town(client, handover, _town_schema())  # caches the prompt, so that only the schema is new
    schemas = [_town_schema(f"coastal_{secrets.token_hex(3)}") for _ in range(_REPEATS)]
    pairs = [(_town(client, handover, schema), _town(client, handover, schema)) for schema in schemas]
    first_ms = median(first.ttft_ms for first, _ in pairs if not first.error)
    again_ms = median(again.ttft_ms for _, again in pairs if not again.error)
    problem = _unusable([first for first, _ in pairs], schemas)
    if problem or first_ms is None or again_ms is None:
        return no_claim("structured_first_use", problem or "the replies could not be timed")
    detail = f"first token after {first_ms:.0f} ms on a schema's first use, {again_ms:.0f} ms on its second"
    is_slow = first_ms - again_ms > _NOTICEABLE_MS
    return measured("structured_first_use", detail, _REPEATS, is_slow, first_ms=first_ms, again_ms=again_ms)


def quality(client: Client, handover: Handover, settings: GateSettings, progress: Progress) -> Dimension:
    held: list[Row] = []
    free: list[Row] = []
    valid = 0
    for document in suite_for(settings).documents(client, handover.ctx_per_slot, progress, for_gate=True):
        for case in document.cases:
            progress.working(f"{handover.model}: probe, {case.id} with and without a schema")
            for rows, use_schema in ((held, True), (free, False)):
                rows.append(ask(client, document, case, replace(settings, json_schema=use_schema), warm=bool(held)))
                if rows[-1].reply.error:
                    return no_claim("structured_quality", f"a request failed: {rows[-1].reply.error}")
            valid += is_valid(held[-1].reply.content, case.scorer.schema or {})
    held_right, free_right = (sum(row.score == "correct" for row in rows) for rows in (held, free))
    detail = f"{valid} of {len(held)} replies valid; {held_right} right with the schema, {free_right} without"
    problem = valid < len(held) or free_right - held_right > PARITY_SHARE * len(held)
    figures = {"valid": valid, "correct_with": held_right, "correct_without": free_right}
    return measured("structured_quality", detail, len(held), problem, **figures)


def _object(**properties: dict[str, Any]) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": list(properties)}


_TEXT = {"type": "string"}
_PARAMETERS = {
    "get_weather": _object(city=_TEXT),
    "book_room": _object(guest=_object(name=_TEXT, email=_TEXT), nights={"type": "integer"}),
}
_TOOLS = [
    {"type": "function", "function": {"name": name, "description": name.replace("_", " "), "parameters": parameters}}
    for name, parameters in _PARAMETERS.items()
]
_MARKUP = re.compile(rf'{TOOL_MARKUP.pattern}|"name":\s*"(?:get_weather|book_room)"')
_CALL_AS_CODE = re.compile(r"(?:get_weather|book_room)\(")


class _ToolCase(Struct, frozen=True):
    prompt: str
    calls: tuple[str, ...]
    stream: bool = False


_CASES = {
    "single": _ToolCase("What is the weather in Oslo? Use the tool.", ("get_weather",)),
    "parallel": _ToolCase("Get the weather in Oslo and in Lima, with both calls at once.", ("get_weather",) * 2),
    "nested": _ToolCase("Book a room for 2 nights for the guest Test Guest, guest@example.com.", ("book_room",)),
    "streamed": _ToolCase("What is the weather in Lima? Use the tool.", ("get_weather",), stream=True),
    "none due": _ToolCase("Without using any tool, say hello.", ()),
}


def _is_well_formed(call: ToolCall) -> bool:
    return call.arguments_were_text and call.name in _PARAMETERS and is_valid(call.arguments, _PARAMETERS[call.name])


def outcome(reply: Reply, expected: tuple[str, ...]) -> str:
    # Reasoning may name a call that it is about to make; markup there counts only if the call never came.
    hidden = not reply.tool_calls and _MARKUP.search(reply.reasoning)
    if hidden or _MARKUP.search(reply.content) or _CALL_AS_CODE.search(reply.content):
        return "leaked"
    if reply.error or not all(map(_is_well_formed, reply.tool_calls)):
        return "malformed"
    made = tuple(call.name for call in reply.tool_calls)
    if made == expected:
        return "parsed"
    return "missed" if len(made) <= len(expected) else "unwanted"


def tool_calls(client: Client, max_tokens: int, replies_path: Path | None) -> Dimension:
    fields = {"tools": _TOOLS, "parallel_tool_calls": True, "temperature": 0, "max_tokens": max_tokens}
    requests = {
        name: fields | {"messages": client.endpoint.messages(case.prompt), "stream": case.stream}
        for name, case in _CASES.items()
    }
    replies = {name: client.complete(request) for name, request in requests.items()}
    if replies_path:
        write_rows(replies_path, [Exchange(f"tool_calls, {name}", requests[name], replies[name]) for name in _CASES])
    if all(reply.error for reply in replies.values()):
        return no_claim("tool_calls", f"the server refuses tools: {replies['single'].error}")
    outcomes = {name: outcome(reply, _CASES[name].calls) for name, reply in replies.items()}
    counts = dict.fromkeys(("parsed", "malformed", "leaked"), 0) | Counter(outcomes.values())
    wrong = ", ".join(f"{name}: {kind}" for name, kind in outcomes.items() if kind != "parsed")
    detail = ", ".join(f"{count} {kind}" for kind, count in counts.items())
    if wrong:
        detail += f" ({wrong})"
    return measured("tool_calls", detail, len(outcomes), bool(wrong), cases=outcomes, **counts)


def probe_decoding(
    client: Client,
    handover: Handover,
    settings: GateSettings,
    selected: list[str],
    progress: Progress,
    replies_path: Path | None = None,
) -> list[Dimension]:
    probes: dict[str, Callable[[], Dimension]] = {
        "structured_overhead": lambda: overhead(client, handover),
        "structured_first_use": lambda: first_use(client, handover),
        "structured_quality": lambda: quality(client, handover, settings, progress),
        "tool_calls": lambda: tool_calls(client, short_reply_tokens(settings, handover.ctx_per_slot), replies_path),
        "samplers": lambda: samplers(client, handover.hosted, progress),
    }
    found = []
    for name in filter(probes.__contains__, selected):
        progress.working(f"{handover.model}: probe, {name}")
        found.append(probes[name]())
    return found
