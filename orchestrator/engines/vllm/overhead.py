"""What vLLM takes beyond its weights and its KV pool.

No formula gives this exactly, so each figure is a range. tests/fit/test_vllm_overhead.py has the public logs that the
ranges must hold. Part of the memory counts within the share that --gpu-memory-utilization gives, and part was taken
before vLLM measured.
"""

from msgspec import Struct

from orchestrator.engines.flags import Flags
from orchestrator.engines.vllm.argv import draft_tokens_of, parallel_ranks
from orchestrator.engines.vllm.layers import Config, width_of
from orchestrator.host.box import Box
from orchestrator.units import MIB


class Range(Struct, frozen=True):
    """A Range holds the least and the most MiB that something takes."""

    low: float = 0
    high: float = 0

    def __add__(self, other: "Range") -> "Range":
        return Range(self.low + other.low, self.high + other.high)

    def __mul__(self, factor: float) -> "Range":
        return Range(self.low * factor, self.high * factor)

    def as_part(self, part: str) -> dict[str, float]:
        """Return the low end as this part of a sizing, and the rest as its margin."""
        return {part: self.low, "margin": self.high - self.low}


_CONTEXT = Range(320, 768)  # CUDA's, on a card
_COMMUNICATORS = Range(0, 1024)  # NCCL's, on each card of a model that is split
_SERVER_PROCESSES = Range(1536, 3072)  # Python and torch, in the API server and the engine
_FURTHER_PROCESS = Range(512, 1536)

_LIBRARIES = Range(0, 512)  # their kernels and workspaces
_LIBRARIES_IN_SHARED_MEMORY = Range(0, 3072)  # there, vLLM also counts what its own process grows by as it compiles
_FEW_GRAPHS = Range(0, 512)
_FURTHER_GRAPHS = Range(0, 1536)  # with a graph for every size of batch
_LARGEST_GRAPH_TOKENS = 512
_FLAGS_THAT_CHOOSE_GRAPHS = ("--compilation-config", "--cudagraph-capture-sizes", "--max-cudagraph-capture-size")

ENCODER = Range(512, 2048)  # the pass of an image or audio encoder
_ENCODER_TOKENS = 16384  # a batch that is larger than this makes the pass larger too
_ACTIVATION_BYTES = Range(0.25, 2)  # for each number that a layer computes, since not all are kept at once
_SAMPLER_BYTES = Range(8, 40)  # for each logit of each slot; older releases keep more copies
_DRAFT_LOGIT_BYTES = Range(0, 8)


def within_the_share(
    config: Config, flags: Flags, box: Box, *, slots: int, batch_tokens: int, with_encoder: bool
) -> Range:
    """Return what one GPU needs for libraries, graphs and the peak of one step."""
    draft_tokens = draft_tokens_of(flags)
    forward = _ACTIVATION_BYTES * (_numbers_per_token(config) * batch_tokens / MIB)
    if with_encoder:
        forward += Range(ENCODER.low, ENCODER.high * max(batch_tokens / _ENCODER_TOKENS, 1))
    logits = slots * width_of(config, "vocab_size")
    sampling = (_SAMPLER_BYTES + _DRAFT_LOGIT_BYTES * draft_tokens) * (logits / MIB)
    peak = Range(max(forward.low, sampling.low), max(forward.high, sampling.high))  # one follows the other

    is_on_a_cpu = box.gpu is None and not box.planned
    libraries = _LIBRARIES
    if box.is_unified and not is_on_a_cpu:
        libraries = _LIBRARIES_IN_SHARED_MEMORY
    return libraries + peak + _graphs(flags, slots * (1 + draft_tokens))


def beside_the_share(flags: Flags, box: Box) -> Range:
    """Return what one GPU loses before vLLM measures it. In shared memory, the context is part of `on_the_host`."""
    taken = Range()
    if not box.is_unified:
        taken += _CONTEXT
    if parallel_ranks(flags, "tensor", "pipeline", "data") > 1:
        taken += _COMMUNICATORS
    return taken


def on_the_host(flags: Flags, cards: int) -> Range:
    """Return what vLLM's processes take of the host's memory, on a node with this many cards in use."""
    api_servers = flags.number("--api-server-count") or parallel_ranks(flags, "data")
    further_processes = cards - 1 + max(api_servers - 1, 0)
    return _SERVER_PROCESSES + _FURTHER_PROCESS * further_processes


def _numbers_per_token(config: Config) -> int:
    """Return how many numbers the widest layer computes for one token."""
    routed_width = width_of(config, "num_experts_per_tok") * width_of(config, "moe_intermediate_size")
    return 4 * max(width_of(config, "intermediate_size"), routed_width) + 16 * width_of(config, "hidden_size")


def _graphs(flags: Flags, decoded_tokens: int) -> Range:
    """Return what the CUDA graphs take. vLLM captures them for batches of up to twice the tokens of one step."""
    if "--enforce-eager" in flags:
        return Range()
    captured_share = min(2 * decoded_tokens / _LARGEST_GRAPH_TOKENS, 1)
    if any(flag in flags for flag in _FLAGS_THAT_CHOOSE_GRAPHS):
        captured_share = 1
    return _FEW_GRAPHS + _FURTHER_GRAPHS * captured_share
