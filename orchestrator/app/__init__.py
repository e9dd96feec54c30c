"""One function for each use case. The command line and the Python API both call these.

A verb's work is in the module of its own name, apart from these:

    init, add, import, remove    entries, with new_entry for the table that `fit` sizes and `add` writes
    list, show                   overview
    pull                         fit
    serve, stop                  servers, and service under systemd
    log                          logs
    smoke, gate, baseline,       measuring, which makes a plan for run.runner; stale chooses the entries for --stale
    eval, bench, probe, run
    trial, bisect                experiments, which chooses loads for the same runner
    runs, compare                past_runs and sides
    card                         cards, which logs what card_history and card_serving find
"""
