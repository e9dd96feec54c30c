"""The user's own cases, from the files that `--suite` or `gate.suites` names."""
