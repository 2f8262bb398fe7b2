"""Our kernels behind vLLM's layers."""
