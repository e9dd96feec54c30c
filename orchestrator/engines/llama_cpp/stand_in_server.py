"""Make a llama-server that treats requests as an entry's own would, from nothing but its model's header.

Its model has the real template and vocabulary, and one tiny layer of zeros. It can apply the template, build a
grammar and count tokens. What it would generate means nothing.
"""

import math
import re
import struct
from pathlib import Path

from msgspec.structs import replace

from orchestrator.causes import Cause
from orchestrator.engines.base import DEVICE_VARIABLES_BY_BACKEND, NoStandIn, StandInPlan
from orchestrator.engines.command import Invocation
from orchestrator.engines.flags import Flags
from orchestrator.engines.llama_cpp import argv, implied, install
from orchestrator.engines.llama_cpp.build import Build, words_for_setting
from orchestrator.engines.llama_cpp.flag_table import one_name
from orchestrator.engines.llama_cpp.stand_ins import tensor_description, write_sparse
from orchestrator.engines.pins.store import Installation
from orchestrator.registry.schema import Entry
from orchestrator.units import round_up
from orchestrator.weights.files import Weights
from orchestrator.weights.gguf_header import Header, SkippedArray, Tensor, raw_values
from orchestrator.weights.read import shard_headers

_ARCHITECTURE = "llama"
_WIDTH = 8  # so the cache takes 32 bytes for each token
_ALIGNMENT = 32
_F32_BYTES = 4
_UINT32_TYPE = 4
_FLOAT32_TYPE = 6
_STRING_TYPE = 8

# Only these flags are passed on. Any other might load a file, open a door or take memory.
_SHAPES_A_PROMPT = re.compile(r"(?!.*(?:spec|draft)).*(?:jinja|template|reasoning|think|chat|prefill-assistant).*")
_SHAPES_A_SLOT = re.compile(r"-c|-np|-kvu|--no-kv-unified|--kv-unified-per-slot|--(?:rope|yarn)-.*")
_KEPT_KEYS = re.compile(r"tokenizer\..*|general\.name")
_KEPT_KEYS_OF_ARCHITECTURE = re.compile(r"context_length|rope\.scaling\..*")
_SMALLEST_CONTEXT = 256
# These keep the stand-in small, off the GPU, and closed to web pages. Each is passed if the build has it.
_OWN_FLAGS = (
    "-ngl 0",
    "-dev none",
    "--threads 1",
    "-b 32",
    "-ub 32",
    "--no-warmup",
    "--fit off",
    f"{argv.CACHE_RAM} 0",
    f"{argv.ORIGINS} {argv.LOCAL_PAGES}",
)


def stand_in_invocation(entry: Entry, weights: Weights, installation: Installation, plan: StandInPlan) -> Invocation:
    """Write the stand-in's model into the plan's folder, unless it is there, and return what serves it."""
    if weights.format != "gguf":
        hint = f"Convert them first: orchestrator pull {entry.name}"
        raise NoStandIn(Cause.NO_WEIGHTS, "Its weights are not a GGUF yet.", hint)
    header = shard_headers(weights)[0]
    if not _vocabulary_size(header):
        raise NoStandIn(Cause.BAD_GGUF, "Its header has no vocabulary.", "Check that this is the right file.")
    model = plan.folder / "stand-in.gguf"
    if not model.exists():
        _write_model(header, model)

    build = install.build_of(installation)
    flags = _kept_flags(_all_flags(entry, installation, build), header)
    if not plan.has_own_context:
        flags = flags.without("--kv-unified-per-slot").then("-c", _SMALLEST_CONTEXT, "-np", 1)
    flags = flags.then("-m", model, "--alias", plan.model_id, "--host", plan.host, "--port", plan.port)
    for words in map(str.split, _OWN_FLAGS):
        if build.takes(words[0]):
            flags = flags.then(*words)

    env = {name: value for name, value in entry.env.items() if not name.startswith("LLAMA_")}
    for names in DEVICE_VARIABLES_BY_BACKEND.values():  # even an idle back end takes memory on each GPU that it sees
        env |= dict.fromkeys(names, "")
    if not installation.image:  # what it needs of the user's config.ini is among the flags
        env["XDG_CONFIG_HOME"] = str(plan.folder)
    call = install.program_call(*flags.words, entry=replace(entry, env=env))
    call = replace(call, reads=[model], named_files=implied.files_named_by(entry, flags))
    return install.as_built(call, installation)


def _all_flags(entry: Entry, installation: Installation, build: Build) -> Flags:
    """Return the server's flags, after those that a config.ini or a variable gives it."""
    settings: list[tuple[str, str]] = []
    for path in implied.config_files(entry, installation):
        settings += implied.read_config(path).items()
    settings += [(name, value) for name, value in entry.env.items() if name.startswith("LLAMA_")]
    words = []
    for key, value in settings:
        setting = words_for_setting(key, value, build)
        if setting and build.takes(setting[0]):
            words += setting
    flags = argv.server_flags(entry, None, build).after(*words)
    return Flags(build.with_known_spellings(flags), one_name, entry.label)


def _kept_flags(flags: Flags, header: Header) -> Flags:
    """Return the flags that bear on a prompt or on the size of a slot."""
    words: list[str] = []
    overrides = []
    for flag in flags.items:
        if _SHAPES_A_PROMPT.fullmatch(flag.name) or _SHAPES_A_SLOT.fullmatch(flag.name):
            words += flag.words
        elif flag.name == "--override-kv":
            for override in flag.value.split(","):
                key, _, value = override.partition("=")
                if own_key := _key_in_stand_in(key, header):
                    overrides.append(f"{own_key}={value}")
    if overrides:
        words += ["--override-kv", ",".join(overrides)]
    return Flags(words, one_name, "the stand-in")


def _key_in_stand_in(key: str, header: Header) -> str | None:
    """Return what the stand-in calls one of the model's keys, or None if it does without that key."""
    if _KEPT_KEYS.fullmatch(key):
        return key
    architecture, _, name = key.partition(".")
    if architecture == header.architecture and _KEPT_KEYS_OF_ARCHITECTURE.fullmatch(name):
        return f"{_ARCHITECTURE}.{name}"
    return None


def _vocabulary_size(header: Header) -> int:
    tokens = header.metadata.get("tokenizer.ggml.tokens")
    if isinstance(tokens, SkippedArray):
        return tokens.length
    return len(tokens) if isinstance(tokens, list) else 0


def _write_model(header: Header, path: Path) -> None:
    """Write a GGUF of one layer. The vocabulary is copied as bytes, since parsing it would take seconds."""
    values = {
        "general.architecture": struct.pack("<I", _STRING_TYPE) + _string(_ARCHITECTURE),
        f"{_ARCHITECTURE}.attention.layer_norm_rms_epsilon": struct.pack("<If", _FLOAT32_TYPE, 1e-5),
    }
    counts = {"block_count": 1, "attention.head_count": 1, "embedding_length": _WIDTH, "feed_forward_length": _WIDTH}
    for name, count in counts.items():
        values[f"{_ARCHITECTURE}.{name}"] = struct.pack("<II", _UINT32_TYPE, count)
    for key, value in raw_values(header).items():
        if own_key := _key_in_stand_in(key, header):
            values[own_key] = value

    shapes: dict[str, tuple[int, ...]] = {"token_embd": (_WIDTH, _vocabulary_size(header))}
    shapes |= dict.fromkeys(["output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"], (_WIDTH,))
    for part in ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"):
        shapes[f"blk.0.{part}"] = (_WIDTH, _WIDTH)

    raw = bytearray(b"GGUF" + struct.pack("<IQQ", 3, len(shapes), len(values)))
    for key, value in values.items():
        raw += _string(key) + value
    offset = 0
    for name, shape in shapes.items():
        tensor = Tensor(f"{name}.weight", shape, 0, math.prod(shape) * _F32_BYTES)
        raw += tensor_description(tensor, offset)
        offset += round_up(tensor.size_bytes, _ALIGNMENT)
    write_sparse(path, raw, round_up(len(raw), _ALIGNMENT) + offset)


def _string(text: str) -> bytes:
    data = text.encode()
    return struct.pack("<Q", len(data)) + data
