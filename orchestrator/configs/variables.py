"""The variables in other tools' files: filling them in, and reading the files that hold them.

A secret is never filled in. It becomes a `VARIABLE_REFERENCE`, which names its variable.
"""

import os
import re
from collections import ChainMap
from collections.abc import Mapping
from pathlib import Path

from orchestrator.configs.original import VARIABLE_REFERENCE, require_short, substitute
from orchestrator.engines.flags import not_importable
from orchestrator.files import read_text_file
from orchestrator.secrets import is_secret
from orchestrator.units import MIB

_ENDS_IN_A_KEY_FLAG = re.compile(r"""(?:api.key|hf.token|-hft)[\s="']*$""", re.IGNORECASE)
_PLAIN_VARIABLE = re.compile(r"\$(?:([A-Za-z_]\w*)|\{([A-Za-z_]\w*)\})", re.ASCII)
_VARIABLE_WITH_A_WORD = re.compile(r"\$\{([A-Za-z_]\w*)(:?)([-+?])", re.ASCII)  # such as ${NAME:-word}
_MAX_NESTING = 20
_LINE_OF_A_FILE = re.compile(
    r"""
    [ \t]* (?:export[ \t]+)? (?P<name> [A-Za-z_][\w.-]* ) [ \t]* = [ \t]*
    (?:
        (?: '(?P<single> [^']* )' | "(?P<double> (?: \\. | [^"\\] )* )" ) [ \t]* (?: \#[^\n]* )? (?= \n | \Z )
        | (?P<bare> (?: \\\n | [^\n] )* )
    )
    | [ \t]* (?: [\#;][^\n]* | [A-Za-z_]\w*[ \t]* )? (?= \n | \Z )  # a comment, a name with no value, or nothing
    """,
    re.VERBOSE | re.DOTALL,
)
_COMPOSE_ESCAPES = {"n": "\n", "r": "\r", "t": "\t", '"': '"', "\\": "\\", "$": "$$"}


def value_of_variable(name: str, variables: Mapping[str, str], text_before: str = "") -> str:
    """Return the value of a variable, or a reference to it if it is a secret. Raise if it is not set."""
    if _stays_a_reference(name, variables.get(name, ""), text_before):
        return f"${{env.{name}}}"
    if name not in variables:
        raise not_importable(f"it uses the variable {name}, which is not set", "Set it, or write its value there.")
    return variables[name]


def expand_variables(text: str, pattern: re.Pattern[str] = VARIABLE_REFERENCE) -> str:
    """Fill in the variables that `pattern` finds from our own environment."""

    def value_of(match: re.Match[str]) -> str:
        return value_of_variable(match[match.lastindex or 0], os.environ, _text_before(text, match.start()))

    return substitute(pattern, value_of, text)


def interpolate(text: str, variables: Mapping[str, str]) -> str:
    """Fill in variables as compose does. That is as a shell does in double quotes, except that $$ is a dollar sign."""
    result = ""
    position = 0
    while (dollar := text.find("$", position)) >= 0:
        result += text[position:dollar]
        if text.startswith("$$", dollar):
            value, position = "$", dollar + 2
        else:
            value, position = expansion_at(text, dollar, variables) or ("$", dollar + 1)
        result += value
        require_short(result)
    return result + text[position:]


def expansion_at(text: str, start: int, variables: Mapping[str, str]) -> tuple[str, int] | None:
    """Return the value of the $NAME, ${NAME} or ${NAME:-word} that starts here, and its end. None if there is none."""
    text_before = _text_before(text, start)
    if plain := _PLAIN_VARIABLE.match(text, start):
        return value_of_variable(plain[1] or plain[2], variables, text_before), plain.end()
    opening = _VARIABLE_WITH_A_WORD.match(text, start)
    if opening is None:
        return None

    name, colon, operator = opening.groups()
    end = _closing_brace(text, opening.end())
    word = text[opening.end() : end]
    is_set = bool(variables.get(name)) if colon else name in variables
    if operator == "+":
        value = interpolate(word, variables) if is_set else ""
    elif is_set or operator == "?":
        value = value_of_variable(name, variables, text_before)
    else:
        value = interpolate(word, variables)
        if value:  # the default of a secret is one too
            value = value_of_variable(name, {name: value}, text_before)
    return value, end + 1


def read_compose_variables(path: Path, outer: dict[str, str]) -> dict[str, str]:
    """Return the variables of a `.env` or an `env_file`. Its values may use `outer`, and its own earlier lines."""
    found: dict[str, str] = {}
    for line in _assignments_in(path):
        if line["single"] is not None:
            found[line["name"]] = line["single"]
            continue
        if line["double"] is not None:
            text = re.sub(r"\\(.)", lambda escape: _COMPOSE_ESCAPES.get(escape[1], escape[0]), line["double"])
        else:
            text = line["bare"].partition(" #")[0].rstrip()
        if not is_secret(line["name"], text):  # a password with a $ in it is no reason to refuse the file
            text = interpolate(text, ChainMap(outer, found))
        found[line["name"]] = text
    return found


def read_systemd_variables(path: Path) -> dict[str, str]:
    """Return the variables of an `EnvironmentFile`, in which $ and a # after the value mean nothing."""
    found = {}
    for line in _assignments_in(path):
        if line[0].split()[0] == "export":  # systemd ignores such a line
            continue
        if line["single"] is not None:
            value = line["single"]
        elif line["double"] is not None:
            value = re.sub(r'\\(?:\n|([$`"\\]))', r"\1", line["double"])
        else:
            value = re.sub(r"\\(?:\n|(.))", r"\1", line["bare"].rstrip())
        found[line["name"]] = value
    return found


def _assignments_in(path: Path) -> list[re.Match[str]]:
    """Return the lines of a file that set a variable. An error names a bad line by its number, as it may be secret."""
    if not os.path.isfile(path):  # noqa: PTH113 - Path's raises on a long name
        raise not_importable(f"its variables are in {path}, which is not a file here", "Copy that file too.")
    text = read_text_file(path, "file of variables", MIB).unix_text
    assignments = []
    position = 0
    while position < len(text):
        line = _LINE_OF_A_FILE.match(text, position)
        if line is None:
            number = text.count("\n", 0, position) + 1
            raise not_importable(f"line {number} of {path} is not NAME=VALUE", "Correct it.")
        if line["name"]:
            assignments.append(line)
        position = line.end() + 1
    return assignments


def _stays_a_reference(name: str, value: str, text_before: str) -> bool:
    if _ENDS_IN_A_KEY_FLAG.search(text_before):
        return True
    # Flags with a key among them are filled in, since the key is then taken out with its flag.
    holds_flags = value.lstrip().startswith("-") and not is_secret(name)
    return is_secret(name, value) and not holds_flags


def _text_before(text: str, position: int) -> str:
    return text[max(position - 40, 0) : position]


def _closing_brace(text: str, start: int) -> int:
    """Return the position of the brace that closes the one which is open at `start`."""
    depth = 1
    for brace in re.compile(r"[{}]").finditer(text, start):
        depth += 1 if brace[0] == "{" else -1
        if depth == 0:
            return brace.start()
        if depth > _MAX_NESTING:
            raise not_importable(f"its variables are nested over {_MAX_NESTING} deep")
    raise not_importable("it has a ${ that is never closed")
