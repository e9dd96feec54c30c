"""The check that asks the user's own cases."""

from orchestrator.endpoint.reply import Exchange
from orchestrator.errors import Refused
from orchestrator.measure.gate.evidence import Asker, Finding, pass_if
from orchestrator.measure.suites.own_cases import OwnCases
from orchestrator.measure.suites.suite import Miss, ask_case

_FAILURES_SHOWN = 5


def suite(asker: Asker) -> Finding:
    """Check that enough of the user's own cases are met. The floor excuses wrong answers, and nothing else."""
    evidence = asker.evidence
    if not evidence.settings.suites:
        return Finding("skipped", "no suite was given", "Name a file with --suite or gate.suites.")

    own_cases = OwnCases(evidence.settings)
    try:
        documents = own_cases.documents(asker.client, evidence.facts.ctx_per_slot, asker.progress, for_gate=True)
    except Refused as refusal:
        return Finding("fail", refusal.message, refusal.hint)

    evidence.suite_cases.update({document.name: False for document in documents})
    failed_requests = []
    wrong_answers = []
    asked = 0
    for document in documents:
        (case,) = document.cases
        asker.working(f"case {case.label}", asked, len(documents))
        row = ask_case(asker.client, document, case, evidence.settings, warm=False)
        asked += 1
        asker.keep(Exchange("suite", case.request, row.reply))
        evidence.suite_cases[case.id] = row.score == "correct"
        if row.reply.error:
            failed_requests.append(Miss.of(case, row))
        elif row.score != "correct":
            wrong_answers.append(Miss.of(case, row))
        if row.reply.server_is_gone:
            break

    evidence.suite_failures += failed_requests + wrong_answers

    met = sum(evidence.suite_cases.values())
    score = met / len(documents)
    floor = evidence.settings.min_suite_score
    summary = (
        f"{met} of {len(documents)} cases of {own_cases.corpus} are met "
        f"(score: {_percentage(score)}, floor: {_percentage(floor)})"
    )
    listed = _listed(evidence.suite_failures)
    if not failed_requests:
        return pass_if(score >= floor, summary + listed, "To accept this score, lower gate.min_suite_score.")

    summary += f"; requests that failed: {len(failed_requests)}"
    if asked < len(documents):
        summary += f"; never asked, since the server stopped answering: {len(documents) - asked}"
    return Finding("fail", summary + listed, "No floor excuses a failed request. Read its error and the server's log.")


def _percentage(share: float) -> str:
    """Return a share with enough digits that 199 of 200 does not look like all."""
    return f"{share * 100:.4g}%"


def _listed(failures: list[Miss]) -> str:
    """Return the first few failures, each starting on a new line."""
    listed = "".join(f"\n{failure}" for failure in failures[:_FAILURES_SHOWN])
    if len(failures) > _FAILURES_SHOWN:
        listed += f"\nand {len(failures) - _FAILURES_SHOWN} more, in gate.json"
    return listed
