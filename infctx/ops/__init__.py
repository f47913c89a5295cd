"""The WKV operators, the fused kernels and the matmuls. Kernels are built on first use, never on import."""
