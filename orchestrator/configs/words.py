"""Commands as text, split into words. No shell is ever asked."""

import os
import re
import shlex
from collections.abc import Callable

from orchestrator.engines.command_line import unusable
from orchestrator.secrets import is_secret
from orchestrator.textfile import quoted

LONGEST = 65_536
HELD_BACK = re.compile(r"\$\{env\.(\w+)\}")  # what stands in a word for a secret

_ON_WINDOWS = re.compile(r"""(?:^|[\s"=])(?:[A-Za-z]:|\.{1,2})\\\w""")
_CONTINUED = re.compile(r"\\[ \t]*(?:\n|$)")
_QUOTED_OR_COMMENT = re.compile(r"""'[^']*'|"(?:\\.|[^"\\])*"|\\.|(?<!\S)#[^\n]*""", re.DOTALL)
_BEFORE_A_KEY = re.compile(r"""(?:api.key|hf.token|-hft)[\s="']*$""", re.IGNORECASE)


def bounded(text: str) -> str:
    if len(text) > LONGEST:
        raise unusable(f"it has a value of over {LONGEST:,} characters, once everything in it is expanded")
    return text


def split(text: str) -> list[str]:
    """By POSIX's rules for quotes, or by those of Windows if it has paths of that kind."""
    is_for_windows = _ON_WINDOWS.search(bounded(text))
    lexer = shlex.shlex(re.sub(r'\\(?!")', r"\\\\", text) if is_for_windows else text, posix=True)
    lexer.whitespace_split, lexer.commenters = True, ""
    lexer.whitespace += "\N{NO-BREAK SPACE}"  # as a command is pasted from a web page
    if is_for_windows:
        lexer.quotes = '"'
    try:
        return list(lexer)
    except ValueError:
        raise unusable("its command has a quote that is never closed") from None


def joined_lines(text: str) -> str:
    return _CONTINUED.sub(" ", text)


def of_a_shell(text: str) -> list[str]:
    """The words of one plain command. Anything that only running it could settle is refused."""

    def without_comment(piece: re.Match[str]) -> str:
        return "" if piece[0].startswith("#") else piece[0]

    def what_a_shell_reads(piece: re.Match[str]) -> str:
        return "_" + "".join(re.findall(r"(?<!\\)[$`]", piece[0] if piece[0].startswith('"') else ""))

    text = _QUOTED_OR_COMMENT.sub(without_comment, joined_lines(bounded(text))).strip()
    if found := re.search(r"[;&|<>`$()\n]", _QUOTED_OR_COMMENT.sub(what_a_shell_reads, HELD_BACK.sub("", text))):
        what = "several commands" if found[0] == "\n" else quoted(found[0])
        raise unusable(f"its command has {what}, which only a shell could work out", "Add the server's own command.")
    return split(text)


def with_variables(text: str, pattern: re.Pattern[str] = HELD_BACK) -> str:
    """With the values of this environment, apart from secrets."""

    def value_of(found: re.Match[str]) -> str:
        name = found[found.lastindex or 0]
        if is_secret(name, os.environ.get(name, "")) or _BEFORE_A_KEY.search(
            text[max(found.start() - 40, 0) : found.start()]
        ):
            return f"${{env.{name}}}"
        if name not in os.environ:
            raise unusable(f"it uses the variable {name}, which is not set", "Export it, and import again.")
        return os.environ[name]

    return substituted(pattern, value_of, text)


def substituted(pattern: re.Pattern[str], replacement: Callable[[re.Match[str]], str], text: str) -> str:
    """As `re.sub`, but it stops before the text can grow out of bounds."""
    result, position = "", 0
    for found in pattern.finditer(text):
        result = bounded(result + text[position : found.start()] + replacement(found))
        position = found.end()
    return bounded(result + text[position:])
