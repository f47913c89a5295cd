"""infctx's callbacks, and the handling of Lightning's built-in ones."""
