"""Spell an entry as the command line that one build of llama-server wants, and read the settings back from flags."""

from orchestrator.engines.base import Knobs, budget_in_force
from orchestrator.engines.flags import (
    HUB_TOKEN,
    Flags,
    require_nothink_is_off,
    require_speculation_method,
    thinking_switch_in,
    user_flags,
    without_thinking,
    words_of_flags,
)
from orchestrator.engines.llama_cpp.build import Build
from orchestrator.engines.llama_cpp.flag_table import FALSE_WORDS, TRUE_WORDS, canonical, is_on
from orchestrator.registry.schema import AUTO, NOTHINK, Entry, Switch
from orchestrator.weights.files import Bundle

ORIGINS = "--cors-origins"
CACHE_RAM = "--cache-ram"
LOCAL_PAGES = "localhost"
LOG_LEVEL = "4"  # the lowest at which newer builds log their sizes
DEFAULT_BATCH = 2048
DEFAULT_UBATCH = 512
_ALL_LAYERS = 999
_TEMPLATE_KWARGS = "--chat-template-kwargs"
_NGRAM_LOOKUP_TOKENS = 12

# Each of our methods of speculation, and the engine's --spec-type for it.
SPECULATION_TYPES = {
    "draft": "draft-simple",
    "mtp": "draft-mtp",
    "dflash": "draft-dflash",
    "dspark": "draft-dspark",
    "eagle3": "draft-eagle3",
    "ngram": "ngram-simple",
}
# The registry keys whose value goes to one flag as it is.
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
    "cache_ram_mib": CACHE_RAM,
}
SAMPLING_FLAGS = {"temp": "--temp", "top_p": "--top-p", "top_k": "--top-k", "min_p": "--min-p"}
# Every registry key that this engine handles, with a pattern for the flags that set the same thing. See `Engine.keys`.
KEYS = {
    **PLAIN_FLAGS,
    **{f"sampling.{key}": flag for key, flag in SAMPLING_FLAGS.items()},
    "repo": "-m",
    "file": "-m",
    "quant": "-m",
    "mmproj": "--mmproj",
    "aliases": "--alias",
    "host": "--host",
    "port": "--port",
    "rpc": "--rpc",
    "allowed_origins": ORIGINS,
    "mmap": "--load-mode",
    "reasoning": "",  # `Entry.reasoning_beats_args` settles this one
    "reasoning_budget": "--reasoning-budget",
    "reasoning_format": "--reasoning-format",
    "reasoning_effort": f"{_TEMPLATE_KWARGS} reasoning_effort",
    "chat_template_file": "--chat-template(-file)?",
    "speculative.method": "--spec-.*|--draft.*|-md",
    "speculative.draft": "-md",
    "speculative.tokens": "--spec-draft-n-max|--draft(-max|-n)?|--spec-ngram.*-size-m",
}
# Advice for the registry keys that this engine lacks.
INSTEAD_OF = {
    "nodes": "Use rpc.",
    "reasoning_parser": "Use reasoning_format.",
    "tool_parser": "llama.cpp chooses one by the chat template.",
}


def server_flags(entry: Entry, bundle: Bundle | None, build: Build) -> Flags:
    """Return the server's command line: the flags of the entry's keys, then its `extra_args`, which replace them."""
    extra = _extra_flags(entry)
    reasoning = _reasoning_to_pass(entry, extra)
    words = [
        *_file_and_address_words(entry, bundle, build),
        *_plain_words(entry, build),
        *_speculation_words(entry, bundle, build),
        "--jinja",
        *_kind_words(entry),
        *_sampling_words(entry),
        *_thinking_words(entry, reasoning, build),
        *_safeguard_words(entry, build),
    ]
    flags = Flags(words, canonical, entry.label).then(*extra.words)
    if template_kwargs := _template_kwargs(entry, reasoning, build):
        flags = flags.with_json(_TEMPLATE_KWARGS, template_kwargs | extra.json(_TEMPLATE_KWARGS))
    require_nothink_is_off(entry, _reasoning_of(flags))
    return flags


def supported_methods(build: Build) -> list[str]:
    """Return our methods of speculation that a build has. Every build has "draft"."""
    methods = []
    for method, spec_type in SPECULATION_TYPES.items():
        if method == "draft" or spec_type in build.speculation_types:
            methods.append(method)
    return methods


def knobs_of(flags: Flags) -> Knobs:
    """Return the settings that a server with these flags runs with."""
    ctx_size = flags.number("-c") or None
    slots, is_shared = slots_of(flags)
    ctx_per_slot = ctx_size
    if ctx_size and slots and not is_shared:
        ctx_per_slot = ctx_size // slots
    if cap := flags.number("--kv-unified-per-slot"):
        ctx_per_slot = min(ctx_per_slot or cap, cap)
    reasoning = _reasoning_of(flags)
    aliases = flags.get("--alias") or ""
    return Knobs(
        host=flags.get("--host") or "",
        port=flags.number("--port") or 0,
        model_id=aliases.partition(",")[0],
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


def switch_of(value: str | None) -> Switch:
    """Return what the value of a flag such as -fa means: on, off or auto."""
    if value in TRUE_WORDS:
        return "on"
    if value in FALSE_WORDS:
        return "off"
    return "auto"


def may_use_flash_attention(flags: Flags) -> bool:
    return switch_of(flags.get("-fa")) != "off"


def gpu_layers_of(flags: Flags) -> int | None:
    """Return how many layers go to the GPU. None leaves it to the engine, which offloads all if it has a GPU."""
    value = flags.get("-ngl")
    if value in (None, "auto"):
        return None
    if value in ("all", "-1"):
        return _ALL_LAYERS
    return flags.number("-ngl")


def kv_types_of(flags: Flags) -> tuple[str, str]:
    """Return the types of the K cache and of the V cache."""
    return flags.get("-ctk") or "f16", flags.get("-ctv") or "f16"


def slots_of(flags: Flags) -> tuple[int | None, bool]:
    """Return the number of slots if it is set, and whether the slots share one cache."""
    slots = flags.number("-np")
    if slots is None or slots < 1:
        return None, True
    return slots, is_on(flags, "-kvu")


def speculation_types_of(flags: Flags) -> list[str]:
    """Return every value of --spec-type. The engine adds them up, from a list and from each repeat of the flag."""
    types = []
    for flag in flags.items:
        if flag.name == "--spec-type":
            types += flag.value.split(",")
    return types


def method_among(types: list[str]) -> str | None:
    """Return the first of our methods that is among these values of --spec-type. One with a drafter comes first."""
    for method, spec_type in SPECULATION_TYPES.items():
        if spec_type in types:
            return method
    return None


def speculation_of(flags: Flags) -> str:
    """Return the method of speculation that these flags choose, or "off"."""
    types = speculation_types_of(flags)
    if method := method_among(types):
        return method
    for method in reversed(SPECULATION_TYPES):  # a variant or a fork's spelling, such as ngram-mod or mtp:n_max=1
        if any(method in spec_type for spec_type in types):
            return method
    if "-md" in flags:
        return "draft"
    return "off"


def _reasoning_of(flags: Flags) -> Switch:
    # As seen on b9222, the template's own argument beats --reasoning.
    declared = thinking_switch_in(flags.json(_TEMPLATE_KWARGS)) or switch_of(flags.get("--reasoning"))
    if declared == "auto" and flags.get("--reasoning-budget") == "0":
        return "off"
    return declared


def _extra_flags(entry: Entry) -> Flags:
    """Return the entry's `extra_args`, without the hub token or any thinking switch that its `reasoning` overrules."""
    extra = user_flags(entry, canonical).without(HUB_TOKEN)
    if not entry.reasoning_beats_args:
        return extra
    if entry.reasoning == "off" or extra.get("--reasoning-budget") == "0":
        extra = extra.without("--reasoning-budget")
    other_kwargs = without_thinking(extra.json(_TEMPLATE_KWARGS))
    return extra.without("--reasoning").with_json(_TEMPLATE_KWARGS, other_kwargs)


def _file_and_address_words(entry: Entry, bundle: Bundle | None, build: Build) -> list[object]:
    weights: object = _weights_placeholder(entry)
    if bundle and bundle.main.format == "gguf":
        weights = bundle.main.path
    projector: object = None
    if bundle and bundle.projector:
        projector = bundle.projector.path
    elif entry.mmproj != AUTO:
        projector = entry.mmproj
    values = {
        "-m": weights,
        "--mmproj": projector,
        "--alias": _alias_value(entry, build),
        "--host": entry.host,
        "--port": entry.port,
        "--rpc": ",".join(entry.rpc) or None,
    }
    return words_of_flags(values)


def _alias_value(entry: Entry, build: Build) -> str:
    """Return the names that the server is to list. Every build answers a request under any name.

    A build that takes a list sorts it, and reports the first name. An older one would take the list for one name.
    """
    if build.takes_a_list_after("--alias"):
        return ",".join(entry.served_names)
    return entry.name


def _weights_placeholder(entry: Entry) -> str:
    """Return what stands for a GGUF whose path is not known yet, such as <OWNER/REPO:Q8_0>."""
    parts = [part for part in (entry.repo, entry.file or entry.quant) if part]
    return f"<{':'.join(parts)}>"


def _plain_words(entry: Entry, build: Build) -> list[object]:
    values = {flag: getattr(entry, key) for key, flag in PLAIN_FLAGS.items()}
    values["-np"] = entry.slots
    if values["-ngl"] in ("all", -1):
        values["-ngl"] = _ALL_LAYERS
    for flag in ("-ctk", "-ctv"):
        if values[flag]:
            values[flag] = values[flag].lower()
    if not build.takes(CACHE_RAM):  # such a build has no host prompt cache, and so is under any cap
        del values[CACHE_RAM]
    words = words_of_flags(values)
    if entry.mmap is not None and build.takes("--load-mode"):
        words += ["--load-mode", "mmap" if entry.mmap else "none"]
    elif entry.mmap is False:
        words.append("--no-mmap")
    return words


def _speculation_words(entry: Entry, bundle: Bundle | None, build: Build) -> list[object]:
    method = entry.speculative.method
    tokens = entry.speculative.tokens
    if method == "off":
        return []
    if build.help_text is not None:
        require_speculation_method(entry, supported_methods(build))
    values: dict[str, object] = {}
    if build.help_text is None or SPECULATION_TYPES[method] in build.speculation_types:
        values["--spec-type"] = SPECULATION_TYPES[method]
    if bundle and bundle.draft:
        values["-md"] = bundle.draft.path
    elif entry.speculative.draft != AUTO:
        values["-md"] = entry.speculative.draft
    if method != "ngram":
        values[build.spelling("--spec-draft-n-max", older="--draft-max")] = tokens
        return words_of_flags(values)
    draft_length_flag = build.spelling("--spec-ngram-simple-size-m", older="--spec-ngram-size-m")
    values[draft_length_flag] = tokens
    # The engine silently drops every draft that is shorter than the n-gram that it looked up.
    if tokens and tokens < _NGRAM_LOOKUP_TOKENS:
        lookup_length_flag = draft_length_flag.removesuffix("-m") + "-n"
        values[lookup_length_flag] = tokens
    return words_of_flags(values)


def _kind_words(entry: Entry) -> list[str]:
    if entry.kind == "embedding":
        return ["--embeddings"]
    if entry.kind == "rerank":
        return ["--reranking"]
    return []


def _sampling_words(entry: Entry) -> list[object]:
    return words_of_flags({flag: getattr(entry.sampling, key) for key, flag in SAMPLING_FLAGS.items()})


def _reasoning_to_pass(entry: Entry, extra: Flags) -> Switch | None:
    """Return the entry's `reasoning`. A thinking-off twin that sets it nowhere gets "off"."""
    if entry.reasoning is None and entry.name.endswith(NOTHINK) and _reasoning_of(extra) == "auto":
        return "off"
    return entry.reasoning


def _thinking_words(entry: Entry, reasoning: Switch | None, build: Build) -> list[object]:
    values: dict[str, object] = {
        "--chat-template-file": entry.chat_template_file,
        "--reasoning": reasoning,
        "--reasoning-budget": entry.reasoning_budget,
        "--reasoning-format": entry.reasoning_format,
    }
    if reasoning == "off":
        values["--reasoning-budget"] = None
    if not build.takes("--reasoning"):  # an older build is told through the budget and the template's arguments
        values["--reasoning"] = None
        if reasoning == "off":
            values["--reasoning-budget"] = 0
    return words_of_flags(values)


def _template_kwargs(entry: Entry, reasoning: Switch | None, build: Build) -> dict[str, object]:
    """Return the chat template's arguments that set how the model thinks."""
    kwargs: dict[str, object] = {}
    if entry.reasoning_effort:
        kwargs["reasoning_effort"] = entry.reasoning_effort
    if reasoning in ("on", "off") and not build.takes("--reasoning"):
        kwargs["enable_thinking"] = reasoning == "on"
    return kwargs


def _safeguard_words(entry: Entry, build: Build) -> list[str]:
    """Return the flags that replace those of the engine's defaults which would hide something or open the server."""
    words = []
    if build.takes_a_value_after("--fit"):  # left on, it silently shrinks the context or the offload that was judged
        words += ["--fit", "off"]
    if build.takes("--no-log-timestamps"):  # this flag came with the change that hid the sizes at lower levels
        words += ["-lv", LOG_LEVEL]
    variable_sets_origins = "LLAMA_ARG_CORS_ORIGINS" in entry.env and not entry.allowed_origins
    if build.takes(ORIGINS) and not variable_sets_origins:  # left alone, the engine lets every web page in
        words += [ORIGINS, ",".join(entry.allowed_origins) or LOCAL_PAGES]
    return words
