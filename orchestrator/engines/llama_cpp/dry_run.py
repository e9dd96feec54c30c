"""Ask the pinned engine what a model needs: llama-fit-params reads a real header with a sparse hole behind it."""

import os
import re
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from msgspec.structs import replace

from orchestrator import settings
from orchestrator.causes import Cause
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
from orchestrator.host.disk import supports_sparse_files
from orchestrator.host.memory import HOST
from orchestrator.registry.schema import Model
from orchestrator.weights.files import Weights
from orchestrator.weights.read import shard_headers

_ATTEMPTS = 16  # beside three busy processes on two cores, one log in six is cut short
_AFTER_THE_SIZES = re.compile(r"graph:? nodes")
_LAST_WORDS_OF_ANY_ABORT = re.compile(r"^(?:what\(\): +failed to (?:load model|create)|terminate called)|^$")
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
    with _scratch_folder() as scratch:
        paths = _stand_in(weights, scratch)
        if not paths:
            return None
        # Flags that variables imply are among its words, and would count twice.
        plain = replace(model, env=without_implied(model.env) | _waiting_for_its_log(model, installation, scratch))
        named = all_named(model, flags)

        def dry_run(slots: int) -> Invocation:
            call = asking("-m", str(paths[0]), *words, "-np", str(slots), model=plain, tool=FIT_TOOL)
            return replace(call, reads=paths, named_files=named, unset=(*call.unset, "GGML_NO_BACKTRACE"))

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
def _scratch_folder() -> Iterator[Path]:
    """Yield a temporary folder in the cache, since /tmp may forbid programs or lack room for a sparse file."""
    import tempfile

    settings.cache_dir().mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="stand-in-", dir=settings.cache_dir()) as name:
        yield Path(name)


def _stand_in(weights: Weights, folder: Path) -> list[Path]:
    """Return files that the tool can read in place of the weights, or none if this disk has no sparse files."""
    if not weights.missing:
        return weights.paths
    if not supports_sparse_files(folder):
        return []
    paths = [folder / Path(file.name).name for file in weights.files]
    for path, file, header in zip(paths, weights.files, shard_headers(weights), strict=True):
        with path.open("wb") as stand_in:
            stand_in.write(header.raw)
            stand_in.truncate(file.size_bytes)
    return paths


def _waiting_for_its_log(model: Model, installation: Installation, folder: Path) -> dict[str, str]:
    """Return the variables under which the tool finishes its log before it aborts.

    The tool aborts on a model that it cannot load, and a thread of its own writes the line that says why. On a busy
    box that line is lost five times in six, unless something holds the abort back. A debugger does, so we give it one.
    """
    if installation.image or sys.platform != "linux":
        return {}
    debugger = Path(shutil.copy(settings.DATA_DIR / "wait-for-log.sh", folder / "gdb"))
    debugger.chmod(0o700)
    search_path = model.env.get("PATH") or os.environ.get("PATH", os.defpath)
    return {"PATH": os.pathsep.join([str(folder), search_path])}


def _run(call: Invocation, installation: Installation, estimate: Sizing) -> Places:
    """Run the tool until its log is whole. A log that was cut short gives neither sizes nor a reason."""
    for _ in range(_ATTEMPTS):
        output = answer_of(call, installation, timeout_s=300)
        facts = log.read_dry_run(output.stderr)
        if facts.compute_mib is not None and _AFTER_THE_SIZES.search(output.stderr):
            return _places(facts, output.stdout, estimate)
        if facts.cause and facts.outcome == "fatal" and facts.cause != UNNAMED.name:
            raise Failure(facts.cause, str(facts.summary), facts.fix, said=facts.said)
        said = facts.said or clean(output.last_line)
        if output.exit_code and not _LAST_WORDS_OF_ANY_ABORT.search(said):
            break
    hint = "Correct what it names. If the server itself takes these flags, launch with --force."
    raise Failure(Cause.DRY_RUN_FAILED, "its dry run gave no sizes", hint, said=said)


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
