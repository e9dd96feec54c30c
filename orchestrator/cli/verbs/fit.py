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
    weights_size: Annotated[str | None, typer.Option(metavar="SIZE", help="A what-if with no file.")] = None,
    kv_size: Annotated[str | None, typer.Option(metavar="SIZE", help="Its KV cache.")] = None,
    compute_size: Annotated[str | None, typer.Option(metavar="SIZE", help="Its compute buffers.")] = None,
    registry: o.RegistryPath = None,
    as_json: o.Json = False,
) -> int:
    """Will it fit? Reads headers only. Several names are served together.

    \b
      orchestrator fit deepseek-v4-flash --quants
      orchestrator fit qwen3-8b gpt-oss-120b --box gb10
      orchestrator fit --box gb10 --weights-size 96.8GB --kv-size 3GiB --compute-size 3GiB
    """
    from orchestrator.cli.views.fit import show_fit
    from orchestrator.engines import engine_for
    from orchestrator.fit.advice import Advice, advise, other_quants
    from orchestrator.fit.plan import apply_context, size_model, what_if
    from orchestrator.fit.verdict import judge
    from orchestrator.host.box import choose_box
    from orchestrator.registry.load import load_registry, state_folder
    from orchestrator.runs.records import to_plain
    from orchestrator.serving.prepare import box_for
    from orchestrator.units import parse_size

    def size(flag: str, text: str | None) -> int | None:
        return None if text is None else o.parsed(flag, text, parse_size)

    if not (names or weights_size) or (not weights_size and (kv_size or compute_size)):
        raise BadInput(
            "usage", "Give a model's NAME, or --weights-size for a what-if.", "See `orchestrator fit --help`."
        )
    if (apply or quants or ctx) and len(names or []) != 1:
        raise BadInput("usage", "--ctx, --apply and --quants are about one model.", "Give exactly one NAME.")
    loaded = load_registry(registry) if names else None
    models = [loaded.model(name) for name in names or []] if loaded else []
    ctx_size = o.positive_count("--ctx", ctx) if ctx else None
    if loaded and not (box or memory):
        machine = box_for(models, state_folder(loaded))
    else:
        machine = choose_box(box, size("--memory", memory))

    sized = [
        size_model(engine_for(model).varied(ctx_size=ctx_size) if ctx_size else model, machine, method)
        for model in models
    ]
    sizings = [one.sizing for one in sized]
    if weights_size:
        sizings.append(
            what_if(
                size("--weights-size", weights_size) or 0,
                size("--kv-size", kv_size),
                size("--compute-size", compute_size),
            )
        )
    result = judge(sizings, machine)
    advice = advise(sized[0], machine, sizings[1:]) if sized else Advice()
    others = other_quants(sized[0], machine) if quants else []

    applied = None
    if apply and loaded and (applied := (ctx_size if result.passed else None) if ctx_size else advice.max_ctx):
        model = apply_context(loaded, models[0], applied)
        result = judge([size_model(model, machine, method).sizing, *sizings[1:]], machine)
    data = to_plain(result) | to_plain(advice) | {"quants": others, "applied_ctx": applied}

    def draw() -> None:
        show_fit(" + ".join([*(names or []), *(["what-if"] if weights_size else [])]), result, advice, others)
        if apply:
            say(
                f"Wrote ctx_size = {applied} ({models[0].where})."
                if applied
                else "Nothing was written: it does not fit."
            )

    return respond(as_json, data, draw, 0 if result.passed else 1)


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
