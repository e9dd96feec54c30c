"""List llama.cpp's devices, and work out by its own rules which pool each layer and tensor goes to.

The engine names a buffer after the place that holds it, as in CUDA0, CPU_Mapped, Vulkan_Host and RPC0.
"""

import os
import platform
import re
from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate
from string import digits

from orchestrator.engines.base import DEVICE_VARIABLES_BY_BACKEND, device_variables_of
from orchestrator.engines.flags import Flags
from orchestrator.engines.llama_cpp.argv import gpu_layers_of
from orchestrator.engines.llama_cpp.flag_table import is_on
from orchestrator.engines.llama_cpp.install import build_of, holds_text, program_call, run_program
from orchestrator.engines.pins.store import Installation
from orchestrator.host.box import has_gpu
from orchestrator.host.memory import HOST, Gpu, Pool
from orchestrator.registry.schema import Entry

ALL_CARDS = "Meta()"  # under -sm tensor the cards are one device of this name

_LISTED_DEVICE = re.compile(r"^ +(\w+): (.*) \((\d+) MiB, (\d+) MiB free\)\s*$", re.MULTILINE)
_CHOOSES_VULKAN = ("GGML_VK_VISIBLE_DEVICES", "VK_ICD_FILENAMES", "VK_DRIVER_FILES")
_GPU_BACK_ENDS = ("cuda", "vk", "metal", "sycl", "opencl")  # HIP and MUSA builds have CUDA's names
_EXPERT_TENSORS = r"\.ffn_(up|down|gate|gate_up)_(ch|)exps"
_DENSE_FFN_TENSORS = r"\.ffn_(up|down|gate)\."
_LAYER_TENSOR = re.compile(r"blk\.(\d+)\.")
_MOST_CPU_LAYERS = 1000  # so that a huge -ncmoe does not make a huge pattern


class Placement:
    """A Placement tells which pool holds each layer, cache and tensor of a model that is loaded with some flags.

    Layers are numbered from 0, and the output counts as one more. The last layers go to the cards first.
    The splits of -sm row and -sm tensor are treated as splits by layers.
    """

    def __init__(self, flags: Flags, layers: int, cards: Sequence[Pool]) -> None:
        chosen_cards = _chosen_cards(flags, cards)
        self._flags = flags
        self._layers = layers
        self._overrides = _tensor_overrides(flags)
        self.cards = [card.name for card in chosen_cards]
        self.proportions = dict(zip(self.cards, _proportions(flags, chosen_cards), strict=True))
        self._share_ends = list(accumulate(self.proportions.values()))
        self._offloaded = _offloaded_layers(flags, layers + 1)
        self.output = self.layer(layers)

    def layer(self, index: int) -> str:
        """Return the pool of a layer."""
        first_offloaded = self._layers + 1 - self._offloaded
        position = min(index, self._layers) - first_offloaded
        if not self.cards or position < 0:
            return HOST
        share = position / self._offloaded * self._share_ends[-1]
        return self.cards[bisect_right(self._share_ends, share)]

    def cache(self, layer: int) -> str:
        """Return the pool of a layer's cache."""
        if is_on(self._flags, "-nkvo"):
            return HOST
        return self.layer(layer)

    def tensor(self, name: str, *, as_output: bool = False) -> str:
        """Return the pool of a tensor.

        A model with no output tensor uses a copy of its embedding as one. `as_output` asks about that copy.
        """
        if not self.cards:
            return HOST
        return self.overridden(name) or self.layer_of(name, as_output=as_output)

    def layer_of(self, name: str, *, as_output: bool = False) -> str:
        """Return the pool of the layer that a tensor belongs to, wherever a flag puts the tensor itself."""
        if layer := _LAYER_TENSOR.match(name):
            return self.layer(int(layer[1]))
        if as_output or name.startswith(("output", "cls")):
            return self.output
        return HOST

    def overridden(self, name: str) -> str | None:
        """Return the pool in which a flag such as -ot puts a tensor, or None if no flag names the tensor."""
        for pattern, buffer in self._overrides:
            if pattern.search(name):
                return pool_of(buffer)
        return None


def is_gpu(device: str) -> bool:
    return not re.search("CPU|Host|BLAS|AMX", device)


def is_remote(device: str) -> bool:
    return device.startswith("RPC")


def pool_of(buffer: str) -> str:
    """Return the pool that holds a buffer, such as MTL0 for MTL0_Mapped, and RPC0 for RPC0[HOST:PORT]."""
    if not is_gpu(buffer):
        return HOST
    return re.split(r"[_[]", buffer)[0]


def listed_gpus(entry: Entry, installation: Installation | None) -> list[Gpu] | None:
    """Return the GPUs that the entry's server would see, or None if its engine cannot be asked."""
    if installation is None:
        return [] if _is_cpu_build(entry, None) else None
    if not build_of(installation).takes("--list-devices"):
        return None
    output = run_program(program_call("--list-devices", entry=entry), installation)
    if "Available devices" not in output.text:
        return None
    env = os.environ | entry.env
    gpus = []
    for name, description, total_mib, free_mib in _LISTED_DEVICE.findall(output.text):
        if is_gpu(name) and not is_remote(name) and int(total_mib):
            pool = Pool(name, float(total_mib), float(free_mib), id=_unfiltered_name(name, env))
            gpus.append(Gpu(description, pool))
    return gpus


def free_on_workers(entry: Entry, addresses: str, installation: Installation | None) -> dict[str, float]:
    """Return the free MiB of each device of these RPC workers, as far as they tell the engine."""
    if installation is None:
        return {}
    output = run_program(program_call("--rpc", addresses, "--list-devices", entry=entry), installation)
    free_mib = {}
    for name, _, total, free in _LISTED_DEVICE.findall(output.text):
        if is_remote(name) and int(total):
            free_mib[name] = float(free)
    return free_mib


def expects_gpu(entry: Entry, flags: Flags, installation: Installation) -> bool:
    """Return True if a load that puts nothing on a GPU has gone wrong."""
    gpu_layers = gpu_layers_of(flags)
    if gpu_layers == 0 or flags.get("-dev") == "none":
        return False
    if gpu_layers:
        return True
    variables = device_variables_of(entry)
    if variables and all(entry.env[name].strip() in ("", "-1") for name in variables):
        return False  # the entry hides every GPU
    if any(name in entry.env for name in _CHOOSES_VULKAN):
        return True  # some CPU builds can use Vulkan too
    if not variables and not has_gpu():
        return False
    return not _is_cpu_build(entry, installation)


def require_named_devices(flags: Flags, cards: Sequence[Pool]) -> None:
    """Raise if the flags name a card that a planned box lacks. On this box, the engine itself checks that."""
    for name in _named_devices(flags):
        if _card_called(name, cards) is None:
            card_names = ", ".join(card.name for card in cards)
            raise flags.error(f"this box has no device {name}, only {card_names}.")
    main_gpu = flags.number("-mg") or 0
    if flags.get("-sm") == "none" and main_gpu >= len(cards) and "--rpc" not in flags:
        raise flags.error(f"-mg {main_gpu} names no GPU: this box has {len(cards)}, counted from 0.")


def _unfiltered_name(name: str, env: dict[str, str]) -> str:
    """Return the name that a device has when no variable chooses among the devices.

    Under GGML_VK_VISIBLE_DEVICES=1, the device that is listed as Vulkan0 is really Vulkan1.
    """
    back_end = name.rstrip(digits)
    index = name.removeprefix(back_end)
    for variable in DEVICE_VARIABLES_BY_BACKEND.get(back_end, ()):
        visible = re.findall(r"[\w-]+", env.get(variable, ""))
        has_no_repeats = len(visible) == len(set(visible))
        if has_no_repeats and index.isdecimal() and int(index) < len(visible):
            index = visible[int(index)]
    return back_end + index


def _is_cpu_build(entry: Entry, installation: Installation | None) -> bool:
    if platform.system() == "Darwin" and entry.engine_spec.conda:  # there conda's CPU package has Metal
        return False
    if installation is None:
        return bool(re.search(r"[ =]cpu", str(entry.engine_spec.conda)))
    if installation.image:  # we cannot read the files of an image
        return False
    if any(installation.bin_dir.parent.glob("conda-meta/llama.cpp-*-cpu*")):
        return True  # conda's CPU package ships a Vulkan back end all the same
    return not any(holds_text(installation, f"ggml_backend_{name}_reg".encode()) for name in _GPU_BACK_ENDS)


def _named_devices(flags: Flags) -> list[str]:
    """Return the devices of this machine that -dev names."""
    names = (flags.get("-dev") or "none").split(",")
    return [name for name in names if name != "none" and not is_remote(name)]


def _card_called(name: str, cards: Sequence[Pool]) -> Pool | None:
    """Return the card of this name. Cards that the engine did not list have other names, so then the number decides."""
    for card in cards:
        if card.name == name:
            return card
    for index, card in enumerate(cards):
        if re.fullmatch(rf"\D+{index}", name):
            return card
    return None


def _chosen_cards(flags: Flags, cards: Sequence[Pool]) -> list[Pool]:
    """Return the cards that the model is divided between, in the engine's order."""
    if not cards:
        return []
    if "-dev" in flags:
        chosen = []
        for name in _named_devices(flags):
            card = _card_called(name, cards) or cards[0]
            if card not in chosen:
                chosen.append(card)
    else:
        discrete = [card for card in cards if card.own_mib is None]
        chosen = discrete or list(cards)  # an integrated GPU is used only where there is no other
    if flags.get("-sm") != "none":
        return chosen
    main_gpu = flags.number("-mg") or 0
    if main_gpu < 0:
        return []
    if main_gpu < len(chosen):
        return [chosen[main_gpu]]
    return chosen[:1]


def _proportions(flags: Flags, cards: list[Pool]) -> list[float]:
    """Return each card's share of the model: as -ts gives it, or else by free memory."""
    text = flags.get("-ts") or ""
    try:
        given = [float(word) for word in re.split(r"[,/]+", text) if word]
    except ValueError:
        raise flags.error(f"-ts needs numbers such as 3,1, not {text!r}.") from None
    given = given[: len(cards)]
    if sum(given) > 0:
        return given + [0] * (len(cards) - len(given))
    if flags.get("-sm") == "tensor":
        return [1] * len(cards)
    return [max(card.available_mib, 1) for card in cards]


def _offloaded_layers(flags: Flags, all_layers: int) -> int:
    asked = gpu_layers_of(flags)
    if asked is None or asked < 0:
        return all_layers
    return min(asked, all_layers)


def _tensor_overrides(flags: Flags) -> list[tuple[re.Pattern[str], str]]:
    """Return each pattern of tensors that a flag places, with its buffer. The first match places a tensor."""
    rules = []
    for flag in flags.items:
        if flag.name == "-ot":
            rules += flag.value.split(",")
        elif flag.name == "-cmoe":
            rules.append(f"{_EXPERT_TENSORS}=CPU")
        elif flag.name == "-ncmoe":
            rules.append(_rule_for_first_layers(flags.number(flag.name), _EXPERT_TENSORS))
        elif flag.name == "--n-cpu-ffn":
            rules.append(_rule_for_first_layers(flags.number(flag.name), _DENSE_FFN_TENSORS))
    return [_parse_override(rule, flags) for rule in rules]


def _rule_for_first_layers(count: int | None, tensors: str) -> str:
    """Return the value of -ot that keeps these tensors of the first layers on the CPU."""
    layers = "|".join(map(str, range(min(count or 0, _MOST_CPU_LAYERS))))
    return rf"blk\.({layers}){tensors}=CPU"


def _parse_override(rule: str, flags: Flags) -> tuple[re.Pattern[str], str]:
    pattern, _, buffer = rule.partition("=")
    if not buffer:
        raise flags.error(f"-ot needs PATTERN=DEVICE, not {rule!r}.")
    try:
        return re.compile(pattern), buffer
    except re.error as error:
        hint = "Correct it in extra_args: write .* where a glob has *."
        raise flags.error(f"{pattern!r} in -ot is not a regular expression: {error.msg}.", hint) from None
