"""Export a checkpoint or a model in the formats of other programs."""
