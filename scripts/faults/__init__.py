"""The kinds of work that `scripts.inject_faults` breaks. Each has `FAULTS`, `set_up` and `play`."""
