"""The verb `doctor`: look for problems with this machine and the registry."""

from typing import TYPE_CHECKING

from orchestrator.cli.options import CommonOptions
from orchestrator.cli.output import coloured, exit_code_for, print_json, show_table
from orchestrator.cli.views import JsonObject, with_fix

if TYPE_CHECKING:
    from orchestrator.app.doctor import Diagnosis


def doctor(*, common: CommonOptions) -> int:
    """Check this machine, the engines and the ports. Changes nothing."""
    from orchestrator.app.doctor import examine

    checks = examine(common.find_project())
    passed = all(check.status != "fail" for check in checks)
    if common.as_json:
        print_json({"passed": passed, "checks": [_check_json(check) for check in checks]})
    else:
        show_table(None, [(check.name, coloured(check.status), with_fix(check.detail, check.fix)) for check in checks])
    return exit_code_for(passed)


def _check_json(check: "Diagnosis") -> JsonObject:
    return {"name": check.name, "status": check.status, "detail": check.detail, "fix": check.fix}
