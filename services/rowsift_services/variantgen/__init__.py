"""Writes variants, and keeps those that VariantQual accepts."""
