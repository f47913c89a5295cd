"""Compile and launch the CUDA kernels."""
