"""What a case expects of its reply.

A suite file: JSON Lines, or one JSON array.

The user's files as a suite. Its cases share no document, so each is one of its own.
"""

import json
import math
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import UNSET, Meta, Struct, UnsetType

from orchestrator.causes import Cause
from orchestrator.endpoint.client import Client
from orchestrator.endpoint.reply import Endpoint, Reply, ToolCall
from orchestrator.errors import BadInput, did_you_mean
from orchestrator.files import read_text_file
from orchestrator.measure.schemas import is_valid, schema_problem
from orchestrator.measure.suites.numbers import read_number
from orchestrator.measure.suites.suite import Case, Document, Score, Suite, short_reply_tokens
from orchestrator.progress import Progress
from orchestrator.units import MIB

_Text = Annotated[str, Meta(min_length=1)]
_Texts = _Text | Annotated[list[_Text], Meta(min_length=1)]


class ExpectedCall(Struct, frozen=True, forbid_unknown_fields=True):
    name: _Text
    arguments: dict[str, Any] = {}  # the call may have others too

    def is_met_by(self, call: ToolCall) -> bool:
        given = _json_in(call.arguments or "{}")
        if call.name != self.name or not call.arguments_were_text or not isinstance(given, dict):
            return False
        return all(key in given and _is_equal(given[key], value) for key, value in self.arguments.items())


class Expect(Struct, frozen=True, forbid_unknown_fields=True):
    """A case's `expect`, and its scorer. Every key that is given must hold."""

    contains: _Texts | UnsetType = UNSET
    not_contains: _Texts | UnsetType = UNSET
    equals: Any = UNSET
    regex: _Text | UnsetType = UNSET
    number: float | UnsetType = UNSET
    tolerance: Annotated[float, Meta(ge=0)] | Annotated[str, Meta(pattern=r"^\d+(\.\d+)? ?%$")] | UnsetType = UNSET
    json_schema: dict[str, Any] | UnsetType = UNSET
    tool_call: ExpectedCall | _Text | UnsetType = UNSET

    def __post_init__(self) -> None:
        if self.tolerance is not UNSET and self.number is UNSET:
            raise ValueError("tolerance needs a number")
        if all(getattr(self, key) is UNSET for key in self.__struct_fields__):
            raise ValueError("it expects nothing, and so could not fail")
        if self.json_schema is not UNSET and (problem := schema_problem(self.json_schema)):
            raise ValueError(f"json_schema is not a usable schema: {problem}")
        if self.regex is not UNSET:
            if "\b" in self.regex:
                raise ValueError(r"regex holds a backspace: in JSON a word's edge is written \\b")
            try:
                re.compile(self.regex)
            except (re.error, OverflowError) as error:
                raise ValueError(f"regex is not valid: {error}") from None

    @property
    def schema(self) -> None:
        """`gate.json_schema` leaves these cases alone."""

    def read(self, reply: Reply) -> str | None:
        calls = [f"{call.name}({call.arguments})" for call in reply.tool_calls]
        came = " ".join([reply.content.strip(), *calls]).strip()
        if came and self.number is not UNSET:
            return f"[read as {_number_in(reply.content)}] {came}"
        return came or None

    def score(self, reply: Reply, expected: object) -> Score:
        return "correct" if all(self._tests(reply)) else "wrong"

    def _tests(self, reply: Reply) -> Iterator[bool]:
        text = reply.content.strip()
        yield all(part in text for part in _as_list(self.contains))
        yield not any(part in text for part in _as_list(self.not_contains))
        if any(whole is not UNSET for whole in (self.not_contains, self.equals, self.number)):
            yield not reply.is_cut_off  # the rest of the reply could have changed these
        if isinstance(self.equals, str):
            yield text == self.equals.strip()
        elif self.equals is not UNSET:
            yield _is_equal(_json_in(text), self.equals)
        if self.regex is not UNSET:
            yield re.search(self.regex, text) is not None
        if self.number is not UNSET:
            yield self._is_near(_number_in(text), self.number)
        if self.json_schema is not UNSET:
            yield is_valid(text, self.json_schema)
        if self.tool_call is not UNSET:
            wanted = ExpectedCall(self.tool_call) if isinstance(self.tool_call, str) else self.tool_call
            yield any(map(wanted.is_met_by, reply.tool_calls))

    def _is_near(self, answer: float | None, number: float) -> bool:
        if answer is None:
            return False
        tolerance = self.tolerance or 0
        if isinstance(tolerance, str):
            tolerance = abs(number) * float(tolerance.removesuffix("%")) / 100
        return abs(answer - number) <= tolerance or math.isclose(abs(answer - number), tolerance, abs_tol=1e-12)


def _as_list(texts: str | list[str] | UnsetType) -> list[str]:
    if texts is UNSET:
        return []
    return [texts] if isinstance(texts, str) else texts


def _number_in(text: str) -> float | None:
    """Unlike in a report, a percentage is a figure here, and the m of "5 m" is no million."""
    text = re.sub(r"%|(?<=\d) [kmbt]\b", " ", text)
    return read_number(re.sub(r"(?<![\w.])\.(?=\d)", "0.", text), last=True)


def _json_in(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return UNSET


def _is_equal(given: Any, expected: Any) -> bool:
    """As JSON values, among which true is not 1."""
    return given is not UNSET and is_valid(json.dumps(given), {"const": expected})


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
            case = _file_case(value, f"{path}:{line}")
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


def _file_case(value: Any, where: str) -> WrittenCase:
    try:
        return msgspec.convert(value, WrittenCase)
    except msgspec.ValidationError as error:
        problem, hint = str(error), _EXAMPLE
    if unknown := re.match(r"Object contains unknown field `(.*?)`(?: - at `\$(.*)`)?", problem):
        table = {".expect": Expect, ".expect.tool_call": ExpectedCall}.get(unknown[2], WrittenCase)
        problem, hint = f"unknown key {unknown[1]}", did_you_mean(unknown[1], table.__struct_fields__)
    problem = problem.replace(" - at `$.", ", in ").replace("`", "")
    raise BadInput(Cause.BAD_SUITE, f"{where}: {problem[0].lower()}{problem[1:]}.", hint)


class OwnCases(Suite):
    name = "own cases"

    @property
    def corpus(self) -> str:
        return ", ".join(path.name for path in self.settings.suites)

    def documents(self, client: Client, context: int | None, progress: Progress, *, for_gate: bool) -> list[Document]:
        max_tokens = short_reply_tokens(self.settings, context)
        return [
            Document(name=case_id, text="", cases=[_case(case_id, written, client.endpoint)], max_tokens=max_tokens)
            for case_id, written in read_cases(self.settings.suites).items()
        ]


def _case(case_id: str, written: WrittenCase, endpoint: Endpoint) -> Case:
    messages = written.messages or [{"role": "user", "content": written.prompt}]
    request = {"messages": endpoint.with_system_prompt(messages)}
    if written.tools:
        request["tools"] = written.tools
    return Case(
        id=case_id,
        label=case_id,
        question=str(messages[-1].get("content") or ""),
        expected=msgspec.json.format(msgspec.json.encode(written.expect).decode(), indent=0),
        scorer=written.expect,
        request=request | written.request,
    )
