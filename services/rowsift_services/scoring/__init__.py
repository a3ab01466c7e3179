"""Scores the rows of a pool against references."""
