"""A fit: the verdict, a bar for each pool, the parts, and advice."""

import shlex
from collections.abc import Iterable

from orchestrator.app.fit import NO_ENTRY, Answer, Question
from orchestrator.cli.output import Styled, console, say, show_overrides, table, verdict
from orchestrator.fit.advice import Advice
from orchestrator.fit.verdict import Fit, PoolFit
from orchestrator.host.memory import HOST
from orchestrator.registry.schema import NEW_CONTEXT, EngineSettings, Entry
from orchestrator.runs.records import to_plain
from orchestrator.units import format_count, format_mib

_WIDEST_BAR = 72
# Each part's name, character and colour. The character is for terminals with no colour.
_PARTS = {
    "weights": ("weights", "█", "blue"),
    "kv": ("KV cache", "▓", "cyan"),
    "state": ("recurrent state", "▓", "green"),
    "compute": ("compute", "▒", "magenta"),
    "draft": ("draft model", "▞", "blue"),
    "projector": ("projector", "▒", "cyan"),
    "adapters": ("adapters", "▒", "green"),
    "shared": ("shared with the GPU", "▚", "blue"),
}
_WHAT_KEYS_DO = {
    "n_cpu_moe": "It launches with some layers' experts on the CPU",
    "n_gpu_layers": "It launches with fewer layers on the GPU",
    "cache_ram_mib": "It fits with the prompt cache capped",
}
_LATER = ("░", "yellow")


def _bar(pool: PoolFit, width: int) -> list[Styled]:
    """The parts drawn end to end, with a mark where the available memory ends."""
    mib_per_cell = max(pool.available_mib, pool.need_mib + pool.growth_mib, 1) / width
    pieces = [(pool.parts.get(part, 0), (character, colour)) for part, (_, character, colour) in _PARTS.items()]
    cells: list[Styled] = []
    reached = 0.0
    for mib, cell in [*pieces, (pool.growth_mib, _LATER)]:
        reached += mib
        cells += [cell] * (round(reached / mib_per_cell) - len(cells))
    cells += [("·", "dim")] * (width - len(cells))
    cells.insert(round(pool.available_mib / mib_per_cell), ("|", "bold"))
    return cells


def _show_pools(fit: Fit) -> None:
    """A bar and a column for each pool: the cards in order, and then the host."""
    pools = sorted(fit.pools, key=lambda pool: (pool.name == HOST, pool.name))
    is_plain = [pool.name for pool in pools] == [HOST]
    label_width = 0 if is_plain else max(len(pool.name) for pool in pools) + 2
    say()
    for pool in pools:
        label = "" if is_plain else pool.name.ljust(label_width)
        say(label, *_bar(pool, max(min(console().width - 4, _WIDEST_BAR) - label_width, 8)))
    say()

    def row(mark: Styled, name: Styled, sizes: Iterable[float | None]) -> list[Styled]:
        return [mark, name, *map(format_mib, sizes)]

    rows = []
    for part, (name, character, colour) in _PARTS.items():
        if getattr(fit, f"{part}_mib", 0) is None:
            rows.append(row((character, colour), name, [None] * len(pools)))
        elif any(part in pool.parts for pool in pools):
            rows.append(row((character, colour), name, (pool.parts.get(part, 0) for pool in pools)))
    rows.append(row("", ("need, at least" if fit.unknowns else "need", "bold"), (pool.need_mib for pool in pools)))
    rows.append(row("|", "available", (pool.available_mib for pool in pools)))
    rows.append(row("", "headroom", (pool.headroom_mib for pool in pools)))
    for name, mib in (("later: prompt cache", fit.prompt_cache_mib), ("later: checkpoints", fit.checkpoints_mib)):
        if mib and any(pool.growth_mib for pool in pools):
            rows.append(row(_LATER, name, (mib if pool.growth_mib else 0 for pool in pools)))
    rows.append(row("", "reserve", (pool.reserve_mib for pool in pools)))
    if is_plain:
        table(None, rows)
    else:
        table(("", "", *(pool.name for pool in pools)), [*rows, ["", "", *(verdict(pool.verdict) for pool in pools)]])


def fit_json(question: Question, found: Answer) -> object:
    more = {"quants": found.quants, "applied_ctx": found.applied_ctx, "set": _overrides(question)}
    return to_plain(found.fit) | to_plain(found.advice) | more | {"recommended": found.recommended}


def _overrides(question: Question) -> dict[str, object]:
    return question.targets[0].overrides if question.targets else {}


def show_fit(question: Question, found: Answer, applying: bool) -> None:
    fit = found.fit
    title = " + ".join([target.name for target in question.targets] + ["what-if"] * len(question.what_ifs))
    say(verdict(fit.verdict.upper()), (f"  {title}", "bold"), f" on {fit.box}, by {fit.method}")
    show_overrides(_overrides(question))
    _show_pools(fit)
    say()
    new = next((target for target in question.targets[:1] if target.entry.where == NO_ENTRY), None)
    for line in _advice(fit, found.advice, can_apply=not (new or _overrides(question))):
        say(line)
    for heading, options in (("KV type", found.advice.kv_types), ("Quant", found.quants)):
        if options:
            say()
            sizes: list[list[Styled]] = [
                [o.name, *map(format_mib, (o.weights_mib, o.kv_mib, o.headroom_mib)), verdict(o.verdict)]
                for o in options
            ]
            table((heading, "Weights", "KV", "Headroom", "Verdict"), sizes)
    if new:
        _show_next(new.entry, question, found)
    if found.applied_ctx:
        say(f"\nWrote ctx_size = {found.applied_ctx} ({question.targets[0].entry.where}).")
    elif applying:
        say("\nNothing was written: it does not fit.")


def _show_next(model: Entry, question: Question, found: Answer) -> None:
    ctx_size = question.ctx_size or model.ctx_size
    context = f"a context of {format_count(ctx_size)}" if ctx_size else "its own context"
    say(f"\nSized for the engine {model.engine_spec.name}, with {context}; --ctx and --set change that.")
    if found.recommended:
        why = "the largest that fits, up to 8 bits" if found.fit.verdict == "fits" else "though it is tight"
        say("Recommended: ", (found.recommended, "bold"), f", {why}.")
    if found.fit.passed:
        keys = {"--repo": model.repo, "--quant": model.quant, "--file": model.file}
        keys["--ctx"] = str(ctx_size) if ctx_size and ctx_size != NEW_CONTEXT else None
        if model.engine_spec.kind != EngineSettings().kind:
            keys["--engine"] = model.engine
        options = [word for flag, value in keys.items() if value for word in (flag, value)]
        say(f"Next: orchestrator add NAME {shlex.join(options)}")


def _advice(fit: Fit, advice: Advice, can_apply: bool) -> list[str]:
    lines = [f"Not counted: {unknown}." for unknown in fit.unknowns]
    lines += [f"Note: {note}." for note in fit.notes]
    if fit.shortfall or (fit.verdict == "no" and fit.headroom_mib >= 0):
        lines.append(f"It {fit.summary}.")
    if fit.verdict == "tight":
        lines.append("It will launch, without room for all that grows later and the reserve.")
    if advice.max_ctx:
        goal = "fits" if advice.max_ctx_verdict == "fits" else "launches, tight"
        how = advice.proviso("ctx_size")
        if can_apply and not how:
            how = " (--apply writes it)"
        lines.append(f"Largest context that {goal}: {format_count(advice.max_ctx)}{how}.")
    for key, value in advice.keys.items():
        if key in _WHAT_KEYS_DO:
            lines.append(f"{_WHAT_KEYS_DO[key]}: {key} = {value}{advice.proviso(key)}")
    if advice.decode_ceiling_tps:
        ceiling = f"{advice.decode_ceiling_tps:,.1f} tokens/s"
        if advice.assumed_host_gb_s:
            ceiling += f", if the host reads its share at {advice.assumed_host_gb_s:g} GB/s"
        lines.append(f"Decode ceiling from rated bandwidth: {ceiling}. Real speed is lower.")
    return lines
