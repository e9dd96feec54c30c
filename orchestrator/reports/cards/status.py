"""The status section: each entry's newest verdict, what it rests on, and whether it is about the entry as it now is."""

import re

from msgspec import Struct
from msgspec.structs import replace

from orchestrator.reports import markdown
from orchestrator.reports.cards.material import CardEntry, CardRun, History
from orchestrator.reports.cards.tables import pin_of
from orchestrator.runs.folders import RUN_ID, started_at

OUTDATED = "not gated since its set-up changed"
_BLOCK = re.compile(
    rf"^- (?P<name>\S+): (?P<verdict>.*), (?P<date>[\d-]{{10}}) \(run (?P<citation>{RUN_ID}(?:\+\d+)?)\)"
    rf"(?P<outdated>; \*\*{OUTDATED}\*\*)?.*?(?: <!-- (?P<ended>\S+) (?P<configuration>\S*) -->)?$"
    r"(?P<findings>(?:\n  - .*)*)",
    re.MULTILINE,
)


class Standing(Struct, frozen=True, kw_only=True):
    """One entry's verdict. Its texts are escaped."""

    name: str
    verdict: str
    date: str
    citation: str
    ended: str | None
    configuration: str | None  # None on a card of the first release
    findings: str
    is_outdated: bool = False
    is_current: bool = False  # with neither, it is not known what was gated

    @property
    def passed(self) -> bool:
        return self.verdict.startswith("gate passed") and "FAILED" not in self.verdict

    @property
    def waived(self) -> list[str]:
        waiver = re.search(r"passed with (.*) waived", self.verdict)
        return re.split(", | and ", waiver[1]) if waiver else []

    @property
    def time(self) -> str:
        return self.ended or max(started_at(self.citation), self.date)

    def held_to(self, current: str | None) -> "Standing":
        """Another registry's entry of the same name says nothing about this one."""
        if not (current and self.configuration and current.split(":")[0] == self.configuration.split(":")[0]):
            return self
        return replace(self, is_outdated=current != self.configuration, is_current=current == self.configuration)

    def __str__(self) -> str:
        line = f"- {self.name}: {self.verdict}, {self.date} (run {self.citation})"
        if self.is_outdated:
            line += f"; **{OUTDATED}**"
        if self.ended:
            line += f" <!-- {self.ended} {self.configuration} -->"
        return line + self.findings


def on_the_card(text: str) -> dict[str, Standing]:
    found = {}
    for block in _BLOCK.finditer(text):
        fields = block.groupdict()
        is_outdated = fields.pop("outdated") is not None
        found[block["name"]] = Standing(**fields, is_outdated=is_outdated, is_current=False)
    return found


def _standing(run: CardRun, entry: CardEntry) -> Standing:
    findings = {"Box and pin": f"{entry.launch.box.name}, {pin_of(entry.launch)}"} if entry.launch else {}
    for step in entry.contributions:
        findings |= step.findings
    return Standing(
        name=markdown.escape(entry.name),
        verdict=markdown.escape(entry.verdict),
        date=run.date,
        citation=run.citation,
        ended=run.ended,
        configuration=entry.configuration,
        findings="".join(f"\n  - {label}: {markdown.escape(text)}" for label, text in findings.items() if text),
    )


def standings(history: History, old: str) -> dict[str, Standing]:
    """A verdict gives way only to a newer one, so deleting a run brings no older verdict back."""
    found = on_the_card(old)
    for run, entry in history.entries():
        before = found.get(markdown.escape(entry.name))
        if entry.verdict and (before is None or before.time <= run.ended):
            found[markdown.escape(entry.name)] = _standing(run, entry)
    current = {markdown.escape(name): configuration for name, configuration in history.configurations.items()}
    return {name: standing.held_to(current.get(name)) for name, standing in found.items()}


def status(history: History, old: str) -> str:
    return "\n".join(map(str, standings(history, old).values()))
