"""Start, wait for, watch and stop a server."""
