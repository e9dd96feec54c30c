"""Everything before a load, in the order that refuses soonest: engine, flags, fit, and only then the download."""

from collections.abc import Sequence

from msgspec.structs import replace

from orchestrator.engines import engine_for
from orchestrator.engines.values import Installation, Knobs, Sizing
from orchestrator.errors import Failure, Refused
from orchestrator.fit.advice import advise
from orchestrator.fit.plan import Sized
from orchestrator.fit.verdict import Fit, judge
from orchestrator.host.box import Box, this_box
from orchestrator.host.ports import is_loopback
from orchestrator.progress import Progress
from orchestrator.registry.values import Model
from orchestrator.runs.folders import StateFolder
from orchestrator.serving.server import Server, running_servers
from orchestrator.weights.values import Bundle


def prepare(
    model: Model, box: Box, progress: Progress, *, force: bool, refresh: bool = False
) -> tuple[Sized, Installation]:
    engine = engine_for(model)
    engine.knobs()
    installation = engine.install(progress)
    engine.check_flags(installation)
    progress.working(f"{model.name}: checking the fit")
    bundle = engine.locate(refresh=refresh)
    sized = _size(model, bundle, installation, force)
    require_fit(sized, box, force)
    pulled = engine.pull(bundle, progress)
    return sized if pulled == bundle else _size(model, pulled, installation, force), installation


def _size(model: Model, bundle: Bundle, installation: Installation, force: bool) -> Sized:
    engine = engine_for(model)
    try:
        return Sized(model, bundle, installation, engine.size(bundle, installation))
    except Failure:
        if not force:
            raise
        return Sized(model, bundle, None, engine.size(bundle, None))


def require_fit(sized: Sized, box: Box, force: bool) -> Fit:
    fit, name = judge([sized.sizing], box), sized.model.name
    if fit.may_launch or force:
        return fit
    if fit.verdict == "unknown":
        message = f"{name} may not fit: it {fit.summary}, without {' or '.join(fit.unknowns)}."
        raise Refused("fit_unknown", message, "Pin an engine that has llama-fit-params, or take the risk with --force.")
    max_ctx = advise(sized, box).max_ctx
    hint = f"Set ctx_size = {max_ctx} ({sized.model.where})" if max_ctx else "Use a smaller quant, or free memory"
    raise Refused("does_not_fit", f"{name} does not fit: it {fit.summary}.", f"{hint}; see `orchestrator fit {name}`.")


def box_for(models: Sequence[Model], state: StateFolder) -> Box:
    """This machine as it would be with these models served in place of the twins that now hold their ports."""
    running = running_servers(state)
    return box_beside(running, [server for model in models for server in in_the_way(model, running)])


def box_beside(running: Sequence[Server], leaving: Sequence[Server] = ()) -> Box:
    """This machine, with the memory of servers that are about to stop given back.

    The mapped weights of those that stay are taken off, because the kernel counts them as available.
    """
    box = this_box()
    host_mib, cards_mib = 0.0, 0.0
    for server in running:
        if server.state == "ready":
            launch = server.launch
            host_mib -= launch.observed.mapped_mib if launch.observed else 0
            if server in leaving:
                on_cards = _on_cards(launch.sizing, box)
                host_mib, cards_mib = host_mib + launch.sizing.need_mib - on_cards, cards_mib + on_cards
    host, *cards = (
        replace(pool, available_mib=min(max(pool.available_mib + change, 0), pool.total_mib))
        for pool, change in [
            (box.host or box.main_pool, host_mib),
            *((c, cards_mib / len(box.cards)) for c in box.cards),
        ]
    )
    return replace(box, host=host, cards=tuple(cards))


def _on_cards(sizing: Sizing, box: Box) -> float:
    return sizing.need_mib - sizing.host_mib if box.cards else 0


def in_the_way(model: Model, running: Sequence[Server]) -> list[Server]:
    port = engine_for(model).knobs().port
    return [server for server in running if server.port == port or server.name == model.name]


def exposure_warnings(model: Model, knobs: Knobs) -> list[str]:
    exposed = not is_loopback(knobs.host) and not model.api_key_env
    return [f"OPEN TO THE NETWORK on {knobs.host}:{knobs.port}, with no API key. Set api_key_env."] if exposed else []
