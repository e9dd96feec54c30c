"""Name what is wrong with a running server, from one look at it. Each rule gives its evidence and a next step.

A long read, a long answer and an idle server are no problem.
"""

from collections import Counter
from enum import StrEnum, auto
from statistics import median

from msgspec import Struct

from orchestrator.engines.logs import READ_THE_KERNEL_LOG
from orchestrator.engines.traffic import LONG_PROMPT_TOKENS, Reread, Served, acceptance, decode_tps
from orchestrator.registry.schema import VECTOR_KINDS
from orchestrator.serving.launch import Launch
from orchestrator.serving.look import Look, MemoryReading
from orchestrator.units import counted, format_mib, format_seconds

_LAST_FEW = 5  # requests, of which a rule looks at those that it can judge
_ENOUGH = 3  # of those must show a problem, since one request shows little
_LAST_FOR_REFUSALS = 20

_LONGEST_TOKEN_S = 30

_FEWEST_TOKENS_TO_TIME = 16
_SLOW_SHARE = 1 / 2
_SLOW_SHARE_WITH_DRAFTS = 1 / 4  # how much a draft gains depends on the text
_NEARLY_AS_DEEP = 0.9

_FEWEST_DRAFTED_TOKENS = 200
_COLLAPSED_ACCEPTANCE = 0.05
_SOUND_ACCEPTANCE = 0.2

_LEAST_FALL_MIB = 64
_FORESIGHT = 3  # a fall is followed into the future for so many times as long as it has been seen

_REREADS = {
    Reread.EVICTED: (
        "each was a little longer than an earlier one, which the cache had no room to keep",
        "If these are conversations that take turns, see `orchestrator fit {name} --depth {depth}`.",
    ),
    Reread.CHANGED_START: (
        "each was a little longer than an earlier one that was still cached, but began differently",
        "If these are turns, the client or the template rewrites earlier text: see `orchestrator clients {name}`.",
    ),
    Reread.NO_CHECKPOINT: (
        "they began like a cached prompt, but the model had no checkpoint to go back to",
        "See `orchestrator clients {name}` for what rewrites earlier turns, or give the server more checkpoints.",
    ),
    Reread.CACHE_OFF: (
        "the prompt cache is switched off",
        "Take out the flag, or the field of the client's requests, that switches it off.",
    ),
    Reread.PREEMPTED: (
        "the KV cache was full, so requests were dropped and begun again",
        "Send fewer requests at once, or see `orchestrator fit {name} --depth {depth}`.",
    ),
}


class ProblemKind(StrEnum):
    """These are the problems that a running server can have."""

    STALLED = auto()
    DEVICE_LOST = auto()
    FAILING = auto()
    SLOW = auto()
    REREAD = auto()
    DRAFTS_REJECTED = auto()
    MEMORY = auto()
    CONTEXT = auto()
    REFUSED = auto()

    @property
    def is_breakdown(self) -> bool:
        """Return True if a server with this problem is of no use at all."""
        return self in (ProblemKind.STALLED, ProblemKind.DEVICE_LOST, ProblemKind.FAILING)


class Problem(Struct, frozen=True):
    """A Problem is one thing that is wrong with a running server."""

    kind: ProblemKind
    detail: str  # the evidence
    fix: str


class GateSpeeds(Struct, frozen=True):
    """This holds the speeds that a gate measured on the same set-up."""

    run: str
    tps_by_depth: dict[int, float]
    gpu_clock_mhz: float | None = None

    def at(self, depth_tokens: int) -> tuple[int, float] | None:
        """Return the nearest depth that is no shallower, with its speed. Speed only falls with depth."""
        deep_enough = [depth for depth in self.tps_by_depth if depth >= _NEARLY_AS_DEEP * depth_tokens]
        if not deep_enough:
            return None
        return min(deep_enough), self.tps_by_depth[min(deep_enough)]


def find_problems(look: Look, launch: Launch, gate: GateSpeeds | None) -> list[Problem]:
    """Return all of a server's problems, the worst first."""
    recent = look.traffic.recent_use
    problems = [
        breakdown(look, launch),
        _memory(look, launch),
        _slow(recent, look, launch, gate) if gate else None,
        _drafts_rejected(recent, launch),
        _reread(recent, launch),
        _context(recent, launch),
        _refused(recent, launch),
    ]
    return [problem for problem in problems if problem]


def breakdown(look: Look, launch: Launch) -> Problem | None:
    """Return the problem that makes a server useless, if it has one."""
    restart = f"Restart it with `orchestrator serve {launch.name} --replace`"
    ask_the_driver = f"Ask the driver why, with {READ_THE_KERNEL_LOG}. {restart}; it may take a reboot."
    traffic = look.traffic
    if look.is_suspended:
        return Problem(ProblemKind.STALLED, "it is suspended, as by SIGSTOP", "Resume it with kill -CONT, or stop it.")
    if lost := [gpu.name for gpu in look.gpus if gpu.is_lost]:
        return Problem(ProblemKind.DEVICE_LOST, f"the driver has lost {', '.join(lost)}", ask_the_driver)
    if traffic.has_lost_device:
        return Problem(ProblemKind.DEVICE_LOST, f"its GPU failed: {traffic.error}", ask_the_driver)
    if has_stalled(look, launch):
        fix = f"{restart}. If it happens again, try another build. If a batch can take so long, raise stall_timeout_s."
        return Problem(ProblemKind.STALLED, standstill(look), fix)
    if traffic.error:
        detail = f"it has computed nothing since a request failed: {traffic.error}"
        return Problem(ProblemKind.FAILING, detail, f"See `orchestrator log {launch.name}`. {restart}.")
    return None


def has_stalled(look: Look, launch: Launch) -> bool:
    """Return True if a server's work has stood still for longer than a step can take."""
    if look.traffic.may_work_unseen:
        return False
    if look.traffic.is_writing and look.traffic.in_flight:
        return look.stuck_s > min(launch.stall_timeout_s, _LONGEST_TOKEN_S)
    return look.stuck_s > launch.stall_timeout_s


def standstill(look: Look) -> str:
    """Return a clause that says how a server's work stands still."""
    how_long = format_seconds(look.stuck_s)
    if look.traffic.in_flight:
        detail = f"it has {counted(look.traffic.in_flight, 'request')} in flight, and made no progress for {how_long}"
    else:
        detail = f"it has not answered for its counters for {how_long}"
    if look.traffic.may_work_unseen:
        detail += ", though this build can be at work without showing it"
    for gpu in look.gpus:
        if gpu.busy_percent is not None and gpu.power_w is not None:
            detail += f"; {gpu.name} is {gpu.busy_percent:.0f}% busy at {gpu.power_w:.0f} W"
    return detail


def _slow(recent: list[Served], look: Look, launch: Launch, gate: GateSpeeds) -> Problem | None:
    """Compare the last requests that had the server to themselves with the gate, each at its own depth."""
    judged = []
    for served in recent:
        proven = gate.at((served.depth_tokens or 0) + served.written_tokens // (2 * served.requests))
        can_be_timed = served.writing_s and served.timed_tokens >= _FEWEST_TOKENS_TO_TIME * served.requests
        if proven and can_be_timed and served.was_alone and served.depth_tokens:
            judged.append((served, proven))
    judged = judged[-_LAST_FEW:]
    share = _SLOW_SHARE if launch.knobs.speculative == "off" else _SLOW_SHARE_WITH_DRAFTS
    slow = [(served, proven) for served, proven in judged if served.timed_tokens / served.writing_s < share * proven[1]]
    if sum(served.requests for served, _ in slow) < _ENOUGH or slow[-1] != judged[-1]:
        return None

    served, (gate_depth, gate_tps) = slow[-1]
    detail = (
        f"it writes {decode_tps([served]):,.1f} tokens/s at a depth of up to {served.depth_tokens:,}, "
        f"and its gate in {gate.run} had {gate_tps:,.1f} at {gate_depth:,}"
    )
    clocks_mhz = [gpu.clock_mhz for gpu in look.gpus if gpu.clock_mhz]
    if clocks_mhz and gate.gpu_clock_mhz and look.traffic.in_flight:  # an idle GPU lowers its clock
        detail += f"; the GPU runs at {max(clocks_mhz):,.0f} MHz, and reached {gate.gpu_clock_mhz:,.0f} then"
    fix = "Look for other work on the box, swapping and a low GPU clock. Then restart the server, and then the box."
    return Problem(ProblemKind.SLOW, detail, fix)


def _drafts_rejected(recent: list[Served], launch: Launch) -> Problem | None:
    earlier = [served for served in recent if served.drafted_tokens]
    latest: list[Served] = []
    while earlier and not _tells_of_drafts(latest):
        latest.append(earlier.pop())
    now = acceptance(latest)
    if now is None or now >= _COLLAPSED_ACCEPTANCE or not _tells_of_drafts(latest):
        return None

    detail = f"{now:.0%} of the last {sum(served.drafted_tokens for served in latest):,} drafted tokens were accepted"
    sound = [served for served in earlier if served.accepted_tokens >= _SOUND_ACCEPTANCE * served.drafted_tokens]
    if sound:
        detail += f", and up to {max(acceptance([served]) or 0 for served in sound):.0%} before"
    elif launch.knobs.speculative == "ngram":  # it only ever gains on text that repeats
        return None
    fix = (
        "If replies are empty or wrong, restart it. If they are right, drafts only cost time on this text: "
        f"see `orchestrator trial {launch.name} --vary speculative=off`."
    )
    return Problem(ProblemKind.DRAFTS_REJECTED, detail, fix)


def _tells_of_drafts(served: list[Served]) -> bool:
    drafted_tokens = sum(one.drafted_tokens for one in served)
    return drafted_tokens >= _FEWEST_DRAFTED_TOKENS and sum(one.requests for one in served) >= _ENOUGH


def _reread(recent: list[Served], launch: Launch) -> Problem | None:
    answered = [served for served in recent if served.cached_tokens is not None]
    long = [served for served in answered if (served.depth_tokens or 0) >= LONG_PROMPT_TOKENS][-_LAST_FEW:]
    again = [served for served in long if served.reread]
    requests = sum(served.requests for served in again)
    if requests < _ENOUGH or launch.kind in VECTOR_KINDS:
        return None
    ((reason, _),) = Counter(served.reread for served in again if served.reread).most_common(1)
    why, fix = _REREADS[reason]
    read_tokens = sum((served.prompt_tokens or 0) - (served.cached_tokens or 0) for served in again)
    detail = f"it read {read_tokens:,} tokens for {requests} of its last long prompts: {why}"
    depth = max(served.depth_tokens or 0 for served in again)
    return Problem(ProblemKind.REREAD, detail, fix.format(name=launch.name, depth=depth))


def _context(recent: list[Served], launch: Launch) -> Problem | None:
    too_long = [served for served in recent[-_LAST_FOR_REFUSALS:] if served.was_too_long]
    if not too_long:
        return None
    detail = f"it refused {counted(len(too_long), 'recent request')} for lack of context: {too_long[-1].refusal}"
    fix = f"Tell the client its true context (`orchestrator export --to CLIENT {launch.name}`), or raise ctx_size."
    return Problem(ProblemKind.CONTEXT, detail, too_long[-1].remedy or fix)


def _refused(recent: list[Served], launch: Launch) -> Problem | None:
    refused = [served for served in recent[-_LAST_FEW:] if served.refusal and not served.was_too_long]
    requests = sum(served.requests for served in refused)
    if requests < _ENOUGH:
        return None
    fix = f"Check the client's model name, key and context, and see `orchestrator clients {launch.name}`."
    detail = f"it refused {requests} recent requests: {refused[-1].refusal}"
    return Problem(ProblemKind.REFUSED, detail, refused[-1].remedy or fix)


def _memory(look: Look, launch: Launch) -> Problem | None:
    """Return a problem if the host's memory is on its way to the floor at which the guard stops the server."""
    now = look.memory[-1]
    floor_mib = launch.sizing.floor_mib
    room_mib = now.available_mib - floor_mib
    left = f"{format_mib(room_mib)} is left above the floor of {format_mib(floor_mib)}"
    fix = "Stop what else takes memory, or restart the server with a lower cache_ram_mib or ctx_size."

    grown_mib = now.private_mib - (launch.private_mib or now.private_mib)
    # The compute buffers become resident only as they are used.
    still_allowed_mib = launch.sizing.growth_mib + (launch.sizing.compute_mib or 0) - grown_mib
    stops_in_time = 0 <= still_allowed_mib < room_mib
    if grown_mib > max(room_mib, _LEAST_FALL_MIB) and not stops_in_time:
        return Problem(ProblemKind.MEMORY, f"it has grown by {format_mib(grown_mib)} since its load, and {left}", fix)

    for index, first in enumerate(look.memory):
        fall_mib = first.available_mib - now.available_mib
        if stops_in_time and now.private_mib - first.private_mib > fall_mib / 2:  # its caches are filling, as planned
            continue
        span_s = now.time - first.time
        rate = _steady_fall_mib_s(look.memory[index:])
        if rate and room_mib / rate <= _FORESIGHT * span_s:
            detail = (
                f"available memory fell by {format_mib(fall_mib)} in {format_seconds(span_s)}, and {left}, "
                f"which at this rate lasts {format_seconds(max(room_mib, 0) / rate)}"
            )
            return Problem(ProblemKind.MEMORY, detail, fix)
    return None


def _steady_fall_mib_s(readings: list[MemoryReading]) -> float | None:
    """Return the slower of the rates at which memory fell in the two halves of some readings, if it fell in both.

    So one step down, as when another program starts, is no fall.
    """
    if len(readings) < _ENOUGH:
        return None
    first, *between, last = readings
    halfway = median([first.time, last.time])
    middle = min(between, key=lambda reading: abs(reading.time - halfway))
    rates = []
    for earlier, later in ((first, middle), (middle, last)):
        fall_mib = earlier.available_mib - later.available_mib
        if fall_mib < _LEAST_FALL_MIB:
            return None
        rates.append(fall_mib / (later.time - earlier.time))
    return min(rates)
