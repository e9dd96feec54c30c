"""How an engine's program is started: as a process, in a container, or over ssh. No launcher knows an engine."""
