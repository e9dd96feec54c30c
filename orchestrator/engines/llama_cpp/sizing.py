"""Size all that one llama-server holds: the model, its drafter, its projector, its adapters, and what grows later.

Where the pin has llama-fit-params, the figures of each model come from a dry run of that tool. The tool reads only
the header, so weights that are not downloaded get a stand-in: the real header with a sparse hole behind it.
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
from orchestrator.engines.launchers import run_engine_program
from orchestrator.engines.llama_cpp import devices, log
from orchestrator.engines.llama_cpp.argv import gpu_layers_of, speculation_of, switch_of
from orchestrator.engines.llama_cpp.devices import ALL_CARDS, Placement
from orchestrator.engines.llama_cpp.flag_table import DRAFTERS_FLAGS, Trait, is_on, names_with
from orchestrator.engines.llama_cpp.formula import Layout, dense_kv_mib, layout_of, size_by_formula
from orchestrator.engines.llama_cpp.implied import adapters_mib, files_named_by, unsized_files, without_implied
from orchestrator.engines.llama_cpp.install import FIT_TOOL, build_of, program_call, program_path
from orchestrator.engines.logs import UNKNOWN_ERROR, LogFacts, clean_log_line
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

# These counts of a header decide how long our loops and lists are.
_LAYER_COUNTS = ("block_count", "nextn_predict_layers", "attention.shared_kv_layers")
_MOST_LAYERS = 4096  # the deepest models have a few hundred

_MAIN = "model"
_DRAFT = "draft model"
_PROJECTOR_COMPUTE_MIB = 512  # an allowance: the dry run does not load projectors, and public logs show 38 to 108
_DEFAULT_DRAFT_TOKENS = 3
_DRAFT_HEADS = ("dflash", "eagle3")  # architectures that load only beside the model that they draft for
_DRAFT_HEAD_SPARE_MIB = 1024
_CANNOT_LOAD_ALONE = re.compile(r"requires ctx_other|\btarget\b")  # how the engine refuses such a drafter

_DRY_RUN_ATTEMPTS = 16  # beside three busy processes on two cores, one log in six is cut short
_DRY_RUN_TIMEOUT_S = 300
_AFTER_THE_SIZES = re.compile(r"graph:? nodes")
_LAST_WORDS_OF_ANY_ABORT = re.compile(r"^(?:what\(\): +failed to (?:load model|create)|terminate called)|^$")
_DEVICE_TOTALS = re.compile(r"^(\S+) (\d+) (\d+) \d+[ \r]*$", re.MULTILINE)  # device, then model, context, compute MiB


class Sizer(Struct, frozen=True):
    """A Sizer sizes one entry on one box. With no `installation` it uses the formula."""

    entry: Entry
    flags: Flags
    box: Box
    installation: Installation | None

    def size(self, bundle: Bundle) -> Sizing:
        """Return the memory that the server needs for these weights and for all that it loads beside them."""
        header = header_of(bundle.main)
        main = self._size_model(bundle.main, self.flags, _MAIN)
        if "--rpc" in self.flags and main.method == "formula":
            main = _beside_rpc_workers(main)
        adapters = spread(adapters_mib(self.entry, self.flags), "adapters", shares(main.places, "weights"))
        beside = [adapters, self._projector_places(bundle.projector)]
        unsized = unsized_files(self.entry, self.flags, bundle.paths, build_of(self.installation))
        unknowns = [*main.unknowns, *unsized]
        notes = self._notes(header)
        if bundle.draft:
            draft = self._size_draft(bundle.draft, header, main)
            for pool, parts in draft.places.items():
                beside.append({pool: {"draft": sum(parts.values())}})
            unknowns += draft.unknowns
            notes += draft.notes
        elif speculation_of(self.flags) == "mtp":
            beside.append(self._mtp_places(header, main))
        sizing = replace(
            main,
            unknowns=tuple(unknowns),
            unsized_mib=sum(unsized.values()),
            notes=tuple(notes),
            floor_mib=self.entry.memory_floor_mib,
            prompt_cache_mib=self._prompt_cache_mib(),
            shortfall=self._missing_gpu(main),
        )
        return sizing.placed(main.places, *beside)

    def _size_model(self, weights: Weights, flags: Flags, role: str) -> Sizing:
        """Return the sizing of the main model or of the drafter, by a dry run where one is possible."""
        header = header_of(weights)
        estimate = size_by_formula(header, flags, self.box.cards)
        installation = self.installation
        if not (installation and _has_dry_run(installation) and weights.format == "gguf"):
            return estimate
        try:
            sizing = _size_by_dry_run(self.entry, installation, weights, flags, layout_of(flags, header), estimate)
        except Failure as error:
            if _is_harmless(error, role):
                return estimate
            refusal = f'engine "{self.entry.engine_spec.name}" refuses its {role}: {error.message}'
            message = f"{self.entry.name} cannot start: {refusal}."
            raise Failure(error.cause, message, error.hint, said=error.said) from None
        if sizing is None:
            return estimate
        if self.box.cards and self.box.planned:
            return sizing.placed(_arranged_like(sizing.places, estimate))
        if self.box.cards and ALL_CARDS in sizing.places:
            return sizing.placed(self._split_by_tensor(sizing.places, header, flags))
        return sizing

    def _split_by_tensor(self, places: Places, header: Header, flags: Flags) -> Places:
        """Divide between the cards what the engine reports for all of them together under -sm tensor.

        Each card has its share of the weights and caches, and the whole of the compute buffer and of the output.
        """
        proportions = Placement(flags, header.get("block_count"), self.box.cards).proportions
        together = places[ALL_CARDS]
        tensor_mib = {tensor.name: tensor.size_bytes / MIB for tensor in header.tensors}
        output_mib = tensor_mib.get("output.weight") or tensor_mib.get("token_embd.weight", 0)
        on_each = {"compute": together.get("compute", 0), "weights": min(output_mib, together.get("weights", 0))}
        divided = []
        for part, mib in together.items():
            divided.append(spread(mib - on_each.get(part, 0), part, proportions))
        return summed({HOST: places.get(HOST, {})}, dict.fromkeys(proportions, on_each), *divided)

    def _size_draft(self, weights: Weights, main_header: Header, main: Sizing) -> Sizing:
        draft = self._size_model(weights, self._drafters_flags(main), _DRAFT)
        header = header_of(weights)
        if header.architecture not in _DRAFT_HEADS or not draft.unknowns:
            return draft
        ctx_size = layout_of(self.flags, main_header).ctx_size
        cells = min(header.get("attention.sliding_window") or ctx_size, ctx_size)
        main_compute_mib = max(shares(main.places, "compute").values(), default=0)
        allowance_mib = _DRAFT_HEAD_SPARE_MIB + dense_kv_mib(header, cells) + main_compute_mib
        allowance = spread(allowance_mib, "compute", shares(draft.places, "weights"))
        amount = format_mib(allowance_mib)
        note = f"the drafter cannot load alone, so it counts as its weights and an allowance of {amount}"
        return replace(draft, unknowns=(), notes=(note,)).placed(draft.places, allowance)

    def _drafters_flags(self, main: Sizing) -> Flags:
        """Return the flags that would load the drafter as a model of its own, so that its -ctkd becomes -ctk."""
        own_words = []
        for flag in self.flags.items:
            if flag.name in DRAFTERS_FLAGS:
                own_words += [DRAFTERS_FLAGS[flag.name], *flag.words[1:]]
        inherited = self.flags.without(*DRAFTERS_FLAGS.values())
        return inherited.then("-c", main.ctx_size or 0, *own_words)

    def _mtp_places(self, header: Header, main: Sizing) -> Places:
        """Return what multi-token prediction adds to the main model.

        That is its own layers and a second context: compute, a cache for those layers, and a state for each token.
        """
        layers = header.get("block_count")
        mtp_layers = header.get("nextn_predict_layers", 0)
        if not mtp_layers:
            message = f"{self.entry.name} cannot start: its weights have no multi-token-prediction head."
            raise BadInput(Cause.UNSUPPORTED_SPECULATION, message, 'Use a GGUF that keeps it, or method = "ngram".')
        placement = Placement(self.flags, layers, self.box.cards)
        cached_layers = max((layers - mtp_layers) // header.get("full_attention_interval", 1), 1)
        cache_mib = (main.kv_mib or 0) * mtp_layers / cached_layers
        states_mib = (main.state_mib or 0) * self._draft_tokens()
        places = [
            spread(main.compute_mib or 0, "draft", shares(main.places, "compute")),
            spread(states_mib, "draft", shares(main.places, "state")),
            {placement.cache(layers - 1): {"draft": cache_mib}},
        ]
        # The formula counts every tensor, but the dry run may leave out those that only MTP loads.
        if main.method == "engine":
            prefixes = tuple(f"blk.{layer}." for layer in range(layers - mtp_layers, layers))
            for tensor in header.tensors:
                if tensor.name.startswith(prefixes):
                    places.append({placement.tensor(tensor.name): {"draft": tensor.size_bytes / MIB}})
        return summed(*places)

    def _draft_tokens(self) -> int:
        flag = "--spec-draft-n-max"
        return self.flags.number(flag) or build_of(self.installation).default_of(flag) or _DEFAULT_DRAFT_TOKENS

    def _projector_places(self, weights: Weights | None) -> Places:
        if weights is None:
            return {}
        pool = HOST
        if self.box.cards and not is_on(self.flags, "--no-mmproj-offload"):
            pool = self.box.cards[0].name  # even where the model itself uses no GPU
        return {pool: {"projector": weights.size_bytes / MIB + _PROJECTOR_COMPUTE_MIB}}

    def _prompt_cache_mib(self) -> int:
        cap_mib = self.flags.number("--cache-ram")
        if self.entry.kind in VECTOR_KINDS or not build_of(self.installation).takes("--cache-ram"):
            return 0
        if cap_mib is None or cap_mib < 0:
            return DEFAULT_PROMPT_CACHE_MIB
        return cap_mib

    @property
    def _needs_a_gpu_here(self) -> bool:
        is_placed_elsewhere = self.flags.get("-dev") == "none" or "--rpc" in self.flags or self.box.planned
        return bool(gpu_layers_of(self.flags)) and not is_placed_elsewhere

    def _missing_gpu(self, main: Sizing) -> str | None:
        """Return the shortfall of an entry that asks for a GPU which its engine cannot find, or else None."""
        if not self._needs_a_gpu_here:
            return None
        if main.method == "engine":
            finds_no_gpu = all(pool == HOST for pool in main.places)
        else:
            finds_no_gpu = not self.box.cards and devices.listed_gpus(self.entry, self.installation) == []
        if finds_no_gpu:
            return "asks for GPU layers, and its engine finds no GPU to put them on"
        return None

    def _notes(self, header: Header) -> list[str]:
        """Return what the user should know about these figures."""
        notes = []
        if self._needs_a_gpu_here and self.box.gpu is None and self.installation is None:
            notes.append("it asks for GPU layers, and no driver here reports a GPU: a load that finds none will fail")
        if switch_of(self.flags.get("--fit")) == "on":
            notes.append("with --fit on the engine may shrink the load: this is the size before it does")
        native = header.get("context_length")
        asked = (self.flags.number("-c") or 0) // layout_of(self.flags, header).streams
        is_extended = any(name in self.flags for name in names_with(Trait.EXTENDS_CONTEXT))
        if native and asked > native and not is_extended:
            notes.append(f"the model's own context is {native:,}: the engine caps a request there, not at {asked:,}")
        return notes


def header_of(weights: Weights) -> Header:
    """Return the header of a GGUF, or the one that other weights will have once converted.

    Raise if the header gives a number of layers that no model has, since sizing it would use up the memory.
    """
    if weights.format == "gguf":
        header = whole_header(weights)
        cause = Cause.BAD_GGUF
    else:
        header = planned_header(weights)
        cause = Cause.NOT_CONVERTIBLE
    for key in _LAYER_COUNTS:
        count = header.get(key, 0)
        if not (isinstance(count, int) and 0 <= count <= _MOST_LAYERS):
            message = f"{weights.label} claims {count!r:.40} layers in {key}; a model has from 0 to {_MOST_LAYERS:,}."
            raise BadInput(cause, message, "Download it again, or check that it is the right file.")
    return header


def _beside_rpc_workers(estimate: Sizing) -> Sizing:
    """Return only the compute buffers of an estimate, since the formula cannot tell what the workers take."""
    unknowns = (*estimate.unknowns, "this machine's share beside its RPC workers")
    compute = {pool: {"compute": mib} for pool, mib in shares(estimate.places, "compute").items()}
    return replace(estimate, kv_mib=None, state_mib=None, unknowns=unknowns).placed(compute)


def _arranged_like(places: Places, estimate: Sizing) -> Places:
    """Return the engine's totals in the pools where the formula puts each part, for devices that it cannot see."""
    arranged = []
    for part in ("weights", "kv", "state"):
        total_mib = sum(shares(places, part).values())
        proportions = shares(estimate.places, part) or shares(estimate.places, "weights")
        arranged.append(spread(total_mib, part, proportions))
    compute_mib = max(shares(places, "compute").values())
    for pool, parts in estimate.places.items():
        arranged.append({pool: {"compute": max(parts.get("compute", 0), compute_mib)}})
    return summed(*arranged)


# The dry run


def _has_dry_run(installation: Installation) -> bool:
    if installation.image:
        return build_of(installation, FIT_TOOL).takes("-m")
    return program_path(installation, FIT_TOOL).is_file()


def _is_harmless(error: Failure, role: str) -> bool:
    """Return True if a dry run failed in a way that says nothing against the real load."""
    if error.cause == Cause.OUT_OF_MEMORY:
        return True  # the dry run really allocates recurrent state, and the formula can judge that
    if role != _DRAFT or error.cause != Cause.DRY_RUN_FAILED:
        return False
    return bool(_CANNOT_LOAD_ALONE.search(error.said or ""))


def _size_by_dry_run(
    entry: Entry, installation: Installation, weights: Weights, flags: Flags, layout: Layout, estimate: Sizing
) -> Sizing | None:
    """Return `estimate` with the engine's own figures in it, or None where no stand-in can be made."""
    words = _dry_run_words(flags, layout, installation)
    # The tool cannot share one cache between slots as the server does. One slot gets the attention
    # buffers right and all slots the state, so the larger of each is never too low.
    slot_counts = [layout.slots]
    if layout.is_shared:
        slot_counts = [1, layout.slots]
    results = []
    with _scratch_folder() as scratch:
        paths = _files_to_read(weights, scratch)
        if not paths:
            return None
        # The flags that variables imply are among the words already, and would count twice.
        env = without_implied(entry.env, build_of(installation))
        tool_entry = replace(entry, env=env | _variables_that_keep_the_log(entry, installation, scratch))
        named_files = files_named_by(entry, flags)
        for slots in slot_counts:
            call = program_call("-m", str(paths[0]), *words, "-np", str(slots), entry=tool_entry, tool=FIT_TOOL)
            call = replace(call, reads=paths, named_files=named_files, unset=(*call.unset, "GGML_NO_BACKTRACE"))
            results.append(_run_until_whole(call, installation, estimate))
    return replace(estimate, method="engine", unknowns=(), kv_mib=0, state_mib=0).placed(_largest_of_each(results))


def _dry_run_words(flags: Flags, layout: Layout, installation: Installation) -> list[str]:
    """Return those of the server's flags that the tool takes, and the flags that make it print its sizes."""
    tool = build_of(installation, FIT_TOOL)
    words: list[str] = []
    for flag in flags.without(*names_with(Trait.NO_DRY_RUN)).items:
        if tool.takes(flag.words[0]):
            words += flag.words
    words += ["-c", str(layout.ctx_size), "-v"]
    if tool.takes("-fitp"):
        words += ["-fitp", "on"]
    return words


def _largest_of_each(results: list[Places]) -> Places:
    largest: Places = {}
    for places in results:
        for pool, parts in places.items():
            known = largest.setdefault(pool, {})
            for part, mib in parts.items():
                known[part] = max(mib, known.get(part, 0))
    return largest


@contextmanager
def _scratch_folder() -> Iterator[Path]:
    """Yield a temporary folder in the cache, since /tmp may forbid programs or lack room for a sparse file."""
    import tempfile

    settings.cache_dir().mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="stand-in-", dir=settings.cache_dir()) as name:
        yield Path(name)


def _files_to_read(weights: Weights, folder: Path) -> list[Path]:
    """Return the weights' files, or stand-ins for them in `folder`, or nothing if that disk has no sparse files."""
    if not weights.missing:
        return weights.paths
    if not supports_sparse_files(folder):
        return []
    paths = []
    for file, header in zip(weights.files, shard_headers(weights), strict=True):
        path = folder / Path(file.name).name
        with path.open("wb") as stand_in:
            stand_in.write(header.raw)
            stand_in.truncate(file.size_bytes)
        paths.append(path)
    return paths


def _variables_that_keep_the_log(entry: Entry, installation: Installation, folder: Path) -> dict[str, str]:
    """Return the variables under which the tool finishes its log before it aborts.

    The tool aborts on a model that it cannot load, and a thread of its own writes the line that says why. On a busy
    box that line is lost five times in six, unless something holds the abort back. A debugger does, so we give it one.
    """
    if installation.image or sys.platform != "linux":
        return {}
    debugger = Path(shutil.copy(settings.DATA_DIR / "wait-for-log.sh", folder / "gdb"))
    debugger.chmod(0o700)
    search_path = entry.env.get("PATH") or os.environ.get("PATH", os.defpath)
    return {"PATH": os.pathsep.join([str(folder), search_path])}


def _run_until_whole(call: Invocation, installation: Installation, estimate: Sizing) -> Places:
    """Run the tool until its log is whole, and return its sizes. A log that is cut gives neither sizes nor a reason."""
    for _ in range(_DRY_RUN_ATTEMPTS):
        output = run_engine_program(call, installation, timeout_s=_DRY_RUN_TIMEOUT_S)
        facts = log.read_dry_run(output.stderr)
        if facts.compute_mib is not None and _AFTER_THE_SIZES.search(output.stderr):
            return _reported_places(facts, output.stdout, estimate)
        if facts.cause and facts.outcome == "fatal" and facts.cause != UNKNOWN_ERROR.name:
            raise Failure(facts.cause, str(facts.summary), facts.fix, said=facts.said)
        said = facts.said or clean_log_line(output.last_line)
        if output.exit_code and not _LAST_WORDS_OF_ANY_ABORT.search(said):
            break  # the tool gave a reason, so another try would end the same way
    hint = "Correct what it names. If the server itself takes these flags, launch with --force."
    raise Failure(Cause.DRY_RUN_FAILED, "its dry run gave no sizes", hint, said=said)


def _reported_places(facts: LogFacts, printed: str, estimate: Sizing) -> Places:
    """Return the sizes of a dry run, from its log and from the totals that it printed for each device."""
    compute: Places = {}
    for buffer, mib in facts.by_device["compute"].items():  # b9222 doubles the printed figure, so we use the log's
        compute = summed(compute, {devices.pool_of(buffer): {"compute": mib}})
    cache_mib = {"kv": sum(facts.kv_parts_mib), "state": facts.state_mib or 0}
    totals = _DEVICE_TOTALS.findall(printed)
    if not totals:  # an older tool does not say how it divides the model
        places = summed({HOST: {"weights": estimate.weights_mib, **cache_mib}}, compute)
        if list(compute) == [HOST]:
            return places
        return _arranged_like(places, estimate)
    weights = []
    context_mib = {}
    for device, printed_model, printed_context in totals:
        pool = devices.pool_of(device)
        weights.append({pool: {"weights": _unrounded(printed_model)}})
        context_mib[pool] = _unrounded(printed_context)
    caches = [spread(mib, part, context_mib) for part, mib in cache_mib.items()]
    places = summed(*weights, *caches, compute)
    return {pool: parts for pool, parts in places.items() if not devices.is_remote(pool)}


def _unrounded(printed_mib: str) -> float:
    """Return the best guess at a size that the tool rounded down to whole MiB, which is the middle of that step."""
    whole_mib = int(printed_mib)
    if whole_mib == 0:
        return 0
    return whole_mib + 0.5
