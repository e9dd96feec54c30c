"""Count the conversations that llama-server keeps warm, in its slots and in its prompt cache on the host.

A request that matches no slot takes the one that was used longest ago. The server saves what that slot held to the
prompt cache, and moves the request's own conversation out of the cache into the slot. A full cache drops its oldest
conversation, which is the next to be wanted when they take turns. So one too many makes nearly every turn cold.
"""

import math
from contextlib import suppress

from msgspec import Struct

from orchestrator.engines.flags import Flags
from orchestrator.engines.llama_cpp.argv import slots_of
from orchestrator.engines.llama_cpp.build import Build
from orchestrator.engines.llama_cpp.formula import Footprint, Layout, footprint_of, layout_of
from orchestrator.engines.llama_cpp.saved import Habits, Saved, as_obeyed, saved_of
from orchestrator.engines.llama_cpp.sizing import draft_header_of, header_of
from orchestrator.engines.sizing import Sizing
from orchestrator.engines.warmth import Change, Warmth
from orchestrator.units import MIB, counted, format_count, format_mib, round_up
from orchestrator.weights.files import Bundle

_IDLE_SLOTS = "--cache-idle-slots"
_FEW_CHECKPOINTS = 4  # enough for the last turn, to which a client that drops its thoughts goes back
_KEPT_SHARE = 0.5  # a slot that would keep so much of its prompt is overwritten without being saved
_CTX_STEP = 1024


class _Server(Struct, frozen=True, kw_only=True):
    """A _Server is one set-up, faced with conversations of one depth."""

    depth: int
    flags: Flags
    build: Build
    layout: Layout
    footprint: Footprint
    saved: Saved

    def warmth(self, cache_mib: float) -> Warmth:
        """Return the count with a prompt cache of this size, which is infinite if it has no cap."""
        conversation_mib = round(self._conversation_bytes / MIB, 2)
        count = self._count(cache_mib)
        return Warmth(count, self._reason(cache_mib), conversation_mib, self._changes(cache_mib), self._proviso(count))

    @property
    def _habits(self) -> Habits:
        return Habits.of(self.build)

    @property
    def _conversation_bytes(self) -> float:
        """Return the most that one conversation takes in the prompt cache."""
        return self.saved.cache_bytes + self.saved.checkpoints_bytes

    # The count

    def _count(self, cache_mib: float) -> int:
        cached = self._in_cache(cache_mib)
        if self._empties_idle_slots(cache_mib):
            return 1 + cached if self._can_restore else 1
        if not cached or not self._can_restore or self._in_slots < self.layout.slots:
            return self._in_slots  # to make room in a shared KV cache, an idle slot is emptied without being saved
        if self._saves_idle_slots(cache_mib) and self._habits.copies_idle_slots:
            return max(self._in_slots, 1 + cached)
        if self._habits.evicts_before_loading and cache_mib < math.inf:
            return self._in_slots + cached - 1
        return self._in_slots + cached

    @property
    def _in_slots(self) -> int:
        return min(self.layout.slots, self.layout.cells * self.layout.streams // self.depth)

    def _in_cache(self, cache_mib: float) -> int:
        if cache_mib == math.inf:  # it is then held to as many tokens as the context has
            return self.layout.ctx_size // self.depth
        cached = int(cache_mib * MIB // self._conversation_bytes)
        if cache_mib and not self._habits.evicts_before_loading:
            return max(cached, 1)  # such a build keeps one however large it is
        return cached

    def _saves_idle_slots(self, cache_mib: float) -> bool:
        is_on = self.build.takes(_IDLE_SLOTS) and not _is_turned_off(self.flags, _IDLE_SLOTS)
        return is_on and cache_mib > 0 and self.layout.slots > 1

    def _empties_idle_slots(self, cache_mib: float) -> bool:
        _, is_shared = slots_of(self.flags)
        return is_shared and self._saves_idle_slots(cache_mib)

    @property
    def _can_restore(self) -> bool:
        """Return True if a conversation can come back from the cache while another is still in a shared KV cache."""
        if not self.layout.is_shared:
            return True
        footprint = self.footprint
        window_tokens = self.saved.window_tokens + min(self.depth, footprint.window)
        return 2 * self.depth <= self.layout.cells and window_tokens <= footprint.window_cells

    # What to tell the user

    def _reason(self, cache_mib: float) -> str:
        slots = counted(self.layout.slots, "slot")
        if self.layout.is_shared:
            slots += f" that share a context of {format_count(self.layout.ctx_size)}"
        if not cache_mib:
            return f"it has {slots}, and no prompt cache"
        if not self._can_restore:
            return f"it has {slots}, with no room to bring one back from the prompt cache beside another"
        if self._in_slots < self.layout.slots and not self._empties_idle_slots(cache_mib):
            return f"it has {slots}, and does not save those that it empties to make room"
        if cache_mib == math.inf:
            return f"it has {slots}, and a prompt cache with no cap holds {format_count(self.layout.ctx_size)} tokens"
        size = format_mib(self._conversation_bytes / MIB)
        reason = f"it has {slots}, and each takes up to {size} of a prompt cache of {format_mib(cache_mib)}"
        if self.saved.checkpoints:
            checkpoints = counted(self.saved.checkpoints, "checkpoint")
            checkpoints_size = format_mib(self.saved.checkpoints_bytes / MIB)
            reason += f", with {checkpoints_size} for the {checkpoints} that many turns leave"
        return reason

    def _proviso(self, count: int) -> str | None:
        """Return what becomes of conversations with one opening. A request goes to any slot that is like enough."""
        if count < 2:
            return None
        similarity = _similarity(self.flags) or 0
        if self.layout.slots > 1 and similarity < _KEPT_SHARE:
            return (
                f"It keeps fewer if over {similarity:.0%} of each is the same opening, as with an agent: they all take "
                f"one slot. --slot-prompt-similarity {_KEPT_SHARE} in extra_args parts those that share under half."
            )
        return "It keeps only their opening if over half of each is the same, as in an agent's first turns."

    def _changes(self, cache_mib: float) -> tuple[Change, ...]:
        """Return the changes that may keep one more. The caller counts again with each, so some may do nothing."""
        layout = self.layout
        count = self._count(cache_mib)
        changes = []
        if self.build.takes("--cache-ram"):
            changes += self._larger_cache(count + 1)
        if self.saved.checkpoints > _FEW_CHECKPOINTS:
            changes.append(Change(words=("--ctx-checkpoints", str(_FEW_CHECKPOINTS))))
        if self._saves_idle_slots(cache_mib):
            changes.append(Change(words=("--no-cache-idle-slots",)))
        if layout.is_shared:
            changes.append(Change({"n_parallel": 1}))
            changes.append(Change({"ctx_size": round_up((count + 1) * self.depth, _CTX_STEP)}))
        slots = max(layout.slots, count) + 1
        changes.append(Change({"n_parallel": slots, "ctx_size": slots * layout.cells}))
        return tuple(changes)

    def _larger_cache(self, wanted: int) -> list[Change]:
        """Return the change to the smallest prompt cache that keeps so many conversations, if any does."""
        for cached in range(max(wanted - self.layout.slots, 1), wanted + 1):
            cache_mib = math.ceil(cached * self._conversation_bytes / MIB)
            if self._count(cache_mib) >= wanted:
                return [Change({"cache_ram_mib": cache_mib})]
        return []


def warmth_of(bundle: Bundle, flags: Flags, build: Build, sizing: Sizing, depth: int) -> Warmth:
    """Return how many conversations of this depth stay warm on a server with these flags and this sizing."""
    flags = as_obeyed(flags, build)
    header = header_of(bundle.main)
    layout = layout_of(flags, header)
    if _is_turned_off(flags, "--cache-prompt"):
        return Warmth(0, "--no-cache-prompt makes it read every prompt anew")
    if layout.slots > 1 and _similarity(flags) is None:
        return Warmth(None, "with this --slot-prompt-similarity a request need not get the slot that holds its prompt")
    footprint = footprint_of(header, flags)
    if footprint is None:
        return Warmth(None, f"we do not know what {header.architecture} keeps of a conversation with these KV types")
    saved = saved_of(header, draft_header_of(bundle), flags, build, depth)
    if saved.is_rough:
        return Warmth(None, "we do not know what its drafter keeps of a conversation")
    server = _Server(depth=depth, flags=flags, build=build, layout=layout, footprint=footprint, saved=saved)
    return server.warmth(math.inf if sizing.has_unlimited_growth else sizing.prompt_cache_mib)


def _is_turned_off(flags: Flags, switch: str) -> bool:
    """Return True if the last word on a switch that is on by default is its opposite."""
    opposite = switch.replace("--", "--no-", 1)
    said = [flag.name for flag in flags.items if flag.name in (switch, opposite)]
    return said[-1:] == [opposite]


def _similarity(flags: Flags) -> float | None:
    """Return the threshold for choosing a slot, if a conversation's next turn passes it. Zero turns it off."""
    with suppress(ValueError):
        similarity = float(flags.get("--slot-prompt-similarity") or 0.1)
        if 0 < similarity <= 0.9:
            return similarity
    return None
