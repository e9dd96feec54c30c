"""Command lines, compared by what they mean."""

import json
from contextlib import suppress

from orchestrator.engines.flags import Flags
from orchestrator.engines.target import KINDS

# What every launch adds or fills in. None changes what is computed.
_OURS = ("--alias", "--served-model-name", "--host", "--port", "-lv", "--fit", "--jinja", "--cors-origins")
_OURS += ("--enable-prompt-tokens-details", "--enable-tokenizer-info-endpoint", "--allowed-origins")


def meaning(words, kind="llama.cpp"):
    flags = Flags(words, KINDS[kind].canonical, "a test").folded().without(*_OURS)
    return {flag.name: _value(flag) for flag in flags.items if flag.name.startswith("-")}


def _value(flag):
    with suppress(ValueError):
        return json.loads(flag.value)
    return flag.value or flag.words[0].startswith(("--no-", "-no-", "-nkvo"))


def shown(project, name):
    """The engine's own arguments, wherever it runs."""
    return project.target(name).engine.invocation(None, None, None).ranks[0].arguments
