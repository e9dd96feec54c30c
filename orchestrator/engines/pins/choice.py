"""Choose a llama.cpp that runs on this box and uses its GPU, for a new registry or a new entry."""

import json
import shutil
import tomllib
from typing import Any

import msgspec
from msgspec import Struct

from orchestrator.engines.pins import git
from orchestrator.engines.pins.kernels import mismatch, runs_on
from orchestrator.engines.pins.store import this_platform
from orchestrator.host.hardware import Hardware, this_hardware
from orchestrator.host.nvidia import GB10_CAPABILITY
from orchestrator.registry.load import engine_of_kind, unused_name
from orchestrator.registry.schema import NOTHINK, EngineSettings, EngineSpec, Registry
from orchestrator.registry.shipped import shipped_text, tables_in
from orchestrator.settings import DATA_DIR

_STARTER_COMMENT = """# Your models. docs/registry.md describes every key.
# `orchestrator add NAME` registers one: by its weights, by its command, or as it is shipped.

"""
_KIND = EngineSettings().kind
WITHOUT_A_GPU = ("cpu", "arm")


class Pin(Struct, frozen=True):
    """A Pin is an `[engines.NAME]` table that we can offer."""

    name: str
    table: dict[str, Any]

    def is_same_as(self, spec: EngineSpec) -> bool:
        written = {key: getattr(spec, key) for key in self.table}
        return json.dumps(written) == json.dumps(self.table) and not spec.bin_dir  # in JSON a tuple equals a list


class _Archive(Struct, frozen=True):
    """This holds one build of the release, and what it needs of a box."""

    name: str
    platform: str
    sha256: dict[str, str]  # by the file's name
    glibc: tuple[int, ...] = ()
    toolkit: tuple[int, int] = (0, 0)
    architectures: list[str] = []

    def suits(self, hardware: Hardware) -> bool:
        if self.platform != this_platform() or hardware.glibc < self.glibc:
            return False
        if not self.architectures or hardware.cuda_version is None:
            return True
        architectures = self.architectures
        if hardware.cuda_version < self.toolkit:
            # A driver runs the finished kernels of a later toolkit of its own major version, but cannot compile any.
            is_same_major = hardware.cuda_version[0] == self.toolkit[0]
            architectures = [word for word in architectures if is_same_major and word.endswith("-real")]
        return all(runs_on(architectures, capability) for capability in hardware.capabilities)


class _Release(Struct, frozen=True):
    """This holds the file llama-release.toml."""

    commit: str
    downloads: str
    archives: list[_Archive]

    def ready_built_for(self, hardware: Hardware) -> dict[str, Pin]:
        """Return a pin for each kind of archive that runs on this hardware, by its name."""
        pins: dict[str, Pin] = {}
        for archive in self.archives:
            if archive.name not in pins and archive.suits(hardware):
                table = {
                    "kind": _KIND,
                    "archive": {archive.platform: [self.downloads + file for file in archive.sha256]},
                    "sha256": {archive.platform: list(archive.sha256.values())},
                }
                pins[archive.name] = Pin(archive.name, table)
        return pins

    def from_source(self, name: str, back_end_flag: str) -> Pin:
        """Return a build that CMake suits to the processor and the GPUs that it finds."""
        repository = self.downloads.partition("/releases/")[0]
        cmake_args = ["-DGGML_NATIVE=ON", back_end_flag]
        return Pin(name, {"kind": _KIND, "git": repository, "commit": self.commit, "cmake_args": cmake_args})


def pin_for(hardware: Hardware) -> Pin:
    """Return the best llama.cpp for this hardware. One that needs no compiler is preferred, except on a GB10."""
    release = msgspec.toml.decode((DATA_DIR / "llama-release.toml").read_bytes(), type=_Release)
    ready_built = release.ready_built_for(hardware)
    if GB10_CAPABILITY in hardware.capabilities:
        return Pin("spark", _shipped_table("spark"))
    if hardware.capabilities or (hardware.has_nvidia and not hardware.has_amd_card):
        if "cuda" in ready_built:
            return ready_built["cuda"]
        from_source = release.from_source("cuda", "-DGGML_CUDA=ON")
        if all(git.tools_needed(from_source.table["cmake_args"]).values()):
            return from_source
        return ready_built.get("vulkan", from_source)
    if hardware.has_amd_card:
        return ready_built.get("vulkan") or release.from_source("vulkan", "-DGGML_VULKAN=ON")
    return ready_built.get("metal") or ready_built.get("arm") or Pin("cpu", _shipped_table("cpu"))


def starter_text(halo: bool, model: str) -> str:
    """Return the text of a first registry: the engine for this box, and one shipped model with its twin."""
    text = shipped_for_this_box(halo)
    document = tomllib.loads(text)
    engines = tables_in(text, "engines")
    models = tables_in(text, "models")
    starter = _STARTER_COMMENT + text[text.index("[defaults]") : text.index("[engines.")]
    for name in dict.fromkeys([document["defaults"]["engine"], document["models"][model]["engine"]]):
        starter += engines[name]
    return starter + models[model] + models[model + NOTHINK].removesuffix("\n")


def shipped_for_this_box(halo: bool) -> str:
    """Return the text of the whole shipped registry, with a default engine that runs on this box."""
    text = shipped_text(halo)
    if halo:
        return text
    pin = pin_for(this_hardware({}))
    if pin.name == "spark":
        return text
    defaults = f'engine = "{pin.name}"\n'
    if f"[engines.{pin.name}]" not in text:
        defaults += f"\n[engines.{pin.name}]\n{_as_toml(pin.table)}"
    text = text.replace('engine = "spark"\n', defaults, 1)
    if pin.name in WITHOUT_A_GPU:  # an entry that asks for GPU layers is refused where there is no GPU
        text = text.replace("n_gpu_layers = 999\n", "")
    return text


def has_no_gpu_here() -> bool:
    """Return True if the engine for this box is one that uses no GPU."""
    return pin_for(this_hardware({})).name in WITHOUT_A_GPU


def engine_for(registry: Registry, kind: str, notes: list[str]) -> tuple[str | None, dict[str, dict[str, Any]]]:
    """Return the name of the engine for a new entry of this kind, and its table if the engine is new.

    Where the registry's own choice cannot run on this box, another is taken, and a note that says so is added.
    """
    name, new_engines = engine_of_kind(registry, kind)
    if name in new_engines and kind == "vllm" and not shutil.which("vllm"):
        return name, {name: _shipped_table("vllm")}
    if kind != _KIND or name not in registry.engines:
        return name, new_engines
    hardware = this_hardware({})
    if _has_a_pin_here(registry.engines[name]) and not mismatch(registry.engines[name], hardware):
        return name, new_engines

    pin = pin_for(hardware)
    chosen = next((spec.name for spec in registry.engines.values() if pin.is_same_as(spec)), None)
    if chosen is None:
        chosen = unused_name(pin.name, registry.engines)
        new_engines = {chosen: pin.table}
    notes.append(f"the engine {name} cannot run on this box, so it gets the engine {chosen}; --engine names another")
    return chosen, new_engines


def _has_a_pin_here(spec: EngineSpec) -> bool:
    pin = spec.conda or spec.archive
    return bool(spec.bin_dir) or not isinstance(pin, dict) or this_platform() in pin


def _shipped_table(name: str) -> dict[str, Any]:
    table: dict[str, Any] = tomllib.loads(shipped_text(halo=False))["engines"][name]
    return table


def _as_toml(table: dict[str, Any]) -> str:
    """Return the lines of a pin's table. Its values are the same in JSON, which saves `list` from importing tomlkit."""
    lines = []
    for key, value in table.items():
        if isinstance(value, dict):
            lines += [f"{key}.{platform} = {json.dumps(words, indent=4)}\n" for platform, words in value.items()]
        else:
            lines.append(f"{key} = {json.dumps(value)}\n")
    return "".join(lines)
