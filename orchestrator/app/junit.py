"""Gate results as JUnit XML, for CI.

--junit: a report that is never an earlier run's, however this one ends.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from xml.etree import ElementTree

from orchestrator.app.run.record import RunResult
from orchestrator.errors import OrchestratorError
from orchestrator.files import Output, is_sealed, printable, sealed
from orchestrator.measure.gate.result import GateResult


def junit_xml(results: dict[str, GateResult | str]) -> bytes:
    """One suite for each model. A string is the error that kept its gate from running."""
    root = ElementTree.Element("testsuites")
    for name, result in results.items():
        suite = ElementTree.SubElement(root, "testsuite", name=printable(name))
        if isinstance(result, str):
            case = ElementTree.SubElement(suite, "testcase", classname=printable(name), name="serve")
            ElementTree.SubElement(case, "error", message=printable(result))
        else:
            suite.set("time", str(result.wall_s))
            for check in result.checks:
                case = ElementTree.SubElement(suite, "testcase", classname=printable(name), name=check.name)
                if check.blocks or check.status == "skipped":
                    tag = "failure" if check.blocks else "skipped"
                    ElementTree.SubElement(case, tag, message=printable(check.detail)).text = check.fix
                else:
                    ElementTree.SubElement(case, "system-out").text = f"{check.status}: {printable(check.detail)}"
        for total, tag in (("tests", "testcase"), ("failures", "failure"), ("errors", "error"), ("skipped", "skipped")):
            suite.set(total, str(len(suite.findall(f".//{tag}"))))
    ElementTree.indent(root)
    return bytes(ElementTree.tostring(root, encoding="utf-8", xml_declaration=True))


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
