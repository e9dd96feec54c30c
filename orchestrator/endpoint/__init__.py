"""This package talks to an OpenAI-compatible server over HTTP."""
