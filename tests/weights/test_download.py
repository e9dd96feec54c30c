"""One file from a loopback hub that misbehaves."""

import hashlib
import json
import random
import ssl

import httpx
import pytest
import truststore

from orchestrator.errors import Failure
from orchestrator.progress import SILENT
from orchestrator.units import MIB
from orchestrator.weights.bookkeeping import PartialFile
from orchestrator.weights.hub import download, http_client

CONTENT = random.Random(0).randbytes(18 * MIB + 5)


@pytest.fixture
def fetch(hub, tmp_path):
    (tmp_path / "remote").write_bytes(CONTENT)
    hub.publish("org/m", {"m.bin": tmp_path / "remote"})

    def fetch(**changes):
        known = {"size_bytes": len(CONTENT), "sha256": hashlib.sha256(CONTENT).hexdigest()} | changes
        download(f"{hub.url}/org/m/resolve/main/m.bin", tmp_path / "m.bin", SILENT, **known)
        assert (tmp_path / "m.bin").read_bytes() == CONTENT
        assert not list(tmp_path.glob("*partial*"))

    return fetch


@pytest.fixture
def no_back_off(monkeypatch):
    monkeypatch.setattr("orchestrator.weights.hub._BACK_OFF", lambda _: 0)


@pytest.mark.parametrize("size_bytes", [len(CONTENT), None])
def test_any_number_of_drops_is_survived_while_each_brings_progress(hub, fetch, size_bytes):
    hub.faults = [("cut", 200_000)] * 60
    fetch(size_bytes=size_bytes)
    assert hub.sent_bytes == len(CONTENT)


def test_a_download_that_has_moved_outlasts_an_outage(hub, fetch, no_back_off):
    hub.faults = [("cut", 1000)] + [("cut", 0)] * 30
    fetch(size_bytes=None)


def test_a_server_that_never_sends_anything_is_given_up(hub, fetch, no_back_off):
    hub.faults = [("cut", 0)] * 1000
    with pytest.raises(httpx.TransportError):
        fetch()
    assert len(hub.requests) < 50


def test_retry_after_is_waited_for(hub, fetch):
    hub.faults = ["busy", "busy"]
    fetch(size_bytes=None)
    first, second, third = (at for at, _ in hub.requests)
    assert min(second - first, third - second) >= 1


@pytest.mark.parametrize("faults", [[], [("cut", 5 * MIB)] * 8])
def test_a_server_that_ignores_ranges_still_gives_the_file(hub, fetch, faults):
    hub.ignore_range, hub.faults = True, list(faults)
    fetch()


@pytest.mark.parametrize(("fault", "sha256"), [("long", None), ("flip", hashlib.sha256(CONTENT).hexdigest())])
def test_a_wrong_or_endless_body_is_refused_and_not_kept(hub, fetch, tmp_path, fault, sha256):
    hub.faults = [fault]
    with pytest.raises(Failure) as refusal:
        fetch(sha256=sha256)
    assert refusal.value.cause == "checksum_mismatch"
    assert hub.sent_bytes < len(CONTENT) + 8 * MIB
    assert not list(tmp_path.glob("m.bin*"))


def test_a_reply_that_is_too_long_costs_none_of_the_download(hub, fetch, tmp_path):
    hub.faults = ["long"] * 1000
    with pytest.raises(Failure):
        fetch()
    assert PartialFile(tmp_path / "m.bin.partial", len(CONTENT)).done_bytes > MIB
    hub.faults = ["long"]
    fetch()


@pytest.mark.parametrize(
    "spans",
    [[], [(0, 9, 10)], [(0, 10, 10), (20, 20, 100)], [(0, 60, 100)], [(0, 101, 100)]],
    ids=["none", "short", "gap", "beyond the file", "beyond the span"],
)
def test_a_record_of_spans_that_cannot_be_true_is_not_believed(tmp_path, spans):
    partial = PartialFile(tmp_path / "partial", 100)
    partial.path.write_bytes(bytes(50))
    listed = [dict(zip(("start", "position", "end"), span, strict=True)) for span in spans]
    partial.record_path.write_text(json.dumps({"size_bytes": 100, "spans": listed}))
    assert PartialFile(partial.path, 100).done_bytes == 0


def test_downloads_trust_the_systems_certificates(monkeypatch):
    made = []
    monkeypatch.setattr(httpx, "Client", lambda **options: made.append(options["verify"]))
    http_client()
    assert isinstance(made[0], truststore.SSLContext)
    assert made[0].verify_mode == ssl.CERT_REQUIRED
