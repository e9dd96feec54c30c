"""Whether a coding agent's requests get through a server whole."""
