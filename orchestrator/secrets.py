"""What counts as a secret, and how it is kept out of all that we store, print, publish or export.

A secret is known by the name that it is given under, or by its form: a login in a URL, a bearer token, or the prefix
of a well-known service. Launch records, errors, pins, reports, cards, exports and registry edits all come through here.
"""

import os
import re
from collections.abc import Iterable, Mapping

REMOVED = "REMOVED"

_SHORTEST_KNOWN_VALUE = 8  # a shorter value is too likely to be an ordinary word

# Secrets that are known by their names

_SECRET_WORD = re.compile(
    r"""
    \w* (?: key | (?<!tik)token | secret | password | passwd | passphrase )  # also as an ending, as in "apikey"
    | keys | secrets | pass | pwd? | pat | auth | authorization | credentials? | creds | jwt | cookie | sig | signature
    """,
    re.VERBOSE,
)
# A variable with one of these words carries a secret inside a longer value. A flag such as --allowed-headers does not.
_CARRIES_A_SECRET = re.compile(
    r"\b(?:\w*webhooks?|hook url|(?<!cors )(?<!allowed )headers?|dsn|salt|conn(?:ection)? ?str(?:ing)?)\b"
)
# A name that ends in one of these words, such as HF_TOKEN_PATH or RAY_AUTH_MODE, only tells about a secret.
_ONLY_ABOUT_A_SECRET = ("file", "path", "dir", "sock", "env", "mode", "type", "dtype")
# A name such as eos_token means a token of a model's vocabulary.
_A_MODELS_TOKEN = re.compile(r"(?:bos|eos|eot|pad|unk|sep|mask|stop|start|end|image|per|first|next)[\W_]+token$")
_HARMLESS_VALUE = re.compile(
    r"""
    (?i: [01] | true | false | yes | no | on | off | null | none )  # a switch
    | YOUR_KEY                                                      # the placeholder in our own hints
    | \$\{ [\w.:?]+ \}                                              # a reference to a variable
    """,
    re.VERBOSE,
)
# This matches a name and all that follows it up to the start of its value.
_NAME_BEFORE_A_VALUE = re.compile(
    r"""
    (?<![\w.\\-])  # not in the middle of a name
    (?:
        (?P<flag> --?[A-Za-z][\w.\\-]*+ )
        (?:
            =                                      # --name=x
            | (?: ["']?,?\ + | ["'], ) (?!["']?-)  # --name x, or "--name","x", where x is not another flag
        )
    |
        (?P<name> [A-Za-z_][\w.\\-]*+ )
        (?: ["']?\ *= | ["']: ) \ *                # name=x, or "name": "x"
    |
        (?P<header> (?i: x-[\w-]++ | authorization | cookie | api-key | private-token ) )
        : \ *                                      # Header: x
    )
    """,
    re.VERBOSE,
)
# The one group that matches is the value without its quotes.
_VALUE = re.compile(
    r"""
    ["]{1,3} ( [^"\n]+ )            # in double quotes
    | [']{1,3} ( [^'\n]+ )          # in single quotes
    | ( [^\s"'&|{\[] [^\s"'&|]* )   # bare, unless it opens a table or a list
    """,
    re.VERBOSE,
)
_FLAG_NAME = re.compile(r"--?[A-Za-z][\w.-]*")
_FIELD_NAME = re.compile(r"[\w.-]+")
_KEY_OF_A_VARIABLE = re.compile(
    r"""
    (?: .*\. )? [A-Z0-9_]+    # a key whose last part is in capitals
    | (?: node_ )? env \. .*  # any key in an entry's env or node_env
    """,
    re.VERBOSE,
)

# Secrets that are known by their form

_LOGIN = re.compile(
    r"""
    (?:
        (?<=://) (?<!ssh://) [^/\s]+                        # in a URL, except ssh's, which holds only a user's name
        | (?<=://) [\w.%-]++ : (?!\d+/) [^\s@"',]{1,200}+   # in a URL, with a slash in the password; not host:port/
        | (?<![\w.%-]) [\w.%-]++ : [^\s/@:]++               # user:password, with no scheme
    )
    (?= @ (?!sha256:) )                                     # before an @ that does not start an image's digest
    """,
    re.VERBOSE,
)
_BEARER_TOKEN = re.compile(
    r"""
    (?P<scheme>
        \b bearer \ +
        | authorization ["']? [:=] \ * ["']? (?: basic | token ) \ +
    )
    [^\s"']+
    """,
    re.VERBOSE | re.IGNORECASE,
)
_WELL_KNOWN_TOKEN = re.compile(
    r"""
    (?<![\w/.-])                                        # not in the middle of a name or a path
    (?: hf_ | gh[opsu]_ | github_pat_ | glpat- | sk- )  # Hugging Face, GitHub, GitLab, and many model APIs
    [\w-]{0,30} [A-Za-z0-9]{20} [\w-]*                  # an unbroken run of 20 characters tells it from a name
    """,
    re.VERBOSE,
)
_WEBHOOK = re.compile(
    r"""
    (?P<address> :// (?: hooks\.[\w.-]++ | [\w.:-]++ (?:/api)? /webhook\w*+ ) / )  # as at Slack, Discord and Teams
    [^\s"']+                                                                     # the rest lets anyone post
    """,
    re.VERBOSE,
)
_URL_LOGIN = re.compile(r"(?<=://)[^/\s]+@")
_URL_WITH_QUERY = re.compile(r"(?P<address>://[^\s?]+)\?\S+")


def is_secret(variable: str, value: str = "") -> bool:
    """Return True if this environment variable holds a secret, going by its name and by its value."""
    if _holds_a_secret(value):
        return True
    words = _words_of(variable)
    if variable == "PWD" or not words or words[-1] in _ONLY_ABOUT_A_SECRET:
        return False
    if _HARMLESS_VALUE.fullmatch(value):
        return False
    if value.isdecimal():  # only the last word counts, so that VLLM_TOKEN_BUDGET=4096 is no secret
        words = words[-1:]
    return any(_SECRET_WORD.fullmatch(word) for word in words) or bool(_CARRIES_A_SECRET.search(" ".join(words)))


def setting_holds_a_secret(setting: object) -> bool:
    """Return True if a value for the registry holds a secret. It may be a text, a command line or a table."""
    match setting:
        case str():
            return _holds_a_secret(setting)
        case list() | tuple() if all(isinstance(word, str) for word in setting):
            return words_without_secrets(setting) != list(setting)
        case list() | tuple():
            return any(setting_holds_a_secret(item) for item in setting)
        case dict():
            return any(_key_holds_a_secret(key, value) for key, value in setting.items())
    return False


def without_secrets(text: str) -> str:
    """Return the text with REMOVED in the place of each secret."""
    text = _LOGIN.sub(REMOVED, text)
    text = _BEARER_TOKEN.sub(rf"\g<scheme>{REMOVED}", text)
    text = _WELL_KNOWN_TOKEN.sub(REMOVED, text)
    text = _WEBHOOK.sub(rf"\g<address>{REMOVED}", text)
    return _without_named_secrets(text)


def words_without_secrets(words: Iterable[str]) -> list[str]:
    """Return the words of a command line with REMOVED in the place of each secret. Their number stays the same."""
    shown = []
    follows_a_secret_flag = False
    for word in words:
        name, equals, value = word.partition("=")
        is_a_flag = _FLAG_NAME.fullmatch(name) is not None
        if is_a_flag:
            follows_a_secret_flag = not equals and _is_a_secret_field(name)
        if follows_a_secret_flag and not is_a_flag:
            shown.append(REMOVED)
        elif value and _FIELD_NAME.fullmatch(name) and _is_a_secret_field(name, value):
            shown.append(f"{name}={REMOVED}")
        else:
            shown.append(without_secrets(word))
    return shown


def variables_without_secrets(variables: Mapping[str, str]) -> dict[str, str]:
    """Return the variables with REMOVED as the value of each one that holds a secret."""
    shown = dict(variables)
    for name, value in variables.items():
        if is_secret(name, value):
            shown[name] = REMOVED
    return shown


def safe_to_show(text: str) -> str:
    """Return a message without secrets.

    Another program may have quoted a secret with no name beside it, so the values of this process's own secret
    variables are looked for too.
    """
    for name, value in os.environ.items():
        if len(value) >= _SHORTEST_KNOWN_VALUE and value in text and is_secret(name, value):
            text = text.replace(value, REMOVED)
    return without_secrets(text)


def with_bare_urls(text: str) -> str:
    """Return the text with no login and no query in any of its URLs."""
    text = _URL_LOGIN.sub("", text)
    return _URL_WITH_QUERY.sub(r"\g<address>", text)


def _holds_a_secret(text: str) -> bool:
    return without_secrets(text) != text


def _key_holds_a_secret(key: str, value: object) -> bool:
    """Return True if one key of a registry's table holds a secret."""
    if key == "system_prompt":  # this is prose, which is the user's to word
        return False
    if isinstance(value, str) and _KEY_OF_A_VARIABLE.fullmatch(key):
        variable = key.rpartition(".")[2]
        return is_secret(variable, value)
    return setting_holds_a_secret(value)


def _is_a_secret_field(name: str, value: str = "") -> bool:
    """Return True if a flag, a header or a field with this name holds a secret.

    Only the name's last word counts, since engines have many names with `token` or `key` inside. A name in capitals
    is judged as an environment variable.
    """
    if name in ("key", "KEY"):  # too common a word, as in KEY=VALUE
        return False
    if name.isupper():
        return is_secret(name, value)
    words = _words_of(name)
    if not words or _A_MODELS_TOKEN.search(name.lower()) or _HARMLESS_VALUE.fullmatch(value):
        return False
    if name == "-hft":  # llama.cpp's short form of --hf-token
        return True
    return _SECRET_WORD.fullmatch(words[-1]) is not None


def _words_of(name: str) -> list[str]:
    return re.findall(r"[a-z]+", name.lower())


def _without_named_secrets(text: str) -> str:
    """Return the text with REMOVED in the place of each value that follows a secret's name."""
    pieces = []
    copied_to = 0
    for name_match in _NAME_BEFORE_A_VALUE.finditer(text):
        if name_match.start() < copied_to or not _names_a_secret(name_match):
            continue
        value_match = _VALUE.match(text, name_match.end())
        if value_match is None or value_match.lastindex is None:
            continue
        start, end = value_match.span(value_match.lastindex)
        if _names_a_secret(name_match, text[start:end]):
            pieces += [text[copied_to:start], REMOVED]
            copied_to = end
    pieces.append(text[copied_to:])
    return "".join(pieces)


def _names_a_secret(name_match: re.Match[str], value: str = "") -> bool:
    """Return True if a match of `_NAME_BEFORE_A_VALUE` is the name of a secret."""
    name = name_match["flag"] or name_match["name"] or name_match["header"]
    is_in_a_query = name_match.string.endswith(("?", "&", "&amp;"), 0, name_match.start())
    if name == "key" and is_in_a_query:
        return True
    if value.lower() in ("bearer", "basic"):  # this is only the scheme; `_BEARER_TOKEN` takes the token after it
        return False
    return _is_a_secret_field(name, value)
