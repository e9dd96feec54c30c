"""The decoding scorecard, and those of its dimensions that need only the server as it stands.

They cover what a JSON schema costs, whether tool calls arrive as calls, and whether the sampling fields act. The
dimensions of speculation are in `speculation.py`.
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
from orchestrator.measure.suites.suite import Row, ask_case, count_correct, schema_fields, short_reply_tokens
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
DIMENSIONS = (*GROUPS["speculation"], *GROUPS["structured"], *GROUPS["tools"], *GROUPS["samplers"])
# These dimensions need a second load, with speculation off.
NEED_A_CONTROL = tuple(name for name in GROUPS["speculation"] if name not in ("spec_acceptance", "spec_methods"))
_STORED_PLACEHOLDER = "not selected"  # a stored scorecard may give this detail to each dimension that --only left out

# Structured output
_REPEATS = 5
_TOWN_PROMPT = "Describe a small town as JSON, with its name, its population and whether it is on the coast."
_NOTICEABLE_MS = 100
_UNTIMED = "the replies could not be timed"

# Tool calls
_TEXT = {"type": "string"}
_GUEST = {"type": "object", "properties": {"name": _TEXT, "email": _TEXT}, "required": ["name", "email"]}
_TOOL_PARAMETERS: dict[str, dict[str, Any]] = {
    "get_weather": {"type": "object", "properties": {"city": _TEXT}, "required": ["city"]},
    "book_room": {
        "type": "object",
        "properties": {"guest": _GUEST, "nights": {"type": "integer"}},
        "required": ["guest", "nights"],
    },
}
_CALL_AS_MARKUP = re.compile(rf'{TOOL_MARKUP.pattern}|"name":\s*"(?:get_weather|book_room)"')
_CALL_AS_CODE = re.compile(r"(?:get_weather|book_room)\(")

# Samplers
_STORY_PROMPT = "Invent a strange story about the sea."
_DRAWS = 5
_SHORT_TOKENS = 12
_LONG_TOKENS = 64  # a penalty needs room for words to come round again
_HOT_FOR_HOSTED: dict[str, Any] = {"temperature": 1.8, "top_p": 1}
_HOT: dict[str, Any] = _HOT_FOR_HOSTED | {"top_k": 1000, "min_p": 0}
_KEEP_ONLY_THE_BEST: dict[str, Any] = {"top_k": 1, "top_p": 0.001, "min_p": 1}
_MUST_CHANGE_GREEDY: dict[str, Any] = {"frequency_penalty": 2, "presence_penalty": 2, "logit_bias": {"1000": 100}}


class Dimension(Struct, frozen=True):
    """A Dimension is one line of the scorecard. `problem` means that the server got something wrong, or was slower."""

    name: str
    status: Literal["measured", "no-claim"]
    detail: str
    samples: int = 0
    problem: bool = False
    figures: dict[str, Any] = {}


class ProbeResult(Struct, frozen=True):
    """A ProbeResult is the scorecard of one server."""

    model: str
    dimensions: list[Dimension]

    @property
    def selected(self) -> list[Dimension]:
        """Return the dimensions that were asked for, without the placeholders that a stored scorecard may hold."""
        return [dimension for dimension in self.dimensions if dimension.detail != _STORED_PLACEHOLDER]


class _ToolCase(Struct, frozen=True):
    """This holds a prompt, and the names of the tools that the reply should call."""

    prompt: str
    calls: tuple[str, ...]
    stream: bool = False


_TOOL_CASES = {
    "single": _ToolCase("What is the weather in Oslo? Use the tool.", ("get_weather",)),
    "parallel": _ToolCase("Get the weather in Oslo and in Lima, with both calls at once.", ("get_weather",) * 2),
    "nested": _ToolCase("Book a room for 2 nights for the guest Test Guest, guest@example.com.", ("book_room",)),
    "streamed": _ToolCase("What is the weather in Lima? Use the tool.", ("get_weather",), stream=True),
    "none due": _ToolCase("Without using any tool, say hello.", ()),
}


def measured(name: str, detail: str, samples: int, problem: bool = False, **figures: Any) -> Dimension:
    """Return a dimension that was measured."""
    return Dimension(name, "measured", detail, samples, problem, figures)


def no_claim(name: str, reason: str) -> Dimension:
    """Return a dimension that could not be measured, for this reason."""
    return Dimension(name, "no-claim", reason)


def select_dimensions(words: list[str]) -> list[str]:
    """Return the dimensions that these words name, singly or by group. With no words, return them all."""
    if not words:
        return list(DIMENSIONS)
    names: set[str] = set()
    for word in words:
        if word in GROUPS:
            names.update(GROUPS[word])
        elif word in DIMENSIONS:
            names.add(word)
        else:
            hint = did_you_mean(word, [*GROUPS, *DIMENSIONS])
            raise BadInput(Cause.UNKNOWN_DIMENSION, f"There is no dimension {word}.", hint)
    return [name for name in DIMENSIONS if name in names]


def scorecard(model: str, dimensions: list[Dimension], selected: list[str]) -> ProbeResult:
    """Return the scorecard of the selected dimensions, in their usual order. Of two with one name, the later wins."""
    by_name = {dimension.name: dimension for dimension in dimensions if dimension.name in selected}
    return ProbeResult(model, [by_name[name] for name in DIMENSIONS if name in by_name])


def probe_decoding(
    client: Client,
    handover: Handover,
    settings: GateSettings,
    selected: list[str],
    progress: Progress,
    replies_path: Path | None = None,
) -> list[Dimension]:
    """Measure the selected dimensions, except those of speculation. The tool replies are kept in `replies_path`."""
    max_tokens = short_reply_tokens(settings, handover.ctx_per_slot)
    probes: dict[str, Callable[[], Dimension]] = {
        "structured_overhead": lambda: _structured_overhead(client, handover),
        "structured_first_use": lambda: _structured_first_use(client, handover),
        "structured_quality": lambda: _structured_quality(client, handover, settings, progress),
        "tool_calls": lambda: _tool_calls(client, max_tokens, replies_path),
        "samplers": lambda: _samplers(client, handover.hosted, progress),
    }
    dimensions = []
    for name in selected:
        if name in probes:
            progress.working(f"{handover.model}: probe, {name}")
            dimensions.append(probes[name]())
    return dimensions


def _structured_overhead(client: Client, handover: Handover) -> Dimension:
    """Measure the time for each token with a JSON schema, against the time without one."""
    name = "structured_overhead"
    schema = _town_schema()
    _ask_for_a_town(client, handover, schema)  # the first use of a schema is another dimension
    constrained = []
    free = []
    for _ in range(_REPEATS):
        constrained.append(_ask_for_a_town(client, handover, schema))
        free.append(_ask_for_a_town(client, handover, None))
    if reason := _reason_not_to_time(constrained, [schema] * _REPEATS):
        return no_claim(name, reason)

    constrained_ms = median(reply.tpot_ms for reply in constrained)
    free_ms = median(reply.tpot_ms for reply in free if not reply.error)
    free_speedup = ratio(constrained_ms, free_ms)
    if not (free_speedup and constrained_ms and free_ms):
        return no_claim(name, _UNTIMED)
    detail = f"{constrained_ms:.1f} ms a token with a schema, {free_ms:.1f} without: {free_speedup}"
    return measured(name, detail, _REPEATS, free_speedup.is_a_gain, overhead_ms=round(constrained_ms - free_ms, 3))


def _structured_first_use(client: Client, handover: Handover) -> Dimension:
    """Measure the time to the first token with a new schema, against the time on that schema's second use."""
    name = "structured_first_use"
    _ask_for_a_town(client, handover, _town_schema())  # caches the prompt, so that only the schema is new
    schemas = [_town_schema(f"coastal_{secrets.token_hex(3)}") for _ in range(_REPEATS)]
    first_uses = []
    second_uses = []
    for schema in schemas:
        first_uses.append(_ask_for_a_town(client, handover, schema))
        second_uses.append(_ask_for_a_town(client, handover, schema))
    if reason := _reason_not_to_time(first_uses, schemas):
        return no_claim(name, reason)

    first_ms = median(reply.ttft_ms for reply in first_uses)
    again_ms = median(reply.ttft_ms for reply in second_uses if not reply.error)
    if first_ms is None or again_ms is None:
        return no_claim(name, _UNTIMED)
    detail = f"first token after {first_ms:.0f} ms on a schema's first use, {again_ms:.0f} ms on its second"
    is_slow = first_ms - again_ms > _NOTICEABLE_MS
    return measured(name, detail, _REPEATS, is_slow, first_ms=first_ms, again_ms=again_ms)


def _structured_quality(client: Client, handover: Handover, settings: GateSettings, progress: Progress) -> Dimension:
    """Ask the gate's items with and without a schema, and count the valid replies and the right ones."""
    name = "structured_quality"
    constrained: list[Row] = []
    free: list[Row] = []
    valid = 0
    for document in suite_for(settings).documents(client, handover.ctx_per_slot, progress, for_gate=True):
        for case in document.cases:
            progress.working(f"{handover.model}: probe, {case.id} with and without a schema")
            for rows, use_schema in ((constrained, True), (free, False)):
                row = ask_case(
                    client, document, case, replace(settings, json_schema=use_schema), warm=bool(constrained)
                )
                if row.reply.error:
                    return no_claim(name, f"a request failed: {row.reply.error}")
                rows.append(row)
            if is_valid(constrained[-1].reply.content, case.scorer.schema or {}):
                valid += 1

    items = len(constrained)
    correct_with = count_correct(constrained)
    correct_without = count_correct(free)
    detail = f"{valid} of {items} replies valid; {correct_with} right with the schema, {correct_without} without"
    problem = valid < items or correct_without - correct_with > PARITY_SHARE * items
    return measured(
        name, detail, items, problem, valid=valid, correct_with=correct_with, correct_without=correct_without
    )


def _town_schema(last_field: str = "coastal") -> dict[str, Any]:
    properties = {
        "name": {"type": "string", "maxLength": 24},
        "population": {"type": "integer", "minimum": 0, "maximum": 99999},
        last_field: {"type": "boolean"},
    }
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def _ask_for_a_town(client: Client, handover: Handover, schema: dict[str, Any] | None) -> Reply:
    fields = {}
    if schema:
        fields = schema_fields(schema)
    if not handover.hosted:  # a grammar constrains only the answer, so thinking would dilute what is being timed
        fields["chat_template_kwargs"] = {"enable_thinking": False}
    return client.chat(_TOWN_PROMPT, max_tokens=64, temperature=0, **fields)


def _reason_not_to_time(replies: list[Reply], schemas: list[dict[str, Any]]) -> str | None:
    """Return why these replies say nothing about the cost of their schemas, or None if they can be timed."""
    for reply, schema in zip(replies, schemas, strict=True):
        if reply.error:
            return f"a request with a schema failed: {reply.error}"
        if reply.finish_reason == "stop" and not is_valid(reply.content, schema):
            return "the server does not enforce the schema, so there is nothing to time"
    return None


def _tool_calls(client: Client, max_tokens: int, replies_path: Path | None) -> Dimension:
    """Ask for tool calls in several ways, and count those that arrive as well-formed calls."""
    fields = {"tools": _tools(), "parallel_tool_calls": True, "temperature": 0, "max_tokens": max_tokens}
    exchanges = []
    outcomes = {}
    for name, case in _TOOL_CASES.items():
        request = fields | {"messages": client.endpoint.messages(case.prompt), "stream": case.stream}
        reply = client.complete(request)
        exchanges.append(Exchange(f"tool_calls, {name}", request, reply))
        outcomes[name] = _tool_outcome(reply, case.calls)
    if replies_path:
        write_rows(replies_path, exchanges)
    if all(exchange.reply.error for exchange in exchanges):
        return no_claim("tool_calls", f"the server refuses tools: {exchanges[0].reply.error}")

    counts = Counter(parsed=0, malformed=0, leaked=0)  # these three are shown even if they are 0
    counts.update(outcomes.values())
    detail = ", ".join(f"{count} {outcome}" for outcome, count in counts.items())
    faults = []
    for name, outcome in outcomes.items():
        if outcome != "parsed":
            faults.append(f"{name}: {outcome}")
    if faults:
        detail += f" ({', '.join(faults)})"
    return measured("tool_calls", detail, len(outcomes), bool(faults), cases=outcomes, **counts)


def _tools() -> list[dict[str, Any]]:
    tools = []
    for name, parameters in _TOOL_PARAMETERS.items():
        function = {"name": name, "description": name.replace("_", " "), "parameters": parameters}
        tools.append({"type": "function", "function": function})
    return tools


def _tool_outcome(reply: Reply, expected_calls: tuple[str, ...]) -> str:
    """Return "parsed" if the reply makes exactly the expected calls, or else one word for what went wrong."""
    if _leaks_a_call(reply):
        return "leaked"
    if reply.error or not all(map(_is_well_formed, reply.tool_calls)):
        return "malformed"
    calls = tuple(call.name for call in reply.tool_calls)
    if calls == expected_calls:
        return "parsed"
    if len(calls) > len(expected_calls):
        return "unwanted"
    return "missed"


def _leaks_a_call(reply: Reply) -> bool:
    """Return True if a call shows as text, because the server did not parse it."""
    if _CALL_AS_MARKUP.search(reply.content) or _CALL_AS_CODE.search(reply.content):
        return True
    # Reasoning may name a call that it is about to make, so markup there counts only if the call never came.
    return not reply.tool_calls and _CALL_AS_MARKUP.search(reply.reasoning) is not None


def _is_well_formed(call: ToolCall) -> bool:
    if not call.arguments_were_text or call.name not in _TOOL_PARAMETERS:
        return False
    return is_valid(call.arguments, _TOOL_PARAMETERS[call.name])


class _Rejected(Exception):
    """This is raised when the server refuses a request, or one of the request's sampling fields."""


class _StoryWriter:
    """This asks a server for the same story with different sampling fields, and counts its requests."""

    def __init__(self, client: Client, hosted: bool, progress: Progress) -> None:
        self._client = client
        self._hosted = hosted
        self._progress = progress
        self.requests = 0

    def greedy_story(self, **fields: Any) -> str:
        return self._story(_LONG_TOKENS, temperature=0, seed=1, **fields)

    def varies(self, fields: dict[str, Any], fixed_seed: int | None = None) -> bool:
        """Return True if several draws give different stories. Each draw has its own seed, unless one is fixed.

        Rounding alone can give two different texts, so it takes three.
        """
        stories = set()
        for seed in range(1, _DRAWS + 1):
            stories.add(self._story(_SHORT_TOKENS, seed=fixed_seed or seed, **fields))
        return len(stories) > 2

    def _story(self, tokens: int, **fields: Any) -> str:
        self.requests += 1
        self._progress.working(f"{self._client.endpoint.model}: probe, samplers ({self.requests} requests)")
        reply = self._client.chat(_STORY_PROMPT, **fixed_length(tokens, self._hosted), **fields)
        if reply.error:
            raise _Rejected(reply.error)
        if refused := self._client.refused_fields & fields.keys():
            raise _Rejected(f"the server refuses {', '.join(sorted(refused))}")
        return reply.reasoning + reply.content


def _samplers(client: Client, hosted: bool, progress: Progress) -> Dimension:
    """Test whether each sampling field acts. Engines accept unknown fields with HTTP 200, so only behaviour tells."""
    writer = _StoryWriter(client, hosted, progress)
    hot = _HOT_FOR_HOSTED if hosted else _HOT
    try:
        hot_varies = writer.varies(hot)
        cold_varies = writer.varies(hot | {"temperature": 0})
        greedy_story = writer.greedy_story()
        greedy_repeats = writer.greedy_story() == greedy_story
    except _Rejected as error:
        return no_claim("samplers", f"a plain request failed: {error}")

    def acts(field: str) -> bool | None:
        """Return True if the field changes the output as it must, or None if this server's output cannot show it."""
        if field in _MUST_CHANGE_GREEDY:
            if not greedy_repeats:
                return None
            return writer.greedy_story(**{field: _MUST_CHANGE_GREEDY[field]}) != greedy_story
        if field == "temperature":
            return hot_varies and not cold_varies
        if not hot_varies:
            return None
        if field == "seed":
            return not writer.varies(hot, fixed_seed=7)
        return not writer.varies(hot | {field: _KEEP_ONLY_THE_BEST[field]})

    words = {True: "acts", False: "ignored", None: "cannot tell"}
    outcomes = {}
    fields_by_outcome: dict[str, list[str]] = {}
    for field in ("temperature", *_KEEP_ONLY_THE_BEST, "seed", *_MUST_CHANGE_GREEDY):
        try:
            outcomes[field] = words[acts(field)]
        except _Rejected:
            outcomes[field] = "rejected"
        fields_by_outcome.setdefault(outcomes[field], []).append(field)
    clauses = []
    for outcome, fields in fields_by_outcome.items():
        clauses.append(f"{outcome}: {', '.join(fields)}")
    return measured("samplers", "; ".join(clauses), writer.requests, "ignored" in fields_by_outcome, **outcomes)
