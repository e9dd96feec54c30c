"""What each layer of a model keeps between tokens, on one tensor rank, as its config.json tells it.

A safetensors model as vLLM reads it: the configuration of its language model, and the bytes of its weights.

vLLM's one pool of pages, which holds attention's keys and values and recurrent layers' states alike.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from msgspec import Struct

from orchestrator.causes import Cause
from orchestrator.errors import BadInput
from orchestrator.units import round_up
from orchestrator.weights.files import Weights
from orchestrator.weights.read import read_json, require_whole_safetensors

Config = dict[str, Any]

_BY_LETTER = {"M": "mamba", "*": "attention", "-": "mlp", "E": "moe"}  # Nemotron-H
_KEEP_NOTHING = ("mlp", "moe")
_SPARSE_LATENT_FP8_BYTES = 656  # its positional part stays in 16 bits
_INDEXER_SCALE_BYTES = 4


class Precision(Struct, frozen=True, kw_only=True):
    """Bytes for each number."""

    model: int
    cache: int
    state: int
    scale_a_head: int = 0  # where each head of each token has a scale of its own


class Layer(Struct, frozen=True, kw_only=True):
    """One kind of layer. vLLM gives each kind its own groups in the pool."""

    token_bytes: int = 0
    window: int | None = None
    state_bytes: int = 0
    heads: int = 1


class Shape(Struct, frozen=True, kw_only=True):
    ranks: int
    precision: Precision
    draft_tokens: int = 0

    def layers_of(self, config: Config, *, with_mtp: bool = False) -> Counter[Layer] | None:
        """None for a layout that is not known."""
        try:
            kinds = _kinds(config)
            kinds = kinds[: len(kinds) - (config.get("num_kv_shared_layers") or 0)]  # which read another's cache
            own = {int(index): keys for index, keys in (config.get("per_layer_config") or {}).items()}
            layers = [self._layer(kind, config | own.get(index, {})) for index, kind in enumerate(kinds)]
            if with_mtp:
                heads = config.get("num_nextn_predict_layers") or config.get("mtp_num_hidden_layers") or 1
                layers += [self._attention(config)] * heads
        except (LookupError, TypeError, ValueError, AttributeError, ZeroDivisionError):
            return None
        return Counter(filter(None, layers)) or None

    def _layer(self, kind: str, config: Config) -> Layer | None:
        if kind in _KEEP_NOTHING:
            return None
        if kind in ("linear_attention", "mamba", "conv"):
            return self._recurrent(config)
        if kind == "sliding_attention":
            return self._attention(config, config.get("sliding_window"))
        if "attention" not in kind:
            raise LookupError(kind)
        if config.get("attention_k_eq_v") and config.get("num_global_key_value_heads"):  # Gemma 4
            config = config | {"num_key_value_heads": config["num_global_key_value_heads"]}
        return self._attention(config | {"head_dim": config.get("global_head_dim") or config.get("head_dim")})

    def _attention(self, config: Config, window: int | None = None) -> Layer:
        if config.get("kv_lora_rank"):
            return Layer(token_bytes=self._latent_bytes(config))
        all_heads = config["num_attention_heads"]
        heads = max((config.get("num_key_value_heads") or all_heads) // self.ranks, 1)
        head_size = config.get("head_dim") or config["hidden_size"] // all_heads
        head_bytes = head_size * self.precision.cache + self.precision.scale_a_head
        return Layer(token_bytes=2 * heads * head_bytes, window=window, heads=heads)

    def _latent_bytes(self, config: Config) -> int:
        """Every rank holds the whole of it."""
        latent = int(config["kv_lora_rank"] + config["qk_rope_head_dim"]) * self.precision.cache
        if not config.get("index_head_dim"):
            return latent
        return max(latent, _SPARSE_LATENT_FP8_BYTES) + int(config["index_head_dim"]) + _INDEXER_SCALE_BYTES

    def _recurrent(self, config: Config) -> Layer:
        channels, kernel, matrix = _recurrent_shape(config)
        convolution_bytes = channels * (kernel - 1 + self.draft_tokens) * self.precision.model
        return Layer(state_bytes=(convolution_bytes + matrix * self.precision.state) // self.ranks)


def _kinds(config: Config) -> Sequence[str]:
    if "compress_ratios" in config or 0 in (config.get("attn_type_list") or ()):
        raise LookupError("DeepSeek V4's compressed caches, and MiniMax's lightning attention")
    if pattern := config.get("hybrid_override_pattern"):
        return [_BY_LETTER[letter] for letter in pattern]
    if listed := config.get("layer_types") or config.get("layers_block_type"):
        return list(listed)
    numbers = range(1, config["num_hidden_layers"] + 1)
    if kimi := config.get("linear_attn_config"):
        return ["linear_attention" if number in kimi["kda_layers"] else "attention" for number in numbers]
    for key, other in (
        ("full_attention_interval", "linear_attention"),
        ("sliding_window_pattern", "sliding_attention"),
    ):
        if isinstance(config.get(key), int):
            return [other if number % config[key] else "attention" for number in numbers]
    if any("mamba" in key and "dtype" not in key for key in config):
        raise LookupError("which of its layers are Mamba's")
    return ["attention" for _ in numbers]


def _recurrent_shape(config: Config) -> tuple[int, int, int]:
    """The channels and the length of its convolution, and the numbers in its state."""
    if "linear_num_value_heads" in config:  # gated delta net
        keys = config["linear_num_key_heads"] * config["linear_key_head_dim"]
        values = config["linear_num_value_heads"] * config["linear_value_head_dim"]
        return 2 * keys + values, config["linear_conv_kernel_dim"], values * config["linear_key_head_dim"]
    if kimi := config.get("linear_attn_config"):
        width = kimi["num_heads"] * kimi["head_dim"]
        return 3 * width, kimi["short_conv_kernel_size"], width * kimi["head_dim"]
    if "conv_L_cache" in config:  # LFM2
        return config["hidden_size"], config["conv_L_cache"], 0
    keys_in_turn = ("mamba_num_heads", "mamba_head_dim", "ssm_state_size", "n_groups", "conv_kernel")
    if "mamba_n_heads" in config:  # Granite's names for the same Mamba-2
        keys_in_turn = ("mamba_n_heads", "mamba_d_head", "mamba_d_state", "mamba_n_groups", "mamba_d_conv")
    heads, head_size, state_size, groups, kernel = (config[key] for key in keys_in_turn)
    return heads * head_size + 2 * groups * state_size, kernel, heads * head_size * state_size


_NESTED = ("thinker_config", "text_config", "llm_config", "language_config")
_OLD_NAMES = {
    "num_hidden_layers": "n_layer",
    "num_attention_heads": "n_head",
    "hidden_size": "n_embd",
    "max_position_embeddings": "n_positions",
}


def text_config(weights: Weights, overrides: dict[str, Any]) -> Config:
    """With the keys of the whole model behind its own."""
    config = read_json(weights, "config.json")
    for key in _NESTED:
        for inner in (config.get(key), overrides.get(key)):
            if isinstance(inner, dict):
                config = config | inner
    config |= {key: value for key, value in overrides.items() if key not in _NESTED}
    return {new: config[old] for new, old in _OLD_NAMES.items() if old in config} | config


def has_an_encoder(config: Config) -> bool:
    return any(config.get(key) for key in ("vision_config", "audio_config"))


def weights_bytes(weights: Weights, value_bytes: int) -> float:
    """Quantised weights stay as they are stored. `--dtype` may widen others."""
    index = read_json(weights, "model.safetensors.index.json")
    used = set((index.get("weight_map") or {}).values())
    sizes = {file.name: file.size_bytes for file in weights.files if file.name.endswith(".safetensors")}
    for name in sorted(used - sizes.keys()):
        raise BadInput(Cause.MISSING_SHARD, f"{weights.label} lacks the shard {name}.", "Use a revision that has it.")
    for name in sizes:
        require_whole_safetensors(weights.folder / name)
    config = text_config(weights, {})
    stored_bytes = sum(size for name, size in sizes.items() if name in used or not used or "/" in name)
    is_16_bit = (config.get("dtype") or config.get("torch_dtype")) in ("bfloat16", "float16")
    return stored_bytes * value_bytes // 2 if is_16_bit and not config.get("quantization_config") else stored_bytes


_NEARLY_EQUAL = 1.5  # kinds whose counts are closer than this share the larger count as their group's size


class Share(Struct, frozen=True):
    kv_bytes: float
    state_bytes: float

    @property
    def total_bytes(self) -> float:
        return self.kv_bytes + self.state_bytes


class Paging(Struct, frozen=True, kw_only=True):
    layers: Counter[Layer]
    least_block_tokens: int
    states: int  # pages that each request holds for a recurrent layer
    context_ranks: int = 1  # which divide a context between them

    @property
    def block_tokens(self) -> int:
        """A block grows until one layer's page would hold a recurrent state."""
        state_bytes = max(layer.state_bytes for layer in self.layers)
        needed = -(-state_bytes // self._widest_token_bytes) if self._widest_token_bytes else 0
        return round_up(max(needed, 1), self.least_block_tokens)

    @property
    def spare_bytes(self) -> int:
        """A page for every layer: vLLM keeps one block for itself, and another back end may round otherwise."""
        return self._page_bytes * sum(self._padded_counts().values())

    def request(self, ctx_size: int, in_flight_tokens: int) -> Share:
        """What one request of this length holds. A window is freed only behind the batch that is being read."""
        kv_bytes = state_bytes = 0
        for layer, count in self._padded_counts().items():
            if layer.state_bytes:
                state_bytes += count * self.states * self._page_bytes
            else:
                kv_bytes += count * self._attention_bytes(layer, ctx_size, in_flight_tokens)
        return Share(kv_bytes, state_bytes)

    def _attention_bytes(self, layer: Layer, ctx_size: int, in_flight_tokens: int) -> int:
        block, token_bytes = self.block_tokens, layer.token_bytes
        if not self._is_uniform:  # all pages are one size, by a longer block or else by padding
            times, left_over = divmod(self._widest_token_bytes, token_bytes)
            block, token_bytes = (block, self._widest_token_bytes) if left_over else (block * times, token_bytes)
        if layer.window:
            return token_bytes * (round_up(min(layer.window - 1 + in_flight_tokens, ctx_size), block) + block)
        return token_bytes * round_up(-(-ctx_size // self.context_ranks), block)

    @property
    def _is_uniform(self) -> bool:
        return len({(layer.window, layer.state_bytes) for layer in self.layers}) == 1

    @property
    def _widest_token_bytes(self) -> int:
        return max(layer.token_bytes for layer in self.layers)

    @property
    def _page_bytes(self) -> int:
        return max(self.block_tokens * self._widest_token_bytes, *(layer.state_bytes for layer in self.layers))

    def _padded_counts(self) -> dict[Layer, int]:
        """Every group has the same number of layers, and a short one is padded."""
        if self._is_uniform:
            return self.layers
        fewest, most = min(self.layers.values()), max(self.layers.values())
        group_size = most if most < _NEARLY_EQUAL * fewest else fewest
        return {layer: round_up(count, group_size) for layer, count in self.layers.items()}
