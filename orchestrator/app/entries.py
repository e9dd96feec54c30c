"""init, add and remove: write a registry, and put a model in it or take one out.

A file of any format that can be imported. Its contents say which, not its name.

import: another tool's file, as entries.
"""

from pathlib import Path
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from orchestrator import settings
from orchestrator.app.cards import update_cards
from orchestrator.app.project import Project
from orchestrator.causes import Cause
from orchestrator.configs import llama_swap, preset, recipes
from orchestrator.configs import original as words
from orchestrator.configs.drafts import Draft, Drafts, unused
from orchestrator.configs.original import Config, Original, Skipped, entry_name, not_a_config, read_yaml
from orchestrator.engines.flags import wanted_weights
from orchestrator.engines.target import Target
from orchestrator.errors import BadInput, Refused
from orchestrator.files import read_text_file
from orchestrator.host.box import is_halo
from orchestrator.registry.edit import add_tables, as_toml, free_ports, remove_tables, with_twin, write_starter
from orchestrator.registry.load import NAME
from orchestrator.registry.schema import AUTO, NEW_CONTEXT, NOTHINK, VECTOR_KINDS, Registry
from orchestrator.reports.cards.index import require_card_name
from orchestrator.secrets import without_secrets
from orchestrator.serving.server import running_servers
from orchestrator.weights.caches import Found, found_models
from orchestrator.weights.files import hub_keys, model_at
from orchestrator.weights.locate import Wanted, find_local

FoundModels = list[tuple[Found, list[str]]]  # each with the entries that name its file


class Added(Struct, frozen=True):
    added: list[str]
    port: int
    card: Path
    notes: list[str] = []


class Removed(Struct, frozen=True):
    removed: list[str]
    toml: str


def init(path: Path | None, halo: bool) -> Path:
    path = path or settings.models_toml() or Path("models.toml")
    write_starter(path, halo or is_halo())
    return path


def add(project: Project, name: str, *, twin: bool, **given: Any) -> Added:
    """`given` are registry keys, of which `repo` may be a hub URL or end in :QUANT."""
    _require_name(name)
    registry, keys = project.registry, {key: value for key, value in given.items() if value}
    keys |= _weights(registry, keys.get("repo"), keys.get("quant"), keys.get("file"))
    if keys.get("mmproj") or keys["kind"] == "multimodal":
        keys |= {"kind": "multimodal", "mmproj": _projector(keys.get("mmproj"))}
    writes_text = keys["kind"] not in VECTOR_KINDS
    if writes_text:
        keys.setdefault("ctx_size", NEW_CONTEXT)
    if keys["kind"] == "chat":
        del keys["kind"]
    keys.setdefault("port", next(free_ports(registry)))
    models = with_twin(name, keys | {"reasoning": "on"}) if twin and writes_text else {name: keys}

    def check(edited: Registry) -> None:
        target = Target(edited.entry(name))
        if "repo" not in keys:
            target.engine.locate()

    project.adopt(add_tables(registry, models, check=check))
    return _added(project, list(models))


def add_command(project: Project, name: str, command: list[str], engine: str | None) -> Added:
    """The entry has the command's flags, and no others of a new model's."""
    _require_name(name)
    argv = words.shell_words(command[0]) if len(command) == 1 else command  # pasted in quotes
    drafts = Drafts(project.registry, Path.cwd(), engine)
    draft = drafts.add(Original(name=name, words=argv))
    if "repo" not in draft.models[name]:
        model_at(Path(draft.models[name]["file"]))
    project.adopt(drafts.write(save=True))
    return _added(project, [name], draft.notes)


def found(project: Project) -> FoundModels:
    paths = {name: find_local(wanted_weights(model)) for name, model in project.registry.entries.items()}
    files = {name: path.resolve() for name, path in paths.items() if path}
    return [(one, [name for name in files if files[name] == one.path.resolve()]) for one in found_models()]


def remove(project: Project, names: list[str]) -> Removed:
    """A -nothink twin goes with its model."""
    registry = project.registry
    going = list(dict.fromkeys(one for name in names for one in _with_its_twin(registry, name)))
    for name in (name for name in names if name not in going):
        message = f"{name} has no entry: it is {registry.entry(name).card_name} with thinking off."
        raise BadInput(Cause.UNKNOWN_MODEL, message, "There is nothing to remove.")
    for server in running_servers():
        if project.owns(server.home) and {server.name, server.name.removesuffix(NOTHINK)} & {*going}:
            raise Refused(
                Cause.STILL_SERVING, f"{server.name} is being served.", f"Run `orchestrator stop {server.name}`."
            )
    edited, text = remove_tables(registry, going)
    project.adopt(edited)
    return Removed(going, without_secrets(text))


def _with_its_twin(registry: Registry, name: str) -> list[str]:
    model, namesake = registry.entries.get(name), registry.entries.get(name + NOTHINK)
    if model is None:
        return []
    return [name, namesake.name] if namesake and namesake.is_twin_of(model) else [name]


def _require_name(name: str) -> None:
    require_card_name(name)
    if not NAME.fullmatch(name) or name.endswith(NOTHINK):
        hint = "Use letters, digits and . _ + -; the twin is added for you."
        raise BadInput(Cause.BAD_NAME, f"{name!r} cannot be a name.", hint)


def _weights(registry: Registry, repo: str | None, quant: str | None, file: str | None) -> dict[str, str]:
    if repo:
        keys = hub_keys(repo)
        if file and not file.lower().endswith(".gguf"):
            raise BadInput(Cause.BAD_GGUF, f"{file} is not the name of a GGUF file.", "For a quant, use --quant.")
        return keys | {key: value for key, value in (("quant", quant), ("file", file)) if value}
    if not file:
        raise BadInput(Cause.USAGE, "A model needs weights.", "Give --repo, --file, or its command after --.")
    here, kept = (find_local(Wanted(folder, file=file)) for folder in (Path.cwd(), registry.path.parent))
    path = model_at(here or kept or Path(file))
    is_found_as_typed = path == kept and not Path(file).exists()
    return {"file": file if is_found_as_typed else str(path)}


def _projector(mmproj: str | None) -> str:
    return str(Path(mmproj).absolute()) if mmproj and Path(mmproj).is_file() else mmproj or AUTO


def _added(project: Project, names: list[str], notes: list[str] | None = None) -> Added:
    card = update_cards(project, names[:1])[0].path
    return Added(names, project.target(names[0]).knobs.port, card, notes or [])


_MOST_BYTES = 2**20


def read_config(path: Path) -> Config:
    text = read_text_file(path, "configuration", _MOST_BYTES).unix_text
    try:
        return parse_config(text, path.stem)
    except BadInput as error:
        raise BadInput(Cause.BAD_CONFIG, f"{path}: {error.message}", error.hint or "Correct the file.") from None


def parse_config(text: str, name: str) -> Config:
    """`name` is for a recipe, which holds one model."""
    if preset.looks_like_one(text):
        return preset.read(text)
    document = read_yaml(text)
    if isinstance(document, dict) and "models" in document:
        return llama_swap.read(document)
    if isinstance(document, dict) and recipes.is_one(document):
        return recipes.read(document, name)
    hint = "Give llama-swap's YAML, a llama.cpp preset, or a sparkrun or eugr recipe. For a command, use `add NAME --`."
    raise not_a_config("It names no models", hint)


class Entry(Struct, frozen=True):
    name: str
    original: str
    twin: str | None
    notes: list[str]
    left_out: list[str]


class Imported(Struct, frozen=True, kw_only=True):
    format: str
    dry_run: bool
    imported: list[str]
    entries: list[Entry]
    skipped: list[Skipped]
    existing: list[str]  # those of `skipped` whose name the registry has
    left_out: list[str]
    toml: str


def import_file(project: Project, path: Path, *, prefix: str, engine: str | None, dry_run: bool) -> Imported:
    config, registry = read_config(path), project.registry
    drafts = Drafts(registry, path.absolute().parent, engine)
    entries, skipped, existing = [], [], []
    names: set[str] = set()
    for original in config.entries:
        if isinstance(original, Skipped):
            skipped.append(original)
            continue
        name = unused(entry_name(prefix + original.name), names)
        names.add(name)
        try:
            name, draft = _drafted(drafts, original, name)
        except BadInput as error:
            if error.cause == Cause.DUPLICATE:
                existing.append(original.name)
                error.hint = None
            skipped.append(Skipped.by(original.name, error))
        else:
            names |= draft.models.keys()
            twin = name + NOTHINK if original.has_twin else None
            entries.append(Entry(name, original.name, twin, draft.notes, original.left_out))
    written = drafts.write(save=not dry_run)
    if not dry_run:
        project.adopt(written)
    return Imported(
        format=config.format,
        dry_run=dry_run,
        imported=list(drafts.models),
        entries=entries,
        skipped=skipped,
        existing=existing,
        left_out=config.left_out,
        toml=as_toml(drafts.models, drafts.engines).lstrip(),
    )


def _drafted(drafts: Drafts, original: Original, name: str) -> tuple[str, Draft]:
    require_card_name(name)
    try:
        return name, drafts.add(replace(original, name=name))
    except BadInput as error:
        if error.cause != Cause.NOTHINK_THINKS or not name.endswith(NOTHINK):
            raise
    # Under that name it would get a flag that the original does not have.
    return _drafted(drafts, original, name.removesuffix(NOTHINK) + "-no-think")
