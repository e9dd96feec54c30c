"""A llama-server that misbehaves on request, for what a real one cannot be made to do. FAULT says how."""

import os
import signal
import subprocess
import sys
import time

from tests.support.models import dense_model
from tests.support.project import ROOT


def install(project, fault="", **keys):
    """Register it as the model `fake`."""
    server = project.path / "fake-bin" / "llama-server"
    server.parent.mkdir(exist_ok=True)
    server.write_text(
        f'#!/bin/sh\ncase "$*" in *--help | *--version) echo "version: 7 (abc1234)"; exit;; esac\n'
        f'PYTHONPATH="{ROOT}" exec "{sys.executable}" -m tests.support.fake_engine "$@"\n'
    )
    server.chmod(0o755)
    project.engine("fake", bin_dir=server.parent, commit="abc1234")
    entry = {"engine": "fake", "file": dense_model(project.path)[0], "port": project.port, "ctx_size": 8192}
    gate = {"prompt_tokens": 900, "advisory": ["chat_template"]}
    project.model("fake", **entry | {"env": {"FAULT": fault}, "gate": gate} | keys)


def _serve(fault, flag):
    from tests.support.scripted import ScriptedServer, changing, right_answer

    if fault == "stubborn":  # ignores SIGTERM, and leaves a child in a session of its own, with shared memory
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        child = f"import mmap, time; f = open('/dev/shm/psm_test_{flag('--port')}', 'w+b'); f.truncate(4096); m = mmap.mmap(f.fileno(), 0); time.sleep(600)"  # noqa: E501
        subprocess.Popen([sys.executable, "-c", child], start_new_session=True)
        time.sleep(0.5)
    while fault == "slow":
        print("load_tensors: loading model tensors", time.time(), flush=True)
        time.sleep(0.2)
    if fault == "crash":
        print("allocating 9000.00 MiB on device 0: cudaMalloc failed: out of memory")
        sys.exit(1)
    if fault == "instant":  # no fault: it is all that its command line says, and takes no time
        print("load_tensors: offloaded 3/3 layers to GPU\nload_tensors: CUDA0 model buffer size = 2.00 MiB", flush=True)
        props = {"default_generation_settings": {"n_ctx": int(flag("-c"))}, "chat_template": "{{ messages }}"}
        answer = changing(reasoning="So.") if '"enable_thinking": true' in " ".join(sys.argv) else right_answer
        ScriptedServer(answer, port=int(flag("--port")), name=flag("--alias"), extra={"/props": props})
    elif fault != "stall":
        answers = {"no_token": changing(fault=500), "frozen": changing(fault="hang")}
        ScriptedServer(answers.get(fault, right_answer), port=int(flag("--port")), name=flag("--alias"), token_s=0.02)
    time.sleep(600)


if __name__ == "__main__":
    _serve(os.environ["FAULT"], lambda name: sys.argv[sys.argv.index(name) + 1])
