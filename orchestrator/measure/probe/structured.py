"""What a JSON schema costs in time and in accuracy, and whether replies really keep to it."""

import secrets
from typing import Any

from msgspec.structs import replace

from orchestrator.endpoint.client import Client
from orchestrator.endpoint.reply import Reply
from orchestrator.measure.handover import PARITY_SHARE, Handover
from orchestrator.measure.probe.dimensions import Dimension, measured, no_claim
from orchestrator.measure.schemas import is_valid
from orchestrator.measure.statistics import median, ratio
from orchestrator.measure.suites import suite_for
from orchestrator.measure.suites.asking import Row, ask, json_schema
from orchestrator.progress import Progress
from orchestrator.registry.schema import GateSettings

_REPEATS = 5
_PROMPT = "Describe a small town as JSON, with its name, its population and whether it is on the coast."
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
    return client.chat(_PROMPT, max_tokens=64, temperature=0, **fields)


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
