"""The interface that every engine implements, and the small types that all engines share."""

import os
import re
from abc import ABC, abstractmethod
from operator import attrgetter
from pathlib import Path
from typing import Any, ClassVar, Literal

from msgspec import Struct
from msgspec.structs import replace

from orchestrator.causes import Cause
from orchestrator.engines.command import Invocation
from orchestrator.engines.flags import CommandLine, Flags, not_importable, user_flags
from orchestrator.engines.logs import LogFacts
from orchestrator.engines.pins.store import Installation, Recipe
from orchestrator.engines.sizing import Allowance, Sizing
from orchestrator.engines.traffic import Running, Traffic
from orchestrator.engines.warmth import Warmth
from orchestrator.errors import BadInput, Failure
from orchestrator.host.box import Box
from orchestrator.host.memory import Gpu
from orchestrator.progress import Progress
from orchestrator.registry.overrides import Overrides
from orchestrator.registry.schema import EngineSpec, Entry, Switch
from orchestrator.settings import is_usable_key
from orchestrator.weights.files import Bundle
from orchestrator.weights.locate import AskHub

# Registry keys that mean the same for every engine, or that we act on ourselves.
COMMON_KEYS = (
    "engine",
    "image",
    "kind",
    "repo",
    "revision",
    "file",
    "primary",
    "api_key_env",
    "system_prompt",
    "ssh_args",
    "env",
    "extra_args",
    "needs",
    "health_timeout_s",
    "stall_timeout_s",
    "memory_floor_mib",
    "drop_page_cache",
    "gate",
    "allow_keyless",
    "allowed_origins",
)

# For each GPU back end, the environment variables that choose which devices it sees.
DEVICE_VARIABLES_BY_BACKEND = {
    "CUDA": ("CUDA_VISIBLE_DEVICES",),
    "ROCm": ("HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"),
    "Vulkan": ("GGML_VK_VISIBLE_DEVICES",),
}

NO_CARDS = Box("one pool", None)  # the box that a sizing assumes when it is given none
_MATCHES_NOTHING = r"(?!)"

Aspect = Literal["prefill", "decode", "memory"]
SPEED: tuple[Aspect, ...] = ("prefill", "decode")


class Knobs(Struct, frozen=True, kw_only=True):
    """This holds the settings that a server will really run with, once `extra_args` has had the last word.

    A value of None means that the engine chooses for itself.
    """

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
        """Return the reasoning switch and its budget in words, such as "on, budget 512"."""
        if self.reasoning_budget is None:
            return self.reasoning
        return f"{self.reasoning}, budget {self.reasoning_budget}"


class Tunable(Struct, frozen=True):
    """A Tunable is a setting that is worth a trial: what it may improve, and the other values that it can take."""

    name: str
    improves: tuple[Aspect, ...]
    values: list[Overrides]  # the most promising first


class StandInPlan(Struct, frozen=True):
    """This says where a stand-in for a server keeps its files, and where it listens."""

    folder: Path
    host: str
    port: int
    model_id: str
    has_own_context: bool  # the entry's context and slots, in place of the smallest


class NoStandIn(Failure):
    """Nothing can stand in for this server, so only its real load can answer."""


class Engine(ABC):
    """An Engine turns one registry entry into weights, a sizing and a command line for its kind of server.

    It says what to run. Whether that runs as a process, in a container or over ssh is decided in `launchers`.
    """

    # How the engine is recognised and pinned.
    title: ClassVar[str]
    server: ClassVar[str] = ""  # the name of its server's program
    starts: ClassVar[str] = _MATCHES_NOTHING  # a pattern for the words that start its server, with no folder
    in_image_names: ClassVar[str] = _MATCHES_NOTHING  # a pattern for images that probably have it as their entrypoint
    sources: ClassVar[tuple[str, ...]]  # the keys under [engines] that can pin it

    # The registry keys that it handles beyond COMMON_KEYS. An entry that sets any other key is refused.
    # Each value is a pattern for the flags that set the same thing, or "FLAG FIELD" for one field of a JSON flag.
    keys: ClassVar[dict[str, str]]
    instead_of: ClassVar[dict[str, str]] = {}  # advice for each key that it lacks

    # How its flags and its log are explained.
    flag_groups: ClassVar[dict[str, str]] = {}  # patterns for flags that a comparison counts as one setting
    flag_words: ClassVar[dict[str, str]] = {}  # what a flag means, with {} for its value, or "" to leave it out
    no_sizes_hint: ClassVar[str] = ""  # what to tell a user whose healthy log gives no sizes

    # How its server is locked.
    key_variable: ClassVar[str] = ""  # the variable that gives it its API key
    other_key_variables: ClassVar[tuple[str, ...]] = ()  # other variables that would, which we do not pass on
    computing_routes: ClassVar[tuple[str, ...]] = ("/v1/chat/completions",)  # each must refuse a request with no key

    flag_file: ClassVar[str] = ""  # the flag that names a YAML file of more flags
    takes_allowance: ClassVar[bool] = False  # whether its command line depends on the fit
    has_stand_in: ClassVar[bool] = False  # whether it can treat requests with no weights

    def __init__(self, entry: Entry, winning_keys: tuple[str, ...] = ()) -> None:
        """Take an entry, and refuse it if it sets a key that this engine lacks.

        A flag in `extra_args` normally wins over a key. For the `winning_keys`, such a flag is dropped instead.
        """
        self._require_known_keys(entry)
        self.entry = self._without_contradicting_flags(entry, winning_keys)

    # Flags and settings

    @staticmethod
    @abstractmethod
    def canonical(flag: str) -> str:
        """Return the one name that stands for every spelling of a flag."""

    @classmethod
    def group_of(cls, flag: str) -> str | None:
        """Return the name of the group in `flag_groups` that a flag belongs to, if any."""
        for group, pattern in cls.flag_groups.items():
            if re.search(pattern, flag):
                return group
        return None

    @staticmethod
    def with_settings(own: Flags, settings: dict[Any, Any]) -> list[str]:
        """Return the words of a command line that also has the settings of its `flag_file`."""
        raise not_importable("its file of flags cannot be read")

    @staticmethod
    def adopt(line: CommandLine) -> None:
        """Move the flags of someone else's command line into registry keys, as far as keys can express them."""
        raise not_importable("its command lines cannot be read")

    @abstractmethod
    def resolve_knobs(self) -> Knobs:
        """Work out the knobs, with no installation, weights or network. Callers read `Target.knobs`."""

    @abstractmethod
    def check_flags(self, installation: Installation) -> None:
        """Refuse, before any download, a command line that this build would not take."""

    def check_files(self, bundle: Bundle, installation: Installation | None) -> None:
        """Refuse, before any download, a file beside the weights whose header shows that it would not load."""
        return

    @abstractmethod
    def speculation_methods(self, installation: Installation) -> list[str] | None:
        """Return the methods of speculation that this build has, or None if it does not say."""

    def tunables(self, bundle: Bundle, installation: Installation | None, sized: Sizing) -> list[Tunable]:
        """Return the settings that `trial --auto` may try."""
        return []

    def promised_context(self, knobs: Knobs, sizing: Sizing) -> int | None:
        """Return the tokens that each request is owed. The gate holds the server to this figure."""
        if knobs.ctx_size is None and sizing.native_ctx:
            return sizing.native_ctx // (knobs.slots or 1)
        return knobs.ctx_per_slot

    # Access

    @property
    def api_key_env(self) -> str | None:
        """Return the variable that holds the server's key: the entry's, or the engine's own if this shell sets that."""
        if self.entry.api_key_env:
            return self.entry.api_key_env
        if os.environ.get(self.key_variable) and self.key_variable not in self.entry.env:
            return self.key_variable
        return None

    @property
    def has_key(self) -> bool:
        """Return True if the server will ask for an API key."""
        return bool(self.api_key_env) or is_usable_key(self.entry.env.get(self.key_variable, ""))

    @property
    def key_variables(self) -> dict[str, str]:
        """Return the variable in which the engine expects its key, mapped to the user's variable that holds it."""
        if not self.api_key_env:
            return {}
        return {self.key_variable: self.api_key_env}

    def flags_open_to_any_page(self, installation: Installation | None) -> list[str]:
        """Return the flags that reach files or tools, if every web page may read this server."""
        return []

    # Installation

    @staticmethod
    def recipe(spec: EngineSpec) -> Recipe | None:
        """Return how we install this pin, or None for an engine that the user provides."""
        return None

    @abstractmethod
    def installed(self) -> Installation | None:
        """Return the installed engine, or None if there is none. Raise if what is installed is not the pin."""

    @abstractmethod
    def install(self, progress: Progress) -> Installation:
        """Install the pin. This is called only after `installed` has found nothing."""

    def tools_needed(self, installation: Installation | None) -> dict[str, bool]:
        """Return the tools that the engine needs to be installed and to start, and whether this box has each."""
        return {}

    # Weights and memory

    @abstractmethod
    def locate(self, ask_hub: AskHub = AskHub.IF_NEEDED) -> Bundle:
        """Return the files to load, without downloading any."""

    @abstractmethod
    def pull(self, bundle: Bundle, progress: Progress) -> Bundle:
        """Download the files that are missing, and return the bundle as it then lies on disk."""

    @abstractmethod
    def size(self, bundle: Bundle, installation: Installation | None, box: Box = NO_CARDS) -> Sizing:
        """Return the memory needed: by the engine's own dry run if it is installed and has one, else by formula."""

    @property
    def smaller_kv_types(self) -> tuple[str, ...]:
        """Return the cache types that advice may offer."""
        return ()

    def checkpoints_mib(self, bundle: Bundle, installation: Installation | None) -> float:
        """Return what this build's checkpoints may grow to. It makes no dry run, so advice can search with it."""
        return 0

    def has_default_cache(self, installation: Installation | None) -> bool:
        """Return True if the server would keep a prompt cache that nothing caps, so that the fit may cap it."""
        return False

    def warmth(self, bundle: Bundle, installation: Installation | None, box: Box, sizing: Sizing, depth: int) -> Warmth:
        """Return how many conversations of `depth` tokens stay warm. That depth fits one request's context."""
        return Warmth(None, f"we do not know how {self.title} caches prompts")

    def devices(self, installation: Installation | None) -> list[Gpu] | None:
        """Return the GPUs that the server would see, or None to go by the drivers."""
        return None

    # Launch

    @abstractmethod
    def invocation(
        self, bundle: Bundle | None, installation: Installation | None, allowance: Allowance | None
    ) -> Invocation:
        """Return what to run. Whatever is not known yet appears as a placeholder in angle brackets."""

    def stand_in(self, bundle: Bundle, installation: Installation, plan: StandInPlan) -> Invocation:
        """Return a server that treats requests as this entry's would, with no weights. See `has_stand_in`."""
        raise NotImplementedError

    @abstractmethod
    def check_peers(self, bundle: Bundle, installation: Installation, sizing: Sizing) -> None:
        """Refuse to start unless every other box that takes part is ready."""

    def named_files(self) -> list[Path]:
        """Return the files that the flags and variables name, such as adapters and a chat template."""
        template = self.resolve_knobs().template_file
        if not template:
            return []
        return [self.entry.folder / template]

    def from_anywhere(self, words: list[str]) -> list[str]:
        """Return a command line with the relative paths from `extra_args` made absolute.

        We start a server in the registry's folder, but a router that is given its command line does not.
        """
        named_files = self.named_files()
        absolute = {}
        for word in self.entry.extra_args:
            path = self.entry.folder / word
            if path in named_files:
                absolute[word] = str(path)
        return [absolute.get(word, word) for word in words]

    def expects_gpu(self, installation: Installation) -> bool:
        """Return True if a load that lands on the CPU has gone wrong."""
        return False

    # The log

    @staticmethod
    @abstractmethod
    def read_log(path: Path) -> LogFacts:
        """Return the figures in one of this engine's logs, and the cause if the load failed."""

    @staticmethod
    def read_traffic(running: Running) -> Traffic:
        """Return what a running server's log and counters show of its requests, without asking it for a token."""
        return Traffic()

    @staticmethod
    def recognises_log(start: bytes) -> bool:
        """Return True if a log that begins with these bytes is surely this engine's."""
        return False

    @staticmethod
    def uses_gpu(observed: LogFacts) -> bool | None:
        """Return whether any weights or cache landed on a GPU, or None if the log does not say."""
        return None

    @staticmethod
    def pool_of(buffer: str) -> str | None:
        """Return the pool that holds a buffer that the log names, or None if the name stands for several pools."""
        return buffer

    def _require_known_keys(self, entry: Entry) -> None:
        for key in entry.keys_in_use():
            table = key.partition(".")[0]
            if key not in self.keys and table not in COMMON_KEYS:
                message = f"{entry.label}: {self.title} has no {key}, and no equivalent."
                hint = f"Remove it, from [defaults] too if it is set there. {self.instead_of.get(key, '')}"
                raise BadInput(Cause.NO_EQUIVALENT, message, hint.strip())

    def _without_contradicting_flags(self, entry: Entry, winning_keys: tuple[str, ...]) -> Entry:
        given = user_flags(entry, self.canonical).folded()
        kept = given
        for key, flags_of_key in self.keys.items():
            table = key.partition(".")[0]
            if key in winning_keys or table in winning_keys:
                kept = _give_way(kept, flags_of_key, attrgetter(key)(entry))
        if kept.words == given.words:
            return entry
        return replace(entry, extra_args=tuple(kept.words))


def budget_in_force(reasoning: Switch, budget: int | None) -> int | None:
    """Return the cap on thinking tokens, or None where thinking is off or unlimited."""
    if reasoning == "off" or budget is None or budget < 0:
        return None
    return budget


def kv_type_overrides(kind: str) -> Overrides:
    """Return the overrides that give the KV cache this type.

    K and V change together, since GPU back ends have fast kernels only for matching types.
    """
    return {"cache_type_k": kind, "cache_type_v": kind}


def speculation_tunable(method: str, supported: list[str], has_mtp: bool = False) -> Tunable:
    """Return the kinds of speculation to try in place of `method`, among those that need no second model.

    Speculation that is on is tried off, since a draft that is seldom accepted is slower than none.
    """
    alternatives = []
    if method != "off":
        alternatives.append("off")
    else:
        if has_mtp and "mtp" in supported:
            alternatives.append("mtp")
        if "ngram" in supported:
            alternatives.append("ngram")
    return Tunable("speculation", ("decode",), [{"speculative": name} for name in alternatives])


def device_variables_of(entry: Entry) -> list[str]:
    """Return the names of the variables with which an entry chooses its GPUs."""
    in_use = []
    for names in DEVICE_VARIABLES_BY_BACKEND.values():
        in_use += [name for name in names if name in entry.env]
    return in_use


def with_chosen_cards(entry: Entry, box: Box) -> Box:
    """Return a planned box with only the cards that the entry chooses by number.

    A real box was read with the entry's variables, so it is returned as it is. A choice that matches no card is
    ignored, since it was written for some other box.
    """
    if not box.planned:
        return box
    card_by_number = {str(index): card for index, card in enumerate(box.cards)}
    for variable in device_variables_of(entry):
        numbers = dict.fromkeys(word.strip() for word in entry.env[variable].split(","))
        cards = tuple(card_by_number[number] for number in numbers if number in card_by_number)
        if cards:
            return replace(box, cards=cards)
    return box


def _give_way(extra: Flags, flags_of_key: str, value: object) -> Flags:
    """Return `extra`, changed so that it no longer contradicts a key that has this value.

    `flags_of_key` is the key's value in `Engine.keys`.
    """
    pattern, _, field = flags_of_key.partition(" ")
    if not field:
        contradicting = []
        for flag in extra.items:
            if pattern and re.fullmatch(pattern, flag.name):
                contradicting.append(flag.name)
        return extra.without(*contradicting)
    if pattern not in extra:
        return extra
    fields = extra.json(pattern) | {field: value}
    return extra.with_json(pattern, {name: given for name, given in fields.items() if given is not None})
