"""Carry out `init`, `add`, `import` and `remove`: write a registry, and put entries in it or take them out."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from orchestrator import settings
from orchestrator.app.cards import update_cards
from orchestrator.app.new_entry import entry_for_weights, shipped_entry
from orchestrator.app.project import DEFAULT_MODEL, Project
from orchestrator.causes import Cause
from orchestrator.configs.drafts import Draft, Drafts
from orchestrator.configs.formats import read_config
from orchestrator.configs.original import Original, Skipped, entry_name
from orchestrator.configs.shell import shell_words
from orchestrator.engines.flags import wanted_weights
from orchestrator.engines.needs import steps_left
from orchestrator.engines.pins.choice import starter_text
from orchestrator.engines.target import Target
from orchestrator.errors import BadInput, OrchestratorError, Refused, from_os_error
from orchestrator.host.box import is_halo
from orchestrator.measure.gate.text import WORD_FOR_THINKING
from orchestrator.registry.edit import (
    add_tables,
    add_written_entry,
    as_toml,
    remove_tables,
    with_twin,
    write_starter,
)
from orchestrator.registry.load import NAME, unused_name
from orchestrator.registry.overrides import Overrides
from orchestrator.registry.paths import written_path
from orchestrator.registry.schema import AUTO, NOTHINK, VECTOR_KINDS, Registry
from orchestrator.reports.cards.card import require_card_name
from orchestrator.runs.records import locked
from orchestrator.secrets import without_secrets
from orchestrator.serving.server import running_servers
from orchestrator.weights.caches import FoundModel, found_models
from orchestrator.weights.files import hub_keys, model_at
from orchestrator.weights.locate import Wanted, find_local
from orchestrator.weights.read import whole_header

FoundModels = list[tuple[FoundModel, list[str]]]  # each with the entries that name its file


class Added(Struct, frozen=True):
    """This holds what `add` did."""

    added: list[str]
    port: int
    card: Path | None  # None if it could not be written
    notes: list[str] = []


class Removed(Struct, frozen=True):
    """This holds what `remove` did. `toml` is the text that it took out."""

    removed: list[str]
    toml: str


class ImportedEntry(Struct, frozen=True):
    """This holds one entry that `import` made, and the name that it had in the other tool's file."""

    name: str
    original: str
    twin: str | None
    notes: list[str]
    left_out: list[str]
    steps_left: list[str] = []
    can_start: bool = True


class Imported(Struct, frozen=True, kw_only=True):
    """This holds what `import` did, or would do."""

    format: str
    dry_run: bool
    imported: list[str]
    entries: list[ImportedEntry]
    skipped: list[Skipped]
    existing: list[str]  # those of `skipped` whose name the registry has
    left_out: list[str]
    toml: str


def init(path: Path | None, halo: bool) -> Project:
    """Write a starter registry with an engine for this box, and return its project."""
    path = path or settings.models_toml() or Path("models.toml")
    write_starter(path, starter_text(halo or is_halo(), DEFAULT_MODEL))
    return Project(path)


def add(project: Project, name: str, overrides: Overrides, *, twin: bool, **given: Any) -> Added:
    """Add an entry by its weights, or the shipped entry of this name if no weights are given.

    `given` are registry keys, of which `repo` may be a hub URL or end in :QUANT. The overrides win over them.
    """
    _require_name(name)
    keys = {key: value for key, value in given.items() if value}
    if keys.get("mmproj") or keys.get("kind") == "multimodal":
        keys["kind"] = "multimodal"
        keys["mmproj"] = _projector(project.registry, keys.get("mmproj"))
    if keys.get("kind") == "chat":  # the default
        del keys["kind"]
    if "repo" in keys:
        keys |= _keys_on_the_hub(keys["repo"], keys.get("quant"), keys.get("file"))
    elif "file" in keys:
        keys["file"] = _local_file(project.registry, keys["file"])
    else:
        return _add_shipped(project, name, keys, overrides, twin)

    def check(edited: Registry) -> None:
        target = Target(edited.entry(name))
        if not target.entry.repo:
            target.engine.locate()

    with _adding_to(project) as registry:
        new = entry_for_weights(registry, name, keys, overrides, thinks=twin)
        tables = {name: new.table(registry)}
        if twin and new.keys.get("kind") not in VECTOR_KINDS:
            tables = with_twin(name, tables[name])
        project.adopt(add_tables(registry, tables, new.engines, check))
    notes = new.notes
    if _is_asked_to_think_and_cannot(project.target(name)):
        fix = f"run `orchestrator remove {name}`, and add it again with --no-twin"
        notes = [*notes, f"its chat template has no thinking, so {name} cannot pass its gate: {fix}"]
    return _write_card_and_report(project, list(tables), notes)


def _add_shipped(project: Project, name: str, keys: dict[str, Any], overrides: Overrides, twin: bool) -> Added:
    def check(edited: Registry) -> None:
        Target(edited.entry(name))

    with _adding_to(project) as registry:
        shipped = shipped_entry(registry, name, keys, overrides, thinks=twin)
        project.adopt(add_written_entry(registry, name, shipped.text, shipped.changes, shipped.engines, check))
    return _write_card_and_report(project, shipped.names, shipped.notes)


def add_command(project: Project, name: str, command: list[str], engine: str | None, *, twin: bool) -> Added:
    """Add an entry that runs this command. It gets the command's flags, and none of the defaults that `add` gives."""
    _require_name(name)
    if len(command) == 1:  # it was pasted in quotes
        command = shell_words(command[0], os.environ)
    with _adding_to(project) as registry:
        drafts = Drafts(registry, Path.cwd(), engine)
        draft = drafts.add(Original(name=name, words=command, has_twin=twin))
        keys = draft.models[name]
        if "repo" not in keys:
            model_at(registry.path.parent / keys["file"])  # which refuses a path that holds no model
        project.adopt(drafts.write(save=True))
    return _write_card_and_report(project, list(draft.models), draft.notes)


def downloads_of_other_tools(project: Project) -> FoundModels:
    """Return the GGUFs that other tools have downloaded, each with the names of the entries that use it."""
    names_by_file: dict[Path, list[str]] = {}
    for name, entry in project.registry.entries.items():
        if path := find_local(wanted_weights(entry)):
            names_by_file.setdefault(path.resolve(), []).append(name)
    return [(model, names_by_file.get(model.path.resolve(), [])) for model in found_models()]


def import_file(
    project: Project, path: Path, *, prefix: str, engine: str | None, dry_run: bool, router_flags: str | None = None
) -> Imported:
    """Add an entry for each model in another tool's file. A model that cannot be imported is skipped, with a reason."""
    config = read_config(path, router_flags)
    entries = []
    skipped = []
    existing = []
    used_names: set[str] = set()
    with _adding_to(project) as registry:
        drafts = Drafts(registry, path.absolute().parent, engine)
        for original in config.entries:
            if isinstance(original, Skipped):
                skipped.append(original)
                continue
            name = unused_name(entry_name(prefix + original.name), used_names)
            used_names.add(name)
            try:
                name, draft = _add_draft(drafts, original, name)
            except BadInput as error:
                if error.cause == Cause.DUPLICATE:
                    existing.append(original.name)
                    error.hint = None
                skipped.append(Skipped.by(original.name, error))
                continue
            used_names.update(draft.models)
            twin = name + NOTHINK if original.has_twin else None
            entries.append(ImportedEntry(name, original.name, twin, draft.notes, original.left_out))
        edited = drafts.write(save=not dry_run)
    if not dry_run:
        project.adopt(edited)
    return Imported(
        format=config.format,
        dry_run=dry_run,
        imported=list(drafts.models),
        entries=[_with_what_it_lacks(entry, edited) for entry in entries],
        skipped=skipped,
        existing=existing,
        left_out=config.left_out,
        toml=as_toml(drafts.models, drafts.engines).lstrip(),
    )


def remove(project: Project, names: list[str]) -> Removed:
    """Take entries out of the registry, each with its -nothink twin. An entry that is being served is refused."""
    registry = project.registry
    going = _with_their_twins(registry, names)
    for name in names:
        if name not in going:
            implicit_twin = registry.entry(name)  # which refuses a misspelt name
            message = f"{name} has no entry: it is {implicit_twin.card_name} with thinking off."
            raise BadInput(Cause.UNKNOWN_MODEL, message, "There is nothing to remove.")
    for server in running_servers():
        is_going = server.name in going or server.name.removesuffix(NOTHINK) in going
        if is_going and project.owns(server.home):
            hint = f"Run `orchestrator stop {server.name}`."
            raise Refused(Cause.STILL_SERVING, f"{server.name} is being served.", hint)
    edited, removed_text = remove_tables(registry, going)
    project.adopt(edited)
    return Removed(going, without_secrets(removed_text))


@contextmanager
def _adding_to(project: Project) -> Iterator[Registry]:
    """Yield the registry as it now is on disk, and keep other commands from adding entries until the block ends.

    A port must be chosen and saved in one such block, or commands that run at once would all choose the same.
    """
    with locked("new-entries", "adding an entry"):
        yield project.read_registry()


def _require_name(name: str) -> None:
    """Raise unless a new entry may have this name."""
    require_card_name(name)
    if not NAME.fullmatch(name) or name.endswith(NOTHINK):
        hint = "Use letters, digits and . _ + -; the twin is added for you."
        raise BadInput(Cause.BAD_NAME, f"{name!r} cannot be a name.", hint)


def _is_asked_to_think_and_cannot(target: Target) -> bool:
    """Return True if thinking is on, and the template in a GGUF that is already here knows nothing of it."""
    weights = target.known_weights()
    if target.knobs.reasoning != "on" or target.knobs.template_file or weights is None:
        return False
    if weights.main.format != "gguf" or weights.main.missing:
        return False
    try:
        template = whole_header(weights.main).metadata.get("tokenizer.chat_template")
    except OrchestratorError:  # `fit` reports a broken header
        return False
    return isinstance(template, str) and not WORD_FOR_THINKING.search(template)


def _local_file(registry: Registry, file: str) -> str:
    """Return the value of `file` for local weights."""
    from_here = find_local(Wanted(Path.cwd(), file=file))
    from_the_registry = find_local(Wanted(registry.path.parent, file=file))
    path = model_at(from_here or from_the_registry or Path(file))
    is_found_as_typed = path == from_the_registry and not Path(file).exists()  # as with ~, or in the models folder
    if is_found_as_typed and ".." not in path.parts:
        return file
    return written_path(path, registry.path.parent)


def _keys_on_the_hub(repo: str, quant: str | None, file: str | None) -> dict[str, str]:
    keys = hub_keys(repo)
    if file and not file.lower().endswith(".gguf"):
        raise BadInput(Cause.BAD_GGUF, f"{file} is not the name of a GGUF file.", "For a quant, use --quant.")
    if quant:
        keys["quant"] = quant
    if file:
        keys["file"] = file
    return keys


def _projector(registry: Registry, mmproj: str | None) -> str:
    """Return the value of `mmproj`: a local file's path, a name as it was given, or "auto"."""
    if not mmproj:
        return AUTO
    if Path(mmproj).is_file():
        return written_path(Path(mmproj), registry.path.parent)
    return mmproj


def _write_card_and_report(project: Project, names: list[str], notes: list[str]) -> Added:
    name = names[0]  # any other is its twin, which shares the card and the port
    card = None
    try:
        card = update_cards(project, [name])[0].path
    except (OrchestratorError, OSError) as raised:  # the entry is written, so `add` has not failed
        error = from_os_error(raised) if isinstance(raised, OSError) else raised
        notes = [*notes, f"its card was not written. {error.message} `orchestrator card {name}` tries again"]
    return Added(names, project.target(name).knobs.port, card, notes)


def _with_what_it_lacks(imported: ImportedEntry, registry: Registry) -> ImportedEntry:
    """Return an imported entry with the steps that are left, and with whether `smoke` would take it as it is."""
    entry = registry.entry(imported.name)
    steps = steps_left(entry)
    lacks_its_key = entry.api_key_env and not os.environ.get(entry.api_key_env)
    lacks_its_weights = not entry.repo and not find_local(wanted_weights(entry))
    return replace(imported, steps_left=steps, can_start=not (steps or lacks_its_key or lacks_its_weights))


def _add_draft(drafts: Drafts, original: Original, name: str) -> tuple[str, Draft]:
    """Draft an entry for an original, and return the name that it got with the draft."""
    require_card_name(name)
    try:
        return name, drafts.add(replace(original, name=name))
    except BadInput as error:
        if error.cause != Cause.NOTHINK_THINKS or not name.endswith(NOTHINK):
            raise
    # Under a -nothink name it would get a flag that the original does not have.
    return _add_draft(drafts, original, name.removesuffix(NOTHINK) + "-no-think")


def _with_their_twins(registry: Registry, names: list[str]) -> list[str]:
    """Return those of these names that have a table, each followed by its twin if that has one too."""
    with_twins = []
    for name in names:
        entry = registry.entries.get(name)
        if entry is None:
            continue
        with_twins.append(name)
        namesake = registry.entries.get(name + NOTHINK)
        if namesake and namesake.is_twin_of(entry):
            with_twins.append(namesake.name)
    return list(dict.fromkeys(with_twins))
