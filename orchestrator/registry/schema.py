"""The registry's types, and the fingerprints of an entry.

The fields of each Table are the keys that a registry may use. A fingerprint is a short hash of what an entry says,
which tells whether a stored run or a running server still belongs to that entry.
"""

import json
import os
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct
from msgspec.structs import fields, replace

from orchestrator.causes import Cause
from orchestrator.errors import BadInput, did_you_mean
from orchestrator.runs.records import fingerprint, to_plain

STALL_TIMEOUT_S = 300
NOTHINK = "-nothink"
AUTO = "auto"
NEW_CONTEXT = 32768  # the ctx_size of an entry that is added without one
CONTAINER_KEYS = ("runtime", "container_args", "mounts")
VECTOR_KINDS = ("embedding", "rerank")  # models of these kinds generate no text

# A fingerprint leaves out a key that has its default, so that a new key changes no fingerprint. The fingerprints in
# stored records count these keys of each class even at their defaults. Never add to this list.
_ALWAYS_COUNTED = {
    "Entry": "kind host port sampling speculative health_timeout_s stall_timeout_s memory_floor_mib drop_page_cache "
    "gate reasoning_beats_args",
    "Sampling": "temp top_p top_k min_p",
    "Speculative": "method draft tokens",
    "GateSettings": "corpus prompt_tokens max_tokens json_schema min_cache_ratio min_accuracy min_decode_tps "
    "max_truncated request_timeout_s advisory",
    "EngineSpec": "kind conda git commit cmake_args archive sha256 pip image bin_dir version",
}
_NEVER_COUNTED = ("where", "primary", "needs")
_NOT_PORTABLE = (
    "folder",
    "chat_template_file",
    "health_timeout_s",
    "stall_timeout_s",
    "drop_page_cache",
    "host",
    "port",
    "allow_keyless",
    "allowed_origins",
    "aliases",
)

Switch = Literal["on", "off", "auto"]
Kind = Literal["chat", "multimodal", "embedding", "rerank"]
Method = Literal["draft", "mtp", "dflash", "dspark", "eagle3", "ngram"]
OneOrMore = str | tuple[str, ...]
Positive = Annotated[int, Meta(gt=0, le=2**31)]
Count = Annotated[int, Meta(ge=0, le=2**31)]
CountOrUnlimited = Annotated[int, Meta(ge=-1, le=2**31)]
Seconds = Annotated[float, Meta(gt=0, le=10**7)]
Ratio = Annotated[float, Meta(ge=0, le=1)]


class Table(Struct, frozen=True, kw_only=True):
    """A Table is one kind of TOML table in a registry. Its fields are the keys."""


class Sampling(Table, frozen=True):
    """This holds an entry's `sampling` table: how the server picks tokens unless a request says otherwise."""

    temp: Annotated[float, Meta(ge=0)] | None = None
    top_p: Ratio | None = None
    top_k: CountOrUnlimited | None = None
    min_p: Ratio | None = None


class Speculative(Table, frozen=True):
    """This holds an entry's `speculative` table: how tokens are drafted ahead of the model."""

    method: Literal[Method, "off"] = "off"
    draft: str | None = None
    tokens: Positive | None = None


class Needs(Table, frozen=True):
    """This holds an entry's `needs` table: what must be done before its server can start."""

    image: str | None = None  # an image that no registry has
    build: str | None = None  # how that image is built, in words for the user
    files: dict[str, str] = {}  # where each comes from, by its path
    nodes: Positive | None = None
    steps: tuple[str, ...] = ()  # those that we cannot see done


class GateSettings(Table, frozen=True):
    """This holds an entry's `gate` table: what the gate asks of the server, and what it accepts."""

    corpus: str = "builtin"  # one of `Vocabulary.corpora`
    prompt_tokens: Positive | None = None
    max_tokens: Positive = 4096
    json_schema: bool = False
    min_cache_ratio: Ratio = 0.8
    min_accuracy: Ratio = 0.5
    min_decode_tps: Annotated[float, Meta(gt=0)] | None = None
    max_truncated: Count = 0
    request_timeout_s: Seconds = 1800
    advisory: tuple[str, ...] = ()
    max_lost_codes: Annotated[int, Meta(ge=0, le=2)] = 0  # a document has three codes
    require: tuple[str, ...] = ()
    suites: tuple[Path, ...] = ()
    min_suite_score: Ratio = 1
    clients: tuple[str, ...] = ()
    keep_going: bool = False
    baseline: str | None = None  # an entry's name, or a file
    max_kl: Annotated[float, Meta(gt=0, le=10)] | None = None

    @property
    def checks_with_no_floor(self) -> list[str]:
        """Return the checks whose floor is 0. Anything passes them, so they count as waived."""
        floors = {"accuracy": self.min_accuracy, "prompt_cache": self.min_cache_ratio, "suite": self.min_suite_score}
        return [name for name, floor in floors.items() if floor == 0]


class EngineSettings(Table, frozen=True):
    """This holds the keys of an `[engines.NAME]` table: which build of an engine to use, and where it comes from."""

    kind: str = "llama.cpp"  # one of `Vocabulary.engine_sources`
    conda: str | dict[str, str] | None = None
    git: str | None = None
    commit: str | None = None
    cmake_args: tuple[str, ...] = ()
    archive: OneOrMore | dict[str, OneOrMore] | None = None
    sha256: OneOrMore | dict[str, OneOrMore] | None = None
    pip: str | None = None
    image: str | None = None
    runtime: Literal["docker", "podman"] | None = None
    container_args: tuple[str, ...] = ()
    mounts: tuple[str, ...] = ()
    bin_dir: Path | None = None
    version: str | None = None


class BoxSettings(Table, frozen=True):
    """This holds a `[boxes.NAME]` table: a machine to plan for. Its sizes, such as "24GiB", are what is available."""

    gpus: tuple[str, ...] = ()
    host_memory: str | None = None
    bandwidth_gb_s: Annotated[float, Meta(gt=0, le=10**6)] | None = None


class EntrySettings(Table, frozen=True):
    """This holds the keys of a `[models.NAME]` table. None leaves a setting to the engine."""

    engine: str | None = None
    image: str | None = None  # in place of its engine's source
    kind: Kind = "chat"
    repo: str | None = None
    revision: str | None = None
    quant: str | None = None
    file: str | None = None
    mmproj: str | None = None
    primary: bool = False
    aliases: tuple[str, ...] = ()  # more names that its server answers to

    host: str = "127.0.0.1"
    port: Annotated[int, Meta(gt=0, le=65535)] = 8080
    api_key_env: str | None = None
    allow_keyless: bool = False
    allowed_origins: tuple[str, ...] = ()

    ctx_size: Count | None = None
    n_parallel: Positive | Literal["auto"] | None = None
    n_gpu_layers: CountOrUnlimited | Literal["all", "auto"] | None = None
    n_cpu_moe: Count | None = None
    flash_attn: Switch | None = None
    batch_size: Positive | None = None
    ubatch_size: Positive | None = None
    cache_type_k: str | None = None
    cache_type_v: str | None = None
    cache_ram_mib: CountOrUnlimited | None = None
    threads: CountOrUnlimited | None = None
    mmap: bool | None = None

    reasoning: Switch | None = None
    reasoning_budget: CountOrUnlimited | None = None
    reasoning_format: str | None = None
    reasoning_parser: str | None = None
    reasoning_effort: str | None = None
    tool_parser: str | None = None
    chat_template_file: Path | None = None
    system_prompt: str | None = None
    sampling: Sampling = Sampling()
    speculative: Speculative = Speculative()

    nodes: tuple[str, ...] = ()
    ssh_args: tuple[str, ...] = ()
    rpc: tuple[str, ...] = ()
    env: dict[str, str] = {}
    node_env: dict[str, dict[str, str]] = {}
    extra_args: tuple[str, ...] = ()
    needs: Needs = Needs()

    health_timeout_s: Seconds = 900
    stall_timeout_s: Seconds = STALL_TIMEOUT_S
    memory_floor_mib: Count = 1024
    drop_page_cache: bool = False
    gate: GateSettings = GateSettings()


INNER_TABLES: dict[str, type[Table]] = {
    "sampling": Sampling,
    "speculative": Speculative,
    "gate": GateSettings,
    "needs": Needs,
}


class EngineSpec(EngineSettings, frozen=True, kw_only=True):
    """An EngineSpec is one `[engines.NAME]` table, with its name and its place in the registry."""

    name: str
    where: str  # such as "models.toml:12"

    @property
    def container_image(self) -> str | None:
        """Return the image that the engine runs in, if any. The user's own build wins over an image."""
        if self.bin_dir:
            return None
        return self.image

    def with_image(self, image: str) -> "EngineSpec":
        """Return the same kind of engine from another image, run in the same way."""
        kept = {key: getattr(self, key) for key in ("name", "where", "kind", *CONTAINER_KEYS)}
        return EngineSpec(image=image, **kept)


class Entry(EntrySettings, frozen=True, kw_only=True):
    """An Entry is one `[models.NAME]` table, with all that it inherits."""

    name: str
    where: str  # such as "models.toml:12"
    folder: Path  # where its relative paths start
    engine_spec: EngineSpec
    # A twin's own `reasoning` replaces the thinking switches in the `extra_args` that it inherits.
    reasoning_beats_args: bool = False

    @property
    def card_name(self) -> str:
        """Return the name of the entry's card, which twins share."""
        return self.name.removesuffix(NOTHINK)

    @property
    def label(self) -> str:
        """Return the entry as an error names it, such as "qwen3-8b (models.toml:12)"."""
        return f"{self.name} ({self.where})"

    @property
    def served_names(self) -> list[str]:
        """Return every name that the entry's server answers to, its own first."""
        return list(dict.fromkeys([self.name, *self.aliases]))

    @property
    def slots(self) -> int | None:
        """Return how many requests are served at once, or None if the engine chooses."""
        if self.n_parallel == "auto":
            return None
        return self.n_parallel

    @property
    def has_weights(self) -> bool:
        return bool(self.repo or self.file)

    def keys_in_use(self) -> list[str]:
        """Return the keys that are set to something other than their default, such as `sampling.temp`."""
        return _changed_keys(self, EntrySettings())

    def is_twin_of(self, other: "Entry") -> bool:
        """Return True if both entries have the same weights and the same port."""
        return (
            self.repo == other.repo
            and self.file == other.file
            and self.revision == other.revision
            and (self.quant or "").lower() == (other.quant or "").lower()
            and self.port == other.port
        )


class Vocabulary(Struct, frozen=True):
    """This holds the names that a registry may use, but that higher layers define."""

    engine_sources: Mapping[str, tuple[str, ...]]  # for each kind of engine, the keys that can pin it
    corpora: Collection[str]
    shipped_names: Callable[[], Collection[str]] = tuple  # of the entries that `add` copies


class Registry(Struct, frozen=True):
    """A Registry is a whole models.toml, checked and resolved."""

    path: Path
    vocabulary: Vocabulary
    entries: dict[str, Entry]
    engines: dict[str, EngineSpec]
    packaged: bool = False  # it is one that we ship, and so is not to be edited
    boxes: dict[str, BoxSettings] = {}
    defaults: dict[str, Any] = {}

    @property
    def default_kind(self) -> str:
        """Return the kind of the engine that an entry gets if it names none."""
        return self.engines.get(self.defaults.get("engine", ""), EngineSettings()).kind

    def entry(self, name: str) -> Entry:
        """Return the entry of this name. Every entry has a -nothink twin, whether or not it is written out."""
        if name in self.entries:
            return self.entries[name]
        base = self.entries.get(name.removesuffix(NOTHINK))
        if base is None:
            message = f"{self.path} has no model called {name}."
            hint = did_you_mean(name, self.entries)
            if name.removesuffix(NOTHINK) in self.vocabulary.shipped_names():
                hint = f"Run `orchestrator add {name.removesuffix(NOTHINK)}`, which copies the shipped entry."
            raise BadInput(Cause.UNKNOWN_MODEL, message, hint)
        return replace(base, name=name, reasoning="off", reasoning_beats_args=True, primary=False, aliases=())

    def with_twins(self, names: list[str]) -> list[Entry]:
        """Return each named entry with its declared twins, the primary one first. A -nothink name stands alone."""
        entries: dict[str, Entry] = {}
        for name in names:
            entry = self.entry(name)
            twins = [entry]
            if not name.endswith(NOTHINK):
                twins += [other for other in self.entries.values() if entry.is_twin_of(other)]
            for twin in sorted(twins, key=lambda twin: not twin.primary):
                entries[twin.name] = twin
        return list(entries.values())


def is_alias(text: str) -> bool:
    """Return True if both engines would take this text as one name. A comma would split it, and a dash make a flag."""
    return bool(text) and text == text.strip() and text.isprintable() and "," not in text and not text.startswith("-")


def entry_fingerprint(entry: Entry, *, with_gate: bool = False) -> str:
    """Return the entry's fingerprint. It covers the text of the chat template, but not the entry's line in its file."""
    values = _counted_values(entry)
    if not with_gate:
        del values["gate"]
    return fingerprint(values, _contents_of(entry.chat_template_file))


def portable_fingerprint(entry: Entry) -> str:
    """Return the fingerprint that cards hold.

    It is the same in every clone of a project, and leaves out the keys that cannot change a verdict.
    """
    values = {key: value for key, value in _counted_values(entry).items() if key not in _NOT_PORTABLE}
    values["gate"].pop("suites", None)
    text = json.dumps(to_plain(values), sort_keys=True)
    for folder in (entry.folder, Path.home()):
        folder_in_json = json.dumps(f"{folder}{os.sep}").strip('"')
        text = text.replace(folder_in_json, "")

    template = _contents_of(entry.chat_template_file)
    template_words = None if template is None else template.split()  # a clone may have other line ends
    return fingerprint(text, template_words, suites_fingerprint(entry.gate))


def suites_fingerprint(settings: GateSettings) -> str:
    """Return the fingerprint of the contents of a gate's suite files."""
    return fingerprint([path.read_bytes() for path in settings.suites if path.is_file()])


def baseline_fingerprint(settings: GateSettings) -> str:
    """Return the fingerprint of a gate's baseline. `settings.baseline` must already be resolved to a file."""
    return fingerprint(_contents_of(Path(settings.baseline or "")))


def _contents_of(path: Path | None) -> bytes | None:
    if path and path.is_file():
        return path.read_bytes()
    return None


def _counted_values(table: Table) -> dict[str, Any]:
    """Return the values of a table that count in a fingerprint."""
    always_counted = _ALWAYS_COUNTED.get(type(table).__name__, "").split()
    values = {}
    for field in fields(table):
        value = getattr(table, field.name)
        is_default = value in (field.default, {})
        if field.name in _NEVER_COUNTED or (is_default and field.name not in always_counted):
            continue
        if isinstance(value, Table):
            value = _counted_values(value)
        values[field.name] = value
    return values


def _changed_keys(table: Table, defaults: Table) -> list[str]:
    changed = []
    for key in defaults.__struct_fields__:
        value = getattr(table, key)
        default = getattr(defaults, key)
        if isinstance(value, Table):
            changed += [f"{key}.{inner_key}" for inner_key in _changed_keys(value, default)]
        elif value not in (default, ""):
            changed.append(key)
    return changed
