"""A suite file: JSON Lines, or one JSON array."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from orchestrator.causes import Cause
from orchestrator.errors import BadInput, did_you_mean
from orchestrator.measure.suites.own.expect import Expect, ExpectedCall
from orchestrator.textfile import read_text_file
from orchestrator.units import MIB

_MAX_BYTES = 64 * MIB
_BETWEEN_CASES = re.compile(r"[\s,\ufeff]*")  # files that were joined keep a byte-order mark each
_EXAMPLE = 'A case looks like {"prompt": "What is the capital of France?", "expect": {"contains": "Paris"}}'
_NOT_IN_A_REQUEST = ("model", "messages", "n")


class WrittenCase(Struct, frozen=True, forbid_unknown_fields=True):
    expect: Expect
    id: str | int | None = None
    prompt: Annotated[str, Meta(min_length=1)] | None = None
    messages: Annotated[list[dict[str, Any]], Meta(min_length=1)] | None = None
    tools: list[dict[str, Any]] = []
    request: dict[str, Any] = {}

    def __post_init__(self) -> None:
        if (self.prompt is None) == (self.messages is None):
            raise ValueError("a case needs either prompt or messages")
        if not all(isinstance(message.get("role"), str) for message in self.messages or ()):
            raise ValueError("each message needs a role")
        if self.expect.tool_call and not (self.tools or self.request.get("tools")):
            raise ValueError("it expects a tool_call, and offers no tools")
        for key in self.request.keys() & _NOT_IN_A_REQUEST:
            raise ValueError(f"request cannot set {key}")
        if not isinstance(self.request.get("max_tokens", 1), int):
            raise ValueError("max_tokens must be a whole number")


def read_cases(paths: tuple[Path, ...]) -> dict[str, WrittenCase]:
    """Every case by its id. One that gives none is known by its file and line."""
    cases: dict[str, WrittenCase] = {}
    paths = tuple(dict.fromkeys(paths))
    names_differ = len({path.name for path in paths}) == len(paths)
    for path in paths:
        count_before = len(cases)
        for line, value in _values(path):
            case = _case(value, f"{path}:{line}")
            case_id = str(case.id)
            if case.id in (None, ""):
                case_id = f"{path.name if names_differ else path}:{line}"
            if case_id in cases:
                raise BadInput(Cause.BAD_SUITE, f"{path}:{line}: the id {case_id} is taken.", "Give each case its own.")
            cases[case_id] = case
        if len(cases) == count_before:
            raise BadInput(Cause.BAD_SUITE, f"{path} holds no cases.", _EXAMPLE)
    return cases


def _values(path: Path) -> Iterator[tuple[int, Any]]:
    """Each JSON value in the file, with the line on which it starts."""
    text = read_text_file(path, "suite", _MAX_BYTES).unix_text.rstrip()
    position = _next_value(text, 0)
    if text.startswith("[", position) and text.endswith("]"):
        text = text[:-1]
        position = _next_value(text, position + 1)
    line, counted_to = 1, 0
    while position < len(text):
        line, counted_to = line + text.count("\n", counted_to, position), position
        try:
            value, end = json.JSONDecoder(object_pairs_hook=_without_repeats).raw_decode(text, position)
            json.dumps(value, ensure_ascii=False, allow_nan=False).encode()  # what could not be sent
        except (ValueError, RecursionError) as error:
            raise BadInput(
                Cause.BAD_SUITE, f"{path}:{line}: this is not JSON that can be used ({error}).", _EXAMPLE
            ) from None
        yield line, value
        position = _next_value(text, end)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            raise ValueError(f"{key} is given twice")
    return dict(pairs)


def _next_value(text: str, position: int) -> int:
    gap = _BETWEEN_CASES.match(text, position)
    return gap.end() if gap else position


def _case(value: Any, where: str) -> WrittenCase:
    try:
        return msgspec.convert(value, WrittenCase)
    except msgspec.ValidationError as error:
        problem, hint = str(error), _EXAMPLE
    if unknown := re.match(r"Object contains unknown field `(.*?)`(?: - at `\$(.*)`)?", problem):
        table = {".expect": Expect, ".expect.tool_call": ExpectedCall}.get(unknown[2], WrittenCase)
        problem, hint = f"unknown key {unknown[1]}", did_you_mean(unknown[1], table.__struct_fields__)
    problem = problem.replace(" - at `$.", ", in ").replace("`", "")
    raise BadInput(Cause.BAD_SUITE, f"{where}: {problem[0].lower()}{problem[1:]}.", hint)
