"""Reads what Rowsift offers from its source, for the references and the release checks."""
