"""llama.cpp's devices, and its names for the places that hold a buffer: CUDA0, CPU_Mapped, Vulkan_Host, RPC0.

Which pool each layer and tensor goes to, by llama.cpp's own rules.
"""

import os
import re
from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate
from string import digits

from orchestrator.engines.base import CHOOSES_DEVICES, variables_that_choose
from orchestrator.engines.flags import Flags
from orchestrator.engines.launchers import answer_of
from orchestrator.engines.llama_cpp.argv import gpu_layers_of, is_on
from orchestrator.engines.llama_cpp.install import asking, build_of, holds_text
from orchestrator.engines.pins.store import Installation
from orchestrator.host.box import has_gpu
from orchestrator.host.memory import HOST, Gpu, Pool
from orchestrator.registry.schema import Entry

ALL_CARDS = "Meta()"  # under -sm tensor the cards are one device
_LISTED = re.compile(r"^ +(\w+): (.*) \((\d+) MiB, (\d+) MiB free\)\s*$", re.MULTILINE)
_CHOOSES_VULKAN = ("GGML_VK_VISIBLE_DEVICES", "VK_ICD_FILENAMES", "VK_DRIVER_FILES")
_GPU_BACK_ENDS = ("cuda", "vk", "metal", "sycl", "opencl")  # HIP and MUSA builds have CUDA's names


def is_gpu(device: str) -> bool:
    return not re.search("CPU|Host|BLAS|AMX", device)


def is_remote(device: str) -> bool:
    return device.startswith("RPC")


def pool_of(buffer: str) -> str:
    return buffer.partition("_")[0] if is_gpu(buffer) else HOST


def listed(model: Entry, installation: Installation | None) -> list[Gpu] | None:
    """The GPUs that this entry's server would see, or None if its engine cannot be asked."""
    if installation is None:
        return [] if _is_cpu_build(model, None) else None
    if not build_of(installation).takes("--list-devices"):
        return None
    env = os.environ | model.env
    output = answer_of(asking("--list-devices", model=model), installation)
    if "Available devices" not in output.text:
        return None
    return [
        Gpu(description, Pool(name, float(total), float(free), id=_unfiltered_name(name, env)))
        for name, description, total, free in _LISTED.findall(output.text)
        if is_gpu(name) and not is_remote(name) and int(total)
    ]


def _unfiltered_name(name: str, env: dict[str, str]) -> str:
    """What a device is called when no variable chooses among them: under "1", Vulkan0 is Vulkan1."""
    back_end = name.rstrip(digits)
    index = name.removeprefix(back_end)
    for variable in CHOOSES_DEVICES.get(back_end, ()):
        chosen = re.findall(r"[\w-]+", env.get(variable, ""))
        if index.isdecimal() and int(index) < len(chosen) == len(set(chosen)):
            index = chosen[int(index)]
    return back_end + index


def expects_gpu(model: Entry, flags: Flags, installation: Installation) -> bool:
    if gpu_layers_of(flags) == 0 or flags.get("-dev") == "none":
        return False
    if gpu_layers_of(flags):
        return True
    variables = variables_that_choose(model)
    if variables and all(model.env[name].strip() in ("", "-1") for name in variables):
        return False
    if any(name in model.env for name in _CHOOSES_VULKAN):  # which some CPU builds can use too
        return True
    return (bool(variables) or has_gpu()) and not _is_cpu_build(model, installation)


def _is_cpu_build(model: Entry, installation: Installation | None) -> bool:
    if installation is None:
        return bool(re.search(r"[ =]cpu", str(model.engine_spec.conda)))
    if installation.image:  # its files are not ours to read
        return False
    if any(installation.bin_dir.parent.glob("conda-meta/llama.cpp-*-cpu*")):  # it ships a Vulkan back end all the same
        return True
    return not any(holds_text(installation, f"ggml_backend_{name}_reg".encode()) for name in _GPU_BACK_ENDS)


_EXPERTS = r"\.ffn_(up|down|gate|gate_up)_(ch|)exps"
_LAYER = re.compile(r"blk\.(\d+)\.")


class Placement:
    """Layers are numbered from 0, and the output counts as one more. The last of them go to the cards first."""

    def __init__(self, flags: Flags, layers: int, cards: Sequence[Pool]) -> None:
        self._flags = flags
        self._chosen = _chosen_cards(flags, cards)
        self.cards = [card.name for card in self._chosen]
        self._layers = layers
        self._overrides = _overrides(flags)
        self.proportions = dict(zip(self.cards, self._proportions(), strict=True))
        self._ends = list(accumulate(self.proportions.values()))
        asked = gpu_layers_of(flags)
        self._offloaded = layers + 1 if asked is None or asked < 0 else min(asked, layers + 1)
        self.output = self.layer(layers)

    def _proportions(self) -> list[float]:
        try:
            given = [float(word) for word in re.split(r"[,/]+", self._flags.get("-ts") or "") if word]
        except ValueError:
            raise self._flags.error(f"-ts needs numbers such as 3,1, not {self._flags.get('-ts')!r}.") from None
        given = given[: len(self.cards)]
        if sum(given) > 0:
            return given + [0] * (len(self.cards) - len(given))
        if self._flags.get("-sm") == "tensor":
            return [1] * len(self.cards)
        return [max(card.available_mib, 1) for card in self._chosen]

    def layer(self, index: int) -> str:
        position = min(index, self._layers) - (self._layers + 1 - self._offloaded)
        if not self.cards or position < 0:
            return HOST
        return self.cards[bisect_right(self._ends, position / self._offloaded * self._ends[-1])]

    def cache(self, layer: int) -> str:
        return HOST if is_on(self._flags, "-nkvo") else self.layer(layer)

    def tensor(self, name: str, *, as_output: bool = False) -> str:
        """`as_output` asks about the copy of an embedding that a model with no output tensor uses as one."""
        if not self.cards:
            return HOST
        for pattern, buffer in self._overrides:
            if pattern.search(name):
                return pool_of(buffer)
        if layer := _LAYER.match(name):
            return self.layer(int(layer[1]))
        return self.output if as_output or name.startswith(("output", "cls")) else HOST


def require_named_devices(flags: Flags, cards: Sequence[Pool]) -> None:
    """Refuse flags that name a card which a planned box lacks. On this box the engine does that."""
    for name in _named_devices(flags):
        if _called(name, cards) is None:
            raise flags.error(f"this box has no device {name}, only {', '.join(card.name for card in cards)}.")
    main = flags.number("-mg") or 0
    if flags.get("-sm") == "none" and main >= len(cards) and "--rpc" not in flags:
        raise flags.error(f"-mg {main} names no GPU: this box has {len(cards)}, counted from 0.")


def _named_devices(flags: Flags) -> list[str]:
    names = (flags.get("-dev") or "none").split(",")
    return [name for name in names if name != "none" and not is_remote(name)]


def _chosen_cards(flags: Flags, cards: Sequence[Pool]) -> list[Pool]:
    if not cards:
        return []
    if "-dev" in flags:
        chosen = list(dict.fromkeys(_called(name, cards) or cards[0] for name in _named_devices(flags)))
    else:  # an integrated GPU is used only where there is no other
        chosen = [card for card in cards if card.own_mib is None] or list(cards)
    if flags.get("-sm") != "none":
        return chosen
    main = flags.number("-mg") or 0
    if main < 0:
        return []
    return chosen[main : main + 1] or chosen[:1]


def _called(name: str, cards: Sequence[Pool]) -> Pool | None:
    """The card of this name. Where the engine has not listed them they have other names, and the number decides."""
    named = [card for card in cards if card.name == name]
    numbered = [card for index, card in enumerate(cards) if re.fullmatch(rf"\D+{index}", name)]
    return next(iter(named + numbered), None)


def _overrides(flags: Flags) -> list[tuple[re.Pattern[str], str]]:
    """Every rule of every flag, in order, since the first that matches a tensor places it."""
    rules = []
    for flag in flags.items:
        if flag.name == "-ot":
            rules += flag.value.split(",")
        elif flag.name == "-cmoe":
            rules.append(f"{_EXPERTS}=CPU")
        elif flag.name == "-ncmoe":
            layers = "|".join(map(str, range(min(flags.number("-ncmoe") or 0, 1000))))
            rules.append(rf"blk\.({layers}){_EXPERTS}=CPU")
    return [_compiled(rule, flags) for rule in rules]


def _compiled(rule: str, flags: Flags) -> tuple[re.Pattern[str], str]:
    pattern, _, buffer = rule.partition("=")
    if not buffer:
        raise flags.error(f"-ot needs PATTERN=DEVICE, not {rule!r}.")
    try:
        return re.compile(pattern), buffer
    except re.error as error:
        hint = "Correct it in extra_args: write .* where a glob has *."
        raise flags.error(f"{pattern!r} in -ot is not a regular expression: {error.msg}.", hint) from None
