"""The verb `remove`: take entries out of the registry."""

from orchestrator.cli.options import CommonOptions, Names, require_names
from orchestrator.cli.output import print_json, say


def remove(*, names: Names = None, common: CommonOptions) -> int:
    """Take an entry and its twin out of the registry.

    Its weights and its card stay.
    """
    from orchestrator.app import entries

    names = require_names(names)
    result = entries.remove(common.open_project(), names)
    if common.as_json:
        print_json({"removed": result.removed, "toml": result.toml})
    else:
        say((result.toml, "dim"), "\n")
        say(f"Removed {', '.join(result.removed)}. Weights and cards stay: `prune` shows what they take.")
    return 0
