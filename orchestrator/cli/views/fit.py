"""A fit: the verdict, a bar against the box, the parts, and advice."""

from orchestrator.app.fit import Answer, Question
from orchestrator.cli.output import Styled, console, say, show_overrides, table, verdict
from orchestrator.fit.advice import Advice
from orchestrator.fit.verdict import Fit
from orchestrator.runs.records import to_plain
from orchestrator.units import format_count, format_mib

_WIDEST_BAR = 72


def _parts(fit: Fit) -> list[tuple[str, float | None, str, str]]:
    """Each part's name, size, character and colour. The character is for terminals with no colour."""
    parts = [
        ("weights", fit.weights_mib, "█", "blue"),
        ("KV cache", fit.kv_mib, "▓", "cyan"),
        ("recurrent state", fit.state_mib, "▓", "green"),
        ("compute", fit.compute_mib, "▒", "magenta"),
        ("draft model", fit.draft_mib, "▒", "blue"),
        ("projector", fit.projector_mib, "▒", "cyan"),
        ("later: prompt cache", fit.prompt_cache_mib, "░", "yellow"),
        ("later: checkpoints", fit.checkpoints_mib, "░", "yellow"),
    ]
    return [part for part in parts if part[1] != 0]


def _bar(fit: Fit) -> list[Styled]:
    """The parts drawn end to end, with a mark where the available memory ends."""
    width, pool = min(console().width - 4, _WIDEST_BAR), fit.pools[0]
    # Beside a card, only a share of each part is in the pool that is drawn.
    now = pool.need_mib / max(fit.need_mib, 1)
    later = pool.growth_mib / max(fit.prompt_cache_mib + fit.checkpoints_mib, 1)
    mib_per_cell = max(pool.available_mib, pool.need_mib + pool.growth_mib, 1) / width
    cells: list[Styled] = []
    reached = 0.0
    for name, mib, character, colour in _parts(fit):
        reached += (mib or 0) * (later if name.startswith("later") else now)
        cells += [(character, colour)] * (round(reached / mib_per_cell) - len(cells))
    cells += [("·", "dim")] * (width - len(cells))
    cells.insert(round(pool.available_mib / mib_per_cell), ("|", "bold"))
    return cells


def fit_json(question: Question, found: Answer) -> object:
    more = {"quants": found.quants, "applied_ctx": found.applied_ctx, "set": _overrides(question)}
    return to_plain(found.fit) | to_plain(found.advice) | more


def _overrides(question: Question) -> dict[str, object]:
    return question.targets[0].overrides if question.targets else {}


def show_fit(question: Question, found: Answer, applying: bool) -> None:
    fit = found.fit
    title = " + ".join([target.name for target in question.targets] + ["what-if"] * len(question.what_ifs))
    say(verdict(fit.verdict.upper()), (f"  {title}", "bold"), f" on {fit.box}, by {fit.method}")
    show_overrides(_overrides(question))
    say("\n", *_bar(fit), "\n")
    rows: list[list[Styled]] = [[(mark, colour), name, format_mib(mib)] for name, mib, mark, colour in _parts(fit)]
    now = [row for row in rows if not str(row[1]).startswith("later")]
    need = "need, at least" if fit.unknowns else "need"
    totals: list[list[Styled]] = [["", (need, "bold"), (format_mib(fit.need_mib), "bold")]]
    for pool in fit.pools:
        where = f" ({pool.name})" if len(fit.pools) > 1 or pool.name != "memory" else ""
        totals.append(["|", f"available{where}", format_mib(pool.available_mib)])
        totals.append(["", f"headroom{where}", format_mib(pool.headroom_mib)])
    table(None, [*now, *totals, *rows[len(now) :], ["", "reserve", format_mib(fit.pools[0].reserve_mib)]])
    say()
    for line in _advice(fit, found.advice, can_apply=not _overrides(question)):
        say(line)
    for heading, options in (("KV type", found.advice.kv_types), ("Quant", found.quants)):
        if options:
            say()
            sizes: list[list[Styled]] = [
                [o.name, *map(format_mib, (o.weights_mib, o.kv_mib, o.headroom_mib)), verdict(o.verdict)]
                for o in options
            ]
            table((heading, "Weights", "KV", "Headroom", "Verdict"), sizes)
    if found.applied_ctx:
        say(f"\nWrote ctx_size = {found.applied_ctx} ({question.targets[0].model.where}).")
    elif applying:
        say("\nNothing was written: it does not fit.")


def _advice(fit: Fit, advice: Advice, can_apply: bool) -> list[str]:
    lines = [f"Not counted: {unknown}." for unknown in fit.unknowns]
    if fit.verdict == "tight":
        lines.append("It will launch, without room for all that grows later and the reserve.")
    if advice.max_ctx:
        goal = "fits" if advice.max_ctx_verdict == "fits" else "launches, tight"
        how = " (--apply writes it)" if can_apply else ""
        lines.append(f"Largest context that {goal}: {format_count(advice.max_ctx)}{how}.")
    if advice.cache_ram_mib is not None:
        lines.append(f"It fits with the prompt cache capped: cache_ram_mib = {advice.cache_ram_mib}")
    if advice.decode_ceiling_tps:
        ceiling = f"{advice.decode_ceiling_tps:,.1f} tokens/s"
        lines.append(f"Decode ceiling from rated bandwidth: {ceiling}. Real speed is lower.")
    return lines
