"""The verb `eval`: score one model on a whole suite, or several side by side."""

from typing import TYPE_CHECKING, Annotated

from orchestrator.causes import Cause
from orchestrator.cli.options import (
    CommonOptions,
    GateOptions,
    LaunchToMeasure,
    SeveralServers,
    build_request,
    only,
)
from orchestrator.cli.output import print_json, say, show_progress, show_table
from orchestrator.cli.views import JsonObject
from orchestrator.errors import BadInput
from orchestrator.units import counted, format_figure, format_list, format_mib, format_seconds

if TYPE_CHECKING:
    from orchestrator.app.run.record import EntryResult, RunResult
    from orchestrator.measure.scores import Ranking

_HEADINGS = ("Name", "Score", "Cut off", "Errors", "Decode", "Time", "Memory")
_DIFFERENCES_SHOWN = 20


def eval_(
    *,
    servers: SeveralServers,
    gate: Annotated[GateOptions, only("corpus", "prompt_tokens", "max_tokens", "json_schema", "suites", "timeout")],
    launch: LaunchToMeasure,
    common: CommonOptions,
) -> int:
    """Score models on your own cases, or on figures in annual reports.

    Several entries are loaded one after another, and set side by side.

    \b
      orchestrator eval qwen3-8b-nothink --corpus edgar
      orchestrator eval qwen3-8b-nothink --suite cases.jsonl
      orchestrator eval qwen3-8b qwen3-8b-nothink --suite cases.jsonl
    """
    from orchestrator.app import measuring
    from orchestrator.cli.results import report_result

    remote = servers.remote()
    if gate.corpus and gate.suites:
        raise BadInput(Cause.USAGE, "eval scores one suite at a time.", "Give either --corpus or --suite.")
    project = common.open_project()
    request = build_request(*servers.entry_names(project, needs_text=True), remote=remote, launch=launch, gate=gate)
    with show_progress() as progress:
        run = measuring.evaluate(project, request, progress, resume=servers.resume)
    if not servers.gives_a_table(run):
        return report_result(run, common.as_json)

    ranking = measuring.ranking_of(run)
    if common.as_json:
        print_json(_ranking_json(run, ranking))
    else:
        _show_ranking(run, ranking)
    return run.exit_code


def _show_ranking(run: "RunResult", ranking: "Ranking") -> None:
    from orchestrator.cli.results import show_several_ending

    say()
    show_table(_HEADINGS, map(_score_row, run.entries))
    say(("Decode is in tokens/s, and the time is that of all requests.", "dim"))
    _show_differences(ranking)
    say()
    for name, difference in ranking.against_leader.items():
        changes = f"gained {len(difference.gained)} and lost {len(difference.lost)}"
        say(f"{name} against {ranking.leader}: {changes} of {counted(difference.cases, 'case')}, {difference}")
    say((_headline(run, ranking), "bold"))
    show_several_ending(run)


def _score_row(entry: "EntryResult") -> list[str]:
    from orchestrator.reports.cards.material import NOTHING

    scores = entry.steps.get("eval")
    if scores is None:
        return [entry.name] + [NOTHING] * (len(_HEADINGS) - 1)
    return [
        entry.name,
        f"{scores.correct}/{scores.items}",
        str(scores.truncated),
        str(scores.errors),
        format_figure(scores.decode_tps),
        format_seconds(scores.wall_s),
        format_mib(_memory_mib(entry)),
    ]


def _show_differences(ranking: "Ranking") -> None:
    """Print the cases that some entries met and others missed. Names go in the cells, so that any number fit."""
    rows = []
    for case_id, met_by in list(ranking.differences.items())[:_DIFFERENCES_SHOWN]:
        met = [name for name in met_by if met_by[name]]
        missed = [name for name in met_by if met_by[name] is False]
        rows.append((case_id, ", ".join(met), ", ".join(missed)))
    if rows:
        say()
        show_table(("Case", "Met by", "Missed by"), rows)
    if len(ranking.differences) > len(rows):
        say(f"and {len(ranking.differences) - len(rows)} more, which --json lists")


def _headline(run: "RunResult", ranking: "Ranking") -> str:
    if ranking.best:
        return f"{ranking.best} is best: it beats every other entry beyond chance."
    unscored = [entry.name for entry in run.entries if "eval" not in entry.steps]
    if unscored:
        return f"No best is named, since there is no score for {format_list(unscored)}."
    if len(run.entries) == 1:
        return "No best is named, since there is only one entry."
    return "No entry beats every other beyond chance. More cases could tell them apart."


def _ranking_json(run: "RunResult", ranking: "Ranking") -> JsonObject:
    from orchestrator.cli.results import several_json

    def more_keys(entry: "EntryResult") -> JsonObject:
        scores = entry.steps.get("eval")
        return {
            "correct": scores.correct if scores else None,
            "items": scores.items if scores else None,
            "memory_mib": _memory_mib(entry),
            "against_leader": ranking.against_leader.get(entry.name),
        }

    differences = [{"id": case_id, "met": met_by} for case_id, met_by in ranking.differences.items()]
    return {**several_json(run, more_keys), "best": ranking.best, "leader": ranking.leader, "differences": differences}


def _memory_mib(entry: "EntryResult") -> float | None:
    """Return the memory that an entry's load held, or None if it did not load."""
    if entry.launch and entry.launch.observed:
        return entry.launch.memory_mib
    return None
