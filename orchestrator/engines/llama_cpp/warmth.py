"""Count the conversations that llama-server keeps warm, in its slots and in its prompt cache on the host.

A request that matches no slot takes the one that was used longest ago. The server saves what that slot held to the
prompt cache, and moves the request's own conversation out of the cache into the slot. A full cache drops its oldest
conversation, which is the next to be wanted when they take turns. So one too many makes nearly every turn cold.
"""

import math

from msgspec import Struct

from orchestrator.engines.flags import Flags
from orchestrator.engines.llama_cpp import drafters
from orchestrator.engines.llama_cpp.argv import slots_of
from orchestrator.engines.llama_cpp.build import Build
from orchestrator.engines.llama_cpp.formula import (
    Footprint,
    Layout,
    checkpoints_of,
    dense_kv_mib,
    footprint_of,
    layout_of,
    mtp_cache_mib,
)
from orchestrator.engines.llama_cpp.sizing import header_of
from orchestrator.engines.sizing import Sizing
from orchestrator.engines.warmth import Change, Warmth
from orchestrator.units import MIB, counted, format_count, format_mib, round_up
from orchestrator.weights.files import Bundle
from orchestrator.weights.gguf_header import Header

_IDLE_SLOTS = "--cache-idle-slots"
_FEW_CHECKPOINTS = 4  # enough for the last turn, to which a client that drops its thoughts goes back
_CTX_STEP = 1024

# Beside the keys and values, a saved conversation has a label for each token and a heading for each layer.
_LABEL_BYTES = 12
_IMAGE_LABEL_BYTES = 24  # for a model whose positions have several dimensions
_HEADING_BYTES = 64


class _Habits(Struct, frozen=True, kw_only=True):
    """This holds the ways in which builds differ. Each default is the way that keeps fewer conversations."""

    evicts_before_loading: bool = True  # it makes room for what it saves while the wanted one is still in the cache
    copies_idle_slots: bool = True  # it saves idle slots even where each has a KV cache of its own
    saves_behind_the_window: bool = True  # it saves all that a sliding layer still holds
    checkpoints_the_drafter: bool = True  # each checkpoint has a copy of the drafter's whole cache

    @classmethod
    def of(cls, build: Build) -> "_Habits":
        """Return a build's habits. No help names them, so flags that came at about the same time stand for them."""
        if build.help_text is None:
            return cls()
        if not build.takes("--checkpoint-min-step"):
            return cls(evicts_before_loading=False, copies_idle_slots=False)
        return cls(saves_behind_the_window=False, checkpoints_the_drafter=not build.takes("--moe-cache-mib"))


class _Server(Struct, frozen=True, kw_only=True):
    """A _Server is one set-up, faced with conversations of one depth."""

    depth: int
    flags: Flags
    build: Build
    layout: Layout
    footprint: Footprint
    label_bytes: int
    draft_bytes: float  # what the drafter keeps of one conversation

    def warmth(self, cache_mib: float) -> Warmth:
        """Return the count with a prompt cache of this size, which is infinite if it has no cap."""
        conversation_mib = round(self._conversation_bytes / MIB, 2)
        return Warmth(self._count(cache_mib), self._reason(cache_mib), conversation_mib, self._changes(cache_mib))

    @property
    def _habits(self) -> _Habits:
        return _Habits.of(self.build)

    # The size of one conversation

    @property
    def _conversation_bytes(self) -> float:
        """Return the most that one conversation takes in the prompt cache."""
        footprint = self.footprint
        whole_bytes = self.depth * (footprint.token_bytes + self.label_bytes) + footprint.compressed_bytes
        return whole_bytes + self._irreversible_bytes + self.draft_bytes + self._checkpoints_bytes

    @property
    def _irreversible_bytes(self) -> float:
        """Return the size of what cannot be rolled back, which is the recurrent state and the sliding window."""
        footprint = self.footprint
        window_bytes = self._saved_window_tokens * (footprint.window_token_bytes + self.label_bytes)
        return footprint.state_bytes + window_bytes + footprint.layers * _HEADING_BYTES

    @property
    def _saved_window_tokens(self) -> int:
        if self._habits.saves_behind_the_window:
            return min(self.depth, self.footprint.window_cells)
        return min(self.depth, self.footprint.window)

    @property
    def _checkpoints(self) -> int:
        """Return the most that a conversation has. It gains two or three at each turn, so a long one has them all."""
        if not self.footprint.has_checkpoints:
            return 0
        return checkpoints_of(self.flags)

    @property
    def _checkpoints_bytes(self) -> float:
        each_bytes = self._irreversible_bytes
        if self._habits.checkpoints_the_drafter:
            each_bytes += self.draft_bytes
        return self._checkpoints * each_bytes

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
        window_tokens = self._saved_window_tokens + min(self.depth, footprint.window)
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
        if self._checkpoints:
            checkpoints = counted(self._checkpoints, "checkpoint")
            reason += f", with {format_mib(self._checkpoints_bytes / MIB)} for the {checkpoints} that many turns leave"
        return reason

    def _changes(self, cache_mib: float) -> tuple[Change, ...]:
        """Return the changes that may keep one more. The caller counts again with each, so some may do nothing."""
        layout = self.layout
        count = self._count(cache_mib)
        changes = []
        if self.build.takes("--cache-ram"):
            changes += self._larger_cache(count + 1)
        if self._checkpoints > _FEW_CHECKPOINTS:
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
    if not build.takes("--swa-full"):  # such a build keeps every layer's whole context
        flags = flags.then("--swa-full")
    header = header_of(bundle.main)
    layout = layout_of(flags, header)
    if _is_turned_off(flags, "--cache-prompt"):
        return Warmth(0, "--no-cache-prompt makes it read every prompt anew")
    if layout.slots > 1 and not _chooses_slots_by_prompt(flags):
        return Warmth(None, "with this --slot-prompt-similarity a request need not get the slot that holds its prompt")
    footprint = footprint_of(header, flags)
    if footprint is None:
        return Warmth(None, f"we do not know what {header.architecture} keeps of a conversation with these KV types")
    draft_bytes = _draft_bytes(bundle, header, flags, depth)
    if draft_bytes is None:
        return Warmth(None, "we do not know what its drafter keeps of a conversation")
    server = _Server(
        depth=depth,
        flags=flags,
        build=build,
        layout=layout,
        footprint=footprint,
        label_bytes=_label_bytes(header),
        draft_bytes=draft_bytes,
    )
    return server.warmth(math.inf if sizing.has_unlimited_growth else sizing.prompt_cache_mib)


def _draft_bytes(bundle: Bundle, main_header: Header, flags: Flags, depth: int) -> float | None:
    """Return the most that speculation keeps of one conversation, or None if that is not known."""
    if not bundle.draft and not drafters.asks_for_mtp(flags):
        return 0
    header = header_of(bundle.draft) if bundle.draft else main_header
    own_flags = drafters.own_flags(flags, layout_of(flags, main_header).ctx_size)
    overhead_bytes: int = depth * _label_bytes(header) + header.get("block_count", 1) * _HEADING_BYTES
    if drafters.is_head(header):
        return dense_kv_mib(header, depth) * MIB + overhead_bytes
    if not bundle.draft or drafters.is_mtp_file(header):
        layout = layout_of(own_flags, header)
        cache_mib = mtp_cache_mib(header, own_flags, layout)
        if cache_mib is None:
            return None
        return cache_mib * MIB * depth / (layout.cells * layout.streams) + overhead_bytes
    footprint = footprint_of(header, own_flags)
    if footprint is None or footprint.has_checkpoints:
        return None
    return depth * (footprint.token_bytes + footprint.window_token_bytes) + overhead_bytes


def _label_bytes(header: Header) -> int:
    if header.get("rope.dimension_sections"):
        return _IMAGE_LABEL_BYTES
    return _LABEL_BYTES


def _is_turned_off(flags: Flags, switch: str) -> bool:
    """Return True if the last word on a switch that is on by default is its opposite."""
    opposite = switch.replace("--", "--no-", 1)
    said = [flag.name for flag in flags.items if flag.name in (switch, opposite)]
    return said[-1:] == [opposite]


def _chooses_slots_by_prompt(flags: Flags) -> bool:
    """Return True if the threshold of similarity is one that a conversation's next turn passes. Zero turns it off."""
    try:
        return 0 < float(flags.get("--slot-prompt-similarity") or 0.1) <= 0.9
    except ValueError:
        return False
