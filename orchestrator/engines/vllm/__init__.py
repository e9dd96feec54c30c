"""vLLM, on one box or across several."""
