"""The marked parts of a Markdown file that belong to us. Everything outside them is the author's."""

import re
from collections.abc import Callable, Mapping

from orchestrator.causes import Cause
from orchestrator.errors import BadInput
from orchestrator.reports.cards import seal
from orchestrator.reports.cards.quoting import ends_in_open_fence, without_quotes
from orchestrator.secrets import without_secrets

_MARKER = re.compile(r"<!-- (/?)orchestrator:(\w+) -->")
_SHORT_PIN = re.compile(
    r"((?:\barchive|\bgit|\+) )(?:[^\s/]+@(?=\S*/))?([^\s?]*)(?:\?\S*)?(?= (?:sha256:)?[0-9a-f]{7})"
)
_MOVED = "*Written by hand in an earlier version of the section above:*"


def marked(name: str, body: str) -> str:
    return f"<!-- orchestrator:{name} -->\n\n{body}\n\n<!-- /orchestrator:{name} -->"


def _pairs(text: str) -> dict[str, tuple[re.Match[str], re.Match[str]]]:
    """Each region's opening and closing marker."""
    if ends_in_open_fence(text):
        raise BadInput(Cause.BAD_CARD, "A code fence is never closed.", "Close it.")
    markers, pairs = _MARKER.finditer(without_quotes(text)), {}
    for opening in markers:
        name, closing = opening[2], next(markers, None)
        # Writing between markers that do not pair would overwrite the author's text.
        if opening[1] or closing is None or closing.groups() != ("/", name) or name in pairs:
            hint = f"It needs one <!-- orchestrator:{name} --> and then one <!-- /orchestrator:{name} -->."
            raise BadInput(Cause.BAD_CARD, f"The markers of the {name} region do not pair.", hint)
        pairs[name] = opening, closing
    return pairs


def card_text_without_secrets(text: str) -> str:
    """Return generated text without secrets. Its rows may come from an older card, whose pins kept their logins."""
    return without_secrets(_SHORT_PIN.sub(r"\1\2", text))


def bodies(text: str) -> dict[str, str]:
    between = {name: text[opening.end() : closing.start()] for name, (opening, closing) in _pairs(text).items()}
    return {name: re.sub(r"\r\n?", "\n", body).strip("\n") for name, body in between.items()}


def outside(text: str) -> str:
    for opening, closing in reversed(_pairs(text).values()):
        text = text[: opening.end()] + text[closing.start() :]
    return text


def rewritten(text: str, renderers: Mapping[str, Callable[[str], str]], newline: str) -> str:
    """Each renderer makes a region's new text from its old. A line that a person put there moves to just below it."""
    old_bodies = bodies(text)
    for name, (opening, closing) in reversed(_pairs(text).items()):
        if name not in renderers:
            continue
        old = old_bodies[name]
        body, theirs = seal.resealed(old, card_text_without_secrets(renderers[name](old)))
        if body != old:
            new = f"\n\n{body}\n\n{closing[0]}" + (f"\n\n{_MOVED}\n\n{theirs}\n" if theirs else "")
            text = text[: opening.end()] + new.replace("\n", newline) + text[closing.end() :]
    return text
