"""--vary KEY=A,B: the grid of overrides that a trial tries."""

import math
import re
from collections import defaultdict
from itertools import product

from orchestrator.causes import Cause
from orchestrator.errors import BadInput
from orchestrator.registry.overrides import Overrides, value_of

MOST_VARIANTS = 256
_MAY_HOLD_COMMAS = re.compile(r"extra_args|ssh_args|system_prompt|nodes|rpc|env\..*|.*file|mmproj|speculative\.draft")
_ENCLOSED = r""""(?:\\.|[^"\\])*"|'[^']*'|\[[^\]]*\]|\{[^}]*\}"""
_COMMA = re.compile(rf"{_ENCLOSED}|(,)")
# In a command line only a comma that ends it, or that a flag follows, starts another value. "-ts 3,1" is one.
_COMMA_BEFORE_A_FLAG = re.compile(rf"""{_ENCLOSED}|(,)(?=\s*(?:--?[A-Za-z]|["'\[,]|$))""")


def parse_variants(assignments: list[str]) -> list[Overrides]:
    """One for each way to choose a value for every key."""
    texts = defaultdict(list)
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        if not (equals and key.strip()) or re.search("[\ud800-\udfff]", assignment):  # bytes that are not text
            raise BadInput(
                Cause.USAGE, f"--vary {assignment!r} is not KEY=A,B.", "Write it like --vary ubatch_size=256,1K"
            )
        texts[key.strip()].append(text)
    for key in texts:
        if key.partition(".")[0] in ("gate", "kind"):
            message = f"--vary {key} would change how a server is judged, and not the server."
            raise BadInput(Cause.USAGE, message, "Give it to --set, which holds for every variant.")
    axes = [[(key, value_of(value)) for value in _values(key, given)] for key, given in texts.items()]
    if (count := math.prod(map(len, axes))) > MOST_VARIANTS:
        raise BadInput(Cause.USAGE, f"That grid has {count:,} variants.", f"Keep to {MOST_VARIANTS}, or use --auto.")
    return [dict(choice) for choice in product(*axes)] if axes else []


def _values(key: str, texts: list[str]) -> list[str]:
    if len(texts) > 1 and _MAY_HOLD_COMMAS.fullmatch(key):
        return texts
    commas = _COMMA_BEFORE_A_FLAG if key.endswith("_args") else _COMMA
    values = []
    for text in texts:
        cuts = [found.start() for found in commas.finditer(text) if found[1]]
        values += [text[start + 1 : end].strip() for start, end in zip([-1, *cuts], [*cuts, len(text)], strict=True)]
    return values
