"""The settings that are worth trying for a load."""

from typing import Literal

from msgspec import Struct

from orchestrator.registry.overrides import Overrides

Aspect = Literal["prefill", "decode", "memory"]
SPEED: tuple[Aspect, ...] = ("prefill", "decode")


class Tunable(Struct, frozen=True):
    """One setting, what it may improve, and its other values with the most promising first."""

    name: str
    improves: tuple[Aspect, ...]
    values: list[Overrides]


def cache_of(kind: str) -> Overrides:
    """K and V change together, since GPU back ends have fast kernels only for matching types."""
    return {"cache_type_k": kind, "cache_type_v": kind}


def speculation(method: str, supported: list[str], has_mtp: bool = False) -> Tunable:
    """Only the methods that need no second model. A draft that is seldom accepted is slower than none."""
    wanted = ["mtp", "ngram"] if has_mtp else ["ngram"]
    others = [one for one in wanted if one in supported] if method == "off" else ["off"]
    return Tunable("speculation", ("decode",), [{"speculative": one} for one in others])
