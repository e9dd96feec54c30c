"""Suites are sets of questions with known answers, which the gate and `eval` ask. `gate.corpus` chooses one."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from orchestrator.measure.suites.suite import Suite
    from orchestrator.registry.schema import GateSettings

_EXTRACTION = "orchestrator.measure.suites.filings:Extraction"

# The suite of each corpus. Suites are given by name, so that `--help` and `list` import none of them.
SUITES = {"builtin": _EXTRACTION, "edgar": _EXTRACTION, "imported": _EXTRACTION}


def suite_for(settings: "GateSettings") -> "Suite":
    """Return the suite that has the corpus which these settings name."""
    from pkgutil import resolve_name

    suite_type: type[Suite] = resolve_name(SUITES[settings.corpus])
    return suite_type(settings)
