"""Ask the pinned engine what a model needs: llama-fit-params reads a real header with a sparse hole behind it."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from msgspec.structs import replace

from orchestrator import settings
from orchestrator.engines.flags import Flags
from orchestrator.engines.llama_cpp import devices, log
from orchestrator.engines.llama_cpp.formula import Layout
from orchestrator.engines.llama_cpp.install import FIT_TOOL, binary, build_of, clean_environment
from orchestrator.engines.logs import LogFacts, clean
from orchestrator.engines.pins.store import Installation
from orchestrator.engines.sizing import Sizing
from orchestrator.errors import Failure
from orchestrator.host import tools
from orchestrator.host.disk import supports_sparse_files
from orchestrator.registry.schema import Model
from orchestrator.weights.files import Weights
from orchestrator.weights.read import shard_headers

_ATTEMPTS = 4  # the tool aborts on a model that it cannot load, and an abort sometimes loses the line that says why
_NOT_FOR_SIZING = ("-m", "-md", "-c", "-np", "-lv", "--fit", "--log-file", "--log-disable", "--load-mode", "--mlock")
_DEVICE_TOTALS = re.compile(r"^(\S+) (\d+) (\d+) \d+ *$", re.MULTILINE)


def has_dry_run(installation: Installation) -> bool:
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
    with _stand_in(weights) as path:
        if path is None:
            return None
        argv = [str(binary(installation, FIT_TOOL)), "-m", str(path), *words]
        # The tool cannot share one cache between slots as the server does. One slot gets the attention
        # buffers right and all slots the state, so the larger of each is never too low.
        slot_counts = [1, layout.slots] if layout.shared else [layout.slots]
        runs = [_run([*argv, "-np", str(slots)], model, estimate) for slots in slot_counts]
    parts = ("kv_mib", "state_mib", "compute_mib", "host_mib")
    largest = {part: max(getattr(run, part) for run in runs) for part in parts}
    each_card = zip(*(run.card_mib for run in runs), strict=True)
    return replace(runs[0], card_mib=tuple(map(max, each_card)), **largest)


@contextmanager
def _stand_in(weights: Weights) -> Iterator[Path | None]:
    if not weights.missing:
        yield weights.path
        return
    import tempfile

    settings.cache_dir().mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="stand-in-", dir=settings.cache_dir()) as name:
        if not supports_sparse_files(Path(name)):
            yield None
            return
        paths = [Path(name, Path(file.name).name) for file in weights.files]
        for path, file, header in zip(paths, weights.files, shard_headers(weights), strict=True):
            with path.open("wb") as stand_in:
                stand_in.write(header.raw)
                stand_in.truncate(file.size_bytes)
        yield paths[0]


def _run(argv: list[str], model: Model, estimate: Sizing) -> Sizing:
    for _ in range(_ATTEMPTS):
        output = tools.capture(argv, clean_environment() | model.env, timeout_s=300, cwd=model.folder)
        facts = log.parse(_first_load(output.stderr))
        if facts.compute_mib is not None:
            return _sizing(facts, output.stdout, estimate)
        if facts.outcome == "fatal":
            raise Failure(str(facts.cause), str(facts.summary), facts.fix, said=facts.said)
    hint = "Plan with `fit --method formula`, and launch with --force."
    raise Failure("dry_run_failed", "its dry run gave no sizes", hint, said=clean(output.last_line))


def _first_load(text: str) -> Iterator[str]:
    """The log of the settings that we asked about. Without -fitp the tool goes on to try smaller ones."""
    for line in text.splitlines():
        if "memory breakdown" in line:
            return
        if "fitting params" not in line:
            yield clean(line)


def _sizing(facts: LogFacts, printed: str, estimate: Sizing) -> Sizing:
    # The printed compute figure is doubled on b9222, so that one comes from the log.
    totals = {name: (float(model), float(context)) for name, model, context in _DEVICE_TOTALS.findall(printed)}
    compute = facts.by_device["compute"]
    sizing = replace(
        estimate,
        method="engine",
        unknowns=(),
        weights_mib=sum(model for model, _ in totals.values()) or estimate.weights_mib,
        kv_mib=sum(facts.kv_parts_mib),
        state_mib=facts.state_mib or 0,
        compute_mib=facts.compute_mib,
    )
    if any(map(devices.is_gpu, compute)) and not totals:
        return sizing  # an older tool, which does not say how it divides the weights
    local = [name for name in totals if name != "Host" and not devices.is_remote(name)]
    card_mib = tuple(sum(totals[name]) + compute.get(name, 0) for name in local)
    remote_mib = sum(weights for name, (weights, _) in totals.items() if devices.is_remote(name))
    host_mib = sizing.need_mib - sum(card_mib) - remote_mib
    return replace(sizing, weights_mib=sizing.weights_mib - remote_mib, card_mib=card_mib, host_mib=host_mib)
