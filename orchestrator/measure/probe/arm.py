"""One side of the paired speculation run. The sides are measured one after the other, since only one fits the box."""

from contextlib import suppress
from typing import Any

from msgspec import Struct

from orchestrator.endpoint.client import Client
from orchestrator.endpoint.reply import Reply
from orchestrator.errors import Failure, Refused
from orchestrator.measure.bench.batch import Batch, fixed_length, run_batch
from orchestrator.measure.bench.prompts import body
from orchestrator.measure.handover import Handover
from orchestrator.measure.probe.choices import Choices, Continuation, continuations, examine
from orchestrator.progress import Progress

OUTPUT_TOKENS = 64
SAMPLES = 48
_SAMPLE_TOKENS = 8
_STREAMS = (1, 2, 4, 8, 16)
_SAMPLED_PROMPT = "Here are some digits: 3 1 4 1 5 9 2 6 5 3 5 8. Write twelve more random digits in the same way."

FREE_PROMPTS = tuple(
    f"Write a long, detailed essay on {topic}."
    for topic in ("how rivers shape cities", "the history of bread", "why bridges fail", "learning a language")
)
GROUNDED_PROMPTS = tuple(
    f"{body(content, seed, 420).rpartition(chr(10) * 2)[0]}\n\n{task}"
    for seed, (content, task) in enumerate(
        [
            ("prose", "Copy the text above exactly, word for word."),
            ("json", "Copy the records above exactly."),
            ("code", "Rewrite the code above, changing only the name limit to bound."),
            ("reasoning", "Repeat the text above, changing only the word crates to boxes."),
        ]
    )
)


class Arm(Struct, kw_only=True):
    handover: Handover
    free: list[Batch] = []
    grounded: list[Batch] = []
    greedy_again: list[Reply] = []  # the same prompts batched together: how much the server differs from itself
    by_streams: dict[int, list[Batch]] = {}
    sampled: list[Reply] = []
    most_likely: Reply | None = None
    continuations: list[Continuation] = []  # of the speculating side, if it gives token ids
    choices: Choices | None = None  # what the plain side makes of those

    @property
    def greedy(self) -> list[Reply]:
        return [batch.replies[0] for batch in self.free + self.grounded]

    @property
    def first_error(self) -> str | None:
        batched = (reply for batches in self.by_streams.values() for batch in batches for reply in batch.replies)
        replies = (*self.greedy, *self.greedy_again, *batched, *self.sampled)
        return next((reply.error for reply in replies if reply.error), None)


def measure_arm(
    client: Client,
    handover: Handover,
    progress: Progress,
    *,
    paired: bool,
    control_of: Arm | None = None,
    concurrency: bool = True,
) -> Arm:
    """Measure one side. If it is not `paired` with another, only what the acceptance rate needs is gathered."""
    is_control = control_of is not None
    label = f"{handover.model}: probe, speculation {'off' if is_control else 'on'}"
    greedy: dict[str, Any] = fixed_length(OUTPUT_TOKENS, handover.hosted) | {"temperature": 0, "seed": 42}
    prompts = FREE_PROMPTS + GROUNDED_PROMPTS
    client.chat("Say hello.", max_tokens=8)
    batches = []
    for index, prompt in enumerate(prompts):
        progress.working(f"{label}, greedy", index, len(prompts))
        batches.append(run_batch(client, [(prompt, greedy)]))
    arm = Arm(handover=handover, free=batches[: len(FREE_PROMPTS)], grounded=batches[len(FREE_PROMPTS) :])
    if not paired:
        return arm

    if is_control:
        progress.working(f"{label}, greedy again")
        arm.greedy_again = run_batch(client, [(prompt, greedy) for prompt in prompts]).replies
    progress.working(f"{label}, token by token")
    with suppress(Failure, Refused):  # the texts are then compared
        if control_of is None:
            arm.continuations = continuations(client, prompts, OUTPUT_TOKENS)
        elif control_of.continuations:
            arm.choices = examine(client, control_of.continuations, progress)
    slots = handover.slots or 1
    stream_counts = [count for count in _STREAMS if count <= slots] if concurrency and slots > 1 else []
    for streams in stream_counts:
        progress.working(f"{label}, {streams} streams")
        arm.by_streams[streams] = [
            run_batch(client, [(f"{streams}.{n}\n{kind[n % len(kind)]}", greedy) for n in range(streams)])
            for kind in (FREE_PROMPTS, GROUNDED_PROMPTS)
        ]
    short = fixed_length(_SAMPLE_TOKENS, handover.hosted)
    arm.most_likely = client.chat(_SAMPLED_PROMPT, **short, temperature=0)
    for index in range(SAMPLES):
        progress.working(f"{label}, sampling", index, SAMPLES)
        # A two-sample test needs independent samples, so here alone the sides have different seeds.
        arm.sampled.append(client.chat(_SAMPLED_PROMPT, **short, temperature=1, seed=index + SAMPLES * is_control))
    return arm
