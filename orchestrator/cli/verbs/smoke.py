"""smoke."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from orchestrator.cli import options as o
from orchestrator.cli.output import respond, say
from orchestrator.errors import OrchestratorError


def smoke(
    names: o.Names = None,
    full: Annotated[bool, typer.Option("--full", help="After a passed gate, run extract-full.")] = False,
    bench: Annotated[bool, typer.Option("--bench", help="After a passed gate, run the speed grid.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print the plan and do nothing.")] = False,
    detach: Annotated[bool, typer.Option("--detach", help="Run in the background; follow it with status.")] = False,
    resume: o.Resume = False,
    corpus: o.CorpusName = None,
    prompt_tokens: o.PromptTokens = None,
    junit: o.Junit = None,
    preset: o.Preset = None,
    lengths: o.Lengths = None,
    contents: o.Contents = None,
    streams: o.Streams = None,
    repeats: o.Repeats = None,
    output_tokens: o.OutputTokens = None,
    replace: o.Replace = False,
    ignore_gate: o.IgnoreGate = False,
    force: o.Force = False,
    health_timeout: o.HealthTimeout = None,
    carry_on: Annotated[Path | None, typer.Option(hidden=True)] = None,
    registry: o.RegistryPath = None,
    as_json: o.Json = False,
) -> int:
    """Install, fit, download, serve and gate each twin; update the card.

    With no name it runs the tiny default pair, which any CPU can serve.

    \b
      orchestrator smoke
      orchestrator smoke deepseek-v4-flash --full --corpus edgar --detach
      orchestrator smoke --resume
    """
    from orchestrator.cards.update import update_cards
    from orchestrator.cli import planning
    from orchestrator.cli.progress import reporting
    from orchestrator.cli.views import launch, results
    from orchestrator.host.system import logout_risk
    from orchestrator.registry.load import DEFAULT_MODEL, load_registry
    from orchestrator.runs.folders import RunFolder
    from orchestrator.serving.start import StartOptions
    from orchestrator.smoke import pipeline, runs
    from orchestrator.smoke.plan import Plan, with_default_pair
    from orchestrator.smoke.preview import preview

    loaded = with_default_pair(load_registry(registry))
    models = loaded.with_twins(names or ([] if resume else [DEFAULT_MODEL]))
    axes = (preset, lengths, contents, streams, repeats, output_tokens)
    plan = Plan(
        verb="smoke",
        names=[model.name for model in models],
        gate=True,
        eval=full,
        grid=planning.grid_from(*axes) if bench or any(axes) else None,
        gate_overrides=planning.gate_overrides(prompt_tokens, corpus=corpus),
        ignore_gate=ignore_gate or force,
        start=StartOptions(force=force, replace=replace, health_timeout_s=health_timeout),
    )
    if dry_run:
        pipeline.validate(loaded, plan)
        previews = [preview(model) for model in models]
        steps = [
            "install",
            "fit",
            "download",
            "fit again",
            "serve",
            "gate",
            *["eval"] * full,
            *["bench"] * bool(plan.grid),
            "stop",
            "card",
        ]
        data = {"dry_run": True, "steps": steps, "models": list(map(launch.preview_json, previews))}
        return respond(as_json, data, lambda: launch.show_plan(previews, steps))

    if carry_on:  # the detached half of --detach
        sys.stdin.read()
    folder = RunFolder(carry_on) if carry_on else planning.open_run(loaded, plan, resume)
    with reporting() as progress:
        if detach:
            data = {"run_dir": folder.path, "pid": runs.detach(loaded, folder, junit), "log": folder.console_log}
            if risk := logout_risk():
                progress.warn(risk)
            return respond(
                as_json, data, lambda: say(f"Running in the background: orchestrator status\nLog: {folder.console_log}")
            )
        report = pipeline.execute(loaded, folder, progress)
        planning.write_junit(junit, report)
        try:
            cards = [
                u.file.path for u in update_cards(loaded, [loaded.model(e.name).card_name for e in report.entries])[:-1]
            ]
        except (OrchestratorError, OSError) as error:  # the verdict matters more, and `card` can be run again
            cards = []
            progress.warn(f"the card was not updated: {error}")
    return respond(
        as_json, results.smoke_json(report, cards), lambda: results.show_smoke(report, cards), report.exit_code
    )
