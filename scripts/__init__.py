"""The project's own benchmarks and its fault injection. Run each as `python -m scripts.NAME`, on Linux."""
