"""This machine: memory, GPUs, processes, and all that differs by operating system."""
