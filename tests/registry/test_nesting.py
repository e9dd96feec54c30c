"""Keys and values that are nested without bound are refused as bad input, wherever they are written."""

import pytest

from orchestrator.errors import BadInput

ENTRY = '[models.a]\nfile = "x"\n'
DEEP_VALUES = {
    "a dotted key": "{" + "a." * 30_000 + "a = 1}",
    "lists": "[" * 300 + "]" * 300,
    "more lists than Python can parse": "[" * 5000 + "]" * 5000,
    "tables": "{a = " * 200 + "1" + "}" * 200,
    "tables under dotted keys": ("{" + "a." * 50 + "a = ") * 50 + "1" + "}" * 50,
}
DEEP_LINES = {
    "a name": "[models." + "1." * 1500 + "1]",
    "a name that fills the file": "[models." + "1." * 500_000 + "1]",
    "a quoted name": "[models." + '"a" . ' * 1500 + "a]",
    "a key": "env." + "a." * 1500 + "a = 1",
} | {name: f"env = {value}" for name, value in DEEP_VALUES.items()}


@pytest.mark.parametrize("kind", DEEP_LINES)
def test_deep_nesting_in_a_registry_is_refused_with_its_line(project, kind):
    project.registry_path.write_text(f"{ENTRY}{DEEP_LINES[kind]}\n")
    error = project.error("list", code=2)
    assert error["cause"] == "bad_toml"
    assert "models.toml:3: " in error["message"]
    assert "levels deep" in error["message"]


@pytest.mark.parametrize("kind", DEEP_VALUES)
@pytest.mark.parametrize(("verb", "flag"), [("show", "--set"), ("trial", "--vary")])
def test_deep_nesting_in_an_override_is_refused(project, verb, flag, kind):
    project.registry_path.write_text(ENTRY)
    error = project.error(verb, "a", flag, f"env={DEEP_VALUES[kind]}", code=2)
    assert error["message"] == f"{flag} env: this is nested over 64 levels deep."


def test_an_override_from_python_that_holds_itself_is_refused(project):
    project.registry_path.write_text(ENTRY)
    env = {}
    env["a"] = env
    with pytest.raises(BadInput, match="levels deep"):
        project.target("a", env=env)


def test_the_longest_name_and_dots_in_text_are_not_nesting(project):
    name = "1." * 49 + "1"
    dots = "a." * 1500
    project.registry_path.write_text(f'# {dots}\n[models.{name}]\nfile = "x"\nsystem_prompt = "{dots}"\n')
    assert project.entry(name).system_prompt == dots
