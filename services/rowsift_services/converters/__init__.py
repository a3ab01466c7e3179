"""Reads other tools' pickles. It is a program that the client runs on the user's own machine, and no server does."""
