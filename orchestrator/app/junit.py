"""--junit: a report that is never an earlier run's, however this one ends."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from orchestrator.app.results import RunResult
from orchestrator.errors import OrchestratorError
from orchestrator.measure.gate.result import GateResult
from orchestrator.outputs import Output, is_sealed, sealed
from orchestrator.reports.junit import junit_xml

_KIND = "JUnit report"
# Reports that were stored before they had a seal.
_UNSEALED = re.compile(
    rb"<\?xml version='1.0' encoding='utf-8'\?>\n<testsuites>\n  <testsuite name=.*"
    rb' name="(?:serve|model_identity)".*</testsuites>',
    re.DOTALL,
)


@contextmanager
def junit_report(path: Path | None, name: str) -> Iterator[Callable[[RunResult], None]]:
    """Yield a function that reports a run's gates. Until it is called, the file reports an error under `name`."""
    if path is None:
        yield lambda _: None
        return
    output = Output(path, _KIND, lambda data: is_sealed(data, _KIND) or bool(_UNSEALED.fullmatch(data)))

    def write(gates: dict[str, GateResult | str]) -> None:
        output.write(sealed(f"{junit_xml(gates).decode()}\n", _KIND, "<!-- {} -->").encode())

    def report(run: RunResult) -> None:
        write({entry.name: entry.gate or str(entry.outcome.exception) for entry in run.entries})

    write({name: "The run has not ended: it is still going, or it was cut off."})
    try:
        yield report
    except OrchestratorError as error:
        write({name: str(error)})
        raise
