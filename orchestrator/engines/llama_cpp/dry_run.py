"""Ask the pinned engine what a model needs: llama-fit-params reads a real header with a sparse hole behind it."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from msgspec.structs import replace

from orchestrator import settings
from orchestrator.engines.flags import Flags
from orchestrator.engines.launchers.command import Invocation
from orchestrator.engines.launchers.placement import answer_of
from orchestrator.engines.llama_cpp import devices, log
from orchestrator.engines.llama_cpp.formula import Layout
from orchestrator.engines.llama_cpp.implied import without_implied
from orchestrator.engines.llama_cpp.install import FIT_TOOL, asking, binary, build_of
from orchestrator.engines.llama_cpp.named_files import all_named
from orchestrator.engines.logs import UNNAMED, LogFacts, clean
from orchestrator.engines.pins.store import Installation
from orchestrator.engines.sizing import Places, Sizing, shares, spread, summed
from orchestrator.errors import Failure
from orchestrator.host import tools
from orchestrator.host.disk import supports_sparse_files
from orchestrator.host.memory import HOST
from orchestrator.registry.schema import Model
from orchestrator.weights.files import Weights
from orchestrator.weights.read import shard_headers

_ATTEMPTS = 4  # the tool aborts on a model that it cannot load, and an abort sometimes loses the line that says why
_ATTEMPTS_AT_THE_LOG = 8
_NO_DEBUGGER = {"GGML_NO_BACKTRACE": "1"}  # or each abort waits seconds for gdb
_AFTER_THE_SIZES = "graph nodes"
_NOT_FOR_SIZING = ("-m", "-md", "-c", "-np", "-lv", "--fit", "--log-file", "--log-disable", "--load-mode", "--mlock")
_DEVICE_TOTALS = re.compile(r"^(\S+) (\d+) (\d+) \d+[ \r]*$", re.MULTILINE)


def has_dry_run(installation: Installation) -> bool:
    if installation.image:
        return build_of(installation, FIT_TOOL).takes("-m")
    return binary(installation, FIT_TOOL).is_file()


def size_by_dry_run(
    weights: Weights, flags: Flags, layout: Layout, estimate: Sizing, installation: Installation, model: Model
) -> Sizing | None:
    """`estimate` with the engine's own figures in it, or None where no stand-in can be made."""
    tool = build_of(installation, FIT_TOOL)
    words = [w for flag in flags.without(*_NOT_FOR_SIZING).items if tool.takes(flag.words[0]) for w in flag.words]
    words += ["-c", str(layout.ctx_size), "-v"]
    if tool.takes("-fitp"):
        words += ["-fitp", "on"]
    with _stand_in(weights) as paths:
        if not paths:
            return None
        # Flags that variables imply are among its words, and would count twice.
        plain = replace(model, env=_NO_DEBUGGER | without_implied(model.env))
        named = all_named(model, flags)

        def dry_run(slots: int) -> Invocation:
            call = asking("-m", str(paths[0]), *words, "-np", str(slots), model=plain, tool=FIT_TOOL)
            return replace(call, reads=paths, named_files=named)

        # The tool cannot share one cache between slots as the server does. One slot gets the attention
        # buffers right and all slots the state, so the larger of each is never too low.
        slot_counts = [1, layout.slots] if layout.shared else [layout.slots]
        runs = [_run(dry_run(slots), installation, estimate) for slots in slot_counts]
    largest: Places = {}
    for run in runs:
        for name, parts in run.items():
            known = largest.setdefault(name, {})
            known |= {part: max(mib, known.get(part, 0)) for part, mib in parts.items()}
    return replace(estimate, method="engine", unknowns=(), kv_mib=0, state_mib=0).placed(largest)


def arranged_like(places: Places, estimate: Sizing) -> Places:
    """The engine's totals, in the pools where the formula puts each part: for devices that the engine cannot see."""
    by_weights = shares(estimate.places, "weights")
    arranged = [
        spread(sum(shares(places, part).values()), part, shares(estimate.places, part) or by_weights)
        for part in ("weights", "kv", "state")
    ]
    compute_mib = max(shares(places, "compute").values())
    compute = {name: {"compute": max(parts.get("compute", 0), compute_mib)} for name, parts in estimate.places.items()}
    return summed(*arranged, compute)


@contextmanager
def _stand_in(weights: Weights) -> Iterator[list[Path]]:
    if not weights.missing:
        yield weights.paths
        return
    import tempfile

    settings.cache_dir().mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="stand-in-", dir=settings.cache_dir()) as name:
        if not supports_sparse_files(Path(name)):
            yield []
            return
        paths = [Path(name, Path(file.name).name) for file in weights.files]
        for path, file, header in zip(paths, weights.files, shard_headers(weights), strict=True):
            with path.open("wb") as stand_in:
                stand_in.write(header.raw)
                stand_in.truncate(file.size_bytes)
        yield paths


def _run(call: Invocation, installation: Installation, estimate: Sizing) -> Places:
    for _ in range(_ATTEMPTS):
        output = _whole_output(call, installation)
        facts = log.read_dry_run(output.stderr)
        if facts.compute_mib is not None:
            return _places(facts, output.stdout, estimate)
        if facts.outcome == "fatal" and facts.cause != UNNAMED.name:
            raise Failure(str(facts.cause), str(facts.summary), facts.fix, said=facts.said)
    hint = "Correct what it names. If the server itself takes these flags, launch with --force."
    raise Failure("dry_run_failed", "its dry run gave no sizes", hint, said=facts.said or clean(output.last_line))


def _whole_output(call: Invocation, installation: Installation) -> tools.Output:
    """The tool exits without waiting for the thread that writes its log, so on a busy box the log may be cut short."""
    for _ in range(_ATTEMPTS_AT_THE_LOG):
        output = answer_of(call, installation, timeout_s=300)
        if output.exit_code or _AFTER_THE_SIZES in output.stderr:
            break
    return output


def _places(facts: LogFacts, printed: str, estimate: Sizing) -> Places:
    # The printed compute figure is doubled on b9222, so that one comes from the log.
    compute = summed(*({devices.pool_of(name): {"compute": mib}} for name, mib in facts.by_device["compute"].items()))
    caches = {"kv": sum(facts.kv_parts_mib), "state": facts.state_mib or 0}
    rows = _DEVICE_TOTALS.findall(printed)
    if not rows:  # an older tool, which does not say how it divides the model
        places = summed({HOST: {"weights": estimate.weights_mib, **caches}}, compute)
        return arranged_like(places, estimate) if list(compute) != [HOST] else places
    weights = [{devices.pool_of(name): {"weights": _unrounded(model)}} for name, model, _ in rows]
    contexts = {devices.pool_of(name): _unrounded(context) for name, _, context in rows}
    places = summed(*weights, *(spread(mib, part, contexts) for part, mib in caches.items()), compute)
    return {name: parts for name, parts in places.items() if not devices.is_remote(name)}


def _unrounded(printed_mib: str) -> float:
    """The tool rounds down to whole MiB, so the middle of that step is the nearest."""
    return int(printed_mib) + 0.5 if int(printed_mib) else 0
