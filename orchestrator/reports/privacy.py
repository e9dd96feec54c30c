"""Text without what would tell a stranger about its machine: folders, addresses and secrets."""

import ipaddress
import re
from pathlib import Path

from orchestrator.secrets import with_bare_urls, without_secrets

_WORD = r"""[^\s/\\"'`,;=|<>]+"""
# A folder's name may hold a few spaces. A word with a dot in it ends a path, and one with a dash starts a flag.
_FOLDER = rf"(?:[^\s/\\\"'`,;=|<>.:]+ (?!-)){{0,3}}{_WORD}"
_FOLDERS = re.compile(rf"""(?<![^\s"'`=(,\[])(?:file://|~|[A-Za-z]:|\\)?[/\\]+(?:{_FOLDER}[/\\]+)+(?={_WORD})""")
_IPV4 = re.compile(r"(?<![\w.])\d{1,3}(?:\.\d{1,3}){3}(?!\.?\d)")
_IPV6 = re.compile(r"(?<![\w:])(?=[a-f:]*\d)[\da-f]{0,4}(?::[\da-f]{0,4}){2,7}(?<![^:]:)(?:%\w+)?(?!\w)", re.IGNORECASE)


def public(text: str) -> str:
    """Return the text as it may be published. An absolute path keeps only its last part."""
    home = str(Path.home())
    if len(home) > 1:
        text = re.sub(rf"(?<![\w/]){re.escape(home)}(?![\w.-])", "~", text)
    text = without_secrets(with_bare_urls(text))
    for pattern in (_IPV4, _IPV6):
        text = pattern.sub(_without_address, text)
    return _FOLDERS.sub("", text).replace("~/", "")


def _without_address(found: re.Match[str]) -> str:
    try:
        address = ipaddress.ip_address(found[0])
    except ValueError:  # such as a time of day
        return found[0]
    return found[0] if address.is_loopback or address.is_unspecified else "[address]"
