"""Compiles all kernels ahead of their use, in parallel, into the kernel cache."""
