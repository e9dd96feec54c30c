"""A `vllm serve` command line as registry keys: the reverse of `argv`.

vLLM, as the rest of the package sees an engine.
"""

import os
import re
from pathlib import Path

from msgspec.structs import replace

from orchestrator.causes import Cause
from orchestrator.engines.base import NO_CARDS, SPEED, Engine, Knobs, Tunable, as_it_sees, cache_of, speculation
from orchestrator.engines.command import Invocation
from orchestrator.engines.flags import (
    CommandLine,
    hub_token_variable,
    paths_of,
    require_speculation_method,
    unusable,
    wanted_draft,
    wanted_weights,
)
from orchestrator.engines.pins.store import Installation
from orchestrator.engines.sizing import Allowance, Sizing
from orchestrator.engines.vllm import argv, install, log, sizing
from orchestrator.engines.vllm.argv import DEFAULT_SLOTS, KV_BYTES, METHODS, ORIGINS, UTILISATION, human_number
from orchestrator.engines.vllm.install import KEY_GUARD, ranks_of, with_key_guard
from orchestrator.errors import BadInput
from orchestrator.host.box import Box, this_box
from orchestrator.progress import Progress
from orchestrator.registry.schema import AUTO
from orchestrator.weights.files import Bundle, Weights, hub_keys
from orchestrator.weights.locate import AskHub, Wanted, locate
from orchestrator.weights.store import fetch_missing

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


_CACHES = (".cache/vllm", ".cache/flashinfer", ".triton", ".nv")
_NAME_NO_FILE = ("--served-model-name", "--download-dir", "--allowed-local-media-path", argv.ORIGINS)
_BATCHES = (8192, 2048)


class Vllm(Engine):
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
    work_line = r"Avg \w+ throughput: (?!0\.0 )"
    key_variable = "VLLM_API_KEY"
    computing_routes = ("/v1/chat/completions", "/invocations")
    takes_allowance = True

    canonical = staticmethod(argv.canonical)
    adopt = staticmethod(adopt)
    read_log = staticmethod(log.read)
    recipe = staticmethod(install.recipe_of)
    recognises_log = staticmethod(log.recognises)

    def resolve_knobs(self) -> Knobs:
        install.require_listed(self.entry)
        return argv.knobs_of(self.entry, argv.serve_flags(self.entry))

    def installed(self) -> Installation | None:
        return install.installed(self.entry.engine_spec)

    def install(self, progress: Progress) -> Installation:
        return install.install(self.entry.engine_spec, progress)

    def locate(self, ask_hub: AskHub = AskHub.IF_NEEDED) -> Bundle:
        main, draft = wanted_weights(self.entry), wanted_draft(self.entry)

        def find(wanted: Wanted) -> Weights:
            return locate(replace(wanted, prefer_gguf=False), ask_hub)

        bundle = Bundle(find(main), find(draft) if draft else None)
        if any(part.format == "gguf" for part in bundle.parts) or (main.file and bundle.main.repo):
            message = f"{self.entry.label}: vLLM is given a whole model, not one file."
            raise BadInput(Cause.NO_EQUIVALENT, message, "Name a safetensors repo, or a local folder as file.")
        return bundle

    def pull(self, bundle: Bundle, progress: Progress) -> Bundle:
        return Bundle(*(fetch_missing(part, progress) for part in bundle.parts))

    def size(self, bundle: Bundle, installation: Installation | None, box: Box = NO_CARDS) -> Sizing:
        box = this_box() if box is NO_CARDS else box  # its defaults, and a share of a device, depend on one
        return sizing.size(self.entry, bundle, argv.serve_flags(self.entry, bundle), as_it_sees(self.entry, box))

    def invocation(
        self, bundle: Bundle | None, installation: Installation | None, allowance: Allowance | None
    ) -> Invocation:
        model, flags = self.entry, argv.serve_flags(self.entry, bundle)
        knobs = argv.knobs_of(model, flags)
        weights = str(bundle.main.path) if bundle else f"<{model.repo or model.file}>"
        arguments = ["serve", weights, *argv.with_memory(flags, allowance).words]
        if model.nodes:
            arguments += ["--nnodes", str(len(model.nodes))]
            if "--master-addr" not in flags:
                arguments += ["--master-addr", install.head_address(model)]
        ranks = ranks_of(model, arguments, tuple(self.key_variables), installation, allowance)
        ranks[0] = replace(ranks[0], env=ranks[0].env | hub_token_variable(model, argv.canonical))
        if self.has_key:
            ranks[0] = with_key_guard(ranks[0], installation, model)
        budget = knobs.reasoning_budget
        return Invocation(
            server=install.SERVER,
            ranks=ranks,
            folder=model.folder,
            reads=paths_of(*bundle.parts) if bundle else [],
            named_files=self.named_files(),
            caches=_CACHES,
            tuning=flags.tuning("--served-model-name", argv.ORIGINS),
            unset=(self.key_variable,),
            key_variables=self.key_variables,
            request_fields={} if budget is None else {"thinking_token_budget": budget},
        )

    def flags_open_to_any_page(self, installation: Installation | None) -> list[str]:
        flags = argv.serve_flags(self.entry)
        if '"*"' not in (flags.get(argv.ORIGINS) or ""):
            return []
        return [name for name in argv.REACH_FILES_OR_TOOLS if name in flags]

    def check_flags(self, installation: Installation) -> None:
        """vLLM parses its flags before it loads anything, so only the speculation method is checked ahead."""
        supported = self.speculation_methods(installation)
        if supported is not None:
            require_speculation_method(self.entry, supported)

    def tunables(self, bundle: Bundle, installation: Installation | None, sized: Sizing) -> list[Tunable]:
        knobs = self.resolve_knobs()
        batch = argv.serve_flags(self.entry).number("--max-num-batched-tokens", argv.human_number)
        methods = self.speculation_methods(installation) if installation else None
        is_small = knobs.kv_types[0].startswith("fp8")
        return [
            speculation(knobs.speculative, methods or ["ngram"]),
            Tunable("batch", ("prefill",), [{"batch_size": size} for size in _BATCHES if size != batch]),
            Tunable("cache type", SPEED if is_small else (*SPEED, "memory"), [cache_of("f16" if is_small else "fp8")]),
        ]

    def check_peers(self, bundle: Bundle, installation: Installation, sizing: Sizing) -> None:
        if self.entry.nodes:
            install.check_nodes(self.entry, bundle, installation, sizing)

    def tools_needed(self, installation: Installation | None) -> dict[str, bool]:
        return install.tools_needed(installation)

    def named_files(self) -> list[Path]:
        """A chat template, a parser's plug-in, an adapter's folder."""
        words = (word for flag in argv.serve_flags(self.entry).without(*_NAME_NO_FILE).items for word in flag.words)
        texts = (word.rpartition("=")[2] for word in words)
        paths = (self.entry.folder / text for text in texts if re.search(r"\w[./]|[./]\w", text))
        return [path for path in paths if os.path.exists(path)]  # noqa: PTH110 - Path's raises on a long name

    def promised_context(self, knobs: Knobs, sizing: Sizing) -> int | None:
        if argv.fits_its_own_context(argv.serve_flags(self.entry)):
            return None
        return super().promised_context(knobs, sizing)

    def speculation_methods(self, installation: Installation) -> list[str] | None:
        source = install.speculative_source(installation)
        if source is None:
            return None
        return [ours for ours, theirs in argv.METHODS.items() if f'"{theirs}"' in source]
