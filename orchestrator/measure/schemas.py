"""JSON schemas. A `$ref` is looked up in its own schema alone: nothing is ever fetched."""

import json
from collections.abc import Iterator
from typing import Any

# Keywords that have no validator of their own.
_ANNOTATIONS = {"$schema", "$id", "$anchor", "$comment", "$defs", "definitions", "title", "description", "default"}
_ANNOTATIONS |= {"examples", "deprecated", "readOnly", "writeOnly", "then", "else", "minContains", "maxContains"}


def answer_schema(pattern: str) -> dict[str, Any]:
    """An object whose one key, `answer`, is a text of this pattern."""
    answer = {"type": "string", "pattern": pattern}
    return {"type": "object", "properties": {"answer": answer}, "required": ["answer"], "additionalProperties": False}


def is_valid(text: str, schema: dict[str, Any]) -> bool:
    from jsonschema.validators import validator_for
    from referencing import Registry

    try:
        return bool(
            validator_for(schema)(schema, registry=Registry()).is_valid(json.loads(text, parse_constant=_refuse))
        )
    except (ValueError, RecursionError):
        return False


def _refuse(constant: str) -> None:
    raise ValueError(f"{constant} is not JSON")


def schema_problem(schema: dict[str, Any]) -> str | None:
    from jsonschema import SchemaError
    from jsonschema.validators import validator_for
    from referencing import Registry
    from referencing.exceptions import Unresolvable
    from referencing.jsonschema import DRAFT202012

    try:
        for key in schema.keys() - validator_for(schema).VALIDATORS.keys() - _ANNOTATIONS:
            return f"{key} is no keyword, and so would check nothing"
        validator_for(schema).check_schema(schema)
        resolver = Registry().resolver_with_root(DRAFT202012.create_resource(schema))
        for reference in _references(schema):
            resolver.lookup(reference)
    except SchemaError as error:
        return error.message
    except Unresolvable as error:
        return f"its $ref {error.ref} is not in it"
    except (TypeError, AttributeError, RecursionError) as error:
        return str(error)
    return None


def _references(part: object) -> Iterator[str]:
    if isinstance(part, dict):
        if isinstance(part.get("$ref"), str):
            yield part["$ref"]
        part = list(part.values())
    if isinstance(part, list):
        for inner in part:
            yield from _references(inner)
