"""The state folder: paths, atomic writes and format versions."""
