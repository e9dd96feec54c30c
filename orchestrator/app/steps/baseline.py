"""Record what a server that has passed its gate computes."""

from pathlib import Path
from typing import cast

from msgspec import Struct

from orchestrator.app.plan import Recording
from orchestrator.app.session import Session
from orchestrator.app.steps.step import Step
from orchestrator.causes import Cause
from orchestrator.endpoint.facts import read_facts
from orchestrator.errors import BadInput
from orchestrator.measure.fidelity.baseline import baseline_output, write_baseline
from orchestrator.measure.fidelity.recording import record
from orchestrator.measure.fidelity.script import default_depth, depth_past
from orchestrator.reports.cards.material import Contribution

_HIGH_FLOOR = 0.01  # above it, the loss of a q4_0 cache or a Q4_K_M quant passes


class BaselineResult(Struct, frozen=True, kw_only=True):
    file: Path
    id: str
    positions: int
    depths: list[int]
    deepest: int
    floor: float
    noise: dict[str, float]
    size_bytes: int


def require_free(recording: Recording) -> None:
    path = Path(recording.file)
    if path.suffix != ".json" or path.is_dir() or any(folder.is_file() for folder in path.parents):
        raise BadInput(
            Cause.USAGE, f"{path} cannot be a baseline's file.", "Give --out a file name that ends in .json."
        )
    if path.exists() and not recording.overwrite:
        raise BadInput(Cause.BASELINE_EXISTS, f"{path} exists.", "Add --replace to record it again, or give --out.")
    baseline_output(path)


def _run(session: Session) -> BaselineResult:
    recording, claims = cast(Recording, session.plan.recording), session.remote.claims
    with session.client() as client:
        facts = read_facts(client)
        depth = recording.depth or default_depth(claims.span_tokens, session.settings.prompt_tokens)
        if recording.depth and depth > facts.context_tokens:
            session.progress.warn(f"a slot holds {facts.context_tokens:,} tokens, so the baseline goes no deeper")
        if depth < depth_past(claims.span_tokens):
            session.progress.warn("this depth does not go past the ubatch or the sliding window, where faults begin")
        baseline = record(client, facts, depth, claims.configuration, session.progress)
    if baseline.floor > _HIGH_FLOOR:
        session.progress.warn("this server is noisy, so its baseline will catch only gross faults")
    session.require_alive()
    require_free(recording)  # again, since a load and a gate have gone by
    path = Path(recording.file)
    write_baseline(path, baseline)
    return BaselineResult(
        file=path,
        id=baseline.id,
        positions=len(baseline.predictions),
        depths=sorted({passage.depth for passage in baseline.script.passages}),
        deepest=max(baseline.predictions),
        floor=baseline.floor,
        noise=baseline.noise,
        size_bytes=path.stat().st_size,
    )


def _describe(result: BaselineResult) -> Contribution:
    return Contribution(f"baseline recorded to a depth of {result.deepest:,}, with a floor of {result.floor:.4f}")


STEP = Step(
    name="baseline",
    result_type=BaselineResult,
    wanted=lambda plan: plan.recording is not None,
    run=_run,
    describe=_describe,
    needs_text=True,
)
