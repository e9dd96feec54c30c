"""Who may reach a server. It is closed to other machines and to web pages, unless its entry opens it."""

import os

from orchestrator.causes import Cause
from orchestrator.engines.base import Engine
from orchestrator.engines.flags import user_flags
from orchestrator.engines.pins.store import Installation
from orchestrator.errors import BadInput
from orchestrator.host.ports import is_loopback
from orchestrator.registry.schema import Model
from orchestrator.units import listed


def require_closed(engine: Engine, installation: Installation | None) -> None:
    """Refuse a server that strangers could use. What depends on the build is checked once that is installed."""
    if engine.has_key:
        return
    model = engine.model
    give_a_key = 'Put a key in a variable and name it, as in api_key_env = "MY_KEY"'
    for variable in engine.other_key_variables:
        if os.environ.get(variable):
            message = f"{model.label}: {variable} is set, but the server would not get it, and would have no key."
            raise BadInput(Cause.KEYLESS, message, f"{give_a_key}; or unset {variable}.")
    for host in _hosts(engine):
        if not (is_loopback(host) or model.allow_keyless):
            message = f"{model.label} would listen on {host} with no API key, so anyone on that network could use it."
            raise BadInput(
                Cause.KEYLESS, message, f"{give_a_key}. If that network is to be trusted, set allow_keyless = true."
            )
    if flags := engine.flags_open_to_any_page(installation):
        message = f"{model.label}: any web page could reach files or tools through {listed(flags)}."
        hint = f"{give_a_key}. It needs none if its origins are limited, which llama.cpp can do from b10010."
        raise BadInput(Cause.KEYLESS, message, hint)


def require_trusted_nodes(model: Model) -> None:
    """Refuse to span boxes unless their networks are trusted. PyTorch opens a port there that no key can guard."""
    is_one_box = all(is_loopback(node.rpartition("@")[2]) for node in model.nodes)
    if len(model.nodes) > 1 and not (is_one_box or model.allow_keyless):
        message = f"{model.label}: its nodes meet at a port that listens on every interface, and takes no key."
        hint = "Close port 29501 (or your --master-port) to all but the nodes, then set allow_keyless = true."
        raise BadInput(Cause.KEYLESS, message, hint)


def _hosts(engine: Engine) -> list[str]:
    """Return every host that its flags name, since some builds listen on all of them."""
    flags = user_flags(engine.model, engine.canonical).items
    return [engine.resolve_knobs().host, *(flag.value for flag in flags if flag.name == "--host")]
