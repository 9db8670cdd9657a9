"""How well transcoders stand in for their MLPs: layer by layer, and all at once."""
