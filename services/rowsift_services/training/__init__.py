"""Trains models, each run in a process of its own."""
