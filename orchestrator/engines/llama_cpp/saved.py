"""Size what llama-server saves of a conversation on the host: its checkpoints, and its copy in the prompt cache.

A checkpoint holds all that cannot be rolled back, which is a recurrent state or a sliding window. The fit and the count
of warm conversations both take its size from here.
"""

from msgspec import Struct
from msgspec.structs import replace

from orchestrator.engines.flags import Flags
from orchestrator.engines.llama_cpp import drafters
from orchestrator.engines.llama_cpp.build import Build
from orchestrator.engines.llama_cpp.formula import Footprint, footprint_of, layout_of, mtp_cache_mib, rough_footprint
from orchestrator.units import MIB
from orchestrator.weights.gguf_header import Header

_DEFAULT_CHECKPOINTS = 32

# Beside the keys and values, a saved conversation has a label for each token and a heading for each layer.
_LABEL_BYTES = 12
_IMAGE_LABEL_BYTES = 24  # for a model whose positions have several dimensions
_HEADING_BYTES = 64


class Habits(Struct, frozen=True, kw_only=True):
    """This holds the ways in which builds differ. Each default takes more memory, or keeps fewer conversations."""

    evicts_before_loading: bool = True  # it makes room for what it saves while the wanted one is still in the cache
    copies_idle_slots: bool = True  # it saves idle slots even where each has a KV cache of its own
    saves_behind_the_window: bool = True  # it saves all that a sliding layer still holds
    checkpoints_the_drafter: bool = True  # each checkpoint has a copy of the drafter's whole cache

    @classmethod
    def of(cls, build: Build) -> "Habits":
        """Return a build's habits. No help names them, so flags that came at about the same time stand for them.

        A flag that stands for smaller checkpoints must be newer than they are, or the builds between would falsely fit.
        """
        if build.help_text is None:
            return cls()
        if not build.takes("--checkpoint-min-step"):
            return cls(evicts_before_loading=False, copies_idle_slots=False)
        return cls(
            saves_behind_the_window=not build.takes("--load-mode"),
            checkpoints_the_drafter=not build.takes("--moe-cache-mib"),
        )


class Saved(Struct, frozen=True, kw_only=True):
    """This holds the most that a server saves of one conversation, for one model or for that and its drafter."""

    cache_bytes: float = 0  # of its caches, without the checkpoints
    checkpoint_bytes: float = 0  # of each checkpoint
    checkpoints: int = 0  # a conversation gains two or three at each turn, so a long one has them all
    window_tokens: int = 0  # how many tokens of a sliding layer are saved
    is_rough: bool = False  # whether the sizes only bound the memory, and cannot tell what stays warm

    @property
    def checkpoints_bytes(self) -> float:
        return self.checkpoints * self.checkpoint_bytes


def checkpoints_mib(header: Header, draft: Header | None, flags: Flags, build: Build, state_mib: float = 0) -> float:
    """Return what the checkpoints of all the slots take once each slot has had its longest conversation.

    `state_mib` is the recurrent state that the engine reported, which counts where the formula cannot size it.
    """
    layout = layout_of(flags, header)
    saved = saved_of(header, draft, flags, build, layout.cells, state_mib)
    return layout.slots * saved.checkpoints_bytes / MIB


def saved_of(
    header: Header, draft: Header | None, flags: Flags, build: Build, depth: int, state_mib: float = 0
) -> Saved:
    """Return what a server with these flags saves of a conversation of this depth."""
    habits = Habits.of(build)
    flags = as_obeyed(flags, build)
    main = _of_model(header, flags, habits, depth, state_mib)
    if not draft and not drafters.asks_for_mtp(flags):
        return main
    own_flags = drafters.own_flags(flags, layout_of(flags, header).ctx_size)
    drafter = _of_drafter(draft or header, own_flags, habits, depth, is_mtp=not draft or drafters.is_mtp_file(draft))
    return replace(
        main,
        cache_bytes=main.cache_bytes + drafter.cache_bytes,
        checkpoint_bytes=main.checkpoint_bytes + drafter.checkpoint_bytes,
        is_rough=main.is_rough or drafter.is_rough,
    )


def as_obeyed(flags: Flags, build: Build) -> Flags:
    """Return the flags with --swa-full for a build that lacks it, since that keeps every layer's whole context."""
    return flags if build.takes("--swa-full") else flags.then("--swa-full")


def _of_model(header: Header, flags: Flags, habits: Habits, depth: int, state_mib: float = 0) -> Saved:
    known = footprint_of(header, flags)
    footprint = known or rough_footprint(header, flags, state_mib)
    label_bytes = _label_bytes(header)
    window_tokens = min(depth, footprint.window_cells if habits.saves_behind_the_window else footprint.window)
    window_bytes = window_tokens * (footprint.window_token_bytes + label_bytes)
    checkpoint_bytes = footprint.state_bytes + window_bytes + footprint.layers * _HEADING_BYTES
    return Saved(
        cache_bytes=depth * (footprint.token_bytes + label_bytes) + footprint.compressed_bytes + checkpoint_bytes,
        checkpoint_bytes=checkpoint_bytes,
        checkpoints=_checkpoints(footprint, flags),
        window_tokens=window_tokens,
        is_rough=known is None,
    )


def _of_drafter(header: Header, flags: Flags, habits: Habits, depth: int, *, is_mtp: bool) -> Saved:
    """Return what a drafter adds. Every build checkpoints its state and its window, and some a plain cache too."""
    if is_mtp or drafters.is_head(header):
        saved = _of_head(header, flags, depth)
    else:
        saved = _of_model(header, flags, habits, depth)
    if saved.checkpoints:  # we do not know when a server can bring such a drafter back
        return replace(saved, is_rough=True)
    if habits.checkpoints_the_drafter:
        return replace(saved, checkpoint_bytes=saved.cache_bytes)
    return saved


def _of_head(header: Header, flags: Flags, depth: int) -> Saved:
    """Return what a head or a model's MTP layers keep, as if each layer attended to the whole context."""
    layers: int = header.get("block_count") or 1
    overhead_bytes = depth * _label_bytes(header) + layers * _HEADING_BYTES
    rough = rough_footprint(header, flags)
    dense_bytes = depth * (rough.token_bytes + rough.window_token_bytes)
    if drafters.is_head(header):
        return Saved(cache_bytes=dense_bytes + overhead_bytes)
    layout = layout_of(flags, header)
    cache_mib = mtp_cache_mib(header, flags, layout)
    if cache_mib is None:
        mtp_share = header.get("nextn_predict_layers", 0) / layers
        return Saved(cache_bytes=dense_bytes * mtp_share + overhead_bytes, is_rough=True)
    return Saved(cache_bytes=cache_mib * MIB * depth / (layout.cells * layout.streams) + overhead_bytes)


def _checkpoints(footprint: Footprint, flags: Flags) -> int:
    """Return the most checkpoints that a slot keeps."""
    if not footprint.has_checkpoints:
        return 0
    per_slot = flags.number("--ctx-checkpoints")
    if per_slot is None:
        return _DEFAULT_CHECKPOINTS
    return max(per_slot, 0)


def _label_bytes(header: Header) -> int:
    if header.get("rope.dimension_sections"):
        return _IMAGE_LABEL_BYTES
    return _LABEL_BYTES
