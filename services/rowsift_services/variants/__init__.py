"""Question variants: their types, records, prompts and structural checks. No model runs here."""
