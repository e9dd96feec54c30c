"""doctor, fit and pull."""

from typing import Annotated, Literal

import typer

from orchestrator.causes import Cause
from orchestrator.cli import options as o
from orchestrator.cli.output import respond, say, table, verdict, with_fix
from orchestrator.cli.progress import reporting
from orchestrator.errors import BadInput


def doctor(registry: o.RegistryPath = None, as_json: o.Json = False) -> int:
    """Check the box, the pins and the ports. Changes nothing."""
    from orchestrator.app.doctor import examine

    found = examine(o.find_project(registry))
    passed = all(one.status != "fail" for one in found)
    rows = [(one.name, verdict(one.status), with_fix(one.detail, one.fix)) for one in found]
    return respond(as_json, {"passed": passed, "checks": found}, lambda: table(None, rows), int(not passed))


def fit(
    names: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[NAME]...",
            help="An entry, OWNER/REPO[:QUANT], a hub URL, a GGUF or a folder.",
            autocompletion=o.complete_name,
        ),
    ] = None,
    box: o.BoxName = None,
    memory: o.Memory = None,
    gpu: o.Gpus = None,
    host_memory: o.HostMemory = None,
    ctx: Annotated[str | None, typer.Option("--ctx", metavar="N", help="Try another context, such as 256K.")] = None,
    apply: Annotated[
        bool, typer.Option("--apply", help="Write --ctx, or the largest that fits, to the registry.")
    ] = False,
    quants: Annotated[bool, typer.Option("--quants", help="Also judge the repository's other quants.")] = False,
    method: Annotated[Literal["engine", "formula"] | None, typer.Option(help="Insist on one way of sizing.")] = None,
    weights_size: Annotated[
        list[str] | None, typer.Option(metavar="SIZE", help="A what-if with no file; repeats add up.")
    ] = None,
    kv_size: Annotated[list[str] | None, typer.Option(metavar="SIZE", help="Its KV cache.")] = None,
    compute_size: Annotated[list[str] | None, typer.Option(metavar="SIZE", help="Its compute buffers.")] = None,
    assignments: o.Set = None,
    registry: o.RegistryPath = None,
    as_json: o.Json = False,
) -> int:
    """Will it fit? Reads headers only. Several names are served together.

    \b
      orchestrator fit unsloth/Qwen3-8B-GGUF
      orchestrator fit deepseek-v4-flash --quants
      orchestrator fit qwen3-8b gpt-oss-120b --box gb10
      orchestrator fit gpt-oss-120b --gpu 24GiB --host-memory 96GiB
      orchestrator fit --box gb10 --weights-size 96.8GB \\
        --kv-size 3GiB --compute-size 3GiB
    """
    from orchestrator.app import fit as fitting
    from orchestrator.app import fit as unregistered
    from orchestrator.cli.views.fit import fit_json, show_fit
    from orchestrator.fit.sized import what_if

    if not weights_size and (kv_size or compute_size or not names):
        raise BadInput(Cause.USAGE, "Give a NAME, or --weights-size for a what-if.", "See `orchestrator fit --help`.")
    if (apply or quants or ctx) and len(names or []) != 1:
        raise BadInput(Cause.USAGE, "--ctx, --apply and --quants are about one model.", "Give exactly one NAME.")
    if assignments and not names:
        raise BadInput(Cause.USAGE, "--set changes an entry, and a what-if has none.", "Give a NAME, or drop --set.")
    project, what_ifs = o.open_project(registry), []
    if weights_size:
        caches = o.total_size("--kv-size", kv_size), o.total_size("--compute-size", compute_size)
        what_ifs.append(what_if(o.total_size("--weights-size", weights_size) or 0, *caches))
    planned, overrides = o.planned_box(project, box, memory, gpu, host_memory), o.overrides_from(assignments)
    question = fitting.Question(
        targets=[unregistered.target_for(project, name, overrides) for name in names or []],
        what_ifs=what_ifs,
        box=planned,
        method=method,
        ctx_size=o.optional_count("--ctx", ctx),
        quants=quants,
    )
    if apply:
        found = fitting.apply_fit(project, question)
    else:
        question, found = unregistered.fit_or_recommend(project, question)
    exit_code = int(not found.fit.passed)
    return respond(as_json, fit_json(question, found), lambda: show_fit(question, found, apply), exit_code)


def pull(
    names: o.Names = None,
    engine_only: Annotated[bool, typer.Option("--engine-only", help="Leave the weights.")] = False,
    force: o.Force = False,
    assignments: o.Set = None,
    registry: o.RegistryPath = None,
    as_json: o.Json = False,
) -> int:
    """Install the engine and, if they fit, download the weights."""
    from orchestrator.app import fit as fitting

    if not names:
        raise BadInput(Cause.USAGE, "Which model?", "Give a NAME from `orchestrator list`.")
    project = o.open_project(registry)
    targets = [project.target(name, o.overrides_from(assignments)) for name in names]
    with reporting() as progress:
        pulled = [fitting.pull(project, target, progress, engine_only=engine_only, force=force) for target in targets]

    def draw() -> None:
        for one in pulled:
            say((one.name, "bold"), f"\n  pin      {one.pin}")
            if one.weights:
                say(f"  weights  {one.weights}")

    return respond(as_json, {"models": pulled}, draw)
