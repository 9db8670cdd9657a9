"""The model made linear at one prompt, on which a graph's edges are exact."""
