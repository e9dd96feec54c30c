"""What a trusted server computed, as a file that is committed and shared.

A server's distance from a baseline, and whether that is too far.

Record a baseline from a live server.

Hold a live server to a baseline.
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
from orchestrator.files import Output, read_text_file
from orchestrator.measure.configuration import Differences, differences
from orchestrator.measure.fidelity_script import (
    Divergence,
    OnStep,
    Script,
    Tokenisation,
    compose,
    divergence,
    noise,
    read,
    rendered_conversations,
    template_diff,
)
from orchestrator.progress import Progress
from orchestrator.runs.records import current_format, decode, fingerprint, to_plain
from orchestrator.units import MIB

# A change of ubatch alone gives this much on a CPU, where a server that is asked twice may not differ at all.
LEAST_FLOOR = 0.0025
MOST_NOISE = 0.1  # about what Q4_0 weights do to a small model
MOST_BYTES = 64 * MIB


class Baseline(Struct, frozen=True, kw_only=True):
    model: str
    recorded: str  # the date
    weights: str | None
    configuration: dict[str, str]  # the box, pin, weights and flags; empty for a server at a URL
    noise: dict[str, Annotated[float, Meta(ge=0, le=MOST_NOISE)]]  # mean KL, by harmless change
    conversations: dict[str, str]
    tokenisation: Tokenisation
    script: Script
    predictions: dict[int, Prediction]

    @property
    def floor(self) -> float:
        return floor_of(self.noise)

    @property
    def id(self) -> str:
        return fingerprint(self.script, [(at, one.logprob) for at, one in sorted(self.predictions.items())])[:8]

    @property
    def label(self) -> str:
        return f"{self.model} of {self.recorded} ({self.id})"


def floor_of(noise: dict[str, float]) -> float:
    return max([LEAST_FLOOR, *noise.values()])


def read_baseline(path: Path) -> Baseline:
    text = read_text_file(path, "baseline", MOST_BYTES).text
    hint = "Restore it, or record it again with `orchestrator baseline NAME --replace`."
    try:
        baseline = decode(text, Baseline, path)
    except BadInput as error:
        raise (
            error if error.cause == Cause.NEWER_FORMAT else BadInput(Cause.BAD_BASELINE, error.message, hint)
        ) from None
    if not _is_whole(baseline):
        raise BadInput(Cause.BAD_BASELINE, f"{path} lacks some of its tokens or their probabilities.", hint)
    return baseline


def _is_whole(baseline: Baseline) -> bool:
    script, predictions = baseline.script, baseline.predictions
    positions = [at for passage in script.passages for at in passage.positions]
    if not (positions and baseline.tokenisation.tokens and all(passage.pairs for passage in script.passages)):
        return False
    is_in_the_text = min(positions) > 0 and max(positions) < len(script.tokens)
    return is_in_the_text and positions == sorted(predictions) and all(one.is_sound for one in predictions.values())


def baseline_output(path: Path) -> Output:
    # A damaged baseline may be replaced, so it is not parsed. Its text may have been saved as UTF-16.
    return Output(path, "baseline", lambda data: b'"recorded":' in data.replace(b"\0", b""))


def write_baseline(path: Path, baseline: Baseline) -> None:
    text = _laid_out({"format": current_format(), **to_plain(baseline)})
    baseline_output(path).write(f"{text}\n".encode())


def _laid_out(value: Any, indent: str = "") -> str:
    """Two levels of keys get a line each: few enough lines for a diff, and the facts readable at the top."""
    if not (value and isinstance(value, dict)) or len(indent) == 4:
        return msgspec.json.encode(value).decode()
    inner = f"{indent}  "
    lines = [f"{inner}{_laid_out(str(key))}: {_laid_out(item, inner)}" for key, item in value.items()]
    return "{\n" + ",\n".join(lines) + f"\n{indent}}}"


WARNS_AT, FAILS_AT = 3, 5  # times the floor
# A fault at one depth, or in decoding alone, is thinned out in the mean. Each part is noisier, and so gets more room.
_ROOM_FOR_A_PART = 2


class Fidelity(Divergence, frozen=True, kw_only=True):
    baseline: str  # its model, date and id
    baseline_id: str
    floor: float
    max_kl: float | None
    deepest: int
    reached_decoding: bool  # a server that reads some of its cache again answers every position by prefill
    positions_left_out: int  # they lie beyond this server's context
    differences: Differences | None  # the baseline's and this server's, if both are known
    template_diff: list[str]

    @property
    def parts(self) -> dict[str, float]:
        by_depth = {f"depth {depth:,}": kl for depth, kl in self.by_depth.items()}
        return by_depth | self.by_path if self.reached_decoding else by_depth

    @property
    def worst_part(self) -> str | None:
        """The part that decides the status, where the mean does not."""
        name = max(self.parts, key=self.parts.__getitem__)
        return name if self._status_of(self.mean_kl) != self.status else None

    @property
    def status(self) -> Literal["pass", "warn", "fail"]:
        return self._status_of(max(self.mean_kl, max(self.parts.values()) / _ROOM_FOR_A_PART))

    def _status_of(self, kl: float) -> Literal["pass", "warn", "fail"]:
        if self.max_kl is not None:
            return "pass" if kl <= self.max_kl else "fail"
        if kl > FAILS_AT * self.floor:
            return "fail"
        return "warn" if kl > WARNS_AT * self.floor else "pass"


def record(
    client: Client, facts: ServerFacts, depth: int, configuration: dict[str, str], progress: Progress
) -> Baseline:
    model = client.endpoint.model

    def on_step(doing: str) -> OnStep:
        return partial(progress.working, f"{model}: {doing}")

    script = compose(client, depth, facts.context_tokens)
    new_predictor = partial(predictor_for, client, facts.software)
    predictions = read(new_predictor(), script, on_step("token probabilities"))
    measured = noise(new_predictor, script, predictions, lambda change: on_step(f"its noise, by {change}"))
    change = max(measured, key=measured.__getitem__)
    if measured[change] > MOST_NOISE:
        message = f"{model} differs from itself by a KL of {measured[change]:.3f} with {change}, and so is no baseline."
        raise Refused(Cause.TOO_NOISY, message, "Try another pin or back end, an f16 cache, or flash attention off.")
    return Baseline(
        model=model,
        recorded=datetime.now(UTC).date().isoformat(),
        weights=configuration.get("weights") or facts.weights_name,
        configuration=configuration,
        noise=measured,
        conversations=rendered_conversations(client),
        tokenisation=Tokenisation.by(client),
        script=script,
        predictions=predictions,
    )


def compare(
    baseline: Baseline,
    client: Client,
    facts: ServerFacts,
    configuration: dict[str, str],
    max_kl: float | None,
    on_step: OnStep,
) -> Fidelity:
    """The server must have the baseline's tokenizer."""
    script = baseline.script.within(facts.context_tokens)
    if not script.passages:
        raise Refused(
            Cause.CONTEXT_TOO_SMALL, "The context holds none of the baseline's passages.", "Raise the context."
        )
    predictor = predictor_for(client, facts.software)
    predictions = read(predictor, script, on_step)
    are_both_known = baseline.configuration and configuration
    return Fidelity(
        **asdict(divergence(script.passages, baseline.predictions, predictions)),
        baseline=baseline.label,
        baseline_id=baseline.id,
        floor=baseline.floor,
        max_kl=max_kl,
        deepest=max(predictions),
        reached_decoding=predictor.decoded_steps >= len(script.pairs) / 2,
        positions_left_out=len(baseline.predictions) - len(predictions),
        differences=differences(baseline.configuration, configuration) if are_both_known else None,
        template_diff=template_diff(baseline.conversations, rendered_conversations(client)),
    )
