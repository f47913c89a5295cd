"""Tensors in, tensors out: the WKV operators and the fused loss. Importing them builds nothing."""
