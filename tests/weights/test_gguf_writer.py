"""The conversion, read back with the gguf package's own reader."""

import json

import gguf
import numpy as np
import pytest

from orchestrator.errors import BadInput
from orchestrator.weights.gguf_writer import write_gguf

WIDTH, HEADS, KV_HEADS = 32, 4, 2
CONFIG = {"model_type": "llama", "num_hidden_layers": 1, "max_position_embeddings": 64, "vocab_size": 5}
CONFIG |= {"hidden_size": WIDTH, "intermediate_size": 40, "rms_norm_eps": 1e-5, "rope_theta": 5000}
CONFIG |= {"num_attention_heads": HEADS, "num_key_value_heads": KV_HEADS}
TOKENIZER = {
    "pre_tokenizer": {"type": "ByteLevel"},
    "model": {"vocab": {"a": 0, "b": 1, "ab": 2}, "merges": ["a b"]},
    "added_tokens": [{"id": 3, "content": "<end>", "special": True}],
}


def numbered_rows(count, width=WIDTH):
    """Row n holds the number n, which every stored type keeps exactly."""
    return np.arange(count, dtype=np.float32).repeat(width).reshape(count, width)


TENSORS = {
    "model.embed_tokens.weight": numbered_rows(5),
    "model.norm.weight": np.full(WIDTH, 1.5, np.float32),
    "model.layers.0.self_attn.q_proj.weight": numbered_rows(32),
    "model.layers.0.self_attn.k_proj.weight": numbered_rows(16),
    "model.layers.0.self_attn.v_proj.weight": numbered_rows(16),
    "model.layers.0.mlp.down_proj.weight": numbered_rows(32, width=40),
    "model.layers.0.self_attn.rotary_emb.inv_freq": np.ones(4, np.float32),
}
ENCODINGS = {
    "F32": lambda values: values.astype("<f4"),
    "F16": lambda values: values.astype("<f2"),
    "BF16": lambda values: (values.view(np.uint32) >> 16).astype("<u2"),
}


def converted(folder, stored_as="F32", tensors=TENSORS, tokenizer=TOKENIZER):
    index, data = {"__metadata__": {"format": "pt"}}, b""
    for name, values in tensors.items():
        stored = ENCODINGS[stored_as](values).tobytes()
        index[name] = {"dtype": stored_as, "shape": values.shape, "data_offsets": [len(data), len(data) + len(stored)]}
        data += stored
    header = json.dumps(index).encode()
    (folder / "model.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + data)
    (folder / "config.json").write_text(json.dumps(CONFIG))
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    write_gguf(folder, folder / "m-Q8_0.gguf")
    return gguf.GGUFReader(folder / "m-Q8_0.gguf")


@pytest.mark.parametrize("stored_as", ENCODINGS)
def test_values_survive_and_only_queries_and_keys_are_interleaved(tmp_path, stored_as):
    tensors = {t.name: gguf.dequantize(t.data, t.tensor_type) for t in converted(tmp_path, stored_as).tensors}

    def rows(name):
        return tensors[f"{name}.weight"][:, 0].round().tolist()

    assert rows("token_embd") == [0, 1, 2, 3, 4]
    assert rows("blk.0.attn_v") == list(range(16))
    assert rows("blk.0.attn_k") == [0, 4, 1, 5, 2, 6, 3, 7, 8, 12, 9, 13, 10, 14, 11, 15]
    assert rows("blk.0.attn_q")[24:] == [24, 28, 25, 29, 26, 30, 27, 31]
    assert tensors["output_norm.weight"].tolist() == [1.5] * WIDTH


def test_only_matrices_of_whole_blocks_are_quantised(tmp_path):
    types = {tensor.name.removesuffix(".weight"): tensor.tensor_type.name for tensor in converted(tmp_path).tensors}
    quantised = dict.fromkeys(["token_embd", "blk.0.attn_q", "blk.0.attn_k", "blk.0.attn_v"], "Q8_0")
    assert types == quantised | {"output_norm": "F32", "blk.0.ffn_down": "F32"}


def test_the_configuration_and_the_vocabulary_are_carried_over(tmp_path):
    fields = {name: field.contents() for name, field in converted(tmp_path).fields.items()}
    assert fields["llama.rope.freq_base"] == 5000
    assert fields["llama.attention.head_count_kv"] == KV_HEADS
    assert fields["tokenizer.ggml.pre"] == "gpt-2"
    assert fields["tokenizer.ggml.merges"] == ["a b"]
    assert fields["tokenizer.ggml.tokens"] == ["a", "b", "ab", "<end>", "[PAD4]"]
    kinds = [gguf.TokenType(kind).name for kind in fields["tokenizer.ggml.token_type"]]
    assert kinds == ["NORMAL", "NORMAL", "NORMAL", "CONTROL", "UNUSED"]


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"tensors": TENSORS | {"model.vision.weight": numbered_rows(2)}}, "model.vision.weight"),
        ({"tokenizer": TOKENIZER | {"pre_tokenizer": {"type": "Metaspace"}}}, "byte-level"),
    ],
)
def test_what_cannot_be_converted_faithfully_leaves_no_file(tmp_path, change, reason):
    with pytest.raises(BadInput, match=reason):
        converted(tmp_path, **change)
    assert not (tmp_path / "m-Q8_0.gguf").exists()
