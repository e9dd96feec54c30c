"""The report that --junit writes for CI. It is never an earlier run's, however this run ends."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from xml.etree import ElementTree

from orchestrator.app.run.record import RunResult
from orchestrator.errors import OrchestratorError
from orchestrator.files import Output, is_sealed, printable, with_seal
from orchestrator.measure.gate.result import Check, GateResult

_KIND = "JUnit report"
# Some stored reports have no seal, and are known as ours by their shape.
_UNSEALED = re.compile(
    rb"<\?xml version='1.0' encoding='utf-8'\?>\n<testsuites>\n  <testsuite name=.*"
    rb' name="(?:serve|model_identity)".*</testsuites>',
    re.DOTALL,
)
_TOTALS = {"tests": "testcase", "failures": "failure", "errors": "error", "skipped": "skipped"}


@contextmanager
def junit_report(path: Path | None, name: str) -> Iterator[Callable[[RunResult | None, dict[str, str]], None]]:
    """Yield a function that reports a run's gates, and the earlier failures of entries that were not gated again.

    Until it is called, the file reports an error under `name`.
    """
    if path is None:
        yield lambda *_: None
        return
    output = Output(path, _KIND, lambda data: is_sealed(data, _KIND) or bool(_UNSEALED.fullmatch(data)))

    def write(gates: dict[str, GateResult | str]) -> None:
        output.write(with_seal(f"{junit_xml(gates).decode()}\n", _KIND, "<!-- {} -->").encode())

    def report(run: RunResult | None, still_failing: dict[str, str]) -> None:
        gates: dict[str, GateResult | str] = dict(still_failing)
        for entry in run.entries if run else []:
            gates[entry.name] = entry.gate or str(entry.outcome.exception)
        write(gates)

    write({name: "The run has not ended: it is still going, or it was cut off."})
    try:
        yield report
    except OrchestratorError as error:
        write({name: str(error)})
        raise


def junit_xml(gates: dict[str, GateResult | str]) -> bytes:
    """Return a test suite for each entry. In place of a gate, an entry may have the error that kept it from running."""
    root = ElementTree.Element("testsuites")
    for name, gate in gates.items():
        suite = ElementTree.SubElement(root, "testsuite", name=printable(name))
        if isinstance(gate, str):
            case = ElementTree.SubElement(suite, "testcase", classname=printable(name), name="serve")
            ElementTree.SubElement(case, "error", message=printable(gate))
        else:
            suite.set("time", str(gate.wall_s))
            for check in gate.checks:
                case = ElementTree.SubElement(suite, "testcase", classname=printable(name), name=check.name)
                _add_finding(case, check)
        for total, tag in _TOTALS.items():
            suite.set(total, str(len(suite.findall(f".//{tag}"))))
    ElementTree.indent(root)
    return bytes(ElementTree.tostring(root, encoding="utf-8", xml_declaration=True))


def _add_finding(case: ElementTree.Element, check: Check) -> None:
    detail = printable(check.detail)
    if check.blocks:
        ElementTree.SubElement(case, "failure", message=detail).text = check.fix
    elif check.status == "skipped":
        ElementTree.SubElement(case, "skipped", message=detail).text = check.fix
    else:
        ElementTree.SubElement(case, "system-out").text = f"{check.status}: {detail}"
