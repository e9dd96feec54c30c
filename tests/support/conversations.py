"""Conversations that take turns on a real server, and tiny models of each kind of cache. Their weights are zero."""

import random

import gguf
import httpx
import numpy as np

_TOKENS = ["word", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
_KINDS = [gguf.TokenType.NORMAL] + [gguf.TokenType.CONTROL] * 2 + [gguf.TokenType.BYTE] * 256
_VOCABULARY = len(_TOKENS)
_WIDTH = 64
_SHORT_TURN = 4
_ROUNDS = 3
_BLOCK_TOKENS = 128  # vLLM caches only whole blocks

_METADATA = {"context_length": 32768, "embedding_length": _WIDTH, "feed_forward_length": _WIDTH}
_METADATA |= {"attention.head_count": 1, "attention.head_count_kv": 1, "attention.layer_norm_rms_epsilon": 1e-6}
_METADATA |= {"attention.key_length": _WIDTH, "attention.value_length": _WIDTH}
_SQUARE = (_WIDTH, _WIDTH)
_FEED_FORWARD = dict.fromkeys(["ffn_gate.weight", "ffn_up.weight", "ffn_down.weight"], _SQUARE)
_ATTENTION = dict.fromkeys(["attn_q.weight", "attn_k.weight", "attn_v.weight", "attn_output.weight"], _SQUARE)


def _norms(*names):
    return {f"{name}_norm.weight": (_WIDTH,) for name in names}


def _write(path, architecture, metadata, layers):
    tensors = dict.fromkeys(["token_embd.weight", "output.weight"], (_VOCABULARY, _WIDTH)) | _norms("output")
    for index, layer in enumerate(layers):
        tensors |= {f"blk.{index}.{part}": shape for part, shape in (layer | _FEED_FORWARD).items()}
    writer = gguf.GGUFWriter(path, architecture)
    by_type = {int: writer.add_uint32, float: writer.add_float32, list: writer.add_array}
    for key, value in (_METADATA | metadata | {"block_count": len(layers)}).items():
        by_type[type(value)](f"{architecture}.{key}", value)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(_TOKENS)
    writer.add_token_types(_KINDS)
    writer.add_add_bos_token(False)
    for name, shape in tensors.items():
        writer.add_tensor(name, np.zeros(shape, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def small_dense(folder, layers=2):
    return _write(folder / f"dense-{layers}.gguf", "llama", {}, [_ATTENTION | _norms("attn", "ffn")] * layers)


def small_sliding(folder):
    """Shaped like Gemma 3: five layers with a window to one that sees everything."""
    layer = _ATTENTION | _norms("attn", "attn_q", "attn_k", "post_attention", "ffn", "post_ffw")
    return _write(folder / "sliding.gguf", "gemma3", {"attention.sliding_window": 128}, [layer] * 6)


def small_hybrid(folder):
    """Shaped like Qwen3.5: three recurrent layers, one that attends, and one for MTP."""
    metadata = {"nextn_predict_layers": 1, "full_attention_interval": 4}
    metadata |= {"rope.dimension_sections": [11, 11, 10, 0], "rope.dimension_count": 64}
    metadata |= {"ssm.conv_kernel": 4, "ssm.state_size": 64, "ssm.group_count": 1}
    metadata |= {"ssm.time_step_rank": 2, "ssm.inner_size": 128}
    recurrent = _norms("attn", "post_attention", "ssm") | {"ssm_dt.bias": (2,), "ssm_a": (2,)}
    recurrent |= {"attn_qkv.weight": (256, _WIDTH), "attn_gate.weight": (128, _WIDTH), "ssm_out.weight": (_WIDTH, 128)}
    recurrent |= {"ssm_conv1d.weight": (256, 4), "ssm_beta.weight": (2, _WIDTH), "ssm_alpha.weight": (2, _WIDTH)}
    attention = _ATTENTION | _norms("attn", "post_attention", "attn_q", "attn_k") | {"attn_q.weight": (128, _WIDTH)}
    mtp = {"nextn.eh_proj.weight": (_WIDTH, 128), "nextn.enorm.weight": (_WIDTH,), "nextn.hnorm.weight": (_WIDTH,)}
    return _write(folder / "hybrid.gguf", "qwen35", metadata, [recurrent] * 3 + [attention, attention | mtp])


def all_stay_warm(port, conversations, depth, long_turns=1, opening=0):
    """Grow conversations to this depth in turns, and return whether the server's cache served every turn.

    Each takes `long_turns` to get near its depth, and then a few short ones. They share only their `opening`.
    """
    nearly = depth - _ROUNDS * _SHORT_TURN
    lengths = [nearly * turn // long_turns for turn in range(1, long_turns + 1)]
    lengths += range(nearly + _SHORT_TURN, depth + 1, _SHORT_TURN)
    texts = [[39] * opening + random.Random(one).choices(range(40, 120), k=depth) for one in range(conversations)]
    with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=300, trust_env=False) as client:
        for before, length in zip([0, *lengths], lengths, strict=False):
            for text in texts:
                body = {"prompt": text[:length], "max_tokens": 1, "temperature": 0}
                reply = client.post("/v1/completions", json=body)
                usage = reply.raise_for_status().json()["usage"]
                if (usage["prompt_tokens_details"] or {}).get("cached_tokens", 0) < before - _BLOCK_TOKENS:
                    return False
    return True
