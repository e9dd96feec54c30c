"""A server's distance from a baseline, and whether that is too far."""

from typing import Literal

from orchestrator.measure.configuration import Differences
from orchestrator.measure.fidelity.divergence import Divergence

WARNS_AT, FAILS_AT = 3, 5  # times the floor
# A fault at one depth, or in decoding alone, is thinned out in the mean. Each part is noisier, and so gets more room.
_ROOM_FOR_A_PART = 2


class Fidelity(Divergence, frozen=True, kw_only=True):
    baseline: str  # its model, date and id
    baseline_id: str
    floor: float
    max_kl: float | None
    deepest: int
    reached_decoding: bool  # a server that reads some of its cache again answers every position by prefill
    positions_left_out: int  # they lie beyond this server's context
    differences: Differences | None  # the baseline's and this server's, if both are known
    template_diff: list[str]

    @property
    def parts(self) -> dict[str, float]:
        by_depth = {f"depth {depth:,}": kl for depth, kl in self.by_depth.items()}
        return by_depth | self.by_path if self.reached_decoding else by_depth

    @property
    def worst_part(self) -> str | None:
        """The part that decides the status, where the mean does not."""
        name = max(self.parts, key=self.parts.__getitem__)
        return name if self._status_of(self.mean_kl) != self.status else None

    @property
    def status(self) -> Literal["pass", "warn", "fail"]:
        return self._status_of(max(self.mean_kl, max(self.parts.values()) / _ROOM_FOR_A_PART))

    def _status_of(self, kl: float) -> Literal["pass", "warn", "fail"]:
        if self.max_kl is not None:
            return "pass" if kl <= self.max_kl else "fail"
        if kl > FAILS_AT * self.floor:
            return "fail"
        return "warn" if kl > WARNS_AT * self.floor else "pass"
