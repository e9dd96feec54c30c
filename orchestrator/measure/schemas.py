"""Check JSON schemas, and check replies against them.

A `$ref` is looked up only in its own schema, so nothing is ever fetched. `jsonschema` is slow to import, and so is
imported only where it is used.
"""

import json
from collections.abc import Iterator
from typing import Any

# These keywords are valid, although `jsonschema` has no validator of their own for them.
_KEYWORDS_WITHOUT_A_VALIDATOR = {
    "$anchor",
    "$comment",
    "$defs",
    "$id",
    "$schema",
    "default",
    "definitions",
    "deprecated",
    "description",
    "else",
    "examples",
    "maxContains",
    "minContains",
    "readOnly",
    "then",
    "title",
    "writeOnly",
}


def answer_schema(pattern: str) -> dict[str, Any]:
    """Return the schema of an object whose only key, `answer`, is a text that matches this pattern."""
    answer = {"type": "string", "pattern": pattern}
    return {"type": "object", "properties": {"answer": answer}, "required": ["answer"], "additionalProperties": False}


def is_valid(text: str, schema: dict[str, Any]) -> bool:
    """Return True if the text is JSON that meets the schema."""
    from jsonschema.validators import validator_for
    from referencing import Registry

    try:
        validator = validator_for(schema)(schema, registry=Registry())
        value = json.loads(text, parse_constant=_refuse_constant)
        return bool(validator.is_valid(value))
    except (ValueError, RecursionError):
        return False


def schema_problem(schema: dict[str, Any]) -> str | None:
    """Return the reason why a user's schema cannot be used, or None if it can."""
    from jsonschema import SchemaError
    from jsonschema.validators import validator_for
    from referencing import Registry
    from referencing.exceptions import Unresolvable
    from referencing.jsonschema import DRAFT202012

    try:
        validator_type = validator_for(schema)
        for key in schema:
            if key not in validator_type.VALIDATORS and key not in _KEYWORDS_WITHOUT_A_VALIDATOR:
                return f"{key} is no keyword, and so would check nothing"
        validator_type.check_schema(schema)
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


def _refuse_constant(constant: str) -> None:
    """Raise for NaN and Infinity, which Python's parser accepts although they are not JSON."""
    raise ValueError(f"{constant} is not JSON")


def _references(part: object) -> Iterator[str]:
    """Yield every `$ref` in this part of a schema, at any depth."""
    if isinstance(part, dict):
        if isinstance(part.get("$ref"), str):
            yield part["$ref"]
        for value in part.values():
            yield from _references(value)
    elif isinstance(part, list):
        for item in part:
            yield from _references(item)
