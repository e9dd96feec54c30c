"""A puppet: a GGUF of 260 KB with which the real llama-server says what we choose, in milliseconds.

Its one layer does nothing, so each token alone decides the next. Every token embeds to one direction, and the output
matrix maps that direction to the token that is to follow. The vocabulary is the 256 bytes, and each whole phrase.

A puppet with a `cue` also notices whether that text is anywhere in the prompt, so it can call a tool and then answer.
"""

import json
from itertools import pairwise

import gguf
import numpy as np

REPLY = "81 / 9 = 9"
THOUGHT = "Nine nines are 81."

_WIDTH = 64
_BYTES = [f"<0x{byte:02X}>" for byte in range(256)]
_CONTROL = ["<unk>", "<|im_start|>", "<|im_end|>"]
_END = "<|im_end|>"
_OPEN_THOUGHT = "<think>\n"
_CUE_DIRECTION = _WIDTH - 1
# One cue in a long prompt outweighs an ordinary token, and no number of cues outweighs a phrase.
_CUE_WEIGHT = 1e6
_PHRASE_WEIGHT = 1e9


def tool_call(name, **arguments):
    """The phrase that calls a tool in the Hermes style, which is that of chatml-tools.jinja and of Qwen3."""
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def write_puppet(
    path,
    reply=(REPLY,),
    stops_thinking=True,
    layers=1,
    inner=_WIDTH,
    cue=None,
    answer=REPLY,
    template=None,
    pieces=(),
    context=32768,
):
    """After any prompt it says the phrases of `reply` and stops. If the template opens a thought, it thinks first.

    Once the text `cue` is in the prompt, it says `answer` in place of the reply.
    More `layers`, and a wider `inner` part of each, make it take more memory and change nothing else.
    With `pieces` of words in its vocabulary, a long prompt has fewer tokens.
    """
    phrases = [_OPEN_THOUGHT, THOUGHT, "</think>", *reply]
    said = [*reply, _END]
    follows = {_OPEN_THOUGHT: THOUGHT, THOUGHT: "</think>" if stops_thinking else THOUGHT} | dict(pairwise(said))
    if cue:
        phrases += [cue, answer]
        follows[answer] = _END
    tokens = _CONTROL + _BYTES + [*pieces] + phrases

    embedding = np.zeros((len(tokens), _WIDTH), np.float32)
    output = np.zeros_like(embedding)
    embedding[:, 0] = 1
    output[tokens.index(said[0]), 0] = 4
    for direction, (token, following) in enumerate(follows.items(), 1):
        embedding[tokens.index(token)] = np.eye(_WIDTH)[direction] * _PHRASE_WEIGHT
        output[tokens.index(following), direction] = 4

    # With no queries, attention is an average over the prompt. It carries the cue's direction to every later token.
    attention = {}
    if cue:
        embedding[tokens.index(cue), _CUE_DIRECTION] = 1
        output[tokens.index(answer), _CUE_DIRECTION] = 4
        carry = np.diag(np.eye(_WIDTH, dtype=np.float32)[_CUE_DIRECTION])
        attention = {"attn_v": carry, "attn_output": carry * _CUE_WEIGHT}

    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(layers)
    writer.add_context_length(context)
    writer.add_embedding_length(_WIDTH)
    writer.add_feed_forward_length(inner)
    writer.add_head_count(1)
    writer.add_head_count_kv(1)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(tokens)
    writer.add_token_scores([0.0] * len(tokens))
    kinds = [gguf.TokenType.CONTROL] * len(_CONTROL) + [gguf.TokenType.BYTE] * len(_BYTES)
    kinds += [gguf.TokenType.NORMAL] * len(pieces)
    writer.add_token_types(kinds + [gguf.TokenType.USER_DEFINED] * len(phrases))
    writer.add_unk_token_id(0)
    writer.add_bos_token_id(tokens.index("<|im_start|>"))
    writer.add_eos_token_id(tokens.index(_END))
    writer.add_add_bos_token(False)
    writer.add_add_space_prefix(False)
    if template:
        writer.add_chat_template(template)

    writer.add_tensor("token_embd.weight", embedding)
    writer.add_tensor("output.weight", output)
    writer.add_tensor("output_norm.weight", np.ones(_WIDTH, np.float32))
    shapes = dict.fromkeys(("attn_q", "attn_k", "attn_v", "attn_output"), (_WIDTH, _WIDTH))
    shapes |= {"ffn_gate": (inner, _WIDTH), "ffn_up": (inner, _WIDTH), "ffn_down": (_WIDTH, inner)}
    for layer in range(layers):
        for name in ("attn_norm", "ffn_norm"):
            writer.add_tensor(f"blk.{layer}.{name}.weight", np.ones(_WIDTH, np.float32))
        for name, shape in shapes.items():
            writer.add_tensor(f"blk.{layer}.{name}.weight", attention.get(name, np.zeros(shape, np.float32)))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def use_puppet(project, **manner):
    """Give a project's `tiny` pair the puppet's weights. Its gate then waives what takes a mind."""
    gate = {"prompt_tokens": 1500, "max_tokens": 32, "advisory": ["accuracy", "recall", "multi_turn"]}
    project.model("tiny", file=write_puppet(project.path / "puppet-F32.gguf", **manner), gate=gate)
