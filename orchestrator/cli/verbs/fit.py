"""The verb `fit`: say whether models fit a box, with a bar for each pool of memory, and advice."""

import shlex
from itertools import zip_longest
from typing import TYPE_CHECKING, Annotated, Literal

from msgspec.structs import replace

from orchestrator.causes import Cause
from orchestrator.cli.options import (
    Assignments,
    BoxOptions,
    CommonOptions,
    OptionGroup,
    name_argument,
    option,
    optional_count,
    overrides_from,
    parse_value,
)
from orchestrator.cli.output import Styled, coloured, exit_code_for, print_json, say, show_table
from orchestrator.cli.pools import show_pools
from orchestrator.cli.views import JsonObject, fit_json, show_overrides
from orchestrator.errors import BadInput
from orchestrator.units import counted, format_count, format_figure, format_list, format_mib, format_range, parse_size

if TYPE_CHECKING:
    from orchestrator.app.fit import Answer, Question, Row
    from orchestrator.app.project import Project
    from orchestrator.engines.sizing import Sizing
    from orchestrator.engines.warmth import Warmth
    from orchestrator.fit.advice import Advice, Option
    from orchestrator.fit.shares import Share
    from orchestrator.fit.verdict import Fit
    from orchestrator.fit.warm import OneMore


_METHODS = {"engine": "sized by the engine", "formula": "estimated by formula"}
_THEN = {
    "fits": "it then fits",
    "tight": "it is then tight",
    "unknown": "it may then not fit",
    "no": "it then does not fit",
}
_WHAT_KEYS_DO = {
    "n_parallel": "It has more room with fewer requests at once",
    "n_cpu_moe": "It launches with some layers' experts on the CPU",
    "n_gpu_layers": "It launches with fewer layers on the GPU",
    "cache_ram_mib": "It fits with the prompt cache capped",
}


class _WhatIfOptions(OptionGroup, frozen=True):
    """These give the sizes of a model that has no file to read."""

    weights_size: Annotated[
        list[str] | None, option("--weights-size", "Judge weights of this size, with no file; repeats add up.", "SIZE")
    ] = None
    kv_size: Annotated[list[str] | None, option("--kv-size", "The KV cache, for --weights-size.", "SIZE")] = None
    compute_size: Annotated[
        list[str] | None, option("--compute-size", "The compute buffers, for --weights-size.", "SIZE")
    ] = None

    def sizings(self) -> list["Sizing"]:
        """Return the one sizing that the options describe, or none if there is no --weights-size."""
        from orchestrator.fit.sized import sizing_from_figures

        weights_bytes = _total_size("--weights-size", self.weights_size)
        if weights_bytes is None:
            return []
        kv_bytes = _total_size("--kv-size", self.kv_size)
        compute_bytes = _total_size("--compute-size", self.compute_size)
        return [sizing_from_figures(weights_bytes, kv_bytes, compute_bytes)]


def fit(
    *,
    names: Annotated[
        list[str] | None,
        name_argument("[NAME]...", "An entry, OWNER/REPO[:QUANT], a Hugging Face URL, a GGUF file or a folder."),
    ] = None,
    each: Annotated[bool, option("--each", "Judge each name alone, in a row of its own.")] = False,
    box: BoxOptions,
    ctx: Annotated[str | None, option("--ctx", "Try another context, such as 256K.", "N")] = None,
    depth: Annotated[
        str | None, option("--depth", "Also count the conversations of this many tokens that stay cached.", "TOKENS")
    ] = None,
    apply: Annotated[
        bool, option("--apply", "Write --ctx, or the largest context that fits, to the registry.")
    ] = False,
    quants: Annotated[bool, option("--quants", "Also judge the repository's other quants.")] = False,
    method: Annotated[
        Literal["engine", "formula"] | None,
        option("--method", "Ask the engine for the sizes, or estimate them. The engine is asked if it is installed."),
    ] = None,
    sizes: _WhatIfOptions,
    assignments: Assignments = None,
    common: CommonOptions,
) -> int:
    """Check whether a model fits in memory, before downloading it.

    Only the files' headers are read. Several names are judged as if they were served together. With no name, each
    entry is judged alone.

    \b
      orchestrator fit --box gb10
      orchestrator fit unsloth/Qwen3-8B-GGUF
      orchestrator fit deepseek-v4-flash --quants
      orchestrator fit qwen3-8b --depth 24K
      orchestrator fit qwen3-8b gpt-oss-120b --box gb10
      orchestrator fit gpt-oss-120b --gpu 24GiB --host-memory 96GiB
      orchestrator fit --box gb10 --weights-size 96.8GB \\
        --kv-size 3GiB --compute-size 3GiB
    """
    from orchestrator.app.fit import Question, apply_fit, fit_each, fit_or_recommend, target_for

    names = names or []
    each = each or not (names or sizes.weights_size)
    if not sizes.weights_size and (sizes.kv_size or sizes.compute_size):
        raise BadInput(Cause.USAGE, "A what-if needs --weights-size.", "See `orchestrator fit --help`.")
    if each and sizes.weights_size:
        raise BadInput(Cause.USAGE, "--each is for names, and a what-if has none.", "Drop --each or --weights-size.")
    if each and (apply or quants):
        raise BadInput(Cause.USAGE, "--apply and --quants are about one model.", "Give one NAME, without --each.")
    if (apply or quants or ctx) and len(names) != 1 and not each:
        raise BadInput(Cause.USAGE, "--ctx, --apply and --quants are about one model.", "Give exactly one NAME.")
    if assignments and not (names or each):
        raise BadInput(Cause.USAGE, "--set changes an entry, and a what-if has none.", "Give a NAME, or drop --set.")
    if depth and not (names or each):
        raise BadInput(Cause.USAGE, "--depth needs a model, and a what-if has none.", "Give a NAME, or drop --depth.")

    project = common.open_project()
    overrides = overrides_from(assignments)
    question = Question(
        what_ifs=sizes.sizings(),
        box=box.planned_box(project),
        method=method,
        ctx_size=optional_count("--ctx", ctx),
        depth=optional_count("--depth", depth),
        quants=quants,
    )
    if each:
        rows = fit_each(project, names, overrides, question)
        if common.as_json:
            print_json({"models": [_row_json(row) for row in rows], "depth": question.depth, "set": overrides})
        else:
            _show_rows(rows, overrides, question.depth)
        return exit_code_for(all(row.passed for row in rows))

    question = replace(question, targets=[target_for(project, name, overrides) for name in names])
    if apply:
        answer = apply_fit(project, question)
    else:
        question, answer = fit_or_recommend(project, question)

    if common.as_json:
        print_json(_answer_json(question, answer))
    else:
        _show_answer(question, answer, apply, project.packaged)
        _show_how_to_add(answer, project, assignments or [], names_the_registry=bool(common.registry))
    return exit_code_for(answer.fit.passed)


def _total_size(flag: str, texts: list[str] | None) -> int | None:
    """Return the sum of a repeated flag's sizes in bytes, or None if it was not given."""
    if not texts:
        return None
    return sum(parse_value(flag, text, parse_size) for text in texts)


def _overrides_in(question: "Question") -> dict[str, object]:
    if not question.targets:
        return {}
    return question.targets[0].overrides


def _show_answer(question: "Question", answer: "Answer", was_to_apply: bool, is_packaged: bool) -> None:
    from orchestrator.app.new_entry import NO_ENTRY

    judged = answer.fit
    overrides = _overrides_in(question)
    is_unregistered = bool(question.targets) and question.targets[0].entry.where == NO_ENTRY
    names = [target.name for target in question.targets]
    if question.what_ifs:
        names.append("what-if")

    title = f"  {' + '.join(names)}"
    say(coloured(judged.verdict.upper()), (title, "bold"), f" on {judged.box}, {_METHODS[judged.method]}")
    show_overrides(overrides)
    say()
    show_pools(judged)
    say()
    if len(answer.shares) > 1:
        _show_shares(answer)
    elif answer.shares:
        _show_request_context(answer.shares[0])
    _show_warmth(question, answer)
    _show_caveats(judged)
    how_to_apply = " (--apply writes it to the registry)"
    if is_unregistered or overrides:
        how_to_apply = ""
    elif is_packaged:
        how_to_apply = " (--apply needs the entry in your own registry, which `orchestrator init` starts)"
    _show_advice(answer.advice, judged, how_to_apply)
    _show_alternatives("KV cache type", answer.advice.kv_types)
    _show_alternatives("Quant", answer.quants)
    if answer.applied_ctx:
        say(f"\nWrote ctx_size = {answer.applied_ctx} ({question.targets[0].entry.where}).")
    elif was_to_apply:
        say("\nNothing was written: it does not fit.")


def _show_rows(rows: list["Row"], overrides: dict[str, object], depth: int | None) -> None:
    """Print how each model would fit alone, and then why any could not be sized."""
    fits = [row.share.alone for row in rows if row.share]
    if fits:
        say(f"Each alone on {fits[0].box}")
    show_overrides(overrides)
    say()
    cells: list[list[Styled]] = []
    for row in rows:
        if row.share is None:
            cells.append([row.name, coloured("unknown"), "", "", ""])
            continue
        alone = row.share.alone
        cells.append(
            [row.name, coloured(alone.verdict), _need(alone), format_mib(alone.headroom_mib), _context(row.share)]
        )
    headings = ["Name", "Verdict", "Needs", "Headroom", "One request gets"]
    if depth:
        headings.append(f"Warm at {format_count(depth)}")
        for row, row_cells in zip(rows, cells, strict=True):
            row_cells.append(format_figure(row.warmth.conversations, ",") if row.warmth else "")
    show_table(headings, cells)
    say()
    for row in rows:
        if row.error:
            say(f"{row.name} could not be sized. {row.error}")
        elif row.share and row.share.alone.shortfall:
            say(f"{row.name} {row.share.alone.shortfall}.")
        if depth and row.warmth and not row.warmth.conversations:
            say(f"{row.name}: {_warmth_sentence(row.warmth, depth)}")
    say(("`orchestrator fit NAME` has the details and the advice for one.", "dim"))


def _show_shares(answer: "Answer") -> None:
    """Print what each of several models takes, and which to leave out if they do not fit together."""
    cells: list[list[Styled]] = []
    for share in answer.shares:
        part = f"{share.alone.need_mib / (answer.fit.need_mib or 1):.0%}"
        cells.append([share.name, _need(share.alone), part, coloured(share.alone.verdict), _context(share)])
    show_table(("Name", "Needs", "Share", "Alone", "One request gets"), cells)
    say()
    kept = [share.name for share in answer.shares if share.name not in answer.drop]
    if answer.drop and kept:
        say(f"Drop {format_list(answer.drop)} to make room for {format_list(kept)}.")
    elif answer.drop:
        say("None of them is known to fit even alone: `orchestrator fit NAME` has advice for one.")


def _need(judged: "Fit") -> str:
    need = format_range(judged.least_need_mib, judged.need_mib)
    if judged.unknowns:
        return f"at least {need}"
    return need


def _context(share: "Share") -> str:
    """Return the context of one request, for a table."""
    if share.sizing.request_ctx is None:
        return "unknown"
    context = format_count(share.sizing.request_ctx)
    if share.sizing.shares_ctx:
        return f"{context}, shared"
    return context


def _show_request_context(share: "Share") -> None:
    sizing = share.sizing
    if sizing.request_ctx is None:
        say("The context that one request gets is known only once it is loaded.")
        return
    sentence = f"One request gets a context of {format_count(sizing.request_ctx)}"
    slots = share.target.knobs.slots or 1
    if sizing.shares_ctx and sizing.ctx_size:
        sentence += f" at most: requests that run at once share {format_count(sizing.ctx_size)}"
    elif sizing.ctx_size and sizing.request_ctx < sizing.ctx_size <= sizing.request_ctx * slots:
        sentence += f": {slots} slots divide {format_count(sizing.ctx_size)}"
    say(f"{sentence}.")


def _show_warmth(question: "Question", answer: "Answer") -> None:
    """Print how many conversations stay warm on each model, and what would keep one more."""
    if not question.depth:
        return
    for share, warmth in zip(answer.shares, answer.warmth, strict=True):
        label = f"{share.name}: " if len(answer.shares) > 1 else ""
        say(label + _warmth_sentence(warmth, question.depth))
    if more := answer.one_more:
        proviso = f", without {shlex.join(more.take_out)} in extra_args" if more.take_out else ""
        say(f"To keep {more.conversations:,}, set {more.change}{proviso}; {_THEN[more.verdict]}.")


def _warmth_sentence(warmth: "Warmth", depth: int) -> str:
    tokens = f"{format_count(depth)} tokens"
    if warmth.conversations is None:
        return f"How many conversations of {tokens} stay warm is not known: {warmth.reason}."
    if not warmth.conversations:
        return f"It keeps no conversation of {tokens} warm: {warmth.reason}."
    conversations = counted(warmth.conversations, "unrelated conversation")
    return f"It keeps {conversations} of {tokens} warm: {warmth.reason}. {warmth.proviso or ''}".rstrip()


def _show_caveats(judged: "Fit") -> None:
    """Print what the sizes alone do not say about the verdict."""
    for unknown in judged.unknowns:
        say(f"Not counted: {unknown}.")
    for note in judged.notes:
        say(f"Note: {note}.")
    if judged.shortfall or (judged.verdict == "no" and judged.headroom_mib >= 0):
        say(f"It {judged.summary}.")
    pool = judged.pools[0]
    if judged.verdict == "unknown" and pool.is_short_at_the_high_end:
        say("Only the low end of its range fits, and running out of this memory can freeze the box.")
    if judged.verdict != "tight":
        return
    if judged.doubt:
        say(f"It will launch, but may not start: it {judged.doubt}.")
    elif pool.is_short_at_the_high_end:
        say(f"It will launch, but the high end of its range leaves less than {format_mib(pool.floor_mib)} free.")
    else:
        say("It will launch, but the headroom is less than what grows later plus the reserve.")


def _show_advice(advice: "Advice", judged: "Fit", how_to_apply: str) -> None:
    from orchestrator.host.memory import HOST

    if advice.max_ctx:
        outcome = "fits" if advice.max_ctx_verdict == "fits" else "launches, though tight"
        remark = advice.proviso("ctx_size") or how_to_apply
        say(f"Largest context that {outcome}: {format_count(advice.max_ctx)}{remark}.")
    for key, value in advice.keys.items():
        if key in _WHAT_KEYS_DO:
            say(f"{_WHAT_KEYS_DO[key]}: {key} = {value}{advice.proviso(key)}")
    moves_to_the_host = advice.n_cpu_moe is not None or advice.n_gpu_layers is not None
    if moves_to_the_host and all(pool.name != HOST for pool in judged.pools):
        say("The host must have room for the rest, which --host-memory SIZE checks.")
    if advice.decode_ceiling_tps:
        ceiling = f"{advice.decode_ceiling_tps:,.1f} tokens/s"
        if advice.assumed_host_gb_s:
            ceiling += f", if the host reads its share at {advice.assumed_host_gb_s:g} GB/s"
        say(f"Memory bandwidth limits decoding to {ceiling}. Real speed is lower.")


def _show_alternatives(heading: str, alternatives: list["Option"]) -> None:
    if not alternatives:
        return
    rows: list[list[Styled]] = []
    for alternative in alternatives:
        sizes = (alternative.weights_mib, alternative.kv_mib, alternative.headroom_mib)
        rows.append([alternative.name, *map(format_mib, sizes), coloured(alternative.verdict)])
    say()
    show_table((heading, "Weights", "KV cache", "Headroom", "Verdict"), rows)


def _show_how_to_add(answer: "Answer", project: "Project", assignments: list[str], names_the_registry: bool) -> None:
    """Print what was assumed about weights that are not in the registry, and the command that would add them."""
    from orchestrator.app.fit import options_of_add
    from orchestrator.app.new_entry import NO_ENTRY

    for share in answer.shares:
        target = share.target
        if target.entry.where != NO_ENTRY:
            continue
        ctx_size = target.knobs.ctx_size
        context = f"a context of {format_count(ctx_size)}" if ctx_size else "the model's own context"
        say(f"\nSized for the engine {target.entry.engine_spec.name}, with {context}; --ctx and --set change that.")
        if answer.recommended and share is answer.shares[0]:
            reason = "the largest that fits, up to 8 bits" if answer.fit.verdict == "fits" else "though it is tight"
            say("Recommended: ", (answer.recommended, "bold"), f", {reason}.")
        if not answer.fit.passed:
            continue
        words = options_of_add(project.registry, target, assignments)
        if names_the_registry:
            words += ["--registry", str(project.path)]
        if project.packaged:
            say("There is no registry here to add it to yet: `orchestrator init` writes one.")
        say(f"Next: orchestrator add NAME {shlex.join(words)}")


def _row_json(row: "Row") -> JsonObject:
    if row.share is None:
        error = row.error.as_dict() if row.error else None
        return {"name": row.name, "verdict": "unknown", "request_ctx": None, **_warmth_json(None), "error": error}
    return _share_json(row.share, row.warmth) | {"error": None}


def _share_json(share: "Share", warmth: "Warmth | None") -> JsonObject:
    return {
        "name": share.name,
        **fit_json(share.alone),
        "request_ctx": share.sizing.request_ctx,
        **_warmth_json(warmth),
    }


def _warmth_json(warmth: "Warmth | None") -> JsonObject:
    return {
        "warm_conversations": warmth and warmth.conversations,
        "warm_reason": warmth and warmth.reason,
        "conversation_mib": warmth and warmth.conversation_mib,
    }


def _one_more_json(more: "OneMore") -> JsonObject:
    return {
        "set": more.change.keys,
        "extra_args": list(more.change.words),
        "take_out": more.take_out,
        "warm_conversations": more.conversations,
        "verdict": more.verdict,
    }


def _answer_json(question: "Question", answer: "Answer") -> JsonObject:
    advice = answer.advice
    return {
        **fit_json(answer.fit),
        "request_ctx": answer.shares[0].sizing.request_ctx if len(answer.shares) == 1 else None,
        "depth": question.depth,
        **_warmth_json(answer.warmth[0] if len(answer.warmth) == 1 else None),
        "one_more": answer.one_more and _one_more_json(answer.one_more),
        "models": [_share_json(share, warmth) for share, warmth in zip_longest(answer.shares, answer.warmth)],
        "drop": answer.drop,
        "max_ctx": advice.max_ctx,
        "max_ctx_verdict": advice.max_ctx_verdict,
        "kv_types": [_alternative_json(kv_type) for kv_type in advice.kv_types],
        "cache_ram_mib": advice.cache_ram_mib,
        "n_parallel": advice.n_parallel,
        "n_cpu_moe": advice.n_cpu_moe,
        "n_gpu_layers": advice.n_gpu_layers,
        "decode_ceiling_tps": advice.decode_ceiling_tps,
        "assumed_host_gb_s": advice.assumed_host_gb_s,
        "take_out": advice.take_out,
        "quants": [_alternative_json(quant) for quant in answer.quants],
        "recommended": answer.recommended,
        "applied_ctx": answer.applied_ctx,
        "set": _overrides_in(question),
    }


def _alternative_json(alternative: "Option") -> JsonObject:
    return {
        "name": alternative.name,
        "verdict": alternative.verdict,
        "headroom_mib": alternative.headroom_mib,
        "weights_mib": alternative.weights_mib,
        "kv_mib": alternative.kv_mib,
        "file": alternative.file,
    }
