"""This package measures a server over HTTP. It knows an endpoint, and never which engine is behind it."""
