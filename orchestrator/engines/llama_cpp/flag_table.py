"""llama.cpp's settings, as a preset or a variable gives them: a flag's name without its dashes, and a value.

Which flags a build of llama.cpp takes.
"""

import re

from msgspec import Struct

_TRUE, _FALSE = ("on", "enabled", "true", "1"), ("off", "disabled", "false", "0")
_SHORT = [
    "a",
    "b",
    "bs",
    "c",
    "C",
    "cb",
    "Cb",
    "Cbd",
    "Cd",
    "cd",
    "cl",
    "cmoe",
    "cmoed",
    "cpent",
    "Cr",
    "cram",
    "Crb",
    "Crd",
    "ctk",
    "ctkd",
    "ctv",
    "ctvd",
    "ctxcp",
    "dev",
    "devd",
    "dio",
    "dr",
    "dt",
    "e",
    "fa",
    "fitc",
    "fitt",
    "hf",
    "hfd",
    "hff",
    "hffv",
    "hfr",
    "hfrd",
    "hfrv",
    "hft",
    "hfv",
    "j",
    "jf",
    "kvo",
    "kvu",
    "l",
    "lcd",
    "lcs",
    "lm",
    "lv",
    "m",
    "md",
    "mg",
    "mm",
    "mmu",
    "mu",
    "mv",
    "n",
    "ncmoe",
    "ncmoed",
    "ndio",
    "ngl",
    "ngld",
    "nkvo",
    "no-kvu",
    "nocb",
    "np",
    "nr",
    "ot",
    "otd",
    "r",
    "rea",
    "s",
    "sm",
    "sp",
    "sps",
    "t",
    "tb",
    "tbd",
    "td",
    "to",
    "ts",
    "ub",
    "v",
]
_OPPOSITES = {"kvo": "nkvo", "nr": "repack", "dio": "ndio", "kvu": "no-kvu", "cb": "nocb", "e": "no-escape"}
_OPPOSITES |= {"no-mmproj": "mmproj-auto"}
_OPPOSITES |= {
    name: f"no-{name}"
    for name in [
        "cache-idle-slots",
        "cache-prompt",
        "cont-batching",
        "context-shift",
        "direct-io",
        "escape",
        "jinja",
        "kv-offload",
        "kv-unified",
        "log-prefix",
        "log-timestamps",
        "mmap",
        "mmproj-auto",
        "mmproj-offload",
        "models-autoload",
        "op-offload",
        "perf",
        "prefill-assistant",
        "reasoning-preserve",
        "repack",
        "skip-chat-parsing",
        "slots",
        "ui",
        "ui-mcp-proxy",
        "warmup",
        "webui",
        "webui-mcp-proxy",
    ]
}
_OPPOSITES |= {opposite: name for name, opposite in _OPPOSITES.items()}
_SWITCHES = [
    "backend-sampling",
    "bs",
    "check-tensors",
    "cmoe",
    "cmoed",
    "cpu-moe",
    "cpu-moe-draft",
    "embedding",
    "embeddings",
    "ignore-eos",
    "log-disable",
    "log-verbose",
    "lora-init-without-apply",
    "metrics",
    "mlock",
    "no-host",
    "offline",
    "props",
    "rerank",
    "reranking",
    "reuse-port",
    "sp",
    "spec-default",
    "spec-draft-cpu-moe",
    "special",
    "spm-infill",
    "swa-full",
    "tts-use-guide-tokens",
    "v",
    "verbose",
]
_ON_OFF_OR_AUTO = ("fa", "flash-attn", "fit", "rea", "reasoning", "log-colors")
_VARIABLES = {
    "batch": "batch-size",
    "ubatch": "ubatch-size",
    "n-parallel": "parallel",
    "static-path": "path",
    "think": "reasoning-format",
    "think-budget": "reasoning-budget",
    "rope-scaling-type": "rope-scaling",
    "think-budget-message": "reasoning-budget-message",
    "checkpoint-every-nt": "checkpoint-every-n-tokens",
    "spec-draft-hf-repo": "hf-repo-draft",
    "spec-draft-cache-type-k": "ctkd",
    "spec-draft-cache-type-v": "ctvd",
    "endpoint-metrics": "metrics",
    "endpoint-props": "props",
    "endpoint-slots": "slots",
}


def flag_of(key: str) -> str:
    """`key` is a flag's name, or its variable."""
    if key.startswith(("LLAMA_", "HF_")):
        key = re.sub("^LLAMA_(?:ARG_)?", "", key).lower().replace("_", "-")
        key = _VARIABLES.get(key, key)
    key = key.replace("_", "-")
    return f"-{key}" if key in _SHORT else f"--{key}"


def words_of(key: str, value: str) -> list[str]:
    """A switch that is false becomes its opposite, or nothing. An unknown key is a switch if its value is a truth."""
    flag = flag_of(key)
    name, truth = flag.lstrip("-"), value.lower()
    is_a_word_for_truth = truth in (*_TRUE, *_FALSE) and truth.isalpha() and name not in _ON_OFF_OR_AUTO
    if not (name in _SWITCHES or name in _OPPOSITES or is_a_word_for_truth):
        return [flag, value]
    if truth not in _FALSE:
        return [flag]
    return [flag_of(_OPPOSITES[name])] if name in _OPPOSITES else []


class Build(Struct, frozen=True):
    """What a binary's --help says. Without one, a current build is assumed."""

    help_text: str | None = None

    def takes(self, flag: str) -> bool:
        if self.help_text is None:
            return True
        entry = self._entry(flag)
        return bool(entry) and "has been removed" not in entry

    def default_of(self, flag: str) -> int | None:
        default = re.search(r"\(default: (\d+)", self._entry(flag))
        return int(default[1]) if default else None

    def _entry(self, flag: str) -> str:
        spelling = re.escape(flag.replace("_", "-"))  # as the engine reads it
        entry = re.search(rf"^(?:-\S+,\s+)*{spelling}(?=[,\s]).*", self.help_text or "", re.MULTILINE)
        return entry[0] if entry else ""

    def spelling(self, flag: str, older: str) -> str:
        return flag if self.takes(flag) else older

    @property
    def speculation_types(self) -> list[str]:
        listed = re.search(r"^--spec-type\s+(\S+)", self.help_text or "", re.MULTILINE)
        return re.findall(r"[\w-]+", listed[1]) if listed else []
