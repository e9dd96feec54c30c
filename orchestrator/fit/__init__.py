"""Weights, engine and box, turned into a memory verdict."""
