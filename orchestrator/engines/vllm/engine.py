"""vLLM, as the rest of the package sees an engine."""

import os

from msgspec.structs import replace

from orchestrator.engines.flags import user_flags, wanted_draft, wanted_weights
from orchestrator.engines.values import Allowance, Command, Installation, Knobs, RemoteRank, Sizing, is_secret
from orchestrator.engines.vllm import argv, install, nodes, sizing
from orchestrator.errors import BadInput
from orchestrator.progress import Progress
from orchestrator.registry.values import Model, Speculative
from orchestrator.weights.locate import locate
from orchestrator.weights.values import Bundle

_QUIET = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "HF_HUB_OFFLINE": "1", "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
# Without these vLLM probes a public address to learn its own, and opens its inner sockets on that.
_ONE_BOX = {"VLLM_HOST_IP": "127.0.0.1", "VLLM_LOOPBACK_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}


class Vllm:
    smaller_kv_types: tuple[str, ...] = ("fp8",)
    takes_allowance = True

    def __init__(self, model: Model) -> None:
        self.model = model

    def knobs(self) -> Knobs:
        return argv.knobs_of(self.model, argv.serve_flags(self.model))

    def varied(self, *, ctx_size: int | None = None, kv_type: str | None = None, plain: bool = False) -> Model:
        model, extra = self.model, user_flags(self.model, argv.canonical)
        if ctx_size:
            model, extra = replace(model, ctx_size=ctx_size), extra.without("--max-model-len")
        if kv_type:
            model, extra = replace(model, cache_type_k=kv_type, cache_type_v=kv_type), extra.without("--kv-cache-dtype")
        if plain:
            model, extra = replace(model, speculative=Speculative()), extra.without("--speculative-config")
        return replace(model, extra_args=tuple(extra.words))

    def installed(self) -> Installation | None:
        return install.installed(self.model.engine_spec)

    def install(self, progress: Progress) -> Installation:
        return install.install(self.model.engine_spec, progress)

    def locate(self, *, refresh: bool = False) -> Bundle:
        main, draft = wanted_weights(self.model), wanted_draft(self.model)
        bundle = Bundle(
            locate(main, prefer_gguf=False, refresh=refresh),
            locate(draft, prefer_gguf=False, refresh=refresh) if draft else None,
        )
        if any(part.format == "gguf" for part in bundle.parts) or (main.file and bundle.main.repo):
            message = f"{self.model.name} ({self.model.where}): vLLM is given a whole model, not one file."
            raise BadInput("no_equivalent", message, "Name a safetensors repo, or a local folder as file.")
        return bundle

    def pull(self, bundle: Bundle, progress: Progress) -> Bundle:
        for part in bundle.parts:
            if part.missing:
                from orchestrator.weights import hub

                hub.fetch(part, progress)
        return bundle

    def size(self, bundle: Bundle, installation: Installation | None) -> Sizing:
        return sizing.size(self.model, bundle, argv.serve_flags(self.model, bundle))

    def command(self, bundle: Bundle | None, installation: Installation | None, allowance: Allowance | None) -> Command:
        model, knobs = self.model, self.knobs()
        flags = argv.with_memory(argv.serve_flags(model, bundle), allowance)
        serve = ["serve", str(bundle.main.path) if bundle else f"<{model.repo or model.file}>", *flags.words]
        env = _QUIET | ({"OMP_NUM_THREADS": str(model.threads)} if (model.threads or 0) > 0 else {})
        keys = {"VLLM_API_KEY": model.api_key_env} if model.api_key_env else {}
        if model.nodes:
            serve += ["--nnodes", str(len(model.nodes))]
            serve += [] if "--master-addr" in flags else ["--master-addr", nodes.head_address(model)]
        head_env = env | ({"VLLM_HOST_IP": nodes.head_address(model)} if model.nodes else _ONE_BOX) | model.env
        # Another node's variables travel on a command line, so secrets stay behind. It loads local files only.
        rank_env = {name: value for name, value in (env | model.env).items() if not is_secret(name)}

        def start(rank: int, variables: list[str], *more: str) -> list[str]:
            rank_flags = ["--node-rank", str(rank)] if model.nodes else []
            return [*self._launcher(bundle, installation, rank, variables), *serve, *rank_flags, *more]

        remote_ranks = []
        for rank, node in enumerate(model.nodes[1:], 1):
            rank_argv = [
                "env",
                *map("=".join, rank_env.items()),
                *start(rank, [*rank_env, "VLLM_HOST_IP"], "--headless"),
            ]
            remote_ranks.append(RemoteRank(node, nodes.held_rank(model, node, rank_argv, self._container(rank))))
        warnings = []
        if "--gpu-memory-utilization" in user_flags(model, argv.canonical):
            warnings.append("extra_args sets the memory utilisation, so vLLM's start-up check is not the fit's")
        if keys and knobs.host != "127.0.0.1":
            warnings.append("vLLM's key guards only /v1: /invocations and /metrics stay open")
        return Command(
            argv=start(0, [*head_env, *keys]),
            tuning=argv.serve_flags(model, bundle).tuning("--served-model-name"),
            env=head_env,
            unset=("VLLM_API_KEY",) if "VLLM_API_KEY" in os.environ else (),
            key_variables=keys,
            request_fields={} if knobs.reasoning_budget is None else {"thinking_token_budget": knobs.reasoning_budget},
            remote_ranks=remote_ranks,
            cleanup_argv=["docker", "rm", "--force", self._container(0)] if self._container(0) else [],
            warnings=warnings,
        )

    def _container(self, rank: int) -> str:
        spec = self.model.engine_spec
        return f"orchestrator-{self.knobs().port}-rank{rank}" if spec.image and not spec.bin_dir else ""

    def _launcher(
        self, bundle: Bundle | None, installation: Installation | None, rank: int, names: list[str]
    ) -> list[str]:
        if not self._container(rank):
            return [str(installation.bin_dir / "vllm") if installation else "vllm"]
        template = self.knobs().template_file
        parts = bundle.parts if bundle else []
        # A hub cache's files are links into a folder beside them.
        folders = {path.parent for part in parts for file in part.paths for path in (file, file.resolve())}
        mounts = sorted(folders | ({self.model.folder / template} if template else set()))
        return [
            *("docker", "run", "--rm", "--init", "--name", self._container(rank)),
            *("--gpus", "all", "--network", "host", "--ipc", "host"),
            *(word for path in mounts for word in ("--volume", f"{path}:{path}:ro")),
            *(word for name in dict.fromkeys(names) for word in ("--env", name)),  # by name, so no value is in argv
            *("--entrypoint", "vllm", str(self.model.engine_spec.image)),
        ]

    def check_flags(self, installation: Installation) -> None:
        """vLLM parses its flags before it loads anything, so only the speculation method is checked ahead."""
        method, supported = self.model.speculative.method, self.speculation_methods(installation)
        if method != "off" and supported is not None and method not in supported:
            message = (
                f'{self.model.name} cannot start: engine "{self.model.engine_spec.name}" has no {method} speculation.'
            )
            raise BadInput("unsupported_speculation", message, f"Use one of {', '.join(supported)}, or a newer pin.")

    def check_peers(self, bundle: Bundle, installation: Installation, sizing: Sizing) -> None:
        if self.model.nodes:
            nodes.check(self.model, bundle, installation, sizing)

    def speculation_methods(self, installation: Installation) -> list[str] | None:
        source = install.speculative_source(installation)
        return None if source is None else [ours for ours, theirs in argv.METHODS.items() if f'"{theirs}"' in source]
