"""`infctx check`: everything short of training."""
