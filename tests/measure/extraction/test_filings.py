import json
import time
from itertools import pairwise

import pytest

from orchestrator.errors import BadInput, OrchestratorError
from orchestrator.measure.suites.edgar import PINNED_ACCESSIONS, Edgar, read_filing
from orchestrator.measure.suites.filings import COMPANIES, fetch_filings, stored_filings
from orchestrator.progress import SILENT
from tests.support.filings import annual_report
from tests.support.http import Files
from tests.support.project import reference


def values(filing):
    return {item.figure: item.value for item in filing.suite_items}


def test_true_values_come_from_the_whole_companys_year_at_the_best_precision():
    filing = read_filing(annual_report(filler_paragraphs=50), "x.htm")
    assert values(filing) == {
        "Revenues": 1200e6,
        "NetIncomeLoss": -45e6,
        "CashAndCashEquivalentsAtCarryingValue": 9037e6,
    }
    assert "\nRevenue | $1,200\nNet loss | $(45)\n" in filing.text
    assert "HIDDEN" not in filing.text
    assert "(in millions)" in filing.statements
    assert filing.statements.endswith("Cash | $9,037")
    assert len(filing.statements) < len(filing.text) / 5


@pytest.mark.parametrize(
    ("data", "message"),
    [(annual_report(form="10-Q"), "is a 10-Q"), (b"<html>403</html>", "not an inline"), (b"", "not an inline")],
    ids=["10-Q", "error page", "empty"],
)
def test_what_is_not_a_10k_is_refused(data, message):
    with pytest.raises(BadInput, match=message):
        read_filing(data, "x.htm")


def test_a_filing_over_the_limit_is_refused(project):
    with (project.path / "x.htm").open("wb") as file:
        file.truncate(2**30)
    assert project.error("filings", "import", "x.htm", code=2)["cause"] == "too_large"


def test_the_real_filings_give_their_figures():
    listed = json.loads(reference("filings/figures.json").read_text())
    builtin = {f"{company.ticker}-{company.period_end}": company.filing() for company in COMPANIES}
    checked = 0
    for name, want in listed.items():
        if want["file"].endswith(".htm") or name in builtin:
            filing = builtin.get(name) or read_filing((reference("filings") / want["file"]).read_bytes(), name)
            assert filing.ticker == want["ticker"]
            assert filing.period_end == want["period_end"]
            assert values(filing) == {figure: found["value"] for figure, found in want["figures"].items() if found}
            for found in filter(None, want["figures"].values()):
                assert found.get("printed", "") in filing.statements, (name, found)
            checked += 1
    assert checked == 7


def test_the_gate_asks_eleven_of_each_company():
    assert [len(company.filing().gate_items) for company in COMPANIES] == [11, 11]


@pytest.fixture
def edgar(monkeypatch):
    server = Files({})
    monkeypatch.setenv("LOCAL_LLM_EDGAR_URL", server.url)
    monkeypatch.setenv("LOCAL_LLM_EDGAR_USER_AGENT", "Test Suite test@example.com")
    yield server
    server.close()


def page(*filings):
    return dict(zip(("form", "accessionNumber", "primaryDocument"), zip(*filings, strict=True), strict=True))


def test_a_pinned_10k_is_found_on_a_later_page_politely_and_kept(edgar, monkeypatch):
    pinned, waits = PINNED_ACCESSIONS["XOM"], []
    edgar.files |= {
        "/submissions/CIK0000034088.json": {
            "filings": {
                "recent": page(("10-K", "newer", "n.htm"), ("8-K", "x", "x.htm")),
                "files": [{"name": "p1.json"}],
            }
        },
        "/submissions/p1.json": page(("10-K/A", "amended", "a.htm"), ("10-K", pinned, "xom.htm")),
        f"/Archives/edgar/data/34088/{pinned.replace('-', '')}/xom.htm": annual_report("XOM"),
    }
    handle = edgar.handle
    monkeypatch.setattr(edgar, "handle", lambda request: (waits.append(time.monotonic()), handle(request)))
    assert fetch_filings(["xom"], SILENT)[0].accession == pinned
    assert {request.headers["User-Agent"] for request in edgar.requests} == {"Test Suite test@example.com"}
    assert all(later - earlier > 0.02 for earlier, later in pairwise(waits))
    assert fetch_filings(["XOM"], SILENT) == stored_filings("edgar")
    assert len(edgar.requests) == 3
    assert stored_filings("imported") == []


@pytest.mark.parametrize(
    ("status", "cause", "tries"),
    [(403, "edgar_refused", 1), (429, "edgar_refused", 1), (404, "edgar_not_found", 1), (503, "edgar_failed", 3)],
)
def test_a_refusal_is_explained_and_not_hammered(edgar, status, cause, tries):
    edgar.files["/submissions/CIK0000320193.json"] = status
    with pytest.raises(OrchestratorError) as raised:
        fetch_filings(["AAPL"], SILENT)
    assert raised.value.cause == cause
    assert len(edgar.requests) == tries


def test_nothing_is_asked_without_an_identity(edgar, monkeypatch):
    monkeypatch.setenv("LOCAL_LLM_EDGAR_USER_AGENT", "python")
    with pytest.raises(BadInput, match="name and an email"):
        fetch_filings(["AAPL"], SILENT)
    assert edgar.requests == []


def test_the_recorded_replies(edgar):
    for path in reference("filings/api").glob("*submissions*"):
        edgar.files[f"/submissions/{path.name.removeprefix('submissions-')}"] = path.read_bytes()
    assert Edgar().find_10k(320193, PINNED_ACCESSIONS["AAPL"]).document == "aapl-20250927.htm"
    assert Edgar().find_10k(789019).document.startswith("msft-")
    older = json.loads(reference("filings/api/CIK0001318605-submissions-001.json").read_text())
    accession = older["accessionNumber"][older["form"].index("10-K")]
    assert Edgar().find_10k(1318605, accession).accession == accession
