"""What a trusted server computed, as a file that is committed and shared."""

from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from orchestrator.causes import Cause
from orchestrator.endpoint.predictions import Prediction
from orchestrator.errors import BadInput
from orchestrator.measure.fidelity.prompts import Tokenisation
from orchestrator.measure.fidelity.script import Script
from orchestrator.outputs import Output
from orchestrator.runs.records import current_format, decode, fingerprint, to_plain
from orchestrator.textfile import read_text_file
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
