"""The settings that a server will really run with.

The settings that are worth trying for a load.

What every engine does for one registry entry.

The variables with which an entry chooses its GPUs.
"""

import os
import re
from abc import ABC, abstractmethod
from operator import attrgetter
from pathlib import Path
from typing import ClassVar, Literal

from msgspec import Struct
from msgspec.structs import replace

from orchestrator.causes import Cause
from orchestrator.engines.command import Invocation
from orchestrator.engines.flags import CommandLine, Flags, unusable, user_flags
from orchestrator.engines.logs import LogFacts
from orchestrator.engines.pins.store import Installation, Recipe
from orchestrator.engines.sizing import Allowance, Sizing
from orchestrator.errors import BadInput
from orchestrator.host.box import Box
from orchestrator.host.memory import Gpu
from orchestrator.progress import Progress
from orchestrator.registry.overrides import Overrides
from orchestrator.registry.schema import EngineSpec, Entry, Switch
from orchestrator.settings import is_usable_key
from orchestrator.weights.files import Bundle
from orchestrator.weights.locate import AskHub


class Knobs(Struct, frozen=True, kw_only=True):
    """The settings in force once `extra_args` has had the last word. None is the engine's own choice."""

    host: str
    port: int
    model_id: str
    reasoning: Switch = "auto"
    reasoning_budget: int | None = None
    ctx_size: int | None = None
    ctx_per_slot: int | None = None
    slots: int | None = None
    kv_types: tuple[str, ...] = ()
    gpu_layers: int | None = None
    template_file: str | None = None
    speculative: str = "off"

    @property
    def thinking(self) -> str:
        if self.reasoning_budget is None:
            return self.reasoning
        return f"{self.reasoning}, budget {self.reasoning_budget}"


def budget_in_force(reasoning: Switch, budget: int | None) -> int | None:
    """The cap on thinking tokens, or None where thinking is off or unlimited."""
    if reasoning == "off" or budget is None or budget < 0:
        return None
    return budget


Aspect = Literal["prefill", "decode", "memory"]
SPEED: tuple[Aspect, ...] = ("prefill", "decode")


class Tunable(Struct, frozen=True):
    """One setting, what it may improve, and its other values with the most promising first."""

    name: str
    improves: tuple[Aspect, ...]
    values: list[Overrides]


def cache_of(kind: str) -> Overrides:
    """K and V change together, since GPU back ends have fast kernels only for matching types."""
    return {"cache_type_k": kind, "cache_type_v": kind}


def speculation(method: str, supported: list[str], has_mtp: bool = False) -> Tunable:
    """Only the methods that need no second model. A draft that is seldom accepted is slower than none."""
    wanted = ["mtp", "ngram"] if has_mtp else ["ngram"]
    others = [one for one in wanted if one in supported] if method == "off" else ["off"]
    return Tunable("speculation", ("decode",), [{"speculative": one} for one in others])


NO_CARDS = Box("one pool", None)
# Keys that mean the same for every engine, or that we act on ourselves.
COMMON_KEYS = (
    *("engine", "image", "kind", "repo", "revision", "file", "primary", "api_key_env", "system_prompt", "ssh_args"),
    *("env", "extra_args", "health_timeout_s", "stall_timeout_s", "memory_floor_mib", "drop_page_cache", "gate"),
    *("allow_keyless", "allowed_origins"),
)


class Engine(ABC):
    title: ClassVar[str]
    server: ClassVar[str] = ""  # its program
    starts: ClassVar[str] = r"(?!)"  # a pattern for the words with which people start it, with no folder
    in_image_names: ClassVar[str] = r"(?!)"  # a pattern for the images whose entrypoint it is likely to be
    sources: ClassVar[tuple[str, ...]]  # the keys under [engines] that can pin it
    # Every other model key that it handles, with a pattern for the flags that set the same thing. "FLAG FIELD" is one
    # field of a flag that takes JSON. An entry that sets a key which is not here is refused.
    keys: ClassVar[dict[str, str]]
    instead_of: ClassVar[dict[str, str]] = {}  # advice for keys that it lacks
    flag_groups: ClassVar[dict[str, str]] = {}  # patterns of flags that a comparison counts as one setting
    flag_words: ClassVar[dict[str, str]] = {}  # what a flag means, with {} for its value. "" needs no mention
    no_sizes_hint: ClassVar[str] = ""  # for a healthy log that gives no sizes
    work_line: ClassVar[str] = r"(?!)"  # a pattern for a line that it logs only when tokens have been computed
    key_variable: ClassVar[str] = ""  # the variable in which it is given its API key
    other_key_variables: ClassVar[tuple[str, ...]] = ()  # which would give it one too, and which we do not pass on
    computing_routes: ClassVar[tuple[str, ...]] = ("/v1/chat/completions",)  # tried without the key, which must fail
    takes_allowance: ClassVar[bool] = False  # whether its command line depends on the fit

    def __init__(self, model: Entry, winning_keys: tuple[str, ...] = ()) -> None:
        """Refuses keys that this engine lacks. Flags in `extra_args` that contradict `winning_keys` are dropped."""
        for key in model.keys_in_use():
            if key not in self.keys and key.partition(".")[0] not in COMMON_KEYS:
                message = f"{model.label}: {self.title} has no {key}, and no equivalent."
                hint = f"Remove it, from [defaults] too if it is set there. {self.instead_of.get(key, '')}"
                raise BadInput(Cause.NO_EQUIVALENT, message, hint.strip())
        extra = given = user_flags(model, self.canonical).folded()
        for key, flags in self.keys.items():
            if key in winning_keys or key.partition(".")[0] in winning_keys:
                extra = _give_way(extra, flags, attrgetter(key)(model))
        self.entry = model if extra.words == given.words else replace(model, extra_args=tuple(extra.words))

    @property
    def api_key_env(self) -> str | None:
        """Return the variable that holds the server's key: the entry's, or the engine's own if this shell sets that."""
        is_inherited = os.environ.get(self.key_variable) and self.key_variable not in self.entry.env
        return self.entry.api_key_env or (self.key_variable if is_inherited else None)

    @property
    def has_key(self) -> bool:
        return bool(self.api_key_env) or is_usable_key(self.entry.env.get(self.key_variable, ""))

    @property
    def key_variables(self) -> dict[str, str]:
        return {self.key_variable: self.api_key_env} if self.api_key_env else {}

    def flags_open_to_any_page(self, installation: Installation | None) -> list[str]:
        """Return the flags that reach files or tools, if every web page may read this server."""
        return []

    @staticmethod
    @abstractmethod
    def canonical(flag: str) -> str:
        """One name for every spelling of a flag."""

    @staticmethod
    def adopt(line: CommandLine) -> None:
        """Move into typed keys what they can say of a command line of its server."""
        raise unusable("its command lines cannot be read")

    @staticmethod
    @abstractmethod
    def read_log(path: Path) -> LogFacts: ...

    @staticmethod
    def recognises_log(start: bytes) -> bool:
        """Whether a log of unknown origin is surely this engine's."""
        return False

    @abstractmethod
    def resolve_knobs(self) -> Knobs:
        """Work out the knobs, with no installation, weights or network. Callers read `Target.knobs`."""

    @staticmethod
    def recipe(spec: EngineSpec) -> Recipe | None:
        """How we install this pin, or None for an engine that the user provides."""
        return None

    @abstractmethod
    def installed(self) -> Installation | None:
        """The installed engine, or None. Raises if what is installed is not the pin."""

    @abstractmethod
    def install(self, progress: Progress) -> Installation:
        """Install the pin. It is called when `installed` has found nothing."""

    @abstractmethod
    def locate(self, ask_hub: AskHub = AskHub.IF_NEEDED) -> Bundle:
        """The files to load. Downloads none of them."""

    @abstractmethod
    def pull(self, bundle: Bundle, progress: Progress) -> Bundle: ...

    @abstractmethod
    def size(self, bundle: Bundle, installation: Installation | None, box: Box = NO_CARDS) -> Sizing:
        """The memory needed: by the engine's own dry run if it is installed and has one, else by formula."""

    @abstractmethod
    def invocation(
        self, bundle: Bundle | None, installation: Installation | None, allowance: Allowance | None
    ) -> Invocation:
        """What to run. Whatever is not known yet appears as a placeholder in angle brackets."""

    @abstractmethod
    def check_flags(self, installation: Installation) -> None:
        """Refuse, before any download, a command line that this build would not take."""

    @abstractmethod
    def check_peers(self, bundle: Bundle, installation: Installation, sizing: Sizing) -> None:
        """Refuse to start unless every other machine that takes part is ready."""

    @abstractmethod
    def speculation_methods(self, installation: Installation) -> list[str] | None:
        """The methods of speculation that this build has, or None if it does not say."""

    def tools_needed(self, installation: Installation | None) -> dict[str, bool]:
        """What this machine must have for it to be installed and to start, and whether each is there."""
        return {}

    def named_files(self) -> list[Path]:
        """The files that its flags and variables name, such as adapters and a chat template."""
        template = self.resolve_knobs().template_file
        return [self.entry.folder / template] if template else []

    def from_anywhere(self, words: list[str]) -> list[str]:
        """Its command line with whole paths: we start a server in the registry's folder, and a router does not."""
        folder = self.entry.folder
        relative = {word for word in self.entry.extra_args if folder / word in self.named_files()}
        return [str(folder / word) if word in relative else word for word in words]

    def promised_context(self, knobs: Knobs, sizing: Sizing) -> int | None:
        """The tokens that each request is owed, which the gate holds the server to."""
        if knobs.ctx_size is None and sizing.native_ctx:
            return sizing.native_ctx // (knobs.slots or 1)
        return knobs.ctx_per_slot

    @property
    def smaller_kv_types(self) -> tuple[str, ...]:
        """The cache types that advice may offer."""
        return ()

    def tunables(self, bundle: Bundle, installation: Installation | None, sized: Sizing) -> list[Tunable]:
        """What `trial --auto` may try."""
        return []

    def devices(self, installation: Installation | None) -> list[Gpu] | None:
        """The GPUs that its server would see, or None to go by the drivers."""
        return None

    def expects_gpu(self, installation: Installation) -> bool:
        """Whether a load that lands on the CPU has gone wrong."""
        return False

    @staticmethod
    def uses_gpu(observed: LogFacts) -> bool | None:
        """Whether any weights or cache landed on a GPU, or None if the log does not say."""
        return None

    @staticmethod
    def pool_of(buffer: str) -> str | None:
        """The pool that holds a buffer of this name in its log, or None if it stands for several."""
        return buffer

    @classmethod
    def group_of(cls, flag: str) -> str | None:
        return next((group for group, pattern in cls.flag_groups.items() if re.search(pattern, flag)), None)


def _give_way(extra: Flags, flags: str, value: object) -> Flags:
    """`extra` changed so that it no longer contradicts a key that has this value."""
    pattern, _, field = flags.partition(" ")
    if not field:
        return extra.without(*(flag.name for flag in extra.items if pattern and re.fullmatch(pattern, flag.name)))
    if pattern not in extra:
        return extra
    fields = extra.json(pattern) | {field: value}
    return extra.with_json(pattern, {name: given for name, given in fields.items() if given is not None})


CHOOSES_DEVICES = {
    "CUDA": ("CUDA_VISIBLE_DEVICES",),
    "ROCm": ("HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"),
    "Vulkan": ("GGML_VK_VISIBLE_DEVICES",),
}


def variables_that_choose(model: Entry) -> list[str]:
    return [name for names in CHOOSES_DEVICES.values() for name in names if name in model.env]


def as_it_sees(model: Entry, box: Box) -> Box:
    """A planned box with the cards that the entry chooses by number. A choice of none is about another machine."""
    by_index = {str(index): card for index, card in enumerate(box.cards)}
    for variable in variables_that_choose(model) if box.planned else ():
        words = dict.fromkeys(word.strip() for word in model.env[variable].split(","))
        if chosen := tuple(by_index[word] for word in words if word in by_index):
            return replace(box, cards=chosen)
    return box
