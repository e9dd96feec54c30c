"""Size all that one llama-server holds: the model, its drafter, its projector, its adapters, and what grows later.

Where the pin has llama-fit-params, the figures of each model come from a dry run of that tool, and otherwise from the
formula.
"""

import re

from msgspec import Struct
from msgspec.structs import replace

from orchestrator.causes import Cause
from orchestrator.engines.flags import Flag, Flags
from orchestrator.engines.llama_cpp import devices, drafters
from orchestrator.engines.llama_cpp.argv import gpu_layers_of, switch_of
from orchestrator.engines.llama_cpp.devices import ALL_CARDS, Placement
from orchestrator.engines.llama_cpp.dry_run import Report, arranged_like, dry_run, has_dry_run
from orchestrator.engines.llama_cpp.flag_table import Trait, is_on, is_unsized, names_with
from orchestrator.engines.llama_cpp.formula import F32_BYTES, layout_of, size_by_formula, vocabulary_size
from orchestrator.engines.llama_cpp.implied import adapters_mib, unsized_files
from orchestrator.engines.llama_cpp.install import FIT_TOOL, build_of
from orchestrator.engines.llama_cpp.saved import as_obeyed, checkpoints_mib
from orchestrator.engines.pins.store import Installation
from orchestrator.engines.sizing import (
    DEFAULT_PROMPT_CACHE_MIB,
    NO_GPU,
    Places,
    Sizing,
    need_in,
    shares,
    spread,
    summed,
)
from orchestrator.errors import BadInput, Failure
from orchestrator.host.box import Box
from orchestrator.host.memory import HOST
from orchestrator.host.ports import is_loopback
from orchestrator.registry.schema import VECTOR_KINDS, Entry
from orchestrator.units import MIB, format_mib
from orchestrator.weights.convert import planned_header
from orchestrator.weights.files import Bundle, Weights
from orchestrator.weights.gguf_header import Header
from orchestrator.weights.read import whole_header

# These counts of a header decide how long our loops and lists are.
_LAYER_COUNTS = ("block_count", "nextn_predict_layers", "attention.shared_kv_layers")
_MOST_LAYERS = 4096  # the deepest models have a few hundred
_OTHER_COUNTS = ("context_length", "expert_count", "expert_used_count", "full_attention_interval")

_MAIN = "model"
_DRAFT = "draft model"
_DEFAULT_DRAFT_TOKENS = 3
_CANNOT_LOAD_ALONE = re.compile(r"requires ctx_other|\btarget\b")  # how the engine refuses a head with no target

# An allowance: the dry run does not load projectors, and public logs show 38 to 108 MiB.
_PROJECTOR_COMPUTE_MIB = 512
_IMAGE_TOKEN_FLAGS = ("--image-min-tokens", "--image-max-tokens", "--mtmd-batch-max-tokens")
_USUAL_IMAGE_TOKENS = 1024  # the allowance grows in proportion for an image of more

_LOOKUP_TABLE = "per_layer_token_embd.weight"  # only a few of its rows are read for each token
_LAZY_ARCHITECTURES = ("gemma4", "qwen4exp")
_LEAST_LAZY_MIB = 4096

_WORKER_FLOOR_MIB = 1024
# With these an override changes no size, or only the context that a request may have.
_HARMLESS_OVERRIDE = re.compile(r"(?:tokenizer\.|general\.name|[\w-]+\.rope\.(?:scaling|freq))")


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
        speculation = self._size_speculation(bundle.draft, header, main)
        adapters = spread(adapters_mib(self.entry, self.flags), "adapters", shares(main.places, "weights"))
        build = build_of(self.installation)
        unsized = unsized_files(self.entry, self.flags, bundle.paths, build)
        sizing = replace(
            main,
            unknowns=(*main.unknowns, *unsized, *speculation.unknowns, *self._unsized_flags(main)),
            unsized_mib=main.unsized_mib + sum(unsized.values()),
            notes=(*self._notes(header), *main.notes, *speculation.notes),
            checkpoints_mib=checkpoints_mib(header, draft_header_of(bundle), self.flags, build, main.state_mib or 0),
            floor_mib=self.entry.memory_floor_mib,
            shortfall=main.shortfall or speculation.shortfall or self._missing_gpu(main),
        )
        beside = [speculation.places, adapters, self._projector_places(bundle.projector), self._sampler_places(header)]
        sizing = sizing.placed(main.places, *beside)
        if any(map(devices.is_remote, sizing.places)):
            sizing = self._with_workers_judged(sizing)
        return self._with_prompt_cache(sizing)

    # One model

    def _size_model(self, weights: Weights, flags: Flags, role: str) -> Sizing:
        """Return the sizing of the main model or of the drafter, by a dry run where one is possible."""
        header = header_of(weights)
        flags = as_obeyed(flags, build_of(self.installation))
        estimate = size_by_formula(header, flags, self.box.cards)
        report = self._dry_run(weights, flags, estimate, role)
        if report is None and "--rpc" in flags:
            return _beside_rpc_workers(estimate)
        sizing = estimate
        if report:
            sizing = self._sizing_in(report, estimate, header, flags)
        if report and role == _MAIN and drafters.asks_for_mtp(flags):
            placement = Placement(flags, header.get("block_count", 0), self.box.cards)
            sizing = sizing.placed(sizing.places, drafters.tensor_places(header, report.skipped_tensors, placement))
        return self._without_table_on_disk(sizing, header, flags)

    def _dry_run(self, weights: Weights, flags: Flags, estimate: Sizing, role: str) -> Report | None:
        """Return the engine's report, or None if it cannot give one. Raise if it refuses the weights."""
        installation = self.installation
        if not (installation and has_dry_run(installation) and weights.format == "gguf"):
            return None
        try:
            return dry_run(self.entry, installation, weights, flags, estimate)
        except Failure as error:
            if _is_harmless(error, role):
                return None
            refusal = f'engine "{self.entry.engine_spec.name}" refuses its {role}: {error.message}'
            message = f"{self.entry.name} cannot start: {refusal}."
            raise Failure(error.cause, message, error.hint, said=error.said) from None

    def _sizing_in(self, report: Report, estimate: Sizing, header: Header, flags: Flags) -> Sizing:
        """Return `estimate` with the engine's own figures in it, in this box's pools."""
        sizing = replace(estimate, method="engine", unknowns=(), shortfall=None, kv_mib=0, state_mib=0).placed(
            report.places
        )
        if self.box.cards and self.box.planned:
            return sizing.placed(arranged_like(sizing.places, estimate))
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

    def _without_table_on_disk(self, sizing: Sizing, header: Header, flags: Flags) -> Sizing:
        """Return a sizing without the model's lookup table, if that is sure to be read from its file as needed."""
        table_mib = sum(tensor.size_bytes for tensor in header.tensors if tensor.name == _LOOKUP_TABLE) / MIB
        if not table_mib:
            return sizing
        mode = _load_mode(flags, has_auto=build_of(self.installation).takes("--load-mode"))
        is_lazy = mode in ("mmap", "auto") and self._reads_lazily(header, flags, table_mib)
        is_only_mapped = mode == "mmap" and Placement(flags, 0, ()).overridden(_LOOKUP_TABLE) == HOST
        if not (is_lazy or is_only_mapped):
            return sizing
        note = f"a lookup table of {format_mib(table_mib)} is read from the disk as it is needed, and is not counted"
        sizing = replace(sizing, on_disk_mib=table_mib, notes=(*sizing.notes, note))
        return sizing.placed(sizing.places, {HOST: {"weights": -table_mib}})

    def _reads_lazily(self, header: Header, flags: Flags, table_mib: float) -> bool:
        if header.architecture not in _LAZY_ARCHITECTURES or not build_of(self.installation).takes("--lazy-mode"):
            return False
        mode = flags.get("--lazy-mode") or "auto"
        if mode != "auto":
            return mode == "on"
        # The default is off with an integrated GPU, which a box with no cards may have.
        has_only_discrete_cards = bool(self.box.cards) and all(card.own_mib is None for card in self.box.cards)
        return has_only_discrete_cards and table_mib > _LEAST_LAZY_MIB

    # Speculation

    def _size_speculation(self, weights: Weights | None, main_header: Header, main: Sizing) -> Sizing:
        """Return all that speculation adds, as the part "draft"."""
        added = Sizing(method=main.method)
        places = []
        has_a_head = drafters.asks_for_mtp(self.flags)
        if weights:
            header = header_of(weights)
            added = self._size_drafter(weights, header, main)
            has_a_head |= drafters.is_head(header) or drafters.is_mtp_file(header)
            places = [{pool: {"draft": need_in(added.places, pool)}} for pool in added.places]
        if drafters.asks_for_mtp(self.flags) and not (weights and header_of(weights).get("nextn_predict_layers")):
            places.append(self._own_mtp_places(main_header, main))
        if has_a_head:
            places.append(drafters.rollback_places(main, self._draft_tokens()))
        return replace(added, places=summed(*places))

    def _size_drafter(self, weights: Weights, header: Header, main: Sizing) -> Sizing:
        flags = drafters.own_flags(self.flags, main.ctx_size)
        if drafters.is_mtp_file(header):
            return self._size_mtp_file(weights, header, flags, main)
        draft = self._size_model(weights, flags, _DRAFT)
        if not drafters.is_head(header) or not draft.unknowns:
            return draft
        allowance_mib = drafters.head_allowance_mib(header, layout_of(flags, header).ctx_size, main)
        allowance = spread(allowance_mib, "compute", shares(draft.places, "weights"))
        amount = format_mib(allowance_mib)
        note = f"the drafter cannot load alone, so it counts as its weights and an allowance of {amount}"
        return replace(draft, unknowns=(), notes=(note,)).placed(draft.places, allowance)

    def _size_mtp_file(self, weights: Weights, header: Header, flags: Flags, main: Sizing) -> Sizing:
        """Return the sizing of MTP layers that have a file of their own, whose header describes the whole model."""
        estimate = size_by_formula(header, flags, self.box.cards)
        if header.get("block_count") == header.get("nextn_predict_layers"):
            self._dry_run(weights, flags, estimate, _DRAFT)  # it is an architecture of its own, which a build may lack
        own_weights = spread(estimate.weights_mib, "weights", shares(estimate.places, "weights"))
        placement = Placement(flags, header.get("block_count"), self.box.cards)
        return Sizing(method="formula").placed(own_weights, drafters.mtp_context_places(header, flags, placement, main))

    def _own_mtp_places(self, header: Header, main: Sizing) -> Places:
        """Return the context that the model's own MTP layers run in. Raise if it has none."""
        if not header.get("nextn_predict_layers"):
            message = f"{self.entry.name} cannot start: its weights have no multi-token-prediction head."
            raise BadInput(Cause.UNSUPPORTED_SPECULATION, message, 'Use a GGUF that keeps it, or method = "ngram".')
        placement = Placement(self.flags, header.get("block_count"), self.box.cards)
        return drafters.mtp_context_places(header, drafters.own_flags(self.flags, main.ctx_size), placement, main)

    def _draft_tokens(self) -> int:
        flag = "--spec-draft-n-max"
        return self.flags.number(flag) or build_of(self.installation).default_of(flag) or _DEFAULT_DRAFT_TOKENS

    # The rest of the server

    def _projector_places(self, weights: Weights | None) -> Places:
        if weights is None:
            return {}
        image_tokens = max(_USUAL_IMAGE_TOKENS, *(self.flags.number(name) or 0 for name in _IMAGE_TOKEN_FLAGS))
        compute_mib = _PROJECTOR_COMPUTE_MIB * image_tokens / _USUAL_IMAGE_TOKENS
        return {self._projector_pool(): {"projector": weights.size_bytes / MIB + compute_mib}}

    def _projector_pool(self) -> str:
        device = self.flags.get("--mmproj-device")
        if not self.box.cards or device == "none" or is_on(self.flags, "--no-mmproj-offload"):
            return HOST
        if device:
            return device
        chosen = Placement(self.flags, 0, self.box.cards).cards
        if chosen and "-dev" in self.flags and build_of(self.installation).takes("--mmproj-device"):
            return chosen[0]
        return self.box.cards[0].name  # even where the model itself uses no GPU

    def _sampler_places(self, header: Header) -> Places:
        """Return the four figures for each slot and each token of the vocabulary that --backend-sampling keeps."""
        if "--backend-sampling" not in self.flags:
            return {}
        values = 4 * layout_of(self.flags, header).slots * vocabulary_size(header)
        return {HOST: {"compute": values * F32_BYTES / MIB}}

    def _with_workers_judged(self, sizing: Sizing) -> Sizing:
        """Return the part of a sizing that is on this machine, once each RPC worker's share has been judged.

        A worker's memory is known only from what it tells the engine. If one runs on this machine, all count here too.
        """
        addresses = self.flags.get("--rpc") or ""
        free_mib = devices.free_on_workers(self.entry, addresses, self.installation)
        on_workers = {pool: parts for pool, parts in sizing.places.items() if devices.is_remote(pool)}
        for worker in on_workers:
            need_mib = need_in(on_workers, worker)
            if worker not in free_mib:
                unknown = f"the memory of {worker}, which must hold {format_mib(need_mib)}"
                sizing = replace(sizing, unknowns=(*sizing.unknowns, unknown))
                continue
            share = f"needs {format_mib(need_mib)} of the {format_mib(free_mib[worker])} that {worker} reports free"
            if free_mib[worker] - need_mib < _WORKER_FLOOR_MIB:
                sizing = replace(sizing, shortfall=f"{share}, and {format_mib(_WORKER_FLOOR_MIB)} must stay free")
            else:
                sizing = replace(sizing, notes=(*sizing.notes, f"it also {share}"))

        here = [{pool: parts} for pool, parts in sizing.places.items() if pool not in on_workers]
        if any(is_loopback(address.rpartition(":")[0]) for address in addresses.split(",")):
            here += [{HOST: parts} for parts in on_workers.values()]
        return replace(sizing, uses_workers=True).placed(*here)

    def _with_prompt_cache(self, sizing: Sizing) -> Sizing:
        cap_mib = self.flags.number("--cache-ram")
        if self.entry.kind in VECTOR_KINDS or not build_of(self.installation).takes("--cache-ram"):
            return sizing
        if cap_mib is None:
            return replace(sizing, prompt_cache_mib=DEFAULT_PROMPT_CACHE_MIB)
        return replace(sizing, prompt_cache_mib=max(cap_mib, 0), has_unlimited_growth=cap_mib < 0)

    def _unsized_flags(self, main: Sizing) -> list[str]:
        """Return a description of each flag that may change the memory, and that no dry run was given."""
        names = []
        for flag in self.flags.items:
            was_dry_run = main.method == "engine" and build_of(self.installation, FIT_TOOL).takes(flag.words[0])
            if is_unsized(flag.name) and not was_dry_run and not self._is_a_harmless_override(flag):
                names.append(flag.name)
        return [f"whatever {name} adds" for name in dict.fromkeys(names)]

    def _is_a_harmless_override(self, flag: Flag) -> bool:
        if flag.name != "--override-kv":
            return False
        for override in flag.value.split(","):
            only_lifts_the_cap = ".context_length=" in override and self.flags.number("-c")
            if not (only_lifts_the_cap or _HARMLESS_OVERRIDE.match(override)):
                return False
        return True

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
            return NO_GPU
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
        asked = min(asked, self.flags.number("--kv-unified-per-slot") or asked)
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
    hint = "Download it again, or check that it is the right file."
    for key in _LAYER_COUNTS:
        count = header.get(key, 0)
        if not (isinstance(count, int) and 0 <= count <= _MOST_LAYERS):
            message = f"{weights.label} claims {count!r:.40} layers in {key}; a model has from 0 to {_MOST_LAYERS:,}."
            raise BadInput(cause, message, hint)
    for key in _OTHER_COUNTS:
        if not isinstance(header.get(key, 0), int):
            raise BadInput(cause, f"{weights.label} has {header.get(key)!r:.40} for its {key}, not a number.", hint)
    return header


def draft_header_of(bundle: Bundle) -> Header | None:
    return header_of(bundle.draft) if bundle.draft else None


def _is_harmless(error: Failure, role: str) -> bool:
    """Return True if a dry run failed in a way that says nothing against the real load."""
    if error.cause == Cause.OUT_OF_MEMORY:
        return True  # the dry run really allocates recurrent state, and the formula can judge that
    if role != _DRAFT or error.cause != Cause.DRY_RUN_FAILED:
        return False
    return bool(_CANNOT_LOAD_ALONE.search(error.said or ""))


def _load_mode(flags: Flags, has_auto: bool) -> str:
    """Return the value of --load-mode that these flags amount to. A build with no `auto` maps the file by default."""
    if "--mlock" in flags or "--direct-io" in flags:
        return "none"
    flag = flags.find("--load-mode")
    if flag is None:
        return "auto" if has_auto else "mmap"
    if flag.value:
        return flag.value
    return "mmap" if flag.words[0] == "--mmap" else "none"


def _beside_rpc_workers(estimate: Sizing) -> Sizing:
    """Return only the compute buffers of an estimate, since the formula cannot tell what the workers take."""
    unknowns = (*estimate.unknowns, "this machine's share beside its RPC workers")
    compute = {pool: {"compute": mib} for pool, mib in shares(estimate.places, "compute").items()}
    lower_bound = replace(estimate, kv_mib=None, state_mib=None, unknowns=unknowns, unsized_mib=estimate.weights_mib)
    return lower_bound.placed(compute)
