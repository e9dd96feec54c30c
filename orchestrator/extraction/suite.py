"""extract-full: every figure of every filing, grouped by filing so that each is read once."""

from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import asdict

from orchestrator.endpoint.client import Client
from orchestrator.endpoint.facts import read_facts
from orchestrator.errors import Failure, Refused
from orchestrator.extraction.asking import Row, ask, documents
from orchestrator.extraction.statistics import Speeds, speeds, wilson_interval
from orchestrator.progress import Progress
from orchestrator.registry.values import GateSettings
from orchestrator.runs.records import append_row, read_rows, write_rows

_SERVER_IS_GONE = ("connection", "timeout")


class EvalResult(Speeds, frozen=True, kw_only=True):
    """`wall_s` sums the requests, so it is the same whether or not the run was resumed."""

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
    wall_s: float


def run_suite(client: Client, settings: GateSettings, rows_path: Path, progress: Progress) -> EvalResult:
    """Rows already in `rows_path` are kept, except those that ended in an error."""
    rows = {row.id: row for row in read_rows(rows_path, Row) if not row.reply.error and row.corpus == settings.corpus}
    write_rows(rows_path, list(rows.values()))
    too_long = []
    prepared = list(documents(client, settings, read_facts(client).ctx_per_slot, progress, for_gate=False))
    total = sum(len(document.filing.suite_items) for document in prepared if document.mode != "too_long")
    for document in prepared:
        filing = document.filing
        if document.mode == "too_long":
            progress.warn(f"not even the statements of {filing.ticker} fit the context, so it is left out")
            too_long.append(filing.ticker)
            continue
        for position, item in enumerate([item for item in filing.suite_items if filing.id_of(item) not in rows]):
            progress.working(f"{client.endpoint.model}: eval, {filing.ticker} {item.figure}", len(rows), total)
            row = rows[filing.id_of(item)] = ask(client, document, item, settings, warm=position > 0)
            append_row(rows_path, row)
            if row.reply.error_kind in _SERVER_IS_GONE:
                hint = "Run the same command with --resume; the answers so far are kept."
                raise Failure(
                    "request_failed", f"The server stopped answering at {row.id}.", hint, said=row.reply.error
                )
    if not rows:
        raise Refused("context_too_small", "No filing fits this server's context.", "Raise ctx_size.")
    return summarise(list(rows.values()), too_long)


def summarise(rows: Sequence[Row], too_long: list[str]) -> EvalResult:
    right = [row for row in rows if row.score == "correct"]
    return EvalResult(
        **asdict(speeds(rows)),
        corpus=rows[0].corpus,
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
        wall_s=round(sum(row.reply.e2e_ms or 0 for row in rows) / 1000, 1),
    )
