"""The CUDA kernels: how they are compiled and launched, and their wrappers."""
