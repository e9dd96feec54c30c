"""A registry entry, spelled as one build of llama-server wants it."""

from orchestrator.engines.base import Knobs, budget_in_force
from orchestrator.engines.flags import (
    HUB_TOKEN,
    Flags,
    pairs,
    require_nothink_is_off,
    require_speculation_method,
    thinking_in,
    user_flags,
    without_thinking,
)
from orchestrator.engines.llama_cpp.flag_table import Build
from orchestrator.registry.schema import AUTO, NOTHINK, Entry, Switch
from orchestrator.weights.files import Bundle

ALL_LAYERS = 999
KWARGS = "--chat-template-kwargs"
ORIGINS, LOCAL_PAGES = "--cors-origins", "localhost"
SPECULATION_TYPES = {
    "draft": "draft-simple",
    "mtp": "draft-mtp",
    "dspark": "draft-dspark",
    "eagle3": "draft-eagle3",
    "ngram": "ngram-simple",
}

# Keys whose value goes to one flag as it is.
PLAIN_FLAGS = {
    "ctx_size": "-c",
    "n_parallel": "-np",
    "n_gpu_layers": "-ngl",
    "n_cpu_moe": "-ncmoe",
    "flash_attn": "-fa",
    "batch_size": "-b",
    "ubatch_size": "-ub",
    "cache_type_k": "-ctk",
    "cache_type_v": "-ctv",
    "threads": "--threads",
    "cache_ram_mib": "--cache-ram",
}
SAMPLING_FLAGS = {"temp": "--temp", "top_p": "--top-p", "top_k": "--top-k", "min_p": "--min-p"}
KEYS = {  # see `Engine.keys`
    **PLAIN_FLAGS,
    **{f"sampling.{key}": flag for key, flag in SAMPLING_FLAGS.items()},
    **dict.fromkeys(("repo", "file", "quant"), "-m"),
    **{key: f"--{key}" for key in ("mmproj", "host", "port", "rpc")},
    "allowed_origins": ORIGINS,
    "mmap": "--load-mode",
    "reasoning": "",  # see `Model.reasoning_beats_args`
    "reasoning_budget": "--reasoning-budget",
    "reasoning_format": "--reasoning-format",
    "reasoning_effort": f"{KWARGS} reasoning_effort",
    "chat_template_file": "--chat-template(-file)?",
    "speculative.method": "--spec-.*|--draft.*|-md",
    "speculative.draft": "-md",
    "speculative.tokens": "--spec-draft-n-max|--draft(-max|-n)?|--spec-ngram.*-size-m",
}
INSTEAD_OF = {
    "nodes": "Use rpc.",
    "reasoning_parser": "Use reasoning_format.",
    "tool_parser": "llama.cpp chooses one by the chat template.",
}
FLAG_GROUPS = {"speculative": r"spec|draft|^-md$", "reasoning": r"reasoning(?:-budget)?$|template-kwargs"}
FLAG_WORDS = {
    "-c": "a context of {} tokens",
    "-np": "parallel slots: {}",
    "-ngl": "up to {} layers on the GPU",
    "-ncmoe": "the experts of {} layers on the CPU",
    "-cmoe": "all experts on the CPU",
    "-fa": "flash attention {}",
    "-b": "a batch of {} tokens",
    "-ub": "a micro-batch of {} tokens",
    "-ctk": "K cache in {}",
    "-ctv": "V cache in {}",
    "--threads": "CPU threads: {}",
    "--cache-ram": "{} MiB of host prompt cache",
    "--reasoning": "thinking {}",
    "--reasoning-budget": "a thinking budget of {} tokens",
    "--chat-template-file": "the chat template {}",
    "--spec-type": "speculation by {}",
    "-md": "the drafter {}",
    "--spec-draft-n-max": "drafts of up to {} tokens",
    "--temp": "temperature {}",
    "--jinja": "",
    "--fit": "",
}

_NGRAM_LOOKUP_TOKENS = 12
_SPELLINGS = {
    "-m": "--model",
    "-md": "--model-draft --spec-draft-model",
    "--mmproj": "-mm",
    "--mmproj-auto": "--no-mmproj --no-mmproj-auto",
    "--hf-repo": "-hf -hfr",
    "--hf-file": "-hff",
    "--hf-token": "-hft",
    "--model-url": "-mu",
    "--mmproj-url": "-mmu",
    "--hf-repo-draft": "-hfd -hfrd --spec-draft-hf",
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
    "-nkvo": "--no-kv-offload -kvo --kv-offload",
    "--no-mmproj-offload": "--mmproj-offload",
    "-dev": "--device",
    "-sm": "--split-mode",
    "-ts": "--tensor-split",
    "-mg": "--main-gpu",
    "-ngld": "--spec-draft-ngl --gpu-layers-draft --n-gpu-layers-draft",
    "-devd": "--spec-draft-device --device-draft",
    "-ctkd": "--spec-draft-type-k --cache-type-k-draft --spec-draft-cache-type-k",
    "-ctvd": "--spec-draft-type-v --cache-type-v-draft --spec-draft-cache-type-v",
    "-otd": "--spec-draft-override-tensor --override-tensor-draft",
    "-cmoed": "--spec-draft-cpu-moe --cpu-moe-draft",
    "-ncmoed": "--spec-draft-n-cpu-moe --spec-draft-ncmoe --n-cpu-moe-draft",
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
_OPPOSITES = ("-no-kvu", "--no-kv-unified", "-kvo", "--kv-offload", "--mmproj-offload")
_SWITCHES: dict[str, Switch] = {
    **dict.fromkeys(("on", "true", "1", "enabled"), "on"),
    **dict.fromkeys(("off", "false", "0", "disabled"), "off"),
}


def canonical(flag: str) -> str:
    flag = flag.replace("_", "-")
    return _CANONICAL.get(flag, flag)


def switch(value: str | None) -> Switch:
    return _SWITCHES.get(value or "", "auto")


def is_on(flags: Flags, name: str) -> bool:
    """Whether a switch is given, and not last in the spelling that turns it off."""
    flag = flags.find(name)
    return flag is not None and flag.words[0].replace("_", "-") not in _OPPOSITES


def server_flags(model: Entry, bundle: Bundle | None, build: Build) -> Flags:
    extra = _extra_flags(model)
    words = [*_files(model, bundle), *_plain(model, build), *_speculation(model, bundle, build), "--jinja"]
    words += {"embedding": ["--embeddings"], "rerank": ["--reranking"]}.get(model.kind, [])
    words += pairs({flag: getattr(model.sampling, key) for key, flag in SAMPLING_FLAGS.items()})
    thinking, kwargs = _thinking(model, extra, build)
    words += thinking
    if build.takes("--fit"):  # left on, it shrinks the context or the offload in silence, behind the fit's back
        words += ["--fit", "off"]
    if build.takes("--no-log-timestamps"):  # it came with the change that hid the sizes below level 4
        words += ["-lv", 4]
    if build.takes(ORIGINS) and (model.allowed_origins or "LLAMA_ARG_CORS_ORIGINS" not in model.env):
        words += [ORIGINS, ",".join(model.allowed_origins) or LOCAL_PAGES]  # left alone, it lets every page in
    final = Flags(words, canonical, model.label).then(*extra.words)
    if kwargs:
        final = final.with_json(KWARGS, kwargs | extra.json(KWARGS))
    require_nothink_is_off(model, reasoning_of(final))
    return final


def _extra_flags(model: Entry) -> Flags:
    extra = user_flags(model, canonical).without(HUB_TOKEN)
    if not model.reasoning_beats_args:
        return extra
    if model.reasoning == "off" or extra.get("--reasoning-budget") == "0":
        extra = extra.without("--reasoning-budget")
    return extra.without("--reasoning").with_json(KWARGS, without_thinking(extra.json(KWARGS)))


def _files(model: Entry, bundle: Bundle | None) -> list[object]:
    placeholder = f"<{':'.join(filter(None, [model.repo, model.file or model.quant]))}>"
    named_projector = None if model.mmproj == AUTO else model.mmproj
    values = {
        "-m": bundle.main.path if bundle and bundle.main.format == "gguf" else placeholder,
        "--mmproj": bundle.projector.path if bundle and bundle.projector else named_projector,
        "--alias": model.name,
        "--host": model.host,
        "--port": model.port,
        "--rpc": ",".join(model.rpc) or None,
    }
    return pairs(values)


def _plain(model: Entry, build: Build) -> list[object]:
    values = {flag: getattr(model, key) for key, flag in PLAIN_FLAGS.items()}
    values["-np"] = model.slots
    if values["-ngl"] in ("all", -1):
        values["-ngl"] = ALL_LAYERS
    for flag in ("-ctk", "-ctv"):
        values[flag] = values[flag] and values[flag].lower()
    if not build.takes("--cache-ram"):  # such a build has no host prompt cache, and so is under any cap
        del values["--cache-ram"]
    words = pairs(values)
    if model.mmap is not None and build.takes("--load-mode"):
        words += ["--load-mode", "mmap" if model.mmap else "none"]
    elif model.mmap is False:
        words.append("--no-mmap")
    return words


def _thinking(model: Entry, extra: Flags, build: Build) -> tuple[list[object], dict[str, object]]:
    """The flags, and the chat template's arguments, that set how the model thinks."""
    reasoning = model.reasoning
    if reasoning is None and model.name.endswith(NOTHINK) and reasoning_of(extra) == "auto":
        reasoning = "off"
    flags: dict[str, object] = {
        "--chat-template-file": model.chat_template_file,
        "--reasoning": reasoning,
        "--reasoning-budget": None if reasoning == "off" else model.reasoning_budget,
        "--reasoning-format": model.reasoning_format,
    }
    kwargs: dict[str, object] = {}
    if model.reasoning_effort:
        kwargs["reasoning_effort"] = model.reasoning_effort
    if not build.takes("--reasoning"):  # an older build is told through the template and the budget
        del flags["--reasoning"]
        if reasoning in ("on", "off"):
            kwargs["enable_thinking"] = reasoning == "on"
        if reasoning == "off":
            flags["--reasoning-budget"] = 0
    return pairs(flags), kwargs


def supported_methods(build: Build) -> list[str]:
    types = build.speculation_types
    return [method for method, name in SPECULATION_TYPES.items() if name in types or method == "draft"]


def _speculation(model: Entry, bundle: Bundle | None, build: Build) -> list[object]:
    method, tokens = model.speculative.method, model.speculative.tokens
    if method == "off":
        return []
    if build.help_text is not None:
        require_speculation_method(model, supported_methods(build))
    values: dict[str, object] = {}
    if build.help_text is None or SPECULATION_TYPES[method] in build.speculation_types:
        values["--spec-type"] = SPECULATION_TYPES[method]
    values["-md"] = bundle.draft.path if bundle and bundle.draft else model.speculative.draft
    if method != "ngram":
        return pairs(values | {build.spelling("--spec-draft-n-max", older="--draft-max"): tokens})
    draft_length = build.spelling("--spec-ngram-simple-size-m", older="--spec-ngram-size-m")
    values[draft_length] = tokens
    # It drops, in silence, every draft that is shorter than the n-gram that it looked up.
    if tokens and tokens < _NGRAM_LOOKUP_TOKENS:
        values[draft_length.removesuffix("-m") + "-n"] = tokens
    return pairs(values)


def reasoning_of(flags: Flags) -> Switch:
    # Seen on b9222: the template's own argument beats --reasoning.
    declared = thinking_in(flags.json(KWARGS)) or switch(flags.get("--reasoning"))
    return "off" if declared == "auto" and flags.get("--reasoning-budget") == "0" else declared


def gpu_layers_of(flags: Flags) -> int | None:
    """How many layers go to the GPU. None leaves it to the engine, which offloads all if it has a GPU."""
    if flags.get("-ngl") in (None, "auto"):
        return None
    return ALL_LAYERS if flags.get("-ngl") in ("all", "-1") else flags.number("-ngl")


def kv_types_of(flags: Flags) -> tuple[str, str]:
    return flags.get("-ctk") or "f16", flags.get("-ctv") or "f16"


def slots_of(flags: Flags) -> tuple[int | None, bool]:
    """The number of slots if it is set, and whether they share one cache."""
    slots = flags.number("-np")
    if slots is None or slots < 1:
        return None, True
    return slots, is_on(flags, "-kvu")


def speculation_of(flags: Flags) -> str:
    spec_type = flags.get("--spec-type") or ""
    for method in reversed(SPECULATION_TYPES):  # "draft" last, since the others' types start with it
        if method in spec_type:
            return method
    return "draft" if "-md" in flags else "off"


def knobs_of(flags: Flags) -> Knobs:
    ctx_size = ctx_per_slot = flags.number("-c") or None
    slots, shared = slots_of(flags)
    if ctx_size and slots and not shared:
        ctx_per_slot = ctx_size // slots
    reasoning = reasoning_of(flags)
    return Knobs(
        host=flags.get("--host") or "",
        port=flags.number("--port") or 0,
        model_id=(flags.get("--alias") or "").partition(",")[0],
        reasoning=reasoning,
        reasoning_budget=budget_in_force(reasoning, flags.number("--reasoning-budget")),
        ctx_size=ctx_size,
        ctx_per_slot=ctx_per_slot,
        slots=slots,
        kv_types=kv_types_of(flags),
        gpu_layers=gpu_layers_of(flags),
        template_file=flags.get("--chat-template-file"),
        speculative=speculation_of(flags),
    )
