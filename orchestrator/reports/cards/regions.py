"""The marked parts of a Markdown file that belong to us. Everything outside them is the author's."""

import re

from orchestrator.errors import BadInput

_ANY_MARKER = re.compile(r"<!-- /?orchestrator:\w+ -->")


def marked(name: str, body: str) -> str:
    return f"<!-- orchestrator:{name} -->\n\n{body}\n\n<!-- /orchestrator:{name} -->"


def _span(text: str, name: str) -> tuple[int, int] | None:
    opening, closing = (list(re.finditer(f"<!-- {slash}orchestrator:{name} -->", text)) for slash in ("", "/"))
    if not opening and not closing:
        return None
    # Writing between markers that do not pair would overwrite the author's text.
    following = _ANY_MARKER.search(text, opening[0].end()) if len(opening) == len(closing) == 1 else None
    if following is None or following.start() != closing[0].start():
        hint = f"It needs one <!-- orchestrator:{name} --> and then one <!-- /orchestrator:{name} -->."
        raise BadInput("bad_card", f"The markers of the {name} region do not pair.", hint)
    return opening[0].end(), closing[0].start()


def body_of(text: str, name: str) -> str | None:
    span = _span(text, name)
    return None if span is None else re.sub(r"\r\n?", "\n", text[span[0] : span[1]]).strip()


def with_body(text: str, name: str, body: str, newline: str) -> str:
    span = _span(text, name)
    if span is None or body == body_of(text, name):
        return text
    return text[: span[0]] + f"\n\n{body}\n\n".replace("\n", newline) + text[span[1] :]
