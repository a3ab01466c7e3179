"""The built-in methods. They reach rows and models only as a plug-in does."""
