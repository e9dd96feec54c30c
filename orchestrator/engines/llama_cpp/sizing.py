"""Ask the pinned engine what a model needs: llama-fit-params reads a real header with a sparse hole behind it.

All that one llama-server holds: the model, its drafter, its projector, its adapters, and what grows later.
"""

import os
import re
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from orchestrator import settings
from orchestrator.causes import Cause
from orchestrator.engines.command import Invocation
from orchestrator.engines.flags import Flags
from orchestrator.engines.launchers import answer_of
from orchestrator.engines.llama_cpp import devices, log
from orchestrator.engines.llama_cpp.argv import gpu_layers_of, is_on, speculation_of, switch
from orchestrator.engines.llama_cpp.devices import ALL_CARDS, Placement, listed
from orchestrator.engines.llama_cpp.formula import Layout, dense_kv_mib, layout_of, size_by_formula
from orchestrator.engines.llama_cpp.implied import adapters_mib, all_named, unsized_files, without_implied
from orchestrator.engines.llama_cpp.install import FIT_TOOL, asking, binary, build_of
from orchestrator.engines.logs import UNNAMED, LogFacts, clean
from orchestrator.engines.pins.store import Installation
from orchestrator.engines.sizing import DEFAULT_PROMPT_CACHE_MIB, Places, Sizing, shares, spread, summed
from orchestrator.errors import BadInput, Failure
from orchestrator.host.box import Box
from orchestrator.host.memory import HOST
from orchestrator.host.system import supports_sparse_files
from orchestrator.registry.schema import VECTOR_KINDS, Entry
from orchestrator.units import MIB, format_mib
from orchestrator.weights.convert import planned_header
from orchestrator.weights.files import Bundle, Weights
from orchestrator.weights.gguf_header import Header
from orchestrator.weights.read import shard_headers, whole_header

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
    weights: Weights, flags: Flags, layout: Layout, estimate: Sizing, installation: Installation, model: Entry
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


def _waiting_for_its_log(model: Entry, installation: Installation, folder: Path) -> dict[str, str]:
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


_PROJECTOR_COMPUTE_MIB = 512  # an allowance: the dry run does not load projectors, and public logs show 38 to 108
_DEFAULT_DRAFT_TOKENS = 3
_DRAFT_HEADS = ("dflash", "eagle3")  # architectures that load only beside their target
_DRAFT_HEAD_SPARE_MIB = 1024
_NEEDS_ITS_TARGET = re.compile(r"requires ctx_other|\btarget\b")  # how the engine says so
# A drafter takes none of these from its target. It has flags of its own, the same with a "d" at the end.
_DRAFTERS_OWN = ("-ctk", "-ctv", "-ngl", "-ot", "-cmoe", "-ncmoe", "-dev")
_EXTENDS_CONTEXT = ("--override-kv", "--rope-scale", "--rope-freq-scale")


def header_of(weights: Weights) -> Header:
    return whole_header(weights) if weights.format == "gguf" else planned_header(weights)


def _is_harmless(error: Failure, role: str) -> bool:
    """Return True if a dry run failed in a way that says nothing against the real load."""
    if (
        error.cause == Cause.OUT_OF_MEMORY
    ):  # the dry run really allocates recurrent state, and the formula can judge that
        return True
    needs_its_target = error.cause == Cause.DRY_RUN_FAILED and _NEEDS_ITS_TARGET.search(error.said or "")
    return role == "draft model" and bool(needs_its_target)


class Sizer(Struct, frozen=True):
    """Sizes one entry on one box. With no `installation` it uses the formula."""

    model: Entry
    flags: Flags
    box: Box
    installation: Installation | None

    def size(self, bundle: Bundle) -> Sizing:
        header = header_of(bundle.main)
        main = self._one_model(bundle.main, self.flags, "model")
        if "--rpc" in self.flags and main.method == "formula":
            unknowns = (*main.unknowns, "this machine's share beside its RPC workers")
            here = {name: {"compute": mib} for name, mib in shares(main.places, "compute").items()}
            main = replace(main, kv_mib=None, state_mib=None, unknowns=unknowns).placed(here)
        adapters = spread(adapters_mib(self.model, self.flags), "adapters", shares(main.places, "weights"))
        beside = [adapters, self._projector(bundle.projector)]
        unsized = unsized_files(self.model, self.flags, bundle.paths)
        unknowns = (*main.unknowns, *unsized)
        notes = tuple(self._notes(header, main))
        if bundle.draft:
            draft = self._draft(bundle.draft, header, main)
            beside.append({name: {"draft": sum(parts.values())} for name, parts in draft.places.items()})
            unknowns += draft.unknowns
            notes += draft.notes
        elif speculation_of(self.flags) == "mtp":
            beside.append(self._mtp_head(header, main))
        main = replace(main, unknowns=unknowns, unsized_mib=sum(unsized.values()), notes=notes)
        main = replace(main, floor_mib=self.model.memory_floor_mib, prompt_cache_mib=self._prompt_cache_mib())
        return replace(main, shortfall=self._missed_gpu(main)).placed(main.places, *beside)

    @property
    def _needs_a_gpu_here(self) -> bool:
        is_placed_elsewhere = self.flags.get("-dev") == "none" or "--rpc" in self.flags or self.box.planned
        return bool(gpu_layers_of(self.flags)) and not is_placed_elsewhere

    def _missed_gpu(self, main: Sizing) -> str | None:
        if not self._needs_a_gpu_here:
            return None
        if main.method == "engine":
            finds_none = not main.card_mib
        else:
            finds_none = not self.box.cards and listed(self.model, self.installation) == []
        return "asks for GPU layers, and its engine finds no GPU to put them on" if finds_none else None

    def _one_model(self, weights: Weights, flags: Flags, role: str) -> Sizing:
        header, model, installation = header_of(weights), self.model, self.installation
        estimate = size_by_formula(header, flags, self.box.cards)
        if not (installation and has_dry_run(installation) and weights.format == "gguf"):
            return estimate
        try:
            sizing = size_by_dry_run(weights, flags, layout_of(flags, header), estimate, installation, model)
        except Failure as error:
            if _is_harmless(error, role):
                return estimate
            refuses = f'engine "{model.engine_spec.name}" refuses its {role}: {error.message}'
            raise Failure(error.cause, f"{model.name} cannot start: {refuses}.", error.hint, said=error.said) from None
        if sizing and self.box.planned and self.box.cards:
            return sizing.placed(arranged_like(sizing.places, estimate))
        if sizing and ALL_CARDS in sizing.places and self.box.cards:
            return sizing.placed(self._split_by_tensor(sizing.places, header, flags))
        return sizing or estimate

    def _split_by_tensor(self, places: Places, header: Header, flags: Flags) -> Places:
        """Each card has its share of the weights and caches, and the whole of the compute buffer and the output."""
        proportions = Placement(flags, header.get("block_count"), self.box.cards).proportions
        together = places[ALL_CARDS]
        by_name = {tensor.name: tensor.size_bytes / MIB for tensor in header.tensors}
        output_mib = by_name.get("output.weight") or by_name.get("token_embd.weight", 0)
        on_each = {"compute": together.get("compute", 0), "weights": min(output_mib, together.get("weights", 0))}
        divided = [spread(mib - on_each.get(part, 0), part, proportions) for part, mib in together.items()]
        return summed({HOST: places.get(HOST, {})}, dict.fromkeys(proportions, on_each), *divided)

    def _draft(self, weights: Weights, target: Header, main: Sizing) -> Sizing:
        ctx_size = layout_of(self.flags, target).ctx_size
        flags = self.flags.without(*_DRAFTERS_OWN).then("-c", main.ctx_size or 0)
        own = [flag for flag in self.flags.items if flag.name.endswith("d") and flag.name[:-1] in _DRAFTERS_OWN]
        flags = flags.then(*(word for flag in own for word in (flag.name[:-1], *flag.words[1:])))
        draft, header = self._one_model(weights, flags, "draft model"), header_of(weights)
        if header.architecture not in _DRAFT_HEADS or not draft.unknowns:
            return draft
        cells = min(header.get("attention.sliding_window") or ctx_size, ctx_size)
        targets_compute = max(shares(main.places, "compute").values(), default=0)
        allowance = _DRAFT_HEAD_SPARE_MIB + dense_kv_mib(header, cells) + targets_compute
        note = f"the drafter cannot load alone, so it counts as its weights and an allowance of {format_mib(allowance)}"
        allowed = spread(allowance, "compute", shares(draft.places, "weights"))
        return replace(draft, unknowns=(), notes=(note,)).placed(draft.places, allowed)

    def _mtp_head(self, header: Header, main: Sizing) -> Places:
        """MTP's own layers and its second context: compute, a cache for those layers, and a state for each token."""
        heads, layers = header.get("nextn_predict_layers", 0), header.get("block_count")
        if not heads:
            message = f"{self.model.name} cannot start: its weights have no multi-token-prediction head."
            raise BadInput(Cause.UNSUPPORTED_SPECULATION, message, 'Use a GGUF that keeps it, or method = "ngram".')
        placement = Placement(self.flags, layers, self.box.cards)
        cached_layers = max((layers - heads) // header.get("full_attention_interval", 1), 1)
        tokens = self.flags.number("--spec-draft-n-max") or build_of(self.installation).default_of("--spec-draft-n-max")
        states = (main.state_mib or 0) * (tokens or _DEFAULT_DRAFT_TOKENS)
        places = [
            spread(main.compute_mib or 0, "draft", shares(main.places, "compute")),
            spread(states, "draft", shares(main.places, "state")),
            {placement.cache(layers - 1): {"draft": (main.kv_mib or 0) * heads / cached_layers}},
        ]
        # The formula counts every tensor, and the dry run may leave out those that only MTP loads.
        if main.method == "engine":
            prefixes = tuple(f"blk.{layer}." for layer in range(layers - heads, layers))
            own = [tensor for tensor in header.tensors if tensor.name.startswith(prefixes)]
            places += [{placement.tensor(tensor.name): {"draft": tensor.size_bytes / MIB}} for tensor in own]
        return summed(*places)

    def _projector(self, weights: Weights | None) -> Places:
        if weights is None:
            return {}
        # It goes to the first GPU even where the model uses none.
        on_card = self.box.cards and not is_on(self.flags, "--no-mmproj-offload")
        pool = self.box.cards[0].name if on_card else HOST
        return {pool: {"projector": weights.size_bytes / MIB + _PROJECTOR_COMPUTE_MIB}}

    def _prompt_cache_mib(self) -> int:
        cap = self.flags.number("--cache-ram")
        if self.model.kind in VECTOR_KINDS or not build_of(self.installation).takes("--cache-ram"):
            return 0
        return DEFAULT_PROMPT_CACHE_MIB if cap is None or cap < 0 else cap

    def _notes(self, header: Header, main: Sizing) -> Iterator[str]:
        if self._needs_a_gpu_here and self.box.gpu is None and self.installation is None:
            yield "it asks for GPU layers, and no driver here reports a GPU: a load that finds none will fail"
        if switch(self.flags.get("--fit")) == "on":
            yield "with --fit on the engine may shrink the load: this is the size before it does"
        layout, native = layout_of(self.flags, header), header.get("context_length")
        asked = (self.flags.number("-c") or 0) // layout.streams
        if native and asked > native and not any(flag in self.flags for flag in _EXTENDS_CONTEXT):
            yield f"the model's own context is {native:,}: the engine caps a request there, not at {asked:,}"
