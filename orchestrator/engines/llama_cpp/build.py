"""Which flags a build of llama.cpp takes."""

import re

from msgspec import Struct


class Build(Struct, frozen=True):
    """What a binary's --help says. Without one, a current build is assumed."""

    help_text: str | None = None

    def takes(self, flag: str) -> bool:
        if self.help_text is None:
            return True
        entry = self._entry(flag)
        return bool(entry) and "has been removed" not in entry

    def default_of(self, flag: str) -> int | None:
        default = re.search(r"\(default: (\d+)", self._entry(flag))
        return int(default[1]) if default else None

    def _entry(self, flag: str) -> str:
        spelling = re.escape(flag.replace("_", "-"))  # as the engine reads it
        entry = re.search(rf"^(?:-\S+,\s+)*{spelling}(?=[,\s]).*", self.help_text or "", re.MULTILINE)
        return entry[0] if entry else ""

    def spelling(self, flag: str, older: str) -> str:
        return flag if self.takes(flag) else older

    @property
    def speculation_types(self) -> list[str]:
        listed = re.search(r"^--spec-type\s+(\S+)", self.help_text or "", re.MULTILINE)
        return re.findall(r"[\w-]+", listed[1]) if listed else []
