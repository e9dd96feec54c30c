"""Whether a server computes what a trusted one did, by its token probabilities on a fixed text."""
