"""The kinds of engine, by the name that `kind` gives them under [engines]."""

from pathlib import Path

from orchestrator.engines.base import Engine
from orchestrator.engines.llama_cpp.engine import LlamaCpp
from orchestrator.engines.logs import LogFacts
from orchestrator.engines.vllm.engine import Vllm
from orchestrator.textfile import unreadable

KINDS: dict[str, type[Engine]] = {
    "llama.cpp": LlamaCpp,
    "vllm": Vllm,
}


def read_log(path: Path, kind: str | None = None) -> LogFacts:
    """Read an engine's log. With no `kind`, its first lines tell whose it is."""
    try:
        with path.open("rb") as file:
            start = file.read(2**16).replace(b"\0", b"")
    except OSError as error:
        raise unreadable(f"the log {path}", error) from None
    recognised = (engine for engine in KINDS.values() if engine.recognises_log(start))
    return (KINDS.get(kind or "") or next(recognised, LlamaCpp)).read_log(path)
