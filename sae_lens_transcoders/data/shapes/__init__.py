"""Readers for the shapes in which data sets and agent logs hold conversations."""
