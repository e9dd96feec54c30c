"""What one build of llama.cpp says of its flags in its --help, and settings read as those flags.

The help says how each flag is spelled and whether it takes a value. The flag table answers for what the help leaves
out, and for a build that is not installed.
"""

import re
from functools import cache

from msgspec import Struct

from orchestrator.engines.flags import Flags
from orchestrator.engines.llama_cpp.flag_table import (
    FALSE_WORDS,
    ROWS_BY_VARIABLE,
    TRUE_WORDS,
    FlagRow,
    Trait,
    canonical,
    names_with,
    row_of,
    with_dashes,
)

# A flag's line in --help starts with its spellings. One space after them begins a value, and more begin its meaning.
# ik_llama.cpp indents these lines, though never as far as a line that goes on with a meaning.
_HELP_SPELLINGS = re.compile(r" {0,12}((?:--?\w[^\s,]*, +)*--?\w[^\s,]*)( \S)?")
_HELP_VARIABLE = re.compile(r"\(env: (\w+)\)")


class _Help(Struct):
    """This holds the text of a --help, parsed."""

    rows: dict[str, FlagRow] = {}  # by spelling
    first_lines: dict[str, str] = {}  # by spelling
    rows_by_variable: dict[str, FlagRow] = {}  # by the variable's whole name


class Build(Struct, frozen=True):
    """A Build tells which flags one program of llama.cpp takes, from its --help. With no help, it is a current one."""

    help_text: str | None = None

    def takes(self, flag: str) -> bool:
        if self.help_text is None:
            return True
        line = self._first_line(flag)
        return bool(line) and "has been removed" not in line

    def takes_a_value_after(self, flag: str) -> bool:
        listed = self.listed_row(flag)
        return self.takes(flag) and (listed is None or listed.takes_value)

    def takes_a_list_after(self, flag: str) -> bool:
        return self.help_text is None or "comma-separated" in self._first_line(flag)

    def spelling(self, flag: str, older: str) -> str:
        """Return `flag` if this build takes it, and otherwise the older flag that it replaced."""
        return flag if self.takes(flag) else older

    def default_of(self, flag: str) -> int | None:
        """Return the number that the help gives as a flag's default, if it gives one."""
        default = re.search(r"\(default: (\d+)", self._first_line(flag))
        if default is None:
            return None
        return int(default[1])

    @property
    def speculation_types(self) -> list[str]:
        """Return the values that the help lists for --spec-type."""
        listed = re.match(r"--spec-type\s+(\S+)", self._first_line("--spec-type"))
        if listed is None:
            return []
        return re.findall(r"[\w-]+", listed[1])

    def listed_row(self, flag: str) -> FlagRow | None:
        """Return the spellings and the arity that the help gives for a flag, or None if it does not list the flag."""
        return self._help.rows.get(with_dashes(flag))

    def row_of_variable(self, variable: str) -> FlagRow | None:
        """Return the flag that the help says a variable sets, unless that flag names weights."""
        listed = self._help.rows_by_variable.get(variable)
        if listed is None or _names_weights(listed):
            return None
        return listed

    def known_spelling(self, flag: str) -> str:
        """Return the table's spelling of what this build means by `flag`, or `flag` itself if the table has none."""
        listed = self.listed_row(flag)
        if listed is None or row_of(flag) or _names_weights(listed):
            return flag
        for synonym in listed.synonyms_of(with_dashes(flag)):
            if row_of(synonym):
                return synonym
        return flag

    def with_known_spellings(self, flags: Flags) -> list[str]:
        """Return the words of these flags, with each flag in its `known_spelling`."""
        words = []
        for flag in flags.items:
            spelling, equals, value = flag.words[0].partition("=")
            words += [self.known_spelling(spelling) + equals + value, *flag.words[1:]]
        return words

    @property
    def _help(self) -> _Help:
        return _parse_help(self.help_text or "")

    def _first_line(self, flag: str) -> str:
        return self._help.first_lines.get(with_dashes(flag), "")


NO_BUILD = Build()


def flag_for_setting(key: str, build: Build = NO_BUILD) -> str:
    """Return the flag that a setting's key stands for. The key is a variable, or a spelling without its dashes."""
    if key.startswith(("LLAMA_", "HF_", "MTMD_")):
        short_variable = re.sub("^LLAMA_(?:ARG_)?", "", key)
        row = build.row_of_variable(key) or ROWS_BY_VARIABLE.get(short_variable)
        if row:
            return row.spellings.split()[0]
        key = short_variable.lower()
    bare = with_dashes(key)
    for flag in (f"--{bare}", f"-{bare}"):
        if build.listed_row(flag) or row_of(flag):
            return flag
    return f"--{bare}"


def words_for_setting(key: str, value: str, build: Build = NO_BUILD) -> list[str]:
    """Return a setting as the words of a command line.

    A switch that is false becomes its opposite, or nothing. An unknown key is a switch if its value is a word such as
    true or off.
    """
    flag = flag_for_setting(key, build)
    row = build.listed_row(flag) or row_of(flag)
    truth = value.lower()
    if row is None:
        is_a_switch = truth.isalpha() and truth in (*TRUE_WORDS, *FALSE_WORDS)
        row = FlagRow(flag, takes_value=not is_a_switch)
    if row.takes_value:
        return [flag, value]
    if truth not in FALSE_WORDS:
        return [flag]
    if opposite := row.opposite_of(flag):
        return [opposite]
    return []


def _names_weights(listed: FlagRow) -> bool:
    """Return True for a flag of the help that names weights, which only the table may recognise.

    Weights are located before any build is asked. A file that only the help led to would pass for sized when it is not.
    """
    return any(canonical(spelling) in names_with(Trait.WEIGHTS) for spelling in listed.all_spellings)


@cache
def _parse_help(text: str) -> _Help:
    parsed = _Help()
    row = None
    for line in text.splitlines():
        if start := _HELP_SPELLINGS.match(line):
            row = _help_row(re.split(r", +", start[1]), takes_value=bool(start[2]))
            for spelling in row.all_spellings:
                parsed.rows.setdefault(spelling, row)
                parsed.first_lines.setdefault(spelling, line.lstrip())
        if row and (variable := _HELP_VARIABLE.search(line)):
            parsed.rows_by_variable.setdefault(variable[1], row)
    return parsed


def _help_row(spellings: list[str], takes_value: bool) -> FlagRow:
    """Return a row for the spellings on one line of a --help.

    A switch's opposites come after its last plain long spelling, as in "-kvo, --kv-offload, -nkvo, --no-kv-offload".
    """
    end = len(spellings)
    if spellings[-1].startswith("--no-"):
        for index, spelling in enumerate(spellings):
            if spelling.startswith("--") and not spelling.startswith("--no-"):
                end = index + 1
    return FlagRow(" ".join(spellings[:end]), takes_value, opposites=" ".join(spellings[end:]))
