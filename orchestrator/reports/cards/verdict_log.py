"""The typed verdict on an entry, and the log of verdicts that lies beside each card.

The log has one record on each line, and is only ever added to. So git can merge the logs of two boxes. Beside the
verdicts it holds all else that a card is drawn from, and that its reader need not see.
"""

import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import TypeVar

from msgspec import Struct
from msgspec.structs import replace

from orchestrator.causes import Cause
from orchestrator.errors import BadInput
from orchestrator.files import TextFile, read_text_file
from orchestrator.runs.records import decode, encode
from orchestrator.units import MIB, format_list

_SUFFIX = ".verdicts.jsonl"
_MAX_LOG_BYTES = 64 * MIB
_MERGE_RULE = f"# Git keeps both sides' lines when it merges these logs.\n*{_SUFFIX} merge=union\n"
# Keeping both sides is the right way to merge two logs, so the marks of a conflict can be passed over.
_CONFLICT_MARK = re.compile(r"[<=>|]{7}")
_TAG = re.compile(r'"record": ?"(\w+)"')


class Record(Struct, frozen=True, omit_defaults=True, tag_field="record"):
    """A Record is a line of the log that is no verdict. Each kind has a tag, and a verdict has none."""


class WrittenLines(Record, frozen=True, tag="written"):
    """This holds the hashes of lines that we wrote in a card's regions. Any other line there is a person's."""

    hashes: list[str]


Kind = TypeVar("Kind", bound=Struct)


class GateVerdict(Struct, frozen=True):
    """A GateVerdict is what one whole gate concluded."""

    passed: bool
    blockers: list[str] = []
    waived: list[str] = []

    @property
    def in_words(self) -> str:
        if not self.passed:
            return f"FAILED ({', '.join(self.blockers)})"
        if self.waived:
            return f"passed with {format_list(self.waived)} waived"
        return "passed"


class Verdict(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A Verdict says whether one load of an entry, with the entry's own settings, was sound.

    With neither a gate nor a failure it is unknown: there was a run, and its records cannot be read.
    """

    entry: str
    sequence: int = 0  # see `placed_after`
    run: str  # the run's id, with a suffix if the run was resumed after it had ended
    time: str  # as ISO 8601, in UTC
    configuration: str | None = None  # REGISTRY:ENTRY, from the registry's name and the entry's portable fingerprint
    gate: GateVerdict | None = None
    failure: Cause | None = None  # why the server did not load, or died
    findings: dict[str, str] = {}  # what the verdict rests on, by label

    @property
    def passed(self) -> bool:
        return self.gate is not None and self.gate.passed and self.failure is None

    @property
    def waived(self) -> list[str]:
        if self.gate and self.gate.passed:
            return self.gate.waived
        return []

    @property
    def run_id(self) -> str:
        return self.run.partition("+")[0]

    @property
    def date(self) -> str:
        return self.time[:10]

    def placed_after(self, earlier: list["Verdict"]) -> "Verdict":
        """Return this verdict with its sequence, which is the number that verdicts are ordered by.

        It is above that of every earlier verdict, so a wrong clock cannot reorder them. Otherwise it is the time in
        milliseconds, which orders the verdicts of two boxes that did not know of each other's.
        """
        time_ms = 1
        with suppress(ValueError):  # a person may have edited the card that it was read from
            time_ms = round(datetime.fromisoformat(self.time).replace(tzinfo=UTC).timestamp() * 1000)
        return replace(self, sequence=max([time_ms, *(verdict.sequence + 1 for verdict in earlier)]))

    @property
    def identity(self) -> tuple[int, str, str]:
        """Return what the copies of one verdict have in common. Sorted by it, the newest verdict comes last."""
        return self.sequence, self.entry, self.run

    @property
    def in_words(self) -> str:
        return verdict_in_words(self.gate, self.failure) or "unknown, since its records are damaged"


class Standing(Struct, frozen=True):
    """A Standing is an entry's newest verdict, and whether that verdict is about the entry as it is now.

    With neither flag set, it is not known what was gated.
    """

    verdict: Verdict
    is_outdated: bool = False
    is_current: bool = False


def verdict_in_words(gate: GateVerdict | None, failure: Cause | None) -> str:
    """Return a text such as "gate passed, then FAILED (engine_died)". It is empty if there is nothing to say."""
    clauses = []
    if gate:
        clauses.append(f"gate {gate.in_words}")
    if failure:
        clauses.append(f"FAILED ({failure})")
    return ", then ".join(clauses)


def log_beside(card: Path) -> Path:
    return card.with_suffix(_SUFFIX)


def read_log(card: Path) -> list[Verdict]:
    """Return the verdicts that are logged beside a card. A damaged line raises, since it may have been a failure."""
    return read_records(card, Verdict)


def read_records(card: Path, kind: type[Kind]) -> list[Kind]:
    """Return the records of one kind that are logged beside a card, in the order of their lines."""
    log = _open_log(card)
    records = []
    for number, line in enumerate(log.unix_text.split("\n"), 1):
        tagged = _TAG.search(line)
        tag = tagged[1] if tagged else None
        if tag != kind.__struct_config__.tag or not line.strip() or _CONFLICT_MARK.match(line):
            continue
        try:
            records.append(decode(line, kind, f"{log.path}:{number}"))
        except BadInput as error:
            if error.cause is Cause.BAD_RECORD:
                error.hint = "Restore that line from git, or delete it and gate the entry again."
            raise
    return records


def written_lines(card: Path) -> set[str]:
    """Return the hash of every line that we have written in a card's regions, on any box."""
    hashes = set()
    for record in read_records(card, WrittenLines):
        hashes.update(record.hashes)
    return hashes


def extend_log(card: Path, verdicts: list[Verdict]) -> None:
    """Add those of the verdicts that the log beside a card lacks."""
    logged = {verdict.identity for verdict in read_log(card)}
    append_records(card, [verdict for verdict in verdicts if verdict.identity not in logged])


def append_records(card: Path, records: Sequence[Struct]) -> None:
    """Add records to the log beside a card."""
    if not records:
        return
    log = _open_log(card)
    lines = log.unix_text.rstrip("\n").split("\n") if log.text.strip() else []
    lines += [encode(record).decode() for record in records]
    log.save(log.newline.join([*lines, ""]))

    attributes = card.with_name(".gitattributes")
    if not attributes.exists():
        TextFile(attributes, "").save(_MERGE_RULE)


def _open_log(card: Path) -> TextFile:
    path = log_beside(card)
    if path.exists():
        return read_text_file(path, "log of verdicts", _MAX_LOG_BYTES)
    return TextFile(path, "")
