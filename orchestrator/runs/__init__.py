"""What is stored between commands: where it lies, its format, and the locks that guard it.

    state/runs/20261225T093000Z-smoke/
      run.json                 the plan, its overrides, and a fingerprint of each entry
      NAME/
        launch.json            argv, environment, pin, weights, box, fit, and what the log showed
        verdict.json           the verdict, which is also in cards/NAME.verdicts.jsonl
        last-gate.json         the last gate of the server that this run started, for later runs to take
        server.log  process.json  outcome.json  endpoint.json  last-look.json  chat-template.jinja
        gate.json  gate-rows.jsonl  gate-replies.jsonl  baseline.json  eval.json  eval-rows.jsonl
        bench.json  bench.jsonl  bench-requests.jsonl  bench.md  bench.html  probe.json  probe-replies.jsonl
        trial.json  bisect.json  report.md  report.html
        load-1/                the launch, log and gate of an earlier load, if the run was resumed
        control/  ubatch_size=2048-1f3a/     each load of an experiment, laid out like NAME/

Records are replaced atomically, and rows are appended as they happen. `records.MIGRATIONS` opens older formats.
"""
