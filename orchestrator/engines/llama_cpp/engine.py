"""llama.cpp, as the rest of the package sees an engine."""

from msgspec.structs import replace

from orchestrator.engines.base import Engine
from orchestrator.engines.flags import Flags, paths_read, user_flags, wanted_draft, wanted_weights
from orchestrator.engines.knobs import Knobs
from orchestrator.engines.launchers.command import Invocation, Rank
from orchestrator.engines.llama_cpp import argv, devices, install, log, preflight, sizing
from orchestrator.engines.logs import LogFacts
from orchestrator.engines.pins.store import Installation
from orchestrator.engines.sizing import Allowance, Sizing
from orchestrator.errors import BadInput
from orchestrator.progress import Progress
from orchestrator.weights.convert import convert, converted
from orchestrator.weights.files import Bundle, Weights
from orchestrator.weights.locate import Wanted, fetch_missing, locate

_OTHER_MODEL_SOURCES = ("-hf", "-hfr", "--hf-repo", "-mu", "--model-url", "-hfd", "-hfrd", "--hf-repo-draft")


class LlamaCpp(Engine):
    title = "llama.cpp"
    sources = ("conda", "git", "archive")
    keys = argv.KEYS
    instead_of = argv.INSTEAD_OF
    flag_groups = argv.FLAG_GROUPS
    no_sizes_hint = "Builds since May 2026 print sizes only with -lv 4."
    smaller_kv_types = ("q8_0", "q4_0")

    canonical = staticmethod(argv.canonical)
    read_log = staticmethod(log.read)

    def _flags(self, bundle: Bundle | None = None, installation: Installation | None = None) -> Flags:
        return argv.server_flags(self.model, bundle, install.build_of(installation))

    def resolve_knobs(self) -> Knobs:
        return argv.knobs_of(self._flags())

    def installed(self) -> Installation | None:
        return install.installed(self.model.engine_spec)

    def install(self, progress: Progress) -> Installation:
        return install.install(self.model.engine_spec, progress)

    def locate(self, *, refresh: bool = False) -> Bundle:
        model, extra = self.model, user_flags(self.model, argv.canonical)
        for flag in filter(extra.__contains__, _OTHER_MODEL_SOURCES):
            raise extra.error(f"{flag} would load weights that were never sized.", "Use repo, quant or speculative.")
        if model.kind == "multimodal" and not (model.mmproj or "--mmproj" in extra):
            raise BadInput("no_weights", f"{model.label} has no projector.", "Set mmproj to its file.")

        def find(wanted: Wanted) -> Weights:
            weights = locate(wanted, refresh=refresh)
            if weights.format == "gguf":
                return weights
            return converted(weights) or weights

        def find_part(flag: str, declared: Wanted | None) -> Weights | None:
            if flag in extra:
                return find(Wanted(model.folder, file=extra.get(flag)))
            return find(declared) if declared else None

        projector = replace(wanted_weights(model), file=model.mmproj, quant=None) if model.mmproj else None
        main = find_part("-m", None) or find(wanted_weights(model))
        return Bundle(main, find_part("-md", wanted_draft(model)), find_part("--mmproj", projector))

    def pull(self, bundle: Bundle, progress: Progress) -> Bundle:
        def pull_one(weights: Weights) -> Weights:
            if weights.format == "gguf":
                return fetch_missing(weights, progress)
            sizing.header_of(weights)  # refuses what cannot be converted, before it is downloaded
            return convert(fetch_missing(weights, progress), progress)

        draft, projector = (part and pull_one(part) for part in (bundle.draft, bundle.projector))
        return Bundle(pull_one(bundle.main), draft, projector)

    def size(self, bundle: Bundle, installation: Installation | None) -> Sizing:
        return sizing.size(self.model, bundle, self._flags(bundle, installation), installation)

    def invocation(
        self, bundle: Bundle | None, installation: Installation | None, allowance: Allowance | None
    ) -> Invocation:
        model, flags = self.model, self._flags(bundle, installation)
        strays = install.stray_variables()
        warnings = []
        if ignored := [name for name in strays if name != model.api_key_env]:
            warnings.append(f"ignoring {', '.join(ignored)}: put such settings in the registry")
        if "--rpc" in flags:
            warnings.append("llama.cpp's RPC protocol has no authentication: use it only on a private link")
        env = {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"} | model.env  # so that CUDA0 is the card that NVML lists first
        key_variables = {"LLAMA_API_KEY": model.api_key_env} if model.api_key_env else {}
        return Invocation(
            program=install.SERVER,
            ranks=[Rank(flags.words, env, tuple(key_variables))],
            reads=paths_read(model, bundle, flags.get("--chat-template-file")),
            tuning=flags.tuning("-m", "--alias", "-lv"),
            unset=strays,
            key_variables=key_variables,
            warnings=warnings,
        )

    def check_flags(self, installation: Installation) -> None:
        preflight.check_flags(self.model, self._flags(None, installation), installation)

    def check_peers(self, bundle: Bundle, installation: Installation, sizing: Sizing) -> None:
        preflight.check_rpc_workers(self.model, self._flags())

    def speculation_methods(self, installation: Installation) -> list[str] | None:
        return argv.supported_methods(install.build_of(installation))

    def promised_context(self, knobs: Knobs, sizing: Sizing) -> int | None:
        promised = super().promised_context(knobs, sizing)
        if knobs.ctx_size and knobs.ctx_size == self.model.ctx_size:
            # Slots that only extra_args asks for divide a context that the entry promised whole.
            return max(promised or 0, knobs.ctx_size // (self.model.n_parallel or 1))
        return promised

    def uses_gpu(self, observed: LogFacts) -> bool | None:
        if observed.cause == "cpu_fallback":
            return False
        holders = observed.by_device.get("weights")
        return any(map(devices.is_gpu, holders)) if holders else None
