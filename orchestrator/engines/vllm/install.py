"""Find or install the vLLM that an engine entry pins: a pip release, a container image, or the user's own.

Are the other machines of a vLLM server ready? Every node keeps its files at the same paths.

The processes of a vLLM server, one on each node, and the variables of each.
"""

import os
import re
import shutil
import socket
import sys
from functools import cache
from pathlib import Path

from msgspec.structs import replace

from orchestrator.causes import Cause
from orchestrator.engines.command import Invocation, Rank, ask, host_name
from orchestrator.engines.launchers import answer_of
from orchestrator.engines.pins import image, packages, store
from orchestrator.engines.pins.git import build_path
from orchestrator.engines.pins.store import Installation
from orchestrator.engines.sizing import Allowance, Sizing
from orchestrator.errors import BadInput, Failure, Refused, did_you_mean
from orchestrator.host import ports, processes
from orchestrator.host.box import nvidia_gpus
from orchestrator.progress import Progress
from orchestrator.registry.schema import EngineSpec, Entry
from orchestrator.secrets import is_secret
from orchestrator.settings import DATA_DIR
from orchestrator.units import format_mib
from orchestrator.weights.files import Bundle

SERVER = "vllm"
# `vllm --version` imports torch, which takes many seconds.
VERSION_CODE = "import importlib.metadata as m; print(m.version('vllm'))"
_PRINT_SPECULATIVE = (
    "import importlib.util as u; folder = u.find_spec('vllm').submodule_search_locations[0];"
    "print(open(folder + '/config/speculative.py').read())"
)


def recipe_of(spec: EngineSpec) -> store.Recipe | None:
    return packages.pip_recipe(spec.pip) if spec.pip and not spec.bin_dir else None


def installed(spec: EngineSpec) -> Installation | None:
    if spec.container_image:
        return image.installed(spec)
    if recipe := recipe_of(spec):
        found = store.installed(spec, recipe)
        return found and _verified(spec, found)
    on_path = shutil.which("vllm")
    folder = spec.bin_dir or (on_path and Path(on_path).parent)
    if not folder or not (folder / "vllm").is_file():
        return None
    pinned = bool(spec.version or spec.pip)
    pin = f"{'bin_dir' if pinned else 'unpinned'} vllm {version_in(folder)}"
    return _verified(spec, Installation(pin, folder, pinned))


def install(spec: EngineSpec, progress: Progress) -> Installation:
    if spec.container_image:
        return image.install(spec, progress)
    if recipe := recipe_of(spec):
        return _verified(spec, store.install(spec, recipe, progress))
    message = f'Engine "{spec.name}" ({spec.where}) has no vllm command in {spec.bin_dir or "PATH"}.'
    raise BadInput(Cause.NO_ENGINE, message, "Give it pip, image, or the bin_dir of an environment that holds vLLM.")


@cache
def version_in(bin_dir: Path) -> str:
    python = bin_dir / "python"
    output = processes.capture([python, "-P", "-c", VERSION_CODE]) if python.exists() else None
    if output is None or output.exit_code:
        output = processes.capture([bin_dir / "vllm", "--version"], timeout_s=300)
    version = re.search(r"^\d+\.\d+\S*", output.stdout, re.MULTILINE)
    if output.exit_code or not version:
        raise Failure(Cause.ENGINE_BROKEN, f"{bin_dir / 'vllm'} does not run.", "Reinstall it.", said=output.last_line)
    return version[0]


@cache
def speculative_source(installation: Installation) -> str | None:
    """The file in which this vLLM lists its speculation methods. Importing it would load torch."""
    if installation.image:
        call = Invocation(server=SERVER, tool="python3", ranks=[Rank(["-c", _PRINT_SPECULATIVE], {})])
        output = answer_of(call, installation)
        return None if output.exit_code else output.stdout
    found = installation.bin_dir.parent.glob("lib/*/site-packages/vllm/config/speculative.py")
    return next((path.read_text(encoding="utf-8") for path in found), None)


def tools_needed(installation: Installation | None) -> dict[str, bool]:
    """Triton and FlashInfer compile kernels while the model loads."""
    python = installation.bin_dir / "python" if installation else Path(sys.executable)
    path = os.pathsep.join([str(python.parent), build_path()])
    names = ["gcc", *["nvcc"] * bool(nvidia_gpus({})), *["ninja"] * bool(installation)]
    needed = {name: shutil.which(name, path=path) is not None for name in names}
    if python.exists():
        include = processes.capture([python, "-c", "import sysconfig; print(sysconfig.get_path('include'))"]).last_line
        needed["Python.h (python3-dev)"] = Path(include, "Python.h").is_file()
    return needed


def _verified(spec: EngineSpec, installation: Installation) -> Installation:
    wanted = spec.version or (spec.pip or "").partition("==")[2]
    version = version_in(installation.bin_dir)
    if wanted and wanted not in (version, version.partition("+")[0]):
        message = f'Engine "{spec.name}" ({spec.where}) is pinned to {wanted}, but its vLLM is {version}.'
        raise Failure(Cause.PIN_MISMATCH, message, "Install that version, or change the pin.")
    return installation


def head_address(model: Entry) -> str:
    """Where the other nodes reach this one. Ubuntu maps a machine's own name to a loopback address."""
    given = model.node_env.get(model.nodes[0], {}).get("VLLM_HOST_IP") or model.env.get("VLLM_HOST_IP")
    name = _host_of(model.nodes[0])
    address = given or ports.address_of(name)
    if given or address == name or not ports.is_loopback(address) or len(model.nodes) < 2:
        return address
    return ports.address_towards(host_name(model, model.nodes[1])) or address


def _host_of(node: str) -> str:
    return node.rpartition("@")[2]


def require_listed(model: Entry) -> None:
    for node in model.node_env.keys() - set(model.nodes):
        message = f"{model.label}: node_env is for {node}, which is not among its nodes."
        raise BadInput(Cause.BAD_VALUE, message, did_you_mean(node, model.nodes) if model.nodes else "Set nodes.")


def check_nodes(model: Entry, bundle: Bundle, installation: Installation, sizing: Sizing) -> None:
    if not ports.is_ours(head_address(model)):
        message = f"{model.label}: the first node, {model.nodes[0]}, is not this machine."
        raise BadInput(Cause.BAD_VALUE, message, "List this machine first, by the address that the others reach it on.")
    for node in model.nodes[1:]:
        available_mib = _available_mib(model, node)
        _check_the_way_back(model, node)
        _check_pin(model, node, installation)
        _check_files(model, node, bundle)
        if available_mib < sizing.need_mib + model.memory_floor_mib:
            available, share = format_mib(available_mib), format_mib(sizing.need_mib)
            message = f"{node} has {available} available, and its share is {share}."
            raise Refused(Cause.DOES_NOT_FIT, message, "Stop what runs there, or lower ctx_size.")


def _available_mib(model: Entry, node: str) -> float:
    """The free memory of its cards if it has discrete ones, else of the host."""
    cards = "nvidia-smi --query-gpu=memory.free --format=csv,noheader,nounits 2>/dev/null"
    lines = ask(model, node, "sh", "-c", f"grep MemAvailable /proc/meminfo; {cards}")
    host = sum(int(line.split()[1]) / 1024 for line in lines if line.startswith("MemAvailable"))
    return sum(int(line) for line in lines if line.isdecimal()) or host


def _check_the_way_back(model: Entry, node: str) -> None:
    """Otherwise every rank would wait for half an hour, and then say only that it had timed out."""
    address = head_address(model)
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    with socket.create_server((address, 0), family=family) as listener:
        place = f"/dev/tcp/{address}/{listener.getsockname()[1]}"
        said = ask(model, node, "timeout", "10", "bash", "-c", 'exec 3<>"$0" && echo reached', place)
    if "reached" not in said:
        hint = "Name this machine by its address on the link, and let the nodes through its firewall."
        message = f"{node} cannot connect to this machine at {address}."
        raise Failure(Cause.NODE_UNREACHABLE, message, hint, said="".join(said[-1:]))


def _check_pin(model: Entry, node: str, installation: Installation) -> None:
    if image := installation.image:
        inspect = image.runtime, "image", "inspect", "--format", "present", image.reference
        wanted, found = "present", ask(model, node, *inspect)
    else:
        bin_dir = installation.bin_dir
        wanted, found = version_in(bin_dir), ask(model, node, bin_dir / "python", "-c", VERSION_CODE)
    if wanted not in found:
        message = f"{node} does not have the engine {installation.pin}."
        hint = f"Run `orchestrator pull {model.name}` there."
        if image:
            hint = f"Copy it: {image.runtime} save {image.reference} | ssh {node} {image.runtime} load"
        raise Failure(Cause.PIN_MISMATCH, message, hint, said="".join(found[-1:]))


def _check_files(model: Entry, node: str, bundle: Bundle) -> None:
    wanted = [f"{file.size_bytes} {part.folder / file.name}" for part in bundle.parts for file in part.files]
    found = ask(model, node, "stat", "-L", "-c", "%s %n", *bundle.paths)
    for line in wanted:
        if line not in found:
            hint = f"Run `orchestrator pull {model.name}` there, or copy it to the same path."
            raise Failure(
                Cause.MISSING_FILE, f"{node} lacks {line.partition(' ')[2]}, or has another size of it.", hint
            )


KEY_GUARD_FOLDER = DATA_DIR / "vllm"
KEY_GUARD = "orchestrator_key_guard.KeyGuard"
_QUIET = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "HF_HUB_OFFLINE": "1", "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
_ADDRESS, _INTERFACE = "VLLM_HOST_IP", "GLOO_SOCKET_IFNAME"
# Without these vLLM probes a public address to learn its own, and opens its inner sockets on that.
_ONE_BOX = {_ADDRESS: "127.0.0.1", "VLLM_LOOPBACK_IP": "127.0.0.1", _INTERFACE: "lo"}
_COMPILER_MIB, _MOST_COMPILERS = 8192, 4


def ranks_of(
    model: Entry,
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


def with_key_guard(rank: Rank, installation: Installation | None, model: Entry) -> Rank:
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


def _link_of(model: Entry) -> dict[str, str]:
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
