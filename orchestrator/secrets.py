"""What counts as a secret, and how it is kept out of all that we store, print, publish or export.

A secret is known by the name that it is given under, or by its form: a login in a URL, a bearer token, or the prefix
of a well-known service. Launch records, errors, pins, reports, cards, exports and registry edits all come through here.
"""

import os
import re
from collections.abc import Iterable, Mapping

REMOVED = "REMOVED"

_SECRET_WORD = re.compile(
    r"\w*(?:key|(?<!tik)token|secret|password|passwd|passphrase)|keys|secrets|pass|pwd?|pat|auth|authorization"
    r"|credentials?|creds|jwt|cookie|sig|signature"
)
# As the last word of a name, such as HF_TOKEN_PATH or RAY_AUTH_MODE.
_ONLY_ABOUT_A_SECRET = ("file", "path", "dir", "sock", "env", "mode", "type", "dtype")
_A_MODELS_TOKEN = re.compile(r"(?:bos|eos|eot|pad|unk|sep|mask|stop|start|end|image|per|first|next)[\W_]+token$")
_SAYS_NOTHING = re.compile(r"(?i:[01]|true|false|yes|no|on|off|null|none)|YOUR_KEY|\$\{[\w.:?]+\}")

_LOGIN = re.compile(
    r"""(?:
        (?<=://)(?<!ssh://)[^/\s]+  # in a URL
        | (?<=://)[\w.%-]++:(?!\d+/)[^\s@"',]{1,200}+  # the same, with a slash in its password
        | (?<![\w.%-])[\w.%-]++:[^\s/@:]++  # user:password, with no scheme
    )(?=@(?!sha256:))""",
    re.VERBOSE,
)
_BEARER = re.compile(r"""(?i)(\bbearer +|authorization["']?[:=] *["']?(?:basic|token) +)[^\s"']+""")
_WELL_KNOWN = re.compile(r"(?<![\w/.-])(?:hf_|gh[opsu]_|github_pat_|glpat-|sk-)[\w-]{0,30}[A-Za-z0-9]{20}[\w-]*")
_NAMED = re.compile(
    r"""(?<![\w.\\-])(?:
        (?P<flag>--?[A-Za-z][\w.\\-]*+)(?:=|(?:["']?,?\ +|["'],)(?!["']?-))  # --name=x, --name x, "--name","x"
        | (?P<name>[A-Za-z_][\w.\\-]*+)(?:["']?\ *=|["']:)\ *  # name=value, "name": "value"
        | (?P<header>(?i:x-[\w-]++|authorization|cookie|api-key|private-token)):\ *
    )""",
    re.VERBOSE,
)
_VALUE = re.compile(r"""["]{1,3}([^"\n]+)|[']{1,3}([^'\n]+)|([^\s"'&|{\[][^\s"'&|]*)""")
_SHORTEST_KNOWN_VALUE = 8  # a shorter one is too likely to be an ordinary word


def is_secret(variable: str, value: str = "") -> bool:
    """Return True if this environment variable holds a secret, going by its name and by its value."""
    words = _words_of(variable)
    if holds_a_secret(value):
        return True
    if variable == "PWD" or not words or words[-1] in _ONLY_ABOUT_A_SECRET or _SAYS_NOTHING.fullmatch(value):
        return False
    if value.isdecimal():  # such as VLLM_TOKEN_BUDGET=4096
        words = words[-1:]
    return any(_SECRET_WORD.fullmatch(word) for word in words)


def holds_a_secret(text: str) -> bool:
    return without_secrets(text) != text


def without_secrets(text: str) -> str:
    """Return the text with REMOVED in the place of each secret."""
    text = _LOGIN.sub(REMOVED, text)
    text = _BEARER.sub(rf"\1{REMOVED}", text)
    text = _WELL_KNOWN.sub(REMOVED, text)
    return _without_named_values(text)


def words_without_secrets(words: Iterable[str]) -> list[str]:
    """Return the words of a command line with REMOVED in the place of each secret. Their number stays the same."""
    shown = []
    follows_a_secret_flag = False
    for word in words:
        name, equals, value = word.partition("=")
        is_a_flag = re.fullmatch(r"--?[A-Za-z][\w.-]*", name) is not None
        if is_a_flag:
            follows_a_secret_flag = not equals and _is_a_secret_field(name)
        if follows_a_secret_flag and not is_a_flag:
            shown.append(REMOVED)
        elif value and re.fullmatch(r"[\w.-]+", name) and _is_a_secret_field(name, value):
            shown.append(f"{name}={REMOVED}")
        else:
            shown.append(without_secrets(word))
    return shown


def variables_without_secrets(variables: Mapping[str, str]) -> dict[str, str]:
    """Return the variables with REMOVED as the value of each secret one."""
    return {name: REMOVED if is_secret(name, value) else value for name, value in variables.items()}


def setting_holds_a_secret(setting: object) -> bool:
    """Return True if a value for the registry holds a secret. It may be a text, a command line or a table."""
    match setting:
        case str():
            return holds_a_secret(setting)
        case list() | tuple() if all(isinstance(word, str) for word in setting):
            return words_without_secrets(setting) != list(setting)
        case list() | tuple():
            return any(map(setting_holds_a_secret, setting))
        case dict():
            return any(_key_holds_a_secret(key, value) for key, value in setting.items())
    return False


def safe_to_show(text: str) -> str:
    """Return a message without secrets. Another program may have quoted one bare, so the shell's are looked for too."""
    for name, value in os.environ.items():
        if len(value) >= _SHORTEST_KNOWN_VALUE and value in text and is_secret(name, value):
            text = text.replace(value, REMOVED)
    return without_secrets(text)


def with_bare_urls(text: str) -> str:
    """Return the text with no login and no query in any of its URLs."""
    text = re.sub(r"(?<=://)[^/\s]+@", "", text)
    return re.sub(r"(://[^\s?]+)\?\S+", r"\1", text)


def _key_holds_a_secret(key: str, value: object) -> bool:
    if key == "system_prompt":  # prose, which is the user's to word
        return False
    if isinstance(value, str) and re.fullmatch(r"(?:.*\.)?[A-Z0-9_]+|(?:node_)?env\..*", key):
        return is_secret(key.rpartition(".")[2], value)
    return setting_holds_a_secret(value)


def _words_of(name: str) -> list[str]:
    return re.findall(r"[a-z]+", name.lower())


def _is_a_secret_field(name: str, value: str = "") -> bool:
    """Judge a flag, a header or a field by its last word, since engines have many with `token` or `key` inside."""
    if name.isupper() and name != "KEY":
        return is_secret(name, value)
    words = _words_of(name)
    if not words or name in ("key", "KEY") or _A_MODELS_TOKEN.search(name.lower()) or _SAYS_NOTHING.fullmatch(value):
        return False
    return name == "-hft" or _SECRET_WORD.fullmatch(words[-1]) is not None


def _without_named_values(text: str) -> str:
    pieces = []
    position = 0
    for named in _NAMED.finditer(text):
        if named.start() < position or not _names_a_secret(named):
            continue
        found = _VALUE.match(text, named.end())
        if found and found.lastindex and _names_a_secret(named, found[found.lastindex]):
            pieces += [text[position : found.start(found.lastindex)], REMOVED]
            position = found.end(found.lastindex)
    return "".join([*pieces, text[position:]])


def _names_a_secret(named: re.Match[str], value: str = "") -> bool:
    name = named["flag"] or named["name"] or named["header"]
    if name == "key" and named.string.endswith(("?", "&", "&amp;"), 0, named.start()):
        return True
    return value.lower() not in ("bearer", "basic") and _is_a_secret_field(name, value)
