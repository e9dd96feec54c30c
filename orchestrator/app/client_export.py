"""Export one entry as a coding agent's own settings, with the context and the speed that its last gate saw."""

import json
import re
import socket
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from orchestrator.app.export import Export, is_gated, mark_of, standing_in_words
from orchestrator.app.project import Project
from orchestrator.app.verdicts import Verdicts
from orchestrator.causes import Cause
from orchestrator.configs.client_settings import Connection, SettingsForm
from orchestrator.configs.original import Skipped
from orchestrator.endpoint.reply import endpoint_from_url
from orchestrator.engines.target import Target
from orchestrator.errors import BadInput
from orchestrator.files import Output, is_sealed, with_seal
from orchestrator.host.ports import is_loopback, url_for
from orchestrator.measure.clients.examine import ANSWER_TOKENS
from orchestrator.measure.clients.profile import Profile, load_profile
from orchestrator.measure.gate.result import GateResult
from orchestrator.measure.handover import Handover
from orchestrator.registry.schema import VECTOR_KINDS
from orchestrator.reports.cards.verdict_log import Standing
from orchestrator.runs.records import read_if_sound
from orchestrator.units import format_seconds, round_up

_MAX_OUTPUT_TOKENS = 32000  # no client asks for more
_OUTPUT_SHARE = 4  # a reply may take one part in so many of the context
_SLOWDOWN = 4  # a server is slower with a full context than in its gate, and a request may wait behind another
_CHARACTERS_PER_TOKEN = 4  # about right for prose and for JSON
_SHORTEST_TIMEOUT_S = 600
_UNMEASURED_TIMEOUT_S = 4 * 3600
_LONGEST_TIMEOUT_S = 7 * 24 * 3600  # a JavaScript timer of over 24 days fires at once


class Directions(Struct, frozen=True, kw_only=True):
    """This holds what a user must know to put a client's settings to use."""

    path: str
    start: str
    additions: dict[str, dict[str, Any]]
    context_tokens: int
    output_tokens: int
    timeout_s: int
    timeout_is_measured: bool
    notes: list[str]


def export_settings(
    project: Project, client: str, name: str, *, everything: bool, path: Path | None, url: str | None
) -> tuple[Export, Directions | None]:
    """Return a client's settings for an entry. There are none for an entry that has not passed, unless `everything`."""
    profile = load_profile(client)
    form = msgspec.convert(profile.settings, SettingsForm)
    kind = f"export for {client}"
    output = Output(path, kind, lambda data: is_sealed(data, kind)) if path else None
    target = project.target(name)
    if target.entry.kind in VECTOR_KINDS:
        raise BadInput(Cause.USAGE, f"{target.entry.label} generates no text.", "Name a chat model.")
    standing = Verdicts(project).standing_of(target)
    if not (is_gated(standing) or everything):
        return Export(
            format=client, skipped=[Skipped(name, f"It {standing_in_words(standing)}.")], missing=[name]
        ), None

    gate, handover = _last_measured(project, standing)
    context_tokens = _context_of(target, handover)
    output_tokens = min(context_tokens // _OUTPUT_SHARE, _MAX_OUTPUT_TOKENS)
    measured_s = _measured_timeout_s(gate, context_tokens, output_tokens)
    timeout_s = measured_s or _UNMEASURED_TIMEOUT_S
    connection = _connection_to(target, url, context_tokens, output_tokens, timeout_s)

    text = form.text_for(connection)
    if output or form.format != "json":  # without comments, JSON on stdout can be piped into any tool
        header = ["Written by `orchestrator export`.", mark_of(name, standing)]
        comments = "".join(form.comment.format(line) + "\n" for line in header)
        text = with_seal(comments + text, kind, form.comment)
    if output:
        output.write(text.encode())

    result = Export(format=client, exported=[name], text=text)
    if not is_gated(standing):
        result.not_gated = [name]
    if target.entry.system_prompt:
        result.warnings.append(f"{name}: a client sends its own system prompt, and not the entry's")
    if warning := _opening_warning(name, profile, gate, context_tokens):
        result.warnings.append(warning)
    if context_tokens < form.small_context.below:
        result.warnings.append(f"{form.small_context.warning}, or give it {form.small_context.below:,} tokens")
    directions = Directions(
        path=form.filled(form.path, connection),
        start=form.start_for(connection),
        additions=form.filled(form.additions, connection),
        context_tokens=context_tokens,
        output_tokens=output_tokens,
        timeout_s=timeout_s,
        timeout_is_measured=measured_s is not None,
        notes=[_timeout_note(measured_s), *_access_notes(target, connection, url)],
    )
    return result, directions


def _last_measured(project: Project, standing: Standing | None) -> tuple[GateResult | None, Handover | None]:
    """Return the records of the entry's last gate, if they are still here and are about the entry as it is now."""
    if standing is None or not standing.is_current:
        return None, None
    folder = project.state.run(standing.verdict.run_id).entry(standing.verdict.entry)
    return read_if_sound(folder.result("gate"), GateResult), read_if_sound(folder.endpoint, Handover)


def _context_of(target: Target, handover: Handover | None) -> int:
    """Return the tokens that one request gets: as the server reported them, or else as the flags and weights say."""
    if handover and handover.ctx_per_slot:
        return handover.ctx_per_slot
    if target.knobs.ctx_per_slot is None:  # the engine may shrink its context to fit the memory
        message = f"The context of {target.entry.label} is not known, since its engine chooses it as it loads."
        raise BadInput(Cause.USAGE, message, f"Set its ctx_size, or run `orchestrator smoke {target.name}`.")
    # The engine may give less than the flags ask for, such as no more than the model was trained on.
    return target.engine.size(target.weights, None).request_ctx or target.knobs.ctx_per_slot


def _opening_warning(name: str, profile: Profile, gate: GateResult | None, context_tokens: int) -> str | None:
    """Return a warning if a slot cannot hold the client's opening, as the gate counted it or else as estimated."""
    counts = {client.name: client.opening_tokens for client in gate.clients} if gate else {}
    opening_tokens = counts.get(profile.name)
    how = "as its gate counted"
    if opening_tokens is None:
        opening_tokens = round(len(json.dumps(profile.requests()[0].fields)) // _CHARACTERS_PER_TOKEN, -2)
        how = f"by an estimate that `orchestrator clients {name}` can check"
    if opening_tokens + ANSWER_TOKENS <= context_tokens:
        return None
    return (
        f"{name}: a slot of {context_tokens:,} tokens is too small for an answer after {profile.title}'s opening"
        f" of {opening_tokens:,}, {how}. Raise ctx_size, or lower n_parallel"
    )


def _measured_timeout_s(gate: GateResult | None, context_tokens: int, output_tokens: int) -> int | None:
    """Return the time to allow for reading a whole context cold and writing the longest reply, or None if unknown.

    The reply counts even where it is streamed, since a server may hold a tool call back until it is whole.
    """
    if not (gate and gate.cold_prefill_tps and gate.decode_tps):
        return None
    longest_s = context_tokens / gate.cold_prefill_tps + output_tokens / gate.decode_tps
    timeout_s = round_up(round(longest_s * _SLOWDOWN), 60)
    return min(max(timeout_s, _SHORTEST_TIMEOUT_S), _LONGEST_TIMEOUT_S)


def _connection_to(
    target: Target, url: str | None, context_tokens: int, output_tokens: int, timeout_s: int
) -> Connection:
    knobs = target.knobs
    key_hint = "Give the address alone. If the server has a key, name its variable in the entry's api_key_env."
    endpoint = endpoint_from_url(url or url_for(knobs.host, knobs.port), knobs.model_id, key_hint=key_hint)
    inputs = ["text"]
    if target.entry.kind == "multimodal":
        inputs.append("image")
    return Connection(
        label="local-" + re.sub(r"[^A-Za-z0-9_-]", "_", target.name),
        base_url=endpoint.base_url,
        root_url=endpoint.root_url,
        model=knobs.model_id,
        key_variable=_key_variable_of(target),
        thinks=knobs.reasoning != "off",
        inputs=inputs,
        context_tokens=context_tokens,
        output_tokens=output_tokens,
        input_tokens=context_tokens - output_tokens,
        timeout_ms=timeout_s * 1000,
    )


def _key_variable_of(target: Target) -> str | None:
    """Return the variable in which the client is to find the key. Its name goes into commands, so it must be plain."""
    if not target.engine.has_key:
        return None
    variable = target.engine.api_key_env or target.engine.key_variable
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", variable):
        message = f"{target.entry.label}: api_key_env is not the name of a variable."
        raise BadInput(Cause.USAGE, message, 'Name the variable that holds the key, as in api_key_env = "MY_KEY"')
    return variable


def _timeout_note(measured_s: int | None) -> str:
    if measured_s:
        return f"The timeout is {format_seconds(measured_s)}, from the speeds in its last gate."
    return f"The timeout is {format_seconds(_UNMEASURED_TIMEOUT_S)}, since its speed is not measured."


def _access_notes(target: Target, connection: Connection, url: str | None) -> list[str]:
    notes = []
    if connection.key_variable:
        notes.append(f"The client reads the server's key from {connection.key_variable}, so export that first.")
    if url:
        return notes
    port = target.knobs.port
    if is_loopback(target.knobs.host):
        tunnel = f"ssh -L {port}:{connection.root_url.removeprefix('http://')} {socket.gethostname()}"
        notes.append(f"A client on another machine needs a tunnel: {tunnel}")
    elif target.knobs.host in ("0.0.0.0", "::"):
        notes.append(f"For a client on another machine, add --url http://{socket.gethostname()}:{port}")
    return notes
