"""The tables of a card that say what a model is, how it is served, and how it decodes."""

import re
from collections.abc import Iterable

from orchestrator.reports import markdown
from orchestrator.reports.cards.material import NOTHING, History, Serving
from orchestrator.runs.folders import RUN_ID, started_at
from orchestrator.serving.launch import Launch
from orchestrator.weights.read import Identity

Row = dict[str, str]  # escaped cells, by their heading

_IDENTITY = "From the model's own files"
_DECODING = ("Entry", "Dimension", "Status", "Finding", "Samples", "Pin", "Run")
_CITATION = rf"{RUN_ID}(?:\+\d+)?"
# Some stored cards have wide tables, whose rows may be all that is left of their runs.
_EARLIER_HEADINGS = re.compile(r"\| (?:Run|Box) +\| Entry +\|")
_EARLIER_ROW = re.compile(rf"\| {RUN_ID} +\|.*|\|.*\| {_CITATION} +\| *")


def short_pin(pin: str) -> str:
    """Return a pin in which each address or path keeps its last two parts, and each hash its first 12 characters."""
    words = ["/".join(word.split("/")[-2:]) for word in pin.split()]
    return re.sub(r"([0-9a-f]{12})[0-9a-f]{20,}", r"\1", " ".join(words))


def flags_of(launch: Launch) -> str:
    return " ".join(launch.tuning.values())


def parameters_of(model: Identity) -> str | None:
    if not model.parameters:
        return None
    if model.parameters < 1e6:
        return f"{model.parameters:,}"
    if model.parameters < 1e9:
        return f"{model.parameters / 1e6:,.0f} million"
    return f"{model.parameters / 1e9:,.1f} billion"


def size_of(model: Identity) -> str:
    if model.size_bytes < 1e6:
        return f"{model.size_bytes / 1e3:,.0f} kB"
    if model.size_bytes < 1e9:
        return f"{model.size_bytes / 1e6:,.0f} MB"
    return f"{model.size_bytes / 1e9:,.1f} GB"


def for_twins(by_name: dict[str, str]) -> str:
    """Return a text once if all the entries have it, and otherwise each one's with its name."""
    if len(set(by_name.values())) == 1:
        return next(iter(by_name.values()))
    return "; ".join(f"{text} ({name})" for name, text in by_name.items())


def identity(history: History, old_text: str) -> str:
    """Return the table of what the model is."""
    model = history.identity
    if model is None:
        old_table = re.search(rf"^\| {_IDENTITY} +\|.*(?:\n\|.*)*", old_text, re.MULTILINE)
        if old_table and (not history.plans or re.search(RUN_ID, old_table[0])):
            return old_table[0]
        if not history.plans:
            return ""
        checkpoint = for_twins({plan.name: plan.serving.setup.weights or NOTHING for plan in history.plans})
        return markdown.table(("From the registry", ""), [markdown.table_row(("Checkpoint", checkpoint))])

    facts = {
        "Checkpoint": model.checkpoint,
        "Size": size_of(model),
        "Quantisation": model.quant,
        "Architecture": model.architecture,
        "Parameters": parameters_of(model),
        "Layers": model.layers,
        "Experts": model.experts and f"{model.experts}, of which {model.experts_used} are active",
        "Native context": model.native_ctx and f"{model.native_ctx:,}",
    }
    rows = [markdown.table_row((label, value)) for label, value in facts.items() if value]
    old_licence = re.search(r"^\| Licence +\|.*", old_text, re.MULTILINE)
    if old_licence and not model.licence:  # a person may know what the files do not say
        rows.append(old_licence[0])
    else:
        rows.append(markdown.table_row(("Licence", model.licence or "unknown")))
    return markdown.table((_IDENTITY, ""), rows)


def serving(history: History, old_text: str) -> str:
    """Return a table for each machine of how the twins were last served there, or else one of how they would be."""
    if not history.entries and not history.plans and "| Setting " in old_text:  # it has lost its log
        return without_heading(old_text)
    earlier = earlier_tables(old_text)
    by_machine: dict[str, dict[str, Serving]] = {}
    for entry in history.entries:
        if entry.serving and entry.was_ready and entry.run_id not in earlier:
            by_machine.setdefault(f"On {entry.serving.machine}", {})[entry.name] = entry.serving
    if history.plans:
        by_machine["Planned"] = {plan.name: plan.serving for plan in history.plans}
    return with_earlier([_serving_table(title, twins) for title, twins in by_machine.items()], earlier)


def decoding(history: History, old_text: str) -> str:
    """Return the table of each entry's newest finding in each dimension of the scorecard."""
    rows = [row for row in markdown.rows_of(old_text) if re.fullmatch(_CITATION, row.get("Run", ""))]
    for entry in history.entries:
        engine = entry.serving.engine if entry.serving else NOTHING
        for step in entry.contributions:
            for dimension in step.dimensions:
                cells = map(markdown.escape, (entry.name, *dimension, engine, entry.run))
                rows.append(dict(zip(_DECODING, cells, strict=True)))

    newest: dict[tuple[str | None, str | None], Row] = {}
    for row in rows:
        key = (row.get("Entry"), row.get("Dimension"))
        if key not in newest or started_at(newest[key]["Run"]) <= started_at(row["Run"]):
            newest[key] = row
    lines = [markdown.row_of(row.get(heading, NOTHING) for heading in _DECODING) for row in newest.values()]
    return markdown.table(_DECODING, lines) if lines else ""


def earlier_tables(old_text: str) -> str:
    """Return the wide tables of a stored card as they are. The two sides of a conflict become one table."""
    tables: dict[str, list[str]] = {}
    headings = None
    for line in old_text.split("\n"):
        if _EARLIER_HEADINGS.match(line):
            headings = line
            tables.setdefault(headings, [])
        elif line.startswith("| Entry "):
            headings = None
        elif headings and _EARLIER_ROW.fullmatch(line):
            tables[headings].append(line)
    texts = []
    for headings, rows in tables.items():
        if rows:
            rule = markdown.row_of("---" for _ in markdown.cells_of(headings))
            texts.append("\n".join([headings, rule, *dict.fromkeys(rows)]))
    return "\n\n".join(texts)


def without_heading(old_text: str) -> str:
    return re.sub(r"\A## .*\n+", "", old_text)


def with_earlier(paragraphs: Iterable[str], earlier: str) -> str:
    """Return a region's paragraphs, followed by its earlier tables."""
    shown = [paragraph for paragraph in paragraphs if paragraph]
    if shown and earlier:
        shown.append("Recorded earlier:")
    return "\n\n".join([*shown, earlier]).strip("\n")


def _serving_table(title: str, twins: dict[str, Serving]) -> str:
    """Return the settings of the twins on one machine. What they share is said once."""
    twins = dict(sorted(twins.items()))
    by_label: dict[str, dict[str, str]] = {}
    for name, served in twins.items():
        for label, text in served.settings.items():
            by_label.setdefault(label, {})[name] = text
    rows = [(label, for_twins(by_name)) for label, by_name in by_label.items()]

    flags = {name: list((served.setup.flags or {}).values()) for name, served in twins.items()}
    shared = [words for words in next(iter(flags.values())) if all(words in own for own in flags.values())]
    rows.append(("Flags", " ".join(shared)))
    for name, own in flags.items():
        rows.append((f"{name} adds", " ".join(words for words in own if words not in shared)))
    return markdown.table(("Setting", title), [markdown.table_row(row) for row in rows if row[1]])
