"""All that one llama-server holds: the model, its drafter, its projector, and what grows later."""

from msgspec.structs import replace

from orchestrator.engines.flags import Flags
from orchestrator.engines.llama_cpp.argv import speculation_of
from orchestrator.engines.llama_cpp.dry_run import has_dry_run, size_by_dry_run
from orchestrator.engines.llama_cpp.formula import layout_of, size_by_formula
from orchestrator.engines.llama_cpp.install import build_of
from orchestrator.engines.pins.store import Installation
from orchestrator.engines.sizing import DEFAULT_PROMPT_CACHE_MIB, Sizing
from orchestrator.errors import BadInput, Failure
from orchestrator.registry.schema import VECTOR_KINDS, Model
from orchestrator.units import MIB
from orchestrator.weights.convert import planned_header
from orchestrator.weights.files import Bundle, Weights
from orchestrator.weights.gguf_header import Header
from orchestrator.weights.read import whole_header

_PROJECTOR_COMPUTE_MIB = 512  # an allowance: the dry run does not load projectors, and public logs show 38 to 108
_DEFAULT_DRAFT_TOKENS = 16


def header_of(weights: Weights) -> Header:
    return whole_header(weights) if weights.format == "gguf" else planned_header(weights)


def size(model: Model, bundle: Bundle, flags: Flags, installation: Installation | None) -> Sizing:
    draft_mib, draft_unknowns = _draft(model, bundle, flags, installation)
    main = _one_model(model, bundle.main, flags, installation, "model")
    if speculation_of(flags) == "mtp" and not bundle.draft:
        draft_mib = _mtp_head_mib(model, header_of(bundle.main), main)
    projector_mib = bundle.projector.size_bytes / MIB + _PROJECTOR_COMPUTE_MIB if bundle.projector else 0
    unknowns = main.unknowns + draft_unknowns
    if "--rpc" in flags and main.method == "formula":
        main = replace(main, weights_mib=0, kv_mib=None, state_mib=None, host_mib=0)
        unknowns += ("this machine's share beside its RPC workers",)
    # The drafter and the projector go to the first card, or stay on the host with a model that uses no card.
    beside_mib = draft_mib + projector_mib
    if main.on_cards_mib <= 1:
        main = replace(main, host_mib=main.host_mib + beside_mib)
    if main.card_mib:
        main = replace(main, card_mib=(main.card_mib[0] + beside_mib, *main.card_mib[1:]))
    main = replace(main, draft_mib=draft_mib, projector_mib=projector_mib, unknowns=unknowns)
    return replace(main, prompt_cache_mib=_prompt_cache_mib(model, flags, installation))


def _prompt_cache_mib(model: Model, flags: Flags, installation: Installation | None) -> int:
    cap = flags.number("--cache-ram")
    if model.kind in VECTOR_KINDS or not build_of(installation).takes("--cache-ram"):
        return 0
    return DEFAULT_PROMPT_CACHE_MIB if cap is None or cap < 0 else cap


def _one_model(model: Model, weights: Weights, flags: Flags, installation: Installation | None, role: str) -> Sizing:
    header = header_of(weights)
    estimate = size_by_formula(header, flags)
    if not (installation and has_dry_run(installation) and weights.format == "gguf"):
        return estimate
    try:
        return size_by_dry_run(weights, flags, layout_of(flags, header), estimate, installation, model) or estimate
    except Failure as error:
        # The dry run really allocates recurrent state, and some drafters load only beside their target.
        beside_target = role == "draft model" and not error.cause.startswith("unknown_")
        if error.cause == "out_of_memory" or beside_target:
            return estimate
        message = f'{model.name} cannot start: engine "{model.engine_spec.name}" refuses its {role}: {error.message}.'
        raise Failure(error.cause, message, error.hint, said=error.said) from None


def _draft(
    model: Model, bundle: Bundle, flags: Flags, installation: Installation | None
) -> tuple[float, tuple[str, ...]]:
    if bundle.draft is None:
        return 0, ()
    ctx_size = flags.number("-c") or header_of(bundle.main).get("context_length", 0)
    own = flags.without("-ctk", "-ctv", "-ngl", "-ot", "-cmoe", "-ncmoe").then("-c", ctx_size)
    draft = _one_model(model, bundle.draft, own, installation, "draft model")
    return draft.need_mib, draft.unknowns


def _mtp_head_mib(model: Model, header: Header, main: Sizing) -> float:
    """The memory of MTP's second context: compute, a cache for its layers, and a state for each token."""
    heads = header.get("nextn_predict_layers", 0)
    if not heads:
        message = f"{model.name} cannot start: its weights have no multi-token-prediction head."
        raise BadInput("unsupported_speculation", message, 'Use a GGUF that keeps it, or method = "ngram".')
    cached_layers = header.get("block_count") / header.get("full_attention_interval", 1)
    states = (main.state_mib or 0) * (model.speculative.tokens or _DEFAULT_DRAFT_TOKENS)
    return float((main.compute_mib or 0) + (main.kv_mib or 0) * heads / max(cached_layers - heads, 1) + states)
