"""Reading a systemd service unit, with its drop-ins, into the command that systemd would run."""

import getpass
import os
import re
from contextlib import suppress
from pathlib import Path

from orchestrator.configs.original import Config, Original, not_a_config, read_each, require_short, substitute
from orchestrator.configs.shell import ASSIGNMENT
from orchestrator.configs.variables import read_systemd_variables, value_of_variable
from orchestrator.engines.flags import not_importable
from orchestrator.files import quoted, read_text_file
from orchestrator.units import MIB

Settings = dict[str, list[str]]  # the values of each key, such as Service.ExecStart, since it was last emptied

_SECTION_OF_A_UNIT = re.compile(r"^[ \t]*\[(?:Unit|Service|Container)\][ \t]*$", re.MULTILINE)
_SETTING = re.compile(r"([\w-]+)\s*=\s*(.*)")
_CARRIED = ("ExecStart", "Environment", "EnvironmentFile", "UnsetEnvironment", "WorkingDirectory")
_DEFAULT_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
# Each of these limits who can reach a server, unless it is a switch that is off.
_FENCES = ("IPAddressDeny", "PrivateNetwork", "NetworkNamespacePath", "RestrictNetworkInterfaces")
_OFF = ("", "0", "no", "n", "false", "f", "off")
_ONLY_PROSE = ("Description", "Documentation")
_PIECE_OF_A_WORD = re.compile(r"""'((?:\\.|[^'\\])*)'|"((?:\\.|[^"\\])*)"|((?:\\.|[^\s'"\\])+)""", re.DOTALL)
_WORD = re.compile(rf"(?:{_PIECE_OF_A_WORD.pattern})++|(?P<stray>\S)", re.DOTALL)
_ESCAPE = re.compile(r"\\(x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|[0-3][0-7]{2}|.)", re.DOTALL)
_ESCAPED = dict(zip("abfnrtvs\\\"';", "\a\b\f\n\r\t\v \\\"';", strict=True))
_SPECIFIER = re.compile(r"%([A-Za-z%])")
_VARIABLE_IN_A_WORD = re.compile(r"\$\$|\$\{(\w+)\}")
_FOLDER_OF_SYSTEM_UNITS = re.compile(r"/(?:etc|run|lib|usr/lib|usr/local/lib)/systemd/system")
_FOLDER_OF_PACKAGED_UNITS = re.compile(r"(?:/usr|/usr/local)?/lib/systemd/(system|user)")


def is_unit(ini_text: str) -> bool:
    """Return True if INI text is a unit."""
    return bool(_SECTION_OF_A_UNIT.search(ini_text))


def read(text: str, path: Path) -> Config:
    """Return the one server of the unit at `path`."""
    settings: Settings = {}
    _add_settings(settings, text, "")
    for drop_in in _drop_ins_of(path.absolute()):
        _add_settings(settings, read_text_file(drop_in, "drop-in", MIB).unix_text, f" of {drop_in}")
    return Config("unit", read_each({path.stem: settings}, lambda name, _: _Unit(settings, path).original(name)))


def _add_settings(settings: Settings, text: str, of_file: str) -> None:
    """Add the settings of one file. An empty value takes back all the earlier values of its key."""
    section = ""
    for number, line in _logical_lines(text):
        if line.startswith("[") and line.endswith("]"):
            section = line[1:-1]
        elif setting := _SETTING.fullmatch(line):
            values = settings.setdefault(f"{section}.{setting[1]}", [])
            if setting[2]:
                values.append(setting[2])
            else:
                values.clear()
        else:
            hint = "If it continues the line above, end that one in a backslash."
            raise not_a_config(f"Line {number}{of_file} is neither a [section] nor a key = value", hint)


def _logical_lines(text: str) -> list[tuple[int, str]]:
    """Return each line with its continuations, and the number of its last one. Comments may stand between them."""
    lines = []
    parts = []
    for number, raw_line in enumerate([*text.split("\n"), ""], start=1):
        line = raw_line.strip()
        if line.startswith(("#", ";")):
            continue
        backslashes = len(line) - len(line.rstrip("\\"))
        if backslashes % 2:
            parts.append(line[:-1])
            continue
        if whole := " ".join([*parts, line]).strip():
            lines.append((number, whole))
        parts = []
    return lines


def _drop_ins_of(path: Path) -> list[Path]:
    """Return a unit's drop-ins in the order in which they apply. Of two with one name, the more specific counts."""
    prefix = path.stem.partition("@")[0]
    stems = [prefix[: dash.end()] for dash in re.finditer("-", prefix)]  # a-.service.d applies to a-b.service
    if "@" in path.stem:
        stems.append(f"{prefix}@")
    names = ["service.d", *(f"{stem}.service.d" for stem in [*stems, path.stem])]
    parents = [path.parent]
    if packaged := _FOLDER_OF_PACKAGED_UNITS.fullmatch(path.parent.as_posix()):
        parents.append(Path("/etc/systemd", packaged[1]))  # where `systemctl edit` writes

    by_name: dict[str, Path] = {}
    for parent in parents:
        for name in names:
            with suppress(OSError):  # such as a name that is too long
                by_name |= {file.name: file for file in (parent / name).glob("*.conf")}
    return [by_name[name] for name in sorted(by_name)]


class _Unit:
    """This works out a unit's command, variables and folder."""

    def __init__(self, settings: Settings, path: Path) -> None:
        self._settings = settings
        self._notes: list[str] = []
        self._from_files: dict[str, str] = {}
        user = self._last("User")
        self._is_of_the_system = bool(
            user
            or _FOLDER_OF_SYSTEM_UNITS.fullmatch(path.absolute().parent.as_posix())
            or "multi-user.target" in " ".join(settings.get("Install.WantedBy", []))
        )
        self._specifiers = _specifiers_of_the_name(path.stem) | _specifiers_of_the_manager(self._is_of_the_system)
        self._given_by_systemd = _variables_of_the_user(self._with_specifiers(user) or self._specifiers["u"])

    def original(self, name: str) -> Original:
        """Return the unit as a server that another tool starts."""
        if "Container.Image" in self._settings:
            hint = "Save the unit that podman makes of it with `systemctl cat`, and import that."
            raise not_importable("it is a Quadlet file", hint)
        for key in ("RootDirectory", "RootImage"):
            if self._last(key):
                raise not_importable(f"its {key} gives it other files than this box has")
        env = self._environment()
        words = self._command(self._given_by_systemd | env)
        return Original(
            name=name,
            words=["env", f"--chdir={self._folder()}", *words],
            env=env,
            inherited=self._given_by_systemd,
            fenced_by=[key for key in _FENCES if self._last(key).lower() not in _OFF],
            from_env_files=list(self._from_files),
            notes=self._notes,
            left_out=self._left_out(),
        )

    def _all(self, key: str) -> list[str]:
        return self._settings.get(f"Service.{key}", [])

    def _last(self, key: str) -> str:
        values = self._all(key)
        return values[-1] if values else ""

    def _left_out(self) -> list[str]:
        keys = []
        for name, values in self._settings.items():
            section, _, key = name.rpartition(".")
            is_carried = section == "Service" and key in _CARRIED
            if values and not is_carried and key not in _ONLY_PROSE and not section.startswith("X-"):
                keys.append(key)
        return keys

    def _folder(self) -> str:
        folder = self._with_specifiers(self._last("WorkingDirectory").removeprefix("-"))
        if folder == "~" or not (folder or self._is_of_the_system):
            return value_of_variable("HOME", self._given_by_systemd)
        if folder and not folder.startswith("/"):
            raise not_importable(f"its WorkingDirectory {folder} is not a whole path", "Write one, with no quotes.")
        return folder or "/"

    def _environment(self) -> dict[str, str]:
        """Return the unit's variables. Those of its files win over its own, wherever they stand."""
        env = {}
        for line in self._all("Environment"):
            for word in _split(line):
                assignment = ASSIGNMENT.fullmatch(self._with_specifiers(word))
                if assignment is None:
                    hint = 'Put a value with spaces in quotes: Environment="NAME=a b".'
                    raise not_importable("its Environment has a word that is not NAME=VALUE", hint)
                env[assignment[1]] = assignment[2]
        for line in self._all("EnvironmentFile"):
            path = Path(self._with_specifiers(line.removeprefix("-")))
            if not path.is_absolute() or "*" in str(path):
                raise not_importable(f"its EnvironmentFile {path} is not the whole path of one file")
            if line.startswith("-") and not os.path.exists(path):  # noqa: PTH110 - Path's raises on a long name
                self._notes.append(f"its optional EnvironmentFile {path} is not on this machine")
            else:
                self._from_files |= read_systemd_variables(path)
        env |= self._from_files
        unset = _split(" ".join(self._all("UnsetEnvironment")))
        return {name: value for name, value in env.items() if name not in unset and f"{name}={value}" not in unset}

    def _command(self, variables: dict[str, str]) -> list[str]:
        lines = self._all("ExecStart")
        if not lines:
            raise not_importable("it has no ExecStart")
        if len(lines) > 1 or any(word[0] == ";" for word in _WORD.finditer(lines[0])):
            raise not_importable("its ExecStart has several commands", "Keep only the server's own.")
        first, *arguments = [self._with_specifiers(word) for word in _split(lines[0])]
        program = first.lstrip("@-:+!")
        prefixes = first.removesuffix(program)
        if "@" in prefixes:  # the next word is only the name under which the process is shown
            arguments = arguments[1:]
        if ":" in prefixes:
            return [program, *arguments]

        words = [program]
        for argument in arguments:
            words += self._with_variables(argument, variables, words[-1])
            require_short(" ".join(words))
        return words

    def _with_variables(self, word: str, variables: dict[str, str], word_before: str) -> list[str]:
        """Return the words that one word becomes. A $NAME by itself is split into words, and a ${NAME} is not."""

        def value_of(name: str, text_before: str) -> str:
            if name not in variables and name != "HOME":
                self._notes.append(f"the unit does not set {name}, so it is empty")
                return ""
            return value_of_variable(name, variables, text_before)

        def replacement(match: re.Match[str]) -> str:
            if match[0] == "$$":
                return "$"
            return value_of(match[1], word[: match.start()][-40:] or word_before)

        if not re.match(r"\$[^{$]", word):
            return [substitute(_VARIABLE_IN_A_WORD, replacement, word)]
        if not word[1:].isidentifier():
            raise not_importable(f"systemd takes all of {quoted(word)} for a variable", "Write it as ${NAME}.")
        return _split(value_of(word[1:], word_before), has_c_escapes=False)

    def _with_specifiers(self, text: str) -> str:
        def value_of(match: re.Match[str]) -> str:
            if match[1] in self._specifiers:
                return self._specifiers[match[1]]
            if match[1] in "iI":
                hint = "Link it under an instance's name, such as NAME@INSTANCE.service, and import the link."
                raise not_importable(f"it is a template that uses {match[0]}", hint)
            raise not_importable(f"it uses {match[0]}, which only systemd could fill in", "Write its value there.")

        return substitute(_SPECIFIER, value_of, text)


def _specifiers_of_the_name(stem: str) -> dict[str, str]:
    prefix, _, instance = stem.partition("@")
    specifiers = {"%": "%", "n": f"{stem}.service", "N": stem, "p": prefix}
    if instance:
        specifiers |= {"i": instance, "I": _unescaped(instance.replace("-", "/"))}
    return specifiers


def _specifiers_of_the_manager(is_of_the_system: bool) -> dict[str, str]:
    """Return the specifiers of the systemd that runs a unit. In a system unit they are root's, whatever its User is."""
    if is_of_the_system:
        folders = {"h": "/root", "t": "/run", "S": "/var/lib", "C": "/var/cache", "E": "/etc", "L": "/var/log"}
        return {"u": "root", "U": "0", **folders}
    home = Path.home()
    specifiers = {
        "u": getpass.getuser(),
        "h": str(home),
        "C": os.environ.get("XDG_CACHE_HOME") or str(home / ".cache"),
        "E": os.environ.get("XDG_CONFIG_HOME") or str(home / ".config"),
    }
    if hasattr(os, "getuid"):
        specifiers |= {"U": str(os.getuid()), "t": os.environ.get("XDG_RUNTIME_DIR") or f"/run/user/{os.getuid()}"}
    return specifiers


def _variables_of_the_user(user: str) -> dict[str, str]:
    """Return the variables that systemd sets for a user. HOME is among them only if this box has that user."""
    variables = {"USER": user, "LOGNAME": user, "PATH": _DEFAULT_PATH}
    with suppress(RuntimeError, ValueError):
        variables["HOME"] = str(Path("~" if user == getpass.getuser() else f"~{user}").expanduser())
    return variables


def _split(text: str, *, has_c_escapes: bool = True) -> list[str]:
    """Split a value into words as systemd does. Unlike in a shell, a backslash also escapes inside single quotes."""
    require_short(text)
    words = []
    for word in _WORD.finditer(text):
        if word["stray"]:
            raise not_importable("it has a quote that is never closed")
        bare = "".join(piece[piece.lastindex or 0] for piece in _PIECE_OF_A_WORD.finditer(word[0]))
        words.append(_unescaped(bare) if has_c_escapes else re.sub(r"\\(.)", r"\1", bare))
    return words


def _unescaped(text: str) -> str:
    """Return a text with its C escapes replaced. An unknown one, as in a regular expression, stays as it is."""

    def character(escape: re.Match[str]) -> str:
        code = escape[1]
        if len(code) == 1:
            return _ESCAPED.get(code, escape[0])
        if code[0] in "xu":
            return chr(int(code[1:], 16))
        return chr(int(code, 8))

    return _ESCAPE.sub(character, text)
