"""The engine llama.cpp, whose server is llama-server."""
