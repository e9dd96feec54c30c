"""import: another tool's file, as entries."""

from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from orchestrator.app.project import Project
from orchestrator.causes import Cause
from orchestrator.configs.drafts import Draft, Drafts, unused
from orchestrator.configs.formats import read_config
from orchestrator.configs.original import Original, Skipped, entry_name
from orchestrator.errors import BadInput
from orchestrator.registry.schema import NOTHINK
from orchestrator.registry.tables import as_toml
from orchestrator.reports.cards.index import require_card_name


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
