"""A short hash of what an entry says, which tells whether a stored run or a running server is still that entry's."""

import json
import os
from pathlib import Path
from typing import Any

from msgspec.structs import fields

from orchestrator.registry.schema import GateSettings, Model, Table
from orchestrator.runs.records import fingerprint, to_plain

# A key that has its default is left out, so that adding a key changes no fingerprint. Format 1 counted these even at
# their defaults, and so they always will be. Never add to this list.
_ALWAYS_COUNTED = {
    "Model": "kind host port sampling speculative health_timeout_s stall_timeout_s memory_floor_mib drop_page_cache "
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


def configuration_of(model: Model, *, with_gate: bool = False) -> str:
    """The entry's fingerprint. It covers the template's text, and not the entry's place in its file."""
    counted = _counted(model)
    if not with_gate:
        del counted["gate"]
    template = model.chat_template_file
    return fingerprint(counted, template.read_bytes() if template and template.is_file() else None)


def portable_configuration_of(model: Model) -> str:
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
