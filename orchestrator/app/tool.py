"""Someone else's tool, run against a gated endpoint."""

import os
import shutil
import subprocess
import sys

from orchestrator import settings
from orchestrator.app.session import Session
from orchestrator.causes import Cause
from orchestrator.errors import BadInput
from orchestrator.host import processes

_GRACE_S = 5


class Tool:
    def __init__(self, argv: list[str], *, stdout_to_stderr: bool = False) -> None:
        if not shutil.which(argv[0]):  # found out now, not after the load
            raise BadInput(
                Cause.TOOL_MISSING, f"There is no command {argv[0]}.", "Give a program on PATH, or its path."
            )
        self._argv = argv
        self._stdout = sys.stderr if stdout_to_stderr else None
        self.exit_code: int | None = None

    def run(self, session: Session) -> None:
        handover = session.handover
        env = {
            **os.environ,
            "OPENAI_BASE_URL": handover.base_url,
            "OPENAI_MODEL": handover.model,
            # Clients insist on one, and the user's real OpenAI key has no business here.
            "OPENAI_API_KEY": settings.api_key(handover.api_key_env) or "none",
            "LOCAL_LLM_ENDPOINT_RECORD": str(session.folder.endpoint),
        }
        child = subprocess.Popen(self._argv, env=env, stdout=self._stdout)
        started = processes.identify(child.pid)
        try:
            code = child.wait()
        except KeyboardInterrupt:
            members = processes.family([started] if started else [])
            processes.end_all(lambda: processes.family(members), _GRACE_S)
            raise
        self.exit_code = code if code >= 0 else 128 - code  # a signal, as a shell reports it
