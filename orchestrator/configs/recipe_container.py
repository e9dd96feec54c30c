"""The container of a recipe: its image, whether that must be built, and its options as `docker run` spells them."""

import os
import shlex
from pathlib import Path
from typing import Any

from msgspec import Struct

from orchestrator.configs.original import field
from orchestrator.configs.recipe_command import RECIPE_VARIABLE, as_text, is_set, items_of
from orchestrator.configs.variables import expand_variables
from orchestrator.secrets import words_without_secrets

# The keys of `executor_config` that stand for an option. The others are our launcher's business, or not docker's.
_OPTIONS = {
    "gpus": "--gpus",
    "ipc": "--ipc",
    "shm_size": "--shm-size",
    "memory_limit": "--memory",
    "user": "--user",
    "security_opt": "--security-opt",
    "cap_add": "--cap-add",
    "ulimit": "--ulimit",
    "devices": "--device",
    "labels": "--label",
}
_AS_WE_LAUNCH = {"gpus": "all", "network": "host", "auto_remove": "true"}
_ARGUMENTS_THAT_BUILD_NOTHING = ("--tf5", "--exp-b12x", "--experimental-b12x")  # these choose a published image


class RecipeContainer(Struct):
    """This holds what a recipe says of its container, and what of that its entry cannot carry."""

    image: str | None
    build: str | None = None  # how the image is built, if the recipe shows that
    options: list[str] = []
    places: list[str] = []  # where its volumes are inside
    missing: dict[str, str] = {}  # as `needs.files` has them
    steps: list[str] = []
    notes: list[str] = []
    left_out: list[str] = []

    @property
    def is_local(self) -> bool:
        """Return True if the image is on no registry. No engine is among the images that have no owner's name."""
        if not self.image or self.image.startswith("sha256:"):
            return False
        return "/" not in self.image or self.image.startswith("localhost/")


def container_of(recipe: dict[str, Any], folder: Path) -> RecipeContainer:
    """Return the container of a recipe that lies in this folder."""
    container = RecipeContainer(field(recipe, "container", str) or None)
    if not container.image:
        container.left_out = [key for key in ("volumes", "executor_config") if recipe.get(key)]
        return container
    _take_build(container, items_of(recipe, "build_args"))

    config = field(recipe, "executor_config", dict)
    for volume in [*_volumes_in(recipe), *_volumes_in(config)]:
        _take_volume(container, expand_variables(volume, RECIPE_VARIABLE), folder)
    for key in config:
        _take_setting(container, config, key)
    if container.options:
        asked = shlex.join(words_without_secrets(container.options))
        container.notes.append(f"the recipe gives its container {asked}")

    model = field(recipe, "model", str)
    if model.startswith("/") and not container.places:  # sparkrun mounts such weights in their own place
        _take_volume(container, f"{model}:{model}:ro", folder)
    return container


def _take_build(container: RecipeContainer, arguments: list[str]) -> None:
    image = container.image or ""
    command = shlex.join(["./build-and-copy.sh", "-t", image, *words_without_secrets(arguments)])
    how = f"`{command}` in eugr's spark-vllm-docker"
    if container.is_local and (arguments or image.startswith("vllm-node")):
        container.build = how
    elif set(arguments).difference(_ARGUMENTS_THAT_BUILD_NOTHING):  # the published image of this name would not do
        container.steps.append(f"Build the image with {how}")


def _volumes_in(table: dict[str, Any]) -> list[str]:
    """Return the volumes of a table as SOURCE:PLACE[:MODE]. A mapping gives the place of each source."""
    volumes = table.get("volumes")
    if isinstance(volumes, dict):
        return [f"{source}:{as_text(place)}" for source, place in volumes.items()]
    return [volume if ":" in volume else f"{volume}:{volume}" for volume in items_of(table, "volumes")]


def _take_volume(container: RecipeContainer, volume: str, folder: Path) -> None:
    source, place, *_ = volume.split(":")
    if not place.startswith("/"):
        container.left_out.append(f"volumes ({source})")
        return
    container.options += ["--volume", volume]
    container.places.append(place.rstrip("/"))
    if source.startswith(("/", ".", "~")):  # else the runtime makes it, by that name
        path = os.path.normpath(folder / os.path.expanduser(source))  # noqa: PTH111 - Path's raises on an unknown ~USER
        if not os.path.exists(path):  # noqa: PTH110 - Path's raises on a long name
            container.missing[path] = f"the recipe mounts it at {place}"


def _take_setting(container: RecipeContainer, config: dict[str, Any], key: str) -> None:
    values = items_of(config, key)
    if key == "volumes" or values == [_AS_WE_LAUNCH.get(key)]:
        return
    if key == "privileged":
        if is_set(config, key):
            container.options.append("--privileged")
    elif key in _OPTIONS and not any("$" in value for value in values):  # such as sparkrun's own $SHELL_USER
        for value in values:
            container.options += [_OPTIONS[key], value]
    else:
        container.left_out.append(f"executor_config.{key}")
