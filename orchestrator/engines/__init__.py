"""llama.cpp and vLLM behind one interface. Nothing outside this package branches on an engine's kind."""
