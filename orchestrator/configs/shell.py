"""Working out which command some shell text would run, without running it.

The text may be for a POSIX shell, cmd or PowerShell. It may have variables, and a few plain steps before its command.
"""

import posixpath
import re
from collections.abc import Mapping

from orchestrator.configs.original import VARIABLE_REFERENCE, command_words, require_short
from orchestrator.configs.variables import expansion_at, value_of_variable
from orchestrator.engines.flags import not_importable
from orchestrator.errors import BadInput
from orchestrator.files import quoted

ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)

# Backslash, caret and backtick are the continuations of a POSIX shell, cmd and PowerShell.
_CONTINUATION = re.compile(r"[\\^][ \t]*(?:\n|\Z)|(?<!\S)`[ \t]*(?:\n|\Z)|(?<!\S)[`^](?=[ \t]+-)")
_SIGN_OF_WINDOWS = re.compile(r"""\w\.exe["\s]|\s[`^][ \t]*\n|(?:^|[\s"=])(?:[A-Z]:|\.\.?)\\\w""", re.IGNORECASE)
_WINDOWS_VARIABLE = re.compile(r"%([A-Za-z_]\w*)%|\$env:(\w+)|\$\{env:(\w+)\}", re.IGNORECASE)
_SINGLE_QUOTED = re.compile(r"'[^']*'")
_TILDE = re.compile(r"(?<!\S)~(?=/)")
_SPACE = re.compile(r"\s+")
_COMMENT = re.compile(r"(?<!\S)#[^\n]*")
_END_OF_A_STEP = re.compile(r"&&|[;\n]")
_FILE_NAME = r"""(?:"[^"]*"|'[^']*'|\$\{[^}]*\}|\\.|[^\s;&|<>()"'`\\])++"""
_REDIRECTION = re.compile(rf"(?<!\S)(?:[12]?>&[12](?!\w)|[12&]?>>?[ \t]*{_FILE_NAME}|<[ \t]*/dev/null\b)")
_LAST_AMPERSAND = re.compile(r"&(?=(?:\s|#[^\n]*+)*+\Z)")
_ONLY_ASSIGNMENTS = re.compile(r"\s*(?:export\s+)?(?:\w+=\S*+\s+)*+\w+=\S*")
_OPTIONS_OF_SET = re.compile(r"(?: -[eux]*o (?:pipefail|errexit|nounset|xtrace)| -[eux]+)+")
_PLACEHOLDER = re.compile("\0(\\d+)\0")


def shell_words(text: str, variables: Mapping[str, str] | None = None) -> list[str]:
    """Return the words of the command that some shell text ends in. Raise if only running it could tell what they are.

    `variables` are those that the shell would have. What the steps before the command do to it is put in front, as
    the arguments of `env`. A `nohup` in front stands for a last `&` and for redirections, which are left out.
    """
    require_short(text)
    if "\0" in text:
        raise not_importable("it holds a character that is not text")
    known = dict(variables or {})
    script = _Script(text.replace("\r\n", "\n"), known)
    folder = ""
    exported: dict[str, str] = {}
    venv = ""

    words = script.next_step()
    while script.has_more():
        match words:
            case ["cd", path] if not path.startswith("-") and venv[:1] in ("", "/", "~"):
                folder = path if path.startswith("~") else posixpath.join(folder, path)
            case ["source" | ".", path] if path.endswith("bin/activate"):
                venv = path.removesuffix("activate")
            case ["set", *options] if _OPTIONS_OF_SET.fullmatch(" " + " ".join(options)):
                pass  # these only say when the shell gives up, and what it prints
            case ["export", *assignments] if assigned := _assigned_by(assignments):
                known |= assigned
                exported |= assigned
            case _ if assigned := _assigned_by(words):
                # A variable that came from the environment stays exported when it gets a new value.
                exported |= {name: value for name, value in assigned.items() if name in {*exported, *(variables or {})}}
                known |= assigned
            case _:
                raise _needs_a_shell(f"several commands, such as {quoted(words[0], 40)}")
        words = script.next_step()

    settings = [f"{name}={value}" for name, value in exported.items()]
    if folder:
        settings.insert(0, f"--chdir={folder}")
    if venv:
        words = _with_program_in(venv, words)
    if script.is_detached:
        words = ["nohup", *words]
    if settings:
        return ["env", *settings, *words]
    return words


class _Script:
    """This reads shell text one step at a time, so that each step sees the variables that earlier ones have set.

    The text that a variable or an escape gives must not be read as syntax. So a placeholder stands for it until the
    step has been split into words.
    """

    def __init__(self, text: str, variables: Mapping[str, str]) -> None:
        self._is_for_windows = bool(_SIGN_OF_WINDOWS.search(text))
        if self._is_for_windows:
            text = text.strip().removeprefix("& ")  # PowerShell needs that before a program in quotes
        self.is_detached = False  # whether the last step was sent to the background, or its output elsewhere
        self._text = text
        self._variables = variables
        self._position = 0
        self._literals: list[str] = []
        self._all_literals = ""

    def has_more(self) -> bool:
        """Move to the start of the next step, and return True if there is one."""
        while self._take(_COMMENT) or self._take(_END_OF_A_STEP) or self._take(_SPACE):
            pass
        return self._position < len(self._text)

    def next_step(self) -> list[str]:
        """Return the words of the next simple command."""
        step = ""
        is_in_quotes = False
        self.is_detached = False
        self.has_more()
        while self._position < len(self._text):
            if not is_in_quotes and self._take(_END_OF_A_STEP):
                break
            piece = self._next_piece(step, is_in_quotes)
            if piece == '"':
                is_in_quotes = not is_in_quotes
            step += piece
        words = [_PLACEHOLDER.sub(lambda match: self._literals[int(match[1])], word) for word in command_words(step)]
        if not words:
            raise not_importable("its command is empty")
        return words

    def _next_piece(self, step: str, is_in_quotes: bool) -> str:
        """Take the next piece of syntax, and return the text that stands for it in the step."""
        if not is_in_quotes:
            if self._take(_CONTINUATION) or self._take(_COMMENT):
                return " "
            if self._take(_REDIRECTION) or self._take(_LAST_AMPERSAND):
                self.is_detached = True
                return " "
            # On Windows, one in the middle of a word is an apostrophe, as in a user's name.
            may_open_quotes = not self._is_for_windows or step.endswith((" ", "=")) or not step
            if may_open_quotes and (single_quoted := self._take(_SINGLE_QUOTED)):
                return self._literal(single_quoted[0][1:-1])
            if "HOME" in self._variables and self._take(_TILDE):
                return self._literal(self._variables["HOME"])
        if reference := self._take(VARIABLE_REFERENCE):
            return reference[0]
        if self._is_for_windows and (variable := self._take(_WINDOWS_VARIABLE)):
            return self._literal(value_of_variable(variable[variable.lastindex or 0], self._variables, step))

        character = self._text[self._position]
        if character == "$":
            return self._take_variable(step, is_in_quotes)
        if character == "`" or (character in "&|<>()" and not is_in_quotes):
            raise _needs_a_shell(quoted(character))
        self._position += 1
        if character == "\\":
            return self._take_escaped(is_in_quotes)
        if character == "'" and self._is_for_windows:
            return self._literal(character)
        return character

    def _take_variable(self, step: str, is_in_quotes: bool) -> str:
        expansion = expansion_at(self._text, self._position, self._variables)
        if expansion is None:
            raise _needs_a_shell(quoted(self._text[self._position : self._position + 2]))
        value, self._position = expansion
        if is_in_quotes or _ONLY_ASSIGNMENTS.fullmatch(step):
            return self._literal(value)
        return re.sub(r"\S+", lambda word: self._literal(word[0]), value)  # outside quotes, it is split into words

    def _take_escaped(self, is_in_quotes: bool) -> str:
        """Take the character after a backslash, unless the backslash stands for itself."""
        character = self._text[self._position : self._position + 1]
        if self._is_for_windows and character != '"':
            return self._literal("\\")
        if is_in_quotes and character not in '$`"\\\n':
            return self._literal("\\")
        self._position += 1
        if character == "\n":
            return ""
        return self._literal(character)

    def _literal(self, text: str) -> str:
        self._all_literals += text
        require_short(self._all_literals)
        self._literals.append(text)
        return f"\0{len(self._literals) - 1}\0"

    def _take(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        match = pattern.match(self._text, self._position)
        if match:
            self._position = match.end()
        return match


def _assigned_by(words: list[str]) -> dict[str, str]:
    """Return the variables that these words set, or none if any word is not an assignment."""
    assigned = {}
    for word in words:
        assignment = ASSIGNMENT.fullmatch(word)
        if assignment is None:
            return {}
        assigned[assignment[1]] = assignment[2]
    return assigned


def _with_program_in(folder: str, words: list[str]) -> list[str]:
    """Return a command whose program, if it is given by its name alone, is the one in this folder."""
    for index, word in enumerate(words):
        if word not in ("exec", "nohup") and not ASSIGNMENT.fullmatch(word):
            program = word if "/" in word else folder + word
            return [*words[:index], program, *words[index + 1 :]]
    return words


def _needs_a_shell(what: str) -> BadInput:
    hint = "Take that part out, and give only the server with its flags and variables."
    return not_importable(f"its command has {what}, which only a shell could work out", hint)
