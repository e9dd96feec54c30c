"""The registry as a TOML file: its syntax, and the line on which each key stands."""

import re
import tomllib
from pathlib import Path
from typing import Any

from orchestrator.causes import Cause
from orchestrator.errors import BadInput
from orchestrator.settings import DATA_DIR
from orchestrator.textfile import read_text_file
from orchestrator.units import MIB

MAX_REGISTRY_BYTES = 1 * MIB

Keys = tuple[str, ...]

_KEY = r"""(?:[\w+-]+|"[^"]*"|'[^']*')"""
_DOTTED = rf"{_KEY}(?:\s*\.\s*{_KEY})*"
_HEADER = re.compile(rf"\s*\[\s*({_DOTTED})\s*\]\s*(?:#.*)?$")
_ASSIGNMENT = re.compile(rf"\s*({_DOTTED})\s*=")
# An unclosed string runs to the end of its line or of the file, so that a broken file is scanned only once.
_STRING_OR_COMMENT = re.compile(
    r'''"""(?:\\.|[^\\"]|"(?!""))*+"{0,5}|"(?:\\.|[^"\\\n])*+"?|'''
    r"""'''(?:[^']|'(?!''))*+'{0,5}|'[^'\n]*+'?|#.*?$""",
    re.DOTALL | re.MULTILINE,
)
BACKSLASH_HINT = r"In double quotes a backslash starts an escape. Use single quotes: 'C:\models\new.gguf'"


def packaged_registry(halo: bool) -> Path:
    name = "models.halo.toml" if halo else "models.toml"
    # A wheel carries the repository's two registries as package data.
    return next(path for path in (DATA_DIR / name, DATA_DIR.parents[1] / name) if path.exists())


def comments_in(text: str) -> list[re.Match[str]]:
    return [found for found in _STRING_OR_COMMENT.finditer(text) if found[0].startswith("#")]


def _without_long_strings(text: str) -> str:
    """Return the text with only the line ends of each multi-line string, whose lines could pass for keys."""
    return _STRING_OR_COMMENT.sub(lambda found: "\n" * found[0].count("\n") or found[0], text)


class Source:
    def __init__(self, path: Path, text: str | None = None) -> None:
        self.path = path
        self.text = read_text_file(path, "registry", MAX_REGISTRY_BYTES).unix_text if text is None else text
        self._duplicate: str | None = None
        self._lines: dict[Keys, int] = {}
        self._index_lines()

    def parse(self) -> dict[str, Any]:
        try:
            return tomllib.loads(self.text)
        except (ValueError, RecursionError):
            return self._parse_with_tomlkit()

    def _parse_with_tomlkit(self) -> dict[str, Any]:
        """Several times slower, but it reads TOML 1.1 and says on which line a mistake is."""
        import tomlkit
        from tomlkit.exceptions import ParseError, TOMLKitError

        try:
            return tomlkit.parse(self.text).unwrap()
        except (TOMLKitError, RecursionError) as error:
            if self._duplicate:
                raise BadInput(Cause.DUPLICATE, self._duplicate, "Remove or rename one of them.") from None
            line = error.line if isinstance(error, ParseError) else 1
            text = "".join(self.text.split("\n")[line - 1 : line]).strip()[:200]
            hint = f"Correct the line: {text}"
            if "\\" in text:
                hint = BACKSLASH_HINT
            elif re.search("[\u201c\u201d\u2018\u2019\u00a0]", text):
                hint = "Retype its curly quotes or no-break spaces as plain ones."
            reason = str(error).rpartition(" at line ")[0] or str(error)
            raise BadInput(Cause.BAD_TOML, f"{self.path}:{line}: this is not valid TOML: {reason}.", hint) from None

    def line(self, keys: Keys) -> int:
        """The line of a key, or of the nearest table around it."""
        return next((self._lines[keys[:n]] for n in range(len(keys), 0, -1) if keys[:n] in self._lines), 1)

    def where(self, keys: Keys) -> str:
        return f"{self.path.name}:{self.line(keys)}"

    def error(self, keys: Keys, cause: Cause, message: str, hint: str) -> BadInput:
        return BadInput(cause, f"{self.path}:{self.line(keys)}: {message}", hint)

    def _index_lines(self) -> None:
        # tomlkit keeps no positions, and reports a duplicate without saying where the first one was.
        table: Keys = ()
        defined: dict[Keys, int] = {}
        for number, line in enumerate(_without_long_strings(self.text).split("\n"), 1):
            header = _HEADER.match(line)
            match = header or _ASSIGNMENT.match(line)
            if not match:
                continue
            keys = tuple(key.strip("\"'") for key in re.findall(_KEY, match[1]))
            if header:
                table = keys
            else:
                keys = table + keys
            if keys in defined and not self._duplicate:
                self._duplicate = f"{self.path}:{number}: {'.'.join(keys)} is already defined on line {defined[keys]}."
            defined.setdefault(keys, number)
            for length in range(1, len(keys) + 1):
                self._lines.setdefault(keys[:length], number)
        self._lines |= defined
