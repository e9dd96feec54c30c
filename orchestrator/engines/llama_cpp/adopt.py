"""Turn someone's llama-server command line into registry keys, which is the reverse of `argv`."""

from orchestrator.engines.flags import (
    CommandLine,
    not_importable,
)
from orchestrator.engines.llama_cpp import argv, flag_table, implied
from orchestrator.engines.llama_cpp.build import words_for_setting
from orchestrator.engines.llama_cpp.flag_table import Trait
from orchestrator.registry.schema import AUTO
from orchestrator.units import format_list
from orchestrator.weights.files import LATEST_QUANT, hub_keys

# The registry keys into which `import` moves a flag's value as it is.
_KEYS_TAKEN_AS_GIVEN = {
    "host": "--host",
    "port": "--port",
    "reasoning_budget": "--reasoning-budget",
    "reasoning_format": "--reasoning-format",
    **argv.PLAIN_FLAGS,
}


def adopt(line: CommandLine) -> None:
    """Move a command line's flags into registry keys, as far as keys can express them."""
    _drop_program(line)
    _make_flags_of_losing_variables(line)
    line.notes += implied.missing_paths(line.flags, line.env, line.place_of)
    _note_automatic_offload(line)
    _adopt_weights(line)
    _adopt_names(line)
    _adopt_kind(line)
    _adopt_settings(line)
    _adopt_speculation(line)
    has_a_context = "ctx_size" in line.keys or "--kv-unified-per-slot" in line.flags
    if not has_a_context and "--fit" not in line.flags and "LLAMA_ARG_CTX_SIZE" not in line.env:
        line.notes.append("it sets no context, and here nothing shrinks the model's own to fit: set ctx_size")
    _drop_flags_that_we_pass(line)
    line.flags = implied.with_whole_paths(line.flags, line.place_of)


def _drop_program(line: CommandLine) -> None:
    """Drop the flag with which llama.cpp's `full` image is told to run the server. Raise if it runs another program."""
    if line.drop_if("--server", "--server") or line.drop_if("-s", "-s"):
        line.notes.append("the image's llama-server is started directly")
    words = line.flags.words
    if words and not words[0].startswith("-"):
        raise not_importable(f"it runs {words[0]}, which is not llama-server")


def _make_flags_of_losing_variables(line: CommandLine) -> None:
    """Turn into flags the variables that would lose to the flags that we always pass. The engine reads the others."""
    for row in flag_table.TABLE:
        variable = implied.VARIABLE_PREFIX + row.variable
        if Trait.VARIABLE_LOSES in row.traits and variable in line.env:
            line.flags = line.flags.after(*words_for_setting(variable, line.env.pop(variable)))


def _note_automatic_offload(line: CommandLine) -> None:
    """Say so if the command counts on the engine's fitting, which every launch of ours turns off unless told not to."""
    flags = implied.with_variables(line.flags, line.env)
    if "--fit" in flags:  # the command's own choice wins over ours
        return
    asked = [name for name in ("--fit-target", "--fit-ctx") if name in flags]
    if flags.get("-ngl") in ("auto", "-1"):
        asked.append(f"-ngl {flags.get('-ngl')}")
    if asked:
        line.notes.append(
            f"we pass --fit off, so despite {format_list(asked)} nothing is shrunk or moved off the GPU to fit: "
            f"`orchestrator fit {line.name}` finds the layers that fit, or put --fit on in extra_args"
        )


def _adopt_weights(line: CommandLine) -> None:
    file = line.pop("-m")
    repo = line.pop("--hf-repo")
    url = line.pop("--model-url")
    if "--mmproj-url" in line.flags:
        raise not_importable("its projector is a URL", "Download it, and give --mmproj.")
    if repo:
        _adopt_repo(line, repo)
    elif url:
        line.keys |= hub_keys(url)
    elif file:
        line.set("file", line.path(file))
    else:
        hint = "For a router, import its --models-preset file, and give its other flags in --router-flags."
        raise not_importable("it names no model with -m or -hf", hint)
    if projector := line.pop("--mmproj"):
        line.set("mmproj", line.path(projector))
        line.set("kind", "multimodal")


def _adopt_repo(line: CommandLine, repo: str) -> None:
    line.keys |= hub_keys(repo)
    if file := line.pop("--hf-file"):
        line.keys.pop("quant", None)
        line.set("file", file)
    elif "file" not in line.keys:
        line.keys.setdefault("quant", LATEST_QUANT)
    # With a repository, the engine loads its projector too unless it is told not to.
    if not line.drop_if("--mmproj-auto", "--no-mmproj", "--no-mmproj-auto"):
        line.set("mmproj", AUTO)


def _adopt_names(line: CommandLine) -> None:
    """Keep the names of every --alias. The engine adds them up, from a list and from each repeat of the flag."""
    for flag in line.flags.items:
        if flag.name == "--alias":
            line.keep_names(name.strip() for name in flag.value.split(","))
    line.pop("--alias")


def _adopt_kind(line: CommandLine) -> None:
    for variable in ("LLAMA_ARG_RERANKING", "LLAMA_ARG_EMBEDDINGS", "LLAMA_ARG_POOLING"):
        if variable in line.env:
            line.flags = line.flags.after(*words_for_setting(variable, line.env.pop(variable)))
    if line.pop("--reranking") is not None:
        line.set("kind", "rerank")
    elif line.pop("--embeddings") is not None:
        line.set("kind", "rerank" if line.flags.get("--pooling") == "rank" else "embedding")


def _adopt_settings(line: CommandLine) -> None:
    line.take("flash_attn", "-fa", lambda text: argv.switch_of(text or "on"))  # in older builds it takes no value
    for key, flag in _KEYS_TAKEN_AS_GIVEN.items():
        line.take(key, flag)
    if line.keys.get("n_gpu_layers") == -1:  # to the key that means all, and to the engine auto
        del line.keys["n_gpu_layers"]
        line.flags = line.flags.then("-ngl", "-1")
    line.take("reasoning", "--reasoning", argv.switch_of)
    line.take("rpc", "--rpc", lambda text: text.split(","))
    for key, flag in argv.SAMPLING_FLAGS.items():
        line.take(f"sampling.{key}", flag)
    if line.drop_if("--load-mode", "--mmap"):
        line.set("mmap", True)
    elif line.drop_if("--load-mode", "--no-mmap"):
        line.set("mmap", False)
    template = line.flags.get("--chat-template-file")
    if template and (place := line.place_of(template)):
        line.set("chat_template_file", place)
        line.pop("--chat-template-file")


def _adopt_speculation(line: CommandLine) -> None:
    """Turn the flags of speculation into `speculative` keys.

    A --spec-type that is not just one method of ours stays a flag. So does a local -md, unless a method uses it.
    """
    types = argv.speculation_types_of(line.flags)
    method = argv.method_among(types)
    method_takes_a_draft = method not in (None, "ngram")
    file = line.pop("-md")
    repo = line.pop("--hf-repo-draft")
    if file and not repo and not method_takes_a_draft:
        line.flags = line.flags.then("-md", line.path(file))
        return
    is_one_method = method is not None and types == [argv.SPECULATION_TYPES[method]]
    if repo or method_takes_a_draft or is_one_method:
        line.set("speculative.method", method or "draft")
    if repo:
        line.set("speculative.draft", repo)
    elif file:
        line.set("speculative.draft", line.path(file))
    elif "repo" in line.keys and method_takes_a_draft and method != "draft":
        line.set("speculative.draft", AUTO)
    if is_one_method:
        line.pop("--spec-type")
    if method_takes_a_draft:
        line.take("speculative.tokens", "--spec-draft-n-max")


def _drop_flags_that_we_pass(line: CommandLine) -> None:
    """Drop each flag that says only what every launch of ours says anyway."""
    line.drop_if("--jinja", "--jinja")
    line.drop_if("--fit", "off")
    line.drop_if("-lv", argv.LOG_LEVEL)
    line.drop_if(argv.ORIGINS, argv.LOCAL_PAGES)
