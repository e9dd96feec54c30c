"""vLLM, as the rest of the package sees an engine."""

from msgspec.structs import replace

from orchestrator.engines.base import NO_CARDS, Engine
from orchestrator.engines.flags import paths_read, require_speculation_method, wanted_draft, wanted_weights
from orchestrator.engines.knobs import Knobs
from orchestrator.engines.launchers.command import Invocation, Rank
from orchestrator.engines.pins.store import Installation
from orchestrator.engines.sizing import Allowance, Sizing
from orchestrator.engines.tuning import SPEED, Tunable, cache_of, speculation
from orchestrator.engines.vllm import argv, install, log, nodes, sizing
from orchestrator.errors import BadInput
from orchestrator.host.box import Box
from orchestrator.progress import Progress
from orchestrator.settings import is_secret
from orchestrator.weights.files import Bundle, Weights
from orchestrator.weights.locate import AskHub, Wanted, locate
from orchestrator.weights.store import fetch_missing

_QUIET = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "HF_HUB_OFFLINE": "1", "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
# Without these vLLM probes a public address to learn its own, and opens its inner sockets on that.
_ONE_BOX = {"VLLM_HOST_IP": "127.0.0.1", "VLLM_LOOPBACK_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
_BATCHES = (8192, 2048)


class Vllm(Engine):
    title = "vLLM"
    sources = ("pip", "image")
    keys = argv.KEYS
    instead_of = argv.INSTEAD_OF
    flag_groups = argv.FLAG_GROUPS
    flag_words = argv.FLAG_WORDS
    smaller_kv_types = ("fp8",)
    work_line = r"Avg \w+ throughput: (?!0\.0 )"
    key_variable = "VLLM_API_KEY"
    takes_allowance = True

    canonical = staticmethod(argv.canonical)
    read_log = staticmethod(log.read)
    recipe = staticmethod(install.recipe_of)
    recognises_log = staticmethod(log.recognises)

    def resolve_knobs(self) -> Knobs:
        return argv.knobs_of(self.model, argv.serve_flags(self.model))

    def installed(self) -> Installation | None:
        return install.installed(self.model.engine_spec)

    def install(self, progress: Progress) -> Installation:
        return install.install(self.model.engine_spec, progress)

    def locate(self, ask_hub: AskHub = AskHub.IF_NEEDED) -> Bundle:
        main, draft = wanted_weights(self.model), wanted_draft(self.model)

        def find(wanted: Wanted) -> Weights:
            return locate(replace(wanted, prefer_gguf=False), ask_hub)

        bundle = Bundle(find(main), find(draft) if draft else None)
        if any(part.format == "gguf" for part in bundle.parts) or (main.file and bundle.main.repo):
            message = f"{self.model.label}: vLLM is given a whole model, not one file."
            raise BadInput("no_equivalent", message, "Name a safetensors repo, or a local folder as file.")
        return bundle

    def pull(self, bundle: Bundle, progress: Progress) -> Bundle:
        return Bundle(*(fetch_missing(part, progress) for part in bundle.parts))

    def size(self, bundle: Bundle, installation: Installation | None, box: Box = NO_CARDS) -> Sizing:
        return sizing.size(self.model, bundle, argv.serve_flags(self.model, bundle))

    def invocation(
        self, bundle: Bundle | None, installation: Installation | None, allowance: Allowance | None
    ) -> Invocation:
        model, flags = self.model, argv.serve_flags(self.model, bundle)
        knobs = argv.knobs_of(model, flags)
        weights = str(bundle.main.path) if bundle else f"<{model.repo or model.file}>"
        arguments = ["serve", weights, *argv.with_memory(flags, allowance).words]
        if model.nodes:
            arguments += ["--nnodes", str(len(model.nodes))]
            if "--master-addr" not in flags:
                arguments += ["--master-addr", nodes.head_address(model)]
        key_variables = {self.key_variable: model.api_key_env} if model.api_key_env else {}
        budget, warnings = knobs.reasoning_budget, []
        if "--gpu-memory-utilization" in flags:
            warnings.append("extra_args sets the memory utilisation, so vLLM's start-up check is not the fit's")
        if key_variables and knobs.host != "127.0.0.1":
            warnings.append("vLLM's key guards only /v1: /invocations and /metrics stay open")
        return Invocation(
            program="vllm",
            ranks=self._ranks(arguments, tuple(key_variables)),
            reads=paths_read(model, bundle, knobs.template_file),
            tuning=flags.tuning("--served-model-name"),
            unset=(self.key_variable,),
            key_variables=key_variables,
            request_fields={} if budget is None else {"thinking_token_budget": budget},
            warnings=warnings,
        )

    def _ranks(self, arguments: list[str], key_names: tuple[str, ...]) -> list[Rank]:
        model, env = self.model, dict(_QUIET)
        if (model.threads or 0) > 0:
            env["OMP_NUM_THREADS"] = str(model.threads)
        if not model.nodes:
            return [Rank(arguments, env | _ONE_BOX | model.env, key_names)]
        head_env = env | {"VLLM_HOST_IP": nodes.head_address(model)} | model.env
        ranks = [Rank([*arguments, "--node-rank", "0"], head_env, key_names)]
        # Another node's variables travel on a command line, so secrets stay behind. It loads local files only.
        other_env = {name: value for name, value in (env | model.env).items() if not is_secret(name)}
        for index in range(1, len(model.nodes)):
            ranks.append(Rank([*arguments, "--node-rank", str(index), "--headless"], other_env, ("VLLM_HOST_IP",)))
        return ranks

    def check_flags(self, installation: Installation) -> None:
        """vLLM parses its flags before it loads anything, so only the speculation method is checked ahead."""
        supported = self.speculation_methods(installation)
        if supported is not None:
            require_speculation_method(self.model, supported)

    def tunables(self, bundle: Bundle, installation: Installation | None, sized: Sizing) -> list[Tunable]:
        knobs = self.resolve_knobs()
        batch = argv.serve_flags(self.model).number("--max-num-batched-tokens", argv.human_number)
        methods = self.speculation_methods(installation) if installation else None
        is_small = knobs.kv_types[0].startswith("fp8")
        return [
            speculation(knobs.speculative, methods or ["ngram"]),
            Tunable("batch", ("prefill",), [{"batch_size": size} for size in _BATCHES if size != batch]),
            Tunable("cache type", SPEED if is_small else (*SPEED, "memory"), [cache_of("f16" if is_small else "fp8")]),
        ]

    def check_peers(self, bundle: Bundle, installation: Installation, sizing: Sizing) -> None:
        if self.model.nodes:
            nodes.check(self.model, bundle, installation, sizing)

    def speculation_methods(self, installation: Installation) -> list[str] | None:
        source = install.speculative_source(installation)
        if source is None:
            return None
        return [ours for ours, theirs in argv.METHODS.items() if f'"{theirs}"' in source]
