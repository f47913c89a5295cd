"""A training run: planning it, sizing it to the hardware, and the Lightning classes that run it."""
