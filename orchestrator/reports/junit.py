"""Gate results as JUnit XML, for CI."""

from xml.etree import ElementTree

from orchestrator.measure.gate.result import GateResult
from orchestrator.textfile import printable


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
