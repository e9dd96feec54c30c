"""vLLM as an `Engine`, and the reading of someone else's `vllm serve` command line into registry keys."""

import json
import os
import re
from pathlib import Path

from msgspec.structs import replace

from orchestrator.causes import Cause
from orchestrator.engines.base import (
    NO_CARDS,
    SPEED,
    Engine,
    Knobs,
    Tunable,
    kv_type_overrides,
    speculation_tunable,
    with_chosen_cards,
)
from orchestrator.engines.command import Invocation
from orchestrator.engines.flags import (
    CommandLine,
    hub_token_variable,
    not_importable,
    paths_to_mount,
    require_speculation_method,
    wanted_draft,
    wanted_weights,
)
from orchestrator.engines.pins.store import Installation
from orchestrator.engines.sizing import Allowance, Sizing
from orchestrator.engines.vllm import argv, install, log, sizing, traffic
from orchestrator.engines.vllm.flag_file import with_settings
from orchestrator.engines.vllm.warmth import warmth_of
from orchestrator.engines.warmth import Warmth
from orchestrator.errors import BadInput
from orchestrator.host.box import Box, this_box
from orchestrator.progress import Progress
from orchestrator.registry.schema import AUTO
from orchestrator.weights.files import Bundle, Weights, hub_keys
from orchestrator.weights.locate import AskHub, Wanted, find_local, locate, wanted_from
from orchestrator.weights.store import fetch_missing

_COMPILE_CACHES = (".cache/vllm", ".cache/flashinfer", ".triton", ".nv")
_BATCHES_TO_TRY = (8192, 2048)
# These flags have values that may look like paths, but are no files for vLLM to load.
_FLAGS_THAT_NAME_NO_FILE = (argv.SERVED_NAMES, "--download-dir", "--allowed-local-media-path", argv.ORIGINS)

# The keys that can take a flag's value when a command line is adopted.
_TEXT_KEYS = {"host": "--host", "port": "--port", "revision": "--revision", "reasoning_parser": "--reasoning-parser"}
_COUNT_KEYS = {"ctx_size": "--max-model-len", "n_parallel": "--max-num-seqs", "batch_size": "--max-num-batched-tokens"}
_FLAGS_OF_ONE_RANK = ("--nnodes", "--node-rank", "--master-addr")


class Vllm(Engine):
    """This is the engine for `vllm serve`, on one box or across several. `Engine` explains each member."""

    title = "vLLM"
    server = install.SERVER
    in_image_names = "vllm"
    starts = r"vllm serve|python[\d.]* -m vllm\.entrypoints\.openai\.api_server"
    sources = ("pip", "image")
    keys = argv.KEYS
    instead_of = argv.INSTEAD_OF
    flag_groups = argv.FLAG_GROUPS
    flag_words = argv.FLAG_WORDS
    smaller_kv_types = ("fp8",)
    key_variable = "VLLM_API_KEY"
    computing_routes = ("/v1/chat/completions", "/invocations")
    flag_file = "--config"
    takes_allowance = True

    canonical = staticmethod(argv.canonical)
    read_log = staticmethod(log.read)
    read_traffic = staticmethod(traffic.read)
    recipe = staticmethod(install.recipe_of)
    recognises_log = staticmethod(log.recognises)
    with_settings = staticmethod(with_settings)

    @staticmethod
    def adopt(line: CommandLine) -> None:
        if "--headless" in line.flags:
            hint = "Add the first node's command, and list the others in nodes."
            raise not_importable("it starts a worker, not a server", hint)
        _adopt_weights(line)
        _adopt_plain_flags(line)
        _adopt_kind(line)
        _adopt_template(line)
        _adopt_speculation(line)
        _adopt_slots(line)
        _adopt_nodes(line)
        _drop_flags_that_we_add(line)

    def resolve_knobs(self) -> Knobs:
        install.require_known_nodes(self.entry)
        return argv.knobs_of(self.entry, argv.serve_flags(self.entry))

    def check_flags(self, installation: Installation) -> None:
        """Check only the method of speculation, since vLLM parses its other flags before it loads anything."""
        supported = self.speculation_methods(installation)
        if supported is not None:
            require_speculation_method(self.entry, supported)

    def speculation_methods(self, installation: Installation) -> list[str] | None:
        source = install.speculative_source(installation)
        if source is None:
            return None
        methods = []
        for our_name, vllm_name in argv.METHODS.items():
            if f'"{vllm_name}"' in source:
                methods.append(our_name)
        return methods

    def tunables(self, bundle: Bundle, installation: Installation | None, sized: Sizing) -> list[Tunable]:
        knobs = self.resolve_knobs()
        methods = self.speculation_methods(installation) if installation else None
        batch_tokens = argv.batch_asked_for(argv.serve_flags(self.entry))
        other_batches = [size for size in _BATCHES_TO_TRY if size != batch_tokens]
        batch = Tunable("batch", ("prefill",), [{"batch_size": size} for size in other_batches])
        if knobs.kv_types[0].startswith("fp8"):
            cache_type = Tunable("cache type", SPEED, [kv_type_overrides("f16")])
        else:
            cache_type = Tunable("cache type", (*SPEED, "memory"), [kv_type_overrides("fp8")])
        return [speculation_tunable(knobs.speculative, methods or ["ngram"]), batch, cache_type]

    def promised_context(self, knobs: Knobs, sizing: Sizing) -> int | None:
        if argv.fits_its_own_context(argv.serve_flags(self.entry)):
            return None
        return super().promised_context(knobs, sizing)

    def flags_open_to_any_page(self, installation: Installation | None) -> list[str]:
        flags = argv.serve_flags(self.entry)
        if '"*"' not in (flags.get(argv.ORIGINS) or ""):
            return []
        return [name for name in argv.REACH_FILES_OR_TOOLS if name in flags]

    def installed(self) -> Installation | None:
        return install.installed(self.entry.engine_spec)

    def install(self, progress: Progress) -> Installation:
        return install.install(self.entry.engine_spec, progress)

    def tools_needed(self, installation: Installation | None) -> dict[str, bool]:
        return install.tools_needed(installation)

    def locate(self, ask_hub: AskHub = AskHub.IF_NEEDED) -> Bundle:
        def find(wanted: Wanted) -> Weights:
            return locate(replace(wanted, prefer_gguf=False), ask_hub)

        main = wanted_weights(self.entry)
        draft = self._wanted_drafter()
        bundle = Bundle(find(main), find(draft) if draft else None)
        is_one_file_of_a_repo = main.file and bundle.main.repo
        if is_one_file_of_a_repo or any(part.format == "gguf" for part in bundle.parts):
            message = f"{self.entry.label}: vLLM needs a whole model, not one file."
            raise BadInput(Cause.NO_EQUIVALENT, message, "Name a safetensors repo, or a local folder as file.")
        return bundle

    def pull(self, bundle: Bundle, progress: Progress) -> Bundle:
        return Bundle(*(fetch_missing(part, progress) for part in bundle.parts))

    def size(self, bundle: Bundle, installation: Installation | None, box: Box = NO_CARDS) -> Sizing:
        if box is NO_CARDS:  # vLLM's defaults, and a share of a device, mean nothing without a real box
            box = this_box()
        return sizing.size(self.entry, bundle, argv.serve_flags(self.entry, bundle), with_chosen_cards(self.entry, box))

    def warmth(self, bundle: Bundle, installation: Installation | None, box: Box, sizing: Sizing, depth: int) -> Warmth:
        flags = argv.serve_flags(self.entry, bundle)
        return warmth_of(bundle, flags, with_chosen_cards(self.entry, box), sizing, depth)

    def invocation(
        self, bundle: Bundle | None, installation: Installation | None, allowance: Allowance | None
    ) -> Invocation:
        entry = self.entry
        flags = argv.serve_flags(entry, bundle)
        weights = f"<{entry.repo or entry.file}>"
        reads = []
        if bundle:
            weights = str(bundle.main.path)
            reads = paths_to_mount(*bundle.parts)
        arguments = ["serve", weights, *argv.with_memory(flags, allowance).words]
        if entry.nodes:
            arguments += ["--nnodes", str(len(entry.nodes))]
            if "--master-addr" not in flags:
                arguments += ["--master-addr", install.head_address(entry)]

        head, *workers = install.ranks_of(entry, arguments, tuple(self.key_variables), installation, allowance)
        head = replace(head, env=head.env | hub_token_variable(entry, argv.canonical))
        if self.has_key:
            head = install.with_key_guard(head, installation, entry)

        request_fields = {}
        budget = argv.knobs_of(entry, flags).reasoning_budget
        if budget is not None:
            request_fields["thinking_token_budget"] = budget
        warnings = []
        for flag in argv.ray_flags_to_drop(entry):
            warnings.append(f"{flag} ray is not passed, since vLLM joins the nodes by itself")
        return Invocation(
            server=install.SERVER,
            ranks=[head, *workers],
            folder=entry.folder,
            reads=reads,
            named_files=self.named_files(),
            caches=_COMPILE_CACHES,
            tuning=flags.tuning(argv.SERVED_NAMES, argv.ORIGINS),
            unset=(self.key_variable,),
            key_variables=self.key_variables,
            request_fields=request_fields,
            warnings=warnings,
        )

    def check_peers(self, bundle: Bundle, installation: Installation, sizing: Sizing) -> None:
        if self.entry.nodes:
            install.check_nodes(self.entry, bundle, installation, sizing)

    def named_files(self) -> list[Path]:
        """Return each existing path in the flags, such as a chat template, a parser's plug-in or an adapter."""
        paths = []
        for word in argv.serve_flags(self.entry).without(*_FLAGS_THAT_NAME_NO_FILE).words:
            value = word.rpartition("=")[2]
            looks_like_a_path = re.search(r"\w[./]|[./]\w", value)
            if looks_like_a_path and _exists(self.entry.folder / value):
                paths.append(self.entry.folder / value)
        return paths

    def _wanted_drafter(self) -> Wanted | None:
        """Return the drafter that the final flags name, whether it came from the keys or from `extra_args`.

        A folder that only a container has is not wanted, since we can neither fetch it nor size it.
        """
        entry = self.entry
        by_keys = wanted_draft(entry)
        flags = argv.serve_flags(entry)
        named = argv.drafter_named_in(flags)
        if named is None:
            return None
        wanted = wanted_from(named, entry.folder)
        if by_keys and named == entry.speculative.draft:
            wanted = by_keys
        elif entry.engine_spec.container_image and not wanted.repo and not find_local(wanted):
            return None
        if revision := argv.speculation_of(flags).get("revision"):
            return replace(wanted, revision=str(revision))
        return wanted


# Adopting a command line, which is the reverse of `argv.serve_flags`


def _adopt_weights(line: CommandLine) -> None:
    """Take the model, which is either the first word or the value of --model."""
    words = line.flags.words
    model: str | None
    if words and not words[0].startswith("-"):
        model = words[0]
        line.pop(line.flags.items[0].name)
    else:
        model = line.pop("--model")
    if not model:
        raise not_importable("it names no model")
    if _is_a_path(line, model):
        line.set("file", line.path(model))
    else:
        line.keys |= hub_keys(model)
    _adopt_names(line, default=model)


def _adopt_names(line: CommandLine, default: str) -> None:
    """Keep the names that the server answered to. Given none, vLLM takes its model argument as it was typed."""
    names = [default]
    if given := line.flags.find(argv.SERVED_NAMES):
        names = [given.value, *given.words[2:]]
    line.keep_names(names)
    line.pop(argv.SERVED_NAMES)


def _adopt_plain_flags(line: CommandLine) -> None:
    for key, flag in _TEXT_KEYS.items():
        line.take(key, flag)
    for key, flag in _COUNT_KEYS.items():
        line.take(key, flag, argv.human_number)
    if (line.flags.get("--kv-cache-dtype") or "").startswith("fp8"):
        kv_type = line.pop("--kv-cache-dtype")
        line.set("cache_type_k", kv_type)
        line.set("cache_type_v", kv_type)
    if "--tool-call-parser" in line.flags and "--enable-auto-tool-choice" in line.flags:
        line.pop("--enable-auto-tool-choice")
        line.take("tool_parser", "--tool-call-parser")


def _adopt_kind(line: CommandLine) -> None:
    """Set the kind from --runner and --convert, or from --task, which older versions have in their place."""
    task = line.flags.get("--task") or line.flags.get("--convert")
    is_named_as_a_reranker = "rerank" in str(line.keys).lower()
    if task in ("embed", "embedding"):
        kind = "embedding"
    elif task == "score" or (task == "classify" and is_named_as_a_reranker):
        kind = "rerank"
    elif task in ("classify", "reward", "transcription"):
        raise not_importable(f"its task is {task}, and an entry chats, embeds or reranks")
    elif line.flags.get("--runner") == "pooling":
        kind = "rerank" if is_named_as_a_reranker else "embedding"
    else:
        return
    line.set("kind", kind)
    line.pop("--runner")
    if line.pop("--task"):
        line.notes.append(f"--task {task} becomes --runner pooling, which a vLLM from before August 2025 lacks")


def _adopt_template(line: CommandLine) -> None:
    template = line.flags.get("--chat-template")
    if not template or "{" in template:  # the flag also takes a template's own text, which stays a flag
        return
    if _is_a_path(line, template) and (place := line.place_of(template)):
        line.set("chat_template_file", place)
        line.pop("--chat-template")
    elif template not in line.keys.get("needs", {}).get("files", {}):
        line.notes.append(f"its chat template, {template}, is not on this machine: the image must have it")


def _adopt_speculation(line: CommandLine) -> None:
    """Take the method, the tokens and the drafter. Any other field stays as a dotted flag, which adds to the keys."""
    flags = line.flags.folded()
    config = argv.speculation_of(flags)
    drafter = argv.drafter_named_in(flags)
    if drafter and _is_a_path(line, drafter):
        place = line.place_of(drafter)
        if place is None:
            line.notes.append(f"its drafter, {drafter}, is not on this machine, so it cannot be sized")
            return
        drafter = config["model"] = place
        line.flags = flags.with_json(argv.SPECULATION, config)

    method = _our_method(config.pop("method", argv.METHODS["draft"]))
    tokens = argv.draft_tokens_of(flags)
    config.pop("num_speculative_tokens", None)
    config.pop("model", None)
    has_its_weights = drafter is not None or method == "mtp"
    has_plain_fields = all(field.isidentifier() for field in config)
    if method is None or not (tokens and has_its_weights and has_plain_fields):
        return
    line.keys["speculative"] = {"method": method, "tokens": tokens}
    if drafter:
        line.set("speculative.draft", drafter)
    line.flags = flags.without(argv.SPECULATION)
    for field, value in config.items():
        line.flags = line.flags.then(f"{argv.SPECULATION}.{field}={json.dumps(value)}")


def _our_method(given_name: object) -> str | None:
    for our_name, vllm_name in argv.METHODS.items():
        if vllm_name == given_name:
            return our_name
    return None


def _adopt_slots(line: CommandLine) -> None:
    """Keep vLLM's own number of slots if the command sizes the pool itself, or else note that we choose fewer."""
    if "n_parallel" in line.keys or "--max-num-seqs" in line.flags:
        return
    if any(flag in line.flags for flag in argv.POOL_FLAGS):
        line.set("n_parallel", AUTO)
    else:
        pool = f"{argv.DEFAULT_SLOTS} requests share a pool of one context, not most of the box"
        line.notes.append(f"{pool}: n_parallel gives each its own")


def _adopt_nodes(line: CommandLine) -> None:
    """Drop the flags that we give to each rank ourselves, and record what the user must still say of other boxes."""
    if (boxes := line.flags.number("--nnodes") or 1) > 1:
        line.set("needs.nodes", boxes)
    for flag in _FLAGS_OF_ONE_RANK:
        line.pop(flag)
    ranks = argv.parallel_ranks(line.flags, "tensor", "pipeline")
    needs_nodes = "nodes" in line.keys.get("needs", {})
    if ranks > 1 and not needs_nodes:
        line.notes.append(f"it is split over {ranks} GPUs: if they are in several boxes, list those in nodes")
    if ranks > 1 and line.flags.get("--distributed-executor-backend") == "ray":
        line.notes.append("once nodes is set, vLLM's own back end joins the boxes in place of Ray")


def _drop_flags_that_we_add(line: CommandLine) -> None:
    line.drop_if(argv.ORIGINS, "[]")
    if "api_key_env" in line.keys:
        line.drop_if("--middleware", install.KEY_GUARD)
    for flag in argv.ALWAYS_GIVEN:
        line.drop_if(flag, flag)


def _is_a_path(line: CommandLine, text: str) -> bool:
    """Return True if a word of the command line is a path, and not the name of a hub repository."""
    place = line.place_of(text)
    return text.startswith(("/", ".", "~")) or bool(place and _exists(place))


def _exists(path: str | Path) -> bool:
    return os.path.exists(path)  # noqa: PTH110 - Path.exists raises on a name that is too long
