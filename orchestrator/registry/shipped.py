"""The tables of the registries that we ship, as text, so that they can be copied with their comments.

In those files an empty line ends each table, and a table's comments stand below its header.
"""

import re

from orchestrator.registry.source import packaged_registry

_HEADER = re.compile(r'\[(?P<section>engines|models)\."?(?P<name>(?<=")[^"]+|[\w-]+)')


def shipped_text(halo: bool) -> str:
    return packaged_registry(halo).read_text(encoding="utf-8")


def tables_in(text: str, section: str) -> dict[str, str]:
    """Return the text of each table of a section by its name, with its inner tables. Each ends in an empty line."""
    tables: dict[str, str] = {}
    for block in text.split("\n\n"):
        header = _HEADER.match(block)
        if header and header["section"] == section:
            tables[header["name"]] = f"{tables.get(header['name'], '')}{block.strip()}\n\n"
    return tables
