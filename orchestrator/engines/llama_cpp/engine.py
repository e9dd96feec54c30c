"""llama.cpp, as the rest of the package sees an engine."""

from pathlib import Path

from msgspec.structs import replace

from orchestrator.causes import Cause
from orchestrator.engines.base import NO_CARDS, Engine
from orchestrator.engines.chosen_cards import as_it_sees
from orchestrator.engines.flags import Flags, hub_token_variable, paths_of, user_flags, wanted_draft, wanted_weights
from orchestrator.engines.knobs import Knobs
from orchestrator.engines.launchers.command import Invocation, Rank
from orchestrator.engines.llama_cpp import (
    adopt,
    argv,
    devices,
    implied,
    install,
    log,
    named_files,
    preflight,
    sizing,
    tuning,
)
from orchestrator.engines.llama_cpp.placement import require_named_devices
from orchestrator.engines.logs import ON_THE_CPU, LogFacts
from orchestrator.engines.pins import git
from orchestrator.engines.pins.store import Installation
from orchestrator.engines.sizing import Allowance, Sizing
from orchestrator.engines.tuning import Tunable
from orchestrator.errors import BadInput
from orchestrator.host.box import Box
from orchestrator.host.memory import HOST, Gpu
from orchestrator.progress import Progress
from orchestrator.registry.schema import AUTO
from orchestrator.secrets import is_secret
from orchestrator.weights.convert import convert, converted
from orchestrator.weights.files import Bundle, Weights
from orchestrator.weights.locate import AskHub, Wanted, locate, projector_of
from orchestrator.weights.store import fetch_missing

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
    adopt = staticmethod(adopt.adopt)
    read_log = staticmethod(log.read)
    recipe = staticmethod(install.recipe_of)

    def _flags(self, bundle: Bundle | None = None, installation: Installation | None = None) -> Flags:
        return argv.server_flags(self.model, bundle, install.build_of(installation))

    def _flags_in_force(self, bundle: Bundle | None = None, installation: Installation | None = None) -> Flags:
        """The command line, after the weaker flags that the engine finds elsewhere."""
        return self._flags(bundle, installation).after(*implied.implied_words(self.model, installation))

    def resolve_knobs(self) -> Knobs:
        return argv.knobs_of(self._flags().after(*implied.variable_words(self.model)))

    @property
    def smaller_kv_types(self) -> tuple[str, ...]:
        flags = self._flags_in_force()
        can_quantise = argv.switch(flags.get("-fa")) != "off" and flags.get("-sm") != "tensor"
        return ("q8_0", "q4_0") if can_quantise else ()

    def tunables(self, bundle: Bundle, installation: Installation | None, sized: Sizing) -> list[Tunable]:
        return tuning.tunables(
            self._flags_in_force(bundle, installation),
            sized,
            on_gpu=any(pool != HOST for pool in sized.places) or bool(installation and self.expects_gpu(installation)),
            methods=argv.supported_methods(install.build_of(installation)),
            has_mtp=bool(sizing.header_of(bundle.main).get("nextn_predict_layers", 0)),
        )

    def devices(self, installation: Installation | None) -> list[Gpu] | None:
        return devices.listed(self.model, installation)

    def installed(self) -> Installation | None:
        return install.installed(self.model.engine_spec)

    def install(self, progress: Progress) -> Installation:
        return install.install(self.model.engine_spec, progress)

    def locate(self, ask_hub: AskHub = AskHub.IF_NEEDED) -> Bundle:
        model, extra = self.model, user_flags(self.model, argv.canonical)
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
        may_imply_flags = self.model.engine_spec.image or implied.config_files(self.model, None)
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
            box = as_it_sees(self.model, box)
            require_named_devices(flags, box.cards)
        return sizing.Sizer(self.model, flags, box, installation).size(bundle)

    def invocation(
        self, bundle: Bundle | None, installation: Installation | None, allowance: Allowance | None
    ) -> Invocation:
        model, flags = self.model, self._flags(bundle, installation)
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
        preflight.check_flags(self.model, self._flags(None, installation), self.named_files(), installation)

    def check_peers(self, bundle: Bundle, installation: Installation, sizing: Sizing) -> None:
        preflight.check_rpc_workers(self.model, self._flags())

    def speculation_methods(self, installation: Installation) -> list[str] | None:
        return argv.supported_methods(install.build_of(installation))

    def tools_needed(self, installation: Installation | None) -> dict[str, bool]:
        spec = self.model.engine_spec
        return git.tools_needed(spec.cmake_args) if spec.git and spec.commit and not installation else {}

    def named_files(self) -> list[Path]:
        return named_files.all_named(self.model, self._flags().after(*implied.variable_words(self.model)))

    def from_anywhere(self, words: list[str]) -> list[str]:
        flags = Flags(words, argv.canonical, self.model.label)
        return named_files.with_whole_paths(flags, lambda path: str(self.model.folder / path)).words

    def promised_context(self, knobs: Knobs, sizing: Sizing) -> int | None:
        promised = super().promised_context(knobs, sizing)
        if knobs.ctx_size and knobs.ctx_size == self.model.ctx_size:
            # Slots that only extra_args asks for divide a context that the entry promised whole.
            return max(promised or 0, knobs.ctx_size // (self.model.slots or 1))
        return promised

    def expects_gpu(self, installation: Installation) -> bool:
        return devices.expects_gpu(self.model, self._flags_in_force(None, installation), installation)

    @staticmethod
    def uses_gpu(observed: LogFacts) -> bool | None:
        if holders := observed.by_device.get("weights"):
            return any(map(devices.is_gpu, [*holders, *observed.by_device.get("kv", {})]))
        return False if observed.cause == ON_THE_CPU.name else None

    @staticmethod
    def pool_of(buffer: str) -> str | None:
        return None if buffer == devices.ALL_CARDS else devices.pool_of(buffer)
