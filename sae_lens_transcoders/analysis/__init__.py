"""Hooks and measurements on a model with transcoders."""
