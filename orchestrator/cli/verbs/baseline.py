"""baseline."""

from pathlib import Path
from typing import Annotated

import typer

from orchestrator.cli import options as o
from orchestrator.cli.progress import reporting


def baseline(
    name: o.OptionalName = None,
    url: o.Url = None,
    model: o.ModelId = None,
    api_key_env: o.ApiKeyEnv = None,
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="In place of baselines/NAME.json.")] = None,
    depth: Annotated[str | None, typer.Option(metavar="N", help="How deep to sample, such as 128K.")] = None,
    overwrite: Annotated[bool, typer.Option("--replace", help="Write over the baseline that is there.")] = False,
    prompt_tokens: o.PromptTokens = None,
    advisory: o.Advisory = None,
    timeout: o.RequestTimeout = None,
    spend: o.Spend = False,
    self_hosted: o.SelfHosted = False,
    regate: o.Regate = False,
    force: Annotated[bool, typer.Option("--force", help="Go on though the fit says no.")] = False,
    assignments: o.Set = None,
    registry: o.RegistryPath = None,
    as_json: o.Json = False,
) -> int:
    """Record what a trusted server computes, for later gates to match.

    \b
      orchestrator baseline qwen3-8b
      orchestrator baseline --url http://spark:8080/v1 --out trusted.json
    """
    from orchestrator.app import measuring
    from orchestrator.cli.requests import remote_from, request_from, start_from
    from orchestrator.cli.views.results import respond_with

    remote = remote_from(name, url, model, api_key_env)
    remote = remote and remote.for_measuring(spend=spend, self_hosted=self_hosted)
    flags = {"prompt_tokens": prompt_tokens, "advisory": advisory, "request_timeout_s": timeout}
    request = request_from([name], remote, assignments, start_from(force, replace=False), flags, regate=regate)
    deepest = o.optional_count("--depth", depth)
    with reporting() as progress:
        result = measuring.baseline(o.open_project(registry), request, progress, out, deepest, overwrite)
    return respond_with(result, as_json)
