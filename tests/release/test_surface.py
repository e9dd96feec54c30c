"""What release e939082 offered, and every later one must. Add to `surface.json`; never take from it."""

import json
from pathlib import Path

import pytest

from tests.release import surface

RELEASED = json.loads((Path(__file__).parent / "surface.json").read_text())


def lost(released, current):
    return sorted(set(released) - set(current))


@pytest.mark.parametrize("part", ["verbs_and_flags", "registry_keys", "check_names", "python_names"])
def test_nothing_is_lost(part):
    assert lost(RELEASED[part], getattr(surface, part)()) == []


def test_a_released_call_needs_no_new_argument():
    required = [line for line in surface.python_names() if line.endswith("required)")]
    of_released_calls = [line for line in required if line.partition("(")[0] in RELEASED["python_names"]]
    assert lost(of_released_calls, RELEASED["python_names"]) == []


def test_every_verb_keeps_its_exit_code_and_json_keys(project):
    current = surface.json_keys(project)
    for command, keys in RELEASED["json_keys"].items():
        assert lost(keys.split(), current[command]) == [], command
