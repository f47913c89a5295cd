"""Backpropagation through time, segment by segment: from the samples of a step to its exact gradient."""
