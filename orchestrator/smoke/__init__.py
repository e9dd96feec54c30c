"""The pipeline: the order of the steps, and what is recorded at each."""
