"""What an author has quoted. A marker or a heading in there is an example, and not the thing itself."""

import re

from markdown_it import MarkdownIt

from orchestrator.reports.markdown import lines_of

_BLOCKS = MarkdownIt("commonmark").disable("inline")
_QUOTING = ("fence", "code_block", "blockquote_open")
_WITHIN_A_PARAGRAPH = r"(?:(?!(?:\r\n|\r(?!\n)|\n)[ \t]*[\r\n]).)+?"
_SPAN = re.compile(rf"(?<![`\\])(`+)(?!`){_WITHIN_A_PARAGRAPH}(?<!`)\1(?!`)|<(pre|code)\b.*?</\2>", re.DOTALL)


def quoted_lines(text: str) -> set[int]:
    """The numbers, from 0, of the lines in code blocks and block quotes."""
    blocks = [token.map for token in _BLOCKS.parse(text) if token.map and token.type in _QUOTING]
    return {number for first, end in blocks for number in range(first, end)}


def ends_in_open_fence(text: str) -> bool:
    continued = f"{text}\n\nend"
    return len(lines_of(continued)) - 1 in quoted_lines(continued)


def without_quotes(text: str) -> str:
    """The text with blanks in place of all that is quoted, so that every position stays."""
    quoted = quoted_lines(text)
    lines = (_blank(line) if number in quoted else line for number, line in enumerate(lines_of(text)))
    return _SPAN.sub(lambda span: _blank(span[0]), "".join(lines))


def _blank(text: str) -> str:
    return re.sub(r"[^\r\n]", " ", text)
