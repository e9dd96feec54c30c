"""The vLLM engine, which serves safetensors models on one box or across several."""
