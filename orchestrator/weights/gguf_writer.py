"""Write a llama-architecture safetensors folder as a Q8_0 GGUF. Run as a module, with the folder and the file."""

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

_STORED_AS = {"F32": "<f4", "F16": "<f2", "BF16": "<u2"}
_Q8_0_BLOCK = 32


def write_gguf(folder: Path, target: Path) -> None:
    config = _json(folder / "config.json")
    metadata = llama_metadata(config, folder.name)
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_suffix(".partial")
    writer = gguf.GGUFWriter(draft, "llama", use_temp_file=True)
    writer.add_name(target.stem.removesuffix("-Q8_0"))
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
    draft.replace(target)


def _json(path: Path) -> Any:
    return json.loads(path.read_bytes()) if path.exists() else {}


def _add_tokenizer(writer: gguf.GGUFWriter, folder: Path, config: dict[str, Any]) -> None:
    tokenizer, options = _json(folder / "tokenizer.json"), _json(folder / "tokenizer_config.json")
    splitter = tokenizer.get("pre_tokenizer") or {}
    steps = tuple(step.get("type") for step in splitter.get("pretokenizers", [splitter]))
    family = {("Digits", "ByteLevel"): "smollm", ("ByteLevel",): "gpt-2"}.get(steps)
    if family is None:
        raise BadInput(Cause.NOT_CONVERTIBLE, "only the byte-level tokenizers of GPT-2 and SmolLM are converted")
    tokens = [f"[PAD{index}]" for index in range(config["vocab_size"])]
    kinds = [gguf.TokenType.UNUSED] * len(tokens)
    for text, index in tokenizer["model"]["vocab"].items():
        tokens[index], kinds[index] = text, gguf.TokenType.NORMAL
    for added in tokenizer.get("added_tokens", []):
        tokens[added["id"]] = added["content"]
        kinds[added["id"]] = gguf.TokenType.CONTROL if added["special"] else gguf.TokenType.USER_DEFINED
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(family)
    writer.add_token_list(tokens)
    writer.add_token_types(kinds)
    writer.add_add_bos_token(bool(options.get("add_bos_token")))
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer, quiet=True)


def _add_tensors(writer: gguf.GGUFWriter, folder: Path, metadata: dict[str, int | float]) -> None:
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, int(metadata["block_count"]))
    rotated = {"q_proj.weight": metadata["attention.head_count"], "k_proj.weight": metadata["attention.head_count_kv"]}
    for stored_name, values in _tensors(folder):
        if stored_name.endswith("rotary_emb.inv_freq"):
            continue
        name = names.get_name(stored_name, try_suffixes=(".weight",))
        if name is None:
            raise BadInput(Cause.NOT_CONVERTIBLE, f"the tensor {stored_name} is not part of the llama architecture")
        if heads := rotated.get(stored_name.rpartition("self_attn.")[2]):
            # Transformers rotates the two halves of a head; llama.cpp rotates neighbouring pairs.
            values = values.reshape(int(heads), 2, -1, values.shape[1]).swapaxes(1, 2).reshape(values.shape)
        if values.ndim == 2 and values.shape[1] % _Q8_0_BLOCK == 0:
            q8_0 = gguf.GGMLQuantizationType.Q8_0
            writer.add_tensor(name, gguf.quantize(values, q8_0), raw_dtype=q8_0)
        else:
            writer.add_tensor(name, values)


def _tensors(folder: Path) -> Iterator[tuple[str, NDArray[np.float32]]]:
    # Read by hand: the safetensors package cannot give bfloat16 to numpy without torch.
    for path in sorted(folder.glob("*.safetensors")):
        data = np.memmap(path, dtype=np.uint8, mode="r")
        start = 8 + int.from_bytes(data[:8].tobytes(), "little")
        index = json.loads(data[8:start].tobytes())
        index.pop("__metadata__", None)
        for name, entry in index.items():
            begin, end = entry["data_offsets"]
            values: NDArray[Any] = data[start + begin : start + end].view(_STORED_AS[entry["dtype"]])
            if entry["dtype"] == "BF16":
                values = (values.astype(np.uint32) << 16).view(np.float32)
            yield name, np.asarray(values, dtype=np.float32).reshape(entry["shape"])


if __name__ == "__main__":
    try:
        write_gguf(Path(sys.argv[1]), Path(sys.argv[2]))
    except BadInput as error:
        sys.stderr.write(error.message)
        sys.exit(error.exit_code)
