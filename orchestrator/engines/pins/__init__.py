"""Engines installed by pin into the user's cache: one module for each kind of source."""
