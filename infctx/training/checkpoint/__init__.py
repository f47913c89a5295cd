"""Saving checkpoints, keeping their directory, and resuming from them."""
