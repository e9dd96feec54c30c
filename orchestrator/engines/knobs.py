"""The settings that a server will really run with."""

from msgspec import Struct

from orchestrator.registry.schema import Switch


class Knobs(Struct, frozen=True, kw_only=True):
    """The settings in force once `extra_args` has had the last word. None is the engine's own choice."""

    host: str
    port: int
    model_id: str
    reasoning: Switch = "auto"
    reasoning_budget: int | None = None
    ctx_size: int | None = None
    ctx_per_slot: int | None = None
    slots: int | None = None
    kv_types: tuple[str, ...] = ()
    gpu_layers: int | None = None
    template_file: str | None = None
    speculative: str = "off"

    @property
    def thinking(self) -> str:
        if self.reasoning_budget is None:
            return self.reasoning
        return f"{self.reasoning}, budget {self.reasoning_budget}"


def budget_in_force(reasoning: Switch, budget: int | None) -> int | None:
    """The cap on thinking tokens, or None where thinking is off or unlimited."""
    if reasoning == "off" or budget is None or budget < 0:
        return None
    return budget
