"""The verb `show`: print the command that would launch an entry."""

from orchestrator.cli.options import Assignments, CommonOptions, Name, overrides_from
from orchestrator.cli.output import print_json
from orchestrator.cli.views import command_json, show_command


def show(*, name: Name, assignments: Assignments = None, common: CommonOptions) -> int:
    """Print the exact command line that a model is launched with."""
    from orchestrator.app import overview

    target = common.open_project().target(name, overrides_from(assignments))
    preview = overview.preview(target)
    if common.as_json:
        print_json(command_json(preview))
    else:
        show_command(preview)
    return 0
