"""The GEMM of csrc/turbomind."""
