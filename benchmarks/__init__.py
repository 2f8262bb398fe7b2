"""Benchmarks of the kernels. Their timing twin gives wrong results by design."""
