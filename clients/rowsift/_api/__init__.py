"""The methods of `rowsift.Client`, a file for each family of commands."""
