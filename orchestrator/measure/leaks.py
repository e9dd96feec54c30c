"""Markup that belongs to a chat template, and that a server should never show as content."""

import re

_THINK_TAG = re.compile(r"</?(?:\w+:)?(?:think|thought)>|\u25c1/?think\u25b7|\[/?THINK\]")
_BAR = "[|\uff5c]"  # DeepSeek writes it full width
_KNOWN_TOKENS = re.compile(
    "|".join(
        (
            rf"</?{_BAR}[\w\u2581]{{1,40}}{_BAR}>?",  # ChatML, Harmony, DeepSeek
            r"<\|\w{1,40}>|<\w{1,40}\|>",  # Gemma 4
            _THINK_TAG.pattern,
            r"\[/?(?:INST|SYSTEM_PROMPT)\]",  # Mistral
            r"<(?:start_of_turn|end_of_turn|bos|eos|pad|unk|unused\d+)>|</s>",
            r"assistantfinal|\n(?:user|assistant)\n",  # Harmony and ChatML, once their tokens are stripped
        )
    )
)
TOOL_MARKUP = re.compile(
    r"<\|?/?(?:\w+:)?tool_?call|<function[= ]|<invoke |<arg_key>|<\|python_tag\|>|\[TOOL_CALLS\]|DSML"
    r"|tool\u2581call|to=functions\."
)
_TAG = re.compile(r"<[^\s<>]{2,40}>|\[/?[A-Z][A-Z_ ]{3,40}\]")
# Some vocabularies give each of these a token, and a reply may well use them.
_HTML = re.compile(r"</?(?:h\d|t[dhr]|t?(?:head|body|foot)|table|caption|blockquote|strong|em|su[bp]|code|br|\w)/?>")


def has_think_tag(text: str) -> bool:
    """Either tag counts: DeepSeek's template puts the opening one in the prompt, so only the closing one leaks."""
    return _THINK_TAG.search(text) is not None


def known_token_in(text: str) -> str | None:
    found = _KNOWN_TOKENS.search(text)
    return found[0] if found else None


def tags_in(text: str) -> list[str]:
    """Whatever has the look of a special token. Only a model's template or vocabulary can say that it is one."""
    return [tag for tag in dict.fromkeys(_TAG.findall(text)) if not _HTML.fullmatch(tag)]
