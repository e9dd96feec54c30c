"""init and add: write a registry, and put a model in it."""

from pathlib import Path

from msgspec import Struct

from orchestrator import settings
from orchestrator.app.cards import update_cards
from orchestrator.app.project import Project
from orchestrator.errors import BadInput
from orchestrator.host.amd import is_halo
from orchestrator.registry.edit import add_model, write_starter
from orchestrator.registry.load import NAME
from orchestrator.registry.schema import NOTHINK

_DEFAULT_CTX = 32768


class Added(Struct, frozen=True):
    added: list[str]
    port: int
    card: Path


def init(path: Path | None, halo: bool) -> Path:
    path = path or settings.models_toml() or Path("models.toml")
    write_starter(path, halo or is_halo())
    return path


def add(project: Project, name: str, *, twin: bool, **keys: str | int | None) -> Added:
    """`keys` are registry keys, of which `repo` may be a hub URL or end in :QUANT."""
    if not (keys["repo"] or keys["file"]):
        raise BadInput("usage", "A model needs weights.", "Give --repo, --file or both.")
    if not NAME.fullmatch(name) or name.endswith(NOTHINK):
        hint = "Use letters, digits and . _ + -; the twin is added for you."
        raise BadInput("bad_name", f"{name!r} cannot be a name.", hint)
    repo, _, quant = str(keys["repo"] or "").removeprefix("https://huggingface.co/").partition(":")
    keys |= {"repo": repo, "quant": keys["quant"] or quant}
    if not repo and Path(str(keys["file"])).exists():
        keys["file"] = str(Path(str(keys["file"])).absolute())
    is_chat = keys["kind"] == "chat"
    if is_chat:
        keys |= {"kind": None, "ctx_size": keys["ctx_size"] or _DEFAULT_CTX}
    before = project.registry
    project.registry = add_model(before, name, {key: value for key, value in keys.items() if value}, twin and is_chat)
    added = [new for new in project.registry.models if new not in before.models]
    return Added(added, project.registry.model(name).port, update_cards(project, [name])[0].path)
