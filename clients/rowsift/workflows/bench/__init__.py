"""DATE-LM's benchmark of scoring methods."""
