"""What to do about a failed check, given what the set-up shows and what the other checks have found.

Each kind of trouble has its suspects, the likeliest first. A suspect is left out if its cure is already set, or if
another check has ruled it out. The build itself is always the last suspect.
"""

import re
from collections.abc import Callable, Iterator, Set
from dataclasses import dataclass

from orchestrator.endpoint.facts import Software
from orchestrator.measure.gate.evidence import Evidence, Trouble

_FULL_PRECISION = re.compile(r"auto|b?f(?:loat|p)?(?:16|32)", re.IGNORECASE)
_ROPE_FLAGS = r"rope|yarn"

# For a server that we did not launch, nothing is known to be set. None stands for any kind of server.
_STEPS_AT_A_URL: dict[Trouble, dict[Software | None, str]] = {
    Trouble.NO_CACHE_COUNTS: {
        Software.VLLM: "Start vLLM with --enable-prompt-tokens-details.",
        Software.SGLANG: "Start SGLang with --enable-cache-report.",
        Software.OLLAMA: "Ollama gives no counts. Raise --prompt-tokens, so that its cache can be timed.",
        Software.LM_STUDIO: "LM Studio gives no counts. Raise --prompt-tokens, so that its cache can be timed.",
        None: "Have the server report cached tokens, or raise --prompt-tokens, so that its cache can be timed.",
    },
    Trouble.NO_REUSE: {
        Software.LLAMA_CPP: "Remove any --no-cache-prompt.",
        Software.VLLM: "Remove any --no-enable-prefix-caching.",
        Software.SGLANG: "Remove any --disable-radix-cache.",
        None: "Check that prompt caching is on, and that nothing else uses the server.",
    },
    Trouble.FALSE_COUNTS: {
        Software.LLAMA_CPP: "Look for --cache-reuse, or for a proxy in between.",
        None: "Look for a proxy in between.",
    },
    Trouble.LEAKED_MARKUP: {
        Software.LLAMA_CPP: "Use --reasoning-format deepseek, and this model's own template.",
        Software.VLLM: "Start vLLM with this model's --reasoning-parser, and its own template.",
        Software.SGLANG: "Start SGLang with this model's --reasoning-parser.",
        Software.OLLAMA: "Check the TEMPLATE and the stop words in the model's Modelfile.",
        Software.LM_STUDIO: "Have LM Studio separate reasoning_content from content, in its developer settings.",
        None: "Check the server's reasoning parser and its template.",
    },
    Trouble.PROMPT_CUT: {
        Software.VLLM: "Look for truncate_prompt_tokens, or a proxy that shortens prompts.",
        Software.SGLANG: "Remove --allow-auto-truncate, and raise --context-length.",
        Software.OLLAMA: "Ollama cuts a prompt to its context: raise OLLAMA_CONTEXT_LENGTH, or the model's num_ctx.",
        Software.LM_STUDIO: "Raise the model's context length, and have it stop at the limit when it overflows.",
        None: "Raise the server's context, and look for a proxy that shortens prompts.",
    },
    Trouble.TOOLS_NOT_TAKEN: {
        Software.LLAMA_CPP: "Use --jinja, with a template that has this model's tool format.",
        Software.VLLM: "Start vLLM with --enable-auto-tool-choice and this model's --tool-call-parser.",
        Software.SGLANG: "Start SGLang with this model's --tool-call-parser.",
        Software.OLLAMA: "Check that the model's Modelfile has a TEMPLATE with tools.",
        None: "Check the server's tool parser and its template.",
    },
    Trouble.CALL_NOT_PARSED: {
        Software.VLLM: "Check that --tool-call-parser is the one for this model.",
        Software.SGLANG: "Check that --tool-call-parser is the one for this model.",
        None: "Check that the template is this model's own.",
    },
    Trouble.CALL_DIFFERS: {None: "The flags work in one mode, so try another tool parser, if the server has one."},
    Trouble.CROSSED_REQUESTS: {
        Software.LLAMA_CPP: "Start it with -np 1.",
        Software.VLLM: "Start vLLM with --max-num-seqs 1.",
        Software.SGLANG: "Start SGLang with --max-running-requests 1.",
        Software.OLLAMA: "Set OLLAMA_NUM_PARALLEL=1.",
        None: "Set the server to take one request at a time.",
    },
    Trouble.CHANGED_TEXT: {None: "Look for a proxy in between."},
    Trouble.STREAM_DIFFERS: {None: "Look for a proxy in between."},
    Trouble.RAW_TOKENS: {None: "Suspect the model's tokenizer and its end token, or a proxy in between."},
    Trouble.NOISE: {None: "Suspect a quantised KV cache, speculation, or the quant."},
    Trouble.LOST_CODES: {None: "Suspect RoPE or YaRN flags, or a quantised KV cache."},
    Trouble.SLOW: {None: "Look for a CPU fallback, low GPU clocks, or other requests."},
}
_STEPS_FOR_A_HOSTED_API = {
    Trouble.NO_CACHE_COUNTS: "This API may not report its cache. If that does not matter, add --advisory prompt_cache.",
    Trouble.NO_REUSE: "This API does not cache such prompts. If you can accept that, add --advisory prompt_cache.",
}
# Another build would not mend these.
_MATTERS_OF_SET_UP = (Trouble.NO_CACHE_COUNTS, Trouble.TOOLS_NOT_TAKEN)


@dataclass(frozen=True)
class _Load:
    """This holds what is known of a server that we launched, and which checks it has passed."""

    evidence: Evidence
    passed: Set[str]

    @property
    def is_vllm(self) -> bool:
        return self.evidence.facts.software is Software.VLLM

    @property
    def computes_rightly(self) -> bool:
        """Return True if the server matched its baseline as deep as the longest prompt, which clears its settings."""
        fidelity = self.evidence.fidelity
        longest_tokens = max((reading.prompt_tokens or 0 for reading in self.evidence.readings), default=0)
        return "fidelity" in self.passed and fidelity is not None and fidelity.deepest >= longest_tokens

    def flag(self, pattern: str) -> str | None:
        """Return the first flag that matches, with its value."""
        return next((words for words in self.evidence.claims.flags if re.search(pattern, words)), None)

    def gate_with(self, *assignments: str) -> str:
        """Return the command that gates the entry with these keys changed."""
        options = " ".join(f"--set {assignment}" for assignment in assignments)
        return f"`orchestrator gate {self.evidence.claims.entry} {options}`"


def advise(trouble: Trouble, evidence: Evidence, passed: Set[str]) -> str:
    """Return the next steps for a trouble. `passed` holds the names of the checks that the server has passed."""
    if evidence.claims.hosted:
        return _STEPS_FOR_A_HOSTED_API.get(trouble, "Only the API's owner can mend this.")
    if evidence.claims.entry is None:
        return _advise_at_a_url(trouble, evidence)

    load = _Load(evidence, passed)
    steps: list[str] = []
    for suspect in _SUSPECTS.get(trouble, ()):
        steps += suspect(load)
    if steps and trouble in _MATTERS_OF_SET_UP:
        return " ".join(steps)
    steps.append(_another_build(load, is_only_suspect=not steps))
    if evidence.claims.is_overridden:
        steps.append("Give each command this run's --set keys too, or it will test another set-up.")
    return "\n".join(steps)


def _advise_at_a_url(trouble: Trouble, evidence: Evidence) -> str:
    steps = _STEPS_AT_A_URL.get(trouble)
    if steps is None:
        return "Try another version of the server."
    step = steps.get(evidence.facts.software, steps[None])
    if trouble in _MATTERS_OF_SET_UP:
        return step
    return f"{step} Failing that, try another version of the server."


def _another_build(load: _Load, *, is_only_suspect: bool) -> str:
    claims = load.evidence.claims
    opening = "No setting explains this, so" if is_only_suspect else "Failing that,"
    bisect = f"orchestrator bisect {claims.entry} --good OTHER --bad {claims.engine}"
    if not claims.engine_lists_builds:
        bisect += " --among BUILDS"
    return (
        f"{opening} add another build as the engine OTHER, and run {load.gate_with('engine=OTHER')}. "
        f"If it passes, `{bisect}` finds the change."
    )


def _rope(load: _Load) -> Iterator[str]:
    if (flag := load.flag(_ROPE_FLAGS)) and not load.computes_rightly:
        yield f"Check {flag} against the model's own RoPE settings, or take it out."


def _quantised_cache(load: _Load) -> Iterator[str]:
    is_quantised = not all(map(_FULL_PRECISION.fullmatch, load.evidence.claims.kv_types))
    if is_quantised and not load.computes_rightly:
        yield f"Try an unquantised KV cache: {load.gate_with('cache_type_k=f16', 'cache_type_v=f16')}."


def _speculation(load: _Load) -> Iterator[str]:
    if load.evidence.claims.speculates:
        yield f"Try it without speculation: {load.gate_with('speculative.method=off')}."


def _quant(load: _Load) -> Iterator[str]:
    quant = load.evidence.claims.quant
    if quant and not _FULL_PRECISION.fullmatch(quant) and not load.computes_rightly:
        yield f"Try a larger quant than {quant}."


def _foreign_template(load: _Load) -> Iterator[str]:
    if load.evidence.claims.template_file:
        yield f"Try the model's own template: {load.gate_with('chat_template_file=')}."


def _conversion(load: _Load) -> Iterator[str]:
    yield "Try another copy of the weights, since a bad conversion can break the tokenizer or the end token."


def _reasoning_parser(load: _Load) -> Iterator[str]:
    if load.is_vllm:
        if flag := load.flag(r"^--reasoning-parser"):
            yield f"In place of {flag}, try {load.gate_with('reasoning_parser=PARSER')}."
        else:
            yield "Set this model's reasoning_parser."
    elif load.flag(r"^--reasoning-format[ =](?:none|deepseek-legacy)"):
        yield 'Set reasoning_format = "deepseek".'


def _tool_flags(load: _Load) -> Iterator[str]:
    if load.is_vllm and not load.flag(r"^--tool-call-parser"):
        yield "Set this model's tool_parser."
    elif load.flag(r"^--no-jinja"):
        yield "Remove --no-jinja."
    elif load.evidence.template_shows_tools is False:
        yield "Set chat_template_file to a template that has this model's tool format."


def _tool_parser(load: _Load) -> Iterator[str]:
    if flag := load.flag(r"^--tool-call-parser"):
        yield f"In place of {flag}, try {load.gate_with('tool_parser=PARSER')}."


def _slots(load: _Load) -> Iterator[str]:
    yield "To be safe for now, set n_parallel = 1."


def _cache_counts(load: _Load) -> Iterator[str]:
    yield "Raise gate.prompt_tokens, so that the cache can be timed."


def _low_clocks(load: _Load) -> Iterator[str]:
    claims = load.evidence.claims
    if not claims.uses_gpu:
        yield "It runs on the CPU: check threads, and what else the box is doing."
        return
    if (claims.layers_offloaded or 0) < (claims.layers_total or 0):
        yield "Some layers are on the CPU: raise n_gpu_layers, if they fit."
    yield "Read the GPU's clock under load. A GB10 that is stuck near 800 MHz needs its power cord pulled."


def _flag_to_remove(pattern: str) -> Callable[[_Load], Iterator[str]]:
    """Return a suspect that is one flag, which the server should do without."""

    def suspect(load: _Load) -> Iterator[str]:
        if flag := load.flag(pattern):
            yield f"Remove {flag}."

    return suspect


_SUSPECTS: dict[Trouble, tuple[Callable[[_Load], Iterator[str]], ...]] = {
    Trouble.NO_CACHE_COUNTS: (_cache_counts,),
    Trouble.NO_REUSE: (_flag_to_remove(r"^--no-(?:cache-prompt|enable-prefix-caching)"),),
    Trouble.FALSE_COUNTS: (_flag_to_remove(r"^--cache-reuse"),),
    Trouble.PROMPT_CUT: (_flag_to_remove(r"^--context-shift"),),
    Trouble.LEAKED_MARKUP: (_flag_to_remove(r"^(?:-sp|--special)$"), _reasoning_parser, _foreign_template),
    Trouble.LOST_TURNS: (_foreign_template,),
    Trouble.TOOLS_NOT_TAKEN: (_tool_flags,),
    Trouble.CALL_NOT_PARSED: (_tool_flags, _tool_parser, _foreign_template),
    Trouble.CROSSED_REQUESTS: (_slots,),
    Trouble.RAW_TOKENS: (_foreign_template, _conversion),
    Trouble.NOISE: (_rope, _quantised_cache, _speculation, _quant),
    Trouble.LOST_CODES: (_rope, _quantised_cache, _foreign_template),
    Trouble.SLOW: (_low_clocks,),
    Trouble.CALL_DIFFERS: (_tool_parser,),
}
