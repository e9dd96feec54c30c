"""Sets of questions with known answers, which the gate and `eval` ask. `gate.corpus` chooses one."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from orchestrator.measure.suites.suite import Suite
    from orchestrator.registry.schema import GateSettings

# Each corpus, and the suite that has it. By name, so that `--help` and `list` import none of them.
SUITES = dict.fromkeys(("builtin", "edgar", "imported"), "orchestrator.measure.suites.extraction.suite:Extraction")


def suite_for(settings: "GateSettings") -> "Suite":
    from pkgutil import resolve_name

    suite_type: type[Suite] = resolve_name(SUITES[settings.corpus])
    return suite_type(settings)
