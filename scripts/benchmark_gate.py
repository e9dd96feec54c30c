"""What the gate's short checks and recall cost, with documents of 48K and 110K tokens on a timed server.

The server is scripted. It reads 400 tokens a second, one prompt at a time, and writes 20 a second in each of four
slots. Its clock runs `--speed` times fast, and the seconds that are printed are scaled back.

It ends with how the time to judge a reply grows with the reply's length.
"""

import argparse
import itertools
import threading
import time
from collections.abc import Callable
from typing import Any

from orchestrator.measure.gate.evidence import Claims
from orchestrator.measure.gate.interview import run_gate
from orchestrator.measure.gate.result import Scope
from orchestrator.registry.schema import GateSettings
from scripts.measuring import report
from tests.support.scripted import ScriptedServer, is_copy, is_count, is_division, is_item, right_answer, when

PREFILL_TPS, DECODE_TPS = 400, 20
ANSWER_TOKENS, THOUGHT_TOKENS = 12, 200

Body = dict[str, Any]


class TimedServer(ScriptedServer):  # type: ignore[misc]
    """Counts the time that it spends on the 22 items and 81 / 9, which are the gate without the other checks."""

    def __init__(self, answer: Callable[[Body], Body], thinks: bool, speed: float) -> None:
        self.base_s = 0.0
        self.text_s = 0.0  # on the known text and the long answer
        self._answer, self._thinks, self._speed = answer, thinks, speed
        self._reading, self._read = threading.Lock(), threading.local()
        renders = {"/apply-template": lambda body: {"prompt": str(body)}}
        super().__init__(self._decode, self._prefill, ctx=131072, extra=renders)

    def _decode(self, body: Body) -> Body:
        answer = self._answer(body)
        self._read.is_base = is_item(body) or is_division(body)
        self._read.is_text = is_copy(body) or is_count(body)
        tokens = ANSWER_TOKENS
        if self._read.is_text:  # the known text takes about a token for two characters, and the count is sized here
            tokens = len(answer["content"]) // (2 if is_copy(body) else 4)
        if self._thinks and "chat_template_kwargs" not in body:
            tokens += THOUGHT_TOKENS
        self._spend(min(tokens, body["max_tokens"]) / DECODE_TPS)
        return answer

    def _prefill(self, shared: int, total: int) -> int:
        with self._reading:
            self._spend((total - shared) / PREFILL_TPS)
        return shared

    def _spend(self, seconds: float) -> None:
        self.base_s += seconds * self._read.is_base
        self.text_s += seconds * self._read.is_text
        time.sleep(seconds / self._speed)


def _gate(answer: Callable[[Body], Body], thinks: bool, speed: float, blockers: list[str]) -> tuple[float, TimedServer]:
    """Return the time of one gate, and the server that it ran on."""
    server, started = TimedServer(answer, thinks, speed), time.monotonic()
    result = run_gate(server.endpoint, Claims(), GateSettings())
    wall_s = (time.monotonic() - started) * speed
    server.close()
    if result.blockers != blockers:
        raise SystemExit(f"expected {blockers}, got {result.notable_checks}")
    return wall_s, server


def _last_to_show() -> Callable[[Body], Body]:
    """The slowest short fault: the last of the overlapping requests gets the first one's answer."""
    answers: list[Body] = []

    def answer(body: Body) -> Body:
        if not body["messages"][0]["content"].startswith("The access code for Harbor") or len(body["messages"]) > 1:
            return dict(right_answer(body))
        answers.append(right_answer(body))
        return answers[0] if len(answers) == 60 else answers[-1]

    return answer


def _judging_s(unit: str, characters: int) -> float:
    """Return the processor time that a whole gate takes, where every reply ends in this much of one kind of text."""
    replies = itertools.count()

    def answer(body: Body) -> Body:
        text = "".join(unit.format(number) for number in range(characters // len(unit)))[:characters]
        return {"content": f"{next(replies)} {text}"}

    server = ScriptedServer(answer, per_chunk=characters)
    started = time.thread_time()
    run_gate(server.endpoint, Claims(), GateSettings(prompt_tokens=2000, keep_going=True), scope=Scope(exercises=()))
    server.close()
    return time.thread_time() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--speed", type=float, default=10)
    speed = parser.parse_args().speed
    for thinks in (False, True):
        passing_s, server = _gate(right_answer, thinks, speed, [])
        report(f"a passing gate, with {THOUGHT_TOKENS * thinks} tokens of thought a reply", passing_s, "s")
        report(
            "  what the other checks add to the items and 81 / 9",
            ((passing_s - server.text_s) / server.base_s - 1) * 100,
            "%",
            25,
        )
        report("  what exact_text and long_answer add", server.text_s / (passing_s - server.text_s) * 100, "%", 15)
        faults = {"tool_calls": when(lambda body: "tools" in body, finish_reason="stop"), "isolation": _last_to_show()}
        for check, answer in faults.items():
            failing_s, _ = _gate(answer, thinks, speed, [check])
            report(f"  a fault in {check} ends it after", failing_s / passing_s * 100, "%", 15)
    for unit in ("word{} ", "{}, ", "answer: {} or ", "1", " "):
        growth = _judging_s(unit, 80_000) / _judging_s(unit, 20_000)
        report(f"judging replies of {unit!r} that are four times as long takes", growth, "times", 6)


if __name__ == "__main__":
    main()
