"""gate, eval, bench, compare, probe and run."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from orchestrator.causes import Cause
from orchestrator.cli import options as o
from orchestrator.cli.output import respond
from orchestrator.cli.progress import reporting
from orchestrator.errors import BadInput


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
    suites: o.Suites = None,
    baseline: o.Baseline = None,
    advisory: o.Advisory = None,
    require: o.Require = None,
    keep_going: o.KeepGoing = False,
    timeout: o.RequestTimeout = None,
    spend: o.Spend = False,
    self_hosted: o.SelfHosted = False,
    junit: o.Junit = None,
    replace: o.Replace = False,
    force: o.Force = False,
    assignments: o.Set = None,
    registry: o.RegistryPath = None,
    as_json: o.Json = False,
) -> int:
    """Is a healthy server also right? Recall, cache, turns and tools.

    \b
      orchestrator gate qwen3-8b-nothink
      orchestrator gate qwen3-8b --require tool_calls --suite cases.jsonl
      orchestrator gate --url http://spark:8080/v1 --model qwen --reasoning off
    """
    from orchestrator.app import measuring
    from orchestrator.app.junit import junit_report
    from orchestrator.cli.requests import remote_from, request_from, start_from
    from orchestrator.cli.views.results import respond_with

    claims = {"kind": kind, "reasoning": reasoning, "reasoning_budget": reasoning_budget}
    flags: dict[str, object] = {
        "corpus": corpus,
        "prompt_tokens": prompt_tokens,
        "max_tokens": max_tokens,
        "json_schema": json_schema,
        "suites": suites,
        "baseline": baseline,
        "advisory": advisory,
        "require": require,
        "keep_going": keep_going,
        "request_timeout_s": timeout,
    }
    with junit_report(junit, name or model or "gate") as report, reporting() as progress:
        remote = remote_from(name, url, model, api_key_env, **claims)
        remote = remote and remote.for_measuring(spend=spend, self_hosted=self_hosted)
        request = request_from([name], remote, assignments, start_from(force, replace), flags)
        result = measuring.gate(o.open_project(registry), request, progress)
        report(result)
    return respond_with(result, as_json)


def evaluate(
    name: o.OptionalName = None,
    url: o.Url = None,
    model: o.ModelId = None,
    api_key_env: o.ApiKeyEnv = None,
    corpus: o.CorpusName = None,
    prompt_tokens: o.PromptTokens = None,
    max_tokens: o.MaxTokens = None,
    json_schema: o.JsonSchema = False,
    suites: o.Suites = None,
    timeout: o.RequestTimeout = None,
    spend: o.Spend = False,
    self_hosted: o.SelfHosted = False,
    resume: o.Resume = False,
    replace: o.Replace = False,
    force: o.Force = False,
    assignments: o.Set = None,
    registry: o.RegistryPath = None,
    as_json: o.Json = False,
) -> int:
    """Score your own cases, or extract-full: every figure of every filing.

    \b
      orchestrator eval qwen3-8b-nothink --corpus edgar
      orchestrator eval qwen3-8b-nothink --suite cases.jsonl
    """
    from orchestrator.app import measuring
    from orchestrator.cli.requests import remote_from, request_from, start_from
    from orchestrator.cli.views.results import respond_with

    remote = remote_from(name, url, model, api_key_env)
    remote = remote and remote.for_measuring(spend=spend, self_hosted=self_hosted)
    if corpus and suites:
        raise BadInput(Cause.USAGE, "eval scores one suite at a time.", "Give either --corpus or --suite.")
    flags = {
        "corpus": corpus,
        "prompt_tokens": prompt_tokens,
        "max_tokens": max_tokens,
        "json_schema": json_schema,
        "suites": suites,
        "request_timeout_s": timeout,
    }
    request = request_from([name], remote, assignments, start_from(force, replace), flags)
    with reporting() as progress:
        result = measuring.evaluate(o.open_project(registry), request, progress, resume=resume)
    return respond_with(result, as_json)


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
    baseline: o.Baseline = None,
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
    regate: o.Regate = False,
    force: o.Force = False,
    assignments: o.Set = None,
    registry: o.RegistryPath = None,
    as_json: o.Json = False,
) -> int:
    """Measure first-token time and decode speed, behind the gate.

    \b
      orchestrator bench qwen3-8b --lengths 1K,8K --streams 1,4
      orchestrator bench --url http://127.0.0.1:8000/v1 --model qwen --gate
    """
    from orchestrator.app import measuring, past_runs
    from orchestrator.cli.requests import grid_from, remote_from, request_from, start_from
    from orchestrator.cli.views.results import respond_with, respond_with_placeholders

    grid = grid_from(preset, lengths, contents, streams, repeats=repeats, output_tokens=output_tokens, seed=seed)
    if dry_run:
        rows = past_runs.placeholder_rows(grid, name or model or "fixture", out)
        return respond_with_placeholders(rows, out, as_json)
    remote = remote_from(name, url, model, api_key_env)
    remote = remote and remote.for_measuring(spend=spend, self_hosted=self_hosted, speculative=speculative)
    flags = {"prompt_tokens": prompt_tokens, "advisory": advisory, "baseline": baseline, "request_timeout_s": timeout}
    request = request_from([name], remote, assignments, start_from(force, replace), flags, ignore_gate, regate)
    with reporting() as progress:
        project = o.open_project(registry)
        result = measuring.bench(project, request, progress, grid, gate_url=with_gate, resume=resume, out=out)
    return respond_with(result, as_json)


def compare(
    a: Annotated[Path, typer.Argument(metavar="A", help="The baseline.")],
    b: Annotated[Path, typer.Argument(metavar="B", help="What is measured against it.")],
    band: Annotated[float, typer.Option(metavar="PERCENT", min=0, max=100, help="Ratios inside it read level.")] = 8,
    check: Annotated[bool, typer.Option("--check", help="Exit 1 if B is slower, or a check has turned bad.")] = False,
    registry: o.RegistryPath = None,
    as_json: o.Json = False,
) -> int:
    """Set two gates or benchmarks side by side, if that is fair.

    A and B are runs, by id or directory; entries within them; or JSONL files.
    """
    from orchestrator.app import past_runs
    from orchestrator.cli.views.comparison import show_comparison

    found = past_runs.compare(o.find_project(registry), a, b, band / 100)
    return respond(as_json, found, lambda: show_comparison(found), found.exit_code(check=check))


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
    regate: o.Regate = False,
    force: o.Force = False,
    assignments: o.Set = None,
    registry: o.RegistryPath = None,
    as_json: o.Json = False,
) -> int:
    """Score speculation, structured output, tool calls and samplers.

    \b
      orchestrator probe qwen3-8b --only tools,samplers
    """
    from orchestrator.app import measuring
    from orchestrator.cli.requests import remote_from, request_from, start_from
    from orchestrator.cli.views.results import respond_with

    remote = remote_from(name, url, model, api_key_env)
    remote = remote and remote.for_measuring(spend=spend, self_hosted=self_hosted)
    flags = {"prompt_tokens": prompt_tokens, "max_tokens": max_tokens}
    request = request_from([name], remote, assignments, start_from(force, replace), flags, regate=regate)
    with reporting() as progress:
        result = measuring.probe(o.open_project(registry), request, progress, o.words(only))
    return respond_with(result, as_json)


def run(
    name: o.Name,
    command: Annotated[list[str], typer.Argument(metavar="-- COMMAND...")],
    replace: o.Replace = False,
    ignore_gate: o.IgnoreGate = False,
    regate: o.Regate = False,
    force: o.Force = False,
    assignments: o.Set = None,
    registry: o.RegistryPath = None,
    as_json: o.Json = False,
) -> int:
    """Serve and gate a model, run any tool against it, then clean up.

    The tool gets OPENAI_BASE_URL, OPENAI_MODEL, OPENAI_API_KEY and LOCAL_LLM_ENDPOINT_RECORD. Its exit code is ours.

    \b
      orchestrator run qwen3-8b-nothink -- python my_eval.py
    """
    from orchestrator.app import measuring
    from orchestrator.app.measuring import Tool
    from orchestrator.cli.requests import request_from, start_from
    from orchestrator.cli.views.results import respond_with

    tool = Tool(command, stdout_to_stderr=as_json)
    request = request_from([name], None, assignments, start_from(force, replace), {}, ignore_gate, regate)
    with reporting(live=False) as progress:  # a live line would fight with the tool's output
        result = measuring.run_tool(o.open_project(registry), request, progress, tool)
    if tool.exit_code is None:
        return respond_with(result, as_json)
    return respond(as_json, {"exit_code": tool.exit_code, "run_dir": result.run_dir}, lambda: None, tool.exit_code)
