"""The registry as a TOML file: its syntax, and the line on which each key stands."""

import re
from pathlib import Path
from typing import Any

import tomlkit
from tomlkit.exceptions import ParseError, TOMLKitError

from orchestrator.errors import BadInput
from orchestrator.textfile import read_text_file
from orchestrator.units import MIB

MAX_REGISTRY_BYTES = 1 * MIB

Keys = tuple[str, ...]

_KEY = r"""(?:[\w+-]+|"[^"]*"|'[^']*')"""
_DOTTED = rf"{_KEY}(?:\s*\.\s*{_KEY})*"
_HEADER = re.compile(rf"\s*\[\s*({_DOTTED})\s*\]\s*(?:#.*)?$")
_ASSIGNMENT = re.compile(rf"\s*({_DOTTED})\s*=")
_BACKSLASH_HINT = r"In double quotes a backslash starts an escape. Use single quotes: 'C:\models\new.gguf'"


class Source:
    def __init__(self, path: Path, text: str | None = None) -> None:
        self.path = path
        self.text = read_text_file(path, "registry", MAX_REGISTRY_BYTES).unix_text if text is None else text
        self._lines: dict[Keys, int] = {}
        self._index_lines()

    def parse(self) -> dict[str, Any]:
        try:
            return tomlkit.parse(self.text).unwrap()
        except (TOMLKitError, RecursionError) as error:
            line = error.line if isinstance(error, ParseError) else 1
            text = "".join(self.text.split("\n")[line - 1 : line]).strip()[:200]
            hint = f"Correct the line: {text}"
            if "\\" in text:
                hint = _BACKSLASH_HINT
            elif re.search("[\u201c\u201d\u2018\u2019\u00a0]", text):
                hint = "Retype its curly quotes or no-break spaces as plain ones."
            reason = str(error).rpartition(" at line ")[0] or str(error)
            raise BadInput("bad_toml", f"{self.path}:{line}: this is not valid TOML: {reason}.", hint) from None

    def line(self, keys: Keys) -> int:
        """The line of a key, or of the nearest table around it."""
        return next((self._lines[keys[:n]] for n in range(len(keys), 0, -1) if keys[:n] in self._lines), 1)

    def error(self, keys: Keys, cause: str, message: str, hint: str) -> BadInput:
        return BadInput(cause, f"{self.path}:{self.line(keys)}: {message}", hint)

    def refuse_escapes(self, keys: Keys, text: str) -> None:
        r"""A Windows path such as "D:\new\test.gguf" is valid TOML, with a line feed and a tab in it."""
        if any(character < " " for character in text):
            raise self.error(keys, "bad_value", f"{keys[-1]} holds a control character.", _BACKSLASH_HINT)

    def _index_lines(self) -> None:
        # tomlkit keeps no positions, and reports a duplicate without saying where the first one was.
        table: Keys = ()
        defined: dict[Keys, int] = {}
        in_long_string = False
        for number, line in enumerate(self.text.split("\n"), 1):
            skip = in_long_string
            if not line.lstrip().startswith("#") or in_long_string:
                in_long_string ^= (line.count('"""') + line.count("'''")) % 2 == 1
            header = _HEADER.match(line)
            if skip or not (match := header or _ASSIGNMENT.match(line)):
                continue
            keys = (() if header else table) + tuple(key.strip("\"'") for key in re.findall(_KEY, match[1]))
            table = keys if header else table
            if keys in defined:
                message = f"{self.path}:{number}: {'.'.join(keys)} is already defined on line {defined[keys]}."
                raise BadInput("duplicate", message, "Remove or rename one of them.")
            defined[keys] = number
            for length in range(1, len(keys) + 1):
                self._lines.setdefault(keys[:length], number)
        self._lines |= defined
