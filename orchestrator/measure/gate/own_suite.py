"""The check that asks the user's own cases."""

from orchestrator.endpoint.reply import Exchange
from orchestrator.measure.gate.evidence import Asker, Finding, pass_if
from orchestrator.measure.suites.own_cases import OwnCases
from orchestrator.measure.suites.suite import Miss, ask_case

_FAILURES_SHOWN = 5


def suite(asker: Asker) -> Finding:
    """Check that enough of the user's own cases are met."""
    evidence = asker.evidence
    if not evidence.settings.suites:
        return Finding("skipped", "no suite was given", "Name a file with --suite or gate.suites.")

    own_cases = OwnCases(evidence.settings)
    documents = own_cases.documents(asker.client, evidence.facts.ctx_per_slot, asker.progress, for_gate=True)
    failures = evidence.suite_failures
    for number, document in enumerate(documents):
        (case,) = document.cases
        asker.working(f"case {case.label}", number, len(documents))
        row = ask_case(asker.client, document, case, evidence.settings, warm=False)
        asker.keep(Exchange("suite", case.request, row.reply))
        evidence.suite_cases[case.id] = row.score == "correct"
        if row.score != "correct":
            failures.append(Miss.of(case, row))
        if row.reply.server_is_gone:
            break

    met = sum(evidence.suite_cases.values())
    lines = [f"{met} of {len(documents)} cases of {own_cases.corpus} are met"]
    lines += map(str, failures[:_FAILURES_SHOWN])
    if len(failures) > _FAILURES_SHOWN:
        lines.append(f"and {len(failures) - _FAILURES_SHOWN} more, in gate.json")
    return pass_if(met / len(documents) >= evidence.settings.min_suite_score, "\n".join(lines))
