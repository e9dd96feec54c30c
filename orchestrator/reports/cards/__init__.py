"""Recorded runs, turned into the generated parts of a model card."""
