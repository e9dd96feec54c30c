"""Record what a trusted server predicts as a baseline, and measure how far another server is from that baseline.

A baseline is a file that is committed and shared. Distances are mean KL divergences, in nats. They are judged against
the baseline's *floor*, which is how far the trusted server differed from itself.
"""

from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import asdict

from orchestrator.causes import Cause
from orchestrator.endpoint.client import Client
from orchestrator.endpoint.facts import ServerFacts
from orchestrator.endpoint.predictions import Prediction, predictor_for
from orchestrator.errors import BadInput, Refused
from orchestrator.files import Output, decode_text, read_text_file
from orchestrator.measure.configuration import Differences, differences
from orchestrator.measure.fidelity_script import (
    Divergence,
    OnStep,
    Script,
    Tokenisation,
    compose_script,
    divergence,
    measure_noise,
    predict_script,
    rendered_conversations,
    template_diff,
)
from orchestrator.progress import Progress
from orchestrator.runs.records import current_format, decode, fingerprint, to_plain
from orchestrator.units import MIB

# On a CPU a server that is asked twice may not differ at all, yet a change of ubatch alone gives this much.
LEAST_FLOOR = 0.0025
WARNS_AT = 3  # times the floor
FAILS_AT = 5  # times the floor

_MOST_NOISE = 0.1  # about what Q4_0 weights do to a small model
# A fault at one depth, or in decoding alone, is thinned out in the mean, so each part is judged too. A part is noisier
# than the mean, and may be this many times as far.
_ROOM_FOR_A_PART = 2
_MAX_FILE_BYTES = 64 * MIB
_LEVELS_ON_THEIR_OWN_LINES = 2

_Status = Literal["pass", "warn", "fail"]


class Baseline(Struct, frozen=True, kw_only=True):
    """A Baseline is a script, and what a trusted server predicted at each of the script's positions."""

    model: str
    recorded: str  # the date
    weights: str | None
    configuration: dict[str, str]  # the box, pin, weights and flags; empty for a server at a URL
    noise: dict[str, Annotated[float, Meta(ge=0, le=_MOST_NOISE)]]  # the mean KL that each harmless change caused
    conversations: dict[str, str]
    tokenisation: Tokenisation
    script: Script
    predictions: dict[int, Prediction]

    @property
    def floor(self) -> float:
        """Return the KL that noise alone can explain."""
        return max([LEAST_FLOOR, *self.noise.values()])

    @property
    def id(self) -> str:
        """Return a short fingerprint of the script and its predictions."""
        logprobs = [(position, prediction.logprob) for position, prediction in sorted(self.predictions.items())]
        return fingerprint(self.script, logprobs)[:8]

    @property
    def label(self) -> str:
        return f"{self.model} of {self.recorded} ({self.id})"


class Fidelity(Divergence, frozen=True, kw_only=True):
    """This holds a server's distance from a baseline, and decides whether that is too far."""

    baseline: str  # its model, date and id
    baseline_id: str
    floor: float
    max_kl: float | None  # the user's own limit, which takes the place of the floor
    deepest: int
    reached_decoding: bool  # a server that reads some of its cache again answers every position by prefill
    positions_left_out: int  # these lie beyond this server's context
    differences: Differences | None  # between the baseline's set-up and this server's, if both are known
    template_diff: list[str]

    @property
    def parts(self) -> dict[str, float]:
        """Return the mean KL at each depth, and also of prefill and decoding if decoding was reached."""
        parts = {f"depth {depth:,}": kl for depth, kl in self.by_depth.items()}
        if self.reached_decoding:
            parts |= self.by_path
        return parts

    @property
    def worst_part(self) -> str | None:
        """Return the name of the part that decides the status, or None if the mean decides it."""
        if self._status_of(self.mean_kl) == self.status:
            return None
        parts = self.parts
        return max(parts, key=lambda name: parts[name])

    @property
    def status(self) -> _Status:
        worst_part_kl = max(self.parts.values())
        return self._status_of(max(self.mean_kl, worst_part_kl / _ROOM_FOR_A_PART))

    def _status_of(self, kl: float) -> _Status:
        if self.max_kl is not None:
            return "pass" if kl <= self.max_kl else "fail"
        if kl > FAILS_AT * self.floor:
            return "fail"
        if kl > WARNS_AT * self.floor:
            return "warn"
        return "pass"


def measure_baseline(
    client: Client, facts: ServerFacts, depth: int, configuration: dict[str, str], progress: Progress
) -> Baseline:
    """Return a baseline of a live server, about `depth` tokens deep. Raise if the server is too noisy to be one."""
    model = client.endpoint.model

    def progress_of(activity: str) -> OnStep:
        return partial(progress.working, f"{model}: {activity}")

    script = compose_script(client, depth, facts.context_tokens)
    new_predictor = partial(predictor_for, client, facts.software)
    predictions = predict_script(new_predictor(), script, progress_of("token probabilities"))
    noise = measure_noise(new_predictor, script, predictions, lambda change: progress_of(f"its noise, by {change}"))
    noisiest = max(noise, key=lambda change: noise[change])
    if noise[noisiest] > _MOST_NOISE:
        message = (
            f"{model} differs from itself by a KL of {noise[noisiest]:.3f} with {noisiest}, "
            "so it is too noisy to be a baseline."
        )
        raise Refused(Cause.TOO_NOISY, message, "Try another pin or back end, an f16 cache, or flash attention off.")
    return Baseline(
        model=model,
        recorded=datetime.now(UTC).date().isoformat(),
        weights=configuration.get("weights") or facts.weights_name,
        configuration=configuration,
        noise=noise,
        conversations=rendered_conversations(client),
        tokenisation=Tokenisation.by(client),
        script=script,
        predictions=predictions,
    )


def measure_fidelity(
    baseline: Baseline,
    client: Client,
    facts: ServerFacts,
    configuration: dict[str, str],
    max_kl: float | None,
    on_step: OnStep,
) -> Fidelity:
    """Return a live server's distance from a baseline. The server must have the baseline's tokenizer."""
    script = baseline.script.within(facts.context_tokens)
    if not script.passages:
        message = "The context holds none of the baseline's passages."
        raise Refused(Cause.CONTEXT_TOO_SMALL, message, "Raise the context.")
    predictor = predictor_for(client, facts.software)
    predictions = predict_script(predictor, script, on_step)
    setup_differences = None
    if baseline.configuration and configuration:
        setup_differences = differences(baseline.configuration, configuration)
    return Fidelity(
        **asdict(divergence(script.passages, baseline.predictions, predictions)),
        baseline=baseline.label,
        baseline_id=baseline.id,
        floor=baseline.floor,
        max_kl=max_kl,
        deepest=max(predictions),
        reached_decoding=predictor.decoded_steps >= len(script.pairs) / 2,
        positions_left_out=len(baseline.predictions) - len(predictions),
        differences=setup_differences,
        template_diff=template_diff(baseline.conversations, rendered_conversations(client)),
    )


def read_baseline(path: Path) -> Baseline:
    """Return the baseline in a file. Raise if it is damaged or incomplete."""
    text = read_text_file(path, "baseline", _MAX_FILE_BYTES).text
    hint = "Restore it, or record it again with `orchestrator baseline NAME --replace`."
    try:
        baseline = decode(text, Baseline, path)
    except BadInput as error:
        if error.cause == Cause.NEWER_FORMAT:
            raise
        raise BadInput(Cause.BAD_BASELINE, error.message, hint) from None
    if not _is_complete(baseline):
        raise BadInput(Cause.BAD_BASELINE, f"{path} lacks some of its tokens or their probabilities.", hint)
    return baseline


def baseline_output(path: Path) -> Output:
    """Claim a path for a baseline. Raise if it holds a file that is not one."""
    return Output(path, "baseline", _looks_like_a_baseline)


def write_baseline(path: Path, baseline: Baseline) -> None:
    text = _readable_json({"format": current_format(), **to_plain(baseline)})
    baseline_output(path).write(f"{text}\n".encode())


def _is_complete(baseline: Baseline) -> bool:
    """Return True if every position of the script lies in its text, and has a sound prediction."""
    script = baseline.script
    if not script.passages or not baseline.tokenisation.tokens:
        return False
    positions = []
    for passage in script.passages:
        if not passage.pairs:
            return False
        positions += passage.positions
    if min(positions) <= 0 or max(positions) >= len(script.tokens):
        return False
    if positions != sorted(baseline.predictions):
        return False
    return all(prediction.is_sound for prediction in baseline.predictions.values())


def _looks_like_a_baseline(data: bytes) -> bool:
    """Return True for a baseline, also a damaged one, which may be replaced too. So the file is not parsed."""
    try:
        return '"recorded":' in decode_text(data, Path(), "baseline").text
    except BadInput:
        return False


def _readable_json(value: Any, level: int = 0) -> str:
    """Return JSON in which each key of the first two levels has a line of its own.

    That keeps the lines few enough for a diff, and the facts at the top easy to read.
    """
    if not isinstance(value, dict) or not value or level == _LEVELS_ON_THEIR_OWN_LINES:
        return msgspec.json.encode(value).decode()
    indent = "  " * level
    lines = []
    for key, item in value.items():
        lines.append(f"{indent}  {_readable_json(str(key))}: {_readable_json(item, level + 1)}")
    return "{\n" + ",\n".join(lines) + f"\n{indent}}}"
