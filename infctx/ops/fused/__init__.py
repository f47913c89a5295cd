"""Fused kernels for the operations between a block's matmuls. Each formula runs in one pass over memory."""
