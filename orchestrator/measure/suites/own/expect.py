"""What a case expects of its reply."""

import json
import math
import re
from collections.abc import Iterator
from typing import Annotated, Any

from msgspec import UNSET, Meta, Struct, UnsetType

from orchestrator.endpoint.reply import Reply, ToolCall
from orchestrator.measure.schemas import is_valid, schema_problem
from orchestrator.measure.suites.numbers import read_number
from orchestrator.measure.suites.suite import Score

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
