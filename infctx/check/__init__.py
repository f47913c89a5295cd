"""`infctx check`: validate a run without training it."""
