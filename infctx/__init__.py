"""Train RWKV language models on samples of any length."""
