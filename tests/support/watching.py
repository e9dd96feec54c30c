"""Use a real server as a client would, and make it hang as a driver's fault would."""

import ctypes
import os
from contextlib import contextmanager
from pathlib import Path

import httpx

from orchestrator.host.processes import wait_until

_PTRACE_DETACH, _PTRACE_SEIZE, _PTRACE_INTERRUPT = 17, 0x4206, 0x4207


class Watched:
    """A served entry. On a puppet, each character of a prompt is one token."""

    def __init__(self, project, name="tiny-nothink"):
        self.project, self.name = project, name
        served = project.json("serve", name)
        self.root, self.log, self.pid = served["base_url"].removesuffix("/v1"), Path(served["log"]), served["pid"]

    def ask(self, prompt, **fields):
        body = {"model": self.name, "prompt": prompt, "max_tokens": 4, "ignore_eos": True, "temperature": 0} | fields
        return httpx.post(f"{self.root}/v1/completions", json=body, timeout=600)

    def chat_as(self, role):
        """A message with no content is refused, and the log gives the reason."""
        return httpx.post(f"{self.root}/v1/chat/completions", json={"messages": [{"role": role}]})

    def cached(self, prompt, **fields):
        return self.ask(prompt, **fields).json()["timings"]["cache_n"]

    def status(self):
        """Wait until it is idle first, since a request's last lines are logged after its reply."""
        assert wait_until(lambda: not self.is_busy_by_its_log(), 30)
        return self.status_now()

    def status_now(self):
        return self.project.json("status", self.name)["servers"][0]

    def problems(self):
        return {problem["kind"]: problem["detail"] for problem in self.status()["problems"]}

    def check(self, code=0):
        return self.project.json("status", self.name, "--check", code=code)["servers"][0]

    def logged(self, text):
        return self.log.read_text(errors="replace").count(text)

    def is_busy_by_its_log(self):
        return self.logged("| processing task") != self.logged("| stop processing")


@contextmanager
def hung(pid):
    """Hold a process's main thread alone. Its other threads still answer /health, and it is not suspended."""
    ptrace = ctypes.CDLL(None, use_errno=True).ptrace
    ptrace.argtypes = [ctypes.c_long] * 4
    for request in (_PTRACE_SEIZE, _PTRACE_INTERRUPT):
        assert ptrace(request, pid, 0, 0) == 0, os.strerror(ctypes.get_errno())
    os.waitpid(pid, 0)
    try:
        yield
    finally:
        ptrace(_PTRACE_DETACH, pid, 0, 0)
