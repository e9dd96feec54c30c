"""What each of several targets takes of a box, and which to leave out so that the others fit."""

from collections.abc import Sequence

from msgspec import Struct

from orchestrator.engines.sizing import Sizing
from orchestrator.engines.target import Target
from orchestrator.fit.sized import Sized
from orchestrator.fit.verdict import Fit, judge
from orchestrator.host.box import Box


class Share(Struct, frozen=True):
    """A Share is one target's part in a fit, with the fit that it would have alone."""

    target: Target
    sizing: Sizing
    alone: Fit

    @property
    def name(self) -> str:
        return self.target.name


def shares_of(all_sized: Sequence[Sized], box: Box) -> list[Share]:
    return [Share(sized.target, sized.sizing, judge([sized.sizing], box)) for sized in all_sized]


def what_to_drop(shares: Sequence[Share], fixed: Sequence[Sizing], box: Box) -> list[str]:
    """Return the names of a few targets without which the rest fit beside the `fixed` sizings.

    Those that do not fit alone go first. Then the smallest goes whose loss is enough, or else the largest, and so on.
    """

    def pass_together(staying: list[Share]) -> bool:
        return not staying or judge([*(share.sizing for share in staying), *fixed], box).passed

    dropped = [share for share in shares if not share.alone.passed]
    kept = sorted((share for share in shares if share.alone.passed), key=lambda share: share.alone.need_mib)
    while not pass_together(kept):
        enough = (index for index in range(len(kept)) if pass_together(kept[:index] + kept[index + 1 :]))
        dropped.append(kept.pop(next(enough, -1)))
    return [share.name for share in dropped]
