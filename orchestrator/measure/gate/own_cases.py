"""The user's own cases, every one of which must be met."""

from orchestrator.endpoint.reply import Exchange
from orchestrator.measure.gate.asker import Asker
from orchestrator.measure.gate.evidence import Finding
from orchestrator.measure.suites.asking import Miss, ask
from orchestrator.measure.suites.own.suite import OwnCases

_FAILURES_SHOWN = 5


def suite(asker: Asker) -> Finding:
    evidence, met = asker.evidence, 0
    if not evidence.settings.suites:
        return Finding("skipped", "none is given", "Name a file with --suite or gate.suites.")
    own = OwnCases(evidence.settings)
    documents = own.documents(asker.client, evidence.facts.ctx_per_slot, asker.progress, for_gate=True)
    for number, document in enumerate(documents):
        (case,) = document.cases
        asker.working(f"case {case.label}", number, len(documents))
        row = ask(asker.client, document, case, evidence.settings, warm=False)
        asker.keep(Exchange("suite", case.request, row.reply))
        if row.score == "correct":
            met += 1
        else:
            evidence.suite_failures.append(Miss.of(case, row))
        if row.reply.server_is_gone:
            break
    lines = [f"{met} of {len(documents)} cases of {own.corpus} are met", *evidence.suite_failures[:_FAILURES_SHOWN]]
    if len(evidence.suite_failures) > _FAILURES_SHOWN:
        lines.append(f"and {len(evidence.suite_failures) - _FAILURES_SHOWN} more, in gate.json")
    return Finding("fail" if evidence.suite_failures else "pass", "\n".join(map(str, lines)))
