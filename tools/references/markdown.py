"""Pieces of Markdown, as GitHub reads it."""

import re
from collections.abc import Iterable, Iterator, Sequence

# A page is a run of blocks, of which the empty ones are left out.
Blocks = Iterator[str]


def code(*texts: str) -> str:
    return ", ".join(f"`{text}`" for text in texts if text)


def link(text: str, heading: str) -> str:
    anchor = re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")
    return f"[{text}](#{anchor})"


def prose(text: str) -> str:
    """Text in which only backticks are meant as markup."""
    parts = re.split(r"(`[^`]*`)", text)
    return "".join(part if part.startswith("`") else re.sub(r"([<*])", r"\\\1", part) for part in parts)


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Without the columns that are empty throughout."""
    lines = [[" ".join(cell.split()).replace("|", r"\|") for cell in row] for row in rows]
    used = [place for place in range(len(header)) if any(line[place] for line in lines)]
    first, *rest = ("| " + " | ".join(line[place] for place in used) + " |" for line in [header, *lines])
    return "\n".join([first, "|---" * len(used) + "|", *rest]) if lines else ""
