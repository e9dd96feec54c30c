"""Text without what would tell a stranger about its machine: folders, addresses and secrets."""

import re
from pathlib import Path

_WORD = r"""[^\s/\\"'`,;=|<>]+"""
# A folder's name may hold a few spaces. A word with a dot in it ends a path, and one with a dash starts a flag.
_FOLDER = rf"(?:[^\s/\\\"'`,;=|<>.:]+ (?!-)){{0,3}}{_WORD}"
_FOLDERS = re.compile(rf"""(?<![^\s"'`=(,\[])(?:file://|~|[A-Za-z]:|\\)?[/\\]+(?:{_FOLDER}[/\\]+)+(?={_WORD})""")
_SECRET = re.compile(r"""(?i)(-(?:hft|[\w-]*(?:key|token|secret|password))[ =])[^\s"']+""")
_REMOVED = {
    r"(?<=://)[^/\s]+@": "",
    r"(://[^\s?]+)\?\S+": r"\1",
    r"(?<![\w.])(?!127\.|0\.0\.0\.0)\d{1,3}(?:\.\d{1,3}){3}(?!\.?\d)": "[address]",
}


def without_secrets(text: str) -> str:
    return _SECRET.sub(r"\1REMOVED", text)


def public(text: str) -> str:
    """An absolute path keeps only its last part."""
    home = str(Path.home())
    if len(home) > 1:
        text = re.sub(rf"(?<![\w/]){re.escape(home)}(?![\w.-])", "~", text)
    for pattern, instead in _REMOVED.items():
        text = re.sub(pattern, instead, text)
    return _FOLDERS.sub("", without_secrets(text)).replace("~/", "")
