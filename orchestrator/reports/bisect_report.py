"""A bisection, written as an issue for the engine's own tracker."""

import shlex

from orchestrator.measure.tuning.results import BisectResult
from orchestrator.reports.cards.material import NOTHING
from orchestrator.reports.document import Block, Bullets, Code, Document, Facts, Heading, Table, setup_facts
from orchestrator.reports.privacy import public
from orchestrator.units import counted, figure, listed


def headline(found: BisectResult) -> str:
    good, bad = found.last_good, found.first_bad
    story = {True: f"It broke between {good} and {bad}.", False: f"It was fixed between {bad} and {good}."}
    text = f"Last good: {good}. First bad: {bad}."
    if found.bad_is_newer is not None:
        text += f" {story[found.bad_is_newer]}"
    if found.untested:
        text += f" The change may be in {listed(found.untested)}, which could not be installed."
    return text


def table(found: BisectResult) -> Table:
    """In the order in which they were tried."""
    columns = {"Build": [step.build for step in found.steps], "Verdict": [step.verdict for step in found.steps]}
    if any(step.kl is not None for step in found.steps):
        columns["KL"] = [NOTHING if step.kl is None else figure(step.kl, ".4f") for step in found.steps]
    if goal := found.goal:
        columns[goal.in_words.capitalize()] = [
            goal.show(step.figure) if step.figure else NOTHING for step in found.steps
        ]
    return Table(tuple(columns), [list(row) for row in zip(*columns.values(), strict=True)])


def document(found: BisectResult, log_lines: list[str]) -> Document:
    good, bad = found.step_of(found.last_good), found.step_of(found.first_bad)
    neighbours = {"Good": good.pin or good.build, "Bad": bad.pin or bad.build, "What goes wrong": bad.reason or ""}
    blocks: list[Block] = [headline(found), Facts(neighbours), Heading("To reproduce")]
    blocks += [Code(shlex.join(map(public, bad.command or good.command))), f"Each build was tested for {found.test}."]
    if log_lines:
        blocks += [Heading("The end of the bad build's log"), Code("\n".join(log_lines))]
    blocks += [Heading("The set-up, at the good end"), setup_facts(found.date, found.setup)]
    tried = f"{len(found.steps)} of {counted(found.builds, 'build')} were tried, in this order."
    blocks += [Heading("Builds"), tried, table(found), Bullets(found.notes)]
    return Document(f"{found.name}: good on {found.last_good}, bad on {found.first_bad}", blocks)
