"""What llama.cpp allocates, by arithmetic: for an engine that is not installed, or for another box."""

import re
from contextlib import suppress

from msgspec import Struct
from msgspec.structs import replace

from orchestrator.engines.flags import Flags
from orchestrator.engines.llama_cpp.argv import gpu_layers_of, kv_types_of, slots_of, switch
from orchestrator.engines.sizing import Sizing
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


def size_by_formula(header: Header, flags: Flags) -> Sizing:
    key_type, value_type = kv_types_of(flags)
    types_in_use = [key_type] if _keys_only(header) else [key_type, value_type]
    unknowns = tuple(f"the KV type {name}" for name in types_in_use if name not in _BYTES_PER_VALUE)
    layout = layout_of(flags, header)
    caches, compute = None, 0.0
    if header.architecture in _KNOWN:
        key_bytes, value_bytes = _BYTES_PER_VALUE.get(key_type, 0), _BYTES_PER_VALUE.get(value_type, 0)
        cache_size = _deepseek4_caches if header.architecture == "deepseek4" else _caches
        with suppress(TypeError, IndexError, ZeroDivisionError):  # the header lacks a key that it should have
            compute = _compute_bytes(header, flags, layout)
            caches = cache_size(header, layout, key_bytes, value_bytes, "--swa-full" in flags)
    sizing = Sizing(
        method="formula",
        weights_mib=header.tensor_bytes / MIB,
        compute_mib=compute / MIB or None,
        unknowns=unknowns,
        host_mib=_host_bytes(header, flags, caches or _Caches(), compute) / MIB,
        ctx_size=flags.number("-c") or header.get("context_length"),
        native_ctx=header.get("context_length"),
        active_bytes=_active_bytes(header),
        reread_tokens=layout.ubatch if caches is None or caches.checkpoint else None,
    )
    if caches is None:
        return replace(sizing, unknowns=(*unknowns, f"the caches of the architecture {header.architecture}"))
    checkpoints = flags.number("--ctx-checkpoints")
    if checkpoints is None:
        checkpoints = _DEFAULT_CHECKPOINTS
    checkpoints_mib = caches.checkpoint * layout.slots * checkpoints / MIB
    return replace(sizing, kv_mib=caches.kv / MIB, state_mib=caches.state / MIB, checkpoints_mib=checkpoints_mib)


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


def _caches(header: Header, layout: Layout, key_bytes: float, value_bytes: float, swa_full: bool) -> _Caches:
    caches = _Caches()
    cached_layers = _layers(header) - header.get("attention.shared_kv_layers", 0)
    if header.architecture in _ENCODERS:
        return caches
    for layer in range(cached_layers):
        kv_heads = _at(header, "attention.head_count_kv", layer, header.get("attention.head_count", 0))
        if _is_recurrent(header, layer, kv_heads):
            inner, state = header.get("ssm.inner_size"), header.get("ssm.state_size")
            convolution = (header.get("ssm.conv_kernel") - 1) * (inner + 2 * header.get("ssm.group_count", 0) * state)
            caches.state += (convolution + state * inner) * _F32 * layout.slots
            caches.checkpoint += (convolution + state * inner) * _F32
        elif kv_heads:
            sliding = _is_sliding(header, layer)
            cell = kv_heads * _head_size(header, "key", sliding) * key_bytes
            if not _keys_only(header):
                cell += kv_heads * _head_size(header, "value", sliding) * value_bytes
            cells = _window_cells(header, layout, swa_full) if sliding else layout.cells
            caches.kv += cell * cells * layout.streams
            if sliding and not swa_full:
                caches.checkpoint += cell * header.get("attention.sliding_window")
    return caches


def _deepseek4_caches(header: Header, layout: Layout, key_bytes: float, _: float, swa_full: bool) -> _Caches:
    """Every layer has a raw window. Compressed layers add a cache and a compressor; 4x layers an indexer with both."""
    head, indexer = header.get("attention.key_length"), header.get("attention.indexer.key_length")
    kv = state = window = 0.0
    for ratio in header.get("attention.compress_ratios")[: _layers(header)]:
        kv += _window_cells(header, layout, swa_full) * head * key_bytes
        window += header.get("attention.sliding_window") * head * key_bytes
        if ratio in (_CSA_RATIO, _HCA_RATIO):
            width, overlap = (head + indexer, 2) if ratio == _CSA_RATIO else (head, 1)
            kv += round_up(layout.cells, ratio * _CELL_PADDING) // ratio * width * key_bytes
            state += (overlap * ratio) * (overlap * width) * 2 * _F32  # values and their scores
    return _Caches(kv * layout.slots, state * layout.slots, state + window)


def _compute_bytes(header: Header, flags: Flags, layout: Layout) -> float:
    """An estimate that errs high: the larger of the logits and one layer's activations, plus what lives throughout."""
    embedding = next((tensor for tensor in header.tensors if tensor.name == "token_embd.weight"), None)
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
    # A model that ties its output to its embedding holds a second copy when the two are on different devices.
    tied = embedding.size_bytes if embedding and not _has_output(header) else 0
    return float((max(vocabulary, layer) + mask + 8 * width) * layout.ubatch * _F32 + tied)


def _has_output(header: Header) -> bool:
    return any(tensor.name == "output.weight" for tensor in header.tensors)


def _active_bytes(header: Header) -> int:
    used: float = header.get("expert_used_count", 1) / (header.get("expert_count") or 1)
    looked_up = ["per_layer_token_embd.weight"]
    if _has_output(header):
        looked_up.append("token_embd.weight")
    read = [tensor for tensor in header.tensors if tensor.name not in looked_up]
    experts = sum(tensor.size_bytes for tensor in read if "_exps" in tensor.name)
    return round(sum(tensor.size_bytes for tensor in read) - experts * (1 - used))


def _host_bytes(header: Header, flags: Flags, caches: _Caches, compute: float) -> float:
    """What stays in host memory beside a discrete card."""
    layers, offloaded = header.get("block_count") or 1, gpu_layers_of(flags)
    if offloaded == 0:
        return header.tensor_bytes + caches.kv + caches.state + compute
    host_layers = 0 if offloaded is None else max(layers + 1 - offloaded, 0)
    host_expert_layers = layers if "-cmoe" in flags else flags.number("-ncmoe") or 0
    overrides = [rule.partition("=")[0] for rule in (flags.get("-ot") or "").split(",") if rule.endswith("=CPU")]

    def on_host(tensor: Tensor) -> bool:
        block = re.match(r"blk\.(\d+)\.", tensor.name)
        if any(re.search(pattern, tensor.name) for pattern in overrides):
            return True
        if block is None:
            return "token_embd" in tensor.name
        layer = int(block[1])
        return layer < host_layers or ("_exps" in tensor.name and layer < host_expert_layers)

    share = 1 if "-nkvo" in flags else host_layers / layers
    return float(sum(t.size_bytes for t in header.tensors if on_host(t)) + (caches.kv + caches.state) * share)
