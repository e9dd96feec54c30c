"""A llama-server command line as registry keys: the reverse of `argv`."""

from orchestrator.engines.command_line import CommandLine, unusable
from orchestrator.engines.llama_cpp.argv import (
    LOCAL_PAGES,
    ORIGINS,
    PLAIN_FLAGS,
    SAMPLING_FLAGS,
    SPECULATION_TYPES,
    switch,
)
from orchestrator.engines.llama_cpp.named_files import with_whole_paths
from orchestrator.engines.llama_cpp.settings import words_of
from orchestrator.registry.schema import AUTO
from orchestrator.weights.choose import LATEST
from orchestrator.weights.naming import hub_keys

# The engine reads other variables by itself. These would lose to the flags that we always pass.
_AS_FLAGS = ("MODEL", "HF_REPO", "HF_FILE", "MODEL_URL", "HOST", "PORT", "ALIAS", "JINJA", "FIT")
_TEXT_FLAGS = {"host": "--host", "port": "--port", "reasoning_budget": "--reasoning-budget"}
_TEXT_FLAGS |= {"reasoning_format": "--reasoning-format"}
_METHODS = {spec_type: method for method, spec_type in SPECULATION_TYPES.items()}


def adopt(line: CommandLine) -> None:
    if line.drop_if("--server", "--server") or line.drop_if("-s", "-s"):  # how the `full` image is told what to run
        line.notes.append("the image's llama-server is started directly")
    if line.flags.words and not line.flags.words[0].startswith("-"):
        raise unusable(f"it runs {line.flags.words[0]}, which is not llama-server")
    for variable in (f"LLAMA_ARG_{name}" for name in _AS_FLAGS):
        if variable in line.env:
            line.flags = line.flags.after(*words_of(variable, line.env.pop(variable)))
    _weights(line)
    _kind(line)
    line.take("flash_attn", "-fa", lambda text: switch(text or "on"))  # once it took no value
    for key, flag in (_TEXT_FLAGS | PLAIN_FLAGS).items():
        line.take(key, flag)
    line.take("reasoning", "--reasoning", switch)
    line.take("rpc", "--rpc", lambda text: text.split(","))
    for key, flag in SAMPLING_FLAGS.items():
        line.take(f"sampling.{key}", flag)
    for spelling, mmap in (("--mmap", True), ("--no-mmap", False)):
        if line.drop_if("--load-mode", spelling):
            line.set("mmap", mmap)
    template = line.flags.get("--chat-template-file")
    if template and (place := line.place_of(template)):
        line.set("chat_template_file", place)
        line.pop("--chat-template-file")
    _speculation(line)
    if "ctx_size" not in line.keys and "--fit" not in line.flags and "LLAMA_ARG_CTX_SIZE" not in line.env:
        line.notes.append("it sets no context, and here nothing shrinks the model's own to fit: set ctx_size")
    for flag, ours in {
        "--jinja": "--jinja",
        "--fit": "off",
        "-lv": "4",
        "--alias": line.name,
        ORIGINS: LOCAL_PAGES,
    }.items():
        line.drop_if(flag, ours)
    line.flags = with_whole_paths(line.flags, line.place_of)


def _weights(line: CommandLine) -> None:
    file, repo, url = line.pop("-m"), line.pop("--hf-repo"), line.pop("--model-url")
    if "--mmproj-url" in line.flags:
        raise unusable("its projector is a URL", "Download it, and give --mmproj.")
    if repo:
        line.keys |= hub_keys(repo)
        if in_the_repo := line.pop("--hf-file"):
            line.keys.pop("quant", None)
            line.set("file", in_the_repo)
        elif "file" not in line.keys:
            line.keys.setdefault("quant", LATEST)
        if not line.drop_if("--mmproj-auto", "--no-mmproj", "--no-mmproj-auto"):
            line.set("mmproj", AUTO)
    elif url:
        line.keys |= hub_keys(url)
    elif file:
        line.set("file", line.path(file))
    else:
        raise unusable("it names no model with -m or -hf", "For a router, import its --models-preset file.")
    if projector := line.pop("--mmproj"):
        line.keys |= {"mmproj": line.path(projector), "kind": "multimodal"}


def _kind(line: CommandLine) -> None:
    if line.pop("--reranking") is not None:
        line.set("kind", "rerank")
    elif line.pop("--embeddings") is not None:
        line.set("kind", "embedding")


def _speculation(line: CommandLine) -> None:
    """A type that has no method of ours stays in the flags, where its drafter is sized all the same."""
    method = _METHODS.get(line.flags.get("--spec-type") or "")
    file, repo = line.pop("-md"), line.pop("--hf-repo-draft")
    if file and not repo and method in (None, "ngram"):
        line.flags = line.flags.then("-md", line.path(file))
        return
    if repo or method:
        line.set("speculative.method", method or "draft")
    if draft := repo or (file and line.path(file)):
        line.set("speculative.draft", draft)
    if method:
        line.pop("--spec-type")
    if method not in (None, "ngram"):
        line.take("speculative.tokens", "--spec-draft-n-max")
