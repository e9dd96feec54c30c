"""The process behind `fake_engine`. It imports little, since tests start it often."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import NamedTuple

from tests.support.scripted import ScriptedServer, changing, is_item, is_recall, right_answer
from tests.support.scripted_model import ScriptedModel

_SHARER = """
import mmap, sys, time
file = open(sys.argv[1], "w+b")
file.truncate(4096)
mapped = mmap.mmap(file.fileno(), 0)
time.sleep(600)
"""


class Traits(NamedTuple):
    """Speeds are only reported, in `timings`. They are far below the stream's, and so are what a client goes by."""

    decode: tuple = (5,)  # for each load in turn. At 0 the timed requests fail
    prefill: float = 20
    times_every_reply: bool = False
    noise: float = float(os.environ.get("NOISE", "0"))
    vocabulary: int = 0  # with another, it is another model
    crashes: bool = False
    forgets: bool = False  # the codes in a document
    miscounts: bool = False  # the figures in one
    waits_for: str = "."  # a file, before it listens


def _traits():
    own, found = " ".join([*sys.argv, os.environ["BUILD"]]), {}
    for text, traits in json.loads(Path("traits.json").read_text()).items() if Path("traits.json").exists() else ():
        found |= traits if f"{text} " in f"{own} " else {}
    with Path("loads").open("a+") as loads:
        loads.seek(0)
        before = loads.read().splitlines().count(own)
        print(own, file=loads)
    traits = Traits(**found)
    return traits._replace(decode=traits.decode[min(before, len(traits.decode) - 1)])


def _with(traits, answer):
    def changed(body):
        if (traits.forgets and is_recall(body)) or (traits.miscounts and is_item(body)):
            return {"content": "17"}
        if "ignore_eos" not in body and not traits.times_every_reply:
            return answer(body)
        timings = {"predicted_per_second": traits.decode, "prompt_per_second": traits.prefill}
        return answer(body) | ({"timings": timings} if traits.decode else {"fault": 500})

    return changed


def _paced(answer, name):
    """A benchmark is slow enough to be timed on a busy machine, and `fake_engine.hold` can keep the rest waiting."""
    items, hold = count(), Path(f"hold-{name}")

    def paced(body):
        answered = next(items) if is_item(body) else -1
        if Path("log-lines").exists():  # as an engine that logs every request does over weeks
            print("\n".join(f"request {number}".ljust(1023) for number in range(int(Path("log-lines").read_text()))))
            sys.stdout.flush()
        while Path("stuck").exists():  # it logs that file's text meanwhile
            with suppress(FileNotFoundError):
                print(Path("stuck").read_text(), end="", flush=True)
            time.sleep(0.05)
        with suppress(FileNotFoundError):
            while answered >= int(hold.read_text()):
                time.sleep(0.02)
        return answer(body) | {"token_s": 0.03 * ("ignore_eos" in body)}

    return paced


def _serve(fault, flag):
    sharer = [sys.executable, "-c", _SHARER, f"/dev/shm/psm_test_{flag('--port')}"]
    if fault == "stubborn":  # ignores SIGTERM, and leaves a child in a session of its own, with shared memory
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        subprocess.Popen(sharer, start_new_session=True)
        time.sleep(0.5)
    if fault == "shares_late":  # as vLLM does when a SIGTERM meets its load
        signal.signal(signal.SIGTERM, lambda *_: subprocess.Popen(sharer))
    while fault == "slow":
        print("load_tensors: loading model tensors", time.time(), flush=True)
        time.sleep(0.2)
    if "MAPPED_MIB" in os.environ:
        print(f"load_tensors: CPU_Mapped model buffer size = {os.environ['MAPPED_MIB']}.00 MiB", flush=True)
    traits = _traits() if fault == "instant" else Traits()
    while not Path(traits.waits_for).exists():
        time.sleep(0.05)
    if fault == "crash" or traits.crashes:
        print("allocating 9000.00 MiB on device 0: cudaMalloc failed: out of memory")
        sys.exit(1)
    slots = int(flag("-np")) if "-np" in sys.argv else 1  # with more, every gate sends 60 further requests
    if fault == "instant":  # no fault: it is all that its command line says, and takes no time
        print("load_tensors: offloaded 3/3 layers to GPU\nload_tensors: CUDA0 model buffer size = 2.00 MiB", flush=True)
        props = {"default_generation_settings": {"n_ctx": int(flag("-c"))}, "chat_template": "{{ messages }}"}
        props["total_slots"] = slots
        answer = changing(reasoning="So.") if '"enable_thinking": true' in " ".join(sys.argv) else right_answer
        routes = ScriptedModel(lambda step: traits.noise, vocabulary=traits.vocabulary).routes | {"/props": props}
        del routes["/apply-template"]
        ScriptedServer(_with(traits, answer), port=int(flag("--port")), name=flag("--alias"), extra=routes)
    elif fault != "stall":
        answers = {"no_token": changing(fault=500), "frozen": changing(fault="hang")}
        answer = _paced(answers.get(fault, right_answer), flag("--alias"))
        cached = {"cached": lambda *_: 0} if fault == "no_cache" else {}
        ScriptedServer(answer, port=int(flag("--port")), name=flag("--alias"), slots=slots, **cached)
    time.sleep(600)


if __name__ == "__main__":
    _serve(os.environ.get("FAULT", ""), lambda name: sys.argv[sys.argv.index(name) + 1])
