"""Carry out `clients --apply`: wrap an entry's chat template, prove the result on a stand-in, and set the key."""

from pathlib import Path
from typing import Any

from msgspec import Struct

from orchestrator import settings
from orchestrator.app import template_wrapper as wrapper
from orchestrator.app.clients import ClientsAnswer, StandIn, examine_target, stand_in
from orchestrator.app.new_entry import NO_ENTRY
from orchestrator.app.project import Project
from orchestrator.causes import Cause
from orchestrator.engines.target import Target
from orchestrator.errors import BadInput, Failure
from orchestrator.files import Output
from orchestrator.host.tether import tethered_folder
from orchestrator.measure.clients.profile import Profile, client_names, load_profile
from orchestrator.measure.clients.result import ClientVerdict, Examination, ProblemKind
from orchestrator.progress import Progress
from orchestrator.registry.edit import set_values_of_entries
from orchestrator.registry.load import written_tables
from orchestrator.registry.schema import NOTHINK, Entry, Registry, entry_fingerprint
from orchestrator.registry.source import Source

_KEY = "chat_template_file"
_MENDABLE = {ProblemKind.REFUSED, ProblemKind.REFUSED_SIDE_REQUEST, ProblemKind.DROPPED_MESSAGE}


class Mending(Struct, frozen=True):
    """A Mending is what `--apply` did. `answer` holds the verdicts on the entry as it now is."""

    answer: ClientsAnswer
    not_applied: str | None = None  # the reason
    template: Path | None = None
    entries: list[str] = []  # all that now use it
    changes: list[str] = []  # what it does to a conversation


class _Seen(Struct, frozen=True):
    """This holds what a stand-in showed of one template."""

    text: str
    capabilities: object  # what the engine has worked out from the template, and chooses its parser by
    survey: wrapper.Survey
    clients: dict[str, Examination]


class _NotMended(Exception):
    """This says why no template is written."""


def mend(project: Project, target: Target, profiles: list[Profile], progress: Progress) -> Mending:
    """Give an entry and its twins a template that takes these clients, if one can be proven."""
    _require_own_entry(project, target)
    answer = examine_target(target, profiles, progress)
    if not answer.on_stand_in:
        return Mending(answer, "there is no stand-in on which to prove a template")
    losing = [client.name for client in answer.clients if _kinds(client) & _MENDABLE]
    if not losing:
        return Mending(answer, "no request is refused and no message is dropped")

    twins = _twins_with_its_template(project.registry, target.entry)
    path = project.path.parent / f"{twins[0]}.mended.jinja"
    output = _output_at(path)
    edits = _edits_for(project.registry, twins, path)
    try:
        text, rules, examinations = _prove(project, target, profiles, losing, progress)
    except _NotMended as reason:
        return Mending(answer, str(reason))
    if entry_fingerprint(project.read_registry().entry(target.name)) != entry_fingerprint(target.entry):
        raise Failure(Cause.EDITED_MEANWHILE, f"{target.name} was edited while this ran.", "Run the command again.")

    output.write(text.encode())
    if edits:
        project.adopt(set_values_of_entries(project.registry, edits))
    users = [entry.name for entry in project.registry.entries.values() if _uses(entry, path)]
    answer = ClientsAnswer(answer.name, examinations, answer.slot_tokens, on_stand_in=True)
    return Mending(answer, template=path, entries=users, changes=rules.describe())


def _require_own_entry(project: Project, target: Target) -> None:
    if project.packaged or target.entry.where == NO_ENTRY:
        message = f"--apply changes an entry of your own registry, and {target.name} is not one."
        raise BadInput(Cause.USAGE, message, "Register it first with `orchestrator add`.")
    if target.overrides:
        message = "--apply proves a template for the entry as it is written, so it takes no --set."
        raise BadInput(Cause.USAGE, message, "Put those keys in the entry first.")


def _output_at(path: Path) -> Output:
    try:
        return Output(path, wrapper.KIND, wrapper.is_unedited_wrapper)
    except BadInput as error:
        if error.cause != Cause.EXISTS:
            raise
        raise BadInput(Cause.EXISTS, error.message, "Rename that file, here and in any entry that uses it.") from None


# The proof


def _prove(
    project: Project, target: Target, profiles: list[Profile], losing: list[str], progress: Progress
) -> tuple[str, wrapper.Rules, list[Examination]]:
    """Return a wrapped template, its rules and the verdicts with it. Raise unless it helps and does no harm."""
    asked = [profile.name for profile in profiles]
    every_profile = profiles + [load_profile(name) for name in client_names() if name not in asked]

    def look_at(text: str) -> _Seen:
        with tethered_folder(settings.cache_dir(), "template-") as folder:
            file = folder / "chat-template.jinja"
            file.write_bytes(text.encode())
            with stand_in(project.target(target.name, {_KEY: str(file)}), progress) as standing:
                return _look(standing, every_profile, progress)

    with stand_in(target, progress) as standing:
        before = _look(standing, every_profile, progress)
    original = before
    own_file = target.entry.chat_template_file
    if own_file and wrapper.is_unedited_wrapper(own_file.read_bytes()):  # another build may need other rules
        original = look_at(wrapper.unwrap(before.text))

    rules = wrapper.rules_for(original.survey)
    if not (original.text and original.survey) or rules == wrapper.Rules():
        raise _NotMended("the order of the messages is not the cause, so a wrapped template cannot help")
    text = wrapper.wrap(original.text, rules)
    try:
        after = look_at(text)
    except Failure as error:
        raise _NotMended(f"the engine does not take the wrapped template. {error.message.rstrip('.')}") from None

    _require_same_rendering(original, after)
    _require_no_client_worse(before, after)
    if all(_kinds(after.clients[name]) & {*_MENDABLE, ProblemKind.UNOBSERVED} for name in losing):
        raise _NotMended("a wrapped template was tried, and it mends no client")
    return text, rules, [after.clients[name] for name in asked]


def _look(standing: StandIn, profiles: list[Profile], progress: Progress) -> _Seen:
    progress.working("Trying the template")
    return _Seen(
        text=standing.facts.chat_template or "",
        capabilities=standing.client.ask_json("/props").get("chat_template_caps"),
        survey=wrapper.survey(standing.client),
        clients={profile.name: standing.examine(profile) for profile in profiles},
    )


def _require_same_rendering(original: _Seen, after: _Seen) -> None:
    if changed := wrapper.first_changed(original.survey, after.survey):
        roles = ", ".join(changed.shape.split())
        raise _NotMended(f"a wrapped template would change a conversation that is taken whole now ({roles})")
    if after.capabilities != original.capabilities:
        raise _NotMended("the engine would find other capabilities in a wrapped template")


def _require_no_client_worse(before: _Seen, after: _Seen) -> None:
    """Raise if a client has a new problem, unless a refusal hid it before."""
    was_unstable = any(ProblemKind.UNSTABLE_PREFIX in _kinds(client) for client in before.clients.values())
    for name, client in after.clients.items():
        old = before.clients[name]
        new_kinds = _kinds(client) - _kinds(old)
        if ProblemKind.UNSTABLE_PREFIX in new_kinds and not was_unstable:
            raise _NotMended(f"with a wrapped template, {name} would lose its cache")
        is_newly_broken = client.verdict is ClientVerdict.BROKEN and old.verdict is not ClientVerdict.BROKEN
        if is_newly_broken or (new_kinds and ProblemKind.REFUSED not in _kinds(old)):
            raise _NotMended(f"a wrapped template would make {name} worse")


def _kinds(client: Examination) -> set[ProblemKind]:
    return {problem.kind for problem in client.problems}


# The registry


def _twins_with_its_template(registry: Registry, entry: Entry) -> list[str]:
    """Return the names of the entry and of the twins that share its template, each -nothink twin after the others."""
    names = [
        other.name
        for other in registry.entries.values()
        if entry.is_twin_of(other) and other.chat_template_file == entry.chat_template_file
    ]
    return sorted(names, key=lambda name: name.endswith(NOTHINK))


def _edits_for(registry: Registry, twins: list[str], path: Path) -> dict[str, dict[str, Any]]:
    """Return the keys to set so that the twins use the file, and no entry with a template of its own inherits it."""
    edits: dict[str, dict[str, Any]] = {}
    edited = registry
    for name in twins:
        if not _uses(edited.entry(name), path):
            edits[name] = {_KEY: path.name}
            edited = set_values_of_entries(registry, edits, save=False)

    tables = written_tables(Source(registry.path))
    for name, entry in registry.entries.items():
        if name not in twins and entry.chat_template_file is None and _uses(edited.entry(name), path):
            edits[name] = {"unset": [*tables["models", name].values.get("unset", ()), _KEY]}
            edited = set_values_of_entries(registry, edits, save=False)
    return edits


def _uses(entry: Entry, path: Path) -> bool:
    return entry.chat_template_file is not None and entry.chat_template_file.resolve() == path.resolve()
