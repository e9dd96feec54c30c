"""One function for each use case. The command line and the Python API both call these."""
