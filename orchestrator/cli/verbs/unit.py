"""The verb `unit`: print a systemd unit for an entry."""

import typer

from orchestrator.cli.options import Assignments, CommonOptions, Name
from orchestrator.cli.output import print_json, show_warning


def unit(*, name: Name, assignments: Assignments = None, common: CommonOptions) -> int:
    """Print a systemd unit that serves a model from boot.

    Its first line gives the file's name.

    \b
      orchestrator unit qwen3-8b | sudo tee /etc/systemd/system/qwen3-8b.service
    """
    from orchestrator.app.unit import unit_for
    from orchestrator.app.variables import left_behind_warnings

    made = unit_for(common.open_project(), name, assignments or [])
    for warning in left_behind_warnings():
        show_warning(warning, stderr=True)
    if common.as_json:
        print_json({"name": made.name, "unit": made.text})
    else:
        typer.echo(made.text, nl=False)
    return 0
