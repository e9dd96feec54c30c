"""A Python package in an environment of its own."""

import sys

from orchestrator.engines.pins.store import Install, Installation, Recipe


def recipe(requirement: str) -> Recipe:
    def build(install: Install) -> Installation:
        install.run("making its environment", [sys.executable, "-m", "venv", install.folder], "Install python3-venv.")
        bin_dir = install.folder / "bin"
        hint = "Check that this version exists for your platform and Python, or pin a container image."
        install.run(f"installing {requirement}", [bin_dir / "python", "-m", "pip", "install", requirement], hint)
        return Installation(f"pip {requirement}", bin_dir)

    return Recipe(["pip", requirement], build)
