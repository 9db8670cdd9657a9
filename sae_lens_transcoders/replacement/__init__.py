"""A model with its transcoders: splicing, editing and reading features."""
