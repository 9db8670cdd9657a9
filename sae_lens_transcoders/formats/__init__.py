"""Transcoders on disk and on the hub."""
