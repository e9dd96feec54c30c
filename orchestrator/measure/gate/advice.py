"""Fixes that depend on whose server it is."""

from enum import Enum, auto

from orchestrator.endpoint.facts import Software
from orchestrator.measure.gate.evidence import Evidence


class Trouble(Enum):
    NO_CACHE_COUNTS = auto()
    NO_REUSE = auto()
    LEAKED_MARKUP = auto()
    PROMPT_CUT = auto()
    TOOLS = auto()
    CROSSED_REQUESTS = auto()


_HOSTED, _ANY = "hosted", "any"
_FIXES: dict[Trouble, dict[str, str]] = {
    Trouble.NO_CACHE_COUNTS: {
        Software.VLLM: "Start vLLM with --enable-prompt-tokens-details.",
        Software.SGLANG: "Start SGLang with --enable-cache-report.",
        Software.OLLAMA: "Ollama gives no counts. Raise --prompt-tokens, so that its cache can be timed.",
        Software.LM_STUDIO: "LM Studio gives no counts. Raise --prompt-tokens, so that its cache can be timed.",
        _HOSTED: "This API may not report its cache. If that does not matter to you, add --advisory prompt_cache.",
        _ANY: "Have it report cached tokens, or raise --prompt-tokens, so that its cache can be timed.",
    },
    Trouble.NO_REUSE: {
        Software.LLAMA_CPP: "Take out any --no-cache-prompt, then try a newer pin: some cannot reuse a model's prefix.",
        Software.VLLM: "Take out any --no-enable-prefix-caching, then try a newer pin.",
        Software.SGLANG: "Take out any --disable-radix-cache.",
        _HOSTED: "This API does not cache such prompts. If that does not matter to you, add --advisory prompt_cache.",
        _ANY: "Check that prompt caching is on and that nothing else uses the server, then try a newer version of it.",
    },
    Trouble.LEAKED_MARKUP: {
        Software.LLAMA_CPP: 'Set reasoning_format = "deepseek", and check that the template is this model\'s.',
        Software.VLLM: "Set this model's reasoning_parser, and check that the template is its own.",
        Software.SGLANG: "Start SGLang with this model's --reasoning-parser.",
        Software.OLLAMA: "Check the TEMPLATE and the stop words in the model's Modelfile.",
        Software.LM_STUDIO: "Have LM Studio separate reasoning_content from content, in its developer settings.",
        _ANY: "Check the server's reasoning parser and its template.",
    },
    Trouble.PROMPT_CUT: {
        Software.VLLM: "Look for truncate_prompt_tokens, or a proxy that shortens prompts.",
        Software.SGLANG: "Take out --allow-auto-truncate, and raise --context-length.",
        Software.OLLAMA: "Ollama cuts a prompt to its context: raise OLLAMA_CONTEXT_LENGTH, or the model's num_ctx.",
        Software.LM_STUDIO: "Raise the model's context length, and have it stop at the limit when it overflows.",
        _ANY: "Raise the server's context, and look for a proxy that shortens prompts.",
    },
    Trouble.TOOLS: {
        Software.LLAMA_CPP: "Use --jinja with a template that has this model's tool format, then try a newer pin.",
        Software.VLLM: "Start vLLM with --enable-auto-tool-choice and this model's --tool-call-parser.",
        Software.SGLANG: "Start SGLang with this model's --tool-call-parser.",
        Software.OLLAMA: "Check that the model's Modelfile has a TEMPLATE with tools.",
        _ANY: "Check the server's tool parser and its template.",
    },
    Trouble.CROSSED_REQUESTS: {
        Software.LLAMA_CPP: "Set n_parallel = 1, or try another pin or back end.",
        Software.VLLM: "Set n_parallel = 1, or try another pin or attention back end.",
        Software.SGLANG: "Start SGLang with --max-running-requests 1, or try another version.",
        Software.OLLAMA: "Set OLLAMA_NUM_PARALLEL=1, or try another version.",
        _ANY: "Set the server to take one request at a time, or try another version of it.",
    },
}


def fix_for(trouble: Trouble, evidence: Evidence) -> str:
    fixes = _FIXES[trouble]
    whose = _HOSTED if evidence.claims.hosted else evidence.facts.software
    return fixes.get(whose or _ANY, fixes[_ANY])
