"""All that a program can depend on, read off the code as it is now. `surface.json` holds the same of the release."""

import inspect
import json
import sys

import msgspec
import typer

from orchestrator import api, errors
from orchestrator.cli.main import build_app
from orchestrator.measure.gate.checks import NAMES
from orchestrator.registry.schema import EngineSettings, EntrySettings, GateSettings, Sampling, Speculative
from tests.support import fake_engine
from tests.support.filings import annual_report
from tests.support.project import free_port

GRID = "--lengths 512 --streams 1 --repeats 1 --output-tokens 4"
# In order, each with its exit code. RUN stands for the last run directory.
COMMANDS = {
    "list": 0,
    "show fake": 0,
    "doctor": 0,
    "fit fake --box gb10": 0,
    "pull fake": 0,
    "unit fake": 0,
    "serve fake": 0,
    "status --check": 0,
    "log fake": 0,
    "gate fake": 0,
    "eval fake": 0,
    "probe fake --only tools --max-tokens 4": 0,
    "run fake -- PYTHON -c pass": 0,
    f"bench fake {GRID}": 0,
    "compare RUN RUN": 0,
    "bench --dry-run": 0,
    "smoke fake --dry-run": 0,
    f"smoke fake --full {GRID}": 0,
    "card fake --diff": 0,
    "smoke fake --detach": 0,
    "stop": 0,
    f"bench thinks {GRID}": 1,
    "smoke crashes": 3,
    "status": 0,
    "filings import report.htm": 0,
    "add new --repo org/new:Q4_K_M": 0,
    "init --registry other.toml": 0,
    "show absent": 2,
}


def verbs_and_flags():
    found = []
    root = typer.main.get_command(build_app())
    for verb, command in {"": root, **root.commands}.items():
        for parameter in command.params:
            is_option = parameter.param_type_name == "option"
            for spelling in [*parameter.opts, *parameter.secondary_opts] if is_option else [parameter.metavar]:
                takes = "nothing" if getattr(parameter, "is_flag", False) else "a value"
                found.append(f"{verb} {spelling} takes {takes}, default {parameter.default}")
                choices = getattr(parameter.type, "choices", None) or (parameter.metavar or "").split("|")
                found += [f"{verb} {spelling} {choice}" for choice in choices]
    return found


def registry_keys():
    found = []
    tables = {"": EntrySettings, "gate.": GateSettings, "sampling.": Sampling, "speculative.": Speculative}
    for prefix, table in (tables | {"engines.": EngineSettings}).items():
        for key, default in msgspec.to_builtins(table()).items():
            if f"{key}." not in tables:
                found.append(f"{prefix}{key} = {json.dumps(default)}")
    return found


def check_names():
    return NAMES


def python_names():
    """Each function's parameters, and each class's bases and members."""
    own_errors = [name for name, value in vars(errors).items() if getattr(value, "__module__", "") == errors.__name__]
    found = []
    for module, names in ((api, api.__all__), (errors, own_errors)):
        for name in names:
            found += _described(f"{module.__name__}.{name}", getattr(module, name))
    return found


def _described(name, value):
    found = [name]
    # A Served is handed to a program, which never makes one.
    if inspect.isfunction(value) or (inspect.isclass(value) and value is not api.Served):
        found += [f"{name}({parameter})" for parameter in _parameters(value)]
    if inspect.isclass(value):
        found += [f"{name} is a {base.__name__}" for base in value.__mro__[1:] if issubclass(base, Exception)]
        for member in dir(value):
            if not member.startswith("_") and member not in dir(Exception):
                found += _described(f"{name}.{member}", getattr(value, member))
    elif isinstance(value, int):
        found.append(f"{name} = {value}")
    return found


def _parameters(function):
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        place = "keyword" if parameter.kind is parameter.KEYWORD_ONLY else f"position {position}"
        default = parameter.default
        if default is parameter.empty:
            yield f"{parameter.name}, {place}, required"
        elif isinstance(default, str | int | float | None):
            yield f"{parameter.name}, {place}, default {default!r}"
        else:
            yield f"{parameter.name}, {place}, optional"


def json_keys(project):
    """The keys of each command's JSON, such as `models.gate.passed`."""
    fake_engine.install(project)
    project.model("thinks", extends="fake", reasoning="on", port=free_port())
    project.model("crashes", extends="fake", env={"FAULT": "crash"}, port=free_port())
    (project.path / "report.htm").write_bytes(annual_report())
    found, placeholders = {}, {"PYTHON": sys.executable}
    for command, exit_code in COMMANDS.items():
        answer = project.json(*(placeholders.get(word, word) for word in command.split()), code=exit_code)
        placeholders["RUN"] = answer.get("run_dir")
        found[command] = [path.replace(" ", "_") for path in _key_paths(answer)]
    return found


def _key_paths(value, prefix=""):
    if isinstance(value, list):
        return {path for item in value for path in _key_paths(item, prefix)}
    if not isinstance(value, dict) or prefix.endswith("env."):  # its keys are the machine's variables
        return set()
    return {path for key, item in value.items() for path in {prefix + key, *_key_paths(item, f"{prefix}{key}.")}}
