"""All that a block computes between its matmuls, as formulas that each run in one pass over memory."""
