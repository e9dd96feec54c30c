"""Writing a llama-architecture safetensors folder as a Q8_0 GGUF.

`convert` runs this module as a program, with the folder and the file to write as its arguments.
"""

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from orchestrator.causes import Cause
from orchestrator.errors import BadInput
from orchestrator.weights.convert import llama_metadata

_NUMPY_TYPES = {"F32": "<f4", "F16": "<f2", "BF16": "<u2"}  # numpy has no bfloat16, so its bits are read as integers
_HEADER_LENGTH_BYTES = 8
_Q8_0_BLOCK = 32
# llama.cpp's name for each sequence of pre-tokenizers that we convert.
_PRE_TOKENIZERS = {("Digits", "ByteLevel"): "smollm", ("ByteLevel",): "gpt-2"}


def write_gguf(folder: Path, gguf_path: Path) -> None:
    """Convert the model in a folder. The GGUF appears under its name only when it is whole."""
    config = _read_json(folder / "config.json")
    metadata = llama_metadata(config, folder.name)
    gguf_path.parent.mkdir(parents=True, exist_ok=True)
    draft = gguf_path.with_suffix(".partial")

    writer = gguf.GGUFWriter(draft, "llama", use_temp_file=True)
    writer.add_name(gguf_path.stem.removesuffix("-Q8_0"))
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)
    for key, value in metadata.items():
        if isinstance(value, float):
            writer.add_float32(f"llama.{key}", value)
        else:
            writer.add_uint32(f"llama.{key}", value)
    _add_tokenizer(writer, folder, config)
    _add_tensors(writer, folder, metadata)

    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    draft.replace(gguf_path)


def _read_json(path: Path) -> Any:
    """Return what a JSON file holds, or an empty dict if there is no such file."""
    if not path.exists():
        return {}
    return json.loads(path.read_bytes())


def _add_tokenizer(writer: gguf.GGUFWriter, folder: Path, config: dict[str, Any]) -> None:
    tokenizer = _read_json(folder / "tokenizer.json")
    options = _read_json(folder / "tokenizer_config.json")
    pre_tokenizer = _pre_tokenizer_name(tokenizer)
    tokens, token_types = _vocabulary(tokenizer, config["vocab_size"])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre_tokenizer)
    writer.add_token_list(tokens)
    writer.add_token_types(token_types)
    writer.add_add_bos_token(bool(options.get("add_bos_token")))
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer, quiet=True)


def _pre_tokenizer_name(tokenizer: dict[str, Any]) -> str:
    """Return llama.cpp's name for the way that this tokenizer splits text. Raise if we do not know that way."""
    pre_tokenizer = tokenizer.get("pre_tokenizer") or {}
    steps = pre_tokenizer.get("pretokenizers", [pre_tokenizer])
    step_types = tuple(step.get("type") for step in steps)
    if step_types not in _PRE_TOKENIZERS:
        raise BadInput(Cause.NOT_CONVERTIBLE, "only the byte-level tokenizers of GPT-2 and SmolLM are converted")
    return _PRE_TOKENIZERS[step_types]


def _vocabulary(tokenizer: dict[str, Any], size: int) -> tuple[list[str], list[gguf.TokenType]]:
    """Return the text and the type of each token. An id that the tokenizer does not use gets a padding token."""
    tokens = [f"[PAD{token_id}]" for token_id in range(size)]
    token_types = [gguf.TokenType.UNUSED] * size
    for text, token_id in tokenizer["model"]["vocab"].items():
        tokens[token_id] = text
        token_types[token_id] = gguf.TokenType.NORMAL
    for added in tokenizer.get("added_tokens", []):
        tokens[added["id"]] = added["content"]
        token_types[added["id"]] = gguf.TokenType.CONTROL if added["special"] else gguf.TokenType.USER_DEFINED
    return tokens, token_types


def _add_tensors(writer: gguf.GGUFWriter, folder: Path, metadata: dict[str, int | float]) -> None:
    """Add every tensor under llama.cpp's name for it. Only matrices of whole blocks are quantised."""
    name_map = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, int(metadata["block_count"]))
    heads_of_rotated = {
        "q_proj.weight": metadata["attention.head_count"],
        "k_proj.weight": metadata["attention.head_count_kv"],
    }
    for stored_name, values in _stored_tensors(folder):
        if stored_name.endswith("rotary_emb.inv_freq"):
            continue
        name = name_map.get_name(stored_name, try_suffixes=(".weight",))
        if name is None:
            raise BadInput(Cause.NOT_CONVERTIBLE, f"the tensor {stored_name} is not part of the llama architecture")
        projection = stored_name.rpartition("self_attn.")[2]
        if heads := heads_of_rotated.get(projection):
            values = _interleave_halves(values, int(heads))
        if values.ndim == 2 and values.shape[1] % _Q8_0_BLOCK == 0:
            q8_0 = gguf.GGMLQuantizationType.Q8_0
            writer.add_tensor(name, gguf.quantize(values, q8_0), raw_dtype=q8_0)
        else:
            writer.add_tensor(name, values)


def _interleave_halves(values: NDArray[np.float32], heads: int) -> NDArray[np.float32]:
    """Reorder each head's rows: Transformers rotates the two halves of a head, and llama.cpp neighbouring pairs."""
    halves = values.reshape(heads, 2, -1, values.shape[1])
    return halves.swapaxes(1, 2).reshape(values.shape)


def _stored_tensors(folder: Path) -> Iterator[tuple[str, NDArray[np.float32]]]:
    """Yield the name and the values of each tensor in the folder's safetensors files.

    They are read by hand, since the safetensors package cannot give bfloat16 to numpy without torch.
    """
    for path in sorted(folder.glob("*.safetensors")):
        content = np.memmap(path, dtype=np.uint8, mode="r")
        header_bytes = int.from_bytes(content[:_HEADER_LENGTH_BYTES].tobytes(), "little")
        data_start = _HEADER_LENGTH_BYTES + header_bytes
        header = json.loads(content[_HEADER_LENGTH_BYTES:data_start].tobytes())
        header.pop("__metadata__", None)
        data = content[data_start:]
        for name, tensor in header.items():
            start, end = tensor["data_offsets"]
            values: NDArray[Any] = data[start:end].view(_NUMPY_TYPES[tensor["dtype"]])
            if tensor["dtype"] == "BF16":  # a bfloat16 is the upper half of a float32
                values = (values.astype(np.uint32) << 16).view(np.float32)
            yield name, np.asarray(values, dtype=np.float32).reshape(tensor["shape"])


if __name__ == "__main__":
    try:
        write_gguf(Path(sys.argv[1]), Path(sys.argv[2]))
    except BadInput as error:
        sys.stderr.write(error.message)
        sys.exit(error.exit_code)
