"""Model files and checkpoints: reading them, and writing what the RWKV ecosystem loads."""
