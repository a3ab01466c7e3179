"""`python -m rowsift`."""

from rowsift.cli import main

main()
