"""A container image, pulled by its digest."""

from orchestrator.engines.pins.store import Install, Installation, Recipe


def recipe(image: str) -> Recipe:
    def build(install: Install) -> Installation:
        install.run(f"pulling {image}", ["docker", "pull", image], "Check the digest, and that you may use docker.")
        return Installation(f"image {image}", install.folder)

    return Recipe(["image", image], build)
