"""doctor, fit and pull."""

from typing import Annotated, Literal

import typer

from orchestrator.cli import options as o
from orchestrator.cli.output import respond, say, table, verdict
from orchestrator.errors import BadInput


def doctor(registry: o.RegistryPath = None, as_json: o.Json = False) -> int:
    """Check the box, the pins and the ports. Changes nothing."""
    from orchestrator.registry.load import load_registry
    from orchestrator.serving.doctor import examine

    findings = examine(load_registry(registry))
    passed = all(finding.status != "fail" for finding in findings)
    rows = [(f.name, verdict(f.status), f.detail + (f"\nFix: {f.fix}" if f.fix else "")) for f in findings]
    return respond(as_json, {"passed": passed, "checks": findings}, lambda: table(None, rows), 0 if passed else 1)


def fit(
    names: o.Names = None,
    box: Annotated[str | None, typer.Option(metavar="gb10|halo|rtx5090", help="Plan for another machine.")] = None,
    memory: Annotated[str | None, typer.Option(metavar="SIZE", help="Plan for this much available memory.")] = None,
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
    registry: o.RegistryPath = None,
    as_json: o.Json = False,
) -> int:
    """Will it fit? Reads headers only. Several names are served together.

    \b
      orchestrator fit deepseek-v4-flash --quants
      orchestrator fit qwen3-8b gpt-oss-120b --box gb10
      orchestrator fit --box gb10 --weights-size 96.8GB \\
        --kv-size 3GiB --compute-size 3GiB
    """
    from orchestrator.cli.views.fit import fit_json, show_fit
    from orchestrator.fit import answer
    from orchestrator.fit.plan import what_if
    from orchestrator.host.box import choose_box
    from orchestrator.registry.load import load_registry, state_folder
    from orchestrator.serving.prepare import box_for

    if not weights_size and (kv_size or compute_size or not names):
        raise BadInput("usage", "Give a NAME, or --weights-size for a what-if.", "See `orchestrator fit --help`.")
    if (apply or quants or ctx) and len(names or []) != 1:
        raise BadInput("usage", "--ctx, --apply and --quants are about one model.", "Give exactly one NAME.")
    loaded = load_registry(registry)
    models = [loaded.model(name) for name in names or []]
    planned = choose_box(box, o.total_size("--memory", [memory] if memory else None)) if box or memory else None
    weights_bytes = o.total_size("--weights-size", weights_size)
    caches = o.total_size("--kv-size", kv_size), o.total_size("--compute-size", compute_size)
    question = answer.Question(
        box=planned or box_for(models, state_folder(loaded)),
        models=models,
        what_ifs=[] if weights_bytes is None else [what_if(weights_bytes, *caches)],
        method=method,
        ctx_size=o.positive_count("--ctx", ctx) if ctx else None,
        quants=quants,
    )
    found = answer.apply(loaded, question) if apply else answer.answer(question)
    return respond(as_json, fit_json(found), lambda: show_fit(question, found, apply), 0 if found.fit.passed else 1)


def pull(
    names: o.Names = None,
    engine_only: Annotated[bool, typer.Option("--engine-only", help="Leave the weights.")] = False,
    force: o.Force = False,
    registry: o.RegistryPath = None,
    as_json: o.Json = False,
) -> int:
    """Install the engine and, if they fit, download the weights."""
    from orchestrator.cli.progress import reporting
    from orchestrator.engines import engine_for
    from orchestrator.registry.load import load_registry, state_folder
    from orchestrator.serving.prepare import box_for, prepare

    if not names:
        raise BadInput("usage", "Which model?", "Give a NAME from `orchestrator list`.")
    loaded, pulled = load_registry(registry), []
    with reporting() as progress:
        for model in [loaded.model(name) for name in names]:
            if engine_only:
                installation, path = engine_for(model).install(progress), None
            else:
                sized, installation = prepare(
                    model, box_for([model], state_folder(loaded)), progress, force=force, refresh=True
                )
                path = sized.bundle.main.path
            pulled.append(
                {"name": model.name, "pin": installation.pin, "bin_dir": installation.bin_dir, "weights": path}
            )

    def draw() -> None:
        for one in pulled:
            say((str(one["name"]), "bold"), *(f"\n  {key:8} {one[key]}" for key in ("pin", "weights") if one[key]))

    return respond(as_json, {"models": pulled}, draw)
