"""The processes of a vLLM server, one on each node, and the variables of each."""

import os

from msgspec.structs import replace

from orchestrator.engines.launchers.command import Rank
from orchestrator.engines.pins.store import Installation
from orchestrator.engines.sizing import Allowance
from orchestrator.engines.vllm.nodes import head_address
from orchestrator.host import ports
from orchestrator.registry.schema import Model
from orchestrator.secrets import is_secret
from orchestrator.settings import DATA_DIR

KEY_GUARD_FOLDER = DATA_DIR / "vllm"
KEY_GUARD = "orchestrator_key_guard.KeyGuard"
_QUIET = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "HF_HUB_OFFLINE": "1", "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
_ADDRESS, _INTERFACE = "VLLM_HOST_IP", "GLOO_SOCKET_IFNAME"
# Without these vLLM probes a public address to learn its own, and opens its inner sockets on that.
_ONE_BOX = {_ADDRESS: "127.0.0.1", "VLLM_LOOPBACK_IP": "127.0.0.1", _INTERFACE: "lo"}
_COMPILER_MIB, _MOST_COMPILERS = 8192, 4


def ranks_of(
    model: Model,
    arguments: list[str],
    key_names: tuple[str, ...],
    installation: Installation | None,
    allowance: Allowance | None,
) -> list[Rank]:
    common = _QUIET | {"MAX_JOBS": os.environ.get("MAX_JOBS") or str(_compilers(allowance))}
    if (model.threads or 0) > 0:
        common["OMP_NUM_THREADS"] = str(model.threads)
    if not model.nodes:
        return [Rank(arguments, _with_its_tools(common | _ONE_BOX | model.env, installation), key_names)]
    head, *others = model.nodes
    head_env = common | _link_of(model) | model.env | model.node_env.get(head, {})
    ranks = [Rank([*arguments, "--node-rank", "0"], _with_its_tools(head_env, installation), key_names)]
    shared = {name: value for name, value in (common | model.env).items() if name != _ADDRESS}
    for index, node in enumerate(others, 1):
        # Its variables travel on a command line, so secrets stay behind. It loads local files only.
        variables = shared | model.node_env.get(node, {})
        env = {name: value for name, value in variables.items() if not is_secret(name, value)}
        found_there = tuple(name for name in (_ADDRESS, _INTERFACE) if name not in env)
        ranks.append(Rank([*arguments, "--node-rank", str(index), "--headless"], env, found_there))
    return ranks


def with_key_guard(rank: Rank, installation: Installation | None, model: Model) -> Rank:
    """Return the rank with our middleware, which makes the key guard the routes that vLLM leaves open."""
    inherited = dict(os.environ)
    if model.engine_spec.container_image:
        baked_in = installation.image.variables if installation and installation.image else ()
        inherited = dict(text.partition("=")[::2] for text in baked_in)
    rest = (inherited | rank.env).get("PYTHONPATH")
    search_path = os.pathsep.join(filter(None, [str(KEY_GUARD_FOLDER), rest]))
    return replace(
        rank,
        arguments=[*rank.arguments, "--middleware", KEY_GUARD],
        env=rank.env | {"PYTHONPATH": search_path},
        reads=(KEY_GUARD_FOLDER,),
    )


def _compilers(allowance: Allowance | None) -> int:
    """FlashInfer compiles kernels once the weights are loaded, and would start a compiler on every core."""
    spare_mib = allowance.spare_host_mib if allowance else 0
    return max(1, min(int(spare_mib // _COMPILER_MIB), _MOST_COMPILERS))


def _link_of(model: Model) -> dict[str, str]:
    """Gloo would go by the host's name, which Ubuntu maps to a loopback address."""
    address = head_address(model)
    interface = os.environ.get(_INTERFACE) or ports.interface_with(address)
    return {_ADDRESS: address} | ({_INTERFACE: interface} if interface else {})


def _with_its_tools(env: dict[str, str], installation: Installation | None) -> dict[str, str]:
    """As if its environment had been activated: FlashInfer looks for ninja on PATH."""
    if installation is None or installation.image:
        return env
    rest = env.get("PATH") or os.environ.get("PATH", os.defpath)
    return env | {"PATH": os.pathsep.join([str(installation.bin_dir), rest])}
