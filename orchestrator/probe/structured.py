"""What a JSON schema costs in time and in accuracy, and whether replies really keep to it."""

import json
import secrets
from typing import Any

import jsonschema
from msgspec.structs import replace

from orchestrator.bench.compare import ratio
from orchestrator.bench.handover import PARITY_SHARE, Handover
from orchestrator.endpoint.client import Client
from orchestrator.endpoint.values import Reply
from orchestrator.extraction.asking import ANSWER_SCHEMA, Row, ask, documents, json_schema
from orchestrator.extraction.statistics import median
from orchestrator.probe.values import Dimension, measured, no_claim
from orchestrator.progress import Progress
from orchestrator.registry.values import GateSettings

_REPEATS = 5
_PROMPT = "Describe a small town as JSON, with its name, its population and whether it is on the coast."
_NOTICEABLE_MS = 100


def is_valid(text: str, schema: dict[str, Any]) -> bool:
    try:
        jsonschema.validate(json.loads(text), schema)
    except (ValueError, RecursionError, jsonschema.ValidationError):
        return False
    return True


def _town_schema(extra_field: str = "coastal") -> dict[str, Any]:
    properties = {
        "name": {"type": "string", "maxLength": 24},
        "population": {"type": "integer", "minimum": 0, "maximum": 99999},
        extra_field: {"type": "boolean"},
    }
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def _town(client: Client, handover: Handover, schema: dict[str, Any] | None) -> Reply:
    # A grammar constrains only the answer, so thinking would dilute what is being timed.
    fields: dict[str, Any] = {} if handover.hosted else {"chat_template_kwargs": {"enable_thinking": False}}
    return client.chat(_PROMPT, max_tokens=64, temperature=0, **fields, **(json_schema(schema) if schema else {}))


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
    held_ms, free_ms = (median(pair[side].tpot_ms for pair in pairs if not pair[side].error) for side in (0, 1))
    problem, cost = _unusable([held for held, _ in pairs], [schema] * _REPEATS), ratio(held_ms, free_ms)
    if problem or not (cost and held_ms and free_ms):
        return no_claim("structured_overhead", problem or "the replies could not be timed")
    detail = f"{held_ms:.1f} ms a token with a schema, {free_ms:.1f} without: {cost}"
    return measured(
        "structured_overhead",
        detail,
        _REPEATS,
        cost.value > 1 and not cost.level,
        overhead_ms=round(held_ms - free_ms, 3),
    )


def first_use(client: Client, handover: Handover) -> Dimension:
    _town(client, handover, _town_schema())  # caches the prompt, so that only the schema is new
    schemas = [_town_schema(f"coastal_{secrets.token_hex(3)}") for _ in range(_REPEATS)]
    pairs = [(_town(client, handover, schema), _town(client, handover, schema)) for schema in schemas]
    first_ms, again_ms = (median(pair[side].ttft_ms for pair in pairs if not pair[side].error) for side in (0, 1))
    if (problem := _unusable([first for first, _ in pairs], schemas)) or first_ms is None or again_ms is None:
        return no_claim("structured_first_use", problem or "the replies could not be timed")
    detail = f"first token after {first_ms:.0f} ms on a schema's first use, {again_ms:.0f} ms on its second"
    return measured(
        "structured_first_use",
        detail,
        _REPEATS,
        first_ms - again_ms > _NOTICEABLE_MS,
        first_ms=first_ms,
        again_ms=again_ms,
    )


def quality(client: Client, handover: Handover, settings: GateSettings, progress: Progress) -> Dimension:
    held: list[Row] = []
    free: list[Row] = []
    for document in documents(client, settings, handover.ctx_per_slot, progress, for_gate=True):
        for item in document.filing.gate_items:
            progress.working(f"{handover.model}: probe, {document.filing.id_of(item)} with and without a schema")
            for rows, use_schema in ((held, True), (free, False)):
                rows.append(ask(client, document, item, replace(settings, json_schema=use_schema), warm=bool(held)))
                if rows[-1].reply.error:
                    return no_claim("structured_quality", f"a request failed: {rows[-1].reply.error}")
    valid = sum(is_valid(row.reply.content, ANSWER_SCHEMA) for row in held)
    held_right, free_right = (sum(row.score == "correct" for row in rows) for rows in (held, free))
    detail = f"{valid} of {len(held)} replies valid; {held_right} right with the schema, {free_right} without"
    problem = valid < len(held) or free_right - held_right > PARITY_SHARE * len(held)
    return measured(
        "structured_quality",
        detail,
        len(held),
        problem,
        valid=valid,
        correct_with=held_right,
        correct_without=free_right,
    )
