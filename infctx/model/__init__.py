"""RWKV as plain `torch.nn` modules, with the official parameter names."""
