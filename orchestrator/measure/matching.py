"""Match a reply against a user's regex or schema, in a process of its own.

Either can take hours on some replies, and Python cannot interrupt a regex in any thread but the main one, or by a
timer on Windows. A process can be ended anywhere, and its memory goes with it. This module is also that process's
program, so it imports little.
"""

import faulthandler
import json
import re
import sys
from typing import Any, NamedTuple

from orchestrator.measure.schemas import meets

_LIMIT_S = 5.0
_START_LIMIT_S = 60  # a busy box may be slow to start Python, which is not the case's fault
_OUT_OF_TIME = "Timeout ("  # how faulthandler's report starts


class Outcome(NamedTuple):
    """An Outcome says whether a text matches. If that could not be decided it does not, and `problem` says why."""

    matches: bool
    problem: str | None = None


def match(text: str, regex_or_schema: str | dict[str, Any]) -> Outcome:
    """Find out whether the text has a match for a regex, or is JSON that meets a schema."""
    import subprocess

    from orchestrator.host.processes import python_module

    question = json.dumps([text, regex_or_schema, _LIMIT_S])
    out_of_time = Outcome(False, f"took over {_LIMIT_S:g} s on this reply")
    try:
        finished = subprocess.run(
            python_module(__name__),
            input=question.encode(),
            capture_output=True,
            timeout=_START_LIMIT_S + _LIMIT_S,
            check=False,
        )
    except subprocess.TimeoutExpired:
        return out_of_time
    if finished.returncode == 0:
        return Outcome(finished.stdout == b"yes")
    said = finished.stderr.decode(errors="replace").strip()
    if _OUT_OF_TIME in said:
        return out_of_time
    reason = said.rpartition("\n")[2] or f"exit code {finished.returncode}"
    return Outcome(False, f"could not be applied to this reply ({reason[:200]})")


def _main() -> None:
    text, regex_or_schema, limit_s = json.load(sys.stdin)
    if not isinstance(regex_or_schema, str):
        meets("{}", {})  # this imports `jsonschema` before the clock starts
    # The process ends itself, so that it cannot outlive a command that was killed.
    faulthandler.dump_traceback_later(limit_s, exit=True)
    if isinstance(regex_or_schema, str):
        matches = re.search(regex_or_schema, text) is not None
    else:
        matches = meets(text, regex_or_schema)
    sys.stdout.write("yes" if matches else "no")


if __name__ == "__main__":
    _main()
