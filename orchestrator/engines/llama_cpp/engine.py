"""What is worth trying on llama-server, with what most often pays first.

A llama-server command line as registry keys: the reverse of `argv`.

llama.cpp, as the rest of the package sees an engine.
"""

from pathlib import Path

import psutil
from msgspec.structs import replace

from orchestrator.causes import Cause
from orchestrator.engines.base import NO_CARDS, SPEED, Engine, Knobs, Tunable, as_it_sees, cache_of, speculation
from orchestrator.engines.command import Invocation, Rank
from orchestrator.engines.flags import (
    CommandLine,
    Flags,
    hub_token_variable,
    paths_of,
    unusable,
    user_flags,
    wanted_draft,
    wanted_weights,
)
from orchestrator.engines.llama_cpp import argv, devices, implied, install, log, sizing
from orchestrator.engines.llama_cpp.argv import (
    LOCAL_PAGES,
    ORIGINS,
    PLAIN_FLAGS,
    SAMPLING_FLAGS,
    SPECULATION_TYPES,
    switch,
)
from orchestrator.engines.llama_cpp.devices import require_named_devices
from orchestrator.engines.llama_cpp.flag_table import words_of
from orchestrator.engines.llama_cpp.implied import with_whole_paths
from orchestrator.engines.logs import ON_THE_CPU, LogFacts
from orchestrator.engines.pins import git
from orchestrator.engines.pins.store import Installation
from orchestrator.engines.sizing import Allowance, Sizing
from orchestrator.errors import BadInput
from orchestrator.host.box import Box
from orchestrator.host.memory import HOST, Gpu
from orchestrator.progress import Progress
from orchestrator.registry.overrides import Overrides
from orchestrator.registry.schema import AUTO
from orchestrator.secrets import is_secret
from orchestrator.weights.convert import convert, converted
from orchestrator.weights.files import LATEST, Bundle, Weights, hub_keys
from orchestrator.weights.locate import AskHub, Wanted, locate, projector_of
from orchestrator.weights.store import fetch_missing

_DEFAULT_UBATCH, _DEFAULT_BATCH = 512, 2048
_LARGEST_UBATCH, _SMALLEST_UBATCH = 4096, 128


def tunables(flags: Flags, sizing: Sizing, *, on_gpu: bool, methods: list[str], has_mtp: bool) -> list[Tunable]:
    has_attention = argv.switch(flags.get("-fa")) != "off"
    is_quantised = any("q" in kind for kind in argv.kv_types_of(flags))
    attention: Overrides = {"flash_attn": "off" if has_attention else "on"}
    if has_attention and is_quantised:  # a quantised V cache needs flash attention
        attention |= cache_of("f16")
    smaller_cache = [cache_of("q8_0")] if has_attention and not is_quantised else []
    ubatch = flags.number("-ub") or _DEFAULT_UBATCH
    on_cpu = _experts_on_the_cpu(flags, sizing) if on_gpu else 0
    return [
        Tunable("experts on the CPU", SPEED, [{"n_cpu_moe": count} for count in _fewer(on_cpu)]),
        Tunable("cache types", SPEED, [cache_of("f16")] if is_quantised else smaller_cache),
        Tunable("a smaller cache", ("memory",), smaller_cache),
        Tunable("flash attention", SPEED if has_attention else (*SPEED, "memory"), [attention]),
        speculation(argv.speculation_of(flags), methods, has_mtp),
        Tunable("ubatch", ("prefill",), _ubatches(flags, ubatch, [ubatch * 4, ubatch // 2])),
        Tunable("a smaller ubatch", ("memory",), _ubatches(flags, ubatch, [ubatch // 4])),
        Tunable("threads", SPEED, _threads(flags) if not on_gpu or on_cpu or sizing.active_host_bytes else []),
    ]


def _experts_on_the_cpu(flags: Flags, sizing: Sizing) -> int:
    if not sizing.has_experts or "-cmoe" in flags:  # that flag overrules any count
        return 0
    return min(flags.number("-ncmoe") or 0, sizing.layers or 0)


def _fewer(layers: int) -> list[int]:
    """The fewest first, since one that does not fit costs no load."""
    return sorted({layers * eighths // 8 for eighths in range(8)} - {layers})


def _ubatches(flags: Flags, now: int, wanted: list[int]) -> list[Overrides]:
    batch = flags.number("-b") or _DEFAULT_BATCH
    sizes = dict.fromkeys(min(max(size, _SMALLEST_UBATCH), _LARGEST_UBATCH) for size in wanted)
    # The batch caps the ubatch.
    return [{"ubatch_size": size} | ({"batch_size": size} if size > batch else {}) for size in sizes if size != now]


def _threads(flags: Flags) -> list[Overrides]:
    """Half of the cores can win, where some are slow or memory is the limit."""
    cores = psutil.cpu_count(logical=False) or 1
    now = max(flags.number("--threads") or 0, 0) or cores
    counts = dict.fromkeys([cores, cores // 2, psutil.cpu_count() or cores])
    return [{"threads": count} for count in counts if count not in (0, now)]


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


_OTHER_MODEL_SOURCES = ("--hf-repo", "--model-url", "--mmproj-url", "--hf-repo-draft")
_CACHES = (".cache/mesa_shader_cache", ".nv")


class LlamaCpp(Engine):
    title = "llama.cpp"
    server = install.SERVER
    starts = r"llama-server[\w.-]*|llama serve"
    in_image_names = r"llama[._-]?(?:cpp|server)"
    sources = ("conda", "git", "archive", "image")
    keys = argv.KEYS
    instead_of = argv.INSTEAD_OF
    flag_groups = argv.FLAG_GROUPS
    flag_words = argv.FLAG_WORDS
    work_line = r"\| prompt processing|\| n_decoded =| eval time ="
    key_variable = "LLAMA_API_KEY"
    other_key_variables = ("LLAMA_ARG_API_KEY_FILE",)
    computing_routes = ("/v1/chat/completions", "/completion")
    no_sizes_hint = "Builds since May 2026 print sizes only with -lv 4."

    canonical = staticmethod(argv.canonical)
    adopt = staticmethod(adopt)
    read_log = staticmethod(log.read)
    recipe = staticmethod(install.recipe_of)

    def _flags(self, bundle: Bundle | None = None, installation: Installation | None = None) -> Flags:
        return argv.server_flags(self.entry, bundle, install.build_of(installation))

    def _flags_in_force(self, bundle: Bundle | None = None, installation: Installation | None = None) -> Flags:
        """The command line, after the weaker flags that the engine finds elsewhere."""
        return self._flags(bundle, installation).after(*implied.implied_words(self.entry, installation))

    def resolve_knobs(self) -> Knobs:
        return argv.knobs_of(self._flags().after(*implied.variable_words(self.entry)))

    @property
    def smaller_kv_types(self) -> tuple[str, ...]:
        flags = self._flags_in_force()
        can_quantise = argv.switch(flags.get("-fa")) != "off" and flags.get("-sm") != "tensor"
        return ("q8_0", "q4_0") if can_quantise else ()

    def tunables(self, bundle: Bundle, installation: Installation | None, sized: Sizing) -> list[Tunable]:
        return tunables(
            self._flags_in_force(bundle, installation),
            sized,
            on_gpu=any(pool != HOST for pool in sized.places) or bool(installation and self.expects_gpu(installation)),
            methods=argv.supported_methods(install.build_of(installation)),
            has_mtp=bool(sizing.header_of(bundle.main).get("nextn_predict_layers", 0)),
        )

    def devices(self, installation: Installation | None) -> list[Gpu] | None:
        return devices.listed(self.entry, installation)

    def installed(self) -> Installation | None:
        return install.installed(self.entry.engine_spec)

    def install(self, progress: Progress) -> Installation:
        return install.install(self.entry.engine_spec, progress)

    def locate(self, ask_hub: AskHub = AskHub.IF_NEEDED) -> Bundle:
        model, extra = self.entry, user_flags(self.entry, argv.canonical)
        given = extra.after(*implied.implied_words(model, self._installed_if_configured()))
        for flag in filter(given.__contains__, _OTHER_MODEL_SOURCES):
            raise extra.error(f"{flag} would load weights that were never sized.", "Use repo, quant or speculative.")

        def find(wanted: Wanted) -> Weights:
            weights = locate(wanted, ask_hub)
            if weights.format == "gguf":
                return weights
            return converted(weights) or weights

        def find_part(flag: str, declared: Wanted | None) -> Weights | None:
            if flag in (extra if declared else given):  # a key beats a variable, since it goes on the command line
                return find(Wanted(model.folder, file=given.get(flag)))
            return find(declared) if declared else None

        main = find_part("-m", None) or find(wanted_weights(model))
        mmproj = projector_of(main) if model.mmproj == AUTO else model.mmproj
        projector = replace(wanted_weights(model), file=mmproj, quant=None) if mmproj else None
        if model.kind == "multimodal" and not (projector or "--mmproj" in given):
            raise BadInput(Cause.NO_WEIGHTS, f"{model.label} has no projector.", "Set mmproj to its file.")
        return Bundle(main, find_part("-md", wanted_draft(model)), find_part("--mmproj", projector))

    def _installed_if_configured(self) -> Installation | None:
        """Finding it can take a process, and here it matters only for a config.ini or an image's own variables."""
        may_imply_flags = self.entry.engine_spec.image or implied.config_files(self.entry, None)
        return self.installed() if may_imply_flags else None

    def pull(self, bundle: Bundle, progress: Progress) -> Bundle:
        def pull_one(weights: Weights) -> Weights:
            if weights.format == "gguf":
                return fetch_missing(weights, progress)
            sizing.header_of(weights)  # refuses what cannot be converted, before it is downloaded
            return convert(fetch_missing(weights, progress), progress)

        draft, projector = (part and pull_one(part) for part in (bundle.draft, bundle.projector))
        return Bundle(pull_one(bundle.main), draft, projector)

    def size(self, bundle: Bundle, installation: Installation | None, box: Box = NO_CARDS) -> Sizing:
        flags = self._flags_in_force(bundle, installation)
        if box.planned and box.cards:
            box = as_it_sees(self.entry, box)
            require_named_devices(flags, box.cards)
        return sizing.Sizer(self.entry, flags, box, installation).size(bundle)

    def invocation(
        self, bundle: Bundle | None, installation: Installation | None, allowance: Allowance | None
    ) -> Invocation:
        model, flags = self.entry, self._flags(bundle, installation)
        strays = install.stray_variables()
        warnings = []
        if ignored := [name for name in strays if name != self.api_key_env]:
            warnings.append(f"ignoring {', '.join(ignored)}: put such settings in the registry")
        if "--rpc" in flags:
            warnings.append("llama.cpp's RPC protocol has no authentication: use it only on a private link")
        if model.allowed_origins and argv.ORIGINS not in flags:
            warnings.append(
                "this build is too old for allowed_origins: every web page can read it, unless it has a key"
            )
        elif len(model.allowed_origins) > 1:
            warnings.append("llama.cpp 0.7.0 sends several allowed_origins in a form that browsers refuse: name one")
        tuning = flags.tuning("-m", "--alias", "-lv", argv.ORIGINS)
        for path in implied.config_files(model, installation):
            settings = implied.read_config(path)
            warnings.append(f"the engine also reads {path}, which sets {', '.join(settings) or 'nothing'}")
            public = {key: value for key, value in settings.items() if not is_secret(key, value)}
            tuning |= {f"config.ini {key}": f"config.ini: {key} = {value}" for key, value in public.items()}
        variables = install.own_variables(model) | hub_token_variable(model, argv.canonical)
        return Invocation(
            server=install.SERVER,
            ranks=[Rank(flags.words, variables, tuple(self.key_variables))],
            folder=model.folder,
            reads=paths_of(*bundle.parts) if bundle else [],
            named_files=self.named_files(),
            caches=_CACHES,
            tuning=tuning,
            unset=strays,
            key_variables=self.key_variables,
            warnings=warnings,
        )

    def flags_open_to_any_page(self, installation: Installation | None) -> list[str]:
        flags = self._flags_in_force(None, installation)
        origins = flags.get(argv.ORIGINS)
        if install.build_of(installation).takes(argv.ORIGINS) and "*" not in (origins or "*").split(","):
            return []
        return sorted(name for name in implied.REACH_FILES_OR_TOOLS if name in flags)

    def check_flags(self, installation: Installation) -> None:
        install.check_flags(self.entry, self._flags(None, installation), self.named_files(), installation)

    def check_peers(self, bundle: Bundle, installation: Installation, sizing: Sizing) -> None:
        install.check_rpc_workers(self.entry, self._flags())

    def speculation_methods(self, installation: Installation) -> list[str] | None:
        return argv.supported_methods(install.build_of(installation))

    def tools_needed(self, installation: Installation | None) -> dict[str, bool]:
        spec = self.entry.engine_spec
        return git.tools_needed(spec.cmake_args) if spec.git and spec.commit and not installation else {}

    def named_files(self) -> list[Path]:
        return implied.all_named(self.entry, self._flags().after(*implied.variable_words(self.entry)))

    def from_anywhere(self, words: list[str]) -> list[str]:
        flags = Flags(words, argv.canonical, self.entry.label)
        return implied.with_whole_paths(flags, lambda path: str(self.entry.folder / path)).words

    def promised_context(self, knobs: Knobs, sizing: Sizing) -> int | None:
        promised = super().promised_context(knobs, sizing)
        if knobs.ctx_size and knobs.ctx_size == self.entry.ctx_size:
            # Slots that only extra_args asks for divide a context that the entry promised whole.
            return max(promised or 0, knobs.ctx_size // (self.entry.slots or 1))
        return promised

    def expects_gpu(self, installation: Installation) -> bool:
        return devices.expects_gpu(self.entry, self._flags_in_force(None, installation), installation)

    @staticmethod
    def uses_gpu(observed: LogFacts) -> bool | None:
        if holders := observed.by_device.get("weights"):
            return any(map(devices.is_gpu, [*holders, *observed.by_device.get("kv", {})]))
        return False if observed.cause == ON_THE_CPU.name else None

    @staticmethod
    def pool_of(buffer: str) -> str | None:
        return None if buffer == devices.ALL_CARDS else devices.pool_of(buffer)
