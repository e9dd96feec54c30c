"""The class through which the rest of the package uses llama.cpp.

Most of its methods hand the work to the modules beside this one.
"""

from pathlib import Path

from msgspec.structs import replace

from orchestrator.causes import Cause
from orchestrator.engines.base import (
    NO_CARDS,
    Engine,
    Knobs,
    StandInPlan,
    Tunable,
    with_chosen_cards,
)
from orchestrator.engines.command import Invocation, Rank
from orchestrator.engines.flags import (
    Flags,
    hub_token_variable,
    paths_to_mount,
    user_flags,
    wanted_draft,
    wanted_weights,
)
from orchestrator.engines.llama_cpp import argv, devices, flag_table, implied, install, log, traffic
from orchestrator.engines.llama_cpp.adopt import adopt
from orchestrator.engines.llama_cpp.companions import check_companions
from orchestrator.engines.llama_cpp.flag_table import Trait, canonical, names_with
from orchestrator.engines.llama_cpp.saved import checkpoints_mib
from orchestrator.engines.llama_cpp.sizing import Sizer, draft_header_of, header_of
from orchestrator.engines.llama_cpp.stand_in_server import stand_in_invocation
from orchestrator.engines.llama_cpp.tunables import tunables_of
from orchestrator.engines.llama_cpp.warmth import warmth_of
from orchestrator.engines.logs import ON_THE_CPU, LogFacts
from orchestrator.engines.pins import git
from orchestrator.engines.pins.store import Installation
from orchestrator.engines.sizing import DEFAULT_PROMPT_CACHE_MIB, Allowance, Sizing
from orchestrator.engines.warmth import Warmth
from orchestrator.errors import BadInput
from orchestrator.host.box import Box
from orchestrator.host.memory import HOST, Gpu
from orchestrator.progress import Progress
from orchestrator.registry.schema import AUTO, VECTOR_KINDS
from orchestrator.secrets import is_secret
from orchestrator.weights.convert import convert, existing_conversion
from orchestrator.weights.files import Bundle, Weights
from orchestrator.weights.locate import AskHub, Wanted, drafter_beside, locate, projector_of
from orchestrator.weights.store import fetch_missing

_SHADER_CACHES = (".cache/mesa_shader_cache", ".nv")


class LlamaCpp(Engine):
    """This is the engine llama.cpp, for one entry. `Engine` says what each method does."""

    title = "llama.cpp"
    server = install.SERVER
    starts = r"llama-server[\w.-]*|llama serve"
    in_image_names = r"llama[._-]?(?:cpp|server)(?![._-]python)"
    sources = ("conda", "git", "archive", "image")
    keys = argv.KEYS
    instead_of = argv.INSTEAD_OF
    flag_groups = flag_table.FLAG_GROUPS
    flag_words = flag_table.FLAG_MEANINGS
    key_variable = "LLAMA_API_KEY"
    other_key_variables = ("LLAMA_ARG_API_KEY_FILE",)
    computing_routes = ("/v1/chat/completions", "/completion")
    no_sizes_hint = "Builds since May 2026 print sizes only with -lv 4."
    has_stand_in = True

    canonical = staticmethod(flag_table.canonical)
    adopt = staticmethod(adopt)
    read_log = staticmethod(log.read)
    read_traffic = staticmethod(traffic.read)
    recipe = staticmethod(install.recipe_of)

    # The build

    def installed(self) -> Installation | None:
        return install.installed(self.entry.engine_spec)

    def install(self, progress: Progress) -> Installation:
        return install.install(self.entry.engine_spec, progress)

    def tools_needed(self, installation: Installation | None) -> dict[str, bool]:
        spec = self.entry.engine_spec
        if spec.git and spec.commit and not installation:
            return git.tools_needed(spec.cmake_args)
        return {}

    def speculation_methods(self, installation: Installation) -> list[str] | None:
        return argv.supported_methods(install.build_of(installation))

    # The weights

    def locate(self, ask_hub: AskHub = AskHub.IF_NEEDED) -> Bundle:
        entry = self.entry
        extra = user_flags(entry, canonical)
        # The table alone reads these settings, since asking the build for its help would start a process.
        given = extra.after(*implied.implied_words(entry, self._installed_if_it_implies_flags()))
        for flag in names_with(Trait.DOWNLOADS):
            if flag in given:
                message = f"{flag} would load weights that were never sized."
                raise extra.error(message, "Use repo, quant or speculative.")

        def locate_part(flag: str, by_keys: Wanted | None) -> Weights | None:
            """Locate what `extra_args` names, or else the entry's keys, or else a variable or a config.ini."""
            if by_keys and flag not in extra:
                return _locate_gguf(by_keys, ask_hub)
            if flag in given:
                return _locate_gguf(Wanted(entry.folder, file=given.get(flag)), ask_hub)
            return None

        main = locate_part("-m", None) or _locate_gguf(wanted_weights(entry), ask_hub)
        projector = self._wanted_projector(main)
        if entry.kind == "multimodal" and projector is None and "--mmproj" not in given:
            raise BadInput(Cause.NO_WEIGHTS, f"{entry.label} has no projector.", "Set mmproj to its file.")
        return Bundle(main, locate_part("-md", self._wanted_drafter(main)), locate_part("--mmproj", projector))

    def pull(self, bundle: Bundle, progress: Progress) -> Bundle:
        draft = None
        if bundle.draft:
            draft = _pull_gguf(bundle.draft, progress)
        projector = None
        if bundle.projector:
            projector = _pull_gguf(bundle.projector, progress)
        return Bundle(_pull_gguf(bundle.main, progress), draft, projector)

    def _installed_if_it_implies_flags(self) -> Installation | None:
        """Return the installation only if a config.ini or an image may add flags, since finding it takes a process."""
        if self.entry.engine_spec.image or implied.config_files(self.entry, None):
            return self.installed()
        return None

    def _wanted_drafter(self, main: Weights) -> Wanted | None:
        """Return the drafter that the keys name. With "auto", it is the one that llama-server -hf would fetch."""
        entry = self.entry
        method = entry.speculative.method
        if entry.speculative.draft != AUTO or method in ("off", "ngram"):
            return wanted_draft(entry)
        if file := drafter_beside(main, method):
            return replace(wanted_weights(entry), file=file, quant=None, drafts_by=method)
        if method == "mtp":  # the weights may hold their own
            return None
        message = f"{entry.label}: there is no {method} drafter beside its weights."
        raise BadInput(Cause.BAD_SPECULATION, message, "Set speculative.draft to its file or its repository.")

    def _wanted_projector(self, main: Weights) -> Wanted | None:
        file = self.entry.mmproj
        if file == AUTO:
            file = projector_of(main)
        if not file:
            return None
        return replace(wanted_weights(self.entry), file=file, quant=None)

    # The command line

    def resolve_knobs(self) -> Knobs:
        return argv.knobs_of(self._flags_with_variables())

    def invocation(
        self, bundle: Bundle | None, installation: Installation | None, allowance: Allowance | None
    ) -> Invocation:
        entry = self.entry
        flags = self._command_flags(bundle, installation)
        warnings = self._warnings(flags)
        tuning = flags.tuning(*names_with(Trait.NOT_TUNING))
        for path in implied.config_files(entry, installation):
            settings = implied.read_config(path)
            warnings.append(f"the engine also reads {path}, which sets {', '.join(settings) or 'nothing'}")
            for key, value in settings.items():
                if not is_secret(key, value):
                    tuning[f"config.ini {key}"] = f"config.ini: {key} = {value}"
        cache_mib = allowance.sizing.prompt_cache_mib if allowance else DEFAULT_PROMPT_CACHE_MIB
        if cache_mib < DEFAULT_PROMPT_CACHE_MIB and self.has_default_cache(installation):
            # It stays out of `tuning`, since it follows from the box and is no setting of the entry's.
            flags = flags.then(argv.CACHE_RAM, f"{cache_mib:.0f}")
        variables = install.server_variables(entry) | hub_token_variable(entry, canonical)
        invocation = Invocation(
            server=install.SERVER,
            ranks=[Rank(flags.words, variables, tuple(self.key_variables))],
            folder=entry.folder,
            reads=paths_to_mount(*bundle.parts) if bundle else [],
            named_files=self.named_files(),
            caches=_SHADER_CACHES,
            tuning=tuning,
            unset=install.stray_variables(),
            key_variables=self.key_variables,
            warnings=warnings,
        )
        return install.as_built(invocation, installation)

    def stand_in(self, bundle: Bundle, installation: Installation, plan: StandInPlan) -> Invocation:
        return stand_in_invocation(self.entry, bundle.main, installation, plan)

    def check_flags(self, installation: Installation) -> None:
        flags = self._command_flags(None, installation)
        implied.require_named_paths(self.entry, flags, installation)
        install.check_flags(self.entry, flags, self.named_files(), installation)

    def check_files(self, bundle: Bundle, installation: Installation | None) -> None:
        flags = self._flags_in_force(bundle, installation)
        implied.require_named_paths(self.entry, flags, installation)
        check_companions(self.entry, flags, bundle)

    def check_peers(self, bundle: Bundle, installation: Installation, sizing: Sizing) -> None:
        install.check_rpc_workers(self.entry, self._command_flags())

    def flags_open_to_any_page(self, installation: Installation | None) -> list[str]:
        flags = self._flags_in_force(None, installation)
        origins = flags.get(argv.ORIGINS) or "*"
        if install.build_of(installation).takes(argv.ORIGINS) and "*" not in origins.split(","):
            return []
        return sorted(name for name in names_with(Trait.REACHES_OUT) if name in flags)

    def named_files(self) -> list[Path]:
        return implied.files_named_by(self.entry, self._flags_with_variables())

    def from_anywhere(self, words: list[str]) -> list[str]:
        flags = Flags(words, canonical, self.entry.label)
        return implied.with_whole_paths(flags, lambda path: str(self.entry.folder / path)).words

    def promised_context(self, knobs: Knobs, sizing: Sizing) -> int | None:
        if "--kv-unified-per-slot" in self._flags_with_variables() and knobs.ctx_per_slot:
            return min(knobs.ctx_per_slot, sizing.native_ctx or knobs.ctx_per_slot)
        promised = super().promised_context(knobs, sizing)
        if knobs.ctx_size and knobs.ctx_size == self.entry.ctx_size:
            # If only extra_args asks for slots, they divide a context that the entry promised whole.
            return max(promised or 0, knobs.ctx_size // (self.entry.slots or 1))
        return promised

    def _command_flags(self, bundle: Bundle | None = None, installation: Installation | None = None) -> Flags:
        """Return the flags that we put on the server's command line."""
        return argv.server_flags(self.entry, bundle, install.build_of(installation))

    def _flags_with_variables(self) -> Flags:
        """Return the flags in force as far as the entry alone tells, with no look at the build or at a config.ini."""
        return self._command_flags().after(*implied.variable_words(self.entry))

    def _flags_in_force(self, bundle: Bundle | None = None, installation: Installation | None = None) -> Flags:
        """Return every flag that the server will obey, as its build reads them. The weaker, implied ones come first."""
        build = install.build_of(installation)
        flags = self._command_flags(bundle, installation)
        flags = flags.after(*implied.implied_words(self.entry, installation, build))
        return Flags(build.with_known_spellings(flags), flag_table.one_name, self.entry.label)

    def _warnings(self, flags: Flags) -> list[str]:
        warnings = []
        ignored = [name for name in install.stray_variables() if name != self.api_key_env]
        if ignored:
            warnings.append(f"ignoring {', '.join(ignored)}: put such settings in the registry")
        if "--rpc" in flags:
            warnings.append("llama.cpp's RPC protocol has no authentication: use it only on a private link")
        if self.entry.allowed_origins and argv.ORIGINS not in flags:
            warnings.append(
                "this build is too old for allowed_origins: every web page can read it, unless it has a key"
            )
        elif len(self.entry.allowed_origins) > 1:
            warnings.append("llama.cpp 0.7.0 sends several allowed_origins in a form that browsers refuse: name one")
        return warnings

    # Memory and devices

    def size(self, bundle: Bundle, installation: Installation | None, box: Box = NO_CARDS) -> Sizing:
        flags = self._flags_in_force(bundle, installation)
        if box.planned and box.cards:
            box = with_chosen_cards(self.entry, box)
            devices.require_named_devices(flags, box.cards)
        return Sizer(self.entry, flags, box, installation).size(bundle)

    def checkpoints_mib(self, bundle: Bundle, installation: Installation | None) -> float:
        flags = self._flags_in_force(bundle, installation)
        return checkpoints_mib(header_of(bundle.main), draft_header_of(bundle), flags, install.build_of(installation))

    @property
    def smaller_kv_types(self) -> tuple[str, ...]:
        flags = self._flags_in_force()
        if argv.may_use_flash_attention(flags) and flags.get("-sm") != "tensor":
            return ("q8_0", "q4_0")
        return ()

    def tunables(self, bundle: Bundle, installation: Installation | None, sized: Sizing) -> list[Tunable]:
        flags = self._flags_in_force(bundle, installation)
        on_gpu = any(pool != HOST for pool in sized.places)
        if installation and not on_gpu:
            on_gpu = self.expects_gpu(installation)
        methods = argv.supported_methods(install.build_of(installation))
        has_mtp = bool(header_of(bundle.main).get("nextn_predict_layers", 0))
        return tunables_of(flags, sized, on_gpu=on_gpu, methods=methods, has_mtp=has_mtp)

    def has_default_cache(self, installation: Installation | None) -> bool:
        if self.entry.kind in VECTOR_KINDS or not install.build_of(installation).takes(argv.CACHE_RAM):
            return False
        return argv.CACHE_RAM not in self._flags_in_force(None, installation)

    def warmth(self, bundle: Bundle, installation: Installation | None, box: Box, sizing: Sizing, depth: int) -> Warmth:
        flags = self._flags_in_force(bundle, installation)
        return warmth_of(bundle, flags, install.build_of(installation), sizing, depth)

    def devices(self, installation: Installation | None) -> list[Gpu] | None:
        return devices.listed_gpus(self.entry, installation)

    def expects_gpu(self, installation: Installation) -> bool:
        return devices.expects_gpu(self.entry, self._flags_in_force(None, installation), installation)

    @staticmethod
    def uses_gpu(observed: LogFacts) -> bool | None:
        if weight_buffers := observed.by_device.get("weights"):
            kv_buffers = observed.by_device.get("kv", {})
            return any(map(devices.is_gpu, [*weight_buffers, *kv_buffers]))
        if observed.cause == ON_THE_CPU.name:
            return False
        return None

    @staticmethod
    def pool_of(buffer: str) -> str | None:
        if buffer == devices.ALL_CARDS or buffer.endswith("_Split"):
            return None
        return devices.pool_of(buffer)


def _locate_gguf(wanted: Wanted, ask_hub: AskHub) -> Weights:
    """Locate some weights. For weights that are not a GGUF, return their conversion if it has been made."""
    weights = locate(wanted, ask_hub)
    if weights.format == "gguf":
        return weights
    return existing_conversion(weights) or weights


def _pull_gguf(weights: Weights, progress: Progress) -> Weights:
    """Download some weights, and convert them if they are not a GGUF."""
    if weights.format == "gguf":
        return fetch_missing(weights, progress)
    header_of(weights)  # this refuses what cannot be converted, before it is downloaded
    return convert(fetch_missing(weights, progress), progress)
