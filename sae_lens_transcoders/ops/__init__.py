"""Sparse maths. Imports torch and Triton only."""
