"""Which pool each layer and tensor goes to, by llama.cpp's own rules."""

import re
from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate

from orchestrator.engines.flags import Flags
from orchestrator.engines.llama_cpp import devices
from orchestrator.engines.llama_cpp.argv import gpu_layers_of, is_on
from orchestrator.host.memory import HOST, Pool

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
                return devices.pool_of(buffer)
        if layer := _LAYER.match(name):
            return self.layer(int(layer[1]))
        return self.output if as_output or name.startswith(("output", "cls")) else HOST


def _chosen_cards(flags: Flags, cards: Sequence[Pool]) -> list[Pool]:
    named = flags.get("-dev")
    if not cards or named == "none":
        return []
    if named:
        local = [name for name in named.split(",") if not devices.is_remote(name)]
        chosen = list(dict.fromkeys(_called(name, cards, flags) for name in local))
    else:  # an integrated GPU is used only where there is no other
        chosen = [card for card in cards if card.own_mib is None] or list(cards)
    if flags.get("-sm") != "none" or "--rpc" in flags:
        return chosen
    main = flags.number("-mg") or 0
    if main >= len(chosen):
        raise flags.error(f"-mg {main} names no GPU: this box has {len(chosen)}, counted from 0.")
    return [chosen[main]] if main >= 0 else []


def _called(name: str, cards: Sequence[Pool], flags: Flags) -> Pool:
    """The card of this name. A planned box has other names, so there the number decides."""
    numbered = [card for index, card in enumerate(cards) if re.fullmatch(rf"\D+{index}", name)]
    found = [card for card in cards if card.name == name] or numbered
    if not found:
        raise flags.error(f"this box has no device {name}, only {', '.join(card.name for card in cards)}.")
    return found[0]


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
