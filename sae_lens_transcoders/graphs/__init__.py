"""Circuits: how features and errors lead to a model's output."""
