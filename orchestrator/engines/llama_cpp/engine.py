"""llama.cpp, as the rest of the package sees an engine."""

from msgspec.structs import replace

from orchestrator.engines.flags import Flags, user_flags, wanted_draft, wanted_weights
from orchestrator.engines.llama_cpp import argv, install, preflight, sizing
from orchestrator.engines.values import Allowance, Command, Installation, Knobs, Sizing
from orchestrator.errors import BadInput
from orchestrator.progress import Progress
from orchestrator.registry.values import Model, Speculative
from orchestrator.weights.convert import convert, converted
from orchestrator.weights.locate import Wanted, locate
from orchestrator.weights.values import Bundle, Weights

_OTHER_MODEL_SOURCES = ("-hf", "-hfr", "--hf-repo", "-mu", "--model-url", "-hfd", "-hfrd", "--hf-repo-draft")


class LlamaCpp:
    smaller_kv_types: tuple[str, ...] = ("q8_0", "q4_0")
    takes_allowance = False

    def __init__(self, model: Model) -> None:
        self.model = model

    def _flags(self, bundle: Bundle | None = None, installation: Installation | None = None) -> Flags:
        return argv.server_flags(self.model, bundle, install.build_of(installation))

    def knobs(self) -> Knobs:
        return argv.knobs_of(self._flags())

    def varied(self, *, ctx_size: int | None = None, kv_type: str | None = None, plain: bool = False) -> Model:
        model, extra = self.model, user_flags(self.model, argv.canonical)
        if ctx_size:
            model, extra = replace(model, ctx_size=ctx_size), extra.without("-c")
        if kv_type:
            model, extra = replace(model, cache_type_k=kv_type, cache_type_v=kv_type), extra.without("-ctk", "-ctv")
        if plain:
            speculating = [flag.name for flag in extra.items if flag.name.startswith(("--spec-", "--draft", "-md"))]
            model, extra = replace(model, speculative=Speculative()), extra.without(*speculating)
        return replace(model, extra_args=tuple(extra.words))

    def installed(self) -> Installation | None:
        return install.installed(self.model.engine_spec)

    def install(self, progress: Progress) -> Installation:
        return install.install(self.model.engine_spec, progress)

    def locate(self, *, refresh: bool = False) -> Bundle:
        model, extra = self.model, user_flags(self.model, argv.canonical)
        for flag in filter(extra.__contains__, _OTHER_MODEL_SOURCES):
            raise extra.error(f"{flag} would load weights that were never sized.", "Use repo, quant or speculative.")
        if model.kind == "multimodal" and not (model.mmproj or "--mmproj" in extra):
            raise BadInput("no_weights", f"{model.name} ({model.where}) has no projector.", "Set mmproj to its file.")

        def find(flag: str, declared: Wanted | None) -> Weights | None:
            wanted = Wanted(model.folder, file=extra.get(flag)) if flag in extra else declared
            return find_one(wanted) if wanted else None

        def find_one(wanted: Wanted) -> Weights:
            weights = locate(wanted, refresh=refresh)
            return weights if weights.format == "gguf" else converted(weights) or weights

        projector = replace(wanted_weights(model), file=model.mmproj, quant=None) if model.mmproj else None
        main = find("-m", None) or find_one(wanted_weights(model))
        return Bundle(main, find("-md", wanted_draft(model)), find("--mmproj", projector))

    def pull(self, bundle: Bundle, progress: Progress) -> Bundle:
        def pull_one(weights: Weights) -> Weights:
            if weights.format != "gguf":
                sizing.header_of(weights)  # refuses what cannot be converted, before it is downloaded
            if weights.missing:
                from orchestrator.weights import hub

                hub.fetch(weights, progress)
            return weights if weights.format == "gguf" else convert(weights, progress)

        draft, projector = (part and pull_one(part) for part in (bundle.draft, bundle.projector))
        return Bundle(pull_one(bundle.main), draft, projector)

    def size(self, bundle: Bundle, installation: Installation | None) -> Sizing:
        return sizing.size(self.model, bundle, self._flags(bundle, installation), installation)

    def command(self, bundle: Bundle | None, installation: Installation | None, allowance: Allowance | None) -> Command:
        model, flags, strays = self.model, self._flags(bundle, installation), install.stray_variables()
        ignored = [name for name in strays if name != model.api_key_env]
        warnings = [f"ignoring {', '.join(ignored)}: put such settings in the registry"] if ignored else []
        if "--rpc" in flags:
            warnings.append("llama.cpp's RPC protocol has no authentication: use it only on a private link")
        return Command(
            argv=[str(install.binary(installation)) if installation else install.SERVER, *flags.words],
            tuning=flags.tuning("-m", "--alias", "-lv"),
            env={"CUDA_DEVICE_ORDER": "PCI_BUS_ID"} | model.env,  # so that CUDA0 is the card that NVML lists first
            unset=strays,
            key_variables={"LLAMA_API_KEY": model.api_key_env} if model.api_key_env else {},
            warnings=warnings,
        )

    def check_flags(self, installation: Installation) -> None:
        preflight.check_flags(self.model, self._flags(None, installation), installation)

    def check_peers(self, bundle: Bundle, installation: Installation, sizing: Sizing) -> None:
        preflight.check_rpc_workers(self.model, self._flags())

    def speculation_methods(self, installation: Installation) -> list[str] | None:
        return argv.supported_methods(install.build_of(installation))
