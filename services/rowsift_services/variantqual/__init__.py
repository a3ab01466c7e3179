"""Judges variants."""
