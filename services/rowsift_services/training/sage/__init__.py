"""Trains the verifier and the generator of variants, with TRL."""
