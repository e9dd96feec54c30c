"""The registry's types. The fields of each table are its keys.

A short hash of what an entry says, which tells whether a stored run or a running server is still that entry's.
"""

import json
import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct
from msgspec.structs import fields, replace

from orchestrator.causes import Cause
from orchestrator.errors import BadInput, did_you_mean
from orchestrator.runs.records import fingerprint, to_plain

NOTHINK = "-nothink"
AUTO = "auto"
NEW_CONTEXT = 32768  # of a model that is added with none
CONTAINER_KEYS = ("runtime", "container_args", "mounts")

Switch = Literal["on", "off", "auto"]
Kind = Literal["chat", "multimodal", "embedding", "rerank"]
VECTOR_KINDS = ("embedding", "rerank")  # these generate no text
Method = Literal["draft", "mtp", "dspark", "eagle3", "ngram"]
OneOrMore = str | tuple[str, ...]
Positive = Annotated[int, Meta(gt=0, le=2**31)]
Count = Annotated[int, Meta(ge=0, le=2**31)]
CountOrUnlimited = Annotated[int, Meta(ge=-1, le=2**31)]
Seconds = Annotated[float, Meta(gt=0, le=10**7)]
Ratio = Annotated[float, Meta(ge=0, le=1)]


class Table(Struct, frozen=True, kw_only=True):
    """A TOML table."""


class Sampling(Table, frozen=True):
    temp: Annotated[float, Meta(ge=0)] | None = None
    top_p: Ratio | None = None
    top_k: CountOrUnlimited | None = None
    min_p: Ratio | None = None


class Speculative(Table, frozen=True):
    method: Literal[Method, "off"] = "off"
    draft: str | None = None
    tokens: Positive | None = None


class GateSettings(Table, frozen=True):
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
    max_lost_codes: Annotated[int, Meta(ge=0, le=2)] = 0  # a document has three
    require: tuple[str, ...] = ()
    suites: tuple[Path, ...] = ()
    keep_going: bool = False
    baseline: str | None = None  # an entry's name, or a file
    max_kl: Annotated[float, Meta(gt=0, le=10)] | None = None

    @property
    def checks_with_no_floor(self) -> list[str]:
        """Return the checks whose floor is 0. Anything passes them, so they count as waived."""
        floors = {"accuracy": self.min_accuracy, "prompt_cache": self.min_cache_ratio}
        return [name for name, floor in floors.items() if floor == 0]


class EngineSettings(Table, frozen=True):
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
    """A machine to plan for. Its sizes are what is available, such as "24GiB"."""

    gpus: tuple[str, ...] = ()
    host_memory: str | None = None
    bandwidth_gb_s: Annotated[float, Meta(gt=0, le=10**6)] | None = None


class EntrySettings(Table, frozen=True):
    """The keys of a model's table. None leaves a knob to the engine."""

    engine: str | None = None
    image: str | None = None  # in place of its engine's source
    kind: Kind = "chat"
    repo: str | None = None
    revision: str | None = None
    quant: str | None = None
    file: str | None = None
    mmproj: str | None = None
    primary: bool = False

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

    health_timeout_s: Seconds = 900
    stall_timeout_s: Seconds = 300
    memory_floor_mib: Count = 1024
    drop_page_cache: bool = False
    gate: GateSettings = GateSettings()


INNER_TABLES: dict[str, type[Table]] = {"sampling": Sampling, "speculative": Speculative, "gate": GateSettings}


class EngineSpec(EngineSettings, frozen=True, kw_only=True):
    """One table under [engines]."""

    name: str
    where: str

    @property
    def container_image(self) -> str | None:
        return None if self.bin_dir else self.image  # the user's own build wins

    def with_image(self, image: str) -> "EngineSpec":
        """The same kind of engine from another image, run in the same way."""
        kept = {key: getattr(self, key) for key in ("name", "where", "kind", *CONTAINER_KEYS)}
        return EngineSpec(image=image, **kept)


class Entry(EntrySettings, frozen=True, kw_only=True):
    """One entry with its inheritance resolved."""

    name: str
    where: str
    folder: Path  # where its relative paths start
    engine_spec: EngineSpec
    # A twin's own `reasoning` replaces the thinking switches in the `extra_args` that it inherits.
    reasoning_beats_args: bool = False

    @property
    def card_name(self) -> str:
        return self.name.removesuffix(NOTHINK)

    @property
    def label(self) -> str:
        """How an error names it, such as "qwen3-8b (models.toml:12)"."""
        return f"{self.name} ({self.where})"

    def keys_in_use(self) -> list[str]:
        """The keys that it sets to something other than their default, such as `sampling.temp`."""
        return _changed_keys(self, EntrySettings())

    @property
    def slots(self) -> int | None:
        return None if self.n_parallel == "auto" else self.n_parallel

    @property
    def has_weights(self) -> bool:
        return bool(self.repo or self.file)

    def is_twin_of(self, other: "Entry") -> bool:
        """Twins are entries with the same weights and the same port."""
        same_quant = (self.quant or "").lower() == (other.quant or "").lower()
        return same_quant and all(getattr(self, k) == getattr(other, k) for k in ("repo", "file", "revision", "port"))


def _changed_keys(table: Table, defaults: Table) -> list[str]:
    changed = []
    for key in defaults.__struct_fields__:
        value, default = getattr(table, key), getattr(defaults, key)
        if isinstance(value, Table):
            changed += [f"{key}.{inner}" for inner in _changed_keys(value, default)]
        elif value not in (default, ""):
            changed.append(key)
    return changed


class Vocabulary(Struct, frozen=True):
    """The names that higher layers define, and that a registry may use."""

    engine_sources: Mapping[str, tuple[str, ...]]  # for each kind of engine, the keys that can pin it
    corpora: Collection[str]


class Registry(Struct, frozen=True):
    path: Path
    vocabulary: Vocabulary
    entries: dict[str, Entry]
    engines: dict[str, EngineSpec]
    packaged: bool = False  # ours, and so not to be edited
    boxes: dict[str, BoxSettings] = {}
    defaults: dict[str, Any] = {}

    def entry(self, name: str) -> Entry:
        if name in self.entries:
            return self.entries[name]
        if base := self.entries.get(name.removesuffix(NOTHINK)):
            return replace(base, name=name, reasoning="off", reasoning_beats_args=True, primary=False)
        raise BadInput(
            Cause.UNKNOWN_MODEL, f"{self.path} has no model called {name}.", did_you_mean(name, self.entries)
        )

    def with_twins(self, names: list[str]) -> list[Entry]:
        """Each name with its declared twins, the primary first. A -nothink name stands alone."""
        chosen: dict[str, Entry] = {}
        for model in map(self.entry, names):
            twins = [model]
            if not model.name.endswith(NOTHINK):
                twins += filter(model.is_twin_of, self.entries.values())
            chosen |= {twin.name: twin for twin in sorted(twins, key=lambda twin: not twin.primary)}
        return list(chosen.values())


# A key that has its default is left out, so that adding a key changes no fingerprint. Format 1 counted these even at
# their defaults, and so they always will be. Never add to this list.
_ALWAYS_COUNTED = {
    "Entry": "kind host port sampling speculative health_timeout_s stall_timeout_s memory_floor_mib drop_page_cache "
    "gate reasoning_beats_args",
    "Sampling": "temp top_p top_k min_p",
    "Speculative": "method draft tokens",
    "GateSettings": "corpus prompt_tokens max_tokens json_schema min_cache_ratio min_accuracy min_decode_tps "
    "max_truncated request_timeout_s advisory",
    "EngineSpec": "kind conda git commit cmake_args archive sha256 pip image bin_dir version",
}
_NO_BEARING = (
    *("folder", "chat_template_file", "health_timeout_s", "stall_timeout_s", "drop_page_cache"),
    *("host", "port", "allow_keyless", "allowed_origins"),
)


def configuration_of(model: Entry, *, with_gate: bool = False) -> str:
    """The entry's fingerprint. It covers the template's text, and not the entry's place in its file."""
    counted = _counted(model)
    if not with_gate:
        del counted["gate"]
    template = model.chat_template_file
    return fingerprint(counted, template.read_bytes() if template and template.is_file() else None)


def portable_configuration_of(model: Entry) -> str:
    """The same in every clone of the project, and blind to the keys that cannot change a verdict. Cards hold it."""
    counted = {key: value for key, value in _counted(model).items() if key not in _NO_BEARING}
    counted["gate"].pop("suites", None)
    text = json.dumps(to_plain(counted), sort_keys=True)
    for place in (model.folder, Path.home()):
        text = text.replace(json.dumps(f"{place}{os.sep}").strip('"'), "")
    template = model.chat_template_file
    template_words = template.read_bytes().split() if template and template.is_file() else None
    return fingerprint(text, template_words, suites_of(model.gate))


def suites_of(settings: GateSettings) -> str:
    """The fingerprint of what its suite files hold."""
    return fingerprint([path.read_bytes() for path in settings.suites if path.is_file()])


def baseline_of(settings: GateSettings) -> str:
    """The fingerprint of its baseline's file, once that has been found."""
    path = Path(settings.baseline or "")
    return fingerprint(path.read_bytes() if path.is_file() else None)


def _counted(table: Table) -> dict[str, Any]:
    always = _ALWAYS_COUNTED.get(type(table).__name__, "").split()
    counted = {}
    for field in fields(table):
        value = getattr(table, field.name)
        is_default = value in (field.default, {})
        if field.name not in ("where", "primary") and (field.name in always or not is_default):
            counted[field.name] = _counted(value) if isinstance(value, Table) else value
    return counted
