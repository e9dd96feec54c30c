"""Flags, turned into the request that a run starts from."""

from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from orchestrator.app import baselines
from orchestrator.app.run.plan import Remote, Request
from orchestrator.causes import Cause
from orchestrator.cli import options as o
from orchestrator.endpoint.reply import endpoint_at
from orchestrator.errors import BadInput, did_you_mean
from orchestrator.measure.gate.evidence import Claims
from orchestrator.measure.grid import CONTENTS, PRESETS, Grid
from orchestrator.measure.suites import SUITES
from orchestrator.serving.start import StartOptions

_MOST_STREAMS = 256


def remote_from(
    name: str | None, url: str | None, model_id: str | None, api_key_env: str | None, **claims: Any
) -> Remote | None:
    """The server at --url, or None if a registry entry is named instead."""
    if url and not name:
        return Remote(endpoint=endpoint_at(url, model_id or "", api_key_env), claims=Claims(**claims))
    if not name or url or model_id:
        raise BadInput(Cause.USAGE, "Give either NAME or --url.", "`orchestrator list` shows the names.")
    if api_key_env or Claims(**claims) != Claims():
        raise BadInput(Cause.USAGE, "That option describes a server at --url.", f"For {name}, set it in the registry.")
    return None


def start_from(force: bool, replace: bool, health_timeout: int | None = None) -> StartOptions:
    return StartOptions(force=force, replace=replace, health_timeout_s=health_timeout)


def request_from(
    names: Sequence[str | None],
    remote: Remote | None,
    assignments: list[str] | None,
    start: StartOptions,
    gate_flags: dict[str, Any],
    ignore_gate: bool = False,
    regate: bool = False,
) -> Request:
    given = {key: value for key, value in gate_flags.items() if value}
    if "prompt_tokens" in given:
        given["prompt_tokens"] = o.positive_count("--prompt-tokens", given["prompt_tokens"])
    for key in given.keys() & {"advisory", "require"}:
        given[key] = o.words(",".join(given[key]))
    if "suites" in given:  # as text that holds wherever the run is resumed from
        given["suites"] = [str(path.expanduser().absolute()) for path in given["suites"]]
    if gate_flags.get("baseline") == "":
        raise BadInput(Cause.USAGE, "--baseline is empty.", "Give an entry's name or a file, or leave the flag out.")
    if "baseline" in given:
        given["baseline"] = baselines.from_here(given["baseline"])
    if "corpus" in given and given["corpus"] not in SUITES:
        raise BadInput(Cause.USAGE, f"There is no corpus {given['corpus']}.", did_you_mean(given["corpus"], SUITES))
    return Request(
        names=list(filter(None, names)),
        remote=remote,
        overrides=o.overrides_from(assignments),
        gate_overrides=given,
        ignore_gate=ignore_gate,
        regate=regate,
        start=start,
    )


def grid_from(
    preset: str | None, lengths: str | None, contents: str | None, streams: str | None, **numbers: int | None
) -> Grid | None:
    """The benchmark grid that the flags describe, or None if none of them is given."""
    for content in o.words(contents):
        if content not in CONTENTS:
            raise BadInput(Cause.USAGE, f"There is no content {content}.", did_you_mean(content, CONTENTS))
    axes = {
        "lengths": tuple(o.positive_count("--lengths", word) for word in o.words(lengths)),
        "contents": tuple(o.words(contents)),
        "streams": tuple(o.positive_count("--streams", word, _MOST_STREAMS) for word in o.words(streams)),
    }
    given = {key: value for key, value in (axes | numbers).items() if value not in (None, ())}
    return replace(PRESETS[preset or "quick"], **given) if preset or given else None
