"""Saving checkpoints, managing their directory, and resuming from them."""
