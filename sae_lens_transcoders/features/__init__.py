"""How good a transcoder is, and what its features mean."""
