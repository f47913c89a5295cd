"""From source files to training samples: sources, formats, tokens, shaping and the saved dataset."""
