"""From rows of cells, out of a CSV file or a workbook, to records."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import zip_longest

from rowsift.errors import InputError

# A row's number in its file, and its cells.
Cells = tuple[int, list[str]]
# Says whether some column names are a row's, which tells a header from a title or a wrapper.
Known = Callable[[Collection[str]], bool]

SEARCH_ROWS = 20
_MMLU_COLUMNS = ("question", "A", "B", "C", "D", "answer")


@dataclass(frozen=True)
class Header:
    names: list[str]
    # How many rows stand before the data, and the number of the one that has the names, if any has.
    skip: int
    number: int | None


def has_values(cells: Sequence[str]) -> bool:
    return any(cell.strip() for cell in cells)


def find_header(rows: Sequence[Cells], known: Known) -> Header | None:
    """From a table's first rows. None if no layout fits them."""
    widths = [sum(bool(cell.strip()) for cell in cells) for _, cells in rows]
    for index, (number, cells) in enumerate(rows):
        # One cell that says "text" may be a title, or a value. Several names do not meet by chance.
        widest = widths[index] > max(widths[:index], default=0) and widths[index] > 1
        sure = widest or max(widths) == 1 or not any(known([cell]) for cell in cells)
        if known(cells) and (sure or index == 0 == sum(known(later) for _, later in rows[1:])):
            return Header(cells, index + 1, number)
    titles = next((index for index, width in enumerate(widths) if width > 1), 0)
    body = [cells for _, cells in rows[titles:]]
    used = [place for place, column in enumerate(zip_longest(*body, fillvalue="")) if has_values(column)]
    if len(used) == len(_MMLU_COLUMNS) and all(
        len(cells) > used[-1] and cells[used[-1]].strip().upper() in tuple("ABCD") for cells in body
    ):
        names = dict(zip(used, _MMLU_COLUMNS, strict=True))
        return Header([names.get(place, "") for place in range(len(body[0]))], titles, None)
    return None


def likely_header(rows: Sequence[Cells]) -> Header:
    """For a table of no known layout: the first row that is more than a title."""
    index = next((index for index, (_, cells) in enumerate(rows) if sum(map(bool, cells)) > 1), 0)
    return Header(rows[index][1], index + 1, rows[index][0]) if rows else Header([], 0, None)


def records(file: str, header: Header, rows: Iterable[Cells], *, padded: bool) -> Iterator[tuple[int, dict[str, str]]]:
    """`padded` says that a row may leave out its last cells, and that no cell can have slipped into another column."""
    names = header.names
    named = max((place + 1 for place, name in enumerate(names) if name.strip()), default=0)
    for number, cells in rows:
        # Files that were joined end to end repeat their header.
        if cells == names and named > 1:
            continue
        if not padded and (len(cells) < named or has_values(cells[len(names) :])):
            remedy = "Put quotes around any value that holds the separator" if len(cells) > named else "Complete it"
            raise InputError(
                f"{file}, line {number} has {len(cells)} cells, but there are {len(names)} columns. {remedy}."
            )
        value: dict[str, str] = {}
        for place, (name, cell) in enumerate(zip_longest(names, cells, fillvalue="")):
            if not (name.strip() or cell.strip()):
                continue
            # pandas leaves the first column, its index, without a name.
            name = name if name.strip() or not place else f"column {place + 1}"
            if name in value:
                raise InputError(f"{file} has two columns named {name!r}. Rename one.")
            value[name] = cell
        yield number, value
