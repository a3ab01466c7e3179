"""Makes datasets from datasets."""
