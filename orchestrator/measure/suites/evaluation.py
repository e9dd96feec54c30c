"""A whole suite, asked document by document so that each is read once."""

from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import asdict

from orchestrator.causes import Cause
from orchestrator.endpoint.client import Client
from orchestrator.endpoint.facts import read_facts
from orchestrator.endpoint.listing import require_access
from orchestrator.errors import Failure, Refused
from orchestrator.measure.statistics import wilson_interval
from orchestrator.measure.suites.asking import Miss, Row, ask
from orchestrator.measure.suites.reading import show_reading
from orchestrator.measure.suites.speeds import Speeds, speeds
from orchestrator.measure.suites.suite import Case, Suite
from orchestrator.progress import Progress
from orchestrator.runs.records import append_row, read_rows, write_rows


class EvalResult(Speeds, frozen=True, kw_only=True):
    """A whole suite's score. `wall_s` sums the requests, so resuming a run does not change it."""

    suite: str = "extract-full"
    corpus: str
    items: int
    correct: int
    accuracy: float
    interval: tuple[float, float] | None
    full: int
    full_correct: int
    section: int
    section_correct: int
    too_long: list[str]
    truncated: int
    errors: int
    scale_errors: int
    misses: list[str]
    failures: list[Miss] = []  # the misses, in words
    wall_s: float


def run_suite(client: Client, suite: Suite, rows_path: Path, progress: Progress) -> EvalResult:
    """Ask every case. Rows already in `rows_path` are kept, unless they ended in an error."""
    rows = {row.id: row for row in read_rows(rows_path, Row) if not row.reply.error}
    write_rows(rows_path, list(rows.values()))
    facts = read_facts(client)
    documents = suite.documents(client, facts.ctx_per_slot, progress, for_gate=False)
    too_long = [document.name for document in documents if document.mode == "too_long"]
    for name in too_long:
        progress.warn(f"not even the shortest form of {name} fits the context, so it is left out")
    documents = [document for document in documents if document.mode != "too_long"]
    cases = {case.id: case for document in documents for case in document.cases}
    for document in documents:
        unasked = [case for case in document.cases if case.id not in rows]
        for position, case in enumerate(unasked):
            label, on_prefill = f"{client.endpoint.model}: eval, {case.label}", None
            if position == 0 and document.text:
                on_prefill = show_reading(progress, label, facts, None, [])
            else:
                progress.working(label, len(rows), len(cases))
            row = rows[case.id] = ask(client, document, case, suite.settings, warm=position > 0, on_prefill=on_prefill)
            require_access(client.endpoint, row.reply.http_status)
            append_row(rows_path, row)
            if row.reply.server_is_gone:
                message = f"The server stopped answering at {row.id}."
                hint = "Run the same command with --resume; the answers so far are kept."
                raise Failure(Cause.REQUEST_FAILED, message, hint, said=row.reply.error)
    if not rows:
        raise Refused(Cause.CONTEXT_TOO_SMALL, "No document fits this server's context.", "Raise ctx_size.")
    return summarise(suite, cases, list(rows.values()), too_long)


def summarise(suite: Suite, cases: dict[str, Case], rows: Sequence[Row], too_long: list[str]) -> EvalResult:
    right = [row for row in rows if row.score == "correct"]
    return EvalResult(
        **asdict(speeds(rows)),
        suite=suite.name,
        corpus=suite.corpus,
        items=len(rows),
        correct=len(right),
        accuracy=round(len(right) / len(rows), 4),
        interval=wilson_interval(len(right), len(rows)),
        full=sum(row.mode == "full" for row in rows),
        full_correct=sum(row.mode == "full" for row in right),
        section=sum(row.mode == "section" for row in rows),
        section_correct=sum(row.mode == "section" for row in right),
        too_long=too_long,
        truncated=sum(row.truncated for row in rows),
        errors=sum(row.reply.error is not None for row in rows),
        scale_errors=sum(row.score == "scale_error" for row in rows),
        misses=[row.id for row in rows if row.score != "correct"],
        failures=[Miss.of(cases[row.id], row) for row in rows if row.score != "correct" and row.id in cases],
        wall_s=round(sum(row.reply.e2e_ms or 0 for row in rows) / 1000, 1),
    )
