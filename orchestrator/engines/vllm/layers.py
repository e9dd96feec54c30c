"""The memory of a safetensors model as vLLM lays it out, worked out from its config.json and the sizes of its files.

Each layer keeps something between tokens: attention keeps keys and values, and a recurrent layer keeps a state. vLLM
holds both in one pool of pages. `Shape` finds what each layer keeps, and `Paging` finds how many pages that takes.

The known layouts are full, sliding-window and latent attention, and hybrids with gated delta nets, Mamba-2, Kimi's
linear attention or short convolutions.
"""

from collections import Counter
from typing import Any

from msgspec import Struct

from orchestrator.causes import Cause
from orchestrator.errors import BadInput
from orchestrator.units import round_up
from orchestrator.weights.files import Weights
from orchestrator.weights.read import read_json, require_whole_safetensors

# The tables in which a multimodal model, or a drafter, keeps the configuration of its language model.
_NESTED_CONFIGS = ("thinker_config", "text_config", "llm_config", "language_config", "transformer_layer_config")
# Keys of config.json, and what models of GPT-2's family call them.
_GPT2_NAMES = {
    "num_hidden_layers": "n_layer",
    "num_attention_heads": "n_head",
    "hidden_size": "n_embd",
    "max_position_embeddings": "n_positions",
}

_KIND_BY_LETTER = {"M": "mamba", "*": "attention", "-": "mlp", "E": "moe"}  # as Nemotron-H writes its layers
_KINDS_THAT_KEEP_NOTHING = ("mlp", "moe")
_RECURRENT_KINDS = ("linear_attention", "mamba", "conv")
# Keys which say that every Nth layer has full attention, and the kind of the layers in between.
_KIND_BETWEEN_FULL_ATTENTION = {
    "full_attention_interval": "linear_attention",
    "sliding_window_pattern": "sliding_attention",
}
# The keys of Mamba-2's heads, head size, state size, groups and kernel.
_MAMBA2_KEYS = ("mamba_num_heads", "mamba_head_dim", "ssm_state_size", "n_groups", "conv_kernel")
_GRANITE_MAMBA2_KEYS = ("mamba_n_heads", "mamba_d_head", "mamba_d_state", "mamba_n_groups", "mamba_d_conv")

_SPARSE_LATENT_FP8_BYTES = 656  # its positional part stays in 16 bits
_INDEXER_SCALE_BYTES = 4
_NEARLY_EQUAL = 1.5  # kinds of layer whose counts are within this ratio take the larger count as their group's size

Config = dict[str, Any]


class Precision(Struct, frozen=True, kw_only=True):
    """This holds the bytes that one number takes in the model's own type, in the KV cache and in a recurrent state."""

    model: int
    cache: int
    state: int
    scale_per_head: int = 0  # for a cache type in which each head of each token has a scale of its own


class Layer(Struct, frozen=True, kw_only=True):
    """A Layer is what one kind of layer keeps on one tensor rank. vLLM gives each kind its own groups in the pool."""

    token_bytes: int = 0  # of keys and values, for each token
    window: int | None = None
    state_bytes: int = 0  # of a recurrent state, however many tokens there are
    heads: int = 1


class Shape(Struct, frozen=True, kw_only=True):
    """A Shape holds the server's settings that decide how much each layer keeps."""

    ranks: int  # tensor ranks, which divide the heads and the states between them
    precision: Precision
    draft_tokens: int = 0

    def layers_of(self, config: Config, *, with_mtp: bool = False) -> Counter[Layer] | None:
        """Return how many layers of each kind keep something, or None for a layout that we do not know."""
        try:
            layers = self._main_layers(config)
            if with_mtp:
                mtp_layers = config.get("num_nextn_predict_layers") or config.get("mtp_num_hidden_layers") or 1
                layers += [self._attention(config)] * mtp_layers
        except (LookupError, TypeError, ValueError, AttributeError, ZeroDivisionError):
            return None
        return Counter(layers) or None

    def _main_layers(self, config: Config) -> list[Layer]:
        kinds = _kinds_of_layers(config)
        sharing = config.get("num_kv_shared_layers") or 0  # so many of the last layers read an earlier one's cache
        per_layer = config.get("per_layer_config") or {}
        overrides_by_index = {int(index): overrides for index, overrides in per_layer.items()}
        layers = []
        for index, kind in enumerate(kinds[: len(kinds) - sharing]):
            if kind not in _KINDS_THAT_KEEP_NOTHING:
                layers.append(self._layer(kind, config | overrides_by_index.get(index, {})))
        return layers

    def _layer(self, kind: str, config: Config) -> Layer:
        if kind in _RECURRENT_KINDS:
            return self._recurrent(config)
        if kind == "sliding_attention":
            return self._attention(config, config.get("sliding_window"))
        if "attention" not in kind:
            raise LookupError(f"a layer of the kind {kind}")
        if config.get("attention_k_eq_v") and config.get("num_global_key_value_heads"):  # Gemma 4
            config = config | {"num_key_value_heads": config["num_global_key_value_heads"]}
        return self._attention(config | {"head_dim": config.get("global_head_dim") or config.get("head_dim")})

    def _attention(self, config: Config, window: int | None = None) -> Layer:
        if config.get("kv_lora_rank"):
            return Layer(token_bytes=self._latent_bytes(config))
        query_heads = config["num_attention_heads"]
        kv_heads = config.get("num_key_value_heads") or query_heads
        heads_per_rank = max(kv_heads // self.ranks, 1)
        head_size = config.get("head_dim") or config["hidden_size"] // query_heads
        head_bytes = head_size * self.precision.cache + self.precision.scale_per_head
        return Layer(token_bytes=2 * heads_per_rank * head_bytes, window=window, heads=heads_per_rank)

    def _latent_bytes(self, config: Config) -> int:
        """Return the bytes that latent attention keeps for each token. Every rank holds the whole of them."""
        latent_bytes = int(config["kv_lora_rank"] + config["qk_rope_head_dim"]) * self.precision.cache
        if not config.get("index_head_dim"):
            return latent_bytes
        indexer_bytes = int(config["index_head_dim"]) + _INDEXER_SCALE_BYTES
        return max(latent_bytes, _SPARSE_LATENT_FP8_BYTES) + indexer_bytes

    def _recurrent(self, config: Config) -> Layer:
        channels, kernel, state_numbers = _recurrent_shape(config)
        convolution_bytes = channels * (kernel - 1 + self.draft_tokens) * self.precision.model
        state_bytes = state_numbers * self.precision.state
        return Layer(state_bytes=(convolution_bytes + state_bytes) // self.ranks)


class Share(Struct, frozen=True):
    """A Share is the part of the pool that one request holds."""

    kv_bytes: float
    state_bytes: float

    @property
    def total_bytes(self) -> float:
        return self.kv_bytes + self.state_bytes


class Paging(Struct, frozen=True, kw_only=True):
    """A Paging is how vLLM divides its pool for these layers. A page holds one block of tokens for one layer."""

    layers: Counter[Layer]
    least_block_tokens: int
    states: int  # how many pages each request holds for a recurrent layer
    context_ranks: int = 1  # how many ranks divide a context between them

    def request(self, ctx_size: int, in_flight_tokens: int) -> Share:
        """Return what one request of this length holds.

        A sliding window also holds the tokens in flight, since it is freed only behind the batch that is being read.
        """
        kv_bytes = 0
        state_bytes = 0
        for layer, count in self._padded_counts().items():
            if layer.state_bytes:
                state_bytes += count * self.states * self._page_bytes
            else:
                kv_bytes += count * self._attention_bytes(layer, ctx_size, in_flight_tokens)
        return Share(kv_bytes, state_bytes)

    @property
    def spare_bytes(self) -> int:
        """Return one page for every layer: vLLM keeps a block for itself, and another back end may round otherwise."""
        return self._page_bytes * sum(self._padded_counts().values())

    @property
    def block_bytes(self) -> int:
        """Return the unit in which vLLM counts its pool: one page for each layer of a group."""
        return self._page_bytes * self._group_size

    def _attention_bytes(self, layer: Layer, ctx_size: int, in_flight_tokens: int) -> int:
        block_tokens = self._block_tokens
        token_bytes = layer.token_bytes
        if not self._is_uniform:
            # All pages are one size. A narrower layer fills its page with a longer block, or else it is padded.
            times, left_over = divmod(self._widest_token_bytes, token_bytes)
            if left_over:
                token_bytes = self._widest_token_bytes
            else:
                block_tokens *= times
        if layer.window:
            held_tokens = min(layer.window - 1 + in_flight_tokens, ctx_size)
            return token_bytes * (round_up(held_tokens, block_tokens) + block_tokens)
        return token_bytes * round_up(_divide_up(ctx_size, self.context_ranks), block_tokens)

    @property
    def _block_tokens(self) -> int:
        """Return the tokens in a block. A block grows until one layer's page would hold a recurrent state."""
        tokens = 1
        if self._widest_token_bytes:
            tokens = max(_divide_up(self._largest_state_bytes, self._widest_token_bytes), 1)
        return round_up(tokens, self.least_block_tokens)

    @property
    def _page_bytes(self) -> int:
        return max(self._block_tokens * self._widest_token_bytes, self._largest_state_bytes)

    @property
    def _widest_token_bytes(self) -> int:
        return max(layer.token_bytes for layer in self.layers)

    @property
    def _largest_state_bytes(self) -> int:
        return max(layer.state_bytes for layer in self.layers)

    @property
    def _is_uniform(self) -> bool:
        """Return True if the layers differ at most in their width, so that they can all be in one group."""
        return len({(layer.window, layer.state_bytes) for layer in self.layers}) == 1

    @property
    def _group_size(self) -> int:
        fewest = min(self.layers.values())
        most = max(self.layers.values())
        return most if most < _NEARLY_EQUAL * fewest else fewest

    def _padded_counts(self) -> dict[Layer, int]:
        """Return the count of each kind of layer, padded so that every group has the same number of layers."""
        if self._is_uniform:
            return self.layers
        return {layer: round_up(count, self._group_size) for layer, count in self.layers.items()}


def text_config(weights: Weights, overrides: dict[str, Any]) -> Config:
    """Return the configuration of the language model as one flat table, with --hf-overrides applied.

    The keys of the whole model are in it too, where the language model has none of the same name.
    """
    config = read_json(weights, "config.json")
    for key in _NESTED_CONFIGS:
        for nested in (config.get(key), overrides.get(key)):
            if isinstance(nested, dict):
                config = config | nested
    for key, value in overrides.items():
        if key not in _NESTED_CONFIGS:
            config[key] = value
    for key, gpt2_key in _GPT2_NAMES.items():
        if gpt2_key in config:
            config.setdefault(key, config[gpt2_key])
    return config


def width_of(config: Config, key: str) -> int:
    """Return a width from the configuration. Of a model that gives one for each layer, return the largest."""
    width = config.get(key) or 0
    if isinstance(width, list):
        width = max(width)
    return int(width)


def has_an_encoder(config: Config) -> bool:
    """Return True if the model also takes images or audio."""
    return bool(config.get("vision_config") or config.get("audio_config"))


def weights_bytes(weights: Weights, value_bytes: int) -> float:
    """Return the size of the weights once they are loaded. Raise if a shard is missing or cut short.

    Quantised weights stay as they are stored. 16-bit weights take `value_bytes` each, since --dtype may widen them.
    """
    index = read_json(weights, "model.safetensors.index.json")
    indexed = set((index.get("weight_map") or {}).values())
    sizes = {file.name: file.size_bytes for file in weights.files if file.name.endswith(".safetensors")}
    if missing := indexed - sizes.keys():
        message = f"{weights.label} lacks the shard {min(missing)}."
        raise BadInput(Cause.MISSING_SHARD, message, "Use a revision that has it.")

    stored_bytes = 0
    for name, size_bytes in sizes.items():
        require_whole_safetensors(weights.folder / name)
        if not indexed or name in indexed or "/" in name:  # the index does not list what lies in subfolders
            stored_bytes += size_bytes

    config = text_config(weights, {})
    is_16_bit = (config.get("dtype") or config.get("torch_dtype")) in ("bfloat16", "float16")
    if is_16_bit and not config.get("quantization_config"):
        return stored_bytes * value_bytes // 2
    return stored_bytes


def _kinds_of_layers(config: Config) -> list[str]:
    """Return the kind of each layer in order. Raise LookupError for a layout that we cannot size."""
    if "compress_ratios" in config or 0 in (config.get("attn_type_list") or ()):
        raise LookupError("DeepSeek V4's compressed caches, or MiniMax's lightning attention")
    if pattern := config.get("hybrid_override_pattern"):
        return [_KIND_BY_LETTER[letter] for letter in pattern]
    if listed := config.get("layer_types") or config.get("layers_block_type"):
        return list(listed)

    numbers = range(1, config["num_hidden_layers"] + 1)
    if kimi := config.get("linear_attn_config"):
        return _attention_except("linear_attention", kimi["kda_layers"], numbers)
    for key, kind_between in _KIND_BETWEEN_FULL_ATTENTION.items():
        interval = config.get(key)
        if isinstance(interval, int):
            in_between = [number for number in numbers if number % interval]
            return _attention_except(kind_between, in_between, numbers)
    if any("mamba" in key and "dtype" not in key for key in config):
        raise LookupError("a model that does not say which of its layers are Mamba's")
    return ["attention"] * len(numbers)


def _attention_except(other_kind: str, other_numbers: list[int], numbers: range) -> list[str]:
    """Return the kinds of layers that all have full attention, except for those with the `other_numbers`."""
    return [other_kind if number in other_numbers else "attention" for number in numbers]


def _recurrent_shape(config: Config) -> tuple[int, int, int]:
    """Return the channels of a recurrent layer's convolution, the length of its kernel, and the size of its state."""
    if "linear_num_value_heads" in config:  # gated delta net
        keys = config["linear_num_key_heads"] * config["linear_key_head_dim"]
        values = config["linear_num_value_heads"] * config["linear_value_head_dim"]
        return 2 * keys + values, config["linear_conv_kernel_dim"], values * config["linear_key_head_dim"]
    if kimi := config.get("linear_attn_config"):
        width = kimi["num_heads"] * kimi["head_dim"]
        return 3 * width, kimi["short_conv_kernel_size"], width * kimi["head_dim"]
    if "conv_L_cache" in config:  # LFM2
        return config["hidden_size"], config["conv_L_cache"], 0
    mamba_keys = _GRANITE_MAMBA2_KEYS if "mamba_n_heads" in config else _MAMBA2_KEYS
    heads, head_size, state_size, groups, kernel = (config[key] for key in mamba_keys)
    return heads * head_size + 2 * groups * state_size, kernel, heads * head_size * state_size


def _divide_up(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)
