"""Support for Numba kernels: compilation, byte access, keyword tables and Unicode tables."""
