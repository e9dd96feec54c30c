"""Which flags a build of llama.cpp takes."""

import re

from msgspec import Struct


class Build(Struct, frozen=True):
    """What a binary's --help says. Without one, a current build is assumed."""

    help_text: str | None = None

    def takes(self, flag: str) -> bool:
        if self.help_text is None:
            return True
        entry = re.search(rf"^(?:-\S+,\s+)*{re.escape(flag)}(?=[,\s]).*", self.help_text, re.MULTILINE)
        return entry is not None and "has been removed" not in entry[0]

    def spelling(self, flag: str, older: str) -> str:
        return flag if self.takes(flag) else older

    @property
    def speculation_types(self) -> list[str]:
        listed = re.search(r"^--spec-type\s+(\S+)", self.help_text or "", re.MULTILINE)
        return re.findall(r"[\w-]+", listed[1]) if listed else []
