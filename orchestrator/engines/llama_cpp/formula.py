"""Work out by arithmetic what llama.cpp allocates, for an engine that is not installed or for another box."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress

from msgspec import Struct
from msgspec.structs import replace

from orchestrator.engines.flags import Flags
from orchestrator.engines.llama_cpp.argv import (
    DEFAULT_BATCH,
    DEFAULT_UBATCH,
    kv_types_of,
    may_use_flash_attention,
    slots_of,
)
from orchestrator.engines.llama_cpp.devices import Placement
from orchestrator.engines.llama_cpp.flag_table import Trait, names_with
from orchestrator.engines.sizing import Places, Sizing, batch_or_window_tokens, shares, spread, summed
from orchestrator.host.memory import HOST, Pool
from orchestrator.units import MIB, round_up
from orchestrator.weights.gguf_header import Header, Tensor

_DEFAULT_SLOTS = 4
_CELL_PADDING = 256
_PIPELINE_COPIES = 4  # of the inputs, when the layers are divided between cards
F32_BYTES = 4
_F16_BYTES = 2
_BYTES_PER_VALUE = {
    "f32": F32_BYTES,
    "f16": _F16_BYTES,
    "bf16": 2,
    # A quantised type stores a block of 32 values in so many bytes.
    "q8_0": 34 / 32,
    "q5_1": 24 / 32,
    "q5_0": 22 / 32,
    "q4_1": 20 / 32,
    "q4_0": 18 / 32,
    "iq4_nl": 18 / 32,
}

# These are the architectures whose cache layout is known. A guess at another's can be several times off.
_DENSE = {
    *("llama", "mistral3", "phi3", "gemma", "smollm3", "seed_oss", "minimax-m2", "deepseek2"),
    *("qwen2", "qwen2moe", "qwen2vl", "qwen3", "qwen3moe", "qwen3vl", "qwen3vlmoe"),
    *("glm4", "glm4moe", "granite", "granitemoe"),
}
_SLIDING_PERIOD = {"gpt-oss": 2, "gemma2": 2, "cohere2": 4, "gemma3": 6, "gemma4": 6}  # one layer in so many is full
_DELTA_NET = {"qwen3next", "qwen35", "qwen35moe"}
_NEMOTRON = {"nemotron_h", "nemotron_h_moe"}
_MAMBA = {"mamba", "mamba2", "jamba", "granitehybrid"}
_ENCODERS = {"bert", "nomic-bert", "modern-bert"}
_DEEPSEEK4 = "deepseek4"
_GEMMA4_ASSISTANT = "gemma4-assistant"
_KNOWN_ARCHITECTURES = {*_DENSE, *_SLIDING_PERIOD, *_DELTA_NET, *_NEMOTRON, *_MAMBA, *_ENCODERS, _DEEPSEEK4}

# These errors mean that the header lacks a key that it should have, or has nonsense in it.
_BAD_HEADER = (TypeError, ValueError, IndexError, ArithmeticError)

# A compressed layer of DeepSeek V4 keeps one key for so many tokens.
_CSA_RATIO = 4
_HCA_RATIO = 128


class Layout(Struct, frozen=True):
    """A Layout tells how the server divides its context between its slots."""

    ctx_size: int
    slots: int
    is_shared: bool  # whether the slots share one cache
    ubatch: int

    @property
    def streams(self) -> int:
        """Return the number of separate caches."""
        return 1 if self.is_shared else self.slots

    @property
    def cells(self) -> int:
        """Return how many tokens each stream holds."""
        return round_up(self.ctx_size // self.streams, _CELL_PADDING)


class _CacheOptions(Struct, frozen=True):
    """This holds what the flags say about the cache of every layer."""

    layout: Layout
    key_bytes: float  # for one number of a key
    value_bytes: float  # for one number of a value
    swa_full: bool  # whether a sliding-window layer keeps the whole context


class _LayerCache(Struct, frozen=True):
    """This holds what one layer keeps for all the slots."""

    kv_bytes: float = 0
    state_bytes: float = 0
    is_irreversible: bool = False  # whether going back in a conversation needs a checkpoint
    token_bytes: float = 0  # for each token, in a layer that sees the whole context
    window_token_bytes: float = 0  # for each token, in a sliding window
    compressed_bytes: float = 0  # one slot's compressed cache


class Footprint(Struct, frozen=True, kw_only=True):
    """A Footprint is what all the layers of a model keep of one conversation. The sizes are those of `_LayerCache`."""

    layers: int
    token_bytes: float
    window_token_bytes: float
    compressed_bytes: float
    state_bytes: float
    window: int  # in tokens, or 0 if no layer slides
    window_cells: int  # how many tokens a sliding layer has room for
    has_checkpoints: bool


def layout_of(flags: Flags, header: Header) -> Layout:
    slots, is_shared = slots_of(flags)
    slots = slots or _DEFAULT_SLOTS
    ctx_size = _asked_context(flags) or header.get("context_length") or _CELL_PADDING
    ubatch = min(flags.number("-ub") or DEFAULT_UBATCH, flags.number("-b") or DEFAULT_BATCH, ctx_size)
    if is_shared and header.architecture == _DEEPSEEK4:  # it gives every slot a whole cache even so
        return Layout(ctx_size * slots, slots, is_shared=False, ubatch=ubatch)
    return Layout(round_up(ctx_size, _CELL_PADDING), slots, is_shared=is_shared and slots > 1, ubatch=ubatch)


def size_by_formula(header: Header, flags: Flags, cards: Sequence[Pool] = ()) -> Sizing:
    """Return the memory that one model needs with these flags. What cannot be worked out is among the `unknowns`."""
    layout = layout_of(flags, header)
    placement = Placement(flags, header.get("block_count") or 0, cards)
    weights = _weight_places(header, placement)
    expert_cache = _expert_cache_places(header, flags, placement)
    compute: Places = {}
    caches = None
    if header.architecture in _KNOWN_ARCHITECTURES:
        with suppress(*_BAD_HEADER):
            compute = _compute_places(header, flags, layout, placement)
            caches = _layer_caches(header, flags, layout)

    active_bytes = _active_bytes(header, placement)
    native_ctx = header.get("context_length")
    request_ctx = _request_context(flags, layout, native_ctx)
    may_reread = caches is None or any(cache.is_irreversible for cache in caches)
    sizing = Sizing(
        method="formula",
        unknowns=_unknown_kv_types(header, flags),
        shortfall=_refusal(header, flags),
        ctx_size=_asked_context(flags) or native_ctx,
        native_ctx=native_ctx,
        request_ctx=request_ctx,
        shares_ctx=layout.is_shared and layout.slots * (request_ctx or 0) > layout.ctx_size,
        layers=header.get("block_count"),
        has_experts=any(map(_is_expert, header.tensors)),
        active_bytes=round(sum(active_bytes.values())),
        active_host_bytes=round(active_bytes.get(HOST, 0)) if cards else 0,
        reread_tokens=layout.ubatch if may_reread else None,
        span_tokens=batch_or_window_tokens(layout.ubatch, header.get("attention.sliding_window"), native_ctx),
    )
    if caches is None:
        unknowns = (*sizing.unknowns, f"the caches of the architecture {header.architecture}")
        return replace(sizing, unknowns=unknowns).placed(weights, compute, expert_cache)
    sizing = replace(sizing, kv_mib=0, state_mib=0)
    return sizing.placed(weights, compute, _cache_places(caches, placement), expert_cache)


def footprint_of(header: Header, flags: Flags) -> Footprint | None:
    """Return what a model keeps of one conversation, or None if its architecture or its KV type is not known."""
    if header.architecture not in _KNOWN_ARCHITECTURES or _unknown_kv_types(header, flags):
        return None
    layout = layout_of(flags, header)
    try:
        caches = _layer_caches(header, flags, layout)
    except _BAD_HEADER:
        return None
    window_token_bytes = sum(cache.window_token_bytes for cache in caches)
    window = 0
    window_cells = 0
    if window_token_bytes:
        window = _number(header, "attention.sliding_window")
        window_cells = _window_cells(header, _cache_options(flags, layout))
    return Footprint(
        layers=len(caches),
        token_bytes=sum(cache.token_bytes for cache in caches),
        window_token_bytes=window_token_bytes,
        compressed_bytes=sum(cache.compressed_bytes for cache in caches),
        state_bytes=sum(cache.state_bytes for cache in caches) / layout.slots,
        window=window,
        window_cells=window_cells,
        has_checkpoints=any(cache.is_irreversible for cache in caches),
    )


def rough_footprint(header: Header, flags: Flags, state_mib: float = 0) -> Footprint:
    """Return a footprint that errs high, for a model that has no `footprint_of`, and this state for all its slots.

    If the header names a window that is shorter than the model's own context, then every layer is taken to slide.
    """
    layout = layout_of(flags, header)
    options = _cache_options(flags, layout)
    token_bytes = 0.0
    window = 0
    with suppress(*_BAD_HEADER):
        token_bytes = dense_kv_mib(header, 1) * MIB
        if 0 < _number(header, "attention.sliding_window", 0) < _number(header, "context_length"):
            window = _number(header, "attention.sliding_window")
    return Footprint(
        layers=header.get("block_count", 0),
        token_bytes=0 if window else token_bytes,
        window_token_bytes=token_bytes if window else 0,
        compressed_bytes=0,
        state_bytes=state_mib * MIB / layout.slots,
        window=window,
        window_cells=_window_cells(header, options) if window else 0,
        has_checkpoints=bool(state_mib or (window and not options.swa_full)),
    )


def _refusal(header: Header, flags: Flags) -> str | None:
    """Return why the engine would refuse these flags for this model, where that is sure, as a clause after "it"."""
    _, value_type = kv_types_of(flags)
    if "q" in value_type and not may_use_flash_attention(flags):
        return "has a quantised V cache, which needs flash attention"
    if flags.number("--moe-cache-mib") and not any(map(_is_expert, header.tensors)):
        return "has no experts for --moe-cache-mib to hold"
    return None


def dense_kv_mib(header: Header, cells: int) -> float:
    """Return the most that a small model could cache: an f16 key and value for every head of every layer."""
    heads = _largest(header, "attention.head_count_kv") or _largest(header, "attention.head_count")
    if not heads:
        return 0
    cell_bytes = heads * (_head_size(header, "key") + _head_size(header, "value")) * _F16_BYTES
    return _number(header, "block_count", 1) * cell_bytes * cells / MIB


def mtp_cache_mib(header: Header, flags: Flags, layout: Layout) -> float | None:
    """Return the cache of a model's MTP layers, each of which attends to the whole context, or None if not known."""
    if header.architecture == _GEMMA4_ASSISTANT:  # it reads its target's cache
        return 0
    if header.architecture not in {*_DENSE, *_DELTA_NET} or _unknown_kv_types(header, flags):
        return None
    key_type, value_type = kv_types_of(flags)
    with suppress(TypeError, ValueError, ArithmeticError):
        head_bytes = _head_size(header, "key") * _BYTES_PER_VALUE[key_type]
        if not _caches_only_keys(header):
            head_bytes += _head_size(header, "value") * _BYTES_PER_VALUE[value_type]
        heads = _largest(header, "attention.head_count_kv") or _largest(header, "attention.head_count")
        return _number(header, "nextn_predict_layers") * heads * head_bytes * layout.cells * layout.streams / MIB
    return None


# The weights


def _weight_places(header: Header, placement: Placement) -> Places:
    bytes_by_pool: Counter[str] = Counter()
    for tensor in header.tensors:
        bytes_by_pool[placement.tensor(tensor.name)] += tensor.size_bytes
    if tied := _tied_embedding(header):
        output_pool = placement.tensor(tied.name, as_output=True)
        if output_pool != placement.tensor(tied.name):  # then the output's pool holds a second copy
            bytes_by_pool[output_pool] += tied.size_bytes
    return {pool: {"weights": size_bytes / MIB} for pool, size_bytes in bytes_by_pool.items()}


def _expert_cache_places(header: Header, flags: Flags, placement: Placement) -> Places:
    """Return the copies of the host's experts that --moe-cache-mib keeps on the cards.

    With no cards, a GPU may still share the host's memory, and then the copies are there too.
    """
    budget_mib = flags.number("--moe-cache-mib")
    if not budget_mib:
        return {}
    experts_mib: dict[str, float] = defaultdict(float)  # by the pool that computes their layer
    for tensor in header.tensors:
        if _is_expert(tensor) and placement.tensor(tensor.name) == HOST:
            experts_mib[placement.layer_of(tensor.name)] += tensor.size_bytes / MIB
    proportions = {card: share for card, share in placement.proportions.items() if card in experts_mib}
    budgets = shares(spread(budget_mib, "expert_cache", proportions), "expert_cache")
    if placement.cards:
        budgets.pop(HOST, None)  # no card computes a layer whose experts are on the host
    return {pool: {"expert_cache": min(mib, experts_mib[pool])} for pool, mib in budgets.items()}


def _active_bytes(header: Header, placement: Placement) -> dict[str, float]:
    """Return how much is read from each pool for one token."""
    share_of_experts = header.get("expert_used_count", 1) / (header.get("expert_count") or 1)
    tied = _tied_embedding(header)
    bytes_by_pool: dict[str, float] = defaultdict(float)
    for tensor in header.tensors:
        is_output = tensor is tied
        if "token_embd" in tensor.name and not is_output:  # an embedding is only looked up
            continue
        pool = placement.tensor(tensor.name, as_output=is_output)
        if _is_expert(tensor):
            bytes_by_pool[pool] += tensor.size_bytes * share_of_experts
        else:
            bytes_by_pool[pool] += tensor.size_bytes
    return bytes_by_pool


def _is_expert(tensor: Tensor) -> bool:
    return "_exps" in tensor.name


def _tied_embedding(header: Header) -> Tensor | None:
    """Return the embedding if the model uses it as its output too."""
    if _tensor_named(header, "output.weight"):
        return None
    return _tensor_named(header, "token_embd.weight")


# The caches


def _asked_context(flags: Flags) -> int | None:
    """Return the context of all the slots together, or None if it is left to be the model's own."""
    slots, _ = slots_of(flags)
    per_slot = flags.number("--kv-unified-per-slot")
    if per_slot and "-c" not in flags:
        return per_slot * (slots or _DEFAULT_SLOTS)
    return flags.number("-c")


def _request_context(flags: Flags, layout: Layout, native_ctx: int | None) -> int | None:
    """Return the most tokens that one request gets, or None if neither the flags nor the header give a context."""
    if not (_asked_context(flags) or native_ctx):
        return None
    limits = [layout.cells, flags.number("--kv-unified-per-slot")]
    if not any(name in flags for name in names_with(Trait.EXTENDS_CONTEXT)):
        limits.append(native_ctx)
    return min(limit for limit in limits if limit is not None and limit > 0)


def _unknown_kv_types(header: Header, flags: Flags) -> tuple[str, ...]:
    key_type, value_type = kv_types_of(flags)
    types_in_use = [key_type]
    if not _caches_only_keys(header):
        types_in_use.append(value_type)
    return tuple(f"the KV type {name}" for name in types_in_use if name not in _BYTES_PER_VALUE)


def _cache_places(caches: list[_LayerCache], placement: Placement) -> Places:
    places = []
    for layer, cache in enumerate(caches):
        parts = {"kv": cache.kv_bytes / MIB, "state": cache.state_bytes / MIB}
        places.append({placement.cache(layer): parts})
    return summed(*places)


def _cache_options(flags: Flags, layout: Layout) -> _CacheOptions:
    key_type, value_type = kv_types_of(flags)
    return _CacheOptions(
        layout=layout,
        key_bytes=_BYTES_PER_VALUE.get(key_type, 0),
        value_bytes=_BYTES_PER_VALUE.get(value_type, 0),
        swa_full="--swa-full" in flags,
    )


def _layer_caches(header: Header, flags: Flags, layout: Layout) -> list[_LayerCache]:
    """Return the cache of each layer that keeps one of its own."""
    if header.architecture in _ENCODERS:
        return []
    options = _cache_options(flags, layout)
    layers = _number(header, "block_count") - _number(header, "nextn_predict_layers", 0)
    if header.architecture == _DEEPSEEK4:
        ratios = header.get("attention.compress_ratios")[:layers]
        return [_deepseek4_cache(header, ratio, options) for ratio in ratios]
    layers -= _number(header, "attention.shared_kv_layers", 0)
    return [_layer_cache(header, layer, options) for layer in range(layers)]


def _layer_cache(header: Header, layer: int, options: _CacheOptions) -> _LayerCache:
    kv_heads = _of_layer(header, "attention.head_count_kv", layer, header.get("attention.head_count", 0))
    if _is_recurrent(header, layer, kv_heads):
        return _recurrent_cache(header, options.layout)
    if not kv_heads:
        return _LayerCache()
    is_sliding = _is_sliding(header, layer)
    cell_bytes = kv_heads * _head_size(header, "key", is_sliding) * options.key_bytes
    if not _caches_only_keys(header):
        cell_bytes += kv_heads * _head_size(header, "value", is_sliding) * options.value_bytes
    layout = options.layout
    if not is_sliding:
        return _LayerCache(kv_bytes=cell_bytes * layout.cells * layout.streams, token_bytes=cell_bytes)
    return _LayerCache(
        kv_bytes=cell_bytes * _window_cells(header, options) * layout.streams,
        is_irreversible=not options.swa_full,
        window_token_bytes=cell_bytes,
    )


def _recurrent_cache(header: Header, layout: Layout) -> _LayerCache:
    inner_size = _number(header, "ssm.inner_size")
    state_size = _number(header, "ssm.state_size")
    channels = inner_size + 2 * _number(header, "ssm.group_count", 0) * state_size
    convolution_values = (_number(header, "ssm.conv_kernel") - 1) * channels
    slot_bytes = (convolution_values + state_size * inner_size) * F32_BYTES
    return _LayerCache(state_bytes=slot_bytes * layout.slots, is_irreversible=True)


def _deepseek4_cache(header: Header, ratio: int, options: _CacheOptions) -> _LayerCache:
    """Return the cache of a DeepSeek V4 layer with this ratio of compression.

    Every layer has a raw window. A compressed layer adds a cache and a compressor's state, and a layer that
    compresses by 4 also has an indexer with both.
    """
    layout = options.layout
    head_size = _number(header, "attention.key_length")
    cell_bytes = head_size * options.key_bytes
    compressed_bytes = 0.0
    state_bytes = 0
    if ratio in (_CSA_RATIO, _HCA_RATIO):
        width = head_size
        overlap = 1
        if ratio == _CSA_RATIO:
            width += _number(header, "attention.indexer.key_length")
            overlap = 2
        compressed_cells = round_up(layout.cells, ratio * _CELL_PADDING) // ratio
        compressed_bytes = compressed_cells * width * options.key_bytes
        state_bytes = (overlap * ratio) * (overlap * width) * 2 * F32_BYTES  # values and their scores
    return _LayerCache(
        kv_bytes=(_window_cells(header, options) * cell_bytes + compressed_bytes) * layout.slots,
        state_bytes=state_bytes * layout.slots,
        is_irreversible=True,
        window_token_bytes=cell_bytes,
        compressed_bytes=compressed_bytes,
    )


def _window_cells(header: Header, options: _CacheOptions) -> int:
    """Return how many tokens each stream of a sliding-window layer holds."""
    layout = options.layout
    if options.swa_full:
        return layout.cells
    slots_per_stream = layout.slots // layout.streams
    wanted = _number(header, "attention.sliding_window") * slots_per_stream + layout.ubatch
    return round_up(min(layout.cells, wanted), _CELL_PADDING)


def _caches_only_keys(header: Header) -> bool:
    """Return True for latent attention, which keeps one compressed vector for both the key and the value."""
    return header.architecture == _DEEPSEEK4 or header.get("attention.key_length_mla") is not None


def _is_recurrent(header: Header, layer: int, kv_heads: int) -> bool:
    if header.architecture in _DELTA_NET:
        return (layer + 1) % _number(header, "full_attention_interval", 4) != 0
    if header.architecture in _NEMOTRON:  # its recurrent layers have neither attention nor a feed-forward part
        return kv_heads == 0 and _of_layer(header, "feed_forward_length", layer) == 0
    return header.architecture in _MAMBA and kv_heads == 0


def _is_sliding(header: Header, layer: int) -> bool:
    if header.architecture not in _SLIDING_PERIOD or not header.get("attention.sliding_window"):
        return False
    pattern = header.get("attention.sliding_window_pattern", _SLIDING_PERIOD[header.architecture])
    if isinstance(pattern, list):
        return bool(pattern[layer])
    return bool((layer + 1) % pattern)


# The compute buffers


def _compute_places(header: Header, flags: Flags, layout: Layout, placement: Placement) -> Places:
    """Return an estimate of the compute buffers that errs high.

    Each holds the inputs, which live throughout, and the larger of the logits and one layer's activations.
    """
    mib_per_value = layout.ubatch * F32_BYTES / MIB
    input_mib = inputs_mib(header, layout)
    working_mib = max(vocabulary_size(header), _activation_values(header, flags, layout)) * mib_per_value
    if not placement.cards:
        compute_mib = input_mib + working_mib
        if tied := _tied_embedding(header):  # a GPU that shares the host's memory holds a second copy
            compute_mib += tied.size_bytes / MIB
        return {HOST: {"compute": compute_mib}}
    if len(placement.cards) > 1:
        input_mib *= _PIPELINE_COPIES
    in_each_pool = {pool: {"compute": input_mib + working_mib} for pool in (HOST, *placement.cards)}
    on_first_card = {placement.cards[0]: {"compute": _host_layer_copy_mib(header, layout, placement)}}
    return summed(in_each_pool, on_first_card)


def inputs_mib(header: Header, layout: Layout) -> float:
    """Return what the attention mask and the embeddings of one ubatch take."""
    width = _number(header, "embedding_length")
    mask = 1.5 * layout.cells  # once as f32 and once as f16
    if header.architecture == _DEEPSEEK4:
        mask = 4.5 * layout.cells / _CSA_RATIO  # a quarter as wide, but the indexer keeps scores beside it
        width *= _number(header, "hyper_connection.count", 4)
    looked_up = _number(header, "block_count") * _number(header, "embedding_length_per_layer_input", 0)
    return (mask + 8 * width + 4 * looked_up) * layout.ubatch * F32_BYTES / MIB


def _activation_values(header: Header, flags: Flags, layout: Layout) -> int:
    """Return how many f32 values one layer needs for one token."""
    expert_width = _number(header, "expert_feed_forward_length", 0) + _number(header, "embedding_length")
    experts = _number(header, "expert_used_count", 0) * expert_width
    recurrent = 2 * _number(header, "ssm.inner_size", 0)
    values = 4 * max(_largest(header, "feed_forward_length"), experts, recurrent)
    heads = _largest(header, "attention.head_count")
    if heads:
        values += 4 * heads * _head_size(header, "key")
    if not may_use_flash_attention(flags):  # then each head scores the whole context at once
        values += heads * layout.cells
    return values


def _host_layer_copy_mib(header: Header, layout: Layout, placement: Placement) -> float:
    """Return the size of the largest layer that stays on the host, with its cache.

    The first card computes long prompts for the host too, on a copy of one such layer at a time.
    """
    bytes_by_layer: Counter[str] = Counter()
    for tensor in header.tensors:
        is_read_whole = "token_embd" not in tensor.name or placement.output == HOST
        if is_read_whole and placement.tensor(tensor.name) == HOST:
            layer = ".".join(tensor.name.split(".")[:2])
            bytes_by_layer[layer] += tensor.size_bytes
    copy_mib = max(bytes_by_layer.values(), default=0) / MIB
    if placement.cache(0) == HOST:
        copy_mib += dense_kv_mib(header, layout.ctx_size) / _number(header, "block_count")
    return copy_mib


# Reading the header


def _number(header: Header, key: str, default: int | None = None) -> int:
    """Return a whole number of the header, or raise TypeError.

    Text or a list must never reach the arithmetic, where a large count would repeat it until the memory is gone.
    """
    value = header.get(key, default)
    if not isinstance(value, int):
        raise TypeError(f"{key} is not a whole number")
    return value


def _of_layer(header: Header, key: str, layer: int, default: object = None) -> int:
    """Return one layer's value of a key that holds either one number or a number for each layer."""
    value = header.get(key, default)
    if isinstance(value, list):
        return int(value[layer])
    return int(value)


def _largest(header: Header, key: str) -> int:
    """Return the largest value of a key that holds either one number or a number for each layer."""
    value = header.get(key, 0)
    if isinstance(value, list):
        return int(max(value))
    return int(value)


def _head_size(header: Header, part: str, is_sliding: bool = False) -> int:
    """Return how many numbers one attention head has in its "key" or its "value"."""
    size = header.get(f"attention.{part}_length")
    if not size:
        size = _number(header, "embedding_length") // _largest(header, "attention.head_count")
    if is_sliding:
        size = header.get(f"attention.{part}_length_swa", size)
    return int(size)


def vocabulary_size(header: Header) -> int:
    if embedding := _tensor_named(header, "token_embd.weight"):
        return embedding.shape[-1]
    return _number(header, "vocab_size")


def _tensor_named(header: Header, name: str) -> Tensor | None:
    for tensor in header.tensors:
        if tensor.name == name:
            return tensor
    return None
