"""gate, eval, bench, compare, probe and run."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from orchestrator.cli import options as o
from orchestrator.cli.output import respond, say


def gate(
    name: o.OptionalName = None,
    url: o.Url = None,
    model: o.ModelId = None,
    api_key_env: o.ApiKeyEnv = None,
    reasoning: o.Reasoning = "auto",
    reasoning_budget: Annotated[
        int | None, typer.Option(metavar="N", min=0, help="The budget it was started with.")
    ] = None,
    kind: Annotated[Literal["chat", "embedding", "rerank"], typer.Option(help="What it serves.")] = "chat",
    corpus: o.CorpusName = None,
    prompt_tokens: o.PromptTokens = None,
    max_tokens: o.MaxTokens = None,
    json_schema: o.JsonSchema = False,
    advisory: o.Advisory = None,
    timeout: o.RequestTimeout = None,
    junit: o.Junit = None,
    replace: o.Replace = False,
    force: o.Force = False,
    registry: o.RegistryPath = None,
    as_json: o.Json = False,
) -> int:
    """Ask 22 questions, and check that a healthy server is also right.

    \b
      orchestrator gate qwen3-8b-nothink
      orchestrator gate --url http://spark:8080/v1 --model qwen --reasoning off
    """
    from orchestrator.cli import planning
    from orchestrator.cli.views import results
    from orchestrator.gate.values import Claims
    from orchestrator.registry.load import load_registry
    from orchestrator.serving.start import StartOptions
    from orchestrator.smoke.plan import Plan

    overrides = planning.gate_overrides(
        prompt_tokens,
        advisory,
        corpus=corpus,
        max_tokens=max_tokens,
        json_schema=json_schema,
        request_timeout_s=timeout,
    )
    plan = Plan(verb="gate", gate=True, gate_overrides=overrides, start=StartOptions(force=force, replace=replace))
    claims = Claims(kind=kind, reasoning=reasoning, reasoning_budget=reasoning_budget)
    report, _ = planning.run_one(
        load_registry(registry), planning.aim(plan, name, url, model, api_key_env, claims), junit=junit
    )
    return results.respond_with("gate", report, as_json)


def evaluate(
    name: o.OptionalName = None,
    url: o.Url = None,
    model: o.ModelId = None,
    api_key_env: o.ApiKeyEnv = None,
    corpus: o.CorpusName = None,
    prompt_tokens: o.PromptTokens = None,
    max_tokens: o.MaxTokens = None,
    json_schema: o.JsonSchema = False,
    timeout: o.RequestTimeout = None,
    resume: o.Resume = False,
    replace: o.Replace = False,
    force: o.Force = False,
    registry: o.RegistryPath = None,
    as_json: o.Json = False,
) -> int:
    """Run extract-full: every figure of every filing.

    \b
      orchestrator eval qwen3-8b-nothink --corpus edgar
    """
    from orchestrator.cli import planning
    from orchestrator.cli.views import results
    from orchestrator.registry.load import load_registry
    from orchestrator.serving.start import StartOptions
    from orchestrator.smoke.plan import Plan

    overrides = planning.gate_overrides(
        prompt_tokens, corpus=corpus, max_tokens=max_tokens, json_schema=json_schema, request_timeout_s=timeout
    )
    plan = Plan(verb="eval", eval=True, gate_overrides=overrides, start=StartOptions(force=force, replace=replace))
    report, _ = planning.run_one(
        load_registry(registry), planning.aim(plan, name, url, model, api_key_env), resume=resume
    )
    return results.respond_with("eval", report, as_json)


def bench(
    name: o.OptionalName = None,
    url: o.Url = None,
    model: o.ModelId = None,
    api_key_env: o.ApiKeyEnv = None,
    preset: o.Preset = None,
    lengths: o.Lengths = None,
    contents: o.Contents = None,
    streams: o.Streams = None,
    repeats: o.Repeats = None,
    output_tokens: o.OutputTokens = None,
    seed: Annotated[int | None, typer.Option(metavar="N", help="The seed of the prompts; 42 by default.")] = None,
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="Also write the rows here, as JSONL.")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Placeholder rows; needs no server.")] = False,
    with_gate: Annotated[bool, typer.Option("--gate", help="Gate the server at --url first, for compare.")] = False,
    speculative: Annotated[
        Literal["off", "draft", "mtp", "dspark", "eagle3", "ngram"] | None,
        typer.Option(help="How the server at --url speculates."),
    ] = None,
    prompt_tokens: o.PromptTokens = None,
    advisory: o.Advisory = None,
    timeout: o.RequestTimeout = None,
    spend: o.Spend = False,
    self_hosted: o.SelfHosted = False,
    resume: o.Resume = False,
    replace: o.Replace = False,
    ignore_gate: o.IgnoreGate = False,
    force: o.Force = False,
    registry: o.RegistryPath = None,
    as_json: o.Json = False,
) -> int:
    """Measure first-token time and decode speed, behind the gate.

    \b
      orchestrator bench qwen3-8b --lengths 1K,8K --streams 1,4
      orchestrator bench --url http://127.0.0.1:8000/v1 --model qwen --gate
    """
    from orchestrator.bench.rows import fixture_rows
    from orchestrator.cli import planning
    from orchestrator.cli.views import results
    from orchestrator.registry.load import load_registry
    from orchestrator.runs.records import encode, write_rows
    from orchestrator.serving.start import StartOptions
    from orchestrator.smoke.plan import Plan

    axes = (preset, lengths, contents, streams, repeats, output_tokens, seed)
    grid = planning.grid_from(*axes)
    if dry_run:
        rows = fixture_rows(grid, name or model or "fixture")
        say(f"{len(rows)} placeholder rows. Nothing was measured: never quote these as speeds.", stderr=True)
        if out:
            write_rows(out, rows)
        return respond(as_json, {"rows": rows}, lambda: None if out else typer.echo(b"\n".join(map(encode, rows))))

    plan = Plan(
        verb="bench",
        gate=with_gate or not url,
        grid=grid if any(axes) or not resume else None,
        gate_overrides=planning.gate_overrides(prompt_tokens, advisory, request_timeout_s=timeout),
        ignore_gate=ignore_gate or force,
        start=StartOptions(force=force, replace=replace),
    )
    plan = planning.for_measuring(planning.aim(plan, name, url, model, api_key_env), spend, self_hosted, speculative)
    report, entry = planning.run_one(load_registry(registry), plan, resume=resume)
    if out and entry.bench:
        write_rows(out, entry.bench.rows)
    return results.respond_with("bench", report, as_json)


def compare(
    a: Annotated[Path, typer.Argument(metavar="A", help="The baseline.")],
    b: Annotated[Path, typer.Argument(metavar="B", help="What is measured against it.")],
    band: Annotated[float, typer.Option(metavar="PERCENT", min=0, max=100, help="Ratios inside it read level.")] = 8,
    as_json: o.Json = False,
) -> int:
    """Set two benchmarks side by side, if that is fair.

    A and B are run directories, entries within them, or JSONL files.
    """
    from orchestrator.bench import compare as comparing
    from orchestrator.cli.views.results import show_comparison

    found = comparing.compare(comparing.load(a), comparing.load(b), band / 100)
    return respond(as_json, found, lambda: show_comparison(found), 0 if found.comparable else 1)


def probe(
    name: o.OptionalName = None,
    url: o.Url = None,
    model: o.ModelId = None,
    api_key_env: o.ApiKeyEnv = None,
    only: Annotated[
        str | None, typer.Option(metavar="A,B", help="Dimensions, or speculation, structured, tools, samplers.")
    ] = None,
    prompt_tokens: o.PromptTokens = None,
    max_tokens: o.MaxTokens = None,
    spend: o.Spend = False,
    self_hosted: o.SelfHosted = False,
    replace: o.Replace = False,
    force: o.Force = False,
    registry: o.RegistryPath = None,
    as_json: o.Json = False,
) -> int:
    """Score speculation, structured output, tool calls and samplers.

    \b
      orchestrator probe qwen3-8b --only tools,samplers
    """
    from orchestrator.cli import planning
    from orchestrator.cli.views import results
    from orchestrator.probe.values import select
    from orchestrator.registry.load import load_registry
    from orchestrator.serving.start import StartOptions
    from orchestrator.smoke.plan import Plan

    overrides = planning.gate_overrides(prompt_tokens, max_tokens=max_tokens)
    plan = Plan(
        verb="probe",
        probe=select(o.words(only)),
        gate_overrides=overrides,
        start=StartOptions(force=force, replace=replace),
    )
    plan = planning.for_measuring(planning.aim(plan, name, url, model, api_key_env), spend, self_hosted)
    report, _ = planning.run_one(load_registry(registry), plan)
    return results.respond_with("probe", report, as_json)


def run(
    name: o.Name,
    command: Annotated[list[str], typer.Argument(metavar="-- COMMAND...")],
    replace: o.Replace = False,
    ignore_gate: o.IgnoreGate = False,
    force: o.Force = False,
    registry: o.RegistryPath = None,
    as_json: o.Json = False,
) -> int:
    """Serve and gate a model, run any tool against it, then clean up.

    The tool gets OPENAI_BASE_URL, OPENAI_MODEL, OPENAI_API_KEY and LOCAL_LLM_ENDPOINT_RECORD. Its exit code is ours.

    \b
      orchestrator run qwen3-8b-nothink -- python my_eval.py
    """
    from orchestrator.cli import planning
    from orchestrator.cli.views import results
    from orchestrator.registry.load import load_registry
    from orchestrator.serving.start import StartOptions
    from orchestrator.smoke.plan import Plan
    from orchestrator.smoke.tool import Tool

    tool = Tool(command, stdout_to_stderr=as_json)
    plan = Plan(
        verb="run",
        names=[name],
        gate=True,
        ignore_gate=ignore_gate or force,
        start=StartOptions(force=force, replace=replace),
    )
    report, _ = planning.run_one(load_registry(registry), plan, use=tool.run)
    if tool.exit_code is None:
        return results.respond_with("run", report, as_json)
    return respond(as_json, {"exit_code": tool.exit_code, "run_dir": report.folder.path}, lambda: None, tool.exit_code)
