"""The builds that lie between two pins, in order from the first to the second."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from msgspec.structs import replace

from orchestrator.causes import Cause
from orchestrator.engines.pins import conda
from orchestrator.engines.pins.git import WorkTree
from orchestrator.engines.pins.store import Installation, for_this_platform, lock_name
from orchestrator.errors import BadInput
from orchestrator.progress import Progress
from orchestrator.registry.coerce import IMAGE
from orchestrator.registry.schema import EngineSpec
from orchestrator.runs.locks import locked

_SHORT_HASH = 10


class Series:
    """Engines by label, from the good end to the bad one."""

    def __init__(self, specs: dict[str, EngineSpec], bad_is_newer: bool | None = None, tree: WorkTree | None = None):
        self.specs = specs
        self.bad_is_newer = bad_is_newer
        self._tree = tree

    @property
    def is_built_in_place(self) -> bool:
        """Whether each build takes the place of the one before."""
        return self._tree is not None

    def build(self, label: str) -> Installation | None:
        """None for an engine that is installed as any other is."""
        return self._tree.build(self.specs[label].commit or label) if self._tree else None


@contextmanager
def series_of(
    own: EngineSpec, engines: dict[str, EngineSpec], good: str, bad: str, among: Sequence[str], progress: Progress
) -> Iterator[Series]:
    """Each word is an engine's name, an archive's address, or what the entry's `own` engine is pinned by."""
    if among:
        yield _listed(own, engines, good, bad, among)
        return
    base = next((engines[word] for word in (good, bad) if word in engines), own)
    ends = [_pin_in(engines[word], base) if word in engines else word for word in (good, bad)]
    if base.conda:
        yield _conda_versions(base, ends, progress)
    elif base.git:
        tree = WorkTree(base, progress)
        with locked(lock_name(tree.folder), "bisecting this repository", progress):
            commits, bad_is_newer = tree.between(*ends)
            yield Series({one[:_SHORT_HASH]: _at_commit(base, one) for one in commits}, bad_is_newer, tree)
    else:
        raise _cannot_list(base)


def _cannot_list(spec: EngineSpec) -> BadInput:
    message = f'The builds between these two cannot be listed from engine "{spec.name}" ({spec.where}).'
    return BadInput(Cause.BAD_RANGE, message, "Use one conda or git engine, or name the builds in order with --among.")


def _pin_in(spec: EngineSpec, base: EngineSpec) -> str:
    if spec.conda and base.conda:
        return conda.version_in(for_this_platform(spec, spec.conda))
    if spec.commit and (spec.git, spec.cmake_args) == (base.git, base.cmake_args):
        return spec.commit
    raise _cannot_list(spec)


def _conda_versions(base: EngineSpec, ends: list[str], progress: Progress) -> Series:
    progress.working("listing conda-forge's builds")
    versions = conda.versions_of(for_this_platform(base, base.conda or ""))
    ends = [_without_b(end) for end in ends]
    for end in ends:
        if end not in versions:
            hint = f"Its newest are {', '.join(versions[-8:]) or 'none'}."
            raise BadInput(Cause.BAD_RANGE, f"conda-forge has no build {end} for this platform.", hint)
    wanted = _from_to(versions, *ends)
    return Series({one: _spec_for(base, one) for one in wanted}, versions.index(ends[1]) > versions.index(ends[0]))


def _listed(own: EngineSpec, engines: dict[str, EngineSpec], good: str, bad: str, among: Sequence[str]) -> Series:
    """An end that the list leaves out is taken to lie beyond it: the good one before, and the bad one after."""
    words = list(dict.fromkeys(among))
    if not {good, bad} & set(words) and sorted([good, *words, bad], key=_by_numbers) == [bad, *words, good]:
        words.reverse()  # the numbers in their names show that it runs from the bad end
    words = [good] * (good not in words) + words + [bad] * (bad not in words)
    return Series({word: engines.get(word) or _spec_for(own, word) for word in _from_to(words, good, bad)})


def _by_numbers(word: str) -> list[int]:
    return [int(digits) for digits in re.findall(r"\d{1,18}", word)]


def _from_to(words: list[str], first: str, last: str) -> list[str]:
    start, end = words.index(first), words.index(last)
    return words[start : end + 1] if start < end else words[end : start + 1][::-1]


def _without_b(version: str) -> str:
    return re.sub(r"^b(?=\d+$)", "", version)


def _at_commit(base: EngineSpec, commit: str) -> EngineSpec:
    return replace(base, name=commit[:_SHORT_HASH], commit=commit, bin_dir=None, version=None)


def _spec_for(base: EngineSpec, word: str) -> EngineSpec:
    bare = EngineSpec(name=word, where=base.where, kind=base.kind)
    if re.match(r"https?://", word):
        return replace(bare, name=word.partition("?")[0].rpartition("/")[2], archive=word)
    if base.image and IMAGE.fullmatch(word):
        return replace(base.with_image(word), name=word)
    if base.git and re.fullmatch(r"[0-9a-f]{7,64}", word):
        return _at_commit(base, word)
    if base.conda and re.fullmatch(r"b?\d[\w.]*", word):
        return replace(bare, conda=conda.at_version(for_this_platform(base, base.conda), _without_b(word)))
    if base.pip and re.fullmatch(r"\d[\w.+!-]*", word):
        return replace(bare, pip=f"{base.pip.partition('==')[0]}=={word}")
    hint = "Give an engine's name, an archive's address, or a version, commit or image like the entry's own."
    raise BadInput(Cause.BAD_RANGE, f"{word} names no build.", hint)
