"""An OpenAI-compatible server, as seen over HTTP."""
