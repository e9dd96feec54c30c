"""What llama.cpp allocates, by arithmetic: for an engine that is not installed, or for another box."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress

from msgspec import Struct
from msgspec.structs import replace

from orchestrator.engines.flags import Flags
from orchestrator.engines.llama_cpp.argv import kv_types_of, slots_of, switch
from orchestrator.engines.llama_cpp.devices import Placement
from orchestrator.engines.sizing import Places, Sizing, span_of, summed
from orchestrator.host.memory import HOST, Pool
from orchestrator.units import MIB, round_up
from orchestrator.weights.gguf_header import Header, Tensor

DEFAULT_SLOTS = 4
_DEFAULT_CHECKPOINTS = 32
_CELL_PADDING = 256
_F32 = 4
_BYTES_PER_VALUE = {"f32": 4, "f16": 2, "bf16": 2} | {
    name: block_bytes / 32
    for name, block_bytes in {"q8_0": 34, "q5_1": 24, "q5_0": 22, "q4_1": 20, "q4_0": 18, "iq4_nl": 18}.items()
}

# Only architectures whose cache layout is known: a guess at another's can be several times off.
_DENSE = {"llama", "mistral3", "qwen2", "qwen2moe", "qwen2vl", "qwen3", "qwen3moe", "qwen3vl", "qwen3vlmoe", "phi3"}
_DENSE |= {"gemma", "glm4", "glm4moe", "granite", "granitemoe", "minimax-m2", "seed_oss", "smollm3", "deepseek2"}
_SLIDING_PERIOD = {"gpt-oss": 2, "gemma2": 2, "cohere2": 4, "gemma3": 6, "gemma4": 6}
_DELTA_NET = {"qwen3next", "qwen35", "qwen35moe"}
_NEMOTRON = {"nemotron_h", "nemotron_h_moe"}
_MAMBA = {"mamba", "mamba2", "jamba", "granitehybrid"}
_ENCODERS = {"bert", "nomic-bert", "modern-bert"}
_KNOWN = {*_DENSE, *_SLIDING_PERIOD, *_DELTA_NET, *_NEMOTRON, *_MAMBA, *_ENCODERS, "deepseek4"}
_CSA_RATIO, _HCA_RATIO = 4, 128
_PIPELINE_COPIES = 4  # of the inputs, when the layers are divided between cards


class Layout(Struct, frozen=True):
    """How the server divides its context."""

    ctx_size: int
    slots: int
    shared: bool
    ubatch: int

    @property
    def cells(self) -> int:
        """How many tokens each stream of the cache holds."""
        return round_up(self.ctx_size // self.streams, _CELL_PADDING)

    @property
    def streams(self) -> int:
        return 1 if self.shared else self.slots


class _Caches(Struct):
    """One layer's, in bytes."""

    kv: float = 0
    state: float = 0
    checkpoint: float = 0  # one slot's copy of all that cannot be rolled back


def layout_of(flags: Flags, header: Header) -> Layout:
    ctx_size = flags.number("-c") or header.get("context_length") or _CELL_PADDING
    slots, shared = slots_of(flags)
    slots = slots or DEFAULT_SLOTS
    ubatch = min(flags.number("-ub") or 512, flags.number("-b") or 2048, ctx_size)
    if shared and header.architecture == "deepseek4":  # it gives every slot a whole cache even so
        return Layout(ctx_size * slots, slots, False, ubatch)
    return Layout(round_up(ctx_size, _CELL_PADDING), slots, shared and slots > 1, ubatch)


def size_by_formula(header: Header, flags: Flags, cards: Sequence[Pool] = ()) -> Sizing:
    key_type, value_type = kv_types_of(flags)
    types_in_use = [key_type] if _keys_only(header) else [key_type, value_type]
    unknowns = tuple(f"the KV type {name}" for name in types_in_use if name not in _BYTES_PER_VALUE)
    layout = layout_of(flags, header)
    placement = Placement(flags, header.get("block_count") or 0, cards)
    weights = _weights(header, placement)
    caches, compute = None, {}
    if header.architecture in _KNOWN:
        key_bytes, value_bytes = _BYTES_PER_VALUE.get(key_type, 0), _BYTES_PER_VALUE.get(value_type, 0)
        cache_sizes = _deepseek4_caches if header.architecture == "deepseek4" else _caches
        with suppress(TypeError, IndexError, ZeroDivisionError):  # the header lacks a key that it should have
            compute = _compute(header, flags, layout, placement)
            caches = cache_sizes(header, layout, key_bytes, value_bytes, "--swa-full" in flags)
    active = _active_bytes(header, placement)
    sizing = Sizing(
        method="formula",
        unknowns=unknowns,
        ctx_size=flags.number("-c") or header.get("context_length"),
        native_ctx=header.get("context_length"),
        layers=header.get("block_count"),
        has_experts=any("_exps" in tensor.name for tensor in header.tensors),
        active_bytes=round(sum(active.values())),
        active_host_bytes=round(active.get(HOST, 0)) if cards else 0,
        reread_tokens=layout.ubatch if caches is None or any(layer.checkpoint for layer in caches) else None,
        span_tokens=span_of(layout.ubatch, header.get("attention.sliding_window"), header.get("context_length")),
    )
    if caches is None:
        unknowns += (f"the caches of the architecture {header.architecture}",)
        return replace(sizing, unknowns=unknowns).placed(weights, compute)
    checkpoints = flags.number("--ctx-checkpoints")
    if checkpoints is None:
        checkpoints = _DEFAULT_CHECKPOINTS
    checkpoints_mib = sum(layer.checkpoint for layer in caches) * layout.slots * checkpoints / MIB
    cached = [{placement.cache(i): {"kv": one.kv / MIB, "state": one.state / MIB}} for i, one in enumerate(caches)]
    return replace(sizing, kv_mib=0, state_mib=0, checkpoints_mib=checkpoints_mib).placed(weights, compute, *cached)


def _weights(header: Header, placement: Placement) -> Places:
    by_pool: Counter[str] = Counter()
    for tensor in header.tensors:
        by_pool[placement.tensor(tensor.name)] += tensor.size_bytes
    if tied := _tied_embedding(header):  # a second copy, when the input and the output are in different pools
        output = placement.tensor(tied.name, as_output=True)
        if output != placement.tensor(tied.name):
            by_pool[output] += tied.size_bytes
    return {name: {"weights": size_bytes / MIB} for name, size_bytes in by_pool.items()}


def dense_kv_mib(header: Header, cells: int) -> float:
    """An f16 cache with a key and a value for every head of every layer: the most that a small model could keep."""
    heads = _largest(header, "attention.head_count_kv") or _largest(header, "attention.head_count")
    if not heads:
        return 0
    cell_bytes = heads * (_head_size(header, "key") + _head_size(header, "value")) * 2
    return float(header.get("block_count", 1) * cell_bytes * cells / MIB)


def _keys_only(header: Header) -> bool:
    """Whether the cache has no values. Latent attention keeps one compressed vector for key and value."""
    return header.architecture == "deepseek4" or header.get("attention.key_length_mla") is not None


def _layers(header: Header) -> int:
    return int(header.get("block_count") - header.get("nextn_predict_layers", 0))


def _at(header: Header, key: str, layer: int, default: object = None) -> int:
    value = header.get(key, default)
    return int(value[layer] if isinstance(value, list) else value)


def _largest(header: Header, key: str) -> int:
    value = header.get(key, 0)
    return int(max(value) if isinstance(value, list) else value)


def _head_size(header: Header, part: str, sliding: bool = False) -> int:
    size = header.get(f"attention.{part}_length")
    size = size or header.get("embedding_length") // _largest(header, "attention.head_count")
    return int(header.get(f"attention.{part}_length_swa", size) if sliding else size)


def _is_recurrent(header: Header, layer: int, kv_heads: int) -> bool:
    if header.architecture in _DELTA_NET:
        return bool((layer + 1) % header.get("full_attention_interval", 4))
    if header.architecture in _NEMOTRON:  # its layers with neither attention nor a feed-forward part
        return kv_heads == 0 and _at(header, "feed_forward_length", layer) == 0
    return header.architecture in _MAMBA and kv_heads == 0


def _is_sliding(header: Header, layer: int) -> bool:
    if header.architecture not in _SLIDING_PERIOD or not header.get("attention.sliding_window"):
        return False
    pattern = header.get("attention.sliding_window_pattern", _SLIDING_PERIOD[header.architecture])
    return bool(pattern[layer] if isinstance(pattern, list) else (layer + 1) % pattern)


def _window_cells(header: Header, layout: Layout, full: bool) -> int:
    slots_per_stream = layout.slots // layout.streams
    wanted = header.get("attention.sliding_window") * slots_per_stream + layout.ubatch
    return layout.cells if full else round_up(min(layout.cells, wanted), _CELL_PADDING)


def _caches(header: Header, layout: Layout, key_bytes: float, value_bytes: float, swa_full: bool) -> list[_Caches]:
    if header.architecture in _ENCODERS:
        return []
    layers = [_Caches() for _ in range(_layers(header) - header.get("attention.shared_kv_layers", 0))]
    for layer, caches in enumerate(layers):
        kv_heads = _at(header, "attention.head_count_kv", layer, header.get("attention.head_count", 0))
        if _is_recurrent(header, layer, kv_heads):
            inner, state = header.get("ssm.inner_size"), header.get("ssm.state_size")
            convolution = (header.get("ssm.conv_kernel") - 1) * (inner + 2 * header.get("ssm.group_count", 0) * state)
            caches.checkpoint = (convolution + state * inner) * _F32
            caches.state = caches.checkpoint * layout.slots
        elif kv_heads:
            sliding = _is_sliding(header, layer)
            cell = kv_heads * _head_size(header, "key", sliding) * key_bytes
            if not _keys_only(header):
                cell += kv_heads * _head_size(header, "value", sliding) * value_bytes
            cells = _window_cells(header, layout, swa_full) if sliding else layout.cells
            caches.kv = cell * cells * layout.streams
            if sliding and not swa_full:
                caches.checkpoint = cell * header.get("attention.sliding_window")
    return layers


def _deepseek4_caches(header: Header, layout: Layout, key_bytes: float, _: float, swa_full: bool) -> list[_Caches]:
    """Every layer has a raw window. Compressed layers add a cache and a compressor; 4x layers an indexer with both."""
    head, indexer = header.get("attention.key_length"), header.get("attention.indexer.key_length")
    window = header.get("attention.sliding_window") * head * key_bytes
    layers = []
    for ratio in header.get("attention.compress_ratios")[: _layers(header)]:
        kv, state = _window_cells(header, layout, swa_full) * head * key_bytes, 0
        if ratio in (_CSA_RATIO, _HCA_RATIO):
            width, overlap = (head + indexer, 2) if ratio == _CSA_RATIO else (head, 1)
            kv += round_up(layout.cells, ratio * _CELL_PADDING) // ratio * width * key_bytes
            state = (overlap * ratio) * (overlap * width) * 2 * _F32  # values and their scores
        layers.append(_Caches(kv * layout.slots, state * layout.slots, state + window))
    return layers


def _compute(header: Header, flags: Flags, layout: Layout, placement: Placement) -> Places:
    """An estimate that errs high: the larger of the logits and one layer's activations, plus what lives throughout."""
    embedding = _tensor(header, "token_embd.weight")
    vocabulary = embedding.shape[-1] if embedding else header.get("vocab_size")
    width, heads = header.get("embedding_length"), _largest(header, "attention.head_count")
    experts = header.get("expert_used_count", 0) * (header.get("expert_feed_forward_length", 0) + width)
    layer = 4 * max(_largest(header, "feed_forward_length"), experts, 2 * header.get("ssm.inner_size", 0))
    if heads:
        layer += 4 * heads * _head_size(header, "key")
    if switch(flags.get("-fa")) == "off":
        layer += heads * layout.cells
    mask = 1.5 * layout.cells  # once as f32 and once as f16
    if header.architecture == "deepseek4":  # a quarter as wide, but the indexer keeps scores beside it
        mask, width = 4.5 * layout.cells / _CSA_RATIO, width * header.get("hyper_connection.count", 4)
    mib_per_value = layout.ubatch * _F32 / MIB
    inputs_mib = (mask + 8 * width) * mib_per_value
    working_mib = max(vocabulary, layer) * mib_per_value
    if not placement.cards:
        tied = _tied_embedding(header)  # a GPU that shares the host's memory holds a second copy
        return {HOST: {"compute": inputs_mib + working_mib + (tied.size_bytes / MIB if tied else 0)}}
    if len(placement.cards) > 1:
        inputs_mib *= _PIPELINE_COPIES
    each_pool = {name: {"compute": inputs_mib + working_mib} for name in (HOST, *placement.cards)}
    return summed(each_pool, {placement.cards[0]: {"compute": _copied_mib(header, layout, placement)}})


def _copied_mib(header: Header, layout: Layout, placement: Placement) -> float:
    """The first card also computes long prompts for the host, on a copy of one layer's weights and cache."""
    by_layer: Counter[str] = Counter()
    for tensor in header.tensors:
        is_read_whole = "token_embd" not in tensor.name or placement.output == HOST
        if is_read_whole and placement.tensor(tensor.name) == HOST:
            by_layer[".".join(tensor.name.split(".")[:2])] += tensor.size_bytes
    cache_mib = dense_kv_mib(header, layout.ctx_size) / header.get("block_count") if placement.cache(0) == HOST else 0
    return float(max(by_layer.values(), default=0) / MIB + cache_mib)


def _tensor(header: Header, name: str) -> Tensor | None:
    return next((tensor for tensor in header.tensors if tensor.name == name), None)


def _tied_embedding(header: Header) -> Tensor | None:
    """The embedding of a model that uses it as its output too."""
    return None if _tensor(header, "output.weight") else _tensor(header, "token_embd.weight")


def _active_bytes(header: Header, placement: Placement) -> dict[str, float]:
    """What is read from each pool for one token."""
    used = header.get("expert_used_count", 1) / (header.get("expert_count") or 1)
    tied = _tied_embedding(header)
    active: dict[str, float] = defaultdict(float)
    for tensor in header.tensors:
        if tensor is tied or "token_embd" not in tensor.name:  # an embedding is only looked up
            share = used if "_exps" in tensor.name else 1
            active[placement.tensor(tensor.name, as_output=tensor is tied)] += tensor.size_bytes * share
    return active
