"""GGUF files that are all header: the tensors are a sparse hole."""

import json
import math
import random

import gguf
import numpy as np

Q4_0 = gguf.GGMLQuantizationType.Q4_0
Q8_0 = gguf.GGMLQuantizationType.Q8_0
F32 = gguf.GGMLQuantizationType.F32


def write_sparse(path, architecture, metadata, tensors, vocabulary=0, quant=Q8_0):
    """`tensors` maps a name to its shape, rows first."""
    writer = gguf.GGUFWriter(path, architecture)
    for key, value in metadata.items():
        key = key if key.startswith(("split.", "general.", "adapter.")) else f"{architecture}.{key}"
        kind = {
            "split.no": writer.add_uint16,
            "split.count": writer.add_uint16,
            "split.tensors.count": writer.add_int32,
        }
        by_type = {int: writer.add_uint32, float: writer.add_float32, list: writer.add_array, str: writer.add_string}
        kind.get(key, by_type[type(value)])(key, value)
    writer.add_tokenizer_model("gpt2" if vocabulary else "none")
    if vocabulary:
        writer.add_tokenizer_pre("gpt-2")
        writer.add_token_list([f"token{index}" for index in range(vocabulary)])
        writer.add_token_types([1] * vocabulary)
        writer.add_token_merges([f"token {index}" for index in range(vocabulary)])
    total = 0
    for name, shape in tensors.items():
        kind = quant if len(shape) > 1 and shape[-1] % 32 == 0 else F32
        block, block_bytes = gguf.GGML_QUANT_SIZES[kind]
        size = math.prod(shape) // block * block_bytes
        writer.add_tensor_info(name, shape, np.dtype(np.float32), size, raw_dtype=kind)
        total += writer.ggml_pad(size, 32)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    with path.open("r+b") as file:
        file.truncate(writer.ggml_pad(path.stat().st_size, 32) + total)
    return path


def dense_model(
    folder, name="dense-Q8_0", layers=2, width=256, shards=1, vocabulary=0, architecture="llama", ctx=131072, experts=0
):
    """A llama-shaped model. 104 layers of width 8192 make 97 GB. With `experts` it is shaped like Mixtral."""
    heads, tokens, inner = width // 128, vocabulary or 1024, width * 7 // 2
    kv_heads = max(heads // 8, 1)
    metadata = {
        "block_count": layers,
        "context_length": ctx,
        "embedding_length": width,
        "feed_forward_length": inner,
        "vocab_size": tokens,
        "attention.head_count": heads,
        "attention.head_count_kv": kv_heads,
        "attention.layer_norm_rms_epsilon": 1e-5,
    }
    layer = {"attn_norm": (width,), "ffn_norm": (width,), "attn_q": (width, width), "attn_output": (width, width)}
    layer |= {"attn_k": (kv_heads * 128, width), "attn_v": (kv_heads * 128, width)}
    feed_forward = {"ffn_gate": (inner, width), "ffn_up": (inner, width), "ffn_down": (width, inner)}
    if experts:
        metadata |= {"expert_count": experts, "expert_used_count": 2}
        feed_forward = {f"{part}_exps": (experts, *shape) for part, shape in feed_forward.items()}
        feed_forward["ffn_gate_inp"] = (experts, width)
    layer |= feed_forward
    tensors = {"token_embd.weight": (tokens, width), "output_norm.weight": (width,), "output.weight": (tokens, width)}
    tensors |= {f"blk.{index}.{part}.weight": shape for index in range(layers) for part, shape in layer.items()}
    folder.mkdir(parents=True, exist_ok=True)
    if shards == 1:
        return [write_sparse(folder / f"{name}.gguf", architecture, metadata, tensors, vocabulary)]
    return [
        write_sparse(
            folder / f"{name}-{index + 1:05}-of-{shards:05}.gguf",
            architecture,
            ({} if index else metadata)
            | {"split.no": index, "split.count": shards, "split.tensors.count": len(tensors)},
            dict(list(tensors.items())[index::shards]),
            0 if index else vocabulary,
        )
        for index in range(shards)
    ]


def adapter(path, width=256, architecture="llama"):
    """A LoRA of zeros for two tensors of a `dense_model` of this width."""
    tensors = {"blk.0.attn_q.weight.lora_a": (4, width), "blk.0.attn_q.weight.lora_b": (width, 4)}
    tensors |= {"blk.0.ffn_up.weight.lora_a": (4, width), "blk.0.ffn_up.weight.lora_b": (width * 7 // 2, 4)}
    return write_sparse(path, architecture, {"general.type": "adapter", "adapter.type": "lora"}, tensors, quant=F32)


def hybrid_model(folder, name="hybrid", layers=8, vocabulary=1024, only_mtp=False, quant=Q8_0):
    """Shaped like Qwen3.5: three recurrent layers to each that attends, and then one layer for MTP."""
    width, inner = 1024, 4096
    metadata = {"block_count": layers + 1, "nextn_predict_layers": 1, "context_length": 131072}
    metadata |= {"embedding_length": width, "feed_forward_length": inner, "vocab_size": vocabulary}
    metadata |= {"attention.head_count": 8, "attention.head_count_kv": 2, "attention.layer_norm_rms_epsilon": 1e-6}
    metadata |= {"attention.key_length": 128, "attention.value_length": 128, "full_attention_interval": 4}
    metadata |= {"rope.dimension_sections": [11, 11, 10, 0], "rope.dimension_count": 64}
    metadata |= {"ssm.conv_kernel": 4, "ssm.state_size": 128, "ssm.group_count": 8}
    metadata |= {"ssm.time_step_rank": 16, "ssm.inner_size": 2048}
    common = {"attn_norm.weight": (width,), "post_attention_norm.weight": (width,), "ffn_down.weight": (width, inner)}
    common |= {"ffn_gate.weight": (inner, width), "ffn_up.weight": (inner, width)}
    recurrent = {"attn_qkv.weight": (4096, width), "attn_gate.weight": (2048, width), "ssm_out.weight": (width, 2048)}
    recurrent |= {"ssm_conv1d.weight": (4096, 4), "ssm_dt.bias": (16,), "ssm_a": (16,), "ssm_norm.weight": (128,)}
    recurrent |= {"ssm_beta.weight": (16, width), "ssm_alpha.weight": (16, width)}
    attention = {"attn_q.weight": (2048, width), "attn_k.weight": (256, width), "attn_v.weight": (256, width)}
    attention |= {"attn_output.weight": (width, 1024), "attn_q_norm.weight": (128,), "attn_k_norm.weight": (128,)}
    mtp = {"nextn.eh_proj.weight": (width, 2 * width), "nextn.enorm.weight": (width,), "nextn.hnorm.weight": (width,)}
    parts = {} if only_mtp else {index: recurrent if (index + 1) % 4 else attention for index in range(layers)}
    parts[layers] = attention | mtp
    tensors = dict.fromkeys(["token_embd.weight", "output.weight"], (vocabulary, width)) | {
        "output_norm.weight": (width,)
    }
    tensors |= {f"blk.{index}.{part}": shape for index, own in parts.items() for part, shape in (common | own).items()}
    return write_sparse(folder / f"{name}.gguf", "qwen35", metadata, tensors, vocabulary, quant)


def model_with_a_table(folder, layers=6, vocabulary=1024, table_width=8192):
    """Shaped like Gemma 4 E4B, which looks up a row of a large table for each token and layer."""
    width, row = 256, layers * table_width
    metadata = {"block_count": layers, "context_length": 131072, "embedding_length": width, "vocab_size": vocabulary}
    metadata |= {"feed_forward_length": 512, "attention.head_count": 2, "attention.head_count_kv": 1}
    metadata |= {"attention.layer_norm_rms_epsilon": 1e-6, "embedding_length_per_layer_input": table_width}
    metadata |= {"attention.sliding_window": 512, "attention.sliding_window_pattern": [True] * (layers - 1) + [False]}
    for key in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
        metadata |= {key: 128, f"{key}_swa": 128}
    layer = dict.fromkeys(["attn_norm", "post_attention_norm", "ffn_norm", "post_ffw_norm", "post_norm"], (width,))
    layer |= {"attn_q": (256, width), "attn_k": (128, width), "attn_output": (width, 256)}
    layer |= {
        "attn_q_norm": (128,),
        "attn_k_norm": (128,),
        "inp_gate": (table_width, width),
        "proj": (width, table_width),
    }
    layer |= {"ffn_gate": (512, width), "ffn_up": (512, width), "ffn_down": (width, 512)}
    tensors = {"token_embd": (vocabulary, width), "output_norm": (width,), "rope_freqs": (64,)}
    tensors |= {"per_layer_token_embd": (vocabulary, row), "per_layer_model_proj": (row, width)}
    tensors |= {"per_layer_proj_norm": (table_width,)}
    tensors |= {f"blk.{index}.{part}": shape for index in range(layers) for part, shape in layer.items()}
    tensors = {f"{name}.weight": shape for name, shape in tensors.items()}
    return write_sparse(folder / "table.gguf", "gemma4", metadata, tensors, vocabulary)


def gemma_assistant(folder, layers=2, vocabulary=1024):
    """Shaped like Gemma 4's drafter for `model_with_a_table`. It reads that model's cache, and keeps none."""
    width, target_width = 128, 256
    metadata = {"block_count": layers, "nextn_predict_layers": layers, "context_length": 131072}
    metadata |= {"embedding_length": width, "embedding_length_out": target_width, "vocab_size": vocabulary}
    metadata |= {"feed_forward_length": 512, "attention.head_count": 2, "attention.head_count_kv": 1}
    metadata |= {"attention.layer_norm_rms_epsilon": 1e-6, "attention.sliding_window": 512}
    metadata |= {"attention.sliding_window_pattern": [True] * (layers - 1) + [False]}
    for key in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
        metadata |= {key: 128, f"{key}_swa": 128}
    layer = dict.fromkeys(["attn_norm", "post_attention_norm", "ffn_norm", "post_ffw_norm"], (width,))
    layer |= {"attn_q": (256, width), "attn_output": (width, 256), "attn_q_norm": (128,), "layer_output_scale": (1,)}
    layer |= {"ffn_gate": (512, width), "ffn_up": (512, width), "ffn_down": (width, 512)}
    tensors = {"token_embd": (vocabulary, width), "output_norm": (width,), "rope_freqs": (64,)}
    tensors |= {"nextn.pre_projection": (width, 2 * target_width), "nextn.post_projection": (target_width, width)}
    tensors |= {f"blk.{index}.{part}": shape for index in range(layers) for part, shape in layer.items()}
    tensors = {f"{name}.weight": shape for name, shape in tensors.items()}
    return write_sparse(folder / "mtp-assistant.gguf", "gemma4-assistant", metadata, tensors, vocabulary)


def filled(path, seed):
    """The same model with other weights."""
    with path.open("r+b") as file:
        file.seek(path.stat().st_size // 2)
        file.write(random.Random(seed).randbytes(path.stat().st_size // 4))
    return path


def huge_model(folder, vocabulary=0):
    return dense_model(folder, "huge-UD-Q2_K_XL", layers=104, width=8192, shards=3, vocabulary=vocabulary)


def safetensors_model(folder, config, size_bytes=2**30):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    with (folder / "model.safetensors").open("wb") as weights:
        weights.truncate(size_bytes)
    return folder
