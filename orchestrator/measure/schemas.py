"""Check JSON schemas, and check replies against them.

A `$ref` is looked up only in its own schema, so nothing is ever fetched. `jsonschema` is slow to import, and so is
imported only where it is used.
"""

import json
from collections.abc import Iterator
from fractions import Fraction
from typing import Any

_REFERENCE_KEYWORDS = ("$ref", "$dynamicRef", "$recursiveRef")
_MOST_STEPS = 10_000  # parts of a schema that one value is checked against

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
    """Return True if the text is JSON that meets one of our own schemas. A user's needs `matching.py`."""
    try:
        return meets(text, schema)
    except (ValueError, ArithmeticError, RecursionError):
        return False


def meets(text: str, schema: dict[str, Any]) -> bool:
    """Return True if the text is JSON that meets the schema. Raise if the schema cannot be applied to it."""
    from jsonschema.validators import extend, validator_for
    from referencing import Registry

    validator_type = extend(validator_for(schema), {"multipleOf": _multiple_of})  # type: ignore[no-untyped-call]
    validator = validator_type(schema, registry=Registry())
    try:
        value = json.loads(text, parse_constant=_refuse_constant)
    except ValueError:
        return False
    return bool(validator.is_valid(value))


def schema_problem(schema: dict[str, Any]) -> str | None:
    """Return the reason why a user's schema cannot be used, or None if it can."""
    from jsonschema import SchemaError
    from jsonschema.validators import validator_for
    from referencing import Registry
    from referencing.exceptions import Unresolvable
    from referencing.jsonschema import DRAFT202012, specification_with

    try:
        validator_type = validator_for(schema)
        for key in schema:
            if key not in validator_type.VALIDATORS and key not in _KEYWORDS_WITHOUT_A_VALIDATOR:
                return f"{key} is no keyword, and so would check nothing"
        validator_type.check_schema(schema)
        draft = specification_with(schema.get("$schema", ""), default=DRAFT202012)
        root = draft.create_resource(schema)
        counted: dict[int, int | None] = {}
        for part, resolver in _parts(root, Registry().resolver_with_root(root)):
            if _count_steps(part, resolver, draft, counted) > _MOST_STEPS:
                return f"its references would check one value against over {_MOST_STEPS:,} schemas"
    except SchemaError as error:
        return error.message
    except Unresolvable as error:
        return f"its reference {error.ref} is not in it"
    except RecursionError:
        return "it is nested too deeply"
    except (TypeError, AttributeError, ValueError, OverflowError) as error:
        return str(error)
    return None


def _multiple_of(validator: Any, step: float, value: Any, schema: dict[str, Any]) -> Iterator[Exception]:
    """Apply `multipleOf` to the numbers as they were written. In binary, 0.07 is no multiple of 0.01."""
    from jsonschema import ValidationError

    if validator.is_type(value, "number") and Fraction(str(value)) % Fraction(str(step)):
        yield ValidationError(f"{value} is not a multiple of {step}")


def _refuse_constant(constant: str) -> None:
    """Raise for NaN and Infinity, which Python's parser accepts although they are not JSON."""
    raise ValueError(f"{constant} is not JSON")


def _parts(resource: Any, resolver: Any) -> Iterator[tuple[Any, Any]]:
    """Yield a schema and every schema inside it, each with the resolver of its references."""
    yield resource.contents, resolver
    for inner in resource.subresources():
        if isinstance(inner.contents, dict):
            yield from _parts(inner, resolver.in_subresource(inner))


def _count_steps(part: Any, resolver: Any, draft: Any, counted: dict[int, int | None]) -> int:
    """Return how many schemas this part applies to the value itself. Raise if it comes back to itself.

    `counted` holds the count of each part by its id, and None for a part that is still being counted.
    """
    if not isinstance(part, dict):
        return 1
    if id(part) in counted:
        known = counted[id(part)]
        if known is None:
            raise ValueError("its references go round in a circle")
        return known

    counted[id(part)] = None
    steps = 1
    for keyword in _REFERENCE_KEYWORDS:
        if keyword in part:
            target = resolver.lookup(part[keyword])
            steps += _count_steps(target.contents, target.resolver, draft, counted)
    inner_parts = [part[keyword] for keyword in ("not", "if", "then", "else") if keyword in part]
    for keyword in ("allOf", "anyOf", "oneOf"):
        inner_parts += part.get(keyword, [])
    for inner in inner_parts:
        if isinstance(inner, dict):
            steps += _count_steps(inner, resolver.in_subresource(draft.create_resource(inner)), draft, counted)
    counted[id(part)] = steps
    return steps
