"""The built-in methods. They use nothing that a plug-in cannot."""
