"""The transcoder's formula, its SAELens classes, and sets of transcoders."""
