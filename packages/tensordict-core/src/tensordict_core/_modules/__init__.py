"""Moves tensors between modules and trees."""
