"""One optimizer step (examples, layout, sweep, optimizer), and the Lightning classes that run it."""
