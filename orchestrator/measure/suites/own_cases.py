"""A suite of the user's own cases: how its files are read, and how each case's `expect` judges a reply.

A suite file is JSON Lines, or one JSON array. Its cases share no text, so each is a document of its own.
"""

import json
import math
import re
import stat
from collections import Counter
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import UNSET, Meta, Struct, UnsetType

from orchestrator.causes import Cause
from orchestrator.endpoint.client import Client
from orchestrator.endpoint.facts import template_shows_tools
from orchestrator.endpoint.reply import Endpoint, Reply, ToolCall
from orchestrator.errors import BadInput, Refused, did_you_mean
from orchestrator.files import read_text_file, unreadable
from orchestrator.measure.matching import Outcome, match
from orchestrator.measure.schemas import is_valid, schema_problem
from orchestrator.measure.suites.plain_numbers import read_answer
from orchestrator.measure.suites.suite import Case, Document, Score, Suite, short_reply_tokens
from orchestrator.progress import Progress
from orchestrator.units import MIB

_MAX_FILE_BYTES = 64 * MIB
_BETWEEN_CASES = re.compile(r"[\s,\ufeff]*")  # files that were joined keep a byte-order mark each
_EXAMPLE = 'A case looks like {"prompt": "What is the capital of France?", "expect": {"contains": "Paris"}}'
_RESERVED_REQUEST_KEYS = ("model", "messages", "n")

_Text = Annotated[str, Meta(min_length=1)]
_Texts = _Text | Annotated[list[_Text], Meta(min_length=1)]
_Percentage = Annotated[str, Meta(pattern=r"^\d+(\.\d+)? ?%$")]


class ExpectedCall(Struct, frozen=True, forbid_unknown_fields=True):
    """An ExpectedCall is a tool call that a reply must make."""

    name: _Text
    arguments: dict[str, Any] = {}  # the call may have others too

    def is_met_by(self, call: ToolCall) -> bool:
        if call.name != self.name or not call.arguments_were_text:
            return False
        values = {key: {"const": expected} for key, expected in self.arguments.items()}
        return is_valid(call.arguments or "{}", {"type": "object", "required": list(values), "properties": values})


class Expect(Struct, frozen=True, forbid_unknown_fields=True):
    """This holds a case's `expect` table, and is the case's scorer. Every key that is given must hold."""

    contains: _Texts | UnsetType = UNSET
    not_contains: _Texts | UnsetType = UNSET
    equals: Any = UNSET
    regex: _Text | UnsetType = UNSET
    number: float | UnsetType = UNSET
    tolerance: Annotated[float, Meta(ge=0)] | _Percentage | UnsetType = UNSET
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
            _require_valid_regex(self.regex)

    @property
    def schema(self) -> None:
        """Return None, since `gate.json_schema` does not apply to the user's own cases."""

    def read(self, reply: Reply) -> str | None:
        """Return the reply's text and tool calls, as a miss would show them, after any notes on how it was judged."""
        calls = [f"{call.name}({call.arguments})" for call in reply.tool_calls]
        answer = " ".join([reply.content.strip(), *calls]).strip()
        if not answer:
            return None
        notes = []
        for key, outcome in self._outcomes(reply):
            if outcome.problem:
                notes.append(f"[not judged: the {key} {outcome.problem}]")
        if self.number is not UNSET:
            notes.append(f"[read as {read_answer(reply.content)}]")
        return " ".join([*notes, answer])

    def score(self, reply: Reply, expected: object) -> Score:
        return "correct" if all(self._conditions(reply)) else "wrong"

    def _conditions(self, reply: Reply) -> Iterator[bool]:
        """Yield whether the reply meets each condition in turn."""
        text = reply.content.strip()
        for part in _as_list(self.contains):
            yield part in text
        for part in _as_list(self.not_contains):
            yield part not in text
        if self.not_contains is not UNSET or self.equals is not UNSET or self.number is not UNSET:
            yield not reply.is_cut_off  # the rest of the reply could have changed these
        if isinstance(self.equals, str):
            yield text == self.equals.strip()
        elif self.equals is not UNSET:
            yield is_valid(text, {"const": self.equals})  # unlike in Python, true is not equal to 1
        if self.number is not UNSET:
            yield self._is_near(read_answer(text), self.number)
        for _, outcome in self._outcomes(reply):
            yield outcome.matches
        if isinstance(self.tool_call, str):
            yield any(map(ExpectedCall(self.tool_call).is_met_by, reply.tool_calls))
        elif self.tool_call is not UNSET:
            yield any(map(self.tool_call.is_met_by, reply.tool_calls))

    def _outcomes(self, reply: Reply) -> Iterator[tuple[str, Outcome]]:
        """Yield the outcome of the regex and of the schema, each with its key."""
        for key, wanted in (("regex", self.regex), ("json_schema", self.json_schema)):
            if wanted is not UNSET:
                yield key, _match_once(reply.content.strip(), json.dumps(wanted))

    def _is_near(self, answer: float | None, number: float) -> bool:
        if answer is None:
            return False
        tolerance = self.tolerance or 0
        if isinstance(tolerance, str):
            tolerance = abs(number) * float(tolerance.removesuffix("%")) / 100
        distance = abs(answer - number)
        # Rounding must not fail an answer that lies exactly at the tolerance, such as 3.15 for 3.14 ± 0.01.
        return distance <= tolerance or math.isclose(distance, tolerance, abs_tol=abs(number) * 1e-15)


class WrittenCase(Struct, frozen=True, forbid_unknown_fields=True):
    """A WrittenCase is a case as the user wrote it in a suite file."""

    expect: Expect
    id: str | int | None = None
    prompt: _Text | None = None
    messages: Annotated[list[dict[str, Any]], Meta(min_length=1)] | None = None
    tools: list[dict[str, Any]] = []
    request: dict[str, Any] = {}

    def __post_init__(self) -> None:
        if (self.prompt is None) == (self.messages is None):
            raise ValueError("a case needs either prompt or messages")
        for message in self.messages or []:
            if not isinstance(message.get("role"), str):
                raise ValueError("each message needs a role")
        if self.expect.tool_call and not self.offers_tools:
            raise ValueError("it expects a tool_call, and offers no tools")
        for key in _RESERVED_REQUEST_KEYS:
            if key in self.request:
                raise ValueError(f"request cannot set {key}")
        if not isinstance(self.request.get("max_tokens", 1), int):
            raise ValueError("max_tokens must be a whole number")

    @property
    def offers_tools(self) -> bool:
        return bool(self.tools or self.request.get("tools"))


class OwnCases(Suite):
    """This is the suite of the files that `--suite` or `gate.suites` names."""

    name = "own cases"

    @property
    def corpus(self) -> str:
        return ", ".join(path.name for path in self.settings.suites)

    def documents(self, client: Client, context: int | None, progress: Progress, *, for_gate: bool) -> list[Document]:
        """Return a document for each case. Raise if a case has tools that the model would never be told of."""
        cases = read_cases(self.settings.suites)
        with_tools = [case_id for case_id, written in cases.items() if written.offers_tools]
        if with_tools and template_shows_tools(client) is False:
            message = (
                "The template does not show tools to the model, so no case was asked. "
                f"Cases with tools: {len(with_tools)} of {len(cases)}; the first is {with_tools[0]}."
            )
            hint = "Set chat_template_file to a template that has this model's tool format, or leave those cases out."
            raise Refused(Cause.BAD_TEMPLATE, message, hint)

        max_tokens = short_reply_tokens(self.settings, context)
        documents = []
        for case_id, written in cases.items():
            case = _case_to_ask(case_id, written, client.endpoint)
            documents.append(Document(name=case_id, text="", cases=[case], max_tokens=max_tokens))
        return documents


def read_cases(paths: tuple[Path, ...]) -> dict[str, WrittenCase]:
    """Return every case in these files by its id. A case that gives no id is known by its file and line."""
    paths = tuple(dict.fromkeys(paths))
    names_are_distinct = len({path.name for path in paths}) == len(paths)
    cases: dict[str, WrittenCase] = {}
    for path in paths:
        _require_regular_file(path)
        file_label = path.name if names_are_distinct else path
        count_before = len(cases)
        for line, value in _json_values(path):
            case = _written_case(value, f"{path}:{line}")
            case_id = str(case.id)
            if case.id in (None, ""):
                case_id = f"{file_label}:{line}"
            if case_id in cases:
                raise BadInput(Cause.BAD_SUITE, f"{path}:{line}: the id {case_id} is taken.", "Give each case its own.")
            cases[case_id] = case
        if len(cases) == count_before:
            raise BadInput(Cause.BAD_SUITE, f"{path} holds no cases.", _EXAMPLE)
    return cases


def _require_regular_file(path: Path) -> None:
    """Raise if the path is a folder, a pipe or a device. The path is not opened, since opening a pipe can block."""
    try:
        mode = path.stat().st_mode
    except OSError as error:
        raise unreadable(f"the suite {path}", error) from None
    if stat.S_ISDIR(mode):
        raise BadInput(Cause.UNREADABLE_FILE, f"The suite {path} is a folder.", "Name each file of cases in it.")
    if not stat.S_ISREG(mode):
        message = (
            f"The suite {path} is a pipe or a device, not a regular file. "
            "A suite is read several times, and again on --resume."
        )
        raise BadInput(Cause.BAD_SUITE, message, "Save the cases to a file, and name that file.")


def _json_values(path: Path) -> Iterator[tuple[int, Any]]:
    """Yield each JSON value in the file, with the line on which it starts. One outer array is looked through."""
    text = read_text_file(path, "suite", _MAX_FILE_BYTES).unix_text.rstrip()
    start = _skip_separators(text, 0)
    if text.startswith("[", start) and text.endswith("]"):
        text = text[:-1]
        start = _skip_separators(text, start + 1)

    decoder = json.JSONDecoder(object_pairs_hook=_object_without_repeats)
    line = 1
    previous_start = 0
    while start < len(text):
        line += text.count("\n", previous_start, start)
        try:
            value, end = decoder.raw_decode(text, start)
            json.dumps(value, ensure_ascii=False, allow_nan=False).encode()  # raises for what could not be sent
        except (ValueError, RecursionError) as error:
            message = f"{path}:{line}: this is not JSON that can be used ({error})."
            raise BadInput(Cause.BAD_SUITE, message, _EXAMPLE) from None
        yield line, value
        previous_start = start
        start = _skip_separators(text, end)


def _skip_separators(text: str, position: int) -> int:
    """Return the position at which the next value starts."""
    separators = _BETWEEN_CASES.match(text, position)
    return separators.end() if separators else position


def _object_without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Return a JSON object's pairs as a dict. Raise if a key comes twice, since one of its values would be lost."""
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            raise ValueError(f"{key} is given twice")
    return dict(pairs)


def _written_case(value: Any, place: str) -> WrittenCase:
    try:
        return msgspec.convert(value, WrittenCase)
    except msgspec.ValidationError as error:
        raise _bad_case(str(error), place) from None


def _bad_case(problem: str, place: str) -> BadInput:
    """Return msgspec's complaint about a case as an error in the user's terms."""
    hint = _EXAMPLE
    if unknown := re.match(r"Object contains unknown field `(?P<key>.*?)`(?: - at `\$(?P<table>.*)`)?", problem):
        inner_tables = {".expect": Expect, ".expect.tool_call": ExpectedCall}
        table = inner_tables.get(unknown["table"], WrittenCase)
        problem = f"unknown key {unknown['key']}"
        hint = did_you_mean(unknown["key"], table.__struct_fields__)
    problem = problem.replace(" - at `$.", ", in ").replace("`", "")
    return BadInput(Cause.BAD_SUITE, f"{place}: {problem[0].lower()}{problem[1:]}.", hint)


def _case_to_ask(case_id: str, written: WrittenCase, endpoint: Endpoint) -> Case:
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


def _require_valid_regex(regex: str) -> None:
    if "\b" in regex:
        raise ValueError(r"regex holds a backspace: in JSON a word's edge is written \\b")
    try:
        re.compile(regex)
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(f"regex is not valid: {error}") from None


def _as_list(texts: str | list[str] | UnsetType) -> list[str]:
    if texts is UNSET:
        return []
    if isinstance(texts, str):
        return [texts]
    return texts


@lru_cache(maxsize=2)
def _match_once(text: str, wanted_json: str) -> Outcome:
    """Match a reply against a regex or a schema, given as JSON. `read` and `score` must see the same outcome."""
    return match(text, json.loads(wanted_json))
