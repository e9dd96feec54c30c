"""Size what speculation adds to a model, where no dry run can: the heads that draft from inside their target."""

from orchestrator.engines.flags import Flags
from orchestrator.engines.llama_cpp.argv import speculation_types_of
from orchestrator.engines.llama_cpp.devices import Placement
from orchestrator.engines.llama_cpp.flag_table import DRAFTERS_FLAGS
from orchestrator.engines.llama_cpp.formula import dense_kv_mib, layout_of, mtp_cache_mib
from orchestrator.engines.sizing import Places, Sizing, shares, spread, summed
from orchestrator.units import MIB
from orchestrator.weights.gguf_header import Header

_HEADS = ("dflash", "eagle3")  # architectures that load only beside the model that they draft for
_HEAD_SPARE_MIB = 1024


def asks_for_mtp(flags: Flags) -> bool:
    """Return True if multi-token prediction is among the types of speculation, which the engine adds up."""
    return any("mtp" in spec_type for spec_type in speculation_types_of(flags))


def is_head(header: Header) -> bool:
    """Return True for a drafter, such as DSpark's or EAGLE-3's, that reads its target's hidden states."""
    return header.architecture in _HEADS


def is_mtp_file(header: Header) -> bool:
    """Return True for a file that holds a model's MTP layers without its other layers."""
    first_mtp_layer = header.get("block_count", 0) - header.get("nextn_predict_layers", 0)
    has_other_layers = first_mtp_layer > 0 and any(tensor.name.startswith("blk.0.") for tensor in header.tensors)
    return bool(header.get("nextn_predict_layers")) and not has_other_layers and not is_head(header)


def own_flags(flags: Flags, ctx_size: int | None) -> Flags:
    """Return the flags that would load the drafter as a model of its own, so that its -ctkd becomes -ctk."""
    own_words = []
    for flag in flags.items:
        if flag.name in DRAFTERS_FLAGS:
            own_words += [DRAFTERS_FLAGS[flag.name], *flag.words[1:]]
    not_inherited = {*DRAFTERS_FLAGS.values(), "--n-cpu-ffn", "--moe-cache-mib", "--spec-type", "-md"} - {"-ub"}
    return flags.without(*not_inherited).then("-c", ctx_size or 0).then(*own_words)


def head_allowance_mib(header: Header, ctx_size: int, main: Sizing) -> float:
    """Return what a head may need beside its weights: a full f16 cache, its target's compute buffers, and a margin."""
    cells = min(header.get("attention.sliding_window") or ctx_size, ctx_size)
    main_compute_mib = max(shares(main.places, "compute").values(), default=0)
    return _HEAD_SPARE_MIB + dense_kv_mib(header, cells) + main_compute_mib


def rollback_places(main: Sizing, draft_tokens: int) -> Places:
    """Return the copies of its recurrent state that a model keeps, one for each token that a head may draft."""
    return spread((main.state_mib or 0) * draft_tokens, "draft", shares(main.places, "state"))


def mtp_context_places(header: Header, flags: Flags, placement: Placement, main: Sizing) -> Places:
    """Return the second context that MTP runs in: a cache for its own layers, and compute buffers like the model's."""
    layers = header.get("block_count")
    mtp_layers = header.get("nextn_predict_layers")
    cache_mib = mtp_cache_mib(header, flags, layout_of(flags, header))
    if cache_mib is None:  # only the engine knows this architecture, so take each layer to cost what the model's do
        cached_layers = max((layers - mtp_layers) // header.get("full_attention_interval", 1), 1)
        cache_mib = (main.kv_mib or 0) * mtp_layers / cached_layers
    compute = spread(main.compute_mib or 0, "draft", shares(main.places, "compute"))
    return summed(compute, {placement.cache(layers - 1): {"draft": cache_mib}})


def tensor_places(header: Header, names: frozenset[str], placement: Placement) -> Places:
    """Return the weights of these tensors, which only MTP loads."""
    places = []
    for tensor in header.tensors:
        if tensor.name in names:
            places.append({placement.tensor(tensor.name): {"draft": tensor.size_bytes / MIB}})
    return summed(*places)
