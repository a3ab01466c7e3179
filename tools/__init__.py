"""Development tools. They are not part of the distribution."""

from pathlib import Path

ROOT = Path(__file__).parents[1]
