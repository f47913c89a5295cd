"""Side jobs of a run, and what becomes of the callbacks that Lightning ships."""
