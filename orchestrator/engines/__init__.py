"""llama.cpp and vLLM behind one protocol. Nothing outside this package branches on an engine's kind."""

import re
from pathlib import Path

from orchestrator.engines.logs import LogFacts
from orchestrator.engines.protocol import Engine
from orchestrator.engines.values import Knobs
from orchestrator.errors import BadInput
from orchestrator.registry.values import Model


def engine_for(model: Model) -> Engine:
    from orchestrator.engines.llama_cpp.engine import LlamaCpp
    from orchestrator.engines.vllm.engine import Vllm

    return Vllm(model) if model.engine_spec.kind == "vllm" else LlamaCpp(model)


def knobs_for(model: Model) -> Knobs:
    """`engine_for(model).knobs()`, without importing all that installs and sizes an engine. For `list`."""
    from orchestrator.engines.llama_cpp import argv as llama_argv
    from orchestrator.engines.llama_cpp.build import Build
    from orchestrator.engines.vllm import argv as vllm_argv

    if model.engine_spec.kind == "vllm":
        return vllm_argv.knobs_of(model, vllm_argv.serve_flags(model))
    return llama_argv.knobs_of(llama_argv.server_flags(model, None, Build()))


def read_log(path: Path) -> LogFacts:
    """Read a log of either engine."""
    from orchestrator.engines.llama_cpp import log as llama_log
    from orchestrator.engines.vllm import log as vllm_log

    try:
        with path.open("rb") as file:
            start = file.read(2**16).replace(b"\0", b"")
    except OSError as error:
        raise BadInput("unreadable_file", f"Cannot read the log {path}: {error.strerror}.", "Check the path.") from None
    is_vllm = re.search(rb"\[\w+\.py:\d+\]|\((?:APIServer|EngineCore)\b|^\w+Error: |^usage: vllm", start, re.MULTILINE)
    return vllm_log.read(path) if is_vllm else llama_log.read(path)
