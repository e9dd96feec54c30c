"""10-Ks from the SEC's EDGAR, fetched as its fair-access rules ask."""

import os
import re
import time
from collections.abc import Iterator
from typing import Any

import httpx
import msgspec
from msgspec import Struct
from tenacity import Retrying, retry_if_exception_type, stop_after_attempt, wait_exponential

from orchestrator import settings
from orchestrator.causes import Cause
from orchestrator.errors import BadInput, Failure
from orchestrator.measure.suites.extraction.xbrl import MAX_FILING_BYTES

# By CIK, because a ticker can move to another company.
CIKS = {"AAPL": 320193, "MSFT": 789019, "GS": 886982, "XOM": 34088, "PLTR": 1321655, "WMT": 104169}
CIKS |= {"PG": 80424, "CAT": 18230, "NEE": 753308, "HD": 354950, "INTU": 896878, "STWD": 1465128}
# The gate's two are fixed. For the others the latest 10-K is taken once, and kept.
PINNED_ACCESSIONS = {"AAPL": "0000320193-25-000079", "XOM": "0000034088-26-000045"}

_SECONDS_BETWEEN_REQUESTS = 0.2  # half of the ten a second that EDGAR allows


class Submission(Struct, frozen=True):
    accession: str
    document: str


class _Transient(Exception):
    pass


class Edgar:
    def __init__(self) -> None:
        identity = settings.edgar_user_agent() or ""
        if not (re.fullmatch(r"\S.* \S+@\S+\.\S+", identity.strip()) and identity.isascii()):
            hint = 'Run: export LOCAL_LLM_EDGAR_USER_AGENT="Your Name you@example.com" (in ASCII)'
            raise BadInput(
                Cause.EDGAR_IDENTITY, "EDGAR serves only clients that give a name and an email address.", hint
            )
        self._headers = {"User-Agent": identity.strip()}
        mirror = os.environ.get("LOCAL_LLM_EDGAR_URL")
        self._data_url, self._archive_url = mirror or "https://data.sec.gov", mirror or "https://www.sec.gov"
        self._next_request = 0.0

    def find_10k(self, cik: int, accession: str | None = None) -> Submission:
        for page in self._pages(cik):
            columns = page["form"], page["accessionNumber"], page["primaryDocument"]
            for form, number, document in zip(*columns, strict=False):
                if form == "10-K" and accession in (None, number):
                    return Submission(number, document)
        message = f"EDGAR lists no 10-K {accession or ''} for CIK {cik}."
        raise Failure(Cause.EDGAR_NOT_FOUND, message, "Import a saved copy.")

    def document(self, cik: int, report: Submission) -> bytes:
        folder = report.accession.replace("-", "")
        return self._get(f"{self._archive_url}/Archives/edgar/data/{cik}/{folder}/{report.document}")

    def _pages(self, cik: int) -> Iterator[dict[str, Any]]:
        """A company's lists of filings, newest first. A busy filer's last 10-K is often beyond the first."""
        try:
            filings = msgspec.json.decode(self._get(f"{self._data_url}/submissions/CIK{cik:010}.json"))["filings"]
            yield filings["recent"]
            for older in filings.get("files", []):
                yield msgspec.json.decode(self._get(f"{self._data_url}/submissions/{older['name']}"))
        except (msgspec.DecodeError, KeyError, TypeError):
            message = f"EDGAR's list for CIK {cik} is not in its usual form."
            raise Failure(Cause.EDGAR_FAILED, message, "Try later.") from None

    def _get(self, url: str) -> bytes:
        retry = retry_if_exception_type((httpx.TransportError, _Transient))
        retrying = Retrying(retry=retry, stop=stop_after_attempt(3), wait=wait_exponential(0.5), reraise=True)
        try:
            return retrying(self._once, url)
        except (httpx.HTTPError, _Transient) as error:
            hint = "Check the network, or use saved copies: `orchestrator filings import FILE`."
            raise Failure(Cause.EDGAR_FAILED, f"Cannot fetch {url}.", hint, said=str(error)) from None

    def _once(self, url: str) -> bytes:
        time.sleep(max(self._next_request - time.monotonic(), 0))
        self._next_request = time.monotonic() + _SECONDS_BETWEEN_REQUESTS
        with httpx.stream("GET", url, headers=self._headers, timeout=60, follow_redirects=True) as response:
            if response.status_code in (403, 429):  # never retried: that would only lengthen the block
                hint = "Check LOCAL_LLM_EDGAR_USER_AGENT, then wait ten minutes. What has been fetched is kept."
                raise Failure(
                    Cause.EDGAR_REFUSED, f"EDGAR refused or throttled us (HTTP {response.status_code}).", hint
                )
            if response.status_code == httpx.codes.NOT_FOUND:
                raise Failure(Cause.EDGAR_NOT_FOUND, f"EDGAR has nothing at {url}.", "Import a saved copy.")
            if not response.is_success:
                raise _Transient(f"HTTP {response.status_code}")
            body = bytearray()
            for data in response.iter_bytes():
                body += data
                if len(body) > MAX_FILING_BYTES:
                    break  # whoever reads it refuses it
            return bytes(body)
