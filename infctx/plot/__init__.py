"""`infctx plot`: read the logs, group them into runs, and draw them. Nothing here imports torch."""
