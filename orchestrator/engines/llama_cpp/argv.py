"""A registry entry, spelled as one build of llama-server wants it."""

from orchestrator.engines.flags import Flags, pairs, require_nothink_is_off, thinking_in, user_flags, without_thinking
from orchestrator.engines.llama_cpp.build import Build
from orchestrator.engines.values import Knobs
from orchestrator.errors import BadInput
from orchestrator.registry.values import NOTHINK, Model, Switch
from orchestrator.weights.values import Bundle

ALL_LAYERS = 999
KWARGS = "--chat-template-kwargs"
SPECULATION_TYPES = {
    "draft": "draft-simple",
    "mtp": "draft-mtp",
    "dspark": "draft-dspark",
    "eagle3": "draft-eagle3",
    "ngram": "ngram-simple",
}

_NGRAM_LOOKUP_TOKENS = 12
_SPELLINGS = {
    "-m": "--model",
    "-md": "--model-draft --spec-draft-model",
    "--mmproj": "-mm",
    "--alias": "-a",
    "-c": "--ctx-size",
    "-np": "--parallel",
    "-ngl": "--gpu-layers --n-gpu-layers",
    "-fa": "--flash-attn",
    "-b": "--batch-size",
    "-ub": "--ubatch-size",
    "-ctk": "--cache-type-k",
    "-ctv": "--cache-type-v",
    "-kvu": "--kv-unified -no-kvu --no-kv-unified",
    "-nkvo": "--no-kv-offload",
    "-ot": "--override-tensor",
    "-cmoe": "--cpu-moe",
    "-ncmoe": "--n-cpu-moe",
    "--threads": "-t",
    "--cache-ram": "-cram",
    "--ctx-checkpoints": "-ctxcp --swa-checkpoints",
    "--load-mode": "-lm --mmap --no-mmap",
    "--fit": "-fit",
    "--reasoning": "-rea",
    "--temp": "--temperature",
    "--jinja": "--no-jinja",
    "--embeddings": "--embedding",
    "--reranking": "--rerank",
    "-lv": "--verbosity --log-verbosity -v --verbose --log-verbose",
}
_CANONICAL = {other: name for name, others in _SPELLINGS.items() for other in others.split()}
_SWITCHES: dict[str, Switch] = {
    **dict.fromkeys(("on", "true", "1", "enabled"), "on"),
    **dict.fromkeys(("off", "false", "0", "disabled"), "off"),
}


def canonical(flag: str) -> str:
    flag = flag.replace("_", "-")
    return _CANONICAL.get(flag, flag)


def switch(value: str | None) -> Switch:
    return _SWITCHES.get(value or "", "auto")


def server_flags(model: Model, bundle: Bundle | None, build: Build) -> Flags:
    extra = _extra_flags(model)
    words = [*_files(model, bundle), *_sizes(model, build), *_speculation(model, bundle, build), "--jinja"]
    words += {"embedding": ["--embeddings"], "rerank": ["--reranking"]}.get(model.kind, [])
    words += pairs(
        {f"--{key.replace('_', '-')}": getattr(model.sampling, key) for key in model.sampling.__struct_fields__}
    )
    thinking, kwargs = _thinking(model, build)
    # Left on, --fit shrinks the context or the offload in silence, and the fit would have sized something else.
    words += [*thinking, *(["--fit", "off"] if build.takes("--fit") else [])]
    # The change that hid the memory sizes below level 4 also added this flag. Before it, 4 meant debug.
    words += ["-lv", 4] if build.takes("--no-log-timestamps") else []
    final = Flags(words, canonical, f"{model.name} ({model.where})").then(*extra.words)
    final = final.with_json(KWARGS, kwargs | extra.json(KWARGS)) if kwargs else final
    require_nothink_is_off(model, reasoning_of(final))
    return final


def _extra_flags(model: Model) -> Flags:
    extra = user_flags(model, canonical)
    if model.reasoning_parser or model.nodes:
        key, instead = ("nodes", "rpc") if model.nodes else ("reasoning_parser", "reasoning_format")
        raise BadInput("no_equivalent", f"{model.name} ({model.where}): llama.cpp has no {key}.", f"Use {instead}.")
    if not model.reasoning_beats_args:
        return extra
    if model.reasoning == "off" or extra.get("--reasoning-budget") == "0":
        extra = extra.without("--reasoning-budget")
    return extra.without("--reasoning").with_json(KWARGS, without_thinking(extra.json(KWARGS)))


def _files(model: Model, bundle: Bundle | None) -> list[object]:
    placeholder = f"<{':'.join(filter(None, [model.repo, model.file or model.quant]))}>"
    projector = bundle.projector.path if bundle and bundle.projector else model.mmproj
    return pairs(
        {
            "-m": bundle.main.path if bundle and bundle.main.format == "gguf" else placeholder,
            "--mmproj": projector,
            "--alias": model.name,
            "--host": model.host,
            "--port": model.port,
            "--rpc": ",".join(model.rpc) or None,
        }
    )


def _sizes(model: Model, build: Build) -> list[object]:
    words = pairs(
        {
            "-c": model.ctx_size,
            "-np": model.n_parallel,
            "-ngl": ALL_LAYERS if model.n_gpu_layers in ("all", -1) else model.n_gpu_layers,
            "-fa": model.flash_attn,
            "-b": model.batch_size,
            "-ub": model.ubatch_size,
            "-ctk": model.cache_type_k and model.cache_type_k.lower(),
            "-ctv": model.cache_type_v and model.cache_type_v.lower(),
            "--threads": model.threads,
            # A build without the flag has no host prompt cache, and so is under any cap.
            "--cache-ram": model.cache_ram_mib if build.takes("--cache-ram") else None,
        }
    )
    if model.mmap is None:
        return words
    if build.takes("--load-mode"):
        return [*words, "--load-mode", "mmap" if model.mmap else "none"]
    return words if model.mmap else [*words, "--no-mmap"]


def _thinking(model: Model, build: Build) -> tuple[list[object], dict[str, object]]:
    """Flags, and arguments for the chat template."""
    reasoning = model.reasoning
    if reasoning is None and model.name.endswith(NOTHINK) and reasoning_of(_extra_flags(model)) == "auto":
        reasoning = "off"
    budget = None if reasoning == "off" else model.reasoning_budget
    kwargs: dict[str, object] = {"reasoning_effort": model.reasoning_effort} if model.reasoning_effort else {}
    if not build.takes("--reasoning"):
        kwargs |= {"enable_thinking": reasoning == "on"} if reasoning in ("on", "off") else {}
        reasoning, budget = None, 0 if reasoning == "off" else budget
    flags = {"--reasoning": reasoning, "--reasoning-budget": budget, "--reasoning-format": model.reasoning_format}
    return pairs({"--chat-template-file": model.chat_template_file, **flags}), kwargs


def supported_methods(build: Build) -> list[str]:
    types = build.speculation_types
    return [method for method, name in SPECULATION_TYPES.items() if name in types or method == "draft"]


def _speculation(model: Model, bundle: Bundle | None, build: Build) -> list[object]:
    method, tokens = model.speculative.method, model.speculative.tokens
    if method == "off":
        return []
    if build.help_text is not None and method not in (supported := supported_methods(build)):
        message = f'{model.name} cannot start: engine "{model.engine_spec.name}" has no {method} speculation.'
        raise BadInput("unsupported_speculation", message, f"Use one of {', '.join(supported)}, or a newer pin.")
    by_draft = "--spec-draft-n-max" if build.takes("--spec-draft-n-max") else "--draft-max"
    lengths: dict[str, object] = {by_draft: tokens}
    if method == "ngram":
        size = "--spec-ngram-simple-size" if build.takes("--spec-ngram-simple-size-m") else "--spec-ngram-size"
        # It drops, in silence, every draft that is shorter than the n-gram that it looked up.
        lengths = {f"{size}-m": tokens, f"{size}-n": tokens if tokens and tokens < _NGRAM_LOOKUP_TOKENS else None}
    has_type = build.help_text is None or SPECULATION_TYPES[method] in build.speculation_types
    return pairs(
        {
            "--spec-type": SPECULATION_TYPES[method] if has_type else None,
            "-md": bundle.draft.path if bundle and bundle.draft else model.speculative.draft,
            **lengths,
        }
    )


def reasoning_of(flags: Flags) -> Switch:
    # Seen on b9222: the template's own argument beats --reasoning.
    declared = thinking_in(flags.json(KWARGS)) or switch(flags.get("--reasoning"))
    return "off" if declared == "auto" and flags.get("--reasoning-budget") == "0" else declared


def gpu_layers_of(flags: Flags) -> int | None:
    """None leaves it to the engine, which offloads everything if it has a GPU."""
    if flags.get("-ngl") in (None, "auto"):
        return None
    return ALL_LAYERS if flags.get("-ngl") in ("all", "-1") else flags.number("-ngl")


def slots_of(flags: Flags) -> tuple[int | None, bool]:
    """The number of slots if it is set, and whether they share one cache."""
    slots = flags.number("-np")
    if slots is None or slots < 1:
        return None, True
    unified = flags.find("-kvu")
    return slots, unified is not None and "no-" not in unified.words[0]


def knobs_of(flags: Flags) -> Knobs:
    ctx_size, (slots, shared) = flags.number("-c") or None, slots_of(flags)
    reasoning, budget = reasoning_of(flags), flags.number("--reasoning-budget")
    spec_type = flags.get("--spec-type") or "none"
    methods = [method for method in reversed(SPECULATION_TYPES) if method in spec_type]
    return Knobs(
        host=flags.get("--host") or "",
        port=flags.number("--port") or 0,
        model_id=(flags.get("--alias") or "").partition(",")[0],
        reasoning=reasoning,
        reasoning_budget=budget if reasoning != "off" and budget is not None and budget >= 0 else None,
        ctx_size=ctx_size,
        ctx_per_slot=ctx_size and (ctx_size if shared else ctx_size // (slots or 1)),
        slots=slots,
        kv_types=(flags.get("-ctk") or "f16", flags.get("-ctv") or "f16"),
        gpu_layers=gpu_layers_of(flags),
        template_file=flags.get("--chat-template-file"),
        speculative=methods[0] if methods else "draft" if "-md" in flags else "off",
    )
