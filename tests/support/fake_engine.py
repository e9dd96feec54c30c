"""A llama-server that misbehaves on request, for what a real one cannot be made to do. FAULT says how."""

import sys
from contextlib import contextmanager

from tests.support.models import dense_model
from tests.support.project import ROOT


def install(project, fault="", **keys):
    """Register it as the model `fake`."""
    server = project.path / "fake-bin" / "llama-server"
    server.parent.mkdir(exist_ok=True)
    server.write_text(
        f'#!/bin/sh\ncase "$*" in *--help | *--version) echo "version: 7 (abc1234)"; exit;; esac\n'
        f'PYTHONPATH="{ROOT}" exec "{sys.executable}" -m tests.support.fake_server "$@"\n'
    )
    server.chmod(0o755)
    project.engine("fake", bin_dir=server.parent, commit="abc1234")
    entry = {"engine": "fake", "file": dense_model(project.path)[0], "port": project.port, "ctx_size": 8192}
    gate = {"prompt_tokens": 900, "advisory": ["chat_template"]}
    project.model("fake", **entry | {"env": {"FAULT": fault}, "gate": gate} | keys)


@contextmanager
def hold(project, name, after_items):
    """Keep this entry's server from answering more than so many items, so that a test meets a run half-way."""
    marker = project.path / f"hold-{name}"
    marker.write_text(str(after_items))
    yield
    marker.unlink()
