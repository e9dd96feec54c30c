"""A `vllm serve` command line as registry keys: the reverse of `argv`."""

import os

from orchestrator.engines.command_line import CommandLine, unusable
from orchestrator.engines.vllm.argv import DEFAULT_SLOTS, KV_BYTES, METHODS, ORIGINS, UTILISATION, human_number
from orchestrator.engines.vllm.ranks import KEY_GUARD
from orchestrator.registry.schema import AUTO
from orchestrator.weights.naming import hub_keys

_TEXT_FLAGS = {"host": "--host", "port": "--port", "revision": "--revision", "reasoning_parser": "--reasoning-parser"}
_COUNTS = {"ctx_size": "--max-model-len", "n_parallel": "--max-num-seqs", "batch_size": "--max-num-batched-tokens"}
_OF_ONE_RANK = ("--nnodes", "--node-rank", "--master-addr")


def adopt(line: CommandLine) -> None:
    if "--headless" in line.flags:
        raise unusable(
            "it starts a worker, not a server", "Add the first node's command, and list the others in nodes."
        )
    _weights(line)
    for key, flag in _TEXT_FLAGS.items():
        line.take(key, flag)
    for key, flag in _COUNTS.items():
        line.take(key, flag, human_number)
    if (line.flags.get("--kv-cache-dtype") or "").startswith("fp8"):
        line.keys |= dict.fromkeys(("cache_type_k", "cache_type_v"), line.pop("--kv-cache-dtype"))
    if "--tool-call-parser" in line.flags and line.pop("--enable-auto-tool-choice") is not None:
        line.take("tool_parser", "--tool-call-parser")
    if line.drop_if("--runner", "pooling"):
        line.set("kind", "rerank" if "rerank" in f"{line.keys}".lower() else "embedding")
    _template(line)
    _speculation(line)
    _slots(line)
    _nodes(line)
    line.drop_if("--served-model-name", line.name)
    line.drop_if(ORIGINS, "[]")
    if "api_key_env" in line.keys:
        line.drop_if("--middleware", KEY_GUARD)
    for flag in ("--enable-prompt-tokens-details", "--enable-tokenizer-info-endpoint"):
        line.drop_if(flag, flag)


def _weights(line: CommandLine) -> None:
    first = line.flags.words[0] if line.flags.words else "-"
    model = line.pop("--model") if first.startswith("-") else first
    if model == first:
        line.pop(line.flags.items[0].name)
    if not model:
        raise unusable("it names no model")
    if _is_a_path(line, model):
        line.set("file", line.path(model))
    else:
        line.keys |= hub_keys(model)


def _is_a_path(line: CommandLine, text: str) -> bool:
    place = line.place_of(text)
    return text.startswith(("/", ".", "~")) or bool(place and os.path.exists(place))  # noqa: PTH110 - Path's raises on a long name


def _template(line: CommandLine) -> None:
    """The flag also takes a template's own text."""
    template = line.flags.get("--chat-template")
    if not template or "{" in template:
        return
    if _is_a_path(line, template) and (place := line.place_of(template)):
        line.set("chat_template_file", place)
        line.pop("--chat-template")
    else:
        line.notes.append(f"its chat template, {template}, is not on this machine: the image must have it")


def _speculation(line: CommandLine) -> None:
    """Only a configuration that the keys can say whole."""
    config = line.flags.folded().json("--speculative-config")
    method = next((ours for ours, theirs in METHODS.items() if theirs == config.get("method")), None)
    draft, tokens = config.pop("model", None), config.get("num_speculative_tokens")
    is_all_said = method not in (None, "ngram") and config.keys() == {"method", "num_speculative_tokens"}
    if is_all_said:
        line.flags = line.flags.folded().without("--speculative-config")
        line.keys["speculative"] = {"method": method, "tokens": tokens}
    if is_all_said and isinstance(draft, str):
        line.set("speculative.draft", line.path(draft) if _is_a_path(line, draft) else draft)
    elif draft:
        line.notes.append("the drafter in --speculative-config is not downloaded or sized: set speculative.draft")


def _slots(line: CommandLine) -> None:
    if "n_parallel" in line.keys or "--max-num-seqs" in line.flags:
        return
    if UTILISATION in line.flags or KV_BYTES in line.flags:
        line.set("n_parallel", AUTO)
    else:
        line.notes.append(f"it gets a pool for {DEFAULT_SLOTS} requests, not most of the box: n_parallel changes that")


def _nodes(line: CommandLine) -> None:
    for flag in _OF_ONE_RANK:
        line.pop(flag)
    ranks = 1
    for kind in ("tensor", "pipeline"):
        ranks *= line.flags.number(f"--{kind}-parallel-size") or 1
    if ranks > 1:
        line.notes.append(f"it is split over {ranks} GPUs: if they are in several boxes, list those in nodes")
    if line.flags.get("--distributed-executor-backend") == "ray":
        line.notes.append("nodes starts no Ray cluster: take --distributed-executor-backend out of extra_args for it")
