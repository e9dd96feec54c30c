"""What the tests on real clients rest on. No client is run here."""

import socket

import pytest

from orchestrator.measure.clients.profile import load_profile
from tests.support.drift import drift
from tests.support.real_clients import RealClient


def test_no_client_runs_where_there_is_a_network(tmp_path, monkeypatch):
    monkeypatch.setattr(socket, "if_nameindex", lambda: [(1, "lo"), (2, "eth0")])
    with pytest.raises(pytest.fail.Exception, match="network namespace"):
        RealClient("pi", tmp_path).do_task({})


@pytest.mark.parametrize(
    ("aspect", "change"),
    [
        ("roles", lambda body: body["messages"][0].update(role="system")),
        ("block types", lambda body: body["messages"][1]["content"].append({"type": "image_url"})),
        ("fields", lambda body: body.update(seed=1)),
        ("tools", lambda body: body["tools"][0].update(type="custom")),
        ("tools", lambda body: body["tools"].pop()),
        ("size", lambda body: body["messages"][0].update(content="word " * 2000)),
    ],
)
def test_each_kind_of_drift_is_reported(aspect, change):
    profile = load_profile("pi")
    bodies = [request.fields for request in profile.requests()[:2]]
    assert drift(profile, bodies) == []
    change(bodies[1])
    (line,) = drift(profile, bodies)
    assert line.startswith(f"turn 2, {aspect}:")
