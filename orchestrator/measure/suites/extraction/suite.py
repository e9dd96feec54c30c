"""Filings as a suite: each is fitted into the server's context, with a case for each of its figures."""

from orchestrator.endpoint.client import Client
from orchestrator.endpoint.tokens import TokenCounter
from orchestrator.measure.suites.extraction import builtin
from orchestrator.measure.suites.extraction.corpus import real_filings
from orchestrator.measure.suites.extraction.items import Filing, Item
from orchestrator.measure.suites.numbers import NumberScorer
from orchestrator.measure.suites.suite import Case, Document, Mode, Suite, fresh_line
from orchestrator.progress import Progress

_INSTRUCTIONS = (
    "Read this report, then answer the question after it. Give one number, in full: not in thousands or millions."
)
_TEMPLATE_AND_QUESTION_TOKENS = 96


class Extraction(Suite):
    name = "extract-full"

    def fetch(self, progress: Progress, *, for_gate: bool) -> None:
        if self.settings.corpus != "builtin":
            real_filings(self.settings.corpus, for_gate, progress)

    def documents(self, client: Client, context: int | None, progress: Progress, *, for_gate: bool) -> list[Document]:
        settings, counter = self.settings, TokenCounter(client)
        opening = f"{client.endpoint.system_prompt or ''} {fresh_line()}\n{_INSTRUCTIONS}"
        overhead = _TEMPLATE_AND_QUESTION_TOKENS + counter.count(opening)
        context = context or 2**31
        room = context - min(settings.max_tokens, context // 4) - overhead  # the answer gets at most a quarter

        def padded(company: builtin.Company) -> Filing:
            prompt_tokens = settings.prompt_tokens or company.real_filing_tokens
            wanted = prompt_tokens - overhead + _TEMPLATE_AND_QUESTION_TOKENS // 2
            return company.filing(counter.longest_within(lambda size: company.filing(size).text, min(wanted, room)))

        def fitted(filing: Filing) -> Document:
            mode: Mode = "full"
            text, tokens = filing.text, counter.count(filing.text)
            if tokens > room:
                text = filing.statements or filing.text
                tokens = counter.count(text)
                mode = "section" if tokens <= room else "too_long"
            items = filing.gate_items if for_gate else filing.suite_items
            return Document(
                name=filing.ticker,
                text=f"{_INSTRUCTIONS}\n\n{text}",
                cases=[_case(filing, item) for item in items],
                max_tokens=min(settings.max_tokens, max(context - tokens - overhead, 1)),
                mode=mode,
            )

        if settings.corpus == "builtin":
            return [fitted(padded(company)) for company in builtin.COMPANIES]
        return [fitted(filing) for filing in real_filings(settings.corpus, for_gate, progress)]


def _case(filing: Filing, item: Item) -> Case:
    question = f"{filing.question(item)} Reply with the number only."
    label = f"{filing.ticker} {item.figure}"
    return Case(id=filing.id_of(item), label=label, question=question, expected=item.value, scorer=NumberScorer())
