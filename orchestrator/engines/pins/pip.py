"""A Python package in an environment of its own."""

import sys

from orchestrator.engines.pins.store import Job, Recipe
from orchestrator.engines.values import Installation


def recipe(requirement: str) -> Recipe:
    def build(job: Job) -> Installation:
        job.run("making its environment", [sys.executable, "-m", "venv", job.folder], "Install python3-venv.")
        bin_dir = job.folder / "bin"
        hint = "Check that this version exists for your platform and Python, or pin a container image."
        job.run(f"installing {requirement}", [bin_dir / "python", "-m", "pip", "install", requirement], hint)
        return Installation(f"pip {requirement}", bin_dir)

    return Recipe(["pip", requirement], build)
